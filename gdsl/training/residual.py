"""The models that `--model auto` adds to those in `classifiers`, with the same interface."""

from __future__ import annotations

from typing import Any

from gdsl import nn
from gdsl.frontend.api.layers import vertex
from gdsl.nn.spectral import smooth


class Residual(nn.Module):
    """Blocks of a norm, a layer and a dense layer, each added to its input (Platonov et al. 2023).

    The layer of this class reads a vertex's own row alone.
    """

    def __init__(
        self, features: int, outputs: int, hidden: int = 64, depth: int = 1, dropout: float = 0.2
    ) -> None:
        self.embed, self.classify = nn.Linear(features, hidden), nn.Linear(hidden, outputs)
        self.layers = [self._layer(hidden) for _ in range(depth)]
        self.mixes = [nn.Linear(hidden, hidden) for _ in range(depth)]
        self.norms = [nn.LayerNorm(hidden) for _ in range(depth + 1)]
        self.dropout = nn.Dropout(dropout)

    def _layer(self, width: int) -> nn.Module:
        return _OwnRow(width)

    def embeddings(self, graph: Any, x: Any, *edge_attr: Any) -> Any:
        x = self.dropout(nn.relu(self.embed(x)))
        for layer, mix, norm in zip(self.layers, self.mixes, self.norms):
            x = x + mix(self.dropout(nn.relu(layer(graph, norm(x), *edge_attr))))
        return self.norms[-1](x)

    def forward(self, graph: Any, x: Any) -> Any:
        return self.classify(self.embeddings(graph, x))


class ResidualSAGE(Residual):
    def _layer(self, width: int) -> nn.Module:
        return nn.SAGEConv(width, width)


class EdgeAware(Residual):
    """Its messages depend on the edge. The last of an edge's features is its weight in the mean."""

    def __init__(self, features: int, outputs: int, edge_features: int, **sizes: Any) -> None:
        self.edge_features = edge_features
        super().__init__(features, outputs, **sizes)

    def _layer(self, width: int) -> nn.Module:
        return _EdgeMean(width, self.edge_features - 1)

    def forward(self, graph: Any, x: Any, edge_attr: Any) -> Any:  # type: ignore[override]
        return self.classify(self.embeddings(graph, x, edge_attr))


class _OwnRow(nn.Module):
    def __init__(self, width: int) -> None:
        self.own = nn.Linear(width, width)

    def forward(self, graph: Any, x: Any) -> Any:
        return self.own(x)


class _EdgeMean(nn.Module):
    def __init__(self, width: int, edge_features: int) -> None:
        self.own, self.source = nn.Linear(width, width), nn.Linear(width, width)
        self.edge = nn.Linear(edge_features, width, bias=False)
        self.near = nn.Linear(width, width, bias=False)

    @vertex
    def _mean(self, v: Any, rows: Any, edge_attr: Any) -> Any:
        total = sum(
            edge_attr[e][-1] * nn.relu(rows[e.src] + self.edge(edge_attr[e][:-1]))
            for e in v.in_edges
        )
        return total / max(sum(edge_attr[e][-1] for e in v.in_edges), 1e-9)

    def forward(self, graph: Any, x: Any, edge_attr: Any) -> Any:
        return self.own(x) + self.near(self._mean(graph, self.source(x), edge_attr))


class LightGCN(nn.Module):
    """He et al. 2020: the mean of a vector for each id and of its smoothings over the graph."""

    def __init__(self, ids: int, hidden: int = 128, depth: int = 3, dropout: float = 0.0) -> None:
        self.table, self.depth = nn.Linear(ids, hidden, bias=False), depth
        self.table.weight.value = self.table.weight.value * (0.1 * ids**0.5)
        self.dropout = nn.Dropout(dropout)

    def forward(self, graph: Any, x: Any) -> Any:
        total = rows = self.dropout(self.table(x))
        for _ in range(self.depth):
            rows = smooth(graph, rows)
            total = total + rows
        return total / (self.depth + 1)
