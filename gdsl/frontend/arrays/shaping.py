"""Reshaping, joining and reducing traced arrays along their axes.

Work that leaves a whole array's first axis alone keeps that axis's length a run-time value.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from gdsl.errors import ShapeError
from gdsl.frontend.arrays import arithmetic, casts, integers
from gdsl.frontend.arrays.context import current
from gdsl.frontend.arrays.numbers import Number, example_of
from gdsl.frontend.arrays.scopes import meeting
from gdsl.frontend.arrays.tracer import Tracer, as_tracer
from gdsl.ir import elementwise as ew
from gdsl.ir import reducers, rows
from gdsl.ir.core import BOOL, INT32, INT64, Node, Type
from gdsl.ir.leaves import ROW_ID, Port
from gdsl.ir.relations import TOTAL, gather


def as_shape(shape: Any) -> tuple[Any, ...]:
    is_sequence = isinstance(shape, list | tuple) or getattr(shape, "ndim", 0) > 0
    return tuple(shape) if is_sequence else (shape,)


def row_of(x: Tracer, axes: Sequence[int] = ()) -> tuple[Node, int]:
    """The node on which to work along `axes`, and how many leading axes its row leaves out."""
    return (x.node, 1) if x.rows and 0 not in axes else (x.whole(), 0)


def reshape(a: Any, shape: Any) -> Tracer:
    x, shape = as_tracer(a), as_shape(shape)
    wanted = [int(example_of(n)) for n in shape]
    if x.rows and shape:
        first, rest = shape[0], wanted[1:]
        keeps_rows = isinstance(first, Number) and wanted[0] == x.example_shape[0]
        if keeps_rows or (wanted[0] == -1 and math.prod(rest) == x.node.size):
            if keeps_rows:
                current().merge(x.rows, current().space_of_size(first))
            return x.sharing(rows.reshape(x.node, _resolved(x, x.node.size, shape[1:], wanted)))
    node = x.whole()
    return x.sharing(rows.reshape(node, _resolved(x, node.size, shape, wanted)))


def _resolved(x: Tracer, size: int, shape: Sequence[Any], wanted: list[int]) -> tuple[int, ...]:
    try:
        return np.broadcast_to(False, size).reshape([operator.index(n) for n in shape]).shape
    except ValueError:
        raise ShapeError(
            f"Cannot reshape {x.name} of shape {x.example_shape} to {tuple(wanted)}.",
            "The two shapes must hold the same number of elements.",
        ) from None


def transpose(a: Any, axes: Any = None) -> Tracer:
    x = as_tracer(a)
    order = range(x.ndim)[::-1] if axes is None else normalize_axis_tuple(axes, x.ndim)
    if len(order) != x.ndim:
        raise ShapeError(f"{x.name} has {x.ndim} axes, but {len(order)} are given to transpose.")
    node, skipped = row_of(x, [0] if order and order[0] != 0 else [])
    return x.sharing(rows.transpose(node, [axis - skipped for axis in order[skipped:]]))


def moveaxis(a: Any, source: int, destination: int) -> Tracer:
    ndim = as_tracer(a).ndim
    order = list(range(ndim))
    order.insert(normalize_axis_index(destination, ndim), order.pop(source))
    return transpose(a, order)


def swapaxes(a: Any, axis1: int, axis2: int) -> Tracer:
    order = list(range(as_tracer(a).ndim))
    order[axis1], order[axis2] = order[axis2], order[axis1]
    return transpose(a, order)


def expand_dims(a: Any, axis: Any) -> Tracer:
    x = as_tracer(a)
    ndim = x.ndim + len(as_shape(axis))
    added, lengths = normalize_axis_tuple(axis, ndim), iter(x.shape)
    return reshape(x, [1 if i in added else next(lengths) for i in range(ndim)])


def squeeze(a: Any, axis: Any = None) -> Tracer:
    x = as_tracer(a)
    gone = [i for i, n in enumerate(x.shape) if n == 1] if axis is None else axis
    return reshape(
        x, [n for i, n in enumerate(x.shape) if i not in normalize_axis_tuple(gone, x.ndim)]
    )


def full(shape: Any, fill_value: Any, dtype: Any = None) -> Tracer:
    shape, value = as_shape(shape), as_tracer(fill_value)
    space = None
    if shape and isinstance(shape[0], Number) and shape[0].space and not current().scope:
        space, shape = shape[0].space, shape[1:]
    frame = rows.filled(False, Type(space, tuple(map(operator.index, shape)), BOOL))
    (like, node), scope = arithmetic.aligned([Tracer(frame), value])
    if np.broadcast_shapes(like.shape, node.shape) != like.shape:
        raise arithmetic.shapes_differ("broadcast", [value, Tracer(frame)])
    result = Tracer(rows.broadcast(node, like.shape, like.space), scope)
    return result if dtype is None else result.astype(dtype)


def row_ids(size: Number) -> Tracer:
    return Tracer(ROW_ID(space=current().space_of_size(size)))


def host_index(source: str, name: str) -> Node:
    """An index that Python computes before each call, and that is known to be in range."""
    trace = current()
    ids = trace.recorder.call(np.ascontiguousarray, source, trace.recorder.hold(INT32))
    space = trace.new_space("N", f"len({ids})", name)
    return trace.add_input(Port(name, Type(space, (), INT32)), ids)


def concatenate(arrays: Any, axis: Any = 0) -> Tracer:
    parts = arithmetic.promoted(current().host.fixed_items(arrays, "A concatenation"))
    if axis is None:
        parts, axis = [part.reshape(-1) for part in parts], 0
    advice = "They must agree on every other axis. Make a number an array with `np.array([s])`."
    if not all(part.ndim == parts[0].ndim > 0 for part in parts):
        raise arithmetic.shapes_differ("concatenate", parts, advice)
    axis = normalize_axis_index(operator.index(axis), parts[0].ndim)
    if len({x.example_shape[:axis] + x.example_shape[axis + 1 :] for x in parts}) > 1:
        raise arithmetic.shapes_differ("concatenate", parts, advice)
    scope = meeting(parts)
    if scope or not any(part.rows for part in parts) or (axis == 0 and current().scope):
        return Tracer(rows.concat([part.within(scope) for part in parts], axis), scope)
    nodes = [part.as_rows() for part in parts]
    if axis == 0:
        return Tracer(_one_after_another(nodes))
    for node in nodes:
        assert nodes[0].space and node.space
        current().merge(nodes[0].space, node.space)
    return Tracer(rows.concat(nodes, axis - 1))


def _one_after_another(nodes: Sequence[Node]) -> Node:
    trace = current()
    lengths = [trace.sizes[node.space].source for node in nodes if node.space]
    layout = trace.recorder.call(_layout, *lengths)
    part, *places = (host_index(f"{layout}[{i}]", "rows") for i in range(len(nodes) + 1))
    joined = None
    for number, (node, place) in enumerate(zip(nodes, places)):
        assert part.space and place.space
        trace.merge(part.space, place.space)
        taken = gather(node, place)
        joined = taken if joined is None else ew.where(ew.equal(part, number), taken, joined)
    assert joined is not None
    return joined


def _layout(*lengths: int) -> list[np.ndarray]:
    """Which part each row of a concatenation comes from, and its place in each part (else 0)."""
    part = np.repeat(np.arange(len(lengths)), lengths)
    places = np.concatenate([np.arange(length) for length in lengths])
    return [part, *(np.where(part == number, places, 0) for number in range(len(lengths)))]


def reordered(flat: Tracer, order: np.ndarray) -> Tracer:
    """`flat[order]` for a fixed `order`, with one slice for each run of consecutive positions."""
    runs = np.split(order, np.flatnonzero(np.diff(order) != 1) + 1)
    return concatenate([flat[run[0] : run[-1] + 1] for run in runs])


def stack(arrays: Any, axis: int = 0) -> Tracer:
    parts = arithmetic.promoted(current().host.fixed_items(arrays, "A stack"))
    if len({part.example_shape for part in parts}) > 1:
        raise arithmetic.shapes_differ("stack", parts, "They must all have one shape.")
    return concatenate([expand_dims(part, axis) for part in parts], axis)


def axes_of(x: Tracer, axis: Any) -> tuple[int, ...]:
    if axis is None:
        return tuple(range(x.ndim))
    return normalize_axis_tuple([operator.index(a) for a in as_shape(axis)], x.ndim)


def fold(reducer: reducers.Plain, a: Any, axis: Any = None, keepdims: bool = False) -> Tracer:
    (x,) = arithmetic.promoted([a], "i")
    axes, skipped = axes_of(x, axis), int(bool(x.rows))
    if reducer is not reducers.SUM and 0 in (x.example_shape[axis] for axis in axes):
        raise ShapeError(f"Cannot take the {reducer.name} of {x.name}, which is empty.")
    node = rows.fold(reducer.fold, x.node, [axis - skipped for axis in axes if axis >= skipped])
    if skipped and 0 in axes:
        if reducer is not reducers.SUM:
            current().recorder.require(f"{x.shape[0].source} > 0", x.name)
        node, skipped = rows.reshape(TOTAL(node, reducer=reducer), (1, *node.shape)), 0
    shape = [n for axis, n in enumerate(node.shape, skipped) if keepdims or axis not in axes]
    return x.like(rows.reshape(node, shape))


def mean(a: Any, axis: Any = None, keepdims: bool = False, ddof: int = 0) -> Tracer:
    x = casts.floating(a)
    count = math.prod(x.shape[axis] for axis in axes_of(x, axis))
    return fold(reducers.SUM, x, axis, keepdims) / (count - ddof)


def var(a: Any, axis: Any = None, keepdims: bool = False, ddof: int = 0) -> Tracer:
    return mean(np.square(a - mean(a, axis, keepdims=True)), axis, keepdims, ddof)


def along(a: Any, axis: int) -> list[Tracer]:
    """The slices of length 1 along an axis."""
    x = as_tracer(a)
    before = (slice(None),) * normalize_axis_index(axis, x.ndim)
    return [x[(*before, slice(i, i + 1))] for i in range(x.shape[axis])]


def prod(a: Any, axis: Any = None, keepdims: bool = False) -> Tracer:
    x = integers.in_64_bits(arithmetic.promoted([a], "i")[0])
    axes = axes_of(x, axis)
    for folded in axes:
        x = math.prod(along(x, folded))
    return x if keepdims else squeeze(x, axes)


def arg_extreme(
    reducer: reducers.Plain, a: Any, axis: Any = None, keepdims: bool = False
) -> Tracer:
    (x,) = arithmetic.promoted([a], "i")
    if axis is None:
        flat = arg_extreme(reducer, x.reshape(-1), 0)
        return flat.reshape((1,) * x.ndim) if keepdims else flat
    (axis,) = axes_of(x, axis)
    node, skipped = row_of(x, [axis])
    first = rows.first_best(reducer.fold, current().precision.finest(node), axis - skipped)
    found = x.like(ew.cast(first, INT64))
    return found if keepdims else squeeze(found, axis)
