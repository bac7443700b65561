"""Layer, RMS, group and batch normalisation."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from gdsl.ir import elementwise as ew
from gdsl.ir.leaves import STOP_GRADIENT
from gdsl.torch.aten.reductions import centred_along, corrected_variance, mean_along
from gdsl.torch.aten.values import (
    Site,
    Value,
    require,
    reshaped,
    rule,
    static,
)


def _normalised(site: Site, x: Value, variance: Value, eps: Any, weight: Any, bias: Any) -> Value:
    apply = site.builder.apply
    scale = apply(lambda v, e: ew.divide(1, ew.sqrt(ew.add(v, e))), variance, site.operand(eps))
    x = apply(ew.multiply, x, scale)
    x = x if weight is None else apply(ew.multiply, x, site.operand(weight))
    return x if bias is None else apply(ew.add, x, site.operand(bias))


@rule("layer_norm")
def _(
    site: Site, x: Value, shape: Any, weight: Any = None, bias: Any = None, eps: Any = 1e-5, *_: Any
) -> Value:
    centred, _mean, variance = centred_along(site.builder, x, range(x.ndim - len(shape), x.ndim))
    return _normalised(site, centred, variance, eps, weight, bias)


@rule("rms_norm")
def _(site: Site, x: Value, shape: Any, weight: Any = None, eps: Any = None) -> Value:
    squares = mean_along(x.like(ew.square(x.node)), range(x.ndim - len(shape), x.ndim))
    eps = 2.0 ** (-23 if site.dtype.itemsize == 4 else -52) if eps is None else eps
    return _normalised(site, x, squares, eps, weight, None)


@rule("group_norm")
def _(
    site: Site,
    x: Value,
    groups: int,
    weight: Any = None,
    bias: Any = None,
    eps: Any = 1e-5,
    *_: Any,
) -> Value:
    grouped = reshaped(x, (x.shape[0], groups, math.prod(static(x.shape[1:])) // groups))
    centred, _mean, variance = centred_along(site.builder, grouped, [2])
    x = reshaped(_normalised(site, centred, variance, eps, None, None), x.shape)
    for op, term in (ew.multiply, weight), (ew.add, bias):
        x = x if term is None else site.builder.apply(op, x, by_channel(term, x))
    return x


def by_channel(term: Any, x: Value) -> Any:
    return term and reshaped(term, term.shape + (1,) * (x.ndim - 2))


class WithStatistics(NamedTuple):
    """A batch norm's result, and the new values of its running mean and variance."""

    result: Value
    mean: Value
    variance: Value


@rule("batch_norm")
def _(site: Site, x: Value, *args: Any) -> Value | WithStatistics:
    (*terms, training, momentum, eps, _), builder = args, site.builder
    weight, bias, old_mean, old_variance = (by_channel(term, x) for term in terms)
    if not training:
        centred = builder.apply(ew.subtract, x, site.operand(old_mean))
        return _normalised(site, centred, site.operand(old_variance), eps, weight, bias)
    dims = [dim for dim in range(x.ndim) if dim != 1]
    if x.node.space:
        builder.needs_rows(x.node.space, 2)
    centred, mean, variance = centred_along(builder, x, dims)
    result = _normalised(site, centred, variance, eps, weight, bias)
    if old_mean is None and old_variance is None:
        return result
    require(momentum == 1, "it updates its statistics in place")
    new = (reshaped(y, x.shape[1:2]) for y in (mean, corrected_variance(variance, x, dims, 1)))
    return WithStatistics(result, *(y.like(STOP_GRADIENT(y.node)) for y in new))
