"""PyG's layers, written in gdsl's language. A linear map is given as `(weight, bias)`.

The dense products are compiled too, so that the narrower side of each crosses the edges.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from gdsl.frontend.api.functions import jit
from gdsl.frontend.api.layers import vertex
from gdsl.frontend.api.primitives import stop_gradient, with_gradient_of
from gdsl.frontend.language import reductions
from gdsl.graph.graph import Graph
from gdsl.nn import functional
from gdsl.nn.aggregation import neighbours
from gdsl.nn.basic import plus
from gdsl.nn.spectral import scaled_sum, scales, smooth


def _mapped(x: Any, linear: Any) -> Any:
    return plus(x @ linear[0].T, linear[1])


def _ends(x: Any) -> tuple[Any, Any]:
    return x if isinstance(x, tuple) else (x, x)


@vertex
def _shared_extreme(v: Any, x: Any, w: Any, how: str) -> Any:
    """As in PyG's scatter, tied edges share the gradient, with each other and with a zero."""

    def message(e: Any) -> Any:
        return x[e.src] if w is None else w[e] * x[e.src]

    extreme = reductions.max if how == "amax" else reductions.min
    best = extreme(stop_gradient(message(e)) for e in v.in_edges)
    count = sum(np.where(message(e) == best, 1, 0) for e in v.in_edges) + np.where(best == 0, 1, 0)
    total = sum(np.where(message(e) == best, message(e), 0) for e in v.in_edges)
    return with_gradient_of(best, total / np.maximum(count, 1))


def _aggregated(graph: Graph, x: Any, how: str, w: Any) -> Any:
    if how in ("amax", "amin"):
        return _shared_extreme(graph, x, w, how)
    return neighbours(graph, x, how, w)


def _propagated(graph: Graph, x: Any, w: Any, how: str) -> Any:
    """`how` is a reduction, "normalised", or "smooth", where all weigh 1 and have a self-loop."""
    if how == "smooth":
        return smooth(graph, x)
    if how == "normalised":
        return scaled_sum(graph, x, w, scales(graph, w), False)
    return _aggregated(graph, x, how, w)


@jit
def gcn(graph: Graph, x: Any, w: Any, how: str, linear: Any, bias: Any) -> Any:
    return plus(_propagated(graph, _mapped(x, linear), w, how), bias)


@jit
def powers(graph: Graph, x: Any, w: Any, how: str, steps: int, linear: Any) -> Any:
    for _ in range(steps):
        x = _propagated(graph, x, w, how)
    return x if linear is None else _mapped(x, linear)


@jit
def appnp(graph: Graph, x: Any, w: Any, how: str, steps: int, alpha: float) -> Any:
    """`w` may be a tuple, with the weights for each step."""
    h = x
    for step in range(steps):
        weights = w[step] if isinstance(w, tuple) else w
        h = _propagated(graph, h, weights, how) * (1 - alpha) + alpha * x
    return h


@jit
def neighbours_and_root(graph: Graph, x: Any, w: Any, how: str, linear: Any, root: Any) -> Any:
    x_src, x_dst = _ends(x)
    out = _mapped(_aggregated(graph, x_src, how, w), linear)
    return out if root is None or x_dst is None else out + _mapped(x_dst, root)


@jit
def gin(graph: Graph, x: Any, w: Any, how: str, eps: Any, network: Any) -> Any:
    """`network` has a linear map, or None for a ReLU, for each step that follows the sum."""
    x_src, x_dst = _ends(x)
    out = _aggregated(graph, x_src, how, w)
    out = out if x_dst is None else out + (1 + eps) * x_dst
    for step in network:
        out = functional.relu(out) if step is None else _mapped(out, step)
    return out


@vertex
def _attend(v: Any, score: Any, message: Any, dropout: float, concat: bool) -> Any:
    alpha = reductions.softmax(score(e) for e in v.in_edges)
    out: Any = sum(
        (a if dropout is None else functional.dropout(a, dropout))[:, None] * message(e)
        for a, e in zip(alpha, v.in_edges)
    )
    return out.reshape(-1) if concat else out.mean(0)


def _finished(out: Any, x_dst: Any, residual: Any, bias: Any) -> Any:
    return plus(out if residual is None or x_dst is None else out + _mapped(x_dst, residual), bias)


def _projected(x: Any, at_src: Any, at_dst: Any) -> tuple[Any, Any]:
    """`at_dst` is None where both ends share one map."""
    x_src, x_dst = _ends(x)
    return _mapped(x_src, at_src), None if x_dst is None else _mapped(x_dst, at_dst or at_src)


@jit
def gat(
    graph: Graph, x: Any, attr: Any, linears: Any, vectors: Any, bias: Any, options: Any
) -> Any:
    (at_src, at_dst, at_edge, residual), (slope, dropout, concat) = linears, options
    h_src, h_dst = _projected(x, at_src, at_dst)
    shape = vectors[0].shape[1:]
    att_src, att_dst = vectors[0].reshape(shape), vectors[1].reshape(shape)

    def message(e: Any) -> Any:
        return h_src[e.src].reshape(shape)

    def score(e: Any) -> Any:
        total = (message(e) * att_src).sum(-1)
        if h_dst is not None:
            total = total + (h_dst[e.dst].reshape(shape) * att_dst).sum(-1)
        if attr is not None:
            # Joining the two linear maps leaves a product of width `heads` on each edge.
            by_head = at_edge[0].T.reshape(-1, *shape) * vectors[2].reshape(shape)
            total = total + attr[e] @ by_head.sum(-1)
        return functional.leaky_relu(total, slope)

    return _finished(_attend(graph, score, message, dropout, concat), _ends(x)[1], residual, bias)


@jit
def gatv2(
    graph: Graph, x: Any, attr: Any, linears: Any, vector: Any, bias: Any, options: Any
) -> Any:
    (at_src, at_dst, at_edge, residual), (slope, dropout, concat) = linears, options
    h_src, h_dst = _projected(x, at_src, at_dst)
    shape = vector.shape[1:]

    def score(e: Any) -> Any:
        h = h_src[e.src] + h_dst[e.dst]
        h = h if attr is None else h + _mapped(attr[e], at_edge)
        return (functional.leaky_relu(h.reshape(shape), slope) * vector.reshape(shape)).sum(-1)

    out = _attend(graph, score, lambda e: h_src[e.src].reshape(shape), dropout, concat)
    return _finished(out, _ends(x)[1], residual, bias)


@jit
def transformer(graph: Graph, x: Any, attr: Any, linears: Any, options: Any) -> Any:
    (x_src, x_dst), (heads, dropout, concat) = _ends(x), options
    at_query, at_key, at_value, at_edge, skip, at_gate = linears
    query, key, value = _mapped(x_dst, at_query), _mapped(x_src, at_key), _mapped(x_src, at_value)

    def sent(e: Any, h: Any) -> Any:
        return (h[e.src] if attr is None else h[e.src] + _mapped(attr[e], at_edge)).reshape(
            heads, -1
        )

    def score(e: Any) -> Any:
        products = query[e.dst].reshape(heads, -1) * sent(e, key)
        return products.sum(-1) * products.shape[1] ** -0.5

    out = _attend(graph, score, lambda e: sent(e, value), dropout, concat)
    if skip is None:
        return out
    own = _mapped(x_dst, skip)
    if at_gate is None:
        return out + own
    gate = functional.sigmoid(_mapped(np.concatenate([out, own, out - own], -1), at_gate))
    return gate * own + (1 - gate) * out
