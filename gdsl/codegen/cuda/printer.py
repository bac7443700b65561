"""A loop nest as a Numba CUDA kernel. A mapping arranges the parts of an advance."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from gdsl.codegen.cuda.frame import Frame, Printed
from gdsl.codegen.cuda.homes import Memory
from gdsl.codegen.cuda.lanes import WARP
from gdsl.codegen.cuda.level import Level
from gdsl.codegen.cuda.scopes import Scope, Value
from gdsl.codegen.loops import LoopNest, State
from gdsl.codegen.source import Parameter
from gdsl.ir.core import INT32, INT64, Node
from gdsl.ir.relations import SCAN

FAN_IN = 32  # partial totals that one worker merges

Place = Callable[[Node], Memory]  # where each field of a saved state lies


class Printer:
    def __init__(self, nest: LoopNest, most_lanes: int = WARP) -> None:
        self.nest, self.frame = nest, Frame(nest, most_lanes)
        self.top = Level(self.frame, self.frame.top)
        self.top.prepare(nest.setup)
        self.top.start(nest.totals.states)

    def finish(self, name: str) -> Printed:
        """Each worker leaves its totals, for `print_totals` to merge."""
        frame, states = self.frame, self.nest.totals.states
        if states:
            first = frame.number(Parameter("first_part"), "first_part")
            part = frame.top.let("part", f"{first} + {frame.worker}")
            self.save(self.top, states, lambda like: frame.state_row(like, "partials", part))
        return frame.finish(name)

    def vertices(self) -> Value:
        return self.frame.number(Parameter("size", self.nest.kernel.space), "count")

    def slots(self, v: Value) -> tuple[Value, Value]:
        """Where the edges of `v` begin and end."""
        start = self.frame.pointer(Parameter("start"), "start", INT64)
        low = v.scope.let("low", f"gpu.load({start}, {v})")
        return low, v.scope.let("high", f"gpu.load({start}, {v} + 1)")

    def prologue(self, v: Value) -> Level:
        vertex = self.top.inside(v.scope, v)
        assert self.nest.kernel.index is not None
        vertex.ids[self.nest.kernel.index] = v
        vertex.start(self.nest.reductions.states)
        return vertex

    def edges(self, vertex: Level, low: object, high: object) -> None:
        nest, frame = self.nest, self.frame
        scans = [x for x in nest.reductions.results if x.op is SCAN]
        with vertex.scope.loop("slot", low, high) as slot:
            body = slot.scope
            if scans and scans[0].attrs["backwards"]:
                slot = body.let("slot", f"{low} + {high} - 1 - {slot}")
            edge = self.at_slot(vertex, slot)
            edge.prepare(nest.edges)
            edge.store({nest.reductions.results[x].current: frame.row(x, edge.row) for x in scans})
            edge.store({x: frame.row(x, edge.row) for x in nest.edge_stores})
            states = [*nest.reductions.states, *nest.edge_totals.states]
            edge.update(states, [state.stepped for state in states])

    def at_slot(self, vertex: Level, slot: Value) -> Level:
        order, body = self.frame.pointer(Parameter("order"), "order", INT32), slot.scope
        edge = vertex.inside(body, body.let("e", f"gpu.load({order}, {slot})"))
        for node in filter(self.nest.is_neighbour, self.nest.edges):
            neighbours = self.frame.pointer(Parameter("neighbours"), "neighbours", INT32)
            edge.ids[node] = body.let("u", f"gpu.load({neighbours}, {slot})")
        return edge

    def epilogue(self, vertex: Level, scope: Scope) -> None:
        after = vertex.inside(scope)
        after.ids.clear()
        for member, state in self.nest.reductions.results.items():
            after.homes[member] = after.homes[state.current]
        self.row(after)

    def row(self, level: Level) -> None:
        nest, states = self.nest, self.nest.row_totals.states
        level.prepare(nest.epilogue)
        targets = {x: self.frame.row(x, level.row) for x in nest.row_stores}
        level.store(targets, shared=nest.kernel.space is None)
        level.update(states, [state.stepped for state in states])

    def save(self, level: Level, states: Sequence[State], place: Place) -> None:
        level.store({state.current: place(state.current) for state in states})

    def merge(self, level: Level, states: Sequence[State], place: Place) -> None:
        """Merge in the states of the edges that come next."""
        for state in states:
            level.homes[state.other] = place(state.current)
        merged = [state.merged for state in states]
        level.prepare(self.nest.work(merged))
        level.update(states, merged)


def print_rows(nest: LoopNest, name: str) -> Printed:
    """A kernel with no pass over edges."""
    printer = Printer(nest)
    frame, space = printer.frame, nest.kernel.space
    if space is None:
        printer.row(printer.top)
    else:
        count = frame.number(Parameter("size", space), "count")
        with frame.top.loop("e" if space.edges else "v", frame.worker, count, "workers") as row:
            printer.row(printer.top.inside(row.scope, row))
    return printer.finish(name)


def print_totals(nest: LoopNest, name: str) -> Printed:
    """Each worker merges `FAN_IN` partial totals in order. It is launched until one is left."""
    printer = Printer(nest)
    frame, states = printer.frame, nest.totals.states
    parts = frame.number(Parameter("parts"), "parts")
    first = frame.top.let("first", f"{frame.worker} * {FAN_IN}")
    with frame.top.loop("p", first, f"gpu.minimum({first} + {FAN_IN}, {parts})") as p:
        level = printer.top.inside(p.scope)
        printer.merge(level, states, lambda like: frame.state_row(like, "partials", p))
    printer.save(printer.top, states, lambda like: frame.state_row(like, "merged", frame.worker))
    return frame.finish(f"{name}_totals")
