"""A functor's kernel for CUDA. One thread runs it for an edge, so that its effects happen once.

An advance is arranged by the same mappings as a reduction. They see a graph whose vertices are the
frontier's, and whose slots are the positions of their edges.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable

from gdsl.codegen.cuda.frame import Printed
from gdsl.codegen.cuda.lanes import WARP, Stripe
from gdsl.codegen.cuda.loop_body import LoopBody
from gdsl.codegen.cuda.positions import Position
from gdsl.codegen.cuda.printer import Printer
from gdsl.codegen.cuda.row_storage import plain_store
from gdsl.codegen.cuda.scopes import Scope, Value
from gdsl.codegen.loops import EffectNest, LoopNest
from gdsl.codegen.parameters import Parameter, Role
from gdsl.ir.core import BOOL, INT64, Node
from gdsl.ir.effects import POSITION, READ, UPDATE
from gdsl.ir.rows import uniform_value


class EffectPrinter(Printer):
    def __init__(self, nest: EffectNest) -> None:
        super().__init__(nest, most_lanes=1)
        self._frontier, self._work = nest.frontier, nest.work_of_row
        self._leaving = nest.kernel.leaving

    def epilogue(self, vertex: LoopBody, scope: Scope) -> None:
        pass

    def member(self, position: Value) -> Value:
        if self._frontier is None:
            return position
        frontier = self.frame.pointer(Parameter(Role.BUFFER, self._frontier), "frontier", INT64)
        return position.scope.let("member", f"gpu.load({frontier}, {position})")

    def prologue(self, v: Value) -> LoopBody:
        vertex = self.top.inside(v.scope, v)
        assert self.nest.kernel.index is not None
        vertex.ids[self.nest.kernel.index] = self.member(v)
        return vertex

    def edges(self, vertex: LoopBody, low: object, high: object) -> None:
        frame, p = self.frame, vertex.row
        assert p is not None and self._leaving is not None
        starts = frame.pointer(Parameter(Role.BUFFER, self._leaving.starts), "starts", INT64)
        shift = vertex.scope.let("shift", f"gpu.load({starts}, {p}) - {self.slots(p)[0]}")
        with vertex.scope.loop("position", low, high) as position:
            slot = position.scope.let("slot", f"{position} + {shift}")
            self.run(self.at_slot(vertex, slot), position)

    def run(self, body: LoopBody, position: Value) -> None:
        for node in self._work:
            if node.op is POSITION:
                body.ids[node] = position
            elif node.op in (READ, UPDATE):
                effect: Callable[..., list[Value]] = _read if node.op is READ else _change
                body.keep(node, functools.partial(effect, body, node))
            else:
                body.prepare([node])


def printer_for(nest: LoopNest, most_lanes: int = WARP) -> Printer:
    return EffectPrinter(nest) if isinstance(nest, EffectNest) else Printer(nest, most_lanes)


def print_members(nest: EffectNest, name: str) -> Printed:
    """Each row of a space, or those in the frontier."""
    printer = EffectPrinter(nest)
    frame = printer.frame
    with frame.top.loop("position", frame.worker, printer.vertices(), "workers") as position:
        printer.run(printer.top.inside(position.scope, printer.member(position)), position)
    return printer.finish(name)


def _places(body: LoopBody, node: Node, stripe: Stripe) -> tuple[str, list[str]]:
    table, row, *offset = node.args[:3]
    memory = body.frame.row(table, body.element(row, Position()))
    base = memory.base
    if offset and uniform_value(offset[0]) != 0:
        base = f"{base} + {body.element(offset[0], Position())}"
    return memory.pointer, [at.after(base) for at in stripe.positions]


def _read(body: LoopBody, node: Node, scope: Scope, stripe: Stripe) -> list[Value]:
    pointer, places = _places(body, node, stripe)
    # Only the row's own thread writes a boolean.
    load = "load_flag" if node.dtype == BOOL else "shared_load"
    return [scope.variable(node.name or "seen", f"gpu.{load}({pointer}, {at})") for at in places]


def _change(body: LoopBody, node: Node, scope: Scope, stripe: Stripe) -> list[Value]:
    (pointer, places), (active, *operands) = _places(body, node, stripe), node.args[3:]
    how = node.attrs["how"].replace("mark", "max")
    given = [", ".join(str(body.element(x, at)) for x in operands) for at in stripe.positions]
    zero = body.number(0, node.dtype)
    olds = [zero if how == "store" else scope.variable("old", zero.name) for _ in places]
    guard = scope.block(f"if {body.element(active, Position())}")
    with contextlib.nullcontext(scope) if uniform_value(active) else guard as taken:
        for old, at, values in zip(olds, places, given):
            family = "shared" if node.is_float and how != "add" else "atomic"
            atomic = f"{old} = gpu.{family}_{how}({pointer}, {at}, {values})"
            taken.line(
                plain_store(node, pointer, at, values) if how == "store" else atomic, node.line
            )
    return olds
