"""A loop nest as a Numba CUDA kernel. A mapping arranges the parts of a pass over edges."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from gdsl.codegen.cpu.strided import type_name
from gdsl.codegen.cuda.frame import Frame, Printed
from gdsl.codegen.cuda.lanes import BLOCK, WARP
from gdsl.codegen.cuda.loop_body import LoopBody
from gdsl.codegen.cuda.row_storage import RowInMemory
from gdsl.codegen.cuda.scopes import Scope, Value
from gdsl.codegen.loops import LoopNest, State
from gdsl.codegen.parameters import Parameter, Role
from gdsl.codegen.sorted_arrays import sorted_arrays
from gdsl.ir.core import INT32, INT64, Node
from gdsl.ir.printer import label
from gdsl.ir.relations import SCAN
from gdsl.ir.rows import Fold
from gdsl.passes.memory import row_bytes

_LARGE_BLOCK = 512  # for work that one block does alone
_SHARED_BYTES = 20 << 10  # for one merge. A kernel may have two, and 48 KB in all

Place = Callable[[Node], RowInMemory]  # where each field of a saved state lies


class Printer:
    def __init__(self, nest: LoopNest, most_lanes: int = WARP, block: int = BLOCK) -> None:
        self.nest, self.frame = nest, Frame(nest, most_lanes, block)
        self.top = LoopBody(self.frame, self.frame.top)
        self.top.prepare(nest.setup)
        self.top.start(nest.totals.states)

    def finish(self, name: str) -> Printed:
        """Each block leaves its totals, for `print_totals` to merge."""
        frame, states = self.frame, self.nest.totals.states
        if states:
            first = frame.number(Parameter(Role.FIRST_PART), "first_part")
            part = frame.top.let("part", f"{first} + {frame.block_number}")
            self.merge_groups(self.top, states)
            with frame.top.block(f"if {frame.group} == 0") as leader:
                self.save(self.top.inside(leader), states, self.place(Role.PARTIALS, part))
        return frame.finish(name)

    def vertices(self) -> Value:
        return self.frame.number(Parameter(Role.SIZE, self.nest.kernel.space), "count")

    def slots(self, v: Value) -> tuple[Value, Value]:
        """Where the edges of `v` begin and end."""
        start = self.frame.pointer(Parameter(Role.START), "start", INT64)
        low = v.scope.let("low", f"gpu.load({start}, {v})")
        return low, v.scope.let("high", f"gpu.load({start}, {v} + 1)")

    def prologue(self, v: Value) -> LoopBody:
        vertex = self.top.inside(v.scope, v)
        assert self.nest.kernel.index is not None
        vertex.ids[self.nest.kernel.index] = v
        vertex.start(self.nest.reductions.states)
        return vertex

    def edges(self, vertex: LoopBody, low: object, high: object) -> None:
        scans = [x for x in self.nest.reductions.results if x.op is SCAN]
        with vertex.scope.loop("slot", low, high) as slot:
            if scans and scans[0].attrs["backwards"]:
                slot = slot.scope.let("slot", f"{low} + {high} - 1 - {slot}")
            self.step(self.at_slot(vertex, slot))

    def step(self, edge: LoopBody) -> None:
        nest, frame = self.nest, self.frame
        scans = {x: state for x, state in nest.reductions.results.items() if x.op is SCAN}
        edge.prepare(nest.edges)
        edge.store({state.current: frame.row(x, edge.row) for x, state in scans.items()})
        edge.store({x: frame.row(x, edge.row) for x in nest.edge_stores})
        states = [*nest.reductions.states, *nest.edge_totals.states]
        edge.update(states, [state.stepped for state in states])

    def at_slot(self, vertex: LoopBody, slot: Value) -> LoopBody:
        order, body = self.frame.pointer(Parameter(Role.ORDER), "order", INT32), slot.scope
        edge = self.at_edge(vertex, body.let("e", f"gpu.load({order}, {slot})"), slot)
        for node in filter(self.nest.is_neighbour, self.nest.edges):
            neighbours = self.frame.pointer(Parameter(Role.NEIGHBOURS), "neighbours", INT32)
            edge.ids[node] = body.let("u", f"gpu.load({neighbours}, {slot})")
        return edge

    def at_edge(self, vertex: LoopBody, e: Value, slot: Value) -> LoopBody:
        edge = vertex.inside(e.scope, e)
        for node in sorted_arrays(self.nest):
            edge.homes[node] = self.frame.state_row(node, Role.SORTED, slot)
        return edge

    def epilogue(self, vertex: LoopBody, scope: Scope) -> None:
        after = vertex.inside(scope)
        after.ids.clear()
        for member, state in self.nest.reductions.results.items():
            after.homes[member] = after.homes[state.current]
        self.row(after)

    def row(self, body: LoopBody) -> None:
        nest, states = self.nest, self.nest.row_totals.states
        body.prepare(nest.epilogue)
        targets = {x: self.frame.row(x, body.row) for x in nest.row_stores}
        body.store(targets, shared=nest.kernel.space is None)
        body.update(states, [state.stepped for state in states])

    def place(self, role: Role, row: Value) -> Place:
        return lambda like: self.frame.state_row(like, role, row)

    def join_pieces(self, vertex: LoopBody, low: object, high: object) -> None:
        """Merge in these pieces of a cut vertex, which the launch before has left."""
        with vertex.scope.loop("p", low, high) as p:
            earlier = self.place(Role.EARLIER, p)
            self.merge(vertex.inside(p.scope), self.nest.reductions.states, earlier)

    def leave_piece(self, vertex: LoopBody, piece: Value) -> None:
        with vertex.scope.block(f"if {piece} >= 0") as cut:
            place = self.place(Role.PIECES, piece)
            self.save(vertex.inside(cut), self.nest.reductions.states, place)

    def save(self, body: LoopBody, states: Sequence[State], place: Place) -> None:
        body.store({state.current: place(state.current) for state in states})

    def merge(self, body: LoopBody, states: Sequence[State], place: Place) -> None:
        """Merge in the states of the edges that come next."""
        for state in states:
            body.homes[state.other] = place(state.current)
        merged = [state.merged for state in states]
        body.prepare(self.nest.work(merged))
        body.update(states, merged)

    def merge_groups(self, body: LoopBody, states: Sequence[State], first: object = 1) -> None:
        """Merge a block's states into its first group's, as a tree from the distance `first`."""
        frame, group = self.frame, self.frame.group
        fits = frame.groups * sum(row_bytes(state.current) for state in states) <= _SHARED_BYTES
        rows: dict[Node, RowInMemory] = {}
        for like in (state.current for state in states):
            if fits:
                array = f"gpu.shared_array({frame.groups * like.size}, gpu.{type_name(like.dtype)})"
                shared = frame.top.variable(f"{label(like)}_shared", array)
                rows[like] = frame.row_at(like, shared.name, group)._replace(exclusive=False)
            else:
                rows[like] = frame.scratch(like)

        distance = body.scope.variable("distance", str(first))
        with body.scope.block(f"while {distance} < {frame.groups}") as step:
            self.save(body.inside(step), states, rows.__getitem__)
            step.line("gpu.sync_block()")
            with step.block(f"if {group} & (2 * {distance} - 1) == 0") as taker:
                others = {
                    like: row._replace(base=f"{row.base} + {distance} * {like.size}", scope=taker)
                    for like, row in rows.items()
                }
                self.merge(body.inside(taker), states, others.__getitem__)
            step.line("gpu.sync_block()")
            step.line(f"{distance} *= 2")


def print_rows(nest: LoopNest, name: str) -> Printed:
    """A kernel with no pass over edges."""
    space, folds = nest.kernel.space, [x for x in nest.epilogue if isinstance(x.op, Fold)]
    is_long = space is None and any(x.size == 1 and x.args[0].size > BLOCK for x in folds)
    printer = Printer(nest, block=_LARGE_BLOCK if is_long else BLOCK)
    frame = printer.frame
    if space is None:
        printer.row(printer.top)
    else:
        first, last = (frame.number(Parameter(Role.NAMED, x), x) for x in ("first", "last"))
        start = f"{first} + {frame.worker}"
        with frame.top.loop("e" if space.edges else "v", start, last, "workers") as row:
            printer.row(printer.top.inside(row.scope, row))
    return printer.finish(name)


def print_totals(nest: LoopNest, name: str) -> Printed:
    """Each worker merges a `run` of partial totals, and each block its workers'.

    A launch of one block gives the results. One of several leaves partial totals for the next.
    """
    printer = Printer(nest, block=_LARGE_BLOCK)
    frame, (states, results) = printer.frame, nest.totals
    parts, run = (frame.number(Parameter(role), role) for role in (Role.PARTS, Role.RUN))
    first = frame.top.let("first", f"{frame.worker} * {run}")
    with frame.top.loop("p", first, f"gpu.minimum({first} + {run}, {parts})") as p:
        printer.merge(printer.top.inside(p.scope), states, printer.place(Role.PARTIALS, p))
    printer.merge_groups(printer.top, states)
    block = frame.block_number
    with frame.top.block(f"if {frame.group} == 0 and workers > {frame.groups}") as leader:
        printer.save(printer.top.inside(leader), states, printer.place(Role.MERGED, block))
    with frame.top.block(f"if {frame.group} == 0 and workers == {frame.groups}") as last:
        body = printer.top.inside(last)
        for total in filter(results.__contains__, nest.kernel.writes):
            body.store({results[total].current: frame.row(total, None)})
    return frame.finish(f"{name}_totals")
