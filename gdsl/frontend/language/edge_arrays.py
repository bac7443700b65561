"""Arrays with one axis that runs over a vertex's edges, as `np.stack([x[e.src] for e in ...])` has.

Such an array is never built. It stays a list over edges, NumPy's work on it becomes work on each
item, and what combines items along that axis becomes a reduction over edges.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from gdsl.errors import CompileError, ShapeError
from gdsl.frontend.arrays import arithmetic, casts, einsum, integers, numpy_api, shaping
from gdsl.frontend.arrays.aliasing import unshared
from gdsl.frontend.arrays.context import current
from gdsl.frontend.arrays.tracer import Tracer, as_tracer
from gdsl.frontend.arrays.ufuncs import sqrt_or_zero
from gdsl.frontend.language import custom_reduction, edge_reductions, ordering
from gdsl.frontend.language.edge_reductions import mapped
from gdsl.frontend.language.sequences import Each, varies, zipped
from gdsl.ir import reducers


class _Edges:
    def __repr__(self) -> str:
        return "edges"

    def __index__(self) -> int:
        raise refused("This")


_EDGES = _Edges()  # the length of that axis, in a message


class EdgeArray(Tracer):
    """An array with one axis over edges: `items`, stacked along `axis`."""

    def __init__(self, items: Sequence[Any], axis: int = 0, view_of: Tracer | None = None) -> None:
        self._items = mapped(unshared, mapped(as_tracer, items))
        samples = list(map(_sample, self._items))
        if len({x.example_shape for x in samples}) > 1:
            raise arithmetic.shapes_differ("stack", samples)
        self._like = arithmetic.promoted(samples)[0]
        if any(x.dtype != self.dtype for x in samples):
            self._items = mapped(lambda x: x.astype(self.dtype), self._items)
        self.axis = normalize_axis_index(axis, self.ndim)
        self.memory = (object(),) if view_of is None else view_of.memory
        self.argument, self.source, self.python_type, self.counts = "", "", np.ndarray, None

    @property
    def items(self) -> list[Any]:
        def part(item: Tracer) -> Tracer:
            view = Tracer(item.node, item.scope)
            view.memory = self.memory if view.ndim else view.memory
            return view

        current().effects.require_intact(self.memory)
        return mapped(part, self._items)

    def listed(self) -> list[Any]:
        """What iterating gives."""
        return self.items if self.axis == 0 else [self[i] for i in range(self.shape[0])]

    def each(self, function: Callable[[Any], Any]) -> EdgeArray:
        """For a function that keeps the axes."""
        return EdgeArray(mapped(function, self.items), self.axis)

    def _around(self, length: Any) -> tuple[Any, ...]:
        shape = self.item_shape
        return (*shape[: self.axis], length, *shape[self.axis :])

    rows = None
    name = "an array over edges"
    item_shape = property(lambda self: self._like.example_shape)
    dtype = property(lambda self: self._like.dtype)
    ndim = property(lambda self: self._like.ndim + 1)
    shape = property(lambda self: self._around(edge_reductions.count(self._items)))
    size = property(lambda self: self.shape[self.axis] * math.prod(self.item_shape))
    example_shape = property(lambda self: self._around(_EDGES))

    def call_it(self, name: str) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        if name in ("node", "scope"):
            raise refused("This")
        return super().__getattr__(name)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
        if method != "__call__":
            raise refused(f"`{ufunc.__name__}.{method}`")
        return call(ufunc, inputs, keywords)

    def __array_function__(self, function: Any, types: Any, args: Any, keywords: Any) -> Any:
        return call(function, args, keywords)

    def __getitem__(self, key: Any) -> Tracer:
        keys = list(key if isinstance(key, tuple) else [key])
        if any(isinstance(k, list | np.ndarray) or getattr(k, "ndim", 0) for k in keys):
            raise refused("A subscript with an array")
        spare = self.ndim - sum(k is not None and k is not Ellipsis for k in keys)
        at = next((i for i, k in enumerate(keys) if k is Ellipsis), len(keys))
        keys[at : at + 1] = [slice(None)] * spare
        own = [i for i, k in enumerate(keys) if k is not None][self.axis]
        position = keys[own]
        bounds = (position.start, position.stop, position.step) if type(position) is slice else [0]
        if any(bound is not None for bound in bounds):
            keys[own : own + 1] = [slice(None)] * isinstance(position, slice)
            return self.along_edges(position)[tuple(keys)]
        if len(keys) == self.ndim and all(type(k) is slice and k == slice(None) for k in keys):
            return self
        del keys[own]
        axis = sum(k is None or isinstance(k, slice) for k in keys[:own])
        return EdgeArray(mapped(lambda x: x[tuple(keys)], self.items), axis, self)

    def along_edges(self, position: Any) -> Tracer:
        """A subscript of the axis over edges."""
        if not ordering.is_sorted(self._items):
            raise refused("Picking edges by their position")
        found = ordering.at(self.items, position)
        return EdgeArray(found[:], self.axis, self) if isinstance(position, slice) else found

    def without_gradient(self) -> Tracer:
        return self.each(Tracer.without_gradient)

    def astype(self, dtype: Any, copy: bool = True) -> Tracer:
        return self.each(lambda x: x.astype(dtype))


def _sample(item: Any) -> Tracer:
    """A value of the item's type."""
    while isinstance(item, Each):
        item = item.value
    zeros = as_tracer(np.zeros(item.example_shape, item.dtype))
    return casts.widened(zeros) if casts.is_wide(item) else zeros


def refused(what: str) -> CompileError:
    return CompileError(
        f"{what} needs a fixed number of items, but there is one for each edge, in no fixed order.",
        "Reduce over the edges with `sum`, `gdsl.mean`, `gdsl.max` or `gdsl.softmax`, or loop over "
        "them.",
    )


def is_among(args: Sequence[Any]) -> bool:
    def runs_over_edges(x: Any) -> bool:
        return isinstance(x, EdgeArray) or varies(x)

    nested = (x for arg in args if isinstance(arg, list | tuple) for x in arg[:])
    return any(map(runs_over_edges, [*args, *nested]))


def _array(value: Any) -> Any:
    return EdgeArray(value[:]) if varies(value) else value


def itemwise(function: Callable[..., Any]) -> Callable[..., Any]:
    """Let an elementwise function of its first argument take an array or a list over edges."""

    @functools.wraps(function)
    def wrapped(x: Any, *rest: Any) -> Any:
        if isinstance(x := _array(x), EdgeArray):
            return x.each(lambda item: function(item, *rest))
        return function(x, *rest)

    return wrapped


def _together(function: Callable[..., Any], args: Sequence[Any]) -> list[Any]:
    """`function` for each edge, with that edge's item in place of each array over edges."""

    def apply(items: Sequence[Any]) -> Any:
        own = iter(items)
        return function(*(next(own) if isinstance(x, EdgeArray) else x for x in args))

    return mapped(apply, zipped([x.items for x in args if isinstance(x, EdgeArray)]))


def _elementwise(function: Callable[..., Any], *args: Any) -> EdgeArray:
    backs = {x.ndim - x.axis for x in args if isinstance(x, EdgeArray)}
    if len(backs) > 1:
        raise _misaligned(args)
    (back,), operands = backs, []
    for x in args:
        if not isinstance(x, EdgeArray) and x is not None and as_tracer(x).ndim >= back:
            if as_tracer(x).example_shape[-back] != 1:
                raise _misaligned(args)
            x = shaping.squeeze(as_tracer(x), -back)
        operands.append(x)
    return EdgeArray(_together(function, operands), -back)


def _misaligned(args: Sequence[Any]) -> ShapeError:
    arrays = [as_tracer(x) for x in args if x is not None]
    advice = "An axis over edges can meet only its like, or length 1. Add an axis with `[:, None]`."
    return arithmetic.shapes_differ("combine", arrays, advice)


def _einsum(subscripts: str, *operands: Any, optimize: Any = None) -> Any:
    arrays = [as_tracer(_array(x)) for x in operands]
    terms, result = einsum.explicit_subscripts(subscripts, arrays)
    letter = next(term[x.axis] for x, term in zip(arrays, terms) if isinstance(x, EdgeArray))
    for x, term in zip(arrays, terms):
        places = [i for i, other in enumerate(term) if other == letter]
        if places != ([x.axis] if isinstance(x, EdgeArray) else []):
            raise _misaligned(arrays)
    within = f"{','.join(terms)}->{result}".replace(letter, "")
    items = _together(functools.partial(einsum.einsum, within), arrays)
    return EdgeArray(items, result.index(letter)) if letter in result else _OVER[np.sum](items)


def _matmul(a: Any, b: Any) -> Any:
    many = [as_tracer(x).ndim > 1 for x in (a, b)]
    left, right = "m" * many[0], "n" * many[1]
    return _einsum(f"{'...' * many[0]}{left}k,{'...' * many[1]}k{right}->...{left}{right}", a, b)


def _dot(a: Any, b: Any) -> Any:
    ranks = [as_tracer(x).ndim for x in (a, b)]
    if ranks[1] > 2:
        raise refused("This `dot`")
    return a * b if 0 in ranks else _matmul(a, b)


def _or_nan(reduction: Callable[[list[Any]], Any]) -> Callable[[list[Any]], Any]:
    return lambda xs: arithmetic.where(edge_reductions.count(xs) > 0, reduction(xs), math.nan)


_OVER: dict[Any, Callable[[list[Any]], Any]] = {
    np.sum: lambda xs: edge_reductions.total(mapped(integers.in_64_bits, xs)),
    np.prod: lambda xs: custom_reduction.reduce(operator.mul, xs, 1.0),
    np.max: functools.partial(edge_reductions.extreme, reducers.MAX),
    np.min: functools.partial(edge_reductions.extreme, reducers.MIN),
    np.mean: _or_nan(edge_reductions.mean),
    np.var: _or_nan(edge_reductions.var),
    np.std: _or_nan(edge_reductions.std),
    np.any: lambda xs: edge_reductions.total(mapped(arithmetic.as_bool, xs)) > 0,
    np.all: lambda xs: edge_reductions.total(mapped(np.logical_not, xs)) == 0,
    numpy_api.logsumexp: edge_reductions.logsumexp,
}
_OVER |= {np.amax: _OVER[np.max], np.amin: _OVER[np.min]}


def fold(function: Any, a: EdgeArray, axis: Any = None, *, keepdims: bool = False) -> Any:
    axes = shaping.axes_of(a, axis)
    inner = tuple(i - (i > a.axis) for i in axes if i != a.axis)
    if inner and a.axis in axes and function in (np.var, np.std):
        variance = np.mean((a - np.mean(a, axes, keepdims=True)) ** 2, axes, keepdims=keepdims)
        return variance if function is np.var else sqrt_or_zero(variance)
    items = mapped(lambda x: function(x, inner, keepdims=keepdims) if inner else x, a.items)
    if a.axis not in axes:
        return EdgeArray(items, a.axis - sum(i < a.axis and not keepdims for i in axes))
    result = _OVER[function](items)
    return np.expand_dims(result, a.axis) if keepdims else result


def _norm(x: EdgeArray, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    if ord is not None and (ord not in (1, 2) or len(shaping.axes_of(x, axis)) != 1):
        raise refused("This norm")
    total = np.sum(abs(x) if ord == 1 else x * x, axis, keepdims=keepdims)
    return total if ord == 1 else itemwise(sqrt_or_zero)(total)


def _softmax(x: EdgeArray, axis: Any = None) -> Any:
    if shaping.axes_of(x, axis) == (x.axis,):
        return EdgeArray(edge_reductions.softmax(x.items), x.axis)
    return np.exp(_log_softmax(x, axis))


def _log_softmax(x: EdgeArray, axis: Any = None) -> Any:
    peak = fold(np.max, x, axis, keepdims=True)
    x = x - itemwise(numpy_api.as_shift)(peak)  # a large one would round the small logarithm away
    return x - np.log(np.sum(np.exp(x), axis, keepdims=True))


def _average(a: EdgeArray, axis: Any = None, weights: Any = None) -> Any:
    if (weights := _array(weights)) is None:
        return np.mean(a, axis)
    if np.ndim(weights) < a.ndim:
        (along,) = shaping.axes_of(a, axis)
        weights = weights[tuple(slice(None) if i == along else None for i in range(a.ndim))]
    return np.sum(a * weights, axis) / np.sum(weights, axis)


def _vstack(tup: Any) -> EdgeArray:
    if tup.ndim > 2:
        raise refused("A `vstack` of matrices")
    return _stack(tup if tup.ndim == 2 else tup[:, None])


def _transpose(a: EdgeArray, axes: Any = None) -> EdgeArray:
    order = range(a.ndim)[::-1] if axes is None else shaping.axes_of(a, axes)
    inner = [i - (i > a.axis) for i in order if i != a.axis]
    return EdgeArray(mapped(lambda x: shaping.transpose(x, inner), a.items), order.index(a.axis), a)


def _reshape(a: EdgeArray, shape: Any) -> EdgeArray:
    first, *rest = shape if isinstance(shape, tuple | list) else [shape]
    if isinstance(first, Tracer):
        keeps_edges = first.node is a.shape[a.axis].node
    else:
        keeps_edges = first == -1 and math.prod(rest) == math.prod(a.item_shape)
    if a.axis or not keeps_edges:
        raise refused("A `reshape` that does not keep the edges first")
    return EdgeArray(mapped(lambda x: x.reshape(rest), a.items), 0, a)


def _concatenate(arrays: Any, axis: int = 0) -> EdgeArray:
    parts = [] if varies(arrays) else list(map(_array, arrays))
    kinds = {(x.ndim, x.axis) if isinstance(x, EdgeArray) else None for x in parts}
    if len(kinds) != 1 or None in kinds or axis is None:
        raise refused("This `concatenate`")
    own, axis = parts[0].axis, normalize_axis_index(operator.index(axis), parts[0].ndim)
    if axis == own:
        return EdgeArray([item for x in parts for item in x.items], own)
    return EdgeArray(
        _together(lambda *xs: shaping.concatenate(xs, axis - (axis > own)), parts), own
    )


def _copy(a: EdgeArray, dtype: Any = None) -> Tracer:
    return a.astype(a.dtype if dtype is None else dtype)


def _stack(arrays: Any, axis: int = 0) -> EdgeArray:
    if arrays.axis:
        raise refused("This `stack`")
    return EdgeArray(arrays.items, axis)


FUNCTIONS: dict[Any, Callable[..., Any]] = {
    np.array: _copy,
    np.copy: _copy,
    np.asarray: lambda a, dtype=None: a if dtype is None else a.astype(dtype),
    np.stack: _stack,
    np.vstack: _vstack,
    np.average: _average,
    np.ptp: numpy_api.FUNCTIONS[np.ptp],
    np.ndim: lambda a: a.ndim,
    np.shape: lambda a: a.shape,
    np.matmul: _matmul,
    np.dot: _dot,
    np.linalg.norm: _norm,
    np.transpose: _transpose,
    np.reshape: _reshape,
    np.where: lambda condition, a, b: _elementwise(arithmetic.where, condition, a, b),
    np.clip: lambda a, a_min, a_max: _elementwise(numpy_api.FUNCTIONS[np.clip], a, a_min, a_max),
    numpy_api.softmax: _softmax,
    numpy_api.log_softmax: _log_softmax,
}
FUNCTIONS |= {function: functools.partial(fold, function) for function in _OVER}
_OF_SEVERAL: dict[Any, Callable[..., Any]] = {np.concatenate: _concatenate, np.einsum: _einsum}


def call(function: Any, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
    """A library's function, on arguments of which some run over edges."""
    found = _OF_SEVERAL.get(function)
    if function in (np.sum, np.mean, np.var, np.std) and keywords.get("dtype") is not None:
        keywords = dict(keywords)
        args = [_array(args[0]).astype(keywords.pop("dtype")), *args[1:]]
    if found is None:
        args, found = list(map(_array, args)), FUNCTIONS.get(function)
        if not any(isinstance(x, EdgeArray) for x in args):
            found = None
        elif found is None and isinstance(function, np.ufunc) and not function.signature:
            found = functools.partial(_elementwise, functools.partial(_ufunc, function))
    if found is None or not numpy_api.accepts(found, args, keywords):
        options = f" with `{'=`, `'.join(keywords)}=`" if found and keywords else ""
        raise refused(f"`{getattr(function, '__name__', 'This function')}`{options}")
    return found(*args, **keywords)


def _ufunc(ufunc: np.ufunc, *inputs: Any) -> Any:
    return numpy_api.call_ufunc(ufunc, "__call__", inputs, {})
