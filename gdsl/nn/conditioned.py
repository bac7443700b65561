"""RGCN and GMM: layers whose weight matrix depends on an edge's type or coordinates."""

from __future__ import annotations

from typing import Any

import numpy as np

from gdsl.errors import DataError, DataTypeError, ShapeError
from gdsl.frontend.api.functions import jit
from gdsl.frontend.api.layers import vertex
from gdsl.frontend.api.primitives import checked_ids
from gdsl.graph.graph import Graph
from gdsl.nn.aggregation import aggregate, checked_aggr
from gdsl.nn.arguments import (
    Channels,
    both_ends,
    checked_pair,
    checked_size,
    edge_features,
    require_one_kind,
)
from gdsl.nn.basic import glorot, glorot_linear, plus, require_width, zeros
from gdsl.nn.module import Module


class RGCNConv(Module):
    """Schlichtkrull et al. 2018: `aggr` over each relation's edges, then that relation's matrix.

    `x` may be None or a vector of ids, which stand for one-hot rows.
    """

    def __init__(
        self,
        in_channels: Channels,
        out_channels: int,
        num_relations: int,
        num_bases: int | None = None,
        num_blocks: int | None = None,
        aggr: str = "mean",
        root_weight: bool = True,
        is_sorted: bool = False,
        bias: bool = True,
    ) -> None:
        sources, targets = checked_pair(in_channels)
        self.in_channels, self.aggr = (sources, targets), checked_aggr(aggr)
        self.out_channels = checked_size("out_channels", out_channels)
        self.num_relations = checked_size("num_relations", num_relations)
        if num_bases is not None and num_blocks is not None:
            raise DataError("Give `num_bases` or `num_blocks`, not both.")
        if num_blocks is None:
            matrices = num_relations if num_bases is None else checked_size("num_bases", num_bases)
            self.weight = glorot(matrices, sources, out_channels)
        elif sources % checked_size("num_blocks", num_blocks) or out_channels % num_blocks:
            raise DataError(f"The channels cannot be divided equally into {num_blocks} blocks.")
        else:
            block = sources // num_blocks, out_channels // num_blocks
            self.weight = glorot(num_relations, num_blocks, *block)
        self.comp = glorot(num_relations, num_bases) if num_bases else None
        self.root = glorot(targets, out_channels) if root_weight else None
        self.bias = zeros(out_channels) if bias else None

    def _matrices(self) -> Any:
        if self.comp is None:
            return self.weight.value
        mixed = self.comp @ self.weight.reshape(len(self.weight), -1)
        return mixed.reshape(self.num_relations, -1, self.out_channels)

    def _product(self, row: Any, matrix: Any) -> Any:
        if matrix.ndim == 2:
            return row @ matrix
        return np.einsum("bi,bio->bo", row.reshape(len(matrix), -1), matrix).reshape(-1)

    @vertex
    def _counts(self, v: Any, kind: Any) -> Any:
        return sum(1.0 * (kind[e] == np.arange(self.num_relations)) for e in v.in_edges)

    @vertex
    def _gather(self, v: Any, x: Any, kind: Any, matrices: Any, counts: Any) -> Any:
        """A sum or a mean commutes with the product, so one pass serves any number of relations."""

        def message(e: Any) -> Any:
            share = 1.0 if counts is None else 1 / counts[e.dst][kind[e]]
            if x.ndim == 1:
                return share * matrices[kind[e], x[e.src]]
            return share * self._product(x[e.src], matrices[kind[e]])

        return sum(message(e) for e in v.in_edges)

    @vertex
    def _gather_each(self, v: Any, x: Any, kind: Any, matrices: Any) -> Any:
        def reduced(relation: int) -> Any:
            return aggregate(self.aggr, (x[e.src] for e in v.in_edges if kind[e] == relation))

        return sum(self._product(reduced(r), matrices[r]) for r in range(self.num_relations))

    def _ids(self, graph: Graph, x: Any) -> Any:
        require_one_kind(graph, "One vector of ids as `x`")
        if self.weight.ndim == 4 or self.aggr not in ("sum", "add", "mean"):
            raise DataTypeError("Ids as `x` need a sum or a mean as `aggr`, and no `num_blocks`.")
        ids = np.arange(graph.num_nodes) if x is None else x
        return checked_ids(ids, min(self.in_channels), "`in_channels` is {bound}", "x")

    @jit
    def forward(self, graph: Graph, x: Any, edge_type: Any) -> Any:
        if x is None or (not isinstance(x, tuple | list) and x.ndim == 1):
            x_src = x_dst = self._ids(graph, x)
        else:
            x_src, x_dst = both_ends(graph, x)
            require_width(self, "x", x_src, self.in_channels[0])
        limit = "there are {bound} relations, from 0"
        kind = checked_ids(edge_type, self.num_relations, limit, "edge_type")
        if kind.ndim != 1:
            raise ShapeError(f"`edge_type` must be a vector, but it has shape {kind.shape}.")
        if self.aggr in ("sum", "add", "mean"):
            counts = self._counts(graph, kind) if self.aggr == "mean" else None
            out = self._gather(graph, x_src, kind, self._matrices(), counts)
        else:
            out = self._gather_each(graph, x_src, kind, self._matrices())
        if self.root is not None and x_dst is not None:
            out = out + (self.root[x_dst] if x_dst.ndim == 1 else x_dst @ self.root.value)
        return plus(out, self.bias)


class GMMConv(Module):
    """Monti et al. 2017: `kernel_size` Gaussians over the `dim` coordinates of each edge."""

    def __init__(
        self,
        in_channels: Channels,
        out_channels: int,
        dim: int,
        kernel_size: int,
        separate_gaussians: bool = False,
        aggr: str = "mean",
        root_weight: bool = True,
        bias: bool = True,
    ) -> None:
        sources, targets = checked_pair(in_channels)
        self.in_channels, self.aggr = in_channels, checked_aggr(aggr)
        self.out_channels = checked_size("out_channels", out_channels)
        self.dim, self.separate_gaussians = checked_size("dim", dim), separate_gaussians
        self.kernel_size = checked_size("kernel_size", kernel_size)
        self.g = glorot(sources, out_channels * kernel_size)
        shape = (*((sources, out_channels) if separate_gaussians else ()), kernel_size, dim)
        self.mu, self.sigma = glorot(*shape), glorot(*shape)
        self.root = glorot_linear(targets, out_channels) if root_weight else None
        self.bias = zeros(out_channels) if bias else None

    @vertex
    def _gather(self, v: Any, x: Any, pseudo: Any) -> Any:
        spread = -0.5 / (self.sigma**2 + 1e-15)

        def message(e: Any) -> Any:
            gaussians = np.exp(((pseudo[e] - self.mu) ** 2 * spread).sum(-1))
            if self.separate_gaussians:
                return x[e.src] @ (gaussians * self.g.reshape(gaussians.shape)).sum(-1)
            return gaussians @ (x[e.src] @ self.g).reshape(self.kernel_size, -1)

        return aggregate(self.aggr, (message(e) for e in v.in_edges))

    @jit
    def forward(self, graph: Graph, x: Any, edge_attr: Any) -> Any:
        x_src, x_dst = both_ends(graph, x)
        require_width(self, "x", x_src, len(self.g))
        out = self._gather(graph, x_src, edge_features(graph, edge_attr, self.dim))
        if self.root is not None and x_dst is not None:
            out = out + self.root(x_dst)
        return plus(out, self.bias)
