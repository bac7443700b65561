"""Ops that NumPy runs between two stages of kernels: sorting, and random draws."""

from __future__ import annotations

import numpy as np

from gdsl.errors import DataError
from gdsl.graph.grouping import Grouping
from gdsl.ir.core import INT32, INT64, Node, Op, Type

_SORTED_AT_ONCE = 1 << 18  # elements, so that they stay in the cache


class HostOp(Op):
    """Its `meaning` is what runs, on every device. No gradient passes through it."""


def _rank_meaning(
    node: Node, count: int, index: np.ndarray, active: np.ndarray, *keys: np.ndarray
) -> np.ndarray:
    key, ranks = keys[0], np.zeros((count, *node.shape), INT32)
    if len(keys) > 1:
        key = np.argsort(np.lexsort(keys[::-1]))
    rows = np.flatnonzero(np.broadcast_to(active, count))
    grouping = Grouping(index[rows], int(index.max(initial=0)) + 1)
    degrees = grouping.degree
    groups = np.flatnonzero(degrees > 1)
    groups = groups[np.argsort(degrees[groups])]
    # Groups of one size are sorted together, as the rows of a matrix.
    sizes, firsts = np.unique(degrees[groups], return_index=True)
    for size, alike in zip(sizes, np.split(groups, firsts[1:])):
        places = np.arange(size, dtype=INT32)
        step = max(_SORTED_AT_ONCE // max(size * node.size, 1), 1)
        for first in range(0, len(alike), step):
            members = rows[
                grouping.order[grouping.start[alike[first : first + step], None] + places]
            ]
            order = np.argsort(key[members], axis=1, kind="stable")
            found = np.empty(order.shape, INT32)
            np.put_along_axis(found, order, places.reshape(-1, *[1] * len(node.shape)), 1)
            ranks[members] = found
    return ranks


# Each element's place among the active rows that `index` groups it with. Ties keep the rows' order
# and NaN is last. Several keys are one number each, and the first that differs decides.
RANK = HostOp(
    "rank",
    lambda index, active, *keys: Type(index.space, keys[0].shape, INT32),
    _rank_meaning,
    rowwise=False,
)

# Stable. Axis 0 is that of the rows.
ARGSORT = HostOp(
    "argsort",
    lambda x, axis: Type(x.space, x.shape, INT64),
    lambda node, count, x: np.argsort(x, node.attrs["axis"], kind="stable"),
    rowwise=False,
)


def _draw_meaning(node: Node, count: int, key: np.ndarray, *parameters: np.ndarray) -> np.ndarray:
    name, size = node.attrs["name"], (count, *node.shape)
    generator = np.random.Generator(np.random.PCG64(int(key[0]) % 2**64))
    if name == "random":  # in its own type, since a rounded one could be 1
        return generator.random(size, node.dtype)
    laid = (x.reshape(len(x), *[1] * (len(size) - x.ndim), *x.shape[1:]) for x in parameters)
    try:
        return getattr(generator, name)(*laid, size=size)
    except ValueError as error:
        raise DataError(f"Random values cannot be drawn: {error}.\n{node.line or ''}") from None


# The method `name` of a NumPy generator that is seeded with the key.
DRAW = HostOp("draw", lambda key, *parameters, name, kind: kind, _draw_meaning, rowwise=False)
