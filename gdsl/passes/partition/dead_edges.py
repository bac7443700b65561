"""Dead-edge elimination: the edges that a streamed pass may skip. Rows are not renumbered."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from gdsl.ir.core import Node, Space
from gdsl.ir.products import OUTER
from gdsl.ir.relations import REDUCE, TOTAL, is_graph_end
from gdsl.passes.notes import note
from gdsl.passes.pruning.demand import Demand
from gdsl.passes.pruning.row_sets import Image


class LiveEdges(NamedTuple):
    """The edges whose `end` is one of the rows of `space` that `ids` names."""

    ids: Node
    space: Space
    end: Node


def live_edges(demand: Demand, index: Node, members: Sequence[Node]) -> LiveEdges | None:
    """The edges that are enough for a pass along `index` that gives `members`."""
    if not is_graph_end(index) or any(x.op not in (REDUCE, TOTAL, OUTER) for x in members):
        return None
    visited = demand.sets.union(demand.needs(x, demand.home(x, None))[0] for x in members)
    if not (visited and (edges := visited.preimage) and is_graph_end(edges.ids)):
        return None
    term, *others = edges.targets.terms
    is_ours = edges.ids.attrs["port"].relation is index.attrs["port"].relation
    if others or not is_ours or term != Image(term.ids, None):
        return None
    note("skipped", members[0], "Edges into rows that nothing reads are left out.")
    return LiveEdges(term.ids, edges.targets.space, edges.ids)
