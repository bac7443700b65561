"""Prints a functor's kernel as a serial Numba function that runs one task.

Tasks take equal ranges of the frontier's edges, across vertex boundaries, so the edges of a
high-degree vertex are split among tasks.
"""

from __future__ import annotations

import contextlib

from gdsl.codegen.cpu.printer import LoopBody, Printed, Printer, prefetch_distance, row_offset
from gdsl.codegen.cpu.strided import View, literal
from gdsl.codegen.cpu.values import Value
from gdsl.codegen.loops import EffectNest
from gdsl.codegen.parameters import Parameter, Role
from gdsl.ir.core import BOOL, Node
from gdsl.ir.effects import POSITION, READ, UPDATE
from gdsl.ir.leaves import CONSTANT, INPUT, constant_array
from gdsl.ir.printer import label
from gdsl.ir.relations import GATHER
from gdsl.ir.rows import uniform_value

_ATOMICS = ("shared_load", "shared_add", "shared_min", "shared_max", "shared_cas")
_VARIABLES = ("position", "begin", "end", "middle", "shift")
_VERTICES_AHEAD = 8


def print_effects(nest: EffectNest, name: str) -> Printed:
    printer = _EffectPrinter(nest)
    printer.leaving() if nest.kernel.index else printer.members()
    return printer.finish(name)


class _EffectPrinter(Printer):
    def __init__(self, nest: EffectNest) -> None:
        super().__init__(nest)
        self._frontier, self._work, out = nest.frontier, nest.work_of_row, self._out
        self._atomics: dict[str, None] = {}
        for name in (*_ATOMICS, *_VARIABLES):  # kept from the user's values, and never renamed
            out.names.issued.discard(out.names.new(name))
        self._effects = kernel = nest.kernel
        self._count = out.parameter(Parameter(Role.SIZE, kernel.space), "count", "Int")
        chunk = out.parameter(Parameter(Role.CHUNK), "chunk", "Int")
        total = out.parameter(Parameter(Role.SIZE, kernel.task_space), "total", "Int")
        out.line(f"begin, end = task * {chunk}, smaller((task + 1) * {chunk}, {total})")
        self._emit(self._top, nest.setup)

    def finish(self, name: str) -> Printed:
        imports = f"from gdsl.native.atomics import {', '.join(self._atomics)}"
        source = self._out.finish(name, "task: Int, worker: Int", imports if self._atomics else "")
        return Printed(source, self._scratch.bytes)

    def members(self) -> None:
        """Each row of a space, or those in the frontier."""
        row = "e" if self._effects.visits_edges else "v"
        with self._out.block("for position in range(begin, end)"):
            member = f"{self._buffer(self._frontier)}[position]" if self._frontier else "position"
            self._out.line(f"{row} = {member}")
            self._emit(self._inside(self._top, row), self._work)

    def leaving(self) -> None:
        """The edges of `frontier[p]` have the positions `offsets[p]` to `offsets[p + 1]`."""
        assert self._frontier is not None and self._effects.leaving is not None
        out, frontier = self._out, self._buffer(self._frontier)
        starts, offsets, order, neighbours = map(self._buffer, self._effects.leaving[1:])
        out.line(f"p, high = 0, {self._count}")
        with out.block("while p + 1 < high"):
            out.line("middle = (p + high) >> 1")
            out.line(f"p, high = (middle, high) if {offsets}[middle] <= begin else (p, middle)")
        with out.block(f"while {offsets}[p] < end"):
            out.line(f"v, shift = {frontier}[p], {starts}[p] - {offsets}[p]")
            out.line(f"ahead = {starts}[smaller(p + {_VERTICES_AHEAD}, {self._count} - 1)]")
            out.line(f"{out.helper('prefetch_4', 'prefetcher(4)')}({neighbours}, ahead)")
            positions = f"larger({offsets}[p], begin), smaller({offsets}[p + 1], end)"
            with out.block(f"for position in range({positions})"):
                out.line("slot = position + shift")
                self._leaving_edge(order, neighbours)
            out.line("p += 1")

    def _leaving_edge(self, order: str, neighbours: str) -> None:
        out, nest, index = self._out, self._nest, self._kernel.index
        assert index is not None
        edge = self._inside(self._top, "e")
        out.line(f"e, u = {order}[slot], {neighbours}[slot]")
        edge.values.known[index] = Value("int32(v)")
        edge.values.known |= {x: Value("int32(u)") for x in self._work if nest.is_neighbour(x)}
        # An edge array is in the caller's order, so its rows are as scattered as the neighbours'.
        own = [x for x in self._work if x.op is INPUT and not self._is_structure(x)]
        reaching = (x for x in self._work if x.op in (GATHER, READ, UPDATE))
        far = dict.fromkeys(x.args[0] for x in reaching if nest.is_neighbour(x.args[1]))
        ahead = f"slot + {prefetch_distance([*own, *far])}"
        self._prefetch(own, lambda x: f"{order}[{ahead}]")
        self._prefetch([x for x in far if x.op is INPUT], lambda x: f"{neighbours}[{ahead}]")
        self._emit(edge, self._work)

    def _value(self, level: LoopBody, node: Node) -> None:
        if node.op is POSITION:
            level.values.known[node] = Value("int32(position)")
        elif node.op in (READ, UPDATE):
            self._out.quote(node.line)
            (self._read if node.op is READ else self._change)(level, node)
        else:
            super()._value(level, node)

    def _address(self, level: LoopBody, node: Node) -> tuple[str, str]:
        table, row, *offset = node.args[:3]
        base = row_offset(_integer(level, row), table)
        moved = offset and uniform_value(offset[0]) != 0
        return self._buffer(table), f"{base} + {_integer(level, offset[0])}" if moved else base

    def _atomic(self, how: str, *arguments: str) -> str:
        self._atomics[f"shared_{how}"] = None
        return f"shared_{how}({', '.join(arguments)})"

    def _read(self, level: LoopBody, node: Node) -> None:
        """A copy, since the array may change before the value is used."""
        values, name = level.values, node.name or f"{label(node.args[0])}_{label(node.args[1])}"
        if node.size == 1 and node.dtype != BOOL:
            code = self._atomic("load", *self._address(level, node))
            values.known[node] = Value(self._out.assign(name, code))
            return
        values.load(node, *self._address(level, node), name)
        if register := values.known[node].register:
            values.known[node] = Value(register)
        else:
            values.keep(node)

    def _change(self, level: LoopBody, node: Node) -> None:
        out, how, (active, *operands) = self._out, node.attrs["how"], node.args[3:]
        (pointer, base), inner = self._address(level, node), self._inside(level, level.row).values
        is_store, old = how in ("store", "mark"), None
        if node.size > 1 and not is_store:
            old = self._scratch.row(node)
        elif not is_store:
            level.values.known[node] = Value(out.assign(node.name or "old", literal(0, node.dtype)))
        guard = out.block(f"if index({level.values.register(active)})")
        with contextlib.nullcontext() if uniform_value(active) else guard:
            if is_store:
                inner.store(operands[0], pointer, base)
            elif old is None:
                code = self._atomic(how, pointer, base, *map(inner.register, operands))
                out.line(f"{level.values.register(node)} = {code}")
            else:
                self._each_element(node, pointer, base, list(map(inner.keep, operands)), old)
        if old is not None:
            level.values.load(node, old.pointer, "0", node.name or "old")

    def _each_element(
        self, node: Node, pointer: str, base: str, rows: list[View], old: View
    ) -> None:
        k = self._out.names.new("k")
        with self._out.block(f"for {k} in range({node.size})"):
            elements = (f"load({row.pointer}, {k}, 1)" for row in rows)
            code = self._atomic(node.attrs["how"], pointer, f"{base} + {k}", *elements)
            self._out.line(f"store({old.pointer}, {k}, {code})")


def _integer(level: LoopBody, node: Node) -> str:
    if node.op is CONSTANT:
        return str(constant_array(node).item())
    register = level.values.register(node)
    plain = register.removeprefix("int32(").removesuffix(")")
    return plain if plain in ("v", "u", "e", "position") else f"index({register})"
