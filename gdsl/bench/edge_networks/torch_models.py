"""Models and layers with networks on the edges, as people write them in PyTorch and PyG."""

from __future__ import annotations

import itertools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch_geometric import nn as gnn
from torch_geometric.utils import scatter

from gdsl.bench.edge_networks.inputs import EDGE_TYPES


def mlp(*widths: int, norm: bool = False) -> Any:
    layers = [m for a, b in itertools.pairwise(widths) for m in (nn.Linear(a, b), nn.SiLU())][:-1]
    return nn.Sequential(*layers, *([nn.LayerNorm(widths[-1])] if norm else []))


def square(out: Any) -> Any:
    return sum(part.square().mean() for part in (out if isinstance(out, tuple) else (out,)))


class MeshNet(nn.Module):
    """The processor of Pfaff et al. 2021."""

    def __init__(self, width: int = 128, depth: int = 6) -> None:
        super().__init__()
        self.nodes, self.edges = mlp(11, width, width, norm=True), mlp(3, width, width, norm=True)
        self.on_edges = nn.ModuleList(
            mlp(3 * width, width, width, width, norm=True) for _ in range(depth)
        )
        self.on_nodes = nn.ModuleList(
            mlp(2 * width, width, width, width, norm=True) for _ in range(depth)
        )
        self.decode = mlp(width, width, 2)

    def forward(self, x: Any, edge_index: Any, edge_attr: Any) -> Any:
        senders, receivers = edge_index
        x, e = self.nodes(x), self.edges(edge_attr)
        for on_edges, on_nodes in zip(self.on_edges, self.on_nodes):
            new = on_edges(torch.cat([x[senders], x[receivers], e], -1))
            x = x + on_nodes(torch.cat([x, torch.zeros_like(x).index_add_(0, receivers, new)], -1))
            e = e + new
        return self.decode(x)


def segment_sum(values: Any, ids: Any, count: int) -> Any:
    return values.new_zeros(count, values.size(1)).scatter_add_(
        0, ids[:, None].expand_as(values), values
    )


class Equivariant(nn.Module):
    """Satorras et al. 2021."""

    def __init__(self, width: int = 64, depth: int = 4) -> None:
        super().__init__()
        self.embed = nn.Embedding(10, width)
        self.messages = nn.ModuleList(mlp(2 * width + 1, width, width) for _ in range(depth))
        self.moves = nn.ModuleList(mlp(width, width, 1) for _ in range(depth))
        self.updates = nn.ModuleList(mlp(2 * width, width, width) for _ in range(depth))

    def forward(self, element: Any, position: Any, edge_index: Any, batch: Any) -> Any:
        (row, col), h, n = edge_index, self.embed(element), len(element)
        for message, move, update in zip(self.messages, self.moves, self.updates):
            offset = position[row] - position[col]
            m = F.silu(
                message(torch.cat([h[row], h[col], offset.square().sum(1, keepdim=True)], 1))
            )
            count = segment_sum(torch.ones_like(offset), row, n).clamp(min=1)
            position = position + segment_sum(offset * move(m), row, n) / count
            h = h + update(torch.cat([h, segment_sum(m, row, n) / 30], 1))
        return h, position


class Potential(nn.Module):
    """Schütt et al. 2017, trained on forces, so that a step takes a gradient of a gradient."""

    def __init__(self, width: int = 128, depth: int = 3, cutoff: float = 5.0) -> None:
        super().__init__()
        self.embed, self.energy = nn.Embedding(10, width), mlp(width, width // 2, 1)
        self.cutoff = cutoff
        self.register_buffer("centres", torch.linspace(0, cutoff, 25))
        self.filters = nn.ModuleList(mlp(25, width, width) for _ in range(depth))
        self.before = nn.ModuleList(nn.Linear(width, width, bias=False) for _ in range(depth))
        self.after = nn.ModuleList(mlp(width, width, width) for _ in range(depth))

    def forward(self, element: Any, position: Any, edge_index: Any, batch: Any) -> Any:
        position = position.detach().requires_grad_()
        j, i = edge_index
        distance = (position[j] - position[i]).norm(dim=-1, keepdim=True)
        basis = torch.exp(-4 * (distance - self.centres) ** 2)
        envelope = 0.5 * (torch.cos(distance * math.pi / self.cutoff) + 1)
        h = self.embed(element)
        for filters, before, after in zip(self.filters, self.before, self.after):
            h = h + after(
                torch.zeros_like(h).index_add(0, i, before(h)[j] * filters(basis) * envelope)
            )
        energy = gnn.global_add_pool(self.energy(h), batch)
        (slope,) = torch.autograd.grad(energy.sum(), position, create_graph=self.training)
        return energy, -slope


class GatedEdges(gnn.MessagePassing):
    """Bresson and Laurent 2017, with edge features that pass from layer to layer."""

    def __init__(self, width: int) -> None:
        super().__init__(aggr="add")
        self.own, self.value, self.query, self.key, self.edge = (
            nn.Linear(width, width) for _ in range(5)
        )
        self.node_norm, self.edge_norm = nn.BatchNorm1d(width), nn.BatchNorm1d(width)

    def forward(self, x: Any, edge_index: Any, e: Any) -> Any:
        new = self.edge_updater(edge_index, q=self.query(x), k=self.key(x), e=self.edge(e))
        gate = torch.sigmoid(new)
        total = scatter(gate, edge_index[1], 0, x.size(0))
        h = self.own(x) + self.propagate(edge_index, value=self.value(x), gate=gate) / (
            total + 1e-6
        )
        return x + F.relu(self.node_norm(h)), e + F.relu(self.edge_norm(new))

    def edge_update(self, q_i: Any, k_j: Any, e: Any) -> Any:
        return q_i + k_j + e

    def message(self, value_j: Any, gate: Any) -> Any:
        return gate * value_j


class GatedNet(nn.Module):
    def __init__(self, width: int = 64, depth: int = 4) -> None:
        super().__init__()
        self.atom, self.bond = nn.Embedding(20, width), nn.Embedding(5, width)
        self.convs = nn.ModuleList(GatedEdges(width) for _ in range(depth))
        self.head = mlp(width, width, 1)

    def forward(self, atom: Any, edge_index: Any, bond: Any, batch: Any) -> Any:
        x, e = self.atom(atom), self.bond(bond)
        for conv in self.convs:
            x, e = conv(x, edge_index, e)
        return self.head(gnn.global_mean_pool(x, batch))


def edge_conv(width: int) -> Any:
    layers = nn.Linear(2 * width, width), nn.ReLU(), nn.Linear(width, width)
    return gnn.EdgeConv(nn.Sequential(*layers))


class MessageNetwork(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.message = mlp(2 * width, width, width, width)

    def forward(self, x: Any, edge_index: Any) -> Any:
        src, dst = edge_index
        pairs = torch.cat([x.index_select(0, src), x.index_select(0, dst)], -1)
        return scatter(F.silu(self.message(pairs)), dst, 0, len(x))


class EdgeFeatures(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.filter = nn.Linear(width, width)

    def forward(self, x: Any, edge_index: Any, features: Any) -> Any:
        src, dst = edge_index
        return scatter(self.filter(features) * x.index_select(0, src), dst, 0, len(x))


class TypedWeights(nn.Module):
    """One product for each type. The edges come sorted by type, with the count of each."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weights = nn.Parameter(torch.randn(EDGE_TYPES, width, width) / math.sqrt(width))

    def forward(self, x: Any, edge_index: Any, counts: list[int]) -> Any:
        src, dst = edge_index
        groups = zip(x.index_select(0, src).split(counts), self.weights.unbind())
        return scatter(torch.cat([rows @ weight for rows, weight in groups]), dst, 0, len(x))


BY_NAME: dict[str, Any] = {
    "mesh": MeshNet,
    "equivariant": Equivariant,
    "potential": Potential,
    "gated_edges": GatedNet,
    "edge_conv": edge_conv,
    "message_network": MessageNetwork,
    "edge_features": EdgeFeatures,
    "typed_weights": TypedWeights,
}
