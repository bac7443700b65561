"""Atomic updates by many threads at once, as if the threads had taken turns."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from gdsl.runtime.cuda.emulator.warps import Array


def _add(elements: Array, index: Array, value: Array) -> Array:
    order = np.argsort(index, kind="stable")
    starts = np.flatnonzero(np.diff(index[order], prepend=-1))
    counts = np.diff(starts, append=len(index))
    old = np.empty_like(value)
    # Elements that get equally many updates form a matrix, with a running sum along each row.
    for count in np.unique(counts):
        turns = order[starts[counts == count, None] + np.arange(count)]
        targets = index[turns[:, 0]]
        sums = np.column_stack((elements[targets], value[turns])).cumsum(axis=1, dtype=value.dtype)
        old[turns], elements[targets] = sums[:, :-1], sums[:, -1]
    return old


def _extreme(choose: np.ufunc, elements: Array, index: Array, value: Array) -> Array:
    """The thread with the winning value goes first, so every other one sees the final result."""
    before = elements[index]
    choose.at(elements, index, value)
    old = elements[index]
    winners = np.flatnonzero(value == old)
    first = winners[np.unique(index[winners], return_index=True)[1]]
    old[first] = before[first]
    return old


def _compare_and_swap(elements: Array, index: Array, expected: Array, value: Array) -> Array:
    """One thread for each element succeeds at a time; the rest then see what it wrote."""
    old = np.empty_like(value)
    waiting = np.arange(len(index))
    while len(waiting):
        old[waiting] = elements[index[waiting]]
        changes = (old[waiting] == expected[waiting]) & (old[waiting] != value[waiting])
        waiting = waiting[changes]
        first = np.unique(index[waiting], return_index=True)[1]
        elements[index[waiting[first]]] = value[waiting[first]]
        waiting = np.delete(waiting, first)
    return old


# Each takes (elements, index, *operands), updates `elements`, and returns what each thread saw.
OPERATIONS: dict[str, Callable[..., Array]] = {
    "load": lambda elements, index, _: elements[index],
    "add": _add,
    "min": functools.partial(_extreme, np.minimum),
    "max": functools.partial(_extreme, np.maximum),
    "cas": _compare_and_swap,
}
