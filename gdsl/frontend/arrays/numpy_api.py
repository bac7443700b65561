"""The NumPy functions that compile, each as a function of traced arrays."""

from __future__ import annotations

import functools
import inspect
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from gdsl.errors import ArgumentError, CompileError
from gdsl.frontend.arrays import (
    arithmetic,
    dispatch,
    einsum,
    integers,
    linear_algebra,
    numbers,
    shaping,
    sorting,
)
from gdsl.frontend.arrays.aliasing import memory_of
from gdsl.frontend.arrays.arithmetic import as_bool, where
from gdsl.frontend.arrays.casts import floating
from gdsl.frontend.arrays.context import current
from gdsl.frontend.arrays.indexing import checked, index
from gdsl.frontend.arrays.tracer import Tracer, as_tracer, kind_of
from gdsl.frontend.arrays.ufuncs import UFUNCS, Traced, sqrt_or_zero
from gdsl.ir import reducers
from gdsl.ir.core import INT64
from gdsl.ir.leaves import STOP_GRADIENT


def _clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    for bound in (a_min, min):
        a = a if bound is None else np.maximum(a, bound)
    for bound in (a_max, max):
        a = a if bound is None else np.minimum(a, bound)
    return as_tracer(a)


def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    x = floating(x)
    if ord is None or ord == "fro" or (ord == 2 and len(shaping.axes_of(x, axis)) == 1):
        return sqrt_or_zero((x * x).sum(axis, keepdims=keepdims))
    if len(shaping.axes_of(x, axis)) != 1:
        raise CompileError(
            f"gdsl does not compile the matrix norm {ord!r}.", "Use the default one."
        )
    if ord in (math.inf, -math.inf):
        return (np.max if ord > 0 else np.min)(abs(x), axis, keepdims=keepdims)
    if ord == 0:
        return floating(x != 0).sum(axis, keepdims=keepdims)
    return (abs(x) ** ord).sum(axis, keepdims=keepdims) ** (1 / ord)


def _split(ary: Any, indices_or_sections: Any, axis: int = 0, even: bool = True) -> list[Any]:
    x, split = as_tracer(ary), np.split if even else np.array_split
    runs = split(np.arange(operator.index(x.shape[axis])), np.asarray(indices_or_sections)[()])
    before = (slice(None),) * (axis % x.ndim)
    return [x[(*before, slice(run[0], run[-1] + 1) if len(run) else slice(0))] for run in runs]


def _take(a: Any, indices: Any, axis: int | None = None) -> Any:
    x = as_tracer(a)
    return (
        x.reshape(-1)[indices] if axis is None else x[(*[slice(None)] * (axis % x.ndim), indices)]
    )


def _rearranging(function: Callable[..., np.ndarray]) -> Traced:
    """A function that only moves elements. NumPy shows where to, on their positions."""

    def traced(a: Any, *args: Any, **keywords: Any) -> Any:
        x = as_tracer(a)
        x = x.like(x.whole())
        places = function(np.arange(1, x.size + 1).reshape(x.shape), *args, **keywords)
        flat = shaping.concatenate([np.zeros(1, x.dtype), x.reshape(-1)])
        return shaping.reordered(flat, places.ravel()).reshape(places.shape)

    return traced


def _repeat(a: Any, repeats: Any, axis: int | None = None) -> Any:
    x = as_tracer(a)
    if axis is None or np.ndim(repeats):
        return _rearranging(np.repeat)(x, repeats, axis)
    axis, shape, count = axis % x.ndim, list(x.shape), operator.index(repeats)
    spread = shaping.full(
        [*shape[: axis + 1], count, *shape[axis + 1 :]], np.expand_dims(x, axis + 1)
    )
    return spread.reshape([*shape[:axis], operator.index(shape[axis]) * count, *shape[axis + 1 :]])


def _cumsum(a: Any, axis: int | None = None) -> Any:
    x, axis = (as_tracer(a).reshape(-1), 0) if axis is None else (as_tracer(a), axis)
    x = shaping.moveaxis(x, axis, -1)
    earlier = np.tri(operator.index(x.shape[-1]), dtype=bool).T
    return shaping.moveaxis(where(earlier, x[..., None], 0).sum(-2), -1, axis)


def _diff(a: Any, *, axis: int = -1) -> Any:
    x = as_tracer(a)
    before = (slice(None),) * normalize_axis_index(operator.index(axis), x.ndim)
    return x[(*before, slice(1, None))] - x[(*before, slice(-1))]


def _cross(a: Any, b: Any) -> Any:
    a, b = as_tracer(a), as_tracer(b)
    if (a.example_shape[-1], b.example_shape[-1]) != (3, 3):
        raise arithmetic.shapes_differ("take the cross product of", [a, b])
    pairs = ((1, 2), (2, 0), (0, 1))
    return shaping.stack([a[..., i] * b[..., j] - a[..., j] * b[..., i] for i, j in pairs], -1)


def _array(value: Any, dtype: Any = None, copy: Any = None) -> Tracer:
    if dtype is not None and isinstance(value, list | tuple) and len(value):
        # Each item by itself, since joining them would round to the type that they have now.
        items = current().host.fixed_items(value, "An array")
        if not all(isinstance(item, numbers.PLAIN_NUMBERS) for item in items):
            value = [_array(item, dtype) for item in items]
    x = as_tracer(value)
    return x.like(x.node) if dtype is None else x.astype(dtype)


def _same_array(value: Any, dtype: Any = None) -> Tracer:
    x, converted = as_tracer(value), _array(value, dtype)
    return x if converted.node is x.node else converted


def _like(fill: Any) -> Traced:
    return lambda a, dtype=None: _full_like(a, fill, dtype)


def _full_like(a: Any, fill_value: Any, dtype: Any = None) -> Tracer:
    x = as_tracer(a)
    filled = shaping.full(x.shape, fill_value, x.dtype if dtype is None else dtype)
    is_small = dtype is None and x.dtype.kind == "i" and integers.numpy_type(x.node) != INT64
    return integers.declared(filled, integers.numpy_type(x.node)) if is_small else filled


def _at_least(ndim: int) -> Traced:
    return lambda a: as_tracer(a)[(*[None] * (ndim - as_tracer(a).ndim), ...)]


def _hstack(tup: Any) -> Tracer:
    parts = list(map(_at_least(1), current().host.fixed_items(tup, "A concatenation")))
    return shaping.concatenate(parts, min(parts[0].ndim - 1, 1))


def _where(condition: Any, *sides: Any) -> Tracer:
    if len(sides) != 2:
        raise CompileError(
            "The length of `np.where(condition)` would depend on the data.",
            "Write `np.where(condition, a, b)`.",
        )
    # NumPy gives a Python integer the type of the other side, even if it does not fit.
    has_number = any(map(numbers.is_number, sides))
    return integers.typed(where(condition, *sides), sides, may_grow=has_number)


def _nan_to_num(x: Any, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    if kind_of(x) != "f":
        return _array(x)
    x = as_tracer(x)
    largest = np.finfo(x.dtype).max
    x = where(x == math.inf, largest if posinf is None else posinf, where(np.isnan(x), nan, x))
    return where(x == -math.inf, -largest if neginf is None else neginf, x)


def as_shift(peak: Tracer) -> Tracer:
    """What a softmax subtracts from its scores, given their maximum."""
    return where(np.isinf(peak), 0, peak.like(STOP_GRADIENT(peak.node)))


def _below_peak(a: Any, axis: Any) -> tuple[Any, Any]:
    x = floating(a)
    shift = as_shift(x.max(axis, keepdims=True))
    return x - shift, shift


def logsumexp(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    x, shift = _below_peak(a, axis)
    result = shift + np.log(np.exp(x).sum(axis, keepdims=True))
    return result if keepdims else shaping.squeeze(result, shaping.axes_of(x, axis))


def log_softmax(x: Any, axis: Any = None) -> Any:
    """The peak is never added back, since a large one would round the small logarithm away."""
    x, _ = _below_peak(x, axis)
    return x - np.log(np.exp(x).sum(axis, keepdims=True))


def softmax(x: Any, axis: Any = None) -> Any:
    return np.exp(log_softmax(x, axis))


def _isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8) -> Any:
    a, b = arithmetic.promoted([a, b], "f")
    return (a == b) | (np.isfinite(b) & (abs(a - b) <= atol + rtol * abs(b)))


def _round(a: Any, decimals: Any = 0) -> Any:
    if not decimals or (kind_of(a) != "f" and decimals > 0):
        return np.rint(a)
    return np.rint(a * 10.0**decimals) / 10.0**decimals


def _average(a: Any, axis: Any = None, weights: Any = None) -> Any:
    x = floating(a)
    if weights is None:
        return x.mean(axis)
    weights = floating(weights)
    if weights.ndim < x.ndim:
        weights = shaping.moveaxis(weights[(*[None] * (x.ndim - 1), ...)], -1, axis)
    return (x * weights).sum(axis) / weights.sum(axis)


def _take_along_axis(arr: Any, indices: Any, axis: int = -1) -> Any:
    x, ids = (shaping.moveaxis(as_tracer(a), axis, -1) for a in (arr, indices))
    length = operator.index(x.shape[-1])
    places = ids.like(checked(ids, length, f"{x.name} has length {{bound}} on that axis"))
    picked = where(places[..., None] == np.arange(length), x[..., None, :], 0).sum(-1)
    return shaping.moveaxis(integers.typed(picked, [x]), -1, axis)


def _fold(reducer: reducers.Plain) -> Traced:
    return lambda a, axis=None, *, keepdims=False: shaping.fold(reducer, a, axis, keepdims)


_SHAPING = "reshape transpose moveaxis swapaxes expand_dims squeeze full concatenate stack"
FUNCTIONS: dict[Any, Traced] = {
    np.max: _fold(reducers.MAX),
    np.min: _fold(reducers.MIN),
    np.array: _array,
    np.astype: _array,
    np.asarray: _same_array,
    np.sum: _fold(reducers.SUM),
    np.mean: lambda a, axis=None, *, keepdims=False: shaping.mean(a, axis, keepdims),
    np.prod: lambda a, axis=None, *, keepdims=False: shaping.prod(a, axis, keepdims),
    np.var: lambda a, axis=None, *, ddof=0, keepdims=False: shaping.var(a, axis, keepdims, ddof),
    np.std: lambda a, axis=None, *, ddof=0, keepdims=False: sqrt_or_zero(
        shaping.var(a, axis, keepdims, ddof)
    ),
    np.any: lambda a, axis=None, *, keepdims=False: as_bool(a).sum(axis, keepdims=keepdims) > 0,
    np.all: lambda a, axis=None, *, keepdims=False: (~as_bool(a)).sum(axis, keepdims=keepdims) == 0,
    np.count_nonzero: lambda a, axis=None, *, keepdims=False: as_bool(a).sum(
        axis, keepdims=keepdims
    ),
    np.argmax: functools.partial(shaping.arg_extreme, reducers.MAX),
    np.argmin: functools.partial(shaping.arg_extreme, reducers.MIN),
    np.average: _average,
    np.median: sorting.median,
    np.take_along_axis: _take_along_axis,
    np.ptp: lambda a, axis=None: np.max(a, axis) - np.min(a, axis),
    np.linalg.vector_norm: lambda x, *, axis=None, keepdims=False, ord=2: _norm(
        x, None if ord == 2 else ord, axis, keepdims
    ),
    np.pad: lambda array, pad_width: _rearranging(np.pad)(array, pad_width),
    np.polyval: lambda p, x: functools.reduce(lambda y, c: y * x + c, p, 0 * floating(x)),
    np.column_stack: lambda tup: shaping.concatenate([np.reshape(x, (len(x), -1)) for x in tup], 1),
    np.where: _where,
    np.clip: _clip,
    np.linalg.norm: _norm,
    np.split: _split,
    np.array_split: functools.partial(_split, even=False),
    np.take: _take,
    np.repeat: _repeat,
    np.cumsum: _cumsum,
    np.sort: sorting.sort,
    np.argsort: sorting.argsort,
    np.argpartition: sorting.argpartition,
    np.cross: _cross,
    np.nan_to_num: _nan_to_num,
    np.outer: lambda a, b: np.ravel(as_tracer(a))[:, None] * np.ravel(as_tracer(b)),
    np.inner: lambda a, b: einsum.tensordot(a, b, ([-1], [-1])),
    np.vdot: lambda a, b: np.ravel(as_tracer(a)) @ np.ravel(as_tracer(b)),
    np.trace: lambda a: einsum.einsum("ii...->...", integers.in_64_bits(a)),
    np.diff: _diff,
    np.hsplit: lambda ary, parts: _split(ary, parts, min(as_tracer(ary).ndim - 1, 1)),
    np.vsplit: _split,
    np.ravel: lambda a: shaping.reshape(a, -1),
    np.round: _round,
    np.sinc: lambda x: where(x == 0, 1, np.sin(math.pi * x) / (math.pi * x)),
    np.isclose: _isclose,
    np.append: lambda arr, values, axis=None: shaping.concatenate([arr, values], axis),
    np.hstack: _hstack,
    np.vstack: lambda tup: shaping.concatenate(list(map(_at_least(2), tup))),
    np.atleast_1d: _at_least(1),
    np.atleast_2d: _at_least(2),
    np.broadcast_to: lambda array, shape: shaping.full(shape, array),
    np.zeros: lambda shape, dtype=float: shaping.full(shape, 0, dtype),
    np.ones: lambda shape, dtype=float: shaping.full(shape, 1, dtype),
    np.zeros_like: _like(0),
    np.empty_like: _like(0),
    np.ones_like: _like(1),
    np.full_like: _full_like,
    np.shape: lambda a: as_tracer(a).shape,
    np.ndim: lambda a: as_tracer(a).ndim,
    np.size: lambda a: as_tracer(a).size,
}
# These stand apart because mypy takes minutes over NumPy's overloads in a dict that has `**`.
_SAME_AS = {
    "amax": "max", "amin": "min", "copy": "array", "ascontiguousarray": "asarray",
}  # fmt: skip
FUNCTIONS |= {getattr(np, name): FUNCTIONS[getattr(np, same)] for name, same in _SAME_AS.items()}
FUNCTIONS |= {
    getattr(np, name): _rearranging(getattr(np, name))
    for name in "roll flip tile diag diagonal tril triu".split()
}
FUNCTIONS |= {
    kind: functools.partial(_array, dtype=kind)
    for kind in (np.float32, np.float64, np.int32, np.int64)
}
FUNCTIONS |= {getattr(np, name): getattr(shaping, name) for name in _SHAPING.split()}
FUNCTIONS |= {getattr(np, x): getattr(einsum, x) for x in ("dot", "tensordot", "einsum")}
_ACCUMULATING = (np.sum, np.mean, np.prod, np.var, np.std, np.cumsum)
_UFUNC_REDUCTIONS: dict[str, Any] = {
    "add": np.sum,
    "maximum": np.max,
    "minimum": np.min,
    "multiply": np.prod,
}


def call_ufunc(
    ufunc: np.ufunc, method: str, inputs: Sequence[Any], keywords: dict[str, Any]
) -> Any:
    name = ufunc.__name__
    if method == "__call__" and not keywords:
        if all(map(numbers.is_number, inputs)):
            return numbers.apply(ufunc, *inputs)
        if name in UFUNCS:
            return UFUNCS[name](*inputs)
    if method == "reduce" and name in _UFUNC_REDUCTIONS:
        return call_function(_UFUNC_REDUCTIONS[name], inputs, {"axis": 0, **keywords})
    if method == "outer" and not keywords:
        a, b = map(as_tracer, inputs)
        return ufunc(a[(..., *[None] * b.ndim)], b)
    if keywords.keys() == {"out", "where"} and method == "__call__":
        (out,) = keywords["out"] if isinstance(keywords["out"], tuple) else (keywords["out"],)
        result = where(keywords["where"], call_ufunc(ufunc, method, inputs, {}), out)
        current().effects.overwrite(memory_of(out), None)
        return result
    if "out" in keywords:
        raise CompileError("An array is changed in place.", "Assign the result to a name instead.")
    is_cast = keywords.keys() == {"dtype"} and np.dtype(keywords["dtype"]).kind == "f"
    if is_cast and method == "__call__" and name in UFUNCS:
        return UFUNCS[name](*(_array(x, keywords["dtype"]) for x in inputs))
    label = name if method == "__call__" else f"{name}.{method}"
    return _unknown(label, getattr(ufunc, method), inputs, keywords)


def call_function(function: Any, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
    if function in _ACCUMULATING and (dtype := keywords.pop("dtype", None)) is not None:
        return call_function(function, [_array(args[0], dtype), *args[1:]], keywords).astype(dtype)
    if function in FUNCTIONS and accepts(FUNCTIONS[function], args, keywords):
        return FUNCTIONS[function](*args, **keywords)
    try:
        return _unknown(function.__name__, function, args, keywords)
    except CompileError:  # on fixed arguments NumPy does these better, and at any size
        unrolled = linear_algebra.FUNCTIONS.get(function)
        if unrolled is None or not accepts(unrolled, args, keywords):
            raise
    return unrolled(*args, **keywords)


def accepts(function: Traced, args: Sequence[Any], keywords: dict[str, Any]) -> bool:
    try:
        inspect.signature(function).bind(*args, **keywords)
    except TypeError:
        return False
    return True


def _unknown(name: str, function: Traced, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
    """NumPy itself can still run it, if no argument is a model's data."""
    options = f" with `{'=`, `'.join(keywords)}=`" if keywords else ""
    purpose = f"gdsl does not compile `{name}`{options}, so it needs fixed arguments"
    advice = "Write it with the operations in the language reference, or compute it outside."
    for theirs, ours in (("dim", "axis"), ("keepdim", "keepdims")):
        if theirs in keywords:
            raise ArgumentError(f"`{name}` has no `{theirs}=`.", f"NumPy calls it `{ours}=`.")

    def concrete(value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(concrete, value))
        if isinstance(value, Tracer):
            array = value.concrete(purpose, advice)
            return array.astype(integers.numpy_type(value.node)) if kind_of(value) == "i" else array
        return value.pinned() if isinstance(value, numbers.Number) else value

    return function(*concrete(list(args)), **{key: concrete(x) for key, x in keywords.items()})


dispatch.subscript, dispatch.ufunc, dispatch.function = index, call_ufunc, call_function
