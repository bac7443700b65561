"""SAGE, GIN and EdgeConv: layers that aggregate neighbours' messages and apply dense layers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gdsl.errors import DataError
from gdsl.frontend.api.functions import jit
from gdsl.frontend.api.layers import vertex
from gdsl.graph.graph import Graph
from gdsl.nn.aggregation import aggregate, checked_aggr, checked_aggrs, neighbours
from gdsl.nn.arguments import (
    Channels,
    both_ends,
    checked_function,
    checked_pair,
    checked_size,
    edge_features,
)
from gdsl.nn.basic import Linear, Sequential
from gdsl.nn.functional import relu
from gdsl.nn.module import Buffer, Module, Parameter


class SAGEConv(Module):
    """Hamilton et al. 2017. A list of names as `aggr` concatenates those reductions."""

    def __init__(
        self,
        in_channels: Channels,
        out_channels: int,
        aggr: str | Sequence[str] = "mean",
        normalize: bool = False,
        root_weight: bool = True,
        project: bool = False,
        bias: bool = True,
    ) -> None:
        sources, targets = checked_pair(in_channels)
        self.in_channels, self.normalize = in_channels, normalize
        self.out_channels = checked_size("out_channels", out_channels)
        self.aggrs = checked_aggrs(aggr, "aggr")
        self.lin = Linear(sources, sources) if project else None
        self.lin_l = Linear(sources * len(self.aggrs), out_channels, bias)
        self.lin_r = Linear(targets, out_channels, bias=False) if root_weight else None

    @jit
    def forward(self, graph: Graph, x: Any) -> Any:
        x_src, x_dst = both_ends(graph, x)
        h = x_src if self.lin is None else relu(self.lin(x_src))
        near = [neighbours(graph, h, aggr) for aggr in self.aggrs]
        out = self.lin_l(near[0] if len(near) == 1 else np.concatenate(near, -1))
        if self.lin_r is not None and x_dst is not None:
            out = out + self.lin_r(x_dst)
        if self.normalize:
            out = out / np.sqrt(np.maximum((out * out).sum(-1, keepdims=True), 1e-24))
        return out


class _Isomorphism(Module):
    def __init__(
        self,
        nn: Callable[[Any], Any],
        eps: float = 0.0,
        train_eps: bool = False,
        *,
        aggr: str = "add",
    ) -> None:
        self.nn, self.aggr = checked_function("nn", nn), checked_aggr(aggr)
        self.eps = (Parameter if train_eps else Buffer)([float(eps)])

    def _joined(self, v: Any, x_dst: Any, messages: Any) -> Any:
        near = aggregate(self.aggr, messages)
        return near if x_dst is None else near + (1 + self.eps) * x_dst[v]


class GINConv(_Isomorphism):
    """Xu et al. 2019. `nn` gets the rows of all the vertices, so it may hold a `BatchNorm`."""

    @vertex
    def _gather(self, v: Any, x_src: Any, x_dst: Any) -> Any:
        return self._joined(v, x_dst, (x_src[e.src] for e in v.in_edges))

    @jit
    def forward(self, graph: Graph, x: Any) -> Any:
        return self.nn(self._gather(graph, *both_ends(graph, x)))


class GINEConv(_Isomorphism):
    """Hu et al. 2020. Without `edge_dim`, `edge_attr` is as wide as `x`."""

    def __init__(
        self,
        nn: Callable[[Any], Any],
        eps: float = 0.0,
        train_eps: bool = False,
        edge_dim: int | None = None,
        *,
        aggr: str = "add",
    ) -> None:
        super().__init__(nn, eps, train_eps, aggr=aggr)
        self.lin = None
        if edge_dim is not None:
            first = nn[0] if isinstance(nn, Sequential) else nn
            width = getattr(first, "in_features", getattr(first, "in_channels", None))
            if width is None:
                raise DataError("With `edge_dim`, `nn` must start with a `Linear`.")
            self.lin = Linear(checked_size("edge_dim", edge_dim), width)

    @vertex
    def _gather(self, v: Any, x_src: Any, x_dst: Any, attr: Any) -> Any:
        def message(e: Any) -> Any:
            return relu(x_src[e.src] + (attr[e] if self.lin is None else self.lin(attr[e])))

        return self._joined(v, x_dst, (message(e) for e in v.in_edges))

    @jit
    def forward(self, graph: Graph, x: Any, edge_attr: Any) -> Any:
        x_src, x_dst = both_ends(graph, x)
        width = x_src.shape[1] if self.lin is None else self.lin.in_features
        return self.nn(self._gather(graph, x_src, x_dst, edge_features(graph, edge_attr, width)))


class EdgeConv(Module):
    """Wang et al. 2019. `nn` gets one edge's row, so it cannot hold a `BatchNorm`."""

    def __init__(self, nn: Callable[[Any], Any], aggr: str = "max") -> None:
        self.nn, self.aggr = checked_function("nn", nn), checked_aggr(aggr)

    @vertex
    def _gather(self, v: Any, x_src: Any, x_dst: Any) -> Any:
        pairs = (np.concatenate([x_dst[v], x_src[e.src] - x_dst[v]]) for e in v.in_edges)
        return aggregate(self.aggr, (self.nn(pair) for pair in pairs))

    @jit
    def forward(self, graph: Graph, x: Any) -> Any:
        return self._gather(graph, *both_ends(graph, x, needs_dst=True))
