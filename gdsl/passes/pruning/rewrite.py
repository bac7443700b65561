"""Rewrites each value onto a smaller space that has only the rows that are needed.

Before:  h: V[8] = linear(x, W);  s: V[8] = reduce(gather(h, src), dst);  y: N[8] = gather(s, ids)
After:   h: V2[8] = linear(gather(x, rows of V2), W)
         s: V1[8] = reduce(gather(h, src of E1 in V2), dst of E1 in V1)
         y: N[8] = gather(s, ids in V1)

The new indices are inputs, which `runtime/selection.py` makes. A row's id stays what it was, and so
does the mask that dropout gives it.
"""

from __future__ import annotations

import collections
from collections.abc import Collection
from typing import NamedTuple

from gdsl.ir import elementwise as ew
from gdsl.ir import rows
from gdsl.ir.core import BOOL, INT32, Node, Space, Type, at_line, substitute, walk
from gdsl.ir.leaves import INPUT, ROW_ID, Port, Relation, constant, input_of
from gdsl.ir.products import LINEAR, TYPED
from gdsl.ir.relations import GATHER, REDUCE, SCAN, VIEW, is_graph_end
from gdsl.passes.notes import note
from gdsl.passes.pruning.demand import Demand, is_copied, winner_compared
from gdsl.passes.pruning.row_sets import Rows


class Column(NamedTuple):
    """An array for a selection to make, with an entry for each of the rows `at` of `space`.

    The entry starts as the row's id, and is looked up in each of `path` in turn. With `among`, it
    then becomes its position in that set, or 0, or with `is_test` whether it is a member.
    """

    space: Space
    at: Rows | None
    path: tuple[Node, ...] = ()
    among: Rows | None = None
    is_test: bool = False


class Pruned(NamedTuple):
    outputs: list[Node]
    spaces: dict[Rows, Space]
    columns: dict[Port, Column]
    written_rows: dict[int, Rows]  # the outputs that are only some rows of a state


def pruned(demand: Demand, kept: Collection[Rows]) -> Pruned:
    """A set that is not `kept` becomes its whole space. A preimage is kept if its targets are."""
    return _Rewriter(demand, kept).result()


class _Rewriter:
    def __init__(self, demand: Demand, kept: Collection[Rows]) -> None:
        self._demand, self._sets = demand, demand.sets
        self._spaces: dict[Rows, Space] = {}
        counts: collections.Counter[Space] = collections.Counter()
        for subset in sorted(kept, key=lambda x: x.number):
            counts[whole := subset.space] += 1
            self._spaces[subset] = Space(f"{whole}_{counts[whole]}", fineness=whole.fineness)
        self._inputs: dict[Column, Node] = {}
        self._made: dict[tuple[Node, Rows | None], Node] = {}
        for node, homes in reversed(demand.homes.items()):
            for home in homes:
                with at_line(node.line):
                    new = self._made[node, home] = self._rebuilt(node, home)
                new.name = new.name or (node.name if new.args else "")

    def result(self) -> Pruned:
        outputs, written = [], {}
        for position, output in enumerate(self._demand.outputs):
            if not (write := self._demand.writes.get(position)):
                outputs.append(self._fetched(output, None))
                continue
            new = ew.where(*(self._fetched(part, write.rows) for part in write[:3]))
            if self._kept(write.rows):
                written[position] = write.rows
                note("skipped", output, "Only the rows of a table that change are written.")
            outputs.append(
                new if position in written else VIEW(new, space=None, shape=output.shape)
            )
        columns = {node: column for column, node in self._inputs.items()}
        ends = self._relations(outputs, columns)
        outputs = substitute(outputs, ends)
        columns |= {end: columns[node] for node, end in ends.items()}
        used = [*walk(outputs), *ends.values()]
        ports = {node.attrs["port"]: columns[node] for node in used if node in columns}
        return Pruned(outputs, self._spaces, ports, written)

    def _kept(self, subset: Rows | None) -> Rows | None:
        return subset if subset in self._spaces else None

    def _space(self, subset: Rows | None, whole: Space) -> Space:
        return self._spaces.get(subset, whole) if subset else whole

    def _column(
        self,
        space: Space,
        at: Rows | None,
        path: tuple[Node, ...] = (),
        among: Rows | None = None,
        is_test: bool = False,
    ) -> Node:
        at, among = self._kept(at), self._kept(among)
        if not path and at is among:
            return ROW_ID(space=self._space(at, space))
        if not at and not among and len(path) == 1:
            return path[0]
        column = Column(space, at, path, among, is_test)
        if column not in self._inputs:
            shape, dtype = (path[-1].shape, path[-1].dtype) if path else ((), INT32)
            kind = Type(self._space(at, space), shape, BOOL if is_test else dtype)
            name = "is_kept" if is_test else (path and path[0].name) or "rows"
            self._inputs[column] = input_of(Port(name, kind, "fixed"))
        return self._inputs[column]

    def _fetched(self, node: Node, wanted: Rows | None) -> Node:
        """`node` for these rows, wherever it is computed."""
        if node.space is None:
            return self._made[node, None]
        home = self._demand.home(node, wanted)
        if self._kept(home) is self._kept(wanted):
            return self._made[node, home]
        return self._looked_up(node, home, node.space, wanted, (), self._kept(wanted))

    def _looked_up(
        self,
        table: Node,
        home: Rows | None,
        space: Space,
        at: Rows | None,
        path: tuple[Node, ...],
        reached: Rows | None,
    ) -> Node:
        """A row outside `home` is zero if the table has a support, and else is not read."""
        found = GATHER(self._made[table, home], self._column(space, at, path, home))
        if table not in self._demand.supports or self._sets.covers(self._kept(home), reached):
            return found
        return ew.where(self._column(space, at, path, home, True), found, constant(0, table.dtype))

    def _rebuilt(self, node: Node, home: Rows | None) -> Node:
        op, demand, space = node.op, self._demand, node.space
        needs = demand.needs(node, home)
        if op is GATHER and space:
            return self._gather(node, space, home, needs[0])
        if op in (REDUCE, SCAN) and (edges := node.args[0].space) and demand.is_known(node.args[0]):
            targets, at = demand.ends_of(node, home)
            if self._kept(at):
                note("skipped", node, "Edges into rows that nothing reads are left out.")
            index = self._column(edges, at, node.args[:1], targets)
            attrs = node.attrs | {"space": self._space(targets, node.attrs["space"].root)}
            return op(index, *map(self._fetched, node.args[1:], needs[1:]), **attrs)
        args = list(map(self._fetched, node.args, needs))
        if (winner := winner_compared(node)) and space:
            _, visited = demand.ends_of(winner, demand.home(winner, None))
            args[1] = self._column(space, home, (), visited)
        if not space or not self._kept(home):
            return node.with_args(*args)
        if op is ROW_ID:
            return self._column(space, home)
        if op is INPUT and is_copied(node):
            return self._column(space, home, (node,))
        if op in (INPUT, VIEW):
            return GATHER(node.with_args(*args), self._column(space, home))
        if op is rows.BROADCAST:
            return rows.broadcast(args[0], node.shape, self._space(home, space))
        if op is TYPED:
            args[0] = self._column(space, home, node.args[:1])
        if op is LINEAR:
            note("skipped", node, "A product runs only for the rows that are read.")
        return node.with_args(*args)

    def _gather(self, node: Node, space: Space, home: Rows | None, named: Rows | None) -> Node:
        (table, index), demand = node.args, self._demand
        is_known, is_lookup = demand.is_known(index), table.op is GATHER
        if is_known and is_lookup and demand.is_in_place(table) and self._kept(home):
            note("fused", table, "Rows that are looked up are read in place, with no copy.")
            path = index, table.args[1]
            return GATHER(self._fetched(table.args[0], None), self._column(space, home, path))
        if not is_known or not table.space or (index.op is not INPUT and not named):
            return GATHER(self._fetched(table, None), self._fetched(index, home))
        reached = self._sets.image(index, self._kept(home), table.space)
        return self._looked_up(table, demand.home(table, named), space, home, (index,), reached)

    def _relations(self, outputs: list[Node], columns: dict[Node, Column]) -> dict[Node, Node]:
        """Pair the busiest index of each end of some edges, since kernels prefetch along those."""
        traffic: collections.Counter[Node] = collections.Counter()
        targets: dict[Node, Space] = {}
        for node in walk(outputs):
            if node.op in (GATHER, REDUCE, SCAN):
                index = node.args[node.op is GATHER]
                traffic[index] += node.size
                targets[index] = node.args[0].space if node.op is GATHER else node.attrs["space"]  # type: ignore[assignment]
        busiest: dict[tuple[Rows, Relation], dict[Node, Node]] = collections.defaultdict(dict)
        for index, _ in traffic.most_common():
            column = columns.get(index)
            if column and column.at and column.path and is_graph_end(end := column.path[0]):
                busiest[column.at, end.attrs["port"].relation].setdefault(end, index)
        ends: dict[Node, Node] = {}
        for (at, _), pair in busiest.items():
            named = {end.attrs["port"].name: targets[index] for end, index in pair.items()}
            if len(named) == 2:
                ends |= zip(pair.values(), Relation(self._spaces[at], named).indices)
        return ends
