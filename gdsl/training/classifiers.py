"""The models behind the named recipes. Each is made from its numbers of features and outputs.

`embeddings` takes the arguments of `forward`, and gives the last hidden layer.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from gdsl import nn
from gdsl.errors import DataError

# Makes a graph layer from its input and output widths.
LayerMaker = Callable[[int, int], Any]


class TwoLayers(nn.Module):
    """Graph layers with a ReLU between them, and dropout before each (Kipf and Welling)."""

    def __init__(
        self,
        layer: LayerMaker,
        features: int,
        classes: int,
        hidden: int = 64,
        dropout: float = 0.5,
        depth: int = 2,
    ) -> None:
        self.first = layer(features, hidden) if depth > 1 else None
        self.second = self._last(layer, hidden if depth > 1 else features, classes)
        self.between = [layer(hidden, hidden) for _ in range(depth - 2)]
        self.dropout = nn.Dropout(dropout)

    _activation = staticmethod(nn.relu)

    def _last(self, layer: LayerMaker, inputs: int, classes: int) -> Any:
        return layer(inputs, classes)

    def embeddings(self, graph: Any, x: Any) -> Any:
        if self.first is None:  # there is no hidden layer
            return self.second(graph, x)
        for layer in (self.first, *self.between):
            x = self._activation(layer(graph, self.dropout(x)))
        return x

    def forward(self, graph: Any, x: Any) -> Any:
        x = x if self.first is None else self.embeddings(graph, x)
        return self.second(graph, self.dropout(x))


class Embedded(nn.Module):
    """Graph layers between dense ones, for layers whose messages are as wide as their input."""

    def __init__(
        self,
        layer: LayerMaker,
        features: int,
        classes: int,
        hidden: int = 64,
        dropout: float = 0.5,
        depth: int = 2,
    ) -> None:
        self.embed, self.classify = nn.Linear(features, hidden), nn.Linear(hidden, classes)
        self.layers = [layer(hidden, hidden) for _ in range(depth)]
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

    def __init__(self, features: int, classes: int, depth: int = 2) -> None:
        self.layer = nn.SGConv(features, classes, K=depth)

    def forward(self, graph: Any, x: Any) -> Any:
        return self.layer(graph, x)


class GAT(TwoLayers):
    """Velickovic et al. 2018: 8 heads that share the hidden width, then heads that are averaged."""

    def __init__(
        self,
        features: int,
        classes: int,
        output_heads: int = 1,
        dropout: float = 0.6,
        hidden: int = 64,
        depth: int = 2,
    ) -> None:
        if hidden % 8:
            raise DataError(f"--hidden is {hidden}, which GAT cannot share among its 8 heads.")

        def layer(inputs: int, outputs: int, heads: int = 8, concat: bool = True) -> nn.Module:
            width = outputs // heads if concat else outputs
            return nn.GATConv(inputs, width, heads, concat, dropout=dropout)

        self.output_heads = output_heads
        super().__init__(layer, features, classes, hidden, dropout, depth)

    _activation = staticmethod(nn.elu)

    def _last(self, layer: Any, inputs: int, classes: int) -> Any:
        return layer(inputs, classes, self.output_heads, False)


class APPNP(nn.Module):
    """Gasteiger et al. 2019: predict, then propagate by personalised PageRank."""

    def __init__(
        self, features: int, classes: int, hidden: int = 64, dropout: float = 0.5, depth: int = 10
    ) -> None:
        self.first, self.second = nn.Linear(features, hidden), nn.Linear(hidden, classes)
        self.propagate = nn.APPNP(K=depth, alpha=0.1)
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

    def embeddings(self, batch: Any, x: Any, *edge_attr: Any) -> Any:
        x = nn.relu(self.inner(batch.graph, x, *edge_attr))
        return np.concatenate([nn.readout(batch, x, "mean"), nn.readout(batch, x, "max")], -1)

    def forward(self, batch: Any, x: Any) -> Any:
        return self.classify(self.embeddings(batch, x))


class PooledWithEdges(Pooled):
    def forward(self, batch: Any, x: Any, edge_attr: Any) -> Any:  # type: ignore[override]
        return self.classify(self.embeddings(batch, x, edge_attr))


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
