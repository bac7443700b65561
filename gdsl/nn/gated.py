"""Layers that gate their messages or their updates."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from gdsl.errors import ShapeError
from gdsl.frontend.api.functions import jit
from gdsl.frontend.api.layers import vertex
from gdsl.frontend.api.primitives import floats
from gdsl.graph.graph import Graph
from gdsl.nn.aggregation import aggregate, checked_aggr, neighbours
from gdsl.nn.arguments import (
    Channels,
    both_ends,
    checked_pair,
    checked_size,
    edge_features,
    edge_weights,
    features,
    require_one_kind,
)
from gdsl.nn.basic import Linear, activation, plus, require_width, uniform, zeros
from gdsl.nn.functional import sigmoid
from gdsl.nn.module import Module


class GRUCell(Module):
    """As PyTorch's. The weights' columns are those of the reset, update and new gates, in turn."""

    def __init__(self, input_size: int, hidden_size: int, bias: bool = True) -> None:
        self.input_size = checked_size("input_size", input_size)
        self.hidden_size = checked_size("hidden_size", hidden_size)
        bound, gates = hidden_size**-0.5, 3 * hidden_size
        self.weight_ih = uniform(bound, input_size, gates)
        self.weight_hh = uniform(bound, hidden_size, gates)
        self.bias_ih = uniform(bound, gates) if bias else None
        self.bias_hh = uniform(bound, gates) if bias else None

    def forward(self, x: Any, h: Any = None) -> Any:
        size = self.hidden_size
        x, h = floats(x), np.zeros(size, self.weight_hh.dtype) if h is None else floats(h)
        require_width(self, "x", x, self.input_size)
        require_width(self, "h", h, size)
        given = plus(x @ self.weight_ih.value, self.bias_ih)
        kept = plus(h @ self.weight_hh.value, self.bias_hh)
        gates = sigmoid(given[..., : 2 * size] + kept[..., : 2 * size])
        new = np.tanh(given[..., 2 * size :] + gates[..., :size] * kept[..., 2 * size :])
        return new + gates[..., size:] * (h - new)


@vertex
def _padded(v: Any, x: Any, width: int) -> Any:
    return np.concatenate([x[v], np.zeros(width - x.shape[1], x.dtype)])


class GatedGraphConv(Module):
    """Li et al. 2016: `num_layers` steps of one GRU. A narrower `x` is padded with zeros."""

    def __init__(
        self, out_channels: int, num_layers: int, aggr: str = "add", bias: bool = True
    ) -> None:
        self.out_channels = checked_size("out_channels", out_channels)
        self.num_layers, self.aggr = checked_size("num_layers", num_layers), checked_aggr(aggr)
        self.weight = uniform(out_channels**-0.5, num_layers, out_channels, out_channels)
        self.rnn = GRUCell(out_channels, out_channels, bias)

    @jit
    def forward(self, graph: Graph, x: Any, edge_weight: Any = None) -> Any:
        require_one_kind(graph, "Repeated propagation")
        x, w = features(graph, x), edge_weights(graph, edge_weight)
        if x.shape[1] > self.out_channels:
            raise ShapeError(
                f"`x` has {x.shape[1]} features, more than `out_channels`, {self.out_channels}."
            )
        if x.shape[1] < self.out_channels:
            x = _padded(graph, x, self.out_channels)
        for step in range(self.num_layers):
            x = self.rnn(neighbours(graph, x @ self.weight[step], self.aggr, w), x)
        return x


class ResGatedGraphConv(Module):
    """Bresson and Laurent 2017: each message passes a gate that is computed from both ends."""

    def __init__(
        self,
        in_channels: Channels,
        out_channels: int,
        act: str | Callable[[Any], Any] | None = sigmoid,
        edge_dim: int | None = None,
        root_weight: bool = True,
        bias: bool = True,
        *,
        aggr: str = "add",
    ) -> None:
        sources, targets = checked_pair(in_channels)
        self.in_channels, self.act, self.aggr = in_channels, activation(act), checked_aggr(aggr)
        self.out_channels = checked_size("out_channels", out_channels)
        self.edge_dim = None if edge_dim is None else checked_size("edge_dim", edge_dim)
        self.lin_key = Linear(targets + (edge_dim or 0), out_channels)
        self.lin_query = Linear(sources + (edge_dim or 0), out_channels)
        self.lin_value = Linear(sources + (edge_dim or 0), out_channels)
        self.lin_skip = Linear(targets, out_channels, bias=False) if root_weight else None
        self.bias = zeros(out_channels) if bias else None

    @vertex
    def _gather(self, v: Any, x_src: Any, x_dst: Any, attr: Any) -> Any:
        def message(e: Any) -> Any:
            far, own = x_src[e.src], x_dst[v]
            if attr is not None:
                far, own = np.concatenate([far, attr[e]]), np.concatenate([own, attr[e]])
            return self.act(self.lin_key(own) + self.lin_query(far)) * self.lin_value(far)

        return aggregate(self.aggr, (message(e) for e in v.in_edges))

    @jit
    def forward(self, graph: Graph, x: Any, edge_attr: Any = None) -> Any:
        x_src, x_dst = both_ends(graph, x, needs_dst=True)
        out = self._gather(graph, x_src, x_dst, edge_features(graph, edge_attr, self.edge_dim))
        return plus(out if self.lin_skip is None else out + self.lin_skip(x_dst), self.bias)
