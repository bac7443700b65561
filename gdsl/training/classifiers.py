"""The models behind the named recipes. Each is made from its numbers of features and outputs.

`embeddings` takes the arguments of `forward`, and gives the last hidden layer.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from gdsl import nn

# Makes a graph layer from its input and output widths.
LayerMaker = Callable[[int, int], Any]


class TwoLayers(nn.Module):
    """Two graph layers with a ReLU between them, and dropout before each (Kipf and Welling)."""

    def __init__(
        self, layer: LayerMaker, features: int, classes: int, hidden: int = 64, dropout: float = 0.5
    ) -> None:
        self.first, self.second = layer(features, hidden), layer(hidden, classes)
        self.dropout = nn.Dropout(dropout)

    def embeddings(self, graph: Any, x: Any) -> Any:
        return nn.relu(self.first(graph, self.dropout(x)))

    def forward(self, graph: Any, x: Any) -> Any:
        return self.second(graph, self.dropout(self.embeddings(graph, x)))


class Embedded(nn.Module):
    """Two graph layers between dense ones, for layers whose messages are as wide as their input."""

    def __init__(
        self, layer: LayerMaker, features: int, classes: int, hidden: int = 64, dropout: float = 0.5
    ) -> None:
        self.embed, self.classify = nn.Linear(features, hidden), nn.Linear(hidden, classes)
        self.layers = [layer(hidden, hidden), layer(hidden, hidden)]
        self.dropout = nn.Dropout(dropout)

    def embeddings(self, graph: Any, x: Any) -> Any:
        x = self.embed(self.dropout(x))
        for layer in self.layers:
            x = self.dropout(nn.relu(layer(graph, x)))
        return x

    def forward(self, graph: Any, x: Any) -> Any:
        return self.classify(self.embeddings(graph, x))


class SGC(nn.Module):
    """Wu et al. 2019."""

    def __init__(self, features: int, classes: int, hops: int = 2) -> None:
        self.layer = nn.SGConv(features, classes, K=hops)

    def forward(self, graph: Any, x: Any) -> Any:
        return self.layer(graph, x)


class GAT(nn.Module):
    """Velickovic et al. 2018: 8 heads of 8, then output heads that are averaged."""

    def __init__(
        self, features: int, classes: int, output_heads: int = 1, dropout: float = 0.6
    ) -> None:
        self.first = nn.GATConv(features, 8, heads=8, dropout=dropout)
        self.second = nn.GATConv(64, classes, heads=output_heads, concat=False, dropout=dropout)
        self.dropout = nn.Dropout(dropout)

    def embeddings(self, graph: Any, x: Any) -> Any:
        return nn.elu(self.first(graph, self.dropout(x)))

    def forward(self, graph: Any, x: Any) -> Any:
        return self.second(graph, self.dropout(self.embeddings(graph, x)))


class APPNP(nn.Module):
    """Gasteiger et al. 2019: predict, then propagate by personalised PageRank."""

    def __init__(self, features: int, classes: int, hidden: int = 64, dropout: float = 0.5) -> None:
        self.first, self.second = nn.Linear(features, hidden), nn.Linear(hidden, classes)
        self.propagate = nn.APPNP(K=10, alpha=0.1)
        self.dropout = nn.Dropout(dropout)

    def embeddings(self, graph: Any, x: Any) -> Any:
        return self.propagate(graph, nn.relu(self.first(x)))

    def forward(self, graph: Any, x: Any) -> Any:
        x = nn.relu(self.first(self.dropout(x)))
        return self.propagate(graph, self.second(self.dropout(x)))


class GCNII(nn.Module):
    """Chen et al. 2020: a deep GCN with an initial residual and an identity mapping."""

    def __init__(
        self, features: int, classes: int, depth: int = 64, hidden: int = 64, dropout: float = 0.6
    ) -> None:
        self.embed, self.classify = nn.Linear(features, hidden), nn.Linear(hidden, classes)
        self.layers = [nn.GCN2Conv(hidden, 0.1, theta=0.5, layer=i + 1) for i in range(depth)]
        self.dropout = nn.Dropout(dropout)

    def embeddings(self, graph: Any, x: Any) -> Any:
        x = initial = nn.relu(self.embed(self.dropout(x)))
        for layer in self.layers:
            x = nn.relu(layer(graph, self.dropout(x), initial))
        return x

    def forward(self, graph: Any, x: Any) -> Any:
        return self.classify(self.dropout(self.embeddings(graph, x)))


class Pooled(nn.Module):
    """A model of vertices as a model of graphs: the mean and the maximum of its rows."""

    def __init__(self, inner: nn.Module, width: int, classes: int) -> None:
        self.inner, self.classify = inner, nn.Linear(2 * width, classes)

    def embeddings(self, batch: Any, x: Any) -> Any:
        x = nn.relu(self.inner(batch.graph, x))
        return np.concatenate([nn.readout(batch, x, "mean"), nn.readout(batch, x, "max")], -1)

    def forward(self, batch: Any, x: Any) -> Any:
        return self.classify(self.embeddings(batch, x))


class GIN(nn.Module):
    """Xu et al. 2019, for graphs: the input's and every layer's sum readouts are classified."""

    def __init__(
        self, features: int, classes: int, depth: int = 5, hidden: int = 32, dropout: float = 0.5
    ) -> None:
        widths = [features] + [hidden] * depth
        self.layers = [
            nn.GINConv(nn.Sequential(*_normed(width, hidden), *_normed(hidden, hidden)))
            for width in widths[:-1]
        ]
        self.heads = [nn.Linear(width, classes) for width in widths]
        self.dropout = nn.Dropout(dropout)

    def _readouts(self, batch: Any, x: Any) -> list[Any]:
        sums = [nn.readout(batch, x)]
        for layer in self.layers:
            x = layer(batch.graph, x)
            sums.append(nn.readout(batch, x))
        return sums

    def embeddings(self, batch: Any, x: Any) -> Any:
        return np.concatenate(self._readouts(batch, x), -1)

    def forward(self, batch: Any, x: Any) -> Any:
        readouts = self._readouts(batch, x)
        return sum(self.dropout(head(rows)) for head, rows in zip(self.heads, readouts))


def _normed(inputs: int, outputs: int) -> list[nn.Module]:
    # The norm takes the mean away, and a bias with it.
    norm = nn.BatchNorm(outputs, allow_single_element=True)
    return [nn.Linear(inputs, outputs, bias=False), norm, nn.ReLU()]
