"""Layers that propagate along the normalised adjacency matrix."""

from __future__ import annotations

import math
from typing import Any

import gdsl
from gdsl.nn.basic import glorot, zeros
from gdsl.nn.module import Module


@gdsl.vertex
def smooth(v: Any, x: Any) -> Any:
    return sum(x[e.src] / math.sqrt(e.src.in_degree * v.in_degree) for e in v.in_edges)


class GCNConv(Module):
    def __init__(self, in_channels: int, out_channels: int) -> None:
        self.weight, self.bias = glorot(in_channels, out_channels), zeros(out_channels)

    @gdsl.jit
    def forward(self, graph: Any, x: Any) -> Any:
        return smooth(graph.with_self_loops(), x) @ self.weight + self.bias
