"""Edges grouped by one of their ends (CSR or CSC)."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from gdsl.graph.sorted_copies import SortedCopies
from gdsl.native import pool

# Kernels read this far past the last edge, to prefetch without a bounds test.
LOOKAHEAD = 64

_COUNTING_SORT = """
def counting_sort(task: Int, worker: Int, edges: Int, groups: Int, keys: Int32s, others: Int32s,
                  start: Int64s, order: Int32s, neighbours: Int32s):
    for e in range(edges if groups > 0 else 0):
        start[keys[e] + 2] += 1
    for v in range(groups):
        start[v + 2] += start[v + 1]
    for e in range(edges if groups > 0 else 0):
        slot = start[keys[e] + 1]
        start[keys[e] + 1] = slot + 1
        order[slot] = e
        neighbours[slot] = others[e]
"""


class Grouping:
    """The rows of an index array, stably sorted by the id that they hold.

    Group v is `order[start[v]:start[v + 1]]`. `neighbours` is `others` in that order.
    """

    def __init__(self, keys: np.ndarray, groups: int, others: np.ndarray | None = None) -> None:
        """`keys` and `others` are contiguous int32, and every key is below `groups`, or 0."""
        edges = len(keys)
        start = np.zeros(groups + 2, dtype=np.int64)
        self.order = np.zeros(edges + LOOKAHEAD, dtype=np.int32)
        self.neighbours = np.zeros(edges + LOOKAHEAD, dtype=np.int32)
        pool.call(
            _COUNTING_SORT, "counting_sort", edges, groups, keys,
            keys if others is None else others, start, self.order, self.neighbours,
        )  # fmt: skip
        self.start = start[:-1]
        self.derived: dict[Any, Any] = {}  # what is made from it, and goes with it

    @classmethod
    def of(cls, start: np.ndarray, order: np.ndarray, neighbours: np.ndarray) -> Grouping:
        """From arrays that are already sorted and padded."""
        grouping = object.__new__(cls)
        vars(grouping).update(start=start, order=order, neighbours=neighbours, derived={})
        return grouping

    @classmethod
    def in_order(cls, start: np.ndarray, neighbours: np.ndarray) -> Grouping:
        """For rows that are numbered group by group. `neighbours` is padded."""
        order = np.arange(len(neighbours), dtype=np.int32)
        order[-LOOKAHEAD:] = 0
        return cls.of(start, order, neighbours)

    @property
    def degree(self) -> np.ndarray:
        return np.diff(self.start)

    def extent(self) -> tuple[int, int, int]:
        """The number of groups, the number of rows, and the size of the largest group."""
        return len(self.start) - 1, int(self.start[-1]), int(self.degree.max(initial=0))

    @functools.cached_property
    def sorted(self) -> SortedCopies:
        return SortedCopies(self.order, int(self.start[-1]))

    def members(self, group: int) -> np.ndarray:
        return self.order[self.start[group] : self.start[group + 1]]
