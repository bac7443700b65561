"""Contractions with a weight. They stay whole until code generation, wherever their rows lie.

`LINEAR` sums over a row's elements, and `OUTER`, its gradient, over the rows. A product with no
weight is a multiply and a sum.
"""

from __future__ import annotations

import numpy as np

from gdsl.ir import elementwise as ew
from gdsl.ir import rows
from gdsl.ir.core import Node, Op, Type


def _linear_gradient(grad: Node, node: Node) -> list[Node]:
    x, weight = node.args
    return [linear(grad, rows.transpose(weight), derived=True), OUTER(x, grad)]


# Rows (..., k) times a global (k, n). `derived` marks one that autodiff made.
LINEAR = Op(
    "linear",
    lambda x, weight, **_: Type(x.space, (*x.shape[:-1], weight.shape[1]), x.dtype),
    lambda node, count, x, weight: x @ weight[0],
    _linear_gradient,
)


def linear(x: Node, weight: Node, derived: bool = False) -> Node:
    assert weight.space is None and x.shape[-1] == weight.shape[0], (x, weight)
    return LINEAR(x, weight, derived=derived)


def _outer_meaning(node: Node, count: int, x: np.ndarray, grad: np.ndarray) -> np.ndarray:
    x, grad = (a.reshape(a.size // max(a.shape[-1], 1), a.shape[-1]) for a in (x, grad))
    finite = np.isfinite(x).all(axis=1) & np.isfinite(grad).all(axis=1)
    if finite.all():
        return x.T @ grad
    total = x[finite].T @ grad[finite]
    for a, b in zip(x[~finite, :, None], grad[~finite]):
        total += ew.absorbing_product(a, b)
    return total


def _outer_gradient(grad: Node, node: Node) -> list[Node]:
    x, y = node.args
    return [linear(y, rows.transpose(grad), derived=True), linear(x, grad, derived=True)]


# A weight's gradient: the sum over all rows of their outer products, multiplied as by `mul_no_nan`.
OUTER = Op(
    "outer",
    lambda x, grad: Type(None, (x.shape[-1], grad.shape[-1]), x.dtype),
    _outer_meaning,
    _outer_gradient,
    rowwise=False,
)


def dimensions(product: Node) -> tuple[int, int]:
    """The (k, n) of the weight, or of its gradient."""
    if product.op is TYPED:
        return product.args[1].size, product.size
    k, n = product.args[1].shape if product.op is LINEAR else product.shape
    return k, n


def multiply_adds(product: Node) -> int:
    """For one row."""
    k, n = dimensions(product)
    return k * n if product.op is TYPED else product.args[0].size * n


def _typed_meaning(node: Node, count: int, *arrays: np.ndarray) -> np.ndarray:
    kind, x, weights = arrays
    matrices = weights[kind].swapaxes(1, 2) if node.attrs["transposed"] else weights[kind]
    times = ew.absorbing_product if node.attrs["zero_wins"] else np.multiply
    return times(x[:, :, None], matrices).sum(1)


# These two are made only after every gradient is taken, for passes that go one type at a time.
# A vector times the weight that `kind` names among the rows of `space`. If `zero_wins`, they
# multiply as by `mul_no_nan`.
TYPED = Op(
    "typed",
    lambda kind, x, weights, space, transposed, zero_wins: Type(
        kind.space, (weights.shape[not transposed],), x.dtype
    ),
    _typed_meaning,
    rowwise=False,
)
# One row's term of such a weight's gradient.
ROW_OUTER = Op(
    "row_outer",
    lambda x, grad: Type(x.space, (x.size, grad.size), x.dtype),
    lambda node, count, x, grad: ew.absorbing_product(x[:, :, None], grad[:, None]),
)
CONTRACTIONS = (LINEAR, OUTER, TYPED, ROW_OUTER)
