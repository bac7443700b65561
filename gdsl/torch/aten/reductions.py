"""Reductions along axes: sums, extremes, variances, vector norms and softmax."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

from gdsl.ir import elementwise as ew
from gdsl.ir import reducers, rows
from gdsl.ir.core import BOOL, INT32
from gdsl.ir.leaves import GRADIENT_OF, ROW_ID, STOP_GRADIENT
from gdsl.ir.relations import TOTAL
from gdsl.torch.aten.layouts import joined
from gdsl.torch.aten.values import (
    RULES,
    Builder,
    Site,
    Value,
    count_of,
    inserted,
    require,
    reshaped,
    rule,
    within_rows,
)

_MOST_UNROLLED = 16


def _dims(x: Value, dims: Any) -> list[int]:
    dims = [dims] if isinstance(dims, int) else dims
    return sorted(map(x.position, dims)) if dims else list(range(x.ndim))


def _folded(reducer: reducers.Plain, x: Value, dims: Sequence[int]) -> Value:
    """The axes are left with length 1."""
    require(x.node.is_float, f"it computes in {x.node.dtype}")
    node = rows.fold(reducer.fold, x.node, [x.in_row(dim) for dim in dims if dim != x.axis])
    if x.axis is None or x.axis not in dims:
        return x.like(node)
    return Value(rows.reshape(TOTAL(node, reducer=reducer), inserted(node.shape, x.axis, 1)))


sum_along = functools.partial(_folded, reducers.SUM)


def mean_along(x: Value, dims: Sequence[int]) -> Value:
    total = sum_along(x, dims)
    return total.like(ew.divide(total.node, count_of(x, dims)))


def _extreme(builder: Builder, reducer: reducers.Plain, x: Value, dims: Sequence[int]) -> Value:
    """The first of a tie gets the gradient."""
    if x.node.space and x.axis in dims:
        builder.needs_rows(x.node.space, 1)
    return _folded(reducer, x, dims)


def _shared_extreme(site: Site, reducer: reducers.Plain, x: Value, dims: Sequence[int]) -> Value:
    plain = STOP_GRADIENT(x.node)
    best = _extreme(site.builder, reducer, x.like(plain), dims)
    in_row = plain
    for dim in (dim for dim in dims if dim != x.axis):
        # Two kernels may round `x` differently, so the one that compares finds the best itself.
        in_row = reducer.fold(in_row, axis=x.in_row(dim), private=True)
    won = ew.equal(plain, in_row)
    if x.axis in dims:
        own = rows.fold(reducer.fold, plain, [x.in_row(dim) for dim in dims if dim != x.axis])
        first = ew.equal(TOTAL(own, reducer=reducers.WINNERS[reducer]), ROW_ID(space=plain.space))
        won = ew.and_(won, ew.or_(first, ew.equal(own, TOTAL(own, reducer=reducer))))
    total, count = (
        sum_along(x.like(terms), dims).node
        for terms in (ew.where(won, x.node, 0), ew.cast(won, plain.dtype))
    )
    return best.like(GRADIENT_OF(best.node, ew.multiply(total, ew.normaliser(count))))


@rule("sum")
def _(site: Site, x: Value, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Value:
    return reshaped(sum_along(site.operand(x), _dims(x, dim)), site.shape)


@rule("mean")
def _(site: Site, x: Value, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Value:
    return reshaped(mean_along(site.operand(x), _dims(x, dim)), site.shape)


def _declare_extremes(name: str, reducer: reducers.Plain) -> None:
    @rule(f"a{name}")
    def shared(site: Site, x: Value, dim: Any = (), keepdim: bool = False) -> Value:
        return reshaped(_shared_extreme(site, reducer, x, _dims(x, dim)), site.shape)

    @rule(name)
    def _(site: Site, x: Value, other: Any = None, keepdim: bool = False) -> Any:
        if isinstance(other, Value):
            return RULES[f"{name}imum"](site, x, other)
        if other is None:
            return shared(site, x)
        # No value stands for the positions.
        return [reshaped(_extreme(site.builder, reducer, x, _dims(x, other)), site.shape), None]


_declare_extremes("max", reducers.MAX)
_declare_extremes("min", reducers.MIN)


def centred_along(builder: Builder, x: Value, dims: Sequence[int]) -> tuple[Value, Value, Value]:
    """`x` less its mean, the mean, and the mean square of the first."""
    mean = mean_along(x, dims)
    centred = builder.apply(ew.subtract, x, mean)
    return centred, mean, mean_along(centred.like(ew.square(centred.node)), dims)


def corrected_variance(variance: Value, x: Value, dims: Sequence[int], correction: Any) -> Value:
    count = count_of(x, dims)
    factor = ew.divide(count, ew.maximum(ew.subtract(count, correction), 0))
    return variance.like(ew.multiply(variance.node, factor)) if correction else variance


@rule("var")
def _variance(
    site: Site, x: Value, *args: Any, correction: Any = None, keepdim: bool = False
) -> Value:
    dim, *rest = args if site.overload != "default" and args else (None, *args)
    correction = bool(rest[0]) if rest else 1 if correction is None else correction
    dims = _dims(x, dim)
    return reshaped(
        corrected_variance(centred_along(site.builder, x, dims)[2], x, dims, correction), site.shape
    )


def _root(x: Value) -> Value:
    """Its gradient at zero is zero."""
    return x.like(ew.where(ew.equal(x.node, 0), 0, ew.sqrt(x.node)))


@rule("std")
def _(site: Site, *args: Any, **keywords: Any) -> Value:
    return _root(_variance(site, *args, **keywords))


@rule("var_mean")
def _variance_and_mean(site: Site, x: Value, *args: Any, **keywords: Any) -> list[Value]:
    dims = _dims(x, args[0] if site.overload != "default" and args else None)
    return [_variance(site, x, *args, **keywords), reshaped(mean_along(x, dims), site.shape)]


@rule("std_mean")
def _(site: Site, *args: Any, **keywords: Any) -> list[Value]:
    variance, mean = _variance_and_mean(site, *args, **keywords)
    return [_root(variance), mean]


def _running(site: Site, x: Value, dim: int, op: ew.Elementwise) -> list[Value]:
    """Each element along a short axis, combined with those before it."""
    require(site.dtype.kind == "f", f"it computes in {site.dtype}")
    x, axis = within_rows(site.operand(x), dim)
    require(x.node.shape[axis] <= _MOST_UNROLLED, "it runs along a long axis")
    parts = rows.split(x.node, axis, [1] * x.node.shape[axis])
    return list(map(x.like, itertools.accumulate(parts, op)))


@rule("cumsum")
def _(site: Site, x: Value, dim: int, dtype: Any = None) -> Value:
    return joined(site, _running(site, x, dim, ew.add), dim)


@rule("cumprod")
def _(site: Site, x: Value, dim: int, dtype: Any = None) -> Value:
    return joined(site, _running(site, x, dim, ew.multiply), dim)


@rule("prod")
def _(site: Site, x: Value, dim: int, keepdim: bool = False, dtype: Any = None) -> Value:
    return reshaped(_running(site, x, dim, ew.multiply)[-1], site.shape)


def _declare_vote(name: str, reducer: reducers.Plain) -> None:
    @rule(name)
    def _(site: Site, x: Value, dim: int, keepdim: bool = False) -> Value:
        x, axis = within_rows(x, dim)
        require(x.node.dtype == BOOL, f"it takes {x.node.dtype}")
        votes = rows.fold(reducer.fold, ew.cast(x.node, INT32), [axis])
        return reshaped(x.like(ew.less(0, votes)), site.shape)


_declare_vote("any", reducers.MAX)
_declare_vote("all", reducers.MIN)


@rule("linalg_vector_norm norm")
def _(
    site: Site, x: Value, p: Any = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Value:
    x, dims = site.operand(x), _dims(x, dim)
    if p in (2, None):
        return reshaped(_root(sum_along(x.like(ew.square(x.node)), dims)), site.shape)
    require(p in (1, math.inf), f"it is a norm of order {p}")
    x = x.like(ew.absolute(x.node))
    norm = sum_along(x, dims) if p == 1 else _shared_extreme(site, reducers.MAX, x, dims)
    return reshaped(norm, site.shape)


def _peak(site: Site, x: Value, dims: Sequence[int]) -> Value:
    peak = _extreme(site.builder, reducers.MAX, x, dims)
    return peak.like(STOP_GRADIENT(peak.node))


def _log_of_sum(x: Value, dims: Sequence[int]) -> Value:
    total = sum_along(x.like(ew.exp(x.node)), dims)
    return total.like(ew.log(total.node))


@rule("softmax _softmax")
def _(site: Site, x: Value, dim: int, dtype: Any = None) -> Value:
    x, dims, apply = site.operand(x), _dims(x, dim), site.builder.apply
    weights = apply(ew.exp, apply(ew.subtract, x, _peak(site, x, dims)))
    return apply(ew.divide, weights, sum_along(weights, dims))


@rule("log_softmax _log_softmax")
def _(site: Site, x: Value, dim: int, dtype: Any = None) -> Value:
    x, dims, apply = site.operand(x), _dims(x, dim), site.builder.apply
    x = apply(ew.subtract, x, _peak(site, x, dims))
    return apply(ew.subtract, x, _log_of_sum(x, dims))


@rule("logsumexp")
def _(site: Site, x: Value, dim: Any, keepdim: bool = False) -> Value:
    x, dims, apply = site.operand(x), _dims(x, dim), site.builder.apply
    peak = _peak(site, x, dims)
    peak = peak.like(ew.where(ew.equal(ew.absolute(peak.node), math.inf), 0, peak.node))
    return reshaped(apply(ew.add, peak, _log_of_sum(apply(ew.subtract, x, peak), dims)), site.shape)
