"""Numbering keys in the order of their first appearance, on all threads.

The threads share one table, in which each key keeps its earliest position. That does not depend on
which thread came first, so neither does the result.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from gdsl.graph.batching import offsets
from gdsl.graph.routines import chunk_of, run_over

_WORK = 4  # for each key
_MOST_UNUSED = 8  # places for each key, up to which the table has one for every possible key

# An entry is `items` less a position: zero is a free place, and the greatest is the earliest.
_CLAIM = """
from gdsl.native.atomics import shared_cas, shared_max

def claim_places(task: Int, worker: Int, items: Int, chunk: Int, mask: Int, keys: Int64s,
                 table: Int32s, places: Int64s):
    for i in range(task * chunk, smaller(items, (task + 1) * chunk)):
        key = at = keys[i]
        if mask:
            at = (((key ^ (key >> 29)) * -7046029254386353131) >> 30) & mask
            while True:
                entry = index(shared_cas(table, at, int32(0), int32(items - i)))
                if entry == 0 or keys[items - entry] == key:
                    break
                at = (at + 1) & mask
        shared_max(table, at, int32(items - i))
        places[i] = at
"""

_FIND_FIRSTS = """
def find_firsts(task: Int, worker: Int, items: Int, chunk: Int, known: Int, table: Int32s,
                places: Int64s, counts: Int64s):
    count = 0
    for i in range(task * chunk, smaller(items, (task + 1) * chunk)):
        places[i] = i if i < known else items - table[places[i]]
        count += places[i] == i
    counts[task] = count
"""

_NUMBER_FIRSTS = """
def number_firsts(task: Int, worker: Int, items: Int, chunk: Int, keys: Int64s, firsts: Int64s,
                  starts: Int64s, numbers: Int32s, distinct: Int64s):
    number = starts[task]
    for i in range(task * chunk, smaller(items, (task + 1) * chunk)):
        numbers[i] = number
        if number < starts[task + 1]:  # a repeat is overwritten by the next first
            distinct[number] = keys[i]
        number += firsts[i] == i
"""

_NUMBER_ALL = """
def number_all(task: Int, worker: Int, items: Int, chunk: Int, firsts: Int64s, numbers: Int32s,
               positions: Int32s):
    for i in range(task * chunk, smaller(items, (task + 1) * chunk)):
        positions[i] = numbers[firsts[i]]
"""


def renumbered(
    known: np.ndarray, new: Sequence[np.ndarray], bound: int
) -> tuple[np.ndarray, list[np.ndarray]]:
    """`known` followed by the other keys of `new`, and the position there of each of `new`.

    Keys are from 0 up to `bound`. The cost follows their number, however large that is.
    """
    keys = np.concatenate([known, *new], dtype=np.int64)
    items, work = len(keys), _WORK * len(keys)
    mask = 0 if bound <= _MOST_UNUSED * items else (2 << items.bit_length()) - 1
    table, firsts = np.zeros(mask + 1 if mask else bound, np.int32), np.empty(items, np.int64)
    counts = np.zeros(-(-items // chunk_of(items, work)), np.int64)
    run_over(_CLAIM, "claim_places", items, work, mask, keys, table, firsts)
    run_over(_FIND_FIRSTS, "find_firsts", items, work, len(known), table, firsts, counts)
    starts, numbers = offsets(counts), np.empty(items, np.int32)
    distinct, positions = np.empty(starts[-1], np.int64), np.empty(items - len(known), np.int32)
    run_over(_NUMBER_FIRSTS, "number_firsts", items, work, keys, firsts, starts, numbers, distinct)
    given = firsts[len(known) :], numbers, positions
    run_over(_NUMBER_ALL, "number_all", len(positions), work, *given)
    ends = itertools.accumulate(map(len, new), initial=0)
    return distinct, [positions[low:high] for low, high in itertools.pairwise(ends)]
