"""Sorting along an axis of fixed length, or along a whole array's rows. Every sort is stable."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np

from gdsl.errors import ShapeError
from gdsl.frontend.arrays import casts, integers, shaping
from gdsl.frontend.arrays.arithmetic import where
from gdsl.frontend.arrays.context import current
from gdsl.frontend.arrays.tracer import Tracer, as_tracer
from gdsl.ir.host import ARGSORT


def _in_order(x: Tracer, values: Any) -> Tracer:
    """By rank: an element goes after the smaller ones, and after equal ones that come before it."""
    length, mine, theirs = operator.index(x.shape[-1]), x[..., :, None], x[..., None, :]
    smaller = (theirs < mine) | (np.isnan(mine) & ~np.isnan(theirs))
    tied = (theirs == mine) | (np.isnan(mine) & np.isnan(theirs))
    rank = (smaller | (tied & np.tri(length, k=-1, dtype=bool))).sum(-1)
    return where(rank[..., None] == np.arange(length), values[..., :, None], 0).sum(-2)


def sort(a: Any, axis: int | None = -1) -> Any:
    if axis is None:
        return sort(as_tracer(a).reshape(-1))
    x = shaping.moveaxis(as_tracer(a), axis, -1)
    if x.rows and x.ndim == 1:
        return x[argsort(x)]
    return shaping.moveaxis(integers.typed(_in_order(x, x), [x]), -1, axis)


def argsort(a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Tracer:
    x = casts.finest(as_tracer(a).reshape(-1) if axis is None else a)
    (axis,) = shaping.axes_of(x, axis or 0)
    if x.scope is None:
        current().effects.refuse_in_functor("A sort of a whole array")
        return Tracer(ARGSORT(x.node, axis=axis + (not x.rows)))
    x = shaping.moveaxis(x, axis, -1)
    return shaping.moveaxis(_in_order(x, np.arange(x.shape[-1])), -1, axis)


def argpartition(a: Any, kth: Any, axis: Any = -1) -> Tracer:
    """NumPy leaves the order on each side of `kth` open, so a full sort is one right answer."""
    order = argsort(a, axis)
    length = order.shape[axis or 0]
    for place in shaping.as_shape(kth):
        if not -length <= place < length:
            raise ShapeError(f"`kth` is {place}, outside an array of shape {order.example_shape}.")
    return order


def median(a: Any, axis: int | None = None) -> Any:
    x = casts.floating(a)
    x = x.reshape(-1) if axis is None else shaping.moveaxis(x, axis, -1)
    if not (length := operator.index(x.shape[-1])):
        return x.sum(-1) + math.nan
    ordered = sort(x)
    middle = (ordered[..., (length - 1) // 2] + ordered[..., length // 2]) / 2
    return where(np.isnan(ordered[..., -1]), math.nan, middle)
