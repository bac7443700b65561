"""The two dense products that can go to BLAS. Any other product is a multiply and a sum."""

from __future__ import annotations

import numpy as np

from gdsl.ir import elementwise as ew
from gdsl.ir import rows
from gdsl.ir.core import Node, Op, Type


def _linear_gradient(grad: Node, node: Node) -> list[Node]:
    (x, weight), whole = node.args, node.attrs["whole"]
    return [linear(grad, rows.transpose(weight), whole, derived=True), OUTER(x, grad, whole=whole)]


# Rows (..., k) times a global (k, n). On edges it runs in registers unless it is `whole`, which
# says that the user wrote it on whole arrays. `derived` marks one that autodiff made.
LINEAR = Op(
    "linear",
    lambda x, weight, **_: Type(x.space, (*x.shape[:-1], weight.shape[1]), x.dtype),
    lambda node, count, x, weight: x @ weight[0],
    _linear_gradient,
)


def linear(x: Node, weight: Node, whole: bool = False, derived: bool = False) -> Node:
    assert weight.space is None and x.shape[-1] == weight.shape[0], (x, weight)
    return LINEAR(x, weight, whole=whole, derived=derived)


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
    (x, y), whole = node.args, node.attrs["whole"]
    return [linear(y, rows.transpose(grad), whole, True), linear(x, grad, whole, True)]


# A weight's gradient: the sum over all rows of their outer products, multiplied as by `mul_no_nan`.
OUTER = Op(
    "outer",
    lambda x, grad, whole: Type(None, (x.shape[-1], grad.shape[-1]), x.dtype),
    _outer_meaning,
    _outer_gradient,
    rowwise=False,
)
