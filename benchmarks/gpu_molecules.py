"""A GIN that is trained on batches of generated molecules, with a new graph at each step."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

import gdsl
from gdsl import nn

WIDTHS = (32, 128, 128, 128, 128)


def gin_layers(graph: Any, dense: Any) -> list[Any]:
    """From the module `graph`, with the dense parts from the module `dense`."""
    parts = (
        (dense.Linear(a, b), dense.ReLU(), dense.Linear(b, b))
        for a, b in itertools.pairwise(WIDTHS)
    )
    return [graph.GINConv(dense.Sequential(*steps)) for steps in parts]


class Gin(nn.Module):
    def __init__(self) -> None:
        self.layers = gin_layers(nn, nn)
        self.head = nn.Linear(WIDTHS[-1], 1)

    def forward(self, graph: gdsl.Graph, members: gdsl.Graph, x: Any) -> Any:
        for layer in self.layers:
            x = nn.relu(layer(graph, x))
        return self.head(pooled(members, x))


@gdsl.vertex
def pooled(v: Any, x: Any) -> Any:
    return sum(x[e.src] for e in v.in_edges)


@gdsl.jit
def _step(model: Gin, optimizer: Any, graph: Any, members: Any, x: Any, y: Any) -> Any:
    loss = nn.mse_loss(model(graph, members, x), y)
    optimizer.minimize(loss)
    return loss


def batch(count: int, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
    """Trees of 10 to 40 atoms, with bonds both ways: edges, memberships, features and targets."""
    sizes = rng.integers(10, 41, count)
    owner, atoms = np.arange(count).repeat(sizes), np.arange(sizes.sum())
    place = atoms - (sizes.cumsum() - sizes)[owner]
    later = atoms[place > 0]
    earlier = later - np.minimum(place[later], rng.integers(1, 4, len(later)))
    edges = np.stack([np.r_[later, earlier], np.r_[earlier, later]])
    x, y = (rng.random(shape, np.float32) for shape in ((len(atoms), WIDTHS[0]), (count, 1)))
    return edges, np.stack([atoms, owner]), x, y


def train(model: Gin, optimizer: Any, edges: Any, members: Any, x: Any, y: Any) -> float:
    graph = gdsl.Graph.from_edge_index(edges, len(x))
    membership = gdsl.Graph.from_edge_index(members, (len(x), len(y)))
    return float(_step(model, optimizer, graph, membership, x, y))
