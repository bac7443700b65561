"""The body of one loop in a kernel: computing rows, storing them, and updating reductions."""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import Any

from gdsl.codegen.cpu.strided import type_name
from gdsl.codegen.cuda.elements import Elements, spelled
from gdsl.codegen.cuda.frame import Frame
from gdsl.codegen.cuda.lanes import Stripe
from gdsl.codegen.cuda.positions import Position
from gdsl.codegen.cuda.row_storage import Home, Registers, RowInMemory, plain_load, plain_store
from gdsl.codegen.cuda.scopes import Scope, Value
from gdsl.codegen.loops import State, is_spelled_out
from gdsl.codegen.parameters import Parameter, Role
from gdsl.ir import elementwise as ew
from gdsl.ir import rows
from gdsl.ir.core import Node
from gdsl.ir.leaves import CONSTANT, INPUT, ROW_ID, SIZE, constant_array
from gdsl.ir.printer import label
from gdsl.ir.relations import GATHER, VIEW
from gdsl.passes.kernels import buffer_of

_UNROLLED = 4  # the longest fold that is written out


class LoopBody(Elements):
    def __init__(self, frame: Frame, scope: Scope, row: Value | None = None) -> None:
        super().__init__(frame.top)
        self.frame, self.scope, self.row, self._lanes = frame, scope, row, frame.lanes
        self.homes: dict[Node, Home] = {}
        self.ids: dict[Node, Value] = {}  # indices that the loops already hold
        self.guard: Value | None = None  # unless it holds, no row is stored and no state changes
        self._states: set[Node] = set()

    def inside(self, scope: Scope, row: Value | None = None) -> LoopBody:
        inner = LoopBody(self.frame, scope, row or self.row)
        inner.ids, inner._states = dict(self.ids), set(self._states)
        # A state changes, so nothing that reads it may be hoisted out of the block that does.
        inner.homes = self.homes | {x: self.homes[x]._replace(scope=scope) for x in self._states}
        return inner

    def prepare(self, nodes: Sequence[Node]) -> None:
        """Give a home to those of `nodes` that are too dear to compute wherever they are read."""
        uses = collections.Counter(arg for node in nodes for arg in set(node.args))
        for node in nodes:
            if not node.size or node in self.homes or node in self.frame.kernel.reads:
                continue
            if isinstance(node.op, rows.Fold) and node not in self.frame.divided_folds:
                self._fold(node)
            elif node.op is rows.CONCAT and uses[node] > 1:
                self.keep(node, functools.partial(self._elements, node))

    def store(self, targets: Mapping[Node, RowInMemory], shared: bool = False) -> None:
        """Rows of one size share a loop. A `shared` row is divided among all the workers."""
        for size, nodes in _by_size(list(targets)).items():
            for scope, stripe in self._sweep(size, shared):
                for node in nodes:
                    make = self._fold_alone if node in self.frame.divided_folds else self._elements
                    targets[node].write(scope, self._guarded(stripe), make(node, scope, stripe))

    def start(self, states: Sequence[State]) -> None:
        for state in states:
            first = functools.partial(self._elements, state.start)
            self.keep(state.current, first, mutable=True)
            self._states.add(state.current)

    def update(self, states: Sequence[State], values: Sequence[Node]) -> None:
        new = {s.current: value for s, value in zip(states, values) if value.size}
        wide = [x for x in new if self._lanes.is_wide(x.size)]
        assignments = []
        for current, value in new.items():
            home = self.homes[current]
            if isinstance(home, Registers):
                assignments += [(old, self.element(value, at)) for at, old in home.values.items()]
            elif value not in self.homes and not self._is_in_place(value, wide):
                self.keep(value, functools.partial(self._elements, value))
        changing = {old.name for old, _ in assignments}
        assignments = [
            (old, self.scope.variable("old", x.name) if x.name in changing else x)
            for old, x in assignments
        ]
        for size, currents in _by_size(wide).items():
            for scope, stripe in self._sweep(size):
                found = [self._elements(new[x], scope, stripe) for x in currents]
                self._lanes.sync(scope)
                for current, elements in zip(currents, found):
                    home = self.homes[current]
                    assert isinstance(home, RowInMemory)
                    home.write(scope, self._guarded(stripe), elements)
            self._lanes.sync(self.scope)
        for old, value_now in assignments:
            kept = f"gpu.where({self.guard}, {value_now}, {old})" if self.guard else value_now
            self.scope.line(f"{old} = {kept}")

    def _guarded(self, stripe: Stripe) -> Stripe:
        return stripe._replace(owns=(*stripe.owns, self.guard.name)) if self.guard else stripe

    def _fetch(self, node: Node, at: Position) -> Generator[Any, Value, Value | None]:
        frame = self.frame
        if node in self.homes:
            return self.homes[node].read(at)
        if is_spelled_out(node):
            return self.number(constant_array(node).item(), node.dtype)
        if node in self.ids or node.op is ROW_ID:
            row = self.ids.get(node, self.row)
            assert row is not None
            return row.scope.let(f"{row}_id", f"gpu.int32({row})")
        if node.op is SIZE:
            return frame.number(Parameter(Role.SIZE, node.attrs["space"].root), "count")
        # A state's start and its merge run for a vertex, where no edge's stored copy can be read.
        own_row = node.op is GATHER and self.row and self.ids.get(node.args[1]) == self.row
        if node.op in (CONSTANT, INPUT, VIEW) or (node in frame.kernel.reads and not own_row):
            return frame.row(node, self.row).read(at)
        if node.op is GATHER:
            table, ids = node.args
            row = self.ids.get(ids) or (yield ids, Position())
            name = f"{label(buffer_of(table))}_{row}"
            return frame.row(table, row)._replace(like=node, name=name).read(at)
        return None

    def _elements(self, node: Node, scope: Scope, stripe: Stripe) -> list[Value]:
        return [self.element(node, at) for at in stripe.positions]

    def _sweep(self, size: int, shared: bool = False) -> Iterator[tuple[Scope, Stripe]]:
        """The stripes of a row. For a wide one that is a single stripe, inside a loop."""
        lanes, frame = self._lanes, self.frame
        if not lanes.is_wide(size):
            for stripe in lanes.stripes(size):
                first = (f"{frame.worker} == 0",) if shared else ()
                yield self.scope, stripe._replace(owns=stripe.owns + first)
            return
        layout = lanes.layout(size)
        passes = lanes.passes(layout)
        bounds = (frame.worker, passes, frame.workers) if shared else (passes,)
        with self.scope.loop("stripe", *bounds) as number:
            yield number.scope, lanes.stripe(layout, Position.of(number, passes - 1))

    def keep(
        self, node: Node, compute: Callable[[Scope, Stripe], list[Value]], mutable: bool = False
    ) -> None:
        lanes = self._lanes
        if lanes.is_wide(node.size):
            scratch = self.frame.scratch(node)._replace(scope=self.scope)
            lanes.sync(self.scope)
            for scope, stripe in self._sweep(node.size):
                scratch.write(scope, stripe, compute(scope, stripe))
            lanes.sync(self.scope)
            self.homes[node] = scratch
            return
        values = {}
        for stripe in lanes.stripes(node.size):
            for at, value in zip(stripe.positions, compute(self.scope, stripe)):
                values[at] = self.scope.variable(label(node), value.name) if mutable else value
        self.homes[node] = Registers(node, lanes, values, self.scope, self.frame.copy_in_scratch)

    def _is_in_place(self, value: Node, states: Sequence[Node]) -> bool:
        """Whether each new element reads the wide states only at its own position."""
        reading = set(states)
        for node in self.frame.nest.work([value]):
            if node not in self.homes and (read := reading.intersection(node.args)):
                aligned = isinstance(node.op, ew.Elementwise) or node.op is rows.RESHAPE
                if not aligned or any(x.size != node.size for x in read):
                    return False
                reading.add(node)
        return True

    def _fold(self, node: Node) -> None:
        x, lanes = node.args[0], self._lanes
        length, *after = x.shape[node.attrs["axis"] :]
        layout, stride = lanes.layout(node.size), math.prod(after)
        sharers = length // layout.vector
        can_shuffle = sharers.bit_count() == 1 and sharers <= lanes.count
        if node.size == 1 and x.size and lanes.layout(x.size).repeat == 1:
            self.keep(node, lambda scope, stripe: [self._fold_row(node)])
        elif stride == 1 and layout.repeat == length > 1 and can_shuffle:
            parts = iter(lanes.stripes(x.size))
            self.keep(node, lambda _, own: [self._fold_heads(node, next(parts), own, sharers)])
        else:
            self.keep(node, functools.partial(self._fold_alone, node))

    def _fold_row(self, node: Node) -> Value:
        """Each lane folds its own elements, and then the lanes exchange their results."""
        total = self.scope.variable(label(node), self._unit(node).name)
        is_shared = self.frame.is_one_block and self._lanes.is_wide(node.args[0].size)
        for scope, stripe in self._sweep(node.args[0].size, is_shared):
            own = self._or_unit(node, scope, stripe, self._fold_stripe(node, scope, stripe))
            scope.line(f"{total} = {_combined(node, total, own)}", node.line)
        total = self._exchanged(node, total, self._lanes.count)
        return self._across_groups(node, total) if is_shared else total

    def _across_groups(self, node: Node, value: Value) -> Value:
        """Every thread of the block folds the results of all its groups, in their order."""
        scope, groups, name = self.scope, self.frame.groups, label(node)
        array = f"gpu.shared_array({groups}, gpu.{type_name(node.dtype)})"
        shared = scope.variable(f"{name}_shared", array).name
        with scope.block(f"if {self._lanes.lane} == 0") as first:
            first.line(plain_store(node, shared, self.frame.group.name, value))
        scope.line("gpu.sync_block()")
        parts = [scope.let(name, plain_load(node, shared, str(i))) for i in range(groups)]
        return self._folded(node, scope, parts)

    def _fold_heads(self, node: Node, part: Stripe, own: Stripe, sharers: int) -> Value:
        value = self._fold_stripe(node, self.scope, part)
        if own.positions[0].terms:
            return self._exchanged(node, value, sharers)
        # Any lane may read a constant position as its own, even one that lies past the end.
        value = self._or_unit(node, self.scope, part, value)
        return self._exchanged(node, value, self._lanes.count)

    def _fold_alone(self, node: Node, scope: Scope, stripe: Stripe) -> list[Value]:
        """Each lane folds the elements that it will hold."""
        x, axis = node.args[0], node.attrs["axis"]
        length, stride = x.shape[axis], math.prod(x.shape[axis + 1 :])
        firsts = [at // stride * (stride * length) + at % stride for at in stripe.positions]
        if length <= _UNROLLED:
            terms = ([self.element(x, at + n * stride) for n in range(length)] for at in firsts)
            return [self._folded(node, scope, some or [self._unit(node)]) for some in terms]
        totals = [scope.variable(label(node), self._unit(node).name) for _ in firsts]
        with scope.loop("i", length) as i:
            for total, at in zip(totals, firsts):
                value = self.element(x, at + Position.of(i, length - 1) * stride)
                i.scope.line(f"{total} = {_combined(node, total, value)}", node.line)
        return totals

    def _fold_stripe(self, node: Node, scope: Scope, stripe: Stripe) -> Value:
        return self._folded(node, scope, self._elements(node.args[0], scope, stripe))

    def _folded(self, node: Node, scope: Scope, values: Sequence[Value]) -> Value:
        return functools.reduce(
            lambda a, b: scope.let(label(node), _combined(node, a, b), node.line), values
        )

    def _or_unit(self, node: Node, scope: Scope, stripe: Stripe, value: Value) -> Value:
        for test in stripe.owns:
            value = scope.let(label(node), f"gpu.where({test}, {value}, {self._unit(node)})")
        return value

    def _exchanged(self, node: Node, value: Value, sharers: int) -> Value:
        scope = self.scope
        for bit in range(sharers.bit_length() - 1):
            other = self._lanes.shuffled("shuffle_xor", value, 1 << bit, node.dtype.kind == "b")
            value = self._folded(node, scope, [value, scope.let("other", other, node.line)])
        return value

    def _unit(self, fold: Node) -> Value:
        assert isinstance(fold.op, rows.Fold)
        return self.number(fold.op.unit(fold.dtype), fold.dtype)


def _combined(fold: Node, first: Value, second: Value) -> str:
    assert isinstance(fold.op, rows.Fold)
    return spelled(fold.op.combine, fold.dtype, [first, second])


def _by_size(nodes: Sequence[Node]) -> dict[int, list[Node]]:
    return {n: [x for x in nodes if x.size == n] for n in dict.fromkeys(x.size for x in nodes) if n}
