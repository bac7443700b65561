"""Principal neighbourhood aggregation."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gdsl.errors import DataError
from gdsl.frontend.api.functions import jit
from gdsl.frontend.api.layers import vertex
from gdsl.graph.graph import Graph
from gdsl.graph.host_views import as_array
from gdsl.nn.aggregation import aggregate, checked_aggrs
from gdsl.nn.arguments import (
    checked_choice,
    checked_size,
    edge_features,
    features,
    require_one_kind,
)
from gdsl.nn.basic import Linear, Sequential, activation
from gdsl.nn.module import Buffer, Module, Parameter

_SCALERS = ("identity", "amplification", "attenuation", "linear", "inverse_linear")


def _network(inputs: int, outputs: int, depth: int, act: Any) -> Sequential:
    layers = [Linear(inputs, outputs)]
    for _ in range(depth - 1):
        layers += [act, Linear(outputs, outputs)]
    return Sequential(*layers)


class PNAConv(Module):
    """Corso et al. 2020. `deg[d]` counts the training vertices whose in-degree is d."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        aggregators: Sequence[str],
        scalers: Sequence[str],
        deg: Any,
        edge_dim: int | None = None,
        towers: int = 1,
        pre_layers: int = 1,
        post_layers: int = 1,
        divide_input: bool = False,
        act: str | Callable[[Any], Any] | None = "relu",
        act_kwargs: dict[str, Any] | None = None,
        train_norm: bool = False,
    ) -> None:
        self.in_channels = checked_size("in_channels", in_channels)
        self.out_channels = checked_size("out_channels", out_channels)
        self.aggregators = checked_aggrs(aggregators, "aggregators")
        names = [scalers] if isinstance(scalers, str) else scalers
        self.scalers = tuple(checked_choice("scalers", name, _SCALERS) for name in names)
        if not self.scalers:
            raise DataError("`scalers` is empty. For no scaling, use ['identity'].")
        if out_channels % checked_size("towers", towers) or (divide_input and in_channels % towers):
            raise DataError(f"The channels cannot be divided equally among {towers} `towers`.")
        self.divide_input = divide_input
        self.edge_dim = None if edge_dim is None else checked_size("edge_dim", edge_dim)

        counts = as_array(deg, "deg").astype(np.float64)
        if counts.ndim != 1 or not (counts >= 0).all() or not counts[1:].any():
            raise DataError("`deg` must be a histogram of in-degrees, with some above zero.")
        degrees, state = np.arange(len(counts)), Parameter if train_norm else Buffer
        self.avg_deg_lin = state([float(np.average(degrees, weights=counts))])
        self.avg_deg_log = state([float(np.average(np.log1p(degrees), weights=counts))])

        width = in_channels // towers if divide_input else in_channels
        act = activation(act, act_kwargs)
        pre = (3 if edge_dim else 2) * width, width, checked_size("pre_layers", pre_layers)
        gathered = (len(self.aggregators) * len(self.scalers) + 1) * width
        post = gathered, out_channels // towers, checked_size("post_layers", post_layers)
        self.edge_encoder = Linear(edge_dim, width) if edge_dim else None
        self.pre_nns = [_network(*pre, act) for _ in range(towers)]
        self.post_nns = [_network(*post, act) for _ in range(towers)]
        self.lin = Linear(out_channels, out_channels)

    def _scaled(self, stats: Any, scaler: str, degree: Any) -> Any:
        if scaler == "amplification":
            return stats * (math.log(degree + 1) / self.avg_deg_log)
        if scaler == "attenuation":
            return stats * (self.avg_deg_log / math.log(max(degree, 1) + 1))
        if scaler == "linear":
            return stats * (degree / self.avg_deg_lin)
        if scaler == "inverse_linear":
            return stats * (self.avg_deg_lin / max(degree, 1))
        return stats

    @vertex
    def _gather(self, v: Any, x: Any, attr: Any, pre_nn: Sequential) -> Any:
        def message(e: Any) -> Any:
            encoded = [] if self.edge_encoder is None else [self.edge_encoder(attr[e])]
            return pre_nn(np.concatenate([x[v], x[e.src], *encoded]))

        messages = [message(e) for e in v.in_edges]
        stats = np.concatenate([aggregate(aggr, messages) for aggr in self.aggregators])
        return np.concatenate([x[v], *(self._scaled(stats, s, v.in_degree) for s in self.scalers)])

    @jit
    def forward(self, graph: Graph, x: Any, edge_attr: Any = None) -> Any:
        require_one_kind(graph, "`PNAConv`")
        x, attr = features(graph, x), edge_features(graph, edge_attr, self.edge_dim)
        width, outs = x.shape[1] // len(self.pre_nns), []
        for tower, (pre_nn, post_nn) in enumerate(zip(self.pre_nns, self.post_nns)):
            part = x[:, tower * width : (tower + 1) * width] if self.divide_input else x
            outs.append(post_nn(self._gather(graph, part, attr, pre_nn)))
        return self.lin(np.concatenate(outs, -1))
