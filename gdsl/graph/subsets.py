"""Kernels for subsets of rows. Ids are contiguous int32, and in range."""

from __future__ import annotations

import numpy as np

from gdsl.graph.batching import offsets
from gdsl.graph.grouping import Grouping
from gdsl.graph.routines import run_over
from gdsl.native import pool

_MOST_UNUSED = 64  # rows of the space for each id, up to which a table of them all beats sorting

_TAKE = """
def take_ids(task: Int, worker: Int, items: Int, chunk: Int, table: Int32s, ids: Int32s,
             found: Int32s):
    for i in range(task * chunk, smaller(items, (task + 1) * chunk)):
        found[i] = table[ids[i]]
"""

_PUT = """
def put_rows(task: Int, worker: Int, items: Int, chunk: Int, size: Int, table: Bools, ids: Int32s,
             rows: Bools):
    for i in range(task * chunk, smaller(items, (task + 1) * chunk)):
        copy_bytes(shifted(table, ids[i] * size), shifted(rows, i * size), size)
"""

_MARK = """
def mark_ids(task: Int, worker: Int, count: Int, ids: Int32s, is_named: Bools):
    for i in range(count):
        is_named[ids[i]] = 1
"""

_MEMBERS = """
def list_members(task: Int, worker: Int, items: Int, chunk: Int, groups: Int32s, start: Int64s,
                 order: Int32s, first: Int64s, members: Int32s):
    for i in range(task * chunk, smaller(items, (task + 1) * chunk)):
        shift = start[groups[i]] - first[i]
        for slot in range(first[i], first[i + 1]):
            members[slot] = order[slot + shift]
"""


def take(table: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """`table[ids]`. NumPy would first widen the ids, and use one thread."""
    if table.dtype != np.int32 or table.ndim != 1 or not table.flags.c_contiguous:
        return table.take(ids, 0)
    found = np.empty(len(ids), np.int32)
    run_over(_TAKE, "take_ids", len(ids), len(ids), table, ids, found)
    return found


def put(table: np.ndarray, ids: np.ndarray, rows: np.ndarray) -> None:
    """`table[ids] = rows`, for distinct ids and contiguous arrays of one dtype."""
    size = rows.nbytes // max(len(ids), 1)
    run_over(_PUT, "put_rows", len(ids), rows.size, size, table, ids, rows)


def distinct(values: np.ndarray) -> np.ndarray:
    """As `np.unique`, which hashes integers before it sorts them, and is slower for it."""
    values = np.sort(values)
    return np.delete(values, np.flatnonzero(values[1:] == values[:-1]))


def distinct_ids(parts: list[np.ndarray], count: int) -> np.ndarray:
    """Those that any part holds, in order. They are rows of a space of `count`."""
    if count > _MOST_UNUSED * sum(map(len, parts)):
        return distinct(np.concatenate(parts))
    is_named = np.zeros(count, bool)
    for ids in parts:
        pool.call(_MARK, "mark_ids", len(ids), ids, is_named)
    return np.flatnonzero(is_named).astype(np.int32)


def positions(ids: np.ndarray, subset: np.ndarray, count: int) -> np.ndarray:
    """Where `subset` holds each of `ids`. For one that it lacks, this is any position."""
    if count > _MOST_UNUSED * (len(ids) + len(subset)) and len(subset):
        order = np.argsort(subset, kind="stable").astype(np.int32)
        return order[np.searchsorted(subset[order], ids).clip(max=len(subset) - 1)]
    table = np.zeros(count, np.int32)
    table[subset] = np.arange(len(subset), dtype=np.int32)
    return take(table, ids)


def are_members(ids: np.ndarray, subset: np.ndarray, count: int) -> np.ndarray:
    if not len(subset):
        return np.zeros(len(ids), bool)
    return take(subset, positions(ids, subset, count)) == ids


def members_of(grouping: Grouping, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The members of these groups, one group after another, and where each group starts."""
    first = offsets(grouping.start[1:].take(groups) - grouping.start.take(groups))
    members = np.empty(first[-1], np.int32)
    given = groups, grouping.start, grouping.order, first, members
    run_over(_MEMBERS, "list_members", len(groups), len(members), *given)
    return members, first
