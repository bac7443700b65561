"""Layers that weigh each edge by a softmax over its destination's edges."""

from __future__ import annotations

from typing import Any

import gdsl
from gdsl.nn.basic import glorot, zeros
from gdsl.nn.functional import dropout, leaky_relu
from gdsl.nn.module import Module


class GATConv(Module):
    def __init__(
        self, in_channels: int, out_channels: int, heads: int = 1, dropout: float = 0.0
    ) -> None:
        self.weight, self.bias = (
            glorot(in_channels, heads * out_channels),
            zeros(heads * out_channels),
        )
        self.att_src, self.att_dst = glorot(heads, out_channels), glorot(heads, out_channels)
        self.dropout = dropout

    @gdsl.vertex
    def attend(self, v: Any, h: Any) -> Any:
        alpha = gdsl.softmax(
            leaky_relu((h[e.src] * self.att_src).sum(-1) + (h[v] * self.att_dst).sum(-1), 0.2)
            for e in v.in_edges
        )
        return sum(
            dropout(a, self.dropout, self.training)[:, None] * h[e.src]
            for a, e in zip(alpha, v.in_edges)
        )

    @gdsl.jit
    def forward(self, graph: Any, x: Any) -> Any:
        h = (x @ self.weight).reshape(-1, *self.att_src.shape)
        return self.attend(graph.with_self_loops(), h).reshape(-1, len(self.bias)) + self.bias
