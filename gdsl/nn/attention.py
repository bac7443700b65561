"""Layers that weigh each edge by a softmax over its destination's edges."""

from __future__ import annotations

import abc
import numbers
from typing import Any

import numpy as np

from gdsl.errors import DataError
from gdsl.frontend.api.functions import jit
from gdsl.frontend.api.layers import edge, vertex
from gdsl.frontend.language import reductions
from gdsl.graph.graph import Graph
from gdsl.nn import functional
from gdsl.nn.arguments import (
    Channels,
    both_ends,
    checked_pair,
    checked_probability,
    checked_size,
    edge_features,
)
from gdsl.nn.basic import Linear, glorot, glorot_linear, plus, zeros
from gdsl.nn.module import Module


class _Attention(Module, abc.ABC):
    """Subclasses define an edge's score and its message, for each head."""

    def __init__(
        self,
        in_channels: Channels,
        out_channels: int,
        heads: int,
        concat: bool,
        dropout: float,
        edge_dim: int | None,
    ) -> None:
        self.in_channels, self.concat = in_channels, concat
        self.out_channels = checked_size("out_channels", out_channels)
        self.heads = checked_size("heads", heads)
        self.dropout = checked_probability("dropout", dropout)
        self.edge_dim = None if edge_dim is None else checked_size("edge_dim", edge_dim)

    @abc.abstractmethod
    def _score(self, e: Any, *arrays: Any) -> Any:
        """Of shape (heads,)."""

    def _message(self, e: Any, *arrays: Any) -> Any:
        return self._by_head(arrays[0][e.src])

    def _by_head(self, row: Any) -> Any:
        return row.reshape(self.heads, self.out_channels)

    @vertex
    def _attend(self, v: Any, *arrays: Any) -> Any:
        alpha = reductions.softmax(self._score(e, *arrays) for e in v.in_edges)
        out: Any = sum(
            functional.dropout(a, self.dropout, self.training)[:, None] * self._message(e, *arrays)
            for a, e in zip(alpha, v.in_edges)
        )
        return out.reshape(-1) if self.concat else out.mean(0)

    @edge
    def _alpha(self, e: Any, *arrays: Any) -> Any:
        total = reductions.logsumexp(self._score(other, *arrays) for other in e.dst.in_edges)
        return np.exp(self._score(e, *arrays) - total)

    def _with_alpha(self, out: Any, graph: Graph, arrays: tuple[Any, ...]) -> Any:
        return out, ((graph.src, graph.dst), self._alpha(graph, *arrays))


class _AdditiveAttention(_Attention):
    """What the two versions of GAT share."""

    def _set_up(
        self, slope: float, self_loops: bool, fill_value: float | str, bias: bool, residual: bool
    ) -> None:
        if not isinstance(fill_value, numbers.Real) and not np.array_equal(fill_value, "mean"):
            raise DataError(f"`fill_value` is {fill_value!r}. Use a number or 'mean'.")
        self.negative_slope, self.add_self_loops, self.fill_value = slope, self_loops, fill_value
        inner = self.heads * self.out_channels
        width = inner if self.concat else self.out_channels
        self.lin_edge = glorot_linear(self.edge_dim, inner) if self.edge_dim else None
        self.res = glorot_linear(checked_pair(self.in_channels)[1], width) if residual else None
        self.bias = zeros(width) if bias else None

    @abc.abstractmethod
    def _projected(self, x_src: Any, x_dst: Any) -> tuple[Any, Any]: ...

    _needs_dst: bool

    @jit
    def forward(
        self, graph: Graph, x: Any, edge_attr: Any = None, *, return_attention_weights: bool = False
    ) -> Any:
        x_src, x_dst = both_ends(graph, x, self._needs_dst)
        attr = edge_features(graph, edge_attr, self.edge_dim, optional=True)
        if self.add_self_loops:
            graph, fill = graph.with_self_loops(), self.fill_value
            attr = None if attr is None else graph.edge_values(attr, fill)  # type: ignore[arg-type]
        arrays = (*self._projected(x_src, x_dst), attr)
        out = self._attend(graph, *arrays)
        if self.res is not None and x_dst is not None:
            out = out + self.res(x_dst)
        out = plus(out, self.bias)
        return self._with_alpha(out, graph, arrays) if return_attention_weights else out


class GATConv(_AdditiveAttention):
    """Velickovic et al. 2018. `dropout` applies to the attention weights."""

    _needs_dst = False

    def __init__(
        self,
        in_channels: Channels,
        out_channels: int,
        heads: int = 1,
        concat: bool = True,
        negative_slope: float = 0.2,
        dropout: float = 0.0,
        add_self_loops: bool = True,
        edge_dim: int | None = None,
        fill_value: float | str = "mean",
        bias: bool = True,
        residual: bool = False,
    ) -> None:
        super().__init__(in_channels, out_channels, heads, concat, dropout, edge_dim)
        self._set_up(negative_slope, add_self_loops, fill_value, bias, residual)
        sources, targets = checked_pair(in_channels)
        if isinstance(in_channels, tuple | list):
            self.lin, self.lin_src = None, glorot_linear(sources, heads * out_channels)
            self.lin_dst = glorot_linear(targets, heads * out_channels)
        else:
            self.lin = glorot_linear(sources, heads * out_channels)
        self.att_src, self.att_dst = glorot(heads, out_channels), glorot(heads, out_channels)
        self.att_edge = glorot(heads, out_channels) if edge_dim else None

    def _projected(self, x_src: Any, x_dst: Any) -> tuple[Any, Any]:
        at_src, at_dst = (self.lin_src, self.lin_dst) if self.lin is None else (self.lin, self.lin)
        return at_src(x_src), None if x_dst is None else at_dst(x_dst)

    def _score(self, e: Any, *arrays: Any) -> Any:
        h_src, h_dst, attr = arrays
        score = (self._by_head(h_src[e.src]) * self.att_src).sum(-1)
        if h_dst is not None:
            score = score + (self._by_head(h_dst[e.dst]) * self.att_dst).sum(-1)
        if attr is not None and self.lin_edge is not None:
            # Joining the two linear maps leaves a product of width `heads` on each edge.
            by_head = self.lin_edge.weight.reshape(-1, self.heads, self.out_channels)
            score = score + attr[e] @ (by_head * self.att_edge).sum(-1)
        return functional.leaky_relu(score, self.negative_slope)


class GATv2Conv(_AdditiveAttention):
    """Brody et al. 2022: the nonlinearity comes before the product with the attention vector."""

    _needs_dst = True

    def __init__(
        self,
        in_channels: Channels,
        out_channels: int,
        heads: int = 1,
        concat: bool = True,
        negative_slope: float = 0.2,
        dropout: float = 0.0,
        add_self_loops: bool = True,
        edge_dim: int | None = None,
        fill_value: float | str = "mean",
        bias: bool = True,
        share_weights: bool = False,
        residual: bool = False,
    ) -> None:
        super().__init__(in_channels, out_channels, heads, concat, dropout, edge_dim)
        self._set_up(negative_slope, add_self_loops, fill_value, bias, residual)
        (sources, targets), width = checked_pair(in_channels), heads * out_channels
        if share_weights and sources != targets:
            raise DataError(f"`share_weights` needs one width, but `in_channels` is {in_channels}.")
        self.lin_l = glorot_linear(sources, width, bias)
        self.lin_r = self.lin_l if share_weights else glorot_linear(targets, width, bias)
        self.att = glorot(heads, out_channels)

    def _projected(self, x_src: Any, x_dst: Any) -> tuple[Any, Any]:
        return self.lin_l(x_src), self.lin_r(x_dst)

    def _score(self, e: Any, *arrays: Any) -> Any:
        h_src, h_dst, attr = arrays
        h = self._by_head(h_src[e.src]) + self._by_head(h_dst[e.dst])
        if attr is not None and self.lin_edge is not None:
            h = h + self._by_head(self.lin_edge(attr[e]))
        return (functional.leaky_relu(h, self.negative_slope) * self.att).sum(-1)


class TransformerConv(_Attention):
    """Shi et al. 2021: scaled dot-product attention. `beta` gates the skip connection."""

    def __init__(
        self,
        in_channels: Channels,
        out_channels: int,
        heads: int = 1,
        concat: bool = True,
        beta: bool = False,
        dropout: float = 0.0,
        edge_dim: int | None = None,
        bias: bool = True,
        root_weight: bool = True,
    ) -> None:
        super().__init__(in_channels, out_channels, heads, concat, dropout, edge_dim)
        (sources, targets), inner = checked_pair(in_channels), heads * out_channels
        width = inner if concat else out_channels
        self.lin_key, self.lin_query = Linear(sources, inner, bias), Linear(targets, inner, bias)
        self.lin_value = Linear(sources, inner, bias)
        self.lin_edge = Linear(edge_dim, inner, bias=False) if edge_dim else None
        self.lin_skip = Linear(targets, width, bias) if root_weight else None
        self.lin_beta = Linear(3 * width, 1, bias=False) if beta and root_weight else None

    def _sent(self, e: Any, h: Any, attr: Any) -> Any:
        row = self._by_head(h[e.src])
        return row if self.lin_edge is None else row + self._by_head(self.lin_edge(attr[e]))

    def _score(self, e: Any, *arrays: Any) -> Any:
        query, key, _, attr = arrays
        products = self._by_head(query[e.dst]) * self._sent(e, key, attr)
        return products.sum(-1) * self.out_channels**-0.5

    def _message(self, e: Any, *arrays: Any) -> Any:
        _, _, value, attr = arrays
        return self._sent(e, value, attr)

    @jit
    def forward(
        self, graph: Graph, x: Any, edge_attr: Any = None, *, return_attention_weights: bool = False
    ) -> Any:
        x_src, x_dst = both_ends(graph, x, needs_dst=True)
        attr = edge_features(graph, edge_attr, self.edge_dim)
        arrays = self.lin_query(x_dst), self.lin_key(x_src), self.lin_value(x_src), attr
        out = self._attend(graph, *arrays)
        if self.lin_skip is not None:
            own = self.lin_skip(x_dst)
            if self.lin_beta is None:
                out = out + own
            else:
                gate = functional.sigmoid(self.lin_beta(np.concatenate([out, own, out - own], -1)))
                out = gate * own + (1 - gate) * out
        return self._with_alpha(out, graph, arrays) if return_attention_weights else out
