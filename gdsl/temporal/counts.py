"""Anonymous position counts, which replace vertex identities in causal anonymous walks."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from gdsl.errors import DataError, DataTypeError
from gdsl.graph.validation import MOST_IDS
from gdsl.temporal.hashing import table_size
from gdsl.temporal.targets import ItemKernel, current_target

# Numbers the distinct vertices of a query from 1, in order of first appearance.
_NUMBER = ItemKernel(
    "number_vertices",
    "places: Int, mask: Int, u: Int32s, v: Int32s, tables: Int64s, index: Int32s, sizes: Int32s",
    """
table, found = worker * (mask + 1), 0
for slot in range(mask + 1):
    tables[table + slot] = 0
for side in range(2):
    nodes = v if side else u
    for place in range(places):
        vertex, entry = nodes[item * places + place], 0
        if vertex >= 0:
            slot = vertex * 0x61C8864680B583EB >> 32 & mask
            entry = tables[table + slot]
            while entry != 0 and entry >> 32 != vertex:
                slot = slot + 1 & mask
                entry = tables[table + slot]
            if entry == 0:
                found += 1
                entry = vertex * 4294967296 + found
                tables[table + slot] = entry
        index[(2 * item + side) * places + place] = entry & 0xFFFFFFFF
sizes[item] = found
""",
)

_COUNT = ItemKernel(
    "count_positions",
    "count: Int, width: Int, u: Int32s, v: Int32s, start: Int64s, index: Int32s, counts: Int32s, "
    "vertices: Int32s",
    """
before = start[item] - 1
for side in range(2):
    nodes = v if side else u
    for walk in range(count):
        for position in range(width):
            at = ((2 * item + side) * count + walk) * width + position
            if index[at]:
                row = before + index[at]
                index[at] = row
                counts[(2 * row + side) * width + position] += 1
                vertices[row] = nodes[(item * count + walk) * width + position]
""",
)


@dataclasses.dataclass(frozen=True, eq=False)
class PositionCounts:
    """A row for each distinct vertex of each query. Row 0 is zeros, and stands for a dead end.

    `counts[index]` has the two count vectors of every place on every walk.
    """

    counts: np.ndarray  # (rows, 2, length + 1): among the walks from u, and among those from v
    index: np.ndarray  # (queries, 2, count, length + 1)
    vertices: np.ndarray  # (rows,)
    start: np.ndarray  # query q has the rows from start[q] to start[q + 1]


def position_counts(from_u: Any, from_v: Any) -> PositionCounts:
    """How often each vertex stands at each position, among the walks from each end of a query.

    The arguments are `Walks` or their `nodes`, of one shape. Counts never mix across queries.
    """
    u, v = _checked_nodes("from_u", from_u), _checked_nodes("from_v", from_v)
    if u.shape != v.shape:
        raise DataError(f"The walks from both ends need one shape, not {u.shape} and {v.shape}.")
    if 2 * u.size > MOST_IDS:
        raise DataError(f"Walks of shape {u.shape} are too many to count at once. Use batches.")
    (queries, count, width), target = u.shape, current_target()
    slots, nodes = table_size(count * width * 3 // 2), (target.upload(u), target.upload(v))
    index, sizes = target.empty(2 * u.size, np.int32), target.empty(queries, np.int32)
    tables = target.empty(target.workers(queries) * slots, np.int64)
    target.run(_NUMBER, queries, count * width, slots - 1, *nodes, tables, index, sizes, work=slots)

    start = np.ones(queries + 1, np.int64)
    start[1:] += target.download(sizes, (queries,), np.int32).cumsum()
    rows = int(start[-1])
    counts, vertices = target.zeros(rows * 2 * width, np.int32), target.zeros(rows, np.int32)
    target.run(
        _COUNT, queries, count, width, *nodes, target.upload(start), index, counts, vertices,
        work=slots,
    )  # fmt: skip
    result = PositionCounts(
        target.download(counts, (rows, 2, width), np.int32),
        target.download(index, (queries, 2, count, width), np.int32),
        target.download(vertices, (rows,), np.int32),
        start,
    )
    result.vertices[0] = -1
    return result


def _checked_nodes(name: str, walks: Any) -> np.ndarray:
    try:
        nodes = np.asarray(getattr(walks, "nodes", walks))
    except ValueError as error:
        raise DataError(f"`{name}` is not an array of walks: {error}") from None
    if nodes.dtype.kind not in "iu":
        raise DataTypeError(f"`{name}` must hold integer ids, but its dtype is {nodes.dtype}.")
    if nodes.ndim != 3:
        raise DataError(
            f"`{name}` must have the shape (queries, count, length + 1), but has {nodes.shape}."
        )
    if nodes.dtype != np.int32 and nodes.size and not -1 <= nodes.min() <= nodes.max() < MOST_IDS:
        raise DataError(f"`{name}` must hold ids below {MOST_IDS}, or -1 after a dead end.")
    return nodes.astype(np.int32, copy=False)
