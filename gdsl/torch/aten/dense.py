"""Products, reductions along axes, and the normalisations that are made of them."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from gdsl.ir import elementwise as ew
from gdsl.ir import reducers, rows
from gdsl.ir.core import BOOL, INT32
from gdsl.ir.leaves import GRADIENT_OF, ROW_ID, STOP_GRADIENT
from gdsl.ir.products import linear
from gdsl.ir.relations import TOTAL
from gdsl.torch.aten.layouts import joined, sliced
from gdsl.torch.aten.values import (
    RULES,
    Builder,
    Site,
    Value,
    count_of,
    inserted,
    permuted,
    require,
    reshaped,
    rule,
    static,
    whole,
    within_rows,
)

_MOST_TERMS = 1 << 16  # of a product within one row, beyond which PyTorch's `bmm` is the faster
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


_sum = functools.partial(_folded, reducers.SUM)


def _mean(x: Value, dims: Sequence[int]) -> Value:
    total = _sum(x, dims)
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
        _sum(x.like(terms), dims).node
        for terms in (ew.where(won, x.node, 0), ew.cast(won, plain.dtype))
    )
    return best.like(GRADIENT_OF(best.node, ew.multiply(total, ew.normaliser(count))))


@rule("sum")
def _(site: Site, x: Value, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Value:
    return reshaped(_sum(site.operand(x), _dims(x, dim)), site.shape)


@rule("mean")
def _(site: Site, x: Value, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Value:
    return reshaped(_mean(site.operand(x), _dims(x, dim)), site.shape)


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


def _centred(builder: Builder, x: Value, dims: Sequence[int]) -> tuple[Value, Value, Value]:
    """`x` less its mean, the mean, and the mean square of the first."""
    mean = _mean(x, dims)
    centred = builder.apply(ew.subtract, x, mean)
    return centred, mean, _mean(centred.like(ew.square(centred.node)), dims)


def _corrected(variance: Value, x: Value, dims: Sequence[int], correction: Any) -> Value:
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
    return reshaped(_corrected(_centred(site.builder, x, dims)[2], x, dims, correction), site.shape)


def _root(x: Value) -> Value:
    """Its gradient at zero is zero."""
    return x.like(ew.where(ew.equal(x.node, 0), 0, ew.sqrt(x.node)))


@rule("std")
def _(site: Site, *args: Any, **keywords: Any) -> Value:
    return _root(_variance(site, *args, **keywords))


@rule("var_mean")
def _variance_and_mean(site: Site, x: Value, *args: Any, **keywords: Any) -> list[Value]:
    dims = _dims(x, args[0] if site.overload != "default" and args else None)
    return [_variance(site, x, *args, **keywords), reshaped(_mean(x, dims), site.shape)]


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
        return reshaped(_root(_sum(x.like(ew.square(x.node)), dims)), site.shape)
    require(p in (1, math.inf), f"it is a norm of order {p}")
    x = x.like(ew.absolute(x.node))
    norm = _sum(x, dims) if p == 1 else _shared_extreme(site, reducers.MAX, x, dims)
    return reshaped(norm, site.shape)


def _peak(site: Site, x: Value, dims: Sequence[int]) -> Value:
    peak = _extreme(site.builder, reducers.MAX, x, dims)
    return peak.like(STOP_GRADIENT(peak.node))


def _log_of_sum(x: Value, dims: Sequence[int]) -> Value:
    total = _sum(x.like(ew.exp(x.node)), dims)
    return total.like(ew.log(total.node))


@rule("softmax _softmax")
def _(site: Site, x: Value, dim: int, dtype: Any = None) -> Value:
    x, dims, apply = site.operand(x), _dims(x, dim), site.builder.apply
    weights = apply(ew.exp, apply(ew.subtract, x, _peak(site, x, dims)))
    return apply(ew.divide, weights, _sum(weights, dims))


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
    centred, _mean, variance = _centred(site.builder, x, range(x.ndim - len(shape), x.ndim))
    return _normalised(site, centred, variance, eps, weight, bias)


@rule("rms_norm")
def _(site: Site, x: Value, shape: Any, weight: Any = None, eps: Any = None) -> Value:
    squares = _mean(x.like(ew.square(x.node)), range(x.ndim - len(shape), x.ndim))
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
    centred, _mean, variance = _centred(site.builder, grouped, [2])
    x = reshaped(_normalised(site, centred, variance, eps, None, None), x.shape)
    for op, term in (ew.multiply, weight), (ew.add, bias):
        x = x if term is None else site.builder.apply(op, x, _by_channel(term, x))
    return x


def _by_channel(term: Any, x: Value) -> Any:
    return term and reshaped(term, term.shape + (1,) * (x.ndim - 2))


class WithStatistics(NamedTuple):
    """A batch norm's result, and the new values of its running mean and variance."""

    result: Value
    mean: Value
    variance: Value


@rule("batch_norm")
def _(site: Site, x: Value, *args: Any) -> Value | WithStatistics:
    (*terms, training, momentum, eps, _), builder = args, site.builder
    weight, bias, old_mean, old_variance = (_by_channel(term, x) for term in terms)
    if not training:
        centred = builder.apply(ew.subtract, x, site.operand(old_mean))
        return _normalised(site, centred, site.operand(old_variance), eps, weight, bias)
    dims = [dim for dim in range(x.ndim) if dim != 1]
    if x.node.space:
        builder.needs_rows(x.node.space, 2)
    centred, mean, variance = _centred(builder, x, dims)
    result = _normalised(site, centred, variance, eps, weight, bias)
    if old_mean is None and old_variance is None:
        return result
    require(momentum == 1, "it updates its statistics in place")
    new = (reshaped(y, x.shape[1:2]) for y in (mean, _corrected(variance, x, dims, 1)))
    return WithStatistics(result, *(y.like(STOP_GRADIENT(y.node)) for y in new))


class _Labelled(NamedTuple):
    """A factor of a product, with a label for each axis as in `einsum`."""

    value: Value
    labels: list[Hashable]

    def laid_out(self, labels: Sequence[Hashable]) -> Value:
        """With an axis for each of `labels`, which are its own and maybe more."""
        lengths = dict(zip(self.labels, self.value.shape))
        x = permuted(self.value, [self.labels.index(x) for x in labels if x in lengths])
        return reshaped(x, tuple(lengths.get(label, 1) for label in labels))

    def summed_to(self, kept: Sequence[Hashable]) -> _Labelled:
        dims = [dim for dim, label in enumerate(self.labels) if label not in kept]
        shape = tuple(n for dim, n in enumerate(self.value.shape) if dim not in dims)
        labels = [label for label in self.labels if label in kept]
        return _Labelled(reshaped(_sum(self.value, dims), shape), labels)


def _varies(x: Value) -> bool:
    return x.node.space is not None and x.node.space.fixed is None


def _product(builder: Builder, a: _Labelled, b: _Labelled, kept: Sequence[Hashable]) -> _Labelled:
    a, b = a.summed_to([*kept, *b.labels]), b.summed_to([*kept, *a.labels])
    if (
        b.value.axis is not None
        and not _varies(a.value)
        and (_varies(b.value) or not a.value.node.space)
    ):
        a, b = b, a
    lengths = [dict(zip(x.labels, x.value.shape)) for x in (a, b)]
    both = [label for label in a.labels if label in b.labels]
    inner = [label for label in both if label not in kept]
    left, right = ([label for label in x.labels if label not in both] for x in (a, b))
    is_dense = both == inner and all(lengths[0][x] == lengths[1][x] for x in inner)
    if inner and is_dense and not _varies(b.value):
        k = math.prod(static([lengths[0][label] for label in inner]))
        lead, tail = tuple(lengths[0][x] for x in left), static([lengths[1][x] for x in right])
        x = reshaped(a.laid_out(left + inner), (*lead, k))
        x = whole(x) if x.axis == x.ndim - 1 else x
        weight = rows.reshape(whole(b.laid_out(inner + right)).node, (k, math.prod(tail)))
        return _Labelled(reshaped(x.like(linear(x.node, weight)), lead + tail), left + right)
    labels = [label for label in both if label in kept] + left + inner + right
    terms = builder.apply(ew.multiply, a.laid_out(labels), b.laid_out(labels))
    require(terms.node.size <= _MOST_TERMS, "it is a large batch of products")
    return _Labelled(terms, labels).summed_to(kept)


def _contracted(site: Site, factors: Sequence[_Labelled], labels: list[Hashable]) -> Value:
    require(site.dtype.kind == "f", f"it computes in {site.dtype}")
    result = factors[0]
    for done, factor in enumerate(factors[1:], 2):
        later = [label for rest in factors[done:] for label in rest.labels]
        result = _product(site.builder, result, factor, labels + later)
    return result.summed_to(labels).laid_out(labels)


def _batch(count: int) -> list[Hashable]:
    """Labels for leading axes, which line up from the last."""
    return list(range(-count, 0))


@rule("matmul mm bmm mv dot")
def _matmul(site: Site, a: Value, b: Value) -> Value:
    left = [*_batch(a.ndim - 2), *"ik"[a.ndim < 2 :]]
    right = [*_batch(b.ndim - 2), *"kj"[: b.ndim]]
    labels = _batch(max(a.ndim, b.ndim) - 2) + [x for x in "ij" if x in left + right]
    return _contracted(site, [_Labelled(a, left), _Labelled(b, right)], labels)


@rule("linear")
def _linear(site: Site, x: Value, weight: Value, bias: Value | None = None) -> Value:
    product = _matmul(site, x, permuted(weight, range(weight.ndim)[::-1]))
    return product if bias is None else site.builder.apply(ew.add, product, bias)


@rule("addmm baddbmm addmv")
def _(site: Site, x: Value, a: Value, b: Value, beta: Any = 1, alpha: Any = 1) -> Value:
    require(beta != 0, "it ignores its first term")

    def scaled(term: Value, factor: Any) -> Value:
        return term if factor == 1 else site.builder.apply(ew.multiply, term, site.operand(factor))

    return site.builder.apply(ew.add, scaled(_matmul(site, a, b), alpha), scaled(x, beta))


@rule("convolution")
def _(site: Site, x: Value, weight: Value, bias: Value | None, *options: Any) -> Value:
    """With a kernel of one element, as in networks on point clouds, it is a linear map."""
    stride, padding, _, transposed, _, groups = options
    is_linear = {*weight.shape[2:], *stride, groups} == {1} and not any(padding) and not transposed
    require(is_linear, "it is a convolution over several elements")
    places, matrix = _batch(x.ndim - 2), reshaped(weight, weight.shape[:2])
    factors = [_Labelled(x, ["n", "i", *places]), _Labelled(matrix, ["o", "i"])]
    product = _contracted(site, factors, ["n", "o", *places])
    return product if bias is None else site.builder.apply(ew.add, product, _by_channel(bias, x))


@rule("einsum")
def _(site: Site, equation: str, tensors: Sequence[Value], path: Any = None) -> Value:
    def labels_of(term: str, ndim: int) -> list[Hashable]:
        before, _, after = term.partition("...")
        return [*before, *_batch(ndim - len(before) - len(after)), *after]

    terms, arrow, result = equation.replace(" ", "").partition("->")
    if not arrow:
        result = "..." + "".join(sorted(x for x in terms if x.isalpha() and terms.count(x) == 1))
    factors = [_Labelled(x, labels_of(term, x.ndim)) for x, term in zip(tensors, terms.split(","))]
    require(all(len(set(x.labels)) == len(x.labels) for x in factors), "it takes a diagonal")
    return _contracted(site, factors, labels_of(result, len(site.shape)))


@rule("linalg_cross")
def _(site: Site, a: Value, b: Value, dim: int = -1) -> Value:
    def term(i: int, j: int) -> Value:
        return site.builder.apply(ew.multiply, sliced(a, dim, i, i + 1), sliced(b, dim, j, j + 1))

    pairs = (1, 2), (2, 0), (0, 1)
    parts = [site.builder.apply(ew.subtract, term(i, j), term(j, i)) for i, j in pairs]
    return joined(site, parts, dim)


@rule("glu")
def _(site: Site, x: Value, dim: int = -1) -> Value:
    (half,) = static([site.shape[dim]])
    halves = sliced(x, dim, 0, half), sliced(x, dim, half, None)
    return site.builder.apply(lambda a, b: ew.multiply(a, ew.sigmoid(b)), *halves)


@rule("gru_cell")
def _(site: Site, x: Value, h: Value, w_x: Value, w_h: Value, *biases: Value | None) -> Value:
    def cell(x_r: Any, x_z: Any, x_n: Any, h_r: Any, h_z: Any, h_n: Any, old: Any) -> Any:
        new = ew.tanh(ew.add(x_n, ew.multiply(ew.sigmoid(ew.add(x_r, h_r)), h_n)))
        return ew.add(new, ew.multiply(ew.sigmoid(ew.add(x_z, h_z)), ew.subtract(old, new)))

    (width,) = static(h.shape[-1:])
    gates = _linear(site, x, w_x, *biases[:1]), _linear(site, h, w_h, *biases[1:])
    parts = (sliced(y, -1, i * width, (i + 1) * width) for y in gates for i in range(3))
    return site.builder.apply(cell, *parts, h)


@rule("lstm_cell")
def _(
    site: Site, x: Value, state: Sequence[Value], w_x: Value, w_h: Value, *biases: Value | None
) -> list[Value]:
    def memory(i: Any, f: Any, g: Any, old: Any) -> Any:
        return ew.add(ew.multiply(ew.sigmoid(f), old), ew.multiply(ew.sigmoid(i), ew.tanh(g)))

    (h, c), apply = state, site.builder.apply
    (width,) = static(h.shape[-1:])
    gates = apply(ew.add, _linear(site, x, w_x, *biases[:1]), _linear(site, h, w_h, *biases[1:]))
    *parts, out = (sliced(gates, -1, i * width, (i + 1) * width) for i in range(4))
    c = apply(memory, *parts, c)
    return [apply(lambda o, c: ew.multiply(ew.sigmoid(o), ew.tanh(c)), out, c), c]
