"""Prints a loop nest as a serial Numba function that runs one task."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from gdsl.codegen.cpu.batches import Batches, Places
from gdsl.codegen.cpu.schedule import DEFAULT, Schedule
from gdsl.codegen.cpu.strided import View, literal
from gdsl.codegen.cpu.tiles import TileValues, tileable_width
from gdsl.codegen.cpu.values import Scratch, Value, Values, pointer_type, value_name
from gdsl.codegen.loops import LoopNest, State, is_spelled_out
from gdsl.codegen.parameters import Parameter, Role
from gdsl.codegen.sorted_arrays import sorted_arrays
from gdsl.codegen.source import Source, Writer
from gdsl.graph.segments import SEGMENT_FIELDS, TASK_FIELDS
from gdsl.ir import elementwise as ew
from gdsl.ir.core import Node
from gdsl.ir.leaves import CONSTANT, INPUT, ROW_ID, SIZE, constant_array
from gdsl.ir.printer import label
from gdsl.ir.relations import GATHER, SCAN, VIEW
from gdsl.ir.rows import RESHAPE, uniform_value
from gdsl.passes.kernels import buffer_of, is_given
from gdsl.passes.memory import row_bytes

# A kernel's own variables, and those of `native.simd.NAMES` that it may use. Importing that module
# would import Numba, which a process with a warm cache does without.
RESERVED = """task worker v u e slot ahead job p s segment piece column range not_finite i block
    inf nan Int Bools Int32s Int64s
    Float32s Float64s boolean int32 int64 float32 float64 load store shifted splat index smaller
    larger prefetcher viewer padder joiner folder sqrt floor ceil trunc rint sin cos tan asin acos
    atan atan2 sinh cosh asinh acosh atanh erf pow exp expm1 tanh log log1p absolute maximum minimum
    remainder floor_divide mul_no_nan where random_bits random_stream erfc sigmoid blend
    call_address reference block_multiplier flush_subnormals set_float_mode"""
_MOST_PREFETCHED = 1024  # bytes of a row; the hardware follows a longer one by itself
_LINES_IN_FLIGHT = 48


class Printed(NamedTuple):
    source: Source
    scratch: dict[np.dtype, int]  # bytes for each worker


class LoopBody(NamedTuple):
    """A loop of the nest: the variable that holds its row, and the values known there."""

    row: str
    values: Values


_Enter = Callable[[str, Sequence[Node]], LoopBody]  # a row's variable, and the work to do there


def print_kernel(nest: LoopNest, name: str, schedule: Schedule = DEFAULT) -> Printed:
    """With a feature tile, the kernel has its tasks once for each tile."""
    printer = Printer(nest, schedule)
    printer.advance() if nest.kernel.index else printer.rows()
    printed = printer.finish(name)
    for node in nest.kernel.writes:
        written = Parameter(Role.BUFFER, node) in printed.source.parameters
        assert written or not node.size or node in nest.totals.results, f"{node} is never stored"
    return printed


def print_totals(nest: LoopNest, name: str) -> Printed:
    """The kernel that merges the tasks' partial totals, in order."""
    printer = Printer(nest)
    printer.totals()
    return printer.finish(f"{name}_totals")


class Printer:
    def __init__(self, nest: LoopNest, schedule: Schedule = DEFAULT) -> None:
        self._nest, self._kernel, self._schedule = nest, nest.kernel, schedule
        self._out = Writer([*RESERVED.split(), *TASK_FIELDS])
        self._scratch = Scratch(self._out, schedule.register_block)
        self._top = self._inside(None, "0")
        self._sorted = sorted_arrays(nest)
        self._slot = ""  # of the edge `e`

    def finish(self, name: str) -> Printed:
        result = "Int" if self._nest.checked else ""
        source = self._out.finish(name, "task: Int, worker: Int", result=result)
        return Printed(source, self._scratch.bytes)

    def rows(self) -> None:
        out, nest, space = self._out, self._nest, self._kernel.space
        if space is None:
            self._epilogue(self._top)
            return
        count = out.parameter(Parameter(Role.SIZE, space), "count", "Int")
        chunk = out.parameter(Parameter(Role.CHUNK), "chunk", "Int")
        self._setup()
        out.line(f"last = smaller((task + 1) * {chunk}, {count})")
        row = "e" if space.edges else "v"
        batches = self._batches(nest.row_stores, nest.row_totals.states)

        def enter(row: str, nodes: Sequence[Node]) -> LoopBody:
            gathers = [x for x in nodes if x.op is GATHER and x.args[1].op is INPUT]
            gathers = [x for x in gathers if x not in self._kernel.reads]
            if gathers:
                out.line(f"ahead = smaller({row} + {prefetch_distance(gathers)}, last - 1)")
                self._prefetch(gathers, lambda x: f"{self._buffer(x.args[1])}[ahead]")
            return self._inside(self._top, row)

        with out.block(f"for {row} in range(task * {chunk}, last)"):
            place = self._next_batch(batches, self._top, row, "last", enter)
            level = enter(row, batches.rest.nodes)
            self._finish_row(batches, level, place, nest.row_stores)
        self._save(self._top, nest.totals.states, Role.PARTIALS, "task")

    def advance(self) -> None:
        out, nest, totals = self._out, self._nest, self._nest.totals.states
        if tile := self._schedule.feature_tile:
            count = out.parameter(Parameter(Role.TASK_COUNT), "task_count", "Int")
            out.line("# The last tile overlaps the one before it.")
            out.line(f"column = smaller(task // {count} * {tile}, {tileable_width(nest) - tile})")
            out.line(f"task %= {count}")
        out.line(
            f"job = shifted({self._structure(Role.TASKS, 'Int64s')}, {len(TASK_FIELDS)} * task)"
        )
        fields = TASK_FIELDS if totals else TASK_FIELDS[:2]
        out.line(f"{', '.join(fields)} = {', '.join(f'job[{i}]' for i in range(len(fields)))}")
        self._setup()
        with out.block("for s in range(first, last)"):
            segments = self._structure(Role.SEGMENTS, "Int32s")
            out.line(f"segment = shifted({segments}, {len(SEGMENT_FIELDS)} * s)")
            out.line(f"v = {_field('vertex')}")
            vertex = self._prologue()
            low, high = _field("first_slot"), _field("first_slot", following=True)
            backwards = self._kernel.kind == "scan" and self._kernel.on_edges[0].attrs["backwards"]
            slots = f"{high} - 1, {low} - 1, -1" if backwards else f"{low}, {high}"
            with out.block(f"for slot in range({slots})"):
                self._edge(vertex)
            if self._kernel.kind != "scan":  # a running value is never split, and has no result
                self._end_segment(vertex)
        self._check(self._top, nest.edge_totals.states)
        self._save(self._top, totals, Role.PARTIALS, "part")
        if nest.checked:
            out.line("return 0")

    def _end_segment(self, vertex: LoopBody) -> None:
        out, reductions = self._out, self._nest.reductions
        self._check(vertex, reductions.states)
        pieces = f"{_field('first_merged')}, {_field('first_merged', following=True)}"
        with out.block(f"for p in range({pieces})"):
            self._merge(vertex, reductions.states, Role.PIECES)
        out.line(f"piece = {_field('piece')}")
        with out.block("if piece >= 0"):
            self._save(self._inside(vertex, "v"), reductions.states, Role.PIECES, "piece")
        with out.block("else"):
            after = self._inside(self._top, "v")
            for member, state in reductions.results.items():
                after.values.known[member] = vertex.values.known[state.current]
            self._epilogue(after)

    def _check(self, outer: LoopBody, states: Sequence[State]) -> None:
        out, checked = self._out, self._nest.checked
        states = [state for state in states if state.current in checked]
        unsettled = [state for state in states if checked[state.current] is not state.current]
        settled, level = [checked[s.current] for s in unsettled], self._inside(outer, outer.row)
        self._emit(level, self._nest.work(settled))
        self._update(level, unsettled, settled)
        for state in states:
            register, row = outer.values.known[state.current]
            with contextlib.ExitStack() as loop:
                if isinstance(row, View) and not register:
                    size = state.current.size
                    block, k = min(self._scratch.block, size), out.names.new("k")
                    loop.enter_context(out.block(f"for {k} in range(0, {size}, {block})"))
                    register = f"load({row.pointer}, smaller({k}, {size - block}), {block})"
                with out.block(f"if not_finite({register})"):
                    out.line("return 1  # the exact form of this kernel redoes the task")

    def totals(self) -> None:
        totals, values = self._nest.totals, self._top.values
        around = self._nest.work([x for s in totals.states for x in (s.start, s.merged)])
        self._emit(self._top, [x for x in around if x.space is None])
        self._start(self._top, totals.states)
        parts = self._out.parameter(Parameter(Role.PARTS), "parts", "Int")
        with self._out.block(f"for p in range({parts})"):
            self._merge(self._top, totals.states, Role.PARTIALS)
        for member, state in totals.results.items():
            values.store(state.current, self._buffer(member))

    def _setup(self) -> None:
        self._emit(self._top, self._nest.setup)
        self._start(self._top, self._nest.totals.states)

    def _prologue(self) -> LoopBody:
        vertex = self._inside(self._top, "v")
        assert self._kernel.index is not None
        vertex.values.known[self._kernel.index] = Value("int32(v)")
        self._emit(vertex, self._nest.prologue)
        self._start(vertex, self._nest.reductions.states)
        return vertex

    def _batches(self, stores: Sequence[Node], states: Sequence[State]) -> Batches:
        return Batches(self._out, self._scratch, self._nest, stores, states)

    def _next_batch(
        self, batches: Batches, outer: LoopBody, row: str, end: str, enter: _Enter
    ) -> str:
        """Run the stages for the rows from `row` on, if need be. Gives its place in the batch."""
        if not batches.stages:
            return ""
        out, index = self._out, self._kernel.index
        first, count, later, owner = map(out.names.new, ("batch", "batched", "later", "owner"))
        out.at_top(f"{first}, {count} = 0, 0")
        with out.block(f"if {row} >= {first} + {count}"):
            out.line(f"{first}, {count} = {row}, smaller({batches.edges}, {end} - {row})")
            for stage in batches.stages:
                if index in stage.nodes:
                    out.line(f"{owner} = segment")
                with out.block(f"for i in range({count})"):
                    out.line(f"{later} = {first} + i")
                    if index in stage.nodes:
                        with out.block(f"while {_field('first_slot', True, owner)} <= {later}"):
                            out.line(f"{owner} = shifted({owner}, {len(SEGMENT_FIELDS)})")
                        out.line(f"v = {_field('vertex', of=owner)}")
                    level = enter(later, stage.nodes)
                    self._emit(level, stage.nodes, batches.enter(level.values, stage, "i"))
                batches.multiply(
                    self._inside(outer, "0").values, stage, first, count, self._weight_of
                )
            if index:
                out.line(f"v = {_field('vertex')}")
        return out.assign("place", f"{row} - {first}")

    def _weight_of(self, typed: Node) -> str:
        return "shifted({}, {})".format(*self._row(typed.args[2], "v"))

    def _finish_row(
        self, batches: Batches, level: LoopBody, place: str, stores: Sequence[Node]
    ) -> None:
        batches.enter(level.values, batches.rest, place)
        self._emit(level, batches.rest.nodes, self._places(stores, level.row))
        self._update(level, batches.states, [state.stepped for state in batches.states])

    def _edge(self, vertex: LoopBody) -> None:
        nest, segments = self._nest, self._structure(Role.SEGMENTS, "Int32s")
        batches = self._batches(
            nest.edge_stores, [*nest.reductions.states, *nest.edge_totals.states]
        )
        end = f"{segments}[{len(SEGMENT_FIELDS)} * last + {SEGMENT_FIELDS.index('first_slot')}]"
        if batches.stages:
            batches.prefetch(self._row_prefetches("ahead"), end)
        end = _field("first_slot", following=True) if batches.is_typed else end
        place = self._next_batch(
            batches, vertex, "slot", end, functools.partial(self._at_slot, self._top)
        )
        edge = self._at_slot(vertex, "slot", batches.rest.nodes)
        for member, state in nest.reductions.results.items():
            if member.op is SCAN:
                self._inside(edge, "e").values.store(state.current, *self._row(member, "e"))
        self._finish_row(batches, edge, place, nest.edge_stores)

    def _at_slot(self, outer: LoopBody, slot: str, nodes: Sequence[Node]) -> LoopBody:
        """Find the edge's ids, and prefetch what `nodes` will read for a later one."""
        out, nest = self._out, self._nest
        edge = self._inside(outer, "e")
        assert self._kernel.index is not None
        edge.values.known[self._kernel.index] = Value("int32(v)")
        nodes = [x for x in nodes if x not in edge.values.known]
        loads = [x for x in nodes if x in self._kernel.reads and not self._is_structure(x)]
        far = [x for x in nodes if x.op is GATHER and nest.is_neighbour(x.args[1])]
        far = [x for x in far if x not in loads]
        self._slot = slot
        loads = [x for x in loads if x not in self._sorted and x not in self._kernel.by_slot]
        ahead = f"{slot} + {prefetch_distance([*loads, *far], self._schedule)}"
        needs_id = loads or nest.edge_stores or any(x.op in (ROW_ID, VIEW) for x in nodes)
        if needs_id or self._kernel.kind == "scan":
            order = self._structure(Role.ORDER, "Int32s")
            out.line(f"e = {order}[{slot}]")
        if any(map(nest.is_neighbour, nodes)):
            neighbours = self._structure(Role.NEIGHBOURS, "Int32s")
            out.line(f"u = {neighbours}[{slot}]")
            edge.values.known |= {x: Value("int32(u)") for x in nodes if nest.is_neighbour(x)}
            self._prefetch(far, lambda x: f"{neighbours}[{ahead}]")
        self._prefetch(loads, lambda x: f"{order}[{ahead}]")
        return edge

    def _row_prefetches(self, slot: str) -> list[str]:
        """For all the rows that the edge in `slot` reads or writes, besides its vertex's own."""
        nest, reads = self._nest, self._kernel.reads
        own = [x for x in nest.edges if x in reads and not self._is_structure(x)]
        own = [x for x in (*own, *nest.edge_stores) if x.size and x not in self._sorted]
        far = [x for x in nest.edges if x.op is GATHER and nest.is_neighbour(x.args[1])]
        rows = [(x, x, Role.ORDER) for x in own]
        rows += [(x, x.args[0], Role.NEIGHBOURS) for x in far if x not in reads]

        def row(node: Node, role: Role) -> str:
            in_order = node in self._kernel.by_slot
            return slot if in_order else f"{self._structure(role, 'Int32s')}[{slot}]"

        return [
            self._prefetching(node, table, row(node, role))
            for node, table, role in sorted(rows, key=lambda row: -row_bytes(row[0]))
            if self._schedule.prefetch >= 0
        ]

    def _epilogue(self, level: LoopBody) -> None:
        states = self._nest.row_totals.states
        self._emit(level, self._nest.epilogue, self._places(self._nest.row_stores, level.row))
        self._update(level, states, [state.stepped for state in states])

    def _inside(self, outer: LoopBody | None, row: str) -> LoopBody:
        around, tile = outer.values if outer else None, self._schedule.feature_tile
        if tile:
            return LoopBody(row, TileValues(self._out, self._scratch, around, tile))
        return LoopBody(row, Values(self._out, self._scratch, around))

    def _emit(self, level: LoopBody, nodes: Sequence[Node], stores: Places | None = None) -> None:
        values = level.values
        values.expect(nodes)
        for node in nodes:
            if node.size and node not in values.known:
                self._value(level, node)
            if stores and node in stores:
                values.store(node, *stores[node])

    def _places(self, nodes: Sequence[Node], row: str) -> Places:
        return {node: self._row(node, row) for node in nodes if node.size}

    def _value(self, level: LoopBody, node: Node) -> None:
        values, out = level.values, self._out
        if is_spelled_out(node):
            values.known[node] = Value(literal(constant_array(node).item(), node.dtype))
        elif node.op is ROW_ID:
            values.known[node] = Value(f"int32({level.row})")
        elif node.op is SIZE:
            size = out.parameter(Parameter(Role.SIZE, node.attrs["space"].root), "count", "Int")
            values.known[node] = Value(f"int64({size})")
        elif level.row == "e" and node in self._sorted:
            name, kind = label(node), pointer_type(node.dtype)
            pointer = out.parameter(Parameter(Role.SORTED, node), f"{name}_sorted", kind)
            values.load(node, pointer, row_offset(self._slot, node), f"{name}_e")
        elif node.op in (CONSTANT, INPUT, VIEW) or node in self._kernel.reads:
            name = f"{label(node)}_{level.row}" if node.space else value_name(node)
            values.load(node, *self._row(node, level.row), name)
        elif node.op is GATHER:
            out.quote(node.line)
            table, ids = node.args
            register = values.register(ids)
            row = {"int32(v)": "v", "int32(u)": "u"}.get(register, f"index({register})")
            values.load(node, *self._row(table, row), f"{label(table)}_{label(ids)}")
        else:
            if node.op is not RESHAPE and uniform_value(node) is None:
                out.quote(node.line)
            values.compute(node)

    def _buffer(self, node: Node) -> str:
        buffer = buffer_of(node)
        # The plain name goes to the value, if the kernel holds the whole of it.
        suffix = "_out" if buffer in self._kernel.writes else "" if node.space else "_in"
        name = value_name(buffer) + suffix
        return self._out.parameter(Parameter(Role.BUFFER, buffer), name, pointer_type(node.dtype))

    def _row(self, node: Node, row: str) -> tuple[str, str]:
        row = self._slot if row == "e" and buffer_of(node) in self._kernel.by_slot else row
        return self._buffer(node), row_offset(row, node) if node.space else "0"

    def _structure(self, role: Role, annotation: str) -> str:
        return self._out.parameter(Parameter(role), role, annotation)

    def _is_structure(self, node: Node) -> bool:
        return node is self._kernel.index or self._nest.is_neighbour(node)

    def _prefetch(self, loads: Sequence[Node], row: Callable[[Node], str]) -> None:
        for node in loads if self._schedule.prefetch >= 0 else ():
            table = node if node in self._kernel.reads else node.args[0]
            self._out.line(self._prefetching(node, table, row(node)))

    def _prefetching(self, node: Node, table: Node, row: str) -> str:
        pointer, base = self._row(table, row)
        base, length = self._top.values.extent(node, base)
        size = min(length * node.dtype.itemsize, _MOST_PREFETCHED)
        ours = not is_given(buffer_of(table)) and size == row_bytes(node)
        definition = f"prefetcher({size}{'' if ours else ', aligned=False'})"
        return f"{self._out.helper(f'prefetch_{size}', definition)}({pointer}, {base})"

    def _start(self, level: LoopBody, states: Sequence[State]) -> None:
        values = level.values
        for state in states:
            if values.in_registers(state.current):
                name = self._out.assign(label(state.current), values.register(state.start))
                values.known[state.current] = Value(name)
            else:
                row = self._scratch.row(state.current)
                self._inside(level, level.row).values.store(state.start, row.pointer)
                values.known[state.current] = Value(tree=row)

    def _update(self, level: LoopBody, states: Sequence[State], new: Sequence[Node]) -> None:
        values = level.values
        homes = [values.known[state.current] for state in states]
        for state, value in zip(states, new):
            # A wide value is only described so far, and may read a state that is about to change.
            is_sum = state.current in self._nest.checked and value.op is ew.add
            if not (values.in_registers(value) or is_sum or _updates_in_place(state, value)):
                values.keep(value)
        for value, home in zip(new, homes):
            if home.register is None:
                assert isinstance(home.tree, View)
                values.store(value, home.tree.pointer)
        pairs = [(h.register, values.register(x)) for h, x in zip(homes, new) if h.register]
        if pairs:
            self._out.line(" = ".join(", ".join(side) for side in zip(*pairs)))

    def _states_buffer(self, state: State, role: Role, row: str) -> tuple[str, str]:
        like = state.current
        name = f"{label(like)}_{role}"
        pointer = self._out.parameter(Parameter(role, like), name, pointer_type(like.dtype))
        return pointer, row_offset(row, like)

    def _save(self, level: LoopBody, states: Sequence[State], role: Role, row: str) -> None:
        for state in states:
            level.values.store(state.current, *self._states_buffer(state, role, row))

    def _merge(self, outer: LoopBody, states: Sequence[State], role: Role) -> None:
        level = self._inside(outer, "p")
        for state in states:
            level.values.load(state.other, *self._states_buffer(state, role, "p"))
        merged = [state.merged for state in states]
        work = self._nest.work(merged)
        for node in work:  # a vertex's value that the edges read from an array of their own
            if node.op is GATHER and node not in level.values.known:
                level.values.load(node, *self._row(node.args[0], "v"))
        self._emit(level, work)
        self._update(level, states, merged)


def _updates_in_place(state: State, value: Node) -> bool:
    """Whether each new element needs only its own old one, and values that are no state."""
    return state.merged.args == (state.current, state.other) and value.op is state.merged.op


def row_offset(row: str, node: Node) -> str:
    return row if node.size == 1 else f"{row} * {node.size}"


def prefetch_distance(loads: Sequence[Node], schedule: Schedule = DEFAULT) -> int:
    """How many edges ahead to prefetch."""
    sizes = (min(x.size, schedule.feature_tile or x.size) * x.dtype.itemsize for x in loads)
    lines = sum(-(-size // 64) for size in sizes)
    return schedule.prefetch or min(max(_LINES_IN_FLIGHT // max(lines, 1), 4), 32)


def _field(name: str, following: bool = False, of: str = "segment") -> str:
    return f"{of}[{SEGMENT_FIELDS.index(name) + following * len(SEGMENT_FIELDS)}]"
