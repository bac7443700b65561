"""State cached across streamed calls on the same graphs: blocks, grids and constant values."""

from __future__ import annotations

import functools
import os
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np

from gdsl.errors import DataError
from gdsl.graph.indexed import UnreadEnd
from gdsl.graph.mapped import slabs
from gdsl.ir.core import Node, Space, walk
from gdsl.ir.leaves import INPUT, Port, Relation
from gdsl.passes.partition.dead_edges import LiveEdges
from gdsl.passes.partition.relations import target_of
from gdsl.runtime.binding import Binding, Formulas, Memo
from gdsl.runtime.cuda.arrays import kept_with
from gdsl.runtime.ranks import Ranks
from gdsl.runtime.residency import on_host
from gdsl.streaming.block_transfer import carrier_for
from gdsl.streaming.grid import Grid, Layout, Wanted, intervals
from gdsl.streaming.plan import Plan
from gdsl.streaming.shares import AllEdges, OwnEdges, balanced_shares
from gdsl.streaming.storage import Block, Disk, HostMemory

_SLAB_EDGES = 1 << 12, 1 << 18  # that are sorted into cells together
_SORTING_BYTES = 256  # of the limit, for each of those


class Session:
    """It holds no argument, so that it can be dropped when a graph dies."""

    def __init__(self, plan: Plan, binding: Binding, limit: int | None, ranks: Ranks) -> None:
        self.plan, self.ranks, self.limit = plan, ranks, limit
        self._relations = relations = plan.partition.relations
        self._of_indices = of_indices = plan.partition.of_indices
        graphs = [relation for space, relation in relations.items() if space not in of_indices]
        self.sizes = dict(binding.sizes)
        self.sizes |= {s: self.sizes[r.targets[0]] for s, r in of_indices.items()}
        self.whole = {space: self.sizes[space] for space in plan.partition.whole}
        self._slab = int(np.clip((limit or 1 << 40) // _SORTING_BYTES, *_SLAB_EDGES))
        graph_ends = [end for graph in graphs for end in graph.indices]
        shares = {}
        for space in plan.spaces:
            ends = [_array(binding, end) for end in graph_ends if target_of(end) is space]
            shares[space] = balanced_shares(self.sizes[space], ends, ranks.size, self._slab)
        largest = {space: int(np.diff(bounds).max()) for space, bounds in shares.items()}
        self.blocking = plan.blocking(self.sizes, largest, ranks.size, limit)
        self.on_disk = limit is not None and plan.device == "cpu"
        self.stays_on_gpu = limit is None and plan.device != "cpu"
        self.carrier = carrier_for(plan.device, limit, self.blocking.peak_bytes)
        self.layouts: dict[Space, Layout] = {
            space: intervals(bounds, self.blocking.most[space]) for space, bounds in shares.items()
        }
        for graph in graphs:
            self.layouts[graph.space] = self._graph_grid(graph, binding)
        self.checksum = 0  # of the graphs, for ranks to compare
        for end in graph_ends if ranks.size > 1 else ():
            given = _array(binding, end)
            is_unread = isinstance(given, UnreadEnd)
            for _, ids in slabs(given.files.degree(given.end) if is_unread else given):
                self.checksum = zlib.crc32(ids.data, self.checksum)
        self._indices = {
            space: (formulas := Formulas([r.ids]), Memo[Grid](formulas))
            for space, r in of_indices.items()
            if not r.computed
        }
        inputs = [node for node in walk(plan.partition.constants) if node.op is INPUT]
        scalars = [node for node in inputs if node.attrs["port"].kind == "scalar"]
        self.constants = Memo[dict[Node, Any]](Formulas(scalars))
        self.laid: dict[tuple[Port, int], Block] = {}  # constant arguments, by block
        self._wanted: dict[tuple[Node, Space], Memo[Wanted]] = {}

    def index_grid(self, space: Space, binding: Binding, computed: Callable[[Node], Any]) -> Grid:
        """The grid of an index array, which is built again whenever that changes."""
        relation = self._of_indices[space]
        if relation.computed:
            return self._grid(relation, None, computed(relation.ids))
        formulas, memo = self._indices[space]
        return memo.get(binding, lambda _: self._grid(relation, None, formulas(binding)[0]))

    def wanted(self, rows: LiveEdges, binding: Binding) -> Wanted:
        """Made again whenever the ids change."""
        key = rows.ids, rows.space
        if key not in self._wanted:
            self._wanted[key] = Memo(Formulas([rows.ids]))

        def marked(_: Binding) -> Wanted:
            return Wanted(Formulas([rows.ids])(binding)[0], self.sizes[rows.space])

        return self._wanted[key].get(binding, marked)

    def require_same_edges(self) -> None:
        """Ranks that have each read their own edges must agree on those that they share."""
        grids = [layout for layout in self.layouts.values() if isinstance(layout, Grid)]
        own = [grid.imbalance for grid in grids if grid.imbalance is not None]
        if own and any(map(sum, zip(*self.ranks.gathered(own)))):
            raise DataError(
                "A converted graph lists other edges by source than by destination. It is "
                "damaged, or the ranks have different copies. Convert the data set again."
            )

    def _graph_grid(self, relation: Relation, binding: Binding) -> Grid:
        """Programs that cut a graph alike, such as training and evaluation, share its grid."""
        first, second = (_array(binding, end) for end in relation.indices)
        layouts = [self.layouts[target] for target in relation.targets]
        cut = [(layout.bounds.tobytes(), layout.owners.tobytes()) for layout in layouts]
        settings = self.blocking.most[relation.space], self._is_indexed(relation), self.on_disk
        key = *cut, *settings, self.limit is None, self.ranks.rank, os.getpid()
        return kept_with(first, key, functools.partial(self._grid, relation, first, second))

    def _grid(self, relation: Relation, first: Any, second: Any) -> Grid:
        layouts = self.layouts[relation.targets[0]], self.layouts[relation.targets[1]]
        rank, is_indexed = self.ranks.rank, self._is_indexed(relation)
        edges: AllEdges | OwnEdges
        if isinstance(second, UnreadEnd) and first is not None and not is_indexed:
            edges = OwnEdges((first, second), [x.rows_of(rank) for x in layouts], self._slab)
        else:
            first = None if first is None else on_host(first)
            edges = AllEdges(first, on_host(second), self._slab)
        most, store = self.blocking.most[relation.space], Disk() if self.on_disk else HostMemory()
        return Grid(edges, layouts, most, store, rank, self.limit is not None, is_indexed)

    def _is_indexed(self, relation: Relation) -> bool:
        return any(relation.space in other.targets for other in self._relations.values())


def _array(binding: Binding, node: Node) -> Any:
    return binding.arrays[node.attrs["port"]]
