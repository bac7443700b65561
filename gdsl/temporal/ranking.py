"""Grouping items by their vertex, and numbering the items within each group."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from gdsl.native import pool

_RANK = """
def rank_items(task: Int, worker: Int, items: Int, at: Int32s, marks: Int32s, found: Int64s,
               vertices: Int32s, sizes: Int32s, group: Int32s, rank: Int32s):
    groups = 0
    for item in range(items):
        v = at[item]
        if v < 0:
            group[item] = -1
            continue
        if marks[v] == 0:
            vertices[groups], sizes[groups] = v, 0
            groups += 1
            marks[v] = groups
        g = marks[v] - 1
        group[item], rank[item] = g, sizes[g]
        sizes[g] += 1
    for g in range(groups):
        marks[vertices[g]] = 0
    found[0] = groups
"""


class Ranking(NamedTuple):
    vertices: np.ndarray  # each once
    sizes: np.ndarray  # how many items name each
    group: Any  # each item's place in `vertices`, or -1 if its vertex is -1
    rank: Any  # how many earlier items name its vertex


def ranked(at: np.ndarray, marks: np.ndarray) -> Ranking:
    """`marks` has an int32 zero for each vertex, before and after."""
    vertices, sizes, group, rank = np.empty((4, len(at)), np.int32)
    found = np.zeros(1, np.int64)
    pool.call(_RANK, "rank_items", len(at), at, marks, found, vertices, sizes, group, rank)
    return Ranking(vertices[: found[0]], sizes[: found[0]], group, rank)
