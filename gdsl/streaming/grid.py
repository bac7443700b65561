"""Partitioning: a space's rows into blocks, and a graph's edges into a 2D grid of chunks."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gdsl.graph.grouping import LOOKAHEAD, Grouping
from gdsl.ir.core import INT32
from gdsl.streaming.shares import AllEdges, OwnEdges
from gdsl.streaming.storage import Block, Store

_SPARSE = 0.75  # of a block's rows: a cell that uses fewer moves only those
_MOST_WANTED = 0.8  # of the vertices, above which no edges are left out

Cell = tuple[int, int]  # a block of each end


class Layout:
    """Block b holds the rows at the positions `bounds[b]` to `bounds[b + 1]`, on `owners[b]`."""

    def __init__(self, bounds: np.ndarray, owners: np.ndarray) -> None:
        self.bounds, self.owners = bounds, owners

    def __len__(self) -> int:
        return len(self.owners)

    def size(self, block: int) -> int:
        return int(self.bounds[block + 1] - self.bounds[block])

    def blocks_of(self, rank: int) -> list[int]:
        return np.flatnonzero(self.owners == rank).tolist()

    def rows_of(self, rank: int) -> range:
        blocks = self.blocks_of(rank)
        return range(self.bounds[blocks[0]], self.bounds[blocks[-1] + 1])

    def ids(self, block: int) -> slice | np.ndarray:
        """The original ids of a block's rows, which ascend."""
        return slice(int(self.bounds[block]), int(self.bounds[block + 1]))

    def positions(self, ids: np.ndarray) -> np.ndarray:
        return ids


def intervals(shares: np.ndarray, most: int) -> Layout:
    """Rank r has the rows `shares[r]` to `shares[r + 1]`, in one or more equal blocks."""
    bounds, owners = [0], []
    for rank, (low, high) in enumerate(itertools.pairwise(shares.tolist())):
        count = max(1, -(-(high - low) // most))
        bounds += [low + (high - low) * (i + 1) // count for i in range(count)]
        owners += [rank] * count
    return Layout(np.array(bounds), np.array(owners))


class Chunk(NamedTuple):
    """Edges with local ids: `near` within its block, and `far` within the fetched rows."""

    near: np.ndarray
    far: np.ndarray
    grouping: Grouping


class Wanted:
    """The only vertices whose edges some phases need. Pruned chunks are cached while it lives."""

    def __init__(self, ids: np.ndarray, count: int) -> None:
        self.mask = np.zeros(count, bool)
        self.mask[ids if count else ids[:0]] = True
        self.is_few = np.count_nonzero(self.mask) < _MOST_WANTED * count


class Grid(Layout):
    """The edges between two blocks are a cell, and a cell is cut into chunks of `most` edges.

    The chunks are the blocks of the edges' own space. A rank keeps the cells that touch its blocks.
    `transient` says that nothing built for a chunk may stay in memory after its use.
    """

    def __init__(
        self,
        edges: AllEdges | OwnEdges,
        layouts: tuple[Layout, Layout],
        most: int,
        store: Store,
        rank: int,
        transient: bool,
        is_indexed: bool,
    ) -> None:
        self.layouts, self._store, self._transient = layouts, store, transient
        counts: dict[Cell, int] = {}
        for cell, ids, _ in self._runs(edges):
            counts[cell] = counts.get(cell, 0) + len(ids)
        self.cells: dict[Cell, range] = {}  # the chunks of each that has edges
        self._cell_of: list[Cell] = []
        bounds = [0]
        for cell, count in sorted(counts.items()):
            pieces, first = -(-count // most), bounds[-1]
            self.cells[cell] = range(len(self._cell_of), len(self._cell_of) + pieces)
            self._cell_of += [cell] * pieces
            bounds += [first + count * (i + 1) // pieces for i in range(pieces)]
        owners = layouts[0].owners[[cell[0] for cell in self._cell_of]]
        super().__init__(np.array(bounds), owners)

        # For each cell: the two ends within their blocks, and the original ids.
        self._edges: dict[Cell, list[Block]] = {
            cell: [store.empty((count,), INT32) for _ in range(3)]
            for cell, count in counts.items()
            if rank in (layouts[0].owners[cell[0]], layouts[1].owners[cell[1]])
        }
        self._positions = np.empty(edges.count if is_indexed else 0, INT32)
        filled = dict.fromkeys(counts, 0)
        for cell, ids, positions in self._runs(edges):
            span = slice(filled[cell], filled[cell] + len(ids))
            filled[cell] = span.stop
            if is_indexed:
                first = bounds[self.cells[cell].start]
                self._positions[ids] = np.arange(first + span.start, first + span.stop)
            if cell in self._edges:
                within = (at - side.bounds[b] for at, side, b in zip(positions, layouts, cell))
                for block, column in zip(self._edges[cell], (*within, ids)):
                    block[span] = column
        for columns in () if edges.is_ordered else self._edges.values():
            order = np.argsort(columns[2][:])
            for block in columns:
                block[:] = block[:][order]
        self.imbalance = edges.imbalance
        self._used: dict[tuple[Cell, int], Block | None] = {}
        self._ends: dict[tuple[int, int], tuple[Block, Block]] = {}
        self._groupings: dict[tuple[int, int, int], _StoredGrouping | Grouping] = {}
        self._pruned: weakref.WeakKeyDictionary[Wanted, dict] = weakref.WeakKeyDictionary()

    def _runs(
        self, edges: AllEdges | OwnEdges
    ) -> Iterator[tuple[Cell, np.ndarray, list[np.ndarray]]]:
        """The edges, a slab at a time and by cell: their ids, and the positions of their ends."""
        width = len(self.layouts[1])
        if not all(layout.bounds[-1] for layout in self.layouts):
            return  # an index into no rows names none
        for ids, ends in edges:
            positions = [layout.positions(end) for layout, end in zip(self.layouts, ends)]
            row, column = (
                np.searchsorted(layout.bounds[1:], at, "right")
                for layout, at in zip(self.layouts, positions)
            )
            # Narrow keys are sorted by radix.
            keys = (row * width + column).astype(np.min_scalar_type(len(self.layouts[0]) * width))
            order = np.argsort(keys, kind="stable")
            for run in np.split(order, np.flatnonzero(np.diff(keys[order])) + 1):
                yield divmod(int(keys[run[0]]), width), ids[run], [at[run] for at in positions]

    def ids(self, block: int) -> np.ndarray:
        return self._column(block, 2)

    def positions(self, ids: np.ndarray) -> np.ndarray:
        return self._positions[ids]

    def end_ids(self, number: int, side: int) -> np.ndarray:
        """One end of a chunk's edges, if that end's rows are in intervals."""
        first = self.layouts[side].bounds[self._cell_of[number][side]]
        return self._column(number, side) + INT32.type(first)

    def used(self, cell: Cell, side: int) -> np.ndarray | None:
        """The rows of one of a cell's blocks that its edges name, or None for nearly all."""
        block = self._used_block(cell, side)
        return None if block is None else block[:]

    def moved_rows(self, cell: Cell, side: int) -> int:
        block = self._used_block(cell, side)
        return self.layouts[side].size(cell[side]) if block is None else block.shape[0]

    def chunk(self, number: int, side: int, wanted: Wanted | None = None, end: int = 0) -> Chunk:
        """A chunk grouped by the end `side`. That is worked out at its first use.

        The grouping leaves out the edges whose `end` is not `wanted`.
        """
        cell = self._cell_of[number]
        if (number, side) not in self._ends:
            near, far = self._column(number, side), self._column(number, 1 - side)
            if (used := self.used(cell, 1 - side)) is not None:
                far = np.searchsorted(used, far).astype(INT32)
            self._ends[number, side] = self._store.kept(near), self._store.kept(far)
        near, far = (block[:] for block in self._ends[number, side])
        known = self._pruned.setdefault(wanted, {}) if wanted else self._groupings
        if (number, side, end) not in known:
            count = self.layouts[side].size(cell[side])
            if wanted:
                mask = wanted.mask[self.layouts[end].ids(cell[end])]
                edges = np.flatnonzero(mask[self._column(number, end)])
                grouping = Grouping(near[edges], count, far[edges])
                grouping.order[:-LOOKAHEAD] = edges[grouping.order[:-LOOKAHEAD]]
            else:
                grouping = Grouping(near, count, far)
            stored = _StoredGrouping(grouping, self._store) if self._transient else grouping
            known[number, side, end] = stored
        kept = known[number, side, end]
        return Chunk(near, far, kept if isinstance(kept, Grouping) else kept.loaded())

    def _column(self, number: int, column: int) -> np.ndarray:
        cell = self._cell_of[number]
        start = int(self.bounds[number] - self.bounds[self.cells[cell].start])
        return self._edges[cell][column][start : start + self.size(number)]

    def _used_block(self, cell: Cell, side: int) -> Block | None:
        if (cell, side) not in self._used:
            named = np.zeros(self.layouts[side].size(cell[side]), bool)
            for number in self.cells[cell]:
                named[self._column(number, side)] = True
            used = np.flatnonzero(named).astype(INT32)
            is_sparse = len(used) < _SPARSE * len(named)
            self._used[cell, side] = self._store.kept(used) if is_sparse else None
        return self._used[cell, side]


class _StoredGrouping:
    """Each load is a new object with new arrays, so a GPU's copies of them die with it."""

    def __init__(self, grouping: Grouping, store: Store) -> None:
        arrays: list[np.ndarray] = [grouping.start, grouping.order, grouping.neighbours]
        self._blocks = list(map(store.kept, arrays))

    def loaded(self) -> Grouping:
        return Grouping.of(*(block[:] for block in self._blocks))
