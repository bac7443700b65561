"""Order a program's work as sweeps over blocks of rows, with as few sweeps as can be."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Sequence

from gdsl.ir import rows
from gdsl.ir.core import Node, Space, walk
from gdsl.ir.leaves import INPUT, ROW_ID, SIZE
from gdsl.ir.products import LINEAR, OUTER
from gdsl.ir.relations import GATHER, REDUCE, SCAN, TOTAL, VIEW
from gdsl.passes import costs, stages
from gdsl.passes.partition.dead_edges import LiveEdges, live_edges
from gdsl.passes.partition.relations import IndexRelation, along_edges, target_of
from gdsl.passes.pruning.demand import Demand

_THRIFT = 8  # what is stored here waits on a disk, or takes the room of larger blocks


@dataclasses.dataclass(eq=False)
class Phase:
    """One sweep over the blocks of `space`, or with no space, work on values that are not cut.

    With an `index`, each block first meets its chunks of edges, which give `on_edges`. Then its
    rows give `on_rows`. A `view` is alone in its phase, and puts all the blocks together.
    """

    space: Space | None
    index: Node | None = None
    backwards: bool = False  # the order of the chunks, which matters only to a scan
    view: Node | None = None
    once: bool = False  # it depends only on graphs and constants
    wanted: LiveEdges | None = None  # the only edges that matter
    on_edges: list[Node] = dataclasses.field(default_factory=list)
    on_rows: list[Node] = dataclasses.field(default_factory=list)
    reads: dict[Node, None] = dataclasses.field(default_factory=dict)  # of earlier phases
    writes: list[Node] = dataclasses.field(default_factory=list)
    last_reads: list[Node] = dataclasses.field(default_factory=list)


def unshaped(node: Node) -> Node:
    while node.op is rows.RESHAPE:
        node = node.args[0]
    return node


class Partition:
    """The phases of a program. Every space is cut into blocks, except the `whole` ones."""

    def __init__(self, outputs: Sequence[Node], whole: Collection[Space]) -> None:
        self.whole = whole
        rewritten, relations = along_edges(outputs, whole)
        self.outputs = [rewritten[output] for output in outputs]
        self.relations = {relation.space: relation for relation in relations}
        self.of_indices = {r.space: r for r in relations if isinstance(r, IndexRelation)}
        self.phases: list[Phase] = []
        self.home: dict[Node, Phase] = {}
        self.constants = list(stages.cut_fixed(self.outputs).earlier.values())
        wanted = [*(r.ids for r in self.of_indices.values() if r.computed), *self.outputs]
        roots = [*self.constants, *wanted]
        self.nodes = walk(roots, operands=lambda x: [*self._computed_index(x), *x.args])
        placed, once = self._placed(roots), set(walk(self.constants))
        for node in self.nodes:
            if node in placed:
                self._place(node, node in once)
        last_reader = {node: phase for phase in self.phases for node in phase.reads}
        results = set(map(unshaped, self.outputs))
        for node, phase in self.home.items():
            if node in results or node in last_reader:
                phase.writes.append(node)
            reader = last_reader.get(node)
            if reader and reader.once == phase.once and node not in results:
                reader.last_reads.append(node)
        self._find_wanted(Demand(outputs), rewritten)

    def _find_wanted(self, demand: Demand, rewritten: dict[Node, Node]) -> None:
        originals: dict[Node, list[Node]] = {}
        for old, new in rewritten.items():
            originals.setdefault(new, []).append(old)
        given = {relation.ids for relation in self.of_indices.values() if not relation.computed}
        for phase in self.phases:
            known = phase.on_edges and all(node in originals for node in phase.on_edges)
            if phase.index in originals and known and not phase.once:
                members = [old for node in phase.on_edges for old in originals[node]]
                wanted = live_edges(demand, originals[phase.index][0], members)
                phase.wanted = wanted if wanted and wanted.ids in given else None

    def is_cut(self, node: Node) -> bool:
        return node.space is not None and node.space not in self.whole

    def is_total(self, node: Node) -> bool:
        """Whether every block adds to it."""
        crosses = node.op in (TOTAL, OUTER, REDUCE)
        return crosses and self.is_cut(node.args[0]) and not self.is_cut(node)

    def is_given(self, node: Node) -> bool:
        return node.op in (INPUT, SIZE) or (node.op is ROW_ID and self.is_cut(node))

    def tables(self, node: Node) -> Sequence[Node]:
        """The arguments of which `node` reads other rows than its own."""
        if node.op in (REDUCE, SCAN):
            return [x for x in node.args[2 + node.attrs["reducer"].arity :] if self.is_cut(x)]
        if node.op is GATHER and self.is_cut(node.args[0]):
            return node.args[:1]
        return node.args if self._joins_blocks(node) else ()

    def work(self, members: Sequence[Node]) -> list[Node]:
        """All that gives `members` at one row, down to the other values that have a phase."""

        def operands(node: Node) -> Sequence[Node]:
            if node not in members and node in self.home:
                return ()
            tables = self.tables(node)
            follows = node.op is SCAN or (node.op in (GATHER, REDUCE) and self._has_end(node))
            args = node.args[1:] if follows else node.args
            return [] if follows and node.op is GATHER else [x for x in args if x not in tables]

        return walk(members, operands=operands)

    def _has_end(self, node: Node) -> bool:
        return self.is_cut(node.args[0] if node.op is GATHER else node)

    def _joins_blocks(self, node: Node) -> bool:
        return node.op is VIEW and (self.is_cut(node) or self.is_cut(node.args[0]))

    def _computed_index(self, node: Node) -> list[Node]:
        """What must be known before the grid that `node` walks can be built."""
        relation = self.of_indices.get(node.args[0].space) if node.op in (REDUCE, SCAN) else None  # type: ignore[arg-type]
        return [relation.ids] if relation and relation.computed else []

    def _placed(self, wanted: Sequence[Node]) -> set[Node]:
        """The values that are computed in one phase. Any other is recomputed where it is used."""
        placed = set(wanted)
        for node in self.nodes:
            placed.update(self.tables(node))
            is_dense = node.op is LINEAR and not node.on_edges
            is_dear = (node.op in (REDUCE, SCAN) or is_dense) and self.is_cut(node)
            if is_dear or self.is_total(node) or self._joins_blocks(node):
                placed.add(node)
        placed = set(map(unshaped, placed))
        placed |= set(filter(self.is_cut, costs.kept_on_vertices(self.nodes, placed)))
        placed |= set(filter(self.is_cut, costs.kept_on_edges(self.nodes, placed, thrift=_THRIFT)))
        return {node for node in placed if not self.is_given(node)}

    def _place(self, node: Node, once: bool) -> None:
        work = self.work([node])
        here = [x for x in work if x in self.home]
        tables = [t for x in work if x not in self.home for t in self.tables(x)]
        tables = [x for x in map(unshaped, tables + self._computed_index(node)) if x in self.home]
        # A table or a total is complete only when its whole phase is.
        earliest = (
            self.phases.index(self.home[x]) + (x in tables or self.is_total(x))
            for x in (*here, *tables)
        )
        first = max(earliest, default=0)
        new, on_edges = self._phase_for(node, once)
        fitting = (p for p in self.phases[first:] if self._fits(node, p, new))
        phase = next(fitting, new)
        if phase is new:
            self.phases.append(new)
        (phase.on_edges if on_edges else phase.on_rows).append(node)
        self.home[node] = phase
        phase.reads |= {x: None for x in (*here, *tables) if self.home[x] is not phase}

    def _phase_for(self, node: Node, once: bool) -> tuple[Phase, bool]:
        """A new phase that could give `node`, and whether from its edges."""
        if self._joins_blocks(node):
            return Phase(None, view=node, once=once), False
        if node.op in (REDUCE, SCAN) and self.is_cut(node):
            index, backwards = node.args[0], node.attrs.get("backwards", False)
            return Phase(target_of(index), index, backwards, once=once), True
        swept = node.args[0] if self.is_total(node) else node
        if swept.space in self.relations:
            index = self.relations[swept.space].indices[0]
            return Phase(target_of(index), index, once=once), True
        return Phase(swept.space if self.is_cut(swept) else None, once=once), False

    def _fits(self, node: Node, phase: Phase, new: Phase) -> bool:
        if phase.view or new.view or phase.once != new.once:
            return False
        if new.index is None:
            return phase.space is new.space
        if phase.index and self.is_total(node):  # either end will do
            return phase.index.space is new.index.space
        return phase.index is new.index and phase.backwards == new.backwards
