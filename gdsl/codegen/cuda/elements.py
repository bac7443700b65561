"""Lowering of the ops on one row, an element at a time.

An element is computed when it is asked for, from the elements of its arguments, so rearrangements
cost only arithmetic on positions. Folds are the exception: each is computed once and given a home.
"""

from __future__ import annotations

import abc
import math
import re
from collections.abc import Generator, Sequence
from typing import Any

import numpy as np

from gdsl.codegen.cpu.strided import dense_strides, literal, type_name
from gdsl.codegen.cuda.positions import Position
from gdsl.codegen.cuda.scopes import Scope, Value, deepest
from gdsl.ir import elementwise as ew
from gdsl.ir import rows
from gdsl.ir.core import Node, Shape
from gdsl.ir.printer import label

# Yields the elements that it needs, and is sent their values. So deep programs do not recurse.
Lowering = Generator[tuple[Node, Position], Value, Value]


def spelled(op: ew.Elementwise, dtype: np.dtype, operands: Sequence[object]) -> str:
    template = op.template.replace("{dtype}", type_name(dtype))
    names = list(map(str, operands))
    code = _qualified(template).format(*names, all=", ".join(names))
    # Numba widens integer arithmetic to 64 bits.
    widens = dtype.kind in "iu" and not template.endswith(")")
    return f"gpu.{type_name(dtype)}({code})" if widens else code


def _qualified(code: str) -> str:
    return re.sub(r"\b([a-z]\w*\(|inf\b|nan\b)", r"gpu.\1", code)


class Elements(abc.ABC):
    def __init__(self, top: Scope) -> None:
        self.top = top
        self._known: dict[tuple[Node, Position], Value] = {}

    @abc.abstractmethod
    def _fetch(self, node: Node, at: Position) -> Generator[Any, Value, Value | None]:
        """The element, if `node` is read rather than computed."""

    def number(self, value: Any, dtype: np.dtype) -> Value:
        wanted = {0: "zero", 1: "one"}.get(value, "number")
        return self.top.let(wanted, _qualified(literal(value, dtype)))

    def element(self, node: Node, at: Position) -> Value:
        stack = [((node, at), self._lower(node, at))]
        value: Any = None
        while stack:
            key, lowering = stack[-1]
            try:
                needed = lowering.send(value)
            except StopIteration as done:
                value = self._known[key] = done.value
                stack.pop()
                continue
            if (value := self._known.get(needed)) is None:
                stack.append((needed, self._lower(*needed)))
        return value

    def _lower(self, node: Node, at: Position) -> Lowering:
        at = at if node.size > 1 else Position()
        if value := (yield from self._fetch(node, at)):
            return value
        op, x = node.op, node.args[0]
        if isinstance(op, ew.Elementwise):
            operands = []
            for arg in node.args:
                operands.append((yield arg, _spread(at, arg.shape, node.shape)))
            scope = deepest(*(operand.scope for operand in operands))
            return scope.let(label(node), spelled(op, node.dtype, operands), node.line)
        if op is rows.CONCAT:
            return (yield from self._concat(node, at))
        if op is rows.PAD:
            return (yield from self._pad(node, at))
        return (yield x, _rearranged(node, at))

    def _concat(self, node: Node, at: Position) -> Lowering:
        outer, along, inner, stride = _around_axis(node, at)
        found, end = None, 0
        for part in node.args:
            length = part.shape[node.attrs["axis"]]
            start, end = end, end + length
            if along.highest >= start and along.lowest < end:
                place = (outer * length + (along + -start).clamped(length)) * stride + inner
                value = yield part, place
                found = self._where(node, f"{along} >= {start}", along, value, found or value)
        assert found is not None
        return found

    def _pad(self, node: Node, at: Position) -> Lowering:
        outer, along, inner, stride = _around_axis(node, at)
        x, step, zero = node.args[0], node.attrs["step"], self.number(0, node.dtype)
        length = x.shape[node.attrs["axis"]]
        moved = (along + -node.attrs["start"]) * (1 if step > 0 else -1)
        index, skipped = moved // abs(step), moved % abs(step)
        if not length or index.highest < 0 or index.lowest >= length or skipped.lowest > 0:
            return zero
        value = yield x, (outer * length + index.clamped(length)) * stride + inner
        tests = {
            f"({index} >= 0)": index.lowest < 0,
            f"({index} < {length})": index.highest >= length,
            f"({skipped} == 0)": skipped.highest > 0,
        }
        condition = " & ".join(test for test, needed in tests.items() if needed)
        return self._where(node, condition, along, value, zero) if condition else value

    def _where(self, node: Node, test: str, on: Position, chosen: Value, other: Value) -> Value:
        if chosen == other:
            return chosen
        scope = deepest(chosen.scope, other.scope, *on.scopes)
        return scope.let(label(node), f"gpu.where({test}, {chosen}, {other})", node.line)


def _spread(at: Position, old: Shape, new: Shape) -> Position:
    if math.prod(old) == math.prod(new):
        return at
    strides = [0 if n == 1 else stride for n, stride in zip(old, dense_strides(old))]
    return at.restrided(new, [0] * (len(new) - len(old)) + strides)


def _rearranged(node: Node, at: Position) -> Position:
    """The position in the argument."""
    shape, attrs = node.args[0].shape, node.attrs
    strides = list(dense_strides(shape))
    if node.op is rows.BROADCAST:
        return _spread(at, shape, node.shape)
    if node.op is rows.TRANSPOSE:
        return at.restrided(node.shape, [strides[axis] for axis in attrs["axes"]])
    if node.op is rows.SLICE:
        offset = attrs["start"] * strides[attrs["axis"]]
        strides[attrs["axis"]] *= attrs["step"]
        return at.restrided(node.shape, strides) + offset
    assert node.op is rows.RESHAPE, node.op
    return at


def _around_axis(node: Node, at: Position) -> tuple[Position, Position, Position, int]:
    """The position before the node's axis, along it and after it, and that axis's stride."""
    length, *after = node.shape[node.attrs["axis"] :]
    stride = math.prod(after)
    if node.size == length * stride:
        return Position(), at // stride, at % stride, stride
    return at // (stride * length), at // stride % length, at % stride, stride
