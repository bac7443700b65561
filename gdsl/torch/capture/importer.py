"""Builds IR from captured operations.

Each symbolic size becomes one space, so two lengths that are equal only by chance stay apart.
"""

from __future__ import annotations

import operator
from collections.abc import Container, Sequence
from typing import Any

import numpy as np
import torch

from gdsl.ir.core import BOOL, FLOAT64, INT32, INT64, Node, Space, Type, at_line, substitute
from gdsl.ir.leaves import STOP_GRADIENT, Port, Relation, input_of, variable
from gdsl.ir.rows import reshape
from gdsl.torch.aten import RULES
from gdsl.torch.aten.layouts import KEEP_AN_INDEX, with_part
from gdsl.torch.aten.norms import WithStatistics
from gdsl.torch.aten.tables import Table, apply_rule
from gdsl.torch.aten.values import (
    Builder,
    End,
    Entries,
    Shape,
    Site,
    Unsupported,
    Value,
    require,
    static,
    without,
)
from gdsl.torch.capture.lengths import SYMBOLIC, Lengths, with_widths
from gdsl.torch.capture.lowering import AtenCall, Slot
from gdsl.torch.capture.operations import Operation, mapped

_DTYPES = {
    getattr(torch, name): np.dtype(name) for name in "bool float32 float64 int32 int64".split()
}
# A length that never changes makes rows from here on, if it is indexed, and if it is not.
_LEAST_INDEXED_ROWS, _LEAST_ROWS = 256, 4096


class _UnknownNumber:
    """One that an op works out for itself. A shape may hold it, but a rule cannot use it."""

    def __bool__(self) -> bool:
        raise Unsupported("it depends on a size")


class Importer:
    """Imports the `inside` operations as they are asked for. Any other becomes an input."""

    def __init__(
        self, inside: Container[Operation], lengths: Lengths, widths: dict[Any, Any]
    ) -> None:
        self._inside, self._lengths, self._widths = inside, lengths, widths
        self.builder = Builder()
        self.values: dict[Operation, Any] = {}
        self.ports: dict[Port, tuple[Operation, int | None]] = {}  # with the axis of its rows
        self.variables: dict[Port, Node] = {}
        self.device: torch.device | None = None
        self._tables: dict[tuple[Any, Any], Entries] = {}
        for table in lengths.tables:
            count, columns = (with_widths(n, widths) for n in table)
            if isinstance(columns, int) and not isinstance(count, int):
                entries = Entries(self.builder.space(count), columns)
                found = self.builder.spaces.setdefault(count * columns, entries)
                if isinstance(found, Entries) and found.vertices is entries.vertices:
                    self._tables[table] = found

    def length(self, length: Any) -> int | Space:
        found = self._lengths.of(length, self._widths)
        return found if isinstance(found, int) else self.builder.space(found)

    def shape(self, x: Slot | torch.Tensor) -> Shape:
        return tuple(map(self.length, x.shape))

    def value(self, operation: Operation) -> Any:
        if operation not in self.values:
            build = self.imported if operation in self._inside else self._input
            self.values[operation] = build(operation)
        return self.values[operation]

    def _dtype(self, x: Slot | torch.Tensor) -> np.dtype:
        require(x.dtype in _DTYPES, f"it computes in {x.dtype}")
        require(x.device.type in ("cpu", "cuda"), f"it is on {x.device}")
        require(x.device == (self.device or x.device), "its tensors are on several devices")
        return _DTYPES[x.dtype]

    def _input(self, operation: Operation) -> Value:
        x, name = operation.example, _short(operation.name)
        if isinstance(x, torch.SymInt | torch.SymFloat):
            port = Port(
                name, Type(None, (), INT64 if isinstance(x, torch.SymInt) else FLOAT64), "scalar"
            )
            self.ports[port] = operation, None
            return Value(input_of(port))
        is_dense = torch.is_tensor(x) and x.layout is torch.strided
        require(is_dense, "it takes what is not a dense tensor")
        dtype, shape = self._dtype(x), self.shape(x)
        require(0 not in shape, "a tensor is empty")
        if entries := self._entries_of(x):
            shape = entries, *shape[2:]
        axis = 0 if entries else self._axis_of_rows(shape, dtype)
        space = None if axis is None else self.builder.space(shape[axis])
        row = static(shape if axis is None else without(shape, axis))
        port = Port(name, Type(space, row, dtype), "fixed" if operation.is_structure else "data")
        self.ports[port], node = (operation, axis), input_of(port)
        if x.requires_grad:
            node = self.variables[port] = variable(node)
        return Table(reshape(node, (1, *row)), 0) if entries else Value(node, axis)

    def _entries_of(self, x: torch.Tensor) -> Entries | None:
        lengths: Any = tuple(map(self._lengths.of, x.shape[:2]))
        if x.ndim == 2 and x.is_floating_point() and isinstance(lengths[1], int):
            return None  # its width may equal the number of neighbours by chance
        return self._tables.get(lengths)

    def _axis_of_rows(self, shape: Shape, dtype: np.dtype) -> int | None:
        long = [axis for axis, n in enumerate(shape) if n != 1]
        if dtype.kind == "i" and len(long) == 1:
            return long[0]
        varying = (axis for axis in long if isinstance(shape[axis], Space))
        fixed = (
            axis
            for axis, n in enumerate(shape)
            if isinstance(n, int)
            and n >= (_LEAST_INDEXED_ROWS if n in self._lengths.indexed else _LEAST_ROWS)
            and (axis == 0 or n in self._lengths.indexed)
        )
        return next(varying, next(fixed, None))

    def imported(self, operation: Operation) -> Any:
        lowered = operation.lowered
        assert lowered is not None
        if operation.function is operator.getitem and isinstance(
            operation.args[0].example, tuple | list
        ):
            found = self.value(operation.args[0])[operation.args[1]]
            require(isinstance(found, Value), "it gives positions")
            return found
        require(not lowered.unknown, lowered.unknown)
        given = dict(zip(lowered.inputs, operation.inputs))
        known: dict[Slot, Value | None] = {}
        views: dict[Slot, tuple[str, Slot, Any]] = {}

        def read(slot: Slot) -> Value:
            if slot not in known and slot in given:
                known[slot] = self.value(given[slot])
            require(slot in known, "it makes a tensor from a list")
            require(value := known.get(slot), "it changes part of a tensor in place")
            return value  # type: ignore[return-value]

        def number(symbol: Any) -> Any:
            found = self._lengths.of(symbol, self._widths)
            if isinstance(found, int):
                return found
            for x in operation.inputs:
                is_number = isinstance(x.example, torch.SymInt | torch.SymFloat)
                if is_number and x.example.node.expr == symbol.node.expr:
                    return self.value(x)
            return _UnknownNumber()

        with at_line(operation.line):
            for call in lowered.calls:
                require(call.name in RULES, f"gdsl has no `{call.name}`")
                args, kwargs = mapped(
                    lambda x: read(x) if isinstance(x, Slot) else number(x),
                    (call.args, call.kwargs),
                    (Slot, *SYMBOLIC),
                )
                values = self._called(call, args, kwargs)
                if call.name in ("slice", "select") and call.results[0] is not call.args[0]:
                    views[call.results[0]] = call.name, call.args[0], args
                for slot in call.written:  # as in `x[:, :2] = y`
                    while slot in views and (part := values.get(slot)):
                        name, slot, (old, *place) = views[slot]
                        require(not isinstance(old, Table), "it changes part of a table in place")
                        site = Site(self.builder, "", [old.shape], old.node.dtype)
                        values[slot] = with_part(site, name, old, part, *place)
                stale = {slot.storage for slot in call.written}
                known |= {x: None for x in (*known, *given) if x and x.storage in stale}
                known |= values
            if isinstance(lowered.result, Slot):
                return self._finished(operation, read(lowered.result), operation.example)
            require(isinstance(lowered.result, tuple | list), "it gives no tensor")
            return [
                self._finished(operation, known.get(slot), example)
                for slot, example in zip(lowered.result, operation.example)
            ]

    def _called(self, call: AtenCall, args: Any, kwargs: Any) -> dict[Slot, Value | None]:
        require(call.results, "it gives no tensor")
        shapes, dtype = list(map(self.shape, call.results)), self._dtype(call.results[0])
        require(not any(0 in shape for shape in shapes), "a tensor is empty")
        if dtype.kind == "i":
            require(
                call.name in KEEP_AN_INDEX and args[0].node.dtype.kind == "i", "it edits indices"
            )
        try:
            site = Site(self.builder, call.overload, shapes, dtype)
            found = apply_rule(call.name, site, args, kwargs)
        except TypeError:
            raise Unsupported(f"gdsl does not have this form of `{call.name}`") from None
        if isinstance(found, WithStatistics):
            return dict(zip([*call.results, *call.written], found))
        values = dict(zip(call.results, [found] if isinstance(found, Value) else found))
        for (slot, value), shape in zip(values.items(), shapes):
            fits = value is None or (value.shape, value.node.dtype) == (shape, self._dtype(slot))
            require(fits, f"gdsl does not have this form of `{call.name}`")
        return values

    def _finished(self, operation: Operation, value: Value | None, example: Any) -> Value | None:
        if value is None:
            return None
        require(value.shape == self.shape(example), "its size depends on the data")
        node = value.node
        if node.dtype.kind == "i":
            require(value.axis is not None and not operation.is_mutable, "it edits indices")
        elif node.dtype != BOOL and not operation.tracks_gradients:
            node = STOP_GRADIENT(node)
        if node.args and not node.name:
            node.name = operation.name
        return value.like(node)

    def related(
        self, results: Sequence[Node]
    ) -> tuple[list[Node], dict[End, Port], dict[End, Port]]:
        """`results` with every index as the end of a relation; those ends; and their degrees."""
        by_space: dict[Space | None, list[End]] = {}
        for end in self.builder.ends.values():
            by_space.setdefault(end.index.space, []).append(end)
        ports: dict[End, Port] = {}

        def declare(space: Space) -> None:
            ends = by_space.pop(space, [])
            for end in ends:  # the coarser first, since a space is finer than its targets
                declare(end.target)
            for group in self._paired(ends):
                targets = {f"{x.index.name}{'_' * i}": x.target for i, x in enumerate(group)}
                ports.update(zip(group, Relation(space, targets).ends))

        for space in filter(None, list(by_space)):
            declare(space)
        for number, space in enumerate(self.builder.spaces.values(), 1):
            space.name = f"{'E' if space.edges else 'V'}{number}"
        degrees = {
            end: Port("degree", Type(end.target, (), INT32), "fixed", counts=port)
            for end, port in ports.items()
        }
        new = {end.index: input_of(port) for end, port in ports.items()}
        new |= {end.degree: input_of(port) for end, port in degrees.items()}
        return substitute(results, new), ports, degrees

    def _paired(self, ends: list[End]) -> list[list[End]]:
        """The two ends of an edge, and alone each other index, such as that of an edge's type."""
        targets = {end.target for end in self.builder.ends.values()}

        def is_lookup(end: End) -> bool:
            is_small = end.target.fixed is not None and end.target.fixed < _LEAST_INDEXED_ROWS
            return is_small and end not in self.builder.reduced

        def are_ends(a: End, b: End) -> bool:
            if a.ids is b.ids or a.index.space in (a.target, b.target):
                return False
            # A vertex's graph and its row in a table do not make it an edge.
            is_bipartite = a.index.space not in targets and not is_lookup(a) and not is_lookup(b)
            return a.target is b.target or is_bipartite

        waiting, groups = sorted(ends, key=lambda end: end not in self.builder.reduced), []
        while waiting:
            first = waiting.pop(0)
            others = [x for x in waiting if are_ends(first, x)]
            others.sort(key=lambda x: x.target is not first.target)
            groups.append([first, *others[:1]])
            waiting = [x for x in waiting if x not in others[:1]]
        return groups


def _short(name: str) -> str:
    """Dynamo calls a weight `l_self_modules_first_parameters_weight_`."""
    words = name.lower().removeprefix("l_").split("_")
    return "_".join(x for x in words if x and x not in ("self", "modules", "parameters", "buffers"))
