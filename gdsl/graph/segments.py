"""Load balancing on the CPU: cutting a CSR or CSC structure into tasks of equal work.

A *segment* is a run of one vertex's edges, and a task a run of segments with a fair share of the
work. A vertex with several segments, such as a hub, leaves a *piece* for each. A later *join*, a
segment without edges, merges them. None of this depends on the thread count, so no sum does.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from gdsl.graph.grouping import LOOKAHEAD, Grouping
from gdsl.graph.sorted_copies import SortedCopies
from gdsl.native import pool

# A segment's slots and pieces end where those of the next begin. `piece` is -1 if it ends its row.
SEGMENT_FIELDS = ("first_slot", "vertex", "piece", "first_merged")
TASK_FIELDS = ("first", "last", "part")

_LEAST_GRAIN = 1024
_FAIR_GRAIN, _FEW_TASKS = 4096, 32  # shorter tasks contend for the counter and for cache lines
_TASKS = 256
_LONGEST_SUM = 4096  # edges of a segment, since the error of one running sum grows with them
_VERTEX_COST = 2
_SORTED_TOGETHER = 4096  # vertices; near ones keep their rows near
_LEAST_EDGES_IN_A_BLOCK = 4  # on average, for a vertex to be split among the blocks
_MOST_BLOCKS = 255

_CUT = """
def cut(task: Int, worker: Int, runs: Int, groups: Int, longest: Int, grain: Int, vertex_cost: Int,
        start: Int64s, vertices: Int32s, next_piece: Int32s, segments: Int32s, tasks: Int64s,
        counts: Int64s):
    total = runs
    for r in range(runs):
        length = start[r + 1] - start[r]
        cuts = (length - 1) // longest if length > longest else 0
        next_piece[vertices[r]] += 1 + cuts
        total += cuts
    s, pieces = total, 0
    for v in range(groups):
        parts, next_piece[v] = next_piece[v], -1
        if parts > 1:
            row = shifted(segments, 4 * s)
            row[0], row[1], row[2], row[3] = start[runs], v, -1, pieces
            next_piece[v] = pieces
            s, pieces = s + 1, pieces + parts
    segments[4 * s], segments[4 * s + 3] = start[runs], pieces
    end, s = s, 0
    for r in range(runs):
        v, low = vertices[r], start[r]
        while True:
            row = shifted(segments, 4 * s)
            row[0], row[1], row[2], row[3] = low, v, next_piece[v], 0
            next_piece[v] += next_piece[v] >= 0
            s, low = s + 1, low + longest
            if low >= start[r + 1]:
                break
    first, work, made = 0, 0, 0
    for s in range(end):
        row = shifted(segments, 4 * s)
        work += vertex_cost + row[4] - row[0] + row[7] - row[3]
        if work >= grain or s + 1 == total or s + 1 == end:
            tasks[3 * made], tasks[3 * made + 1], tasks[3 * made + 2] = first, s + 1, made
            first, work, made = s + 1, 0, made + 1
            counts[0 if s < total else 1] += 1
    counts[2], counts[3] = pieces, end
"""


class Sharing(NamedTuple):
    """How edges are cut into tasks. Zero means the default for that setting."""

    grain: int = 0  # edges in a task
    source_block: int = 0  # edges from this many neighbours run together, while those are cached
    by_degree: bool = False  # vertices of one degree run together, so loops end predictably
    whole: bool = False  # no vertex is split
    most_tasks: int = _TASKS


class _Runs(NamedTuple):
    """Run r is the slots `start[r]` to `start[r + 1]`, of one vertex."""

    start: np.ndarray
    vertices: np.ndarray
    order: np.ndarray
    neighbours: np.ndarray


class Segments:
    """The first `num_tasks` rows of `tasks` may run together, and then the `num_joins` others."""

    # What `words` holds: addresses, and then counts.
    WORDS = (
        "segments", "order", "neighbours", "tasks", "joins",
        "num_tasks", "num_joins", "num_pieces", "num_edges",
    )  # fmt: skip

    def __init__(self, runs: _Runs, groups: int, sharing: Sharing) -> None:
        self.order, self.neighbours = runs.order, runs.neighbours
        count, edges = len(runs.vertices), int(runs.start[-1])
        self.sorted = SortedCopies(runs.order, edges)
        work = edges + _VERTEX_COST * count
        grain = sharing.grain or max(
            _LEAST_GRAIN, min(work // _FEW_TASKS, _FAIR_GRAIN), -(-work // sharing.most_tasks)
        )
        longest = min(grain, _LONGEST_SUM)
        extra = edges // longest + count - groups  # at most this many cuts, and as many joins
        table = np.empty((groups + 2 * extra + 1, len(SEGMENT_FIELDS)), np.int32)
        tasks = np.empty(((work + 8 * extra) // grain + 2, len(TASK_FIELDS)), np.int64)
        counts = np.zeros(4, dtype=np.int64)
        pool.call(
            _CUT, "cut", count, groups, edges + 1 if sharing.whole else longest, grain,
            _VERTEX_COST, runs.start, runs.vertices, np.zeros(groups, np.int32), table, tasks,
            counts,
        )  # fmt: skip
        self.num_tasks, self.num_joins, self.num_pieces, length = counts.tolist()
        self.table, self.tasks = table[: length + 1], tasks[: self.num_tasks + self.num_joins]
        self.words = list(map(pool.address, (table, self.order, self.neighbours, tasks)))
        self.words.append(self.words[-1] + tasks.strides[0] * self.num_tasks)
        self.words += self.num_tasks, self.num_joins, self.num_pieces, edges


def segments_of(grouping: Grouping, sharing: Sharing) -> Segments:
    key, known = (Segments, sharing), grouping.derived
    if key in known:
        return known[key]
    groups = len(grouping.start) - 1
    runs = _Runs(
        grouping.start, np.arange(groups, dtype=np.int32), grouping.order, grouping.neighbours
    )
    if sharing.source_block and not sharing.whole:
        runs = _in_blocks(runs, sharing.source_block)
    if sharing.by_degree:
        windows = np.arange(len(runs.vertices)) // _SORTED_TOGETHER
        runs = _reordered(runs, np.lexsort((np.diff(runs.start), windows)))
    return known.setdefault(key, Segments(runs, groups, sharing))


def _in_blocks(runs: _Runs, block: int) -> _Runs:
    degree, edges = np.diff(runs.start), int(runs.start[-1])
    neighbours = runs.neighbours[:edges]
    reach = int(neighbours.max(initial=0)) + 1
    block = max(block, -(-reach // _MOST_BLOCKS))
    blocks = -(-reach // block)
    is_split = np.repeat(degree >= _LEAST_EDGES_IN_A_BLOCK * blocks, degree)
    block_of = np.where(is_split, neighbours // block, blocks).astype(np.uint8)
    slots = np.argsort(block_of, kind="stable")
    vertex, block_of = np.repeat(runs.vertices, degree)[slots], block_of[slots]
    changes = (vertex[1:] != vertex[:-1]) | (block_of[1:] != block_of[:-1])
    firsts, bare = np.flatnonzero(np.append(True, changes)[:edges]), runs.vertices[degree == 0]
    return _Runs(
        np.append(firsts, np.full(len(bare) + 1, edges)),
        np.append(vertex[firsts], bare),
        _padded(runs.order[slots]),
        _padded(neighbours[slots]),
    )


def _reordered(runs: _Runs, order: np.ndarray) -> _Runs:
    lengths = np.diff(runs.start)[order]
    start = np.append(0, np.cumsum(lengths))
    slots = np.arange(start[-1]) + np.repeat(runs.start[order] - start[:-1], lengths)
    return _Runs(
        start, runs.vertices[order], _padded(runs.order[slots]), _padded(runs.neighbours[slots])
    )


def _padded(slots: np.ndarray) -> np.ndarray:
    return np.concatenate([slots, np.zeros(LOOKAHEAD, np.int32)])
