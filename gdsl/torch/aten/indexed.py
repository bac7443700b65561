"""Gathers and scatters along one vector of ids, and the softmax that is made of them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from gdsl.ir import elementwise as ew
from gdsl.ir import reducers, rows
from gdsl.ir.core import BOOL, Node
from gdsl.ir.leaves import GRADIENT_OF, ROW_ID, STOP_GRADIENT
from gdsl.ir.relations import GATHER, gather, reduce
from gdsl.torch.aten.values import (
    Builder,
    End,
    Extreme,
    Site,
    Value,
    require,
    reshaped,
    rule,
    whole,
    without,
)

# For each op, the places among its arguments of the table, the axis and the index.
INDEXED: dict[str, tuple[int, int | None, int]] = {
    **dict.fromkeys(
        "index_select gather index_add index_reduce scatter scatter_add scatter_reduce".split(),
        (0, 1, 2),
    ),
    "scatter_first_extreme": (0, 1, 2),
    **dict.fromkeys(["embedding", "index", "index_put"], (0, None, 1)),
}
_NEGLIGIBLE = 1e-12  # beside a sum that is at least one


def _gathered(site: Site, x: Value, dim: int, ids: Value, wraps: bool = False) -> Value:
    require(site.dtype.kind in "fb", "it gathers integers")
    end = site.builder.end(ids, x.shape[dim], wraps)
    return reshaped(Value(gather(site.builder.as_rows(x, dim).node, end.index), dim), site.shape)


def _vector(ids: Value) -> Value:
    require(ids.node.size == 1, "its index is not one vector of integers")
    return ids


@rule("index_select")
def _(site: Site, x: Value, dim: int, index: Value) -> Value:
    return _gathered(site, x, x.position(dim), _vector(index))


@rule("embedding")
def _(
    site: Site,
    weight: Value,
    ids: Value,
    padding_idx: int = -1,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Value:
    require(not sparse and not scale_grad_by_freq, "it has a sparse or a scaled gradient")
    if padding_idx >= 0:
        table = site.builder.as_rows(weight, 0).node
        is_padding = ew.equal(ROW_ID(space=table.space), padding_idx)
        weight = Value(ew.where(is_padding, STOP_GRADIENT(table), table), 0)
    return _gathered(site, weight, 0, _vector(ids))


def _only_index(indices: Sequence[Value | None]) -> tuple[int, Value]:
    given = [(dim, ids) for dim, ids in enumerate(indices) if ids is not None]
    require(len(given) == 1, "it indexes several axes at once")
    return given[0]


@rule("index")
def _(site: Site, x: Value, indices: Sequence[Value | None]) -> Value:
    dim, ids = _only_index(indices)
    return _gathered(site, x, dim, _vector(ids), wraps=True)


def _require_repeated(index: Value, x: Value, dim: int) -> None:
    """That `index` is one vector along `dim`, and covers all of `x` along the other axes."""
    is_repeated = index.axis == dim and without(index.shape, dim) == without(x.shape, dim)
    require(is_repeated, "its index is not one vector of integers")


@rule("gather")
def _(site: Site, x: Value, dim: int, index: Value, sparse_grad: bool = False) -> Value:
    require(not sparse_grad, "it has a sparse gradient")
    _require_repeated(index, x, x.position(dim))
    return _gathered(site, x, x.position(dim), index)


def _scattered(
    site: Site,
    base: Value,
    dim: int,
    index: Value,
    source: Value,
    how: str = "sum",
    include_self: bool = True,
    wraps: bool = False,
) -> Value:
    require(site.dtype.kind == "f", f"it computes in {site.dtype}")
    builder, dim = site.builder, base.position(dim)
    end = builder.end(index, base.shape[dim], wraps)
    own, values = (builder.as_rows(x, dim).node for x in (base, source))
    fits = values.space is end.index.space and values.shape == own.shape
    require(fits, "its values and its index may differ in length")
    builder.reduced.add(end)
    if how in ("amax", "amin"):
        node = scattered_extreme(builder, how, own, values, end, include_self)
    elif how in ("first amax", "first amin"):
        node = _first_extreme(how == "first amax", own, values, end)
    else:
        require(how in ("sum", "mean"), f"it reduces by `{how}`")
        node, is_zero = reduce(reducers.SUM, values, end.index, end.target), _is(own, 0)
        node = ew.add(own, node) if include_self and not is_zero else node
        if how == "mean":
            count = ew.add(end.degree, 1) if include_self else ew.maximum(end.degree, 1)
            node = ew.divide(node, ew.cast(count, node.dtype))
        if not include_self and not is_zero:
            node = ew.where(ew.less(0, end.degree), node, own)
    # One row broadcasts against any number of them.
    return whole(Value(node, dim)) if end.target.fixed == 1 else Value(node, dim)


def _is(x: Node, number: float) -> bool:
    return rows.uniform_value(x) == number


def scattered_extreme(
    builder: Builder, how: str, own: Node, values: Node, end: End, include_self: bool
) -> Node:
    """The edges that tie share the gradient. So does `own`, even if it is not included."""
    reducer = reducers.MAX if how == "amax" else reducers.MIN

    def over_edges(reducer: reducers.Reducer, x: Node) -> Node:
        return reduce(reducer, x, end.index, end.target)

    plain, has_edges = _detached(values), ew.less(0, end.degree)
    best = over_edges(reducer, plain)
    result = reducer.fold.combine(own, best) if include_self else ew.where(has_edges, best, own)
    result = STOP_GRADIENT(result)
    # By id too, since two kernels may round a value differently.
    first = gather(over_edges(reducers.WINNERS[reducer], plain), end.index)
    won = ew.or_(
        ew.equal(plain, gather(best, end.index)), ew.equal(first, ROW_ID(space=values.space))
    )
    edges_tie, own_ties = ew.equal(best, result), ew.equal(own, result)
    winners = ew.where(edges_tie, over_edges(reducers.SUM, ew.cast(won, values.dtype)), 0)
    credited = own_ties if include_self else ew.not_(has_edges)
    total = ew.add(
        ew.where(edges_tie, over_edges(reducers.SUM, ew.where(won, values, 0)), 0),
        ew.where(credited, own, 0),
    )
    share = ew.normaliser(ew.add(winners, ew.cast(own_ties, values.dtype)))
    node = GRADIENT_OF(result, ew.multiply(total, share))
    if how == "amax" and (not include_self or _is(own, -math.inf)):
        builder.maxima[node] = Extreme(plain, end)
    return node


def _first_extreme(is_maximum: bool, own: Node, values: Node, end: End) -> Node:
    """NaN never wins. A tie goes to `own`, and then to the first edge."""
    reducer, worst = (reducers.MAX, -math.inf) if is_maximum else (reducers.MIN, math.inf)
    values = ew.where(ew.equal(values, values), values, worst)
    best = reduce(reducer, values, end.index, end.target)
    beats = ew.less(own, best) if is_maximum else ew.less(best, own)
    return ew.where(ew.and_(ew.less(0, end.degree), beats), best, own)


def _detached(x: Node) -> Node:
    return x if x.op is STOP_GRADIENT else STOP_GRADIENT(x)


def _attached(x: Node) -> Node:
    return x.args[0] if x.op is STOP_GRADIENT else x


def as_softmax(builder: Builder, weights: Node, divisor: Node) -> Node | None:
    """w / (sum(w) + tiny)[i] with w = exp(s - max(s)[i]), in the form that takes one pass."""
    if weights.op is not ew.exp or weights.args[0].op is not ew.subtract:
        return None
    scores, shift = weights.args[0].args
    if (shift := _attached(shift)).op is not GATHER:
        return None
    found = builder.maxima.get(_attached(shift.args[0]))
    if not found or found.values is not _detached(scores) or shift.args[1] is not found.end.index:
        return None
    index, target = found.end.index, found.end.target
    divisor, outer = _less_tiny(divisor)
    if divisor.op is not GATHER or divisor.args[1] is not index:
        return None
    total, inner = _less_tiny(divisor.args[0])
    if total is not reduce(reducers.SUM, weights, index, target):
        return None
    return softmax_along(found.end, scores, inner + outer)


def softmax_along(end: End, scores: Node, tiny: float = 0.0) -> Node:
    index, target = end.index, end.target
    peak = STOP_GRADIENT(reduce(reducers.MAX, scores, index, target))
    weights = ew.softmax_weight(scores, gather(peak, index))
    total = ew.add(reduce(reducers.SUM, weights, index, target), tiny)
    # In PyTorch an infinite peak makes NaN of all its vertex's weights.
    total = ew.where(ew.equal(ew.absolute(peak), math.inf), math.nan, total)
    scale = ew.normaliser(ew.where(ew.less(0, end.degree), total, 0))
    return ew.multiply(weights, gather(scale, index))


def _less_tiny(x: Node) -> tuple[Node, float]:
    """A sum of weights without what guards it against zero, and what that added."""
    number = rows.uniform_value(x.args[1]) if x.op in (ew.add, ew.maximum) else None
    if number is not None and x.op is ew.maximum and number < 1:
        return x.args[0], 0.0
    if number is not None and x.op is ew.add and 0 <= number <= _NEGLIGIBLE:
        return x.args[0], number
    return x, 0.0


@rule("index_add")
def _(site: Site, x: Value, dim: int, index: Value, source: Value, alpha: Any = 1) -> Value:
    if alpha != 1:
        source = site.builder.apply(ew.multiply, source, site.operand(alpha))
    return _scattered(site, x, dim, _vector(index), source)


@rule("index_reduce")
def _(
    site: Site, x: Value, dim: int, index: Value, source: Value, how: str, include_self: bool = True
) -> Value:
    return _scattered(site, x, dim, _vector(index), source, how, include_self)


@rule("scatter_add scatter_reduce")
def _(
    site: Site,
    x: Value,
    dim: int,
    index: Value,
    source: Value,
    how: str = "sum",
    include_self: bool = True,
) -> Value:
    _require_repeated(index, x, x.position(dim))
    return _scattered(site, x, dim, index, source, how, include_self)


@rule("scatter_first_extreme")
def _(site: Site, x: Value, dim: int, index: Value, source: Value, how: str) -> Value:
    _require_repeated(index, x, dim)
    return _scattered(site, x, dim, index, source, f"first {how}")


@rule("scatter")
def _(site: Site, x: Value, dim: int, index: Value, source: Any, reduce: Any = None) -> Value:
    require(reduce == "add" and isinstance(source, Value), "it overwrites elements")
    _require_repeated(index, x, x.position(dim))
    return _scattered(site, x, dim, index, source)


@rule("index_put")
def _(
    site: Site, x: Value, indices: Sequence[Value | None], values: Any, accumulate: bool = False
) -> Value:
    (dim, ids), values = _only_index(indices), site.operand(values)
    if ids.node.dtype == BOOL:
        require(not accumulate and not values.ndim, "it writes a tensor through a mask")
        mask = reshaped(ids, ids.shape + (1,) * (x.ndim - dim - ids.ndim))
        return site.builder.apply(ew.where, mask, values, x)
    require(accumulate, "it overwrites rows")
    require(ids.ndim == 1 and values.ndim == x.ndim, "its values are broadcast")
    return _scattered(site, x, dim, ids, values, wraps=True)
