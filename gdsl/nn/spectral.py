"""Layers that propagate along a normalised adjacency matrix or Laplacian."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from gdsl.errors import DataError, ShapeError
from gdsl.frontend.api.functions import jit
from gdsl.frontend.api.layers import edge, vertex
from gdsl.frontend.api.primitives import floats
from gdsl.frontend.language import reductions
from gdsl.graph.graph import Graph
from gdsl.nn import functional
from gdsl.nn.aggregation import neighbours
from gdsl.nn.arguments import (
    checked_choice,
    checked_probability,
    checked_size,
    edge_weights,
    features,
    require_one_kind,
)
from gdsl.nn.basic import Linear, glorot, glorot_linear, plus, zeros
from gdsl.nn.module import Module


def _weight(e: Any, w: Any) -> Any:
    return 1.0 if w is None else w[e]


def _inverse(degree: Any) -> Any:
    return 1 / degree if degree != 0 else 0.0


def _inverse_root(degree: Any) -> Any:
    return 1 / math.sqrt(degree) if degree != 0 else 0.0


@edge
def _ones(e: Any) -> Any:
    return 1.0


@vertex
def smooth(v: Any, x: Any) -> Any:
    """Self-loops make every degree positive."""
    return sum(x[e.src] / math.sqrt(e.src.in_degree * v.in_degree) for e in v.in_edges)


@vertex
def scales(v: Any, w: Any) -> Any:
    return _inverse_root(v.in_degree if w is None else sum(w[e] for e in v.in_edges))


@vertex
def scaled_sum(v: Any, x: Any, w: Any, scale: Any, dropout: float) -> Any:
    def message(e: Any) -> Any:
        row = x[e.src] if scale is None else scale[e.src] * x[e.src]
        return (functional.dropout(_weight(e, w), dropout) if dropout else _weight(e, w)) * row

    total = sum(message(e) for e in v.in_edges)
    return total if scale is None else scale[v] * total


class _Propagation(Module):
    """Multiplies by the adjacency matrix, which is by default GCN's: D^-1/2 (A + I) D^-1/2."""

    def __init__(self, add_self_loops: bool, normalize: bool, improved: bool = False) -> None:
        # As in PyG, self-loops are part of the normalisation.
        self.add_self_loops, self.normalize = add_self_loops and normalize, normalize
        self.improved = improved

    def _propagate(self, graph: Graph, x: Any, edge_weight: Any, dropout: float = 0.0) -> Any:
        w = edge_weights(graph, edge_weight)
        if not self.normalize:
            return scaled_sum(graph, x, w, None, dropout) if dropout else neighbours(graph, x, w=w)
        require_one_kind(graph, "Normalising by the degrees of both ends")
        if self.add_self_loops:
            if w is None and self.improved:
                w = _ones(graph)
            graph = graph.with_self_loops()
            if w is not None:
                w = graph.edge_values(w, 2.0 if self.improved else 1.0)
            elif not dropout:
                return smooth(graph, x)
        return scaled_sum(graph, x, w, scales(graph, w), dropout)


def _loops_wanted(add_self_loops: bool | None, normalize: bool) -> bool:
    if add_self_loops and not normalize:
        raise DataError("`add_self_loops` needs `normalize=True`. Pass `graph.with_self_loops()`.")
    return normalize if add_self_loops is None else add_self_loops


class GraphSum(_Propagation):
    """GCN's propagation with no weights. With `normalize=False`, the plain sum over in-edges."""

    def __init__(self, normalize: bool = True, add_self_loops: bool | None = None) -> None:
        super().__init__(_loops_wanted(add_self_loops, normalize), normalize)

    @jit
    def forward(self, graph: Graph, x: Any, edge_weight: Any = None) -> Any:
        return self._propagate(graph, features(graph, x), edge_weight)


class GCNConv(_Propagation):
    """Kipf and Welling 2017."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        improved: bool = False,
        cached: bool = False,
        add_self_loops: bool | None = None,
        normalize: bool = True,
        bias: bool = True,
    ) -> None:
        super().__init__(_loops_wanted(add_self_loops, normalize), normalize, improved)
        if improved and not self.add_self_loops:
            raise DataError("`improved` doubles the added self-loops, but this layer adds none.")
        self.in_channels = checked_size("in_channels", in_channels)
        self.out_channels = checked_size("out_channels", out_channels)
        self.lin = glorot_linear(in_channels, out_channels)
        self.bias = zeros(out_channels) if bias else None

    @jit
    def forward(self, graph: Graph, x: Any, edge_weight: Any = None) -> Any:
        return plus(self.lin(self._propagate(graph, features(graph, x), edge_weight)), self.bias)


class SGConv(_Propagation):
    """Wu et al. 2019: `K` hops, then one linear map."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        K: int = 1,
        cached: bool = False,
        add_self_loops: bool = True,
        bias: bool = True,
    ) -> None:
        super().__init__(add_self_loops, normalize=True)
        self.in_channels = checked_size("in_channels", in_channels)
        self.out_channels = checked_size("out_channels", out_channels)
        self.K = checked_size("K", K, least=0)
        self.lin = Linear(in_channels, out_channels, bias)

    @jit
    def forward(self, graph: Graph, x: Any, edge_weight: Any = None) -> Any:
        x = features(graph, x)
        for _ in range(self.K):
            x = self._propagate(graph, x, edge_weight)
        return self.lin(x)


class APPNP(_Propagation):
    """Gasteiger et al. 2019: `K` steps of personalised PageRank. `dropout` drops edges."""

    def __init__(
        self,
        K: int,
        alpha: float,
        dropout: float = 0.0,
        cached: bool = False,
        add_self_loops: bool = True,
        normalize: bool = True,
    ) -> None:
        super().__init__(add_self_loops, normalize)
        self.K, self.alpha = checked_size("K", K, least=0), alpha
        self.dropout = checked_probability("dropout", dropout)

    @jit
    def forward(self, graph: Graph, x: Any, edge_weight: Any = None) -> Any:
        start = x = features(graph, x)
        for _ in range(self.K):
            x = self._propagate(graph, x, edge_weight, self.dropout if self.training else 0.0)
            x = (1 - self.alpha) * x + self.alpha * start
        return x


class GCN2Conv(_Propagation):
    """GCNII, Chen et al. 2020. `layer` counts from 1, and `x_0` is the first layer's input."""

    def __init__(
        self,
        channels: int,
        alpha: float,
        theta: float | None = None,
        layer: int | None = None,
        shared_weights: bool = True,
        cached: bool = False,
        add_self_loops: bool = True,
        normalize: bool = True,
    ) -> None:
        super().__init__(add_self_loops, normalize)
        if (theta is None) != (layer is None):
            raise DataError("Give both `theta` and `layer`, or neither.")
        self.channels, self.alpha = checked_size("channels", channels), alpha
        self.beta = 1.0 if theta is None else math.log1p(theta / checked_size("layer", layer))
        self.weight1 = glorot(channels, channels)
        self.weight2 = None if shared_weights else glorot(channels, channels)

    def _near_identity(self, h: Any, weight: Any) -> Any:
        return (1 - self.beta) * h + self.beta * (h @ weight)

    @jit
    def forward(self, graph: Graph, x: Any, x_0: Any, edge_weight: Any = None) -> Any:
        near = (1 - self.alpha) * self._propagate(graph, features(graph, x), edge_weight)
        start = self.alpha * features(graph, x_0, "x_0")
        if self.weight2 is None:
            return self._near_identity(near + start, self.weight1)
        return self._near_identity(near, self.weight1) + self._near_identity(start, self.weight2)


class ChebConv(Module):
    """Defferrard et al. 2016: the first `K` Chebyshev polynomials of the scaled Laplacian."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        K: int,
        normalization: str | None = "sym",
        bias: bool = True,
    ) -> None:
        self.in_channels = checked_size("in_channels", in_channels)
        self.out_channels = checked_size("out_channels", out_channels)
        self.normalization = checked_choice("normalization", normalization, ("sym", "rw", None))
        self.lins = [glorot_linear(in_channels, out_channels) for _ in range(checked_size("K", K))]
        self.bias = zeros(out_channels) if bias else None

    @vertex
    def _laplacian(self, v: Any, w: Any) -> Any:
        """L's diagonal, and the factors on an edge's weight at its source and its destination."""
        degree = sum(_weight(e, w) for e in v.out_edges if e.dst != v)
        if self.normalization == "sym":
            return 1.0, _inverse_root(degree), _inverse_root(degree)
        return (1.0, _inverse(degree), 1.0) if self.normalization == "rw" else (degree, 1.0, 1.0)

    @vertex
    def _largest_entry(self, v: Any, w: Any, diagonal: Any, at_src: Any, at_dst: Any) -> Any:
        entries = (-at_src[e.src] * _weight(e, w) * at_dst[v] for e in v.in_edges if e.src != v)
        return max(diagonal[v], reductions.max(entries))

    @vertex
    def _hop(
        self, v: Any, x: Any, peak: Any, w: Any, diagonal: Any, at_src: Any, at_dst: Any
    ) -> Any:
        """(2 L / peak - I) x"""
        near = sum(_weight(e, w) * (at_src[e.src] * x[e.src]) for e in v.in_edges if e.src != v)
        scale = 2 * _inverse(peak[v] if np.ndim(peak) else peak)
        return scale * (diagonal[v] * x[v] - at_dst[v] * near) - x[v]

    @jit
    def forward(
        self,
        graph: Graph,
        x: Any,
        edge_weight: Any = None,
        batch: Any = None,
        lambda_max: Any = None,
    ) -> Any:
        require_one_kind(graph, "A Laplacian")
        x, w = features(graph, x), edge_weights(graph, edge_weight)
        laplacian = (w, *self._laplacian(graph, w))
        if lambda_max is None:
            is_known = w is None and self.normalization is not None
            peak = 2.0 if is_known else 2 * self._largest_entry(graph, *laplacian).max()
        elif np.ndim(lambda_max) and batch is not None:
            peak = floats(lambda_max)[getattr(batch, "graph_ids", batch)]
        elif np.size(lambda_max) == 1:
            peak = floats(lambda_max).sum()
        else:
            raise ShapeError("`lambda_max` is one number, or one for each graph of `batch`.")
        series = self._products_first if self.out_channels < self.in_channels else self._hops_first
        return plus(series(x, lambda h: self._hop(graph, h, peak, *laplacian)), self.bias)

    def _hops_first(self, x: Any, hop: Callable[[Any], Any]) -> Any:
        terms = [x]
        for k in range(1, len(self.lins)):
            terms.append(hop(x) if k == 1 else 2 * hop(terms[-1]) - terms[-2])
        return sum(lin(term) for lin, term in zip(self.lins, terms))

    def _products_first(self, x: Any, hop: Callable[[Any], Any]) -> Any:
        """Clenshaw's recurrence, in which only narrow rows cross the edges and `x` stays sparse."""
        total, before = self.lins[-1](x), 0
        for k in reversed(range(len(self.lins) - 1)):
            total, before = self.lins[k](x) + (2 if k else 1) * hop(total) - before, total
        return total
