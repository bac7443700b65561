"""Elementwise sorts and quantiles over a vertex's edges: each column is ordered separately."""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gdsl.errors import CompileError
from gdsl.frontend.arrays import casts, shaping
from gdsl.frontend.arrays.arithmetic import where
from gdsl.frontend.arrays.numbers import is_number
from gdsl.frontend.arrays.tracer import Tracer
from gdsl.frontend.language import edge_arrays, ordering
from gdsl.frontend.language.edge_arrays import EdgeArray
from gdsl.frontend.language.edge_reductions import count, mapped, total
from gdsl.frontend.language.sequences import Each, is_one_loop

_MOST_UNROLLED = 64


def _precedes(a: Any, b: Any) -> Any:
    return (a < b) | (np.isnan(b) & ~np.isnan(a))


def _with_ranks(items: Sequence[Any]) -> list[Any]:
    """Each item as (value, rank). There is one loop, and any number of single values."""
    loops = [item for item in items if isinstance(item, Each)]
    own = next(i for i, item in enumerate(items) if isinstance(item, Each))

    def earlier(value: Any, place: int, others: Sequence[int]) -> list[Any]:
        """For those items, whether they come before `value`. At a tie, the list's order decides."""
        tests = (lambda x: _precedes(x, value)), (lambda x: ~_precedes(value, x))
        return [mapped(tests[i < place], [items[i]])[0] for i in others if i != place]

    with ordering.inside(loops) as (loop, conditions, value):
        singles = [i for i in range(len(items)) if i != own]
        rank = ordering.rank(loop, conditions, [casts.finest(value)])
        ranked = Each(loop, conditions, (value, total(earlier(value, own, singles), rank)))
    return [
        ranked if i == own else (x, total(earlier(x, i, range(len(items)))))
        for i, x in enumerate(items)
    ]


class SortedArray(EdgeArray):
    """`length` of the sorted values, from the rank `first` on in steps of 1 or -1."""

    def __init__(self, array: EdgeArray) -> None:
        vars(self).update({key: x for key, x in vars(array).items() if key != "_items"})
        self.memory, self._ranked = (object(),), _with_ranks(array.items)
        self._first: Any = 0
        self._length, self._step, self._most = count(array.items), 1, math.inf

    shape = property(lambda self: self._around(self._length))

    @functools.cached_property
    def _items(self) -> list[Any]:  # type: ignore[override]
        if self._most > _MOST_UNROLLED:
            raise CompileError(
                "This needs all the rows of an `np.sort` over edges, which are never laid out.",
                f"Take their `sum` or `mean`, or up to {_MOST_UNROLLED} rows, as in `[-3:]`.",
            )
        return [Each(None, (self._length > i,), self._row(i)) for i in range(int(self._most))]

    def _row(self, place: Any) -> Tracer:
        wanted = where((place >= 0) & (place < self._length), self._first + self._step * place, -1)
        picked = total(mapped(lambda pair: where(pair[1] == wanted, pair[0], 0), self._ranked))
        return picked.astype(self.dtype)

    def along_edges(self, position: Any) -> Tracer:
        if not isinstance(position, slice):
            return self._row(ordering.from_start(ordering.whole_number(position), self._length))
        (turned, start, stop), part = ordering.forwards(position), copy.copy(self)
        if turned:
            part._first, part._step = self._first + self._step * (self._length - 1), -self._step
        low, high = (
            default if x is None else np.clip(ordering.from_start(x, self._length), 0, self._length)
            for x, default in ((start, 0), (stop, self._length))
        )
        part._first, part._length = part._first + part._step * low, np.maximum(high - low, 0)
        start = 0 if start is None else start
        if isinstance(start, int) and start < 0:
            part._most = min(self._most, -start)
        elif isinstance(start, int) and isinstance(stop, int) and stop >= 0:
            part._most = min(self._most, max(stop - start, 1))
        return part

    def __copy__(self) -> SortedArray:  # type: ignore[override]
        twin = object.__new__(SortedArray)
        vars(twin).update({key: x for key, x in vars(self).items() if key != "_items"})
        return twin

    def with_zeros_outside(self) -> EdgeArray:
        """In no order, which is all that a sum needs."""

        def kept(pair: tuple[Tracer, Tracer]) -> Tracer:
            place = (pair[1] - self._first) * self._step
            return where((place >= 0) & (place < self._length), pair[0], 0)

        return EdgeArray(mapped(kept, self._ranked), self.axis)


def _sort(a: EdgeArray, axis: int = -1, kind: Any = None, *, stable: Any = None) -> Tracer:
    if axis is None:
        raise edge_arrays.refused("A `sort` of all the axes")
    (axis,) = shaping.axes_of(a, axis)
    if axis != a.axis:
        return a.each(lambda x: np.sort(x, axis - (axis > a.axis)))
    if a.ndim == 1 and is_one_loop(a.items):
        return EdgeArray(ordering.by_key(a.items, lambda x: x)[:])
    return SortedArray(a)


def _median(a: EdgeArray, axis: Any = None, *, keepdims: bool = False) -> Any:
    axes = shaping.axes_of(a, axis)
    if a.axis in axes or len(axes) != 1:
        return _quantile(a, 0.5, axis, keepdims=keepdims)
    inner = axes[0] - (axes[0] > a.axis)
    result = a.each(lambda x: np.expand_dims(np.median(x, inner), inner))
    return result if keepdims else result[(*[slice(None)] * axes[0], 0)]


def _quantile(a: EdgeArray, q: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    if shaping.axes_of(a, axis) != (a.axis,):
        raise edge_arrays.refused("A median or a quantile over edges and another axis")
    if not is_number(q) or not 0 <= q <= 1:
        raise CompileError(
            "A quantile over edges takes one number from 0 to 1, and a percentile one up to 100.",
            "For several, call it for each.",
        )
    length = count(a.items)

    def share(pair: tuple[Tracer, Tracer]) -> Tracer:
        value, weight = pair[0], 1 - abs(pair[1] - q * (length - 1))
        return where((weight > 0) | np.isnan(value), weight * value, 0)

    between = total(mapped(share, _with_ranks(mapped(casts.floating, a.items))))
    result: Any = where(length > 0, between, math.nan)
    return np.expand_dims(result, a.axis) if keepdims else result


def _percentile(a: EdgeArray, q: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return _quantile(a, q / 100 if is_number(q) else q, axis, keepdims=keepdims)


def _summing(function: Any, a: EdgeArray, axis: Any = None, *, keepdims: bool = False) -> Any:
    axes = shaping.axes_of(a, axis)
    if not isinstance(a, SortedArray) or a.axis not in axes:
        return edge_arrays.fold(function, a, axis, keepdims=keepdims)
    summed = edge_arrays.fold(np.sum, a.with_zeros_outside(), axes, keepdims=keepdims)
    return summed if function is np.sum else summed / math.prod(a.shape[i] for i in axes)


edge_arrays.FUNCTIONS |= {np.sort: _sort, np.median: _median}
edge_arrays.FUNCTIONS |= {np.quantile: _quantile, np.percentile: _percentile}
edge_arrays.FUNCTIONS |= {f: functools.partial(_summing, f) for f in (np.sum, np.mean)}
