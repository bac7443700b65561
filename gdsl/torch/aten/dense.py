"""Products of tensors, and the dense layers and recurrent cells that are made of them."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from gdsl.ir import elementwise as ew
from gdsl.ir import rows
from gdsl.ir.products import linear
from gdsl.torch.aten.layouts import joined, sliced
from gdsl.torch.aten.norms import by_channel
from gdsl.torch.aten.reductions import sum_along
from gdsl.torch.aten.values import (
    Builder,
    Site,
    Value,
    permuted,
    require,
    reshaped,
    rule,
    static,
    whole,
)

_MOST_TERMS = 1 << 16  # of a product within one row, beyond which PyTorch's `bmm` is the faster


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
        return _Labelled(reshaped(sum_along(self.value, dims), shape), labels)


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
    return product if bias is None else site.builder.apply(ew.add, product, by_channel(bias, x))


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
