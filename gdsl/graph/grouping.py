"""Edges grouped by one of their ends (CSR or CSC), and the tasks that share them among threads."""

from __future__ import annotations

import numpy as np

from gdsl.native import pool

# Kernels read this far past the last edge, to prefetch without a bounds test.
LOOKAHEAD = 64

# A task is one row of a table. It runs the vertices `first` to `last` over their edges in the slots
# `low` to `high`. A hub is cut into pieces: a task with `piece` >= 0 only stores its reductions'
# states, and a later task merges the pieces `merge_first` to `merge_last`.
TASK_FIELDS = ("first", "last", "low", "high", "piece", "merge_first", "merge_last", "part")

# Tasks depend on the graph alone, never on the thread count, and so does the order of every sum.
_LEAST_GRAIN = 1024
_TASKS = 256
_VERTEX_COST = 2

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

_CUT = """
def cut(task: Int, worker: Int, groups: Int, grain: Int, vertex_cost: Int, start: Int64s,
        tasks: Int64s, joins: Int64s, counts: Int64s):
    first = 0
    for v in range(groups):
        is_hub = start[v + 1] - start[v] > grain
        last = v if is_hub else v + 1
        work = start[last] - start[first] + vertex_cost * (last - first)
        if last > first and (is_hub or work >= grain or last == groups):
            row = shifted(tasks, 8 * counts[0])
            row[0], row[1], row[2], row[3], row[4] = first, last, start[first], start[last], -1
            counts[0] += 1
            first = last
        if is_hub:
            join = shifted(joins, 8 * counts[1])
            join[0], join[1], join[4], join[5] = v, v + 1, -1, counts[2]
            for low in range(start[v], start[v + 1], grain):
                row = shifted(tasks, 8 * counts[0])
                row[0], row[1], row[2], row[3], row[4] = v, v + 1, low, low + grain, counts[2]
                counts[0] += 1
                counts[2] += 1
            join[6] = counts[2]
            counts[1] += 1
            first = v + 1
"""


class Grouping:
    """The rows of an index array, stably sorted by the id that they hold.

    Group v is `order[start[v]:start[v + 1]]`. `neighbours` is `others` in that order. The first
    `num_tasks` rows of `tasks` may run together, and then the `num_joins` rows behind them.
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
        self._cut(edges, groups)
        self.addresses = tuple(
            pool.address(array) for array in (self.start, self.order, self.neighbours, self.tasks)
        )

    def _cut(self, edges: int, groups: int) -> None:
        work = edges + _VERTEX_COST * groups
        grain = max(_LEAST_GRAIN, -(-work // _TASKS))
        shares = work // grain + 1
        # Each hub adds at most a short task before it and a short last piece.
        tasks, joins = (np.zeros((n, len(TASK_FIELDS)), np.int64) for n in (3 * shares, shares))
        counts = np.zeros(3, dtype=np.int64)
        pool.call(_CUT, "cut", groups, grain, _VERTEX_COST, self.start, tasks, joins, counts)
        self.num_tasks, self.num_joins, self.num_pieces = counts.tolist()
        self.tasks = np.concatenate([tasks[: self.num_tasks], joins[: self.num_joins]])
        self.tasks[:, -1] = np.arange(len(self.tasks))

    @property
    def degree(self) -> np.ndarray:
        return np.diff(self.start)

    def members(self, group: int) -> np.ndarray:
        return self.order[self.start[group] : self.start[group + 1]]
