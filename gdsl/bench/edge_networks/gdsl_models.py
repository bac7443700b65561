"""The models of `torch_models`, written as their equations read, with like-named parameters."""

from __future__ import annotations

import itertools
import math
from typing import Any

import numpy as np

import gdsl
from gdsl import nn
from gdsl.bench.edge_networks.inputs import EDGE_TYPES


def mlp(*widths: int, norm: bool = False) -> Any:
    layers = [m for a, b in itertools.pairwise(widths) for m in (nn.Linear(a, b), nn.SiLU())][:-1]
    return nn.Sequential(*layers, *([nn.LayerNorm(widths[-1])] if norm else []))


def square(out: Any) -> Any:
    return sum(np.square(part).mean() for part in (out if isinstance(out, tuple) else (out,)))


@gdsl.vertex
def pooled(v: Any, x: Any, reduce: Any) -> Any:
    """On a graph with an edge from each atom to its molecule."""
    return reduce(x[e.src] for e in v.in_edges)


@gdsl.edge
def mesh_edge(e: Any, network: Any, x: Any, features: Any) -> Any:
    return network(np.concatenate([x[e.src], x[e.dst], features[e]]))


@gdsl.vertex
def mesh_vertex(v: Any, network: Any, x: Any, new: Any) -> Any:
    return network(np.concatenate([x[v], sum(new[e] for e in v.in_edges)]))


class MeshNet(nn.Module):
    def __init__(self, width: int = 128, depth: int = 6) -> None:
        self.nodes, self.edges = mlp(11, width, width, norm=True), mlp(3, width, width, norm=True)
        self.on_edges = [mlp(3 * width, width, width, width, norm=True) for _ in range(depth)]
        self.on_nodes = [mlp(2 * width, width, width, width, norm=True) for _ in range(depth)]
        self.decode = mlp(width, width, 2)

    def forward(self, graph: Any, x: Any, features: Any) -> Any:
        x, features = self.nodes(x), self.edges(features)
        for on_edges, on_nodes in zip(self.on_edges, self.on_nodes):
            new = mesh_edge(graph, on_edges, x, features)
            x, features = x + mesh_vertex(graph, on_nodes, x, new), features + new
        return self.decode(x)


@gdsl.vertex
def equivariant_layer(v: Any, message: Any, move: Any, update: Any, h: Any, position: Any) -> Any:
    offsets = [position[v] - position[e.src] for e in v.in_edges]
    messages = [
        nn.silu(message(np.concatenate([h[v], h[e.src], [offset @ offset]])))
        for e, offset in zip(v.in_edges, offsets)
    ]
    shift = gdsl.mean(offset * move(m) for offset, m in zip(offsets, messages))
    return h[v] + update(np.concatenate([h[v], sum(messages) / 30])), position[v] + shift


class Equivariant(nn.Module):
    """PyTorch's sums over out-edges, which is the same where every edge has its reverse."""

    def __init__(self, width: int = 64, depth: int = 4) -> None:
        self.embed = nn.Embedding(10, width)
        self.messages = [mlp(2 * width + 1, width, width) for _ in range(depth)]
        self.moves = [mlp(width, width, 1) for _ in range(depth)]
        self.updates = [mlp(2 * width, width, width) for _ in range(depth)]

    def forward(self, graph: Any, element: Any, position: Any) -> Any:
        h = self.embed(element)
        for message, move, update in zip(self.messages, self.moves, self.updates):
            h, position = equivariant_layer(graph, message, move, update, h, position)
        return h, position


class Potential(nn.Module):
    def __init__(self, width: int = 128, depth: int = 3, cutoff: float = 5.0) -> None:
        self.embed, self.energy = nn.Embedding(10, width), mlp(width, width // 2, 1)
        self.cutoff, self.centres = cutoff, nn.Buffer(np.linspace(0, cutoff, 25, dtype=np.float32))
        self.filters = [mlp(25, width, width) for _ in range(depth)]
        self.before = [nn.Linear(width, width, bias=False) for _ in range(depth)]
        self.after = [mlp(width, width, width) for _ in range(depth)]

    @gdsl.vertex
    def convolved(self, v: Any, filters: Any, h: Any, position: Any) -> Any:
        def message(e: Any) -> Any:
            distance = np.linalg.norm(position[e.src] - position[v])
            basis = np.exp(-4 * (distance - self.centres) ** 2)
            envelope = 0.5 * (math.cos(distance * math.pi / self.cutoff) + 1)
            return h[e.src] * filters(basis) * envelope

        return sum(message(e) for e in v.in_edges)

    def forward(self, graph: Any, element: Any, position: Any, members: Any) -> Any:
        def total(position: Any) -> Any:
            h = self.embed(element)
            for filters, before, after in zip(self.filters, self.before, self.after):
                h = h + after(self.convolved(graph, filters, before(h), position))
            energy = pooled(members, self.energy(h), gdsl.sum)
            return energy.sum(), energy

        slope, energy = gdsl.grad(total, has_aux=True)(position)
        return energy, -slope


class GatedEdges(nn.Module):
    def __init__(self, width: int) -> None:
        linear = (nn.Linear(width, width) for _ in range(5))
        self.own, self.value, self.query, self.key, self.edge = linear
        self.node_norm, self.edge_norm = nn.BatchNorm(width), nn.BatchNorm(width)

    @gdsl.edge
    def scores(self, e: Any, x: Any, features: Any) -> Any:
        return self.query(x[e.dst]) + self.key(x[e.src]) + self.edge(features[e])

    @gdsl.vertex
    def gated_mean(self, v: Any, x: Any, new: Any) -> Any:
        gates = [nn.sigmoid(new[e]) for e in v.in_edges]
        total = sum(gate * self.value(x[e.src]) for gate, e in zip(gates, v.in_edges))
        return self.own(x[v]) + total / (sum(gates) + 1e-6)

    def forward(self, graph: Any, x: Any, features: Any) -> Any:
        new = self.scores(graph, x, features)
        h = self.gated_mean(graph, x, new)
        return x + nn.relu(self.node_norm(h)), features + nn.relu(self.edge_norm(new))


class GatedNet(nn.Module):
    def __init__(self, width: int = 64, depth: int = 4) -> None:
        self.atom, self.bond = nn.Embedding(20, width), nn.Embedding(5, width)
        self.convs, self.head = [GatedEdges(width) for _ in range(depth)], mlp(width, width, 1)

    def forward(self, graph: Any, atom: Any, bond: Any, members: Any) -> Any:
        x, features = self.atom(atom), self.bond(bond)
        for conv in self.convs:
            x, features = conv(graph, x, features)
        return self.head(pooled(members, x, gdsl.mean))


def edge_conv(width: int) -> Any:
    layers = nn.Linear(2 * width, width), nn.ReLU(), nn.Linear(width, width)
    return nn.EdgeConv(nn.Sequential(*layers))


class MessageNetwork(nn.Module):
    def __init__(self, width: int) -> None:
        self.message = mlp(2 * width, width, width, width)

    @gdsl.vertex
    def forward(self, v: Any, x: Any) -> Any:
        return sum(nn.silu(self.message(np.concatenate([x[e.src], x[v]]))) for e in v.in_edges)


class EdgeFeatures(nn.Module):
    def __init__(self, width: int) -> None:
        self.filter = nn.Linear(width, width)

    @gdsl.vertex
    def forward(self, v: Any, x: Any, features: Any) -> Any:
        return sum(self.filter(features[e]) * x[e.src] for e in v.in_edges)


class TypedWeights(nn.Module):
    def __init__(self, width: int) -> None:
        drawn = np.random.default_rng(0).standard_normal((EDGE_TYPES, width, width), np.float32)
        self.weights = nn.Parameter(drawn / math.sqrt(width))

    @gdsl.vertex
    def forward(self, v: Any, x: Any, types: Any) -> Any:
        return sum(x[e.src] @ self.weights[types[e]] for e in v.in_edges)


class Unrolled(nn.Module):
    """One layer, applied for many turns of a loop."""

    def __init__(self, turns: int) -> None:
        self.turns, self.linear = turns, nn.Linear(11, 11)

    @gdsl.vertex
    def change(self, v: Any, x: Any) -> Any:
        return gdsl.mean(np.tanh(self.linear(x[e.src]) - x[v]) for e in v.in_edges)

    def forward(self, graph: Any, x: Any) -> Any:
        for _ in range(self.turns):
            x = x + self.change(graph, x) / self.turns
        return x


BY_NAME: dict[str, Any] = {
    "mesh": MeshNet,
    "equivariant": Equivariant,
    "potential": Potential,
    "gated_edges": GatedNet,
    "edge_conv": edge_conv,
    "message_network": MessageNetwork,
    "edge_features": EdgeFeatures,
    "typed_weights": TypedWeights,
    "turns": Unrolled,
}
