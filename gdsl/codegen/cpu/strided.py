"""The fallback lowering: a row in memory, computed by a loop nest over strided views.

Elementwise and layout ops are kept as a lazy expression tree. One loop nest then evaluates the
tree, a block of vector registers at a time, so `x[:, None] * W` is summed without being
materialised.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from gdsl.codegen.source import Writer
from gdsl.ir import elementwise as ew
from gdsl.ir.core import Node, Shape
from gdsl.ir.printer import label
from gdsl.ir.rows import Fold


def dense_strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


class View(NamedTuple):
    """Element (i, j, ...) is `pointer[base + offset + i * strides[0] + ...]`."""

    pointer: str
    base: str
    offset: int
    strides: Shape

    def address(self, *terms: str) -> str:
        return " + ".join(t for t in (self.base, str(self.offset), *terms) if t != "0") or "0"

    def is_dense(self, shape: Shape) -> bool:
        return all(n == 1 or a == b for n, a, b in zip(shape, self.strides, dense_strides(shape)))


class Formula(NamedTuple):
    node: Node
    operands: tuple[Any, ...]
    depth: int


Tree = View | Formula | str  # a string is a register of one lane


def views(tree: Tree) -> list[View]:
    if isinstance(tree, Formula):
        return [view for operand in tree.operands for view in views(operand)]
    return [tree] if isinstance(tree, View) else []


def remap(tree: Tree, change: Callable[[View], View]) -> Tree:
    if isinstance(tree, Formula):
        return tree._replace(operands=tuple(remap(operand, change) for operand in tree.operands))
    return change(tree) if isinstance(tree, View) else tree


def repeated(view: View, old: Shape, new: Shape) -> View:
    strides = tuple(0 if n == 1 else stride for n, stride in zip(old, view.strides))
    return view._replace(strides=(0,) * (len(new) - len(old)) + strides)


def sliced(view: View, axis: int, start: int, step: int = 1) -> View:
    strides = tuple(s * step if a == axis else s for a, s in enumerate(view.strides))
    return view._replace(offset=view.offset + start * view.strides[axis], strides=strides)


def literal(value: Any, dtype: np.dtype) -> str:
    return f"{type_name(dtype)}({float(value) if dtype.kind == 'f' else int(value)})"


def type_name(dtype: np.dtype) -> str:
    return "boolean" if dtype.kind == "b" else dtype.name


def spelled(op: ew.Elementwise, dtype: np.dtype, operands: Sequence[str]) -> str:
    if op is ew.sigmoid:
        return f"sigmoid({operands[0]})"
    return op.template.format(*operands, all=", ".join(operands), dtype=type_name(dtype))


def fold_lanes(out: Writer, op: Fold, dtype: np.dtype, row: str, length: int, inner: int) -> str:
    arguments = f'"{op.combine.name}", length={length}, inner={inner}, unit={op.unit(dtype)}'
    return f"{out.helper(f'{op.name}_of_{length}', f'folder({arguments})')}({row})"


class _Axis(NamedTuple):
    length: int
    strides: Shape  # of the target, and then of each view
    folded: bool


class Nest:
    """Writes `tree`, of `shape`, to `target`, `block` lanes at a time.

    If `fold` is given, one axis is folded on the way.
    """

    def __init__(
        self, out: Writer, block: int, target: View, tree: Tree, shape: Shape, fold: Node | None
    ) -> None:
        self._out, self._block, self._tree, self._fold = out, block, tree, fold
        self._views = [target, *dict.fromkeys(views(tree))]
        self._counters: list[tuple[str, Shape]] = []
        axes = self._merged_axes(shape)
        # The last axis runs across the lanes, unless some view would have to skip elements on it.
        self._across = _Axis(1, (1,) * len(self._views), False)
        if axes and set(axes[-1].strides) <= {0, 1}:
            self._across = axes.pop()
        self._outer = [axis for axis in axes if not axis.folded]
        self._inner = [axis for axis in axes if axis.folded]

    def write(self) -> None:
        with self._loops(self._outer):
            if self._across.folded:
                self._store(self._fold_across())
                return
            for lanes in self._blocks():
                self._store(self._fold_inner(lanes) if self._inner else self._full(lanes))

    def _merged_axes(self, shape: Shape) -> list[_Axis]:
        axes: list[_Axis] = []
        for position, length in enumerate(shape):
            folded = self._fold is not None and self._fold.attrs["axis"] == position
            strides = [view.strides[position] for view in self._views]
            axis = _Axis(length, (0 if folded else strides[0], *strides[1:]), folded)
            follows = bool(axes) and axes[-1][1:] == (
                tuple(s * length for s in axis.strides),
                folded,
            )
            if length != 1 and follows:
                axes[-1] = axis._replace(length=axes[-1].length * length)
            elif length != 1:
                axes.append(axis)
        return axes

    @contextlib.contextmanager
    def _loops(self, axes: Sequence[_Axis], step: int = 1) -> Iterator[None]:
        with contextlib.ExitStack() as loops:
            for axis in axes:
                counter = self._out.names.new("k")
                span = f"{axis.length}" if step == 1 else f"0, {axis.length}, {step}"
                loops.enter_context(self._out.block(f"for {counter} in range({span})"))
                self._counters.append((counter, axis.strides))
                loops.callback(self._counters.pop)
            yield

    def _blocks(self) -> Iterator[int]:
        """Yields the lanes of a whole block inside a loop over those, and then of the rest."""
        block, axis = self._block, self._across
        whole = axis.length // block * block
        if whole:
            with self._loops([axis._replace(length=whole)], block):
                yield block
        if axis.length > whole:
            self._counters.append((str(whole), axis.strides))
            yield axis.length - whole
            self._counters.pop()

    def _address(self, position: int) -> str:
        steps = ((counter, strides[position]) for counter, strides in self._counters)
        terms = (c if stride == 1 else f"{c} * {stride}" for c, stride in steps if stride)
        return self._views[position].address(*terms)

    def _value(self, tree: Tree, lanes: int) -> str:
        if isinstance(tree, Formula):
            operands = [self._value(operand, lanes) for operand in tree.operands]
            op: Any = tree.node.op
            return self._out.assign(label(tree.node), spelled(op, tree.node.dtype, operands))
        if isinstance(tree, View):
            position = self._views.index(tree, 1)
            lanes = lanes if self._across.strides[position] else 1
            return f"load({tree.pointer}, {self._address(position)}, {lanes})"
        return tree

    def _full(self, lanes: int) -> str:
        value = self._value(self._tree, lanes)
        return value if lanes == 1 or any(self._across.strides[1:]) else f"splat({value}, {lanes})"

    def _store(self, value: str) -> None:
        self._out.line(f"store({self._views[0].pointer}, {self._address(0)}, {value})")

    def _start(self, lanes: int) -> str:
        assert self._fold is not None
        op: Any = self._fold.op
        unit = literal(op.unit(self._fold.dtype), self._fold.dtype)
        return self._out.assign(label(self._fold), f"splat({unit}, {lanes})")

    def _combine(self, total: str, value: str) -> None:
        assert self._fold is not None
        op: Any = self._fold.op
        self._out.line(f"{total} = {spelled(op.combine, self._fold.dtype, [total, value])}")

    def _fold_inner(self, lanes: int) -> str:
        total = self._start(lanes)
        with self._loops(self._inner):
            self._combine(total, self._value(self._tree, lanes))
        return total

    def _fold_across(self) -> str:
        assert self._fold is not None
        op: Any = self._fold.op
        block, length = self._block, self._across.length
        partials = {n: self._start(n) for n in (block * (length >= block), length % block) if n}
        for lanes in self._blocks():
            self._combine(partials[lanes], self._full(lanes))
        folds = [
            fold_lanes(self._out, op, self._fold.dtype, row, n, 1) for n, row in partials.items()
        ]
        return spelled(op.combine, self._fold.dtype, folds) if folds[1:] else folds[0]
