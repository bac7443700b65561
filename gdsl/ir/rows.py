"""Ops that rearrange or reduce the elements within a row."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gdsl.ir import elementwise as ew
from gdsl.ir.core import INT32, Node, Op, Shape, Space, Type
from gdsl.ir.leaves import CONSTANT, constant, constant_array, iota


def _with(shape: Shape, axis: int, length: int) -> Shape:
    return (*shape[:axis], length, *shape[axis + 1 :])


def _picked(axis: int, start: int, step: int, count: int) -> tuple[Any, ...]:
    return (*[slice(None)] * (axis + 1), start + step * np.arange(count))


RESHAPE = Op(
    "reshape",
    lambda x, shape: Type(x.space, shape, x.dtype),
    lambda node, rows, x: x.reshape(len(x), *node.shape),
    lambda grad, node: [reshape(grad, node.args[0].shape)],
)


def reshape(x: Node, shape: Sequence[int]) -> Node:
    assert math.prod(shape) == x.size, (x, shape)
    x = x.args[0] if x.op is RESHAPE else x
    return x if x.shape == tuple(shape) else RESHAPE(x, shape=tuple(shape))


# Repeats elements to fill `shape`, and a global for each member of `space`.
BROADCAST = Op(
    "broadcast",
    lambda x, shape, space: Type(x.space or space, shape, x.dtype),
    lambda node, rows, x: x.reshape(len(x), *(1,) * (len(node.shape) + 1 - x.ndim), *x.shape[1:]),
    lambda grad, node: [grad],
)


def broadcast(x: Node, shape: Shape, space: Space | None = None) -> Node:
    space = None if x.space else space
    return x if x.shape == shape and space is None else BROADCAST(x, shape=shape, space=space)


def filled(value: float, kind: Type) -> Node:
    return broadcast(constant(value, kind.dtype), kind.shape, kind.space)


def uniform_value(x: Node) -> Any:
    """The number that fills all of `x`, or None."""
    while x.op in (BROADCAST, RESHAPE):
        x = x.args[0]
    return constant_array(x).item() if x.op is CONSTANT and x.size == 1 else None


TRANSPOSE = Op(
    "transpose",
    lambda x, axes: Type(x.space, tuple(x.shape[axis] for axis in axes), x.dtype),
    lambda node, rows, x: x.transpose(0, *(axis + 1 for axis in node.attrs["axes"])),
    lambda grad, node: [transpose(grad, np.argsort(node.attrs["axes"]).tolist())],
)


def transpose(x: Node, axes: Sequence[int] = (1, 0)) -> Node:
    if x.op is TRANSPOSE:
        x, axes = x.args[0], [x.attrs["axes"][axis] for axis in axes]
    moving = [axis for axis in axes if x.shape[axis] != 1]
    if moving == sorted(moving):
        return reshape(x, [x.shape[axis] for axis in axes])
    return TRANSPOSE(x, axes=tuple(axes))


def _slice_gradient(grad: Node, node: Node) -> list[Node]:
    axis, start, step = (node.attrs[name] for name in ("axis", "start", "step"))
    return [PAD(grad, axis=axis, start=start, step=step, length=node.args[0].shape[axis])]


SLICE = Op(
    "slice",
    lambda x, axis, start, step, count: Type(x.space, _with(x.shape, axis, count), x.dtype),
    lambda node, rows, x: x[_picked(**node.attrs)],
    _slice_gradient,
)


def slice_(x: Node, axis: int, start: int, count: int, step: int = 1) -> Node:
    if (start, count, step) == (0, x.shape[axis], 1):
        return x
    return SLICE(x, axis=axis, start=start, step=step, count=count)


def _pad_meaning(node: Node, rows: int, x: np.ndarray) -> np.ndarray:
    axis, start, step = (node.attrs[name] for name in ("axis", "start", "step"))
    padded = np.zeros((len(x), *node.shape), dtype=x.dtype)
    padded[_picked(axis, start, step, x.shape[axis + 1])] = x
    return padded


def _pad_gradient(grad: Node, node: Node) -> list[Node]:
    axis, start, step = (node.attrs[name] for name in ("axis", "start", "step"))
    return [slice_(grad, axis, start, node.args[0].shape[axis], step)]


# Zeros, with the argument written over a slice of them.
PAD = Op(
    "pad",
    lambda x, axis, start, step, length: Type(x.space, _with(x.shape, axis, length), x.dtype),
    _pad_meaning,
    _pad_gradient,
)


def split(x: Node, axis: int, lengths: Sequence[int]) -> list[Node]:
    starts = np.cumsum([0, *lengths]).tolist()
    return [slice_(x, axis, start, length) for start, length in zip(starts, lengths)]


def _concat_type(*parts: Node, axis: int) -> Type:
    shape = _with(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
    return Type(ew.common_space(*parts), shape, parts[0].dtype)


CONCAT = Op(
    "concat",
    _concat_type,
    lambda node, rows, *parts: np.concatenate(
        [np.broadcast_to(part, (rows, *part.shape[1:])) for part in parts], node.attrs["axis"] + 1
    ),
    lambda grad, node: split(
        grad, node.attrs["axis"], [part.shape[node.attrs["axis"]] for part in node.args]
    ),
)


def concat(parts: Sequence[Node], axis: int) -> Node:
    parts = [part for part in parts if part.shape[axis]] or parts[:1]
    return parts[0] if len(parts) == 1 else CONCAT(*parts, axis=axis)


def lowest(dtype: np.dtype) -> Any:
    return -math.inf if dtype.kind == "f" else np.iinfo(dtype).min


def highest(dtype: np.dtype) -> Any:
    return math.inf if dtype.kind == "f" else np.iinfo(dtype).max


class Fold(Op):
    """Combines the elements along one axis, which is left with length 1."""

    def __init__(
        self, name: str, ufunc: np.ufunc, combine: ew.Elementwise, unit: Callable[[np.dtype], Any]
    ) -> None:
        super().__init__(
            name,
            lambda x, axis, **_: Type(x.space, _with(x.shape, axis, 1), x.dtype),
            # Contiguous, or the rounding would depend on how the rows happen to be laid out.
            lambda node, rows, x: ufunc.reduce(
                np.ascontiguousarray(x),
                node.attrs["axis"] + 1,
                keepdims=True,
                initial=unit(x.dtype),
            ),
            self._gradient,
        )
        self.combine, self.unit = combine, unit

    def _gradient(self, grad: Node, node: Node) -> list[Node]:
        x, axis = node.args[0], node.attrs["axis"]
        if self is SUM:
            return [broadcast(grad, x.shape)]
        return [ew.where(ew.equal(positions(x, axis), first_best(self, x, axis)), grad, 0)]


SUM = Fold("sum", np.add, ew.add, lambda dtype: 0)
MAX = Fold("max", np.maximum, ew.maximum, lowest)
MIN = Fold("min", np.minimum, ew.minimum, highest)


def fold(op: Fold, x: Node, axes: Sequence[int]) -> Node:
    """Combine along `axes`, which are left with length 1."""
    kept = tuple(1 if axis in axes else length for axis, length in enumerate(x.shape))
    axes = sorted(axis for axis in axes if x.shape[axis] != 1)
    if len(axes) > 1 and math.prod(kept[axes[0] : axes[-1]]) == 1:  # neighbours fold as one
        before, after = x.shape[: axes[0]], x.shape[axes[-1] + 1 :]
        x = reshape(x, (*before, math.prod(x.shape[axis] for axis in axes), *after))
        axes = axes[:1]
    return reshape(functools.reduce(lambda x, axis: op(x, axis=axis), axes, x), kept)


def sum_to(x: Node, shape: Shape) -> Node:
    """Undo a broadcast from `shape`."""
    padded = (1,) * (len(x.shape) - len(shape)) + shape
    return reshape(fold(SUM, x, [axis for axis, n in enumerate(padded) if n == 1]), shape)


def positions(x: Node, axis: int) -> Node:
    """Each element's position along `axis`, ready to broadcast against `x`."""
    return iota(_with((1,) * len(x.shape), axis, x.shape[axis]))


def first_best(op: Fold, x: Node, axis: int) -> Node:
    """The first position along `axis` that holds the maximum or minimum there."""
    # Two kernels may round `x` differently, so the one that compares finds the best for itself.
    found = ew.or_(ew.equal(x, op(x, axis=axis, private=True)), ew.is_nan(x))
    return fold(MIN, ew.where(found, positions(x, axis), highest(INT32)), [axis])


def relaid(shape: Shape, old: Shape, new: Shape) -> Shape | None:
    """`shape` broadcasts to `old`. The shape that does so once `old` is reshaped to `new`.

    None unless the reshape only adds or removes axes of length 1, or `shape` is all of `old`.
    """
    if math.prod(shape) in (1, math.prod(old)):
        return new if math.prod(shape) > 1 else (1,) * len(new)
    if [n for n in old if n != 1] != [n for n in new if n != 1]:
        return None
    padded = (1,) * (len(old) - len(shape)) + shape
    lengths = iter(mine for mine, theirs in zip(padded, old) if theirs != 1)
    return tuple(1 if n == 1 else next(lengths) for n in new)
