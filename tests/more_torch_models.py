"""More models in the idioms of research code. `WORKLOADS` is as in `torch_models.py`."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch_geometric import nn as gnn
from torch_geometric.utils import degree, scatter, softmax, to_dense_batch
from torch_models import skewed, square


def molecules(count, atoms, bonds_per_atom, rng):
    """Each atom's molecule, and edges between different atoms of a molecule."""
    sizes = rng.integers(atoms // 2, atoms * 3 // 2, max(int(count), 2))
    batch = np.repeat(np.arange(len(sizes)), sizes)
    dst = np.repeat(np.arange(len(batch)), bonds_per_atom)
    first, size = (np.cumsum(sizes) - sizes)[batch[dst]], sizes[batch[dst]]
    src = first + (dst - first + rng.integers(1, size)) % size
    return torch.from_numpy(batch), torch.from_numpy(np.stack([src, dst]))


# Schütt et al. 2021, PaiNN: scalar and vector features, trained on energies and forces


class PaiNNBlock(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.width, self.mix = width, nn.Linear(width, 2 * width, bias=False)
        self.context, self.gates = (
            nn.Sequential(nn.Linear(n, width), nn.SiLU(), nn.Linear(width, 3 * width))
            for n in (width, 2 * width)
        )

    def forward(self, s, v, filters, direction, i, j):
        ds, along, across = torch.split(filters * self.context(s)[j], self.width, dim=-1)
        s = s + torch.zeros_like(s).index_add(0, i, ds)
        v = v + torch.zeros_like(v).index_add(0, i, along * direction[..., None] + across * v[j])
        left, right = self.mix(v).chunk(2, dim=-1)
        length = torch.sqrt(torch.sum(left**2, dim=-2, keepdim=True) + 1e-8)
        a, b, c = self.gates(torch.cat([s, length], dim=-1)).chunk(3, dim=-1)
        return s + a + c * torch.sum(left * right, dim=1, keepdim=True), v + b * right


class PaiNN(nn.Module):
    def __init__(self, width=32, depth=2, radial=16, cutoff=5.0):
        super().__init__()
        self.width, self.radial, self.cutoff = width, radial, cutoff
        self.embedding = nn.Embedding(20, width, padding_idx=0)
        self.filters = nn.Linear(radial, depth * 3 * width)
        self.blocks = nn.ModuleList(PaiNNBlock(width) for _ in range(depth))
        self.head = nn.Sequential(nn.Linear(width, width), nn.SiLU(), nn.Linear(width, 1))

    def forward(self, z, pos, edge_index, batch):
        pos = pos.detach().requires_grad_()
        j, i = edge_index
        offset = pos[j] - pos[i]
        d = torch.norm(offset, dim=1, keepdim=True)
        n = torch.arange(1, self.radial + 1, device=d.device)
        basis = torch.sinc(n * d / self.cutoff)
        envelope = 0.5 * (torch.cos(d * math.pi / self.cutoff) + 1.0)
        envelope *= (d < self.cutoff).float()
        filters = (self.filters(basis) * envelope).unsqueeze(1).split(3 * self.width, dim=-1)
        s = self.embedding(z)[:, None]
        v = torch.zeros((s.shape[0], 3, s.shape[2]), dtype=s.dtype, device=s.device)
        for block, own in zip(self.blocks, filters):
            s, v = block(s, v, own, offset / d, i, j)
        energy = scatter(self.head(s.squeeze(1)), batch, dim=0)
        (slope,) = torch.autograd.grad(energy, pos, torch.ones_like(energy), create_graph=True)
        return energy, -slope


def painn_workload(scale=1, **options):
    rng, batches = np.random.default_rng(0), []
    for more in range(4):
        batch, edges = molecules(32 * scale + more, 20, 14, rng)
        z, pos = torch.randint(1, 20, batch.shape), 1.5 * torch.randn(len(batch), 3)
        batches.append((z, pos, edges, batch))
    return PaiNN(**options), batches, square


# Zhu et al. 2021, NBFNet: a batch of queries on one knowledge graph


class BellmanFordConv(gnn.MessagePassing):
    def __init__(self, width, relations):
        super().__init__()
        self.relation, self.norm = nn.Linear(width, relations * width), nn.LayerNorm(width)
        self.linear = nn.Linear(7 * width, width)

    def forward(self, x, query, boundary, edge_index, kind):
        relation = self.relation(query).view(len(query), -1, x.size(-1))
        return self.propagate(edge_index, x=x, relation=relation, boundary=boundary, kind=kind)

    def message(self, x_j, relation, boundary, kind):
        message = x_j * relation.index_select(self.node_dim, kind)
        return torch.cat([message, boundary], dim=self.node_dim)  # as a self-loop

    def aggregate(self, message, index, dim_size):
        index = torch.cat([index, torch.arange(dim_size, device=index.device)])
        parts = [scatter(message, index, self.node_dim, dim_size, how) for how in ("mean", "max")]
        scale = degree(index, dim_size, message.dtype).log().view(1, -1, 1)
        scale = scale / scale.mean()
        scales = torch.cat([torch.ones_like(scale), scale, 1 / scale.clamp(min=1e-2)], dim=-1)
        return (torch.cat(parts, dim=-1).unsqueeze(-1) * scales.unsqueeze(-2)).flatten(-2)

    def update(self, update, x):
        return F.relu(self.norm(self.linear(torch.cat([x, update], dim=-1))))


class NBFNet(nn.Module):
    def __init__(self, entities, relations=20, width=32, depth=2):
        super().__init__()
        self.entities, self.query = entities, nn.Embedding(relations, width)
        self.layers = nn.ModuleList(BellmanFordConv(width, relations) for _ in range(depth))
        self.head = nn.Sequential(nn.Linear(2 * width, width), nn.ReLU(), nn.Linear(width, 1))

    def forward(self, edge_index, kind, heads, relations, tails):
        query = self.query(relations)
        boundary = query.new_zeros(len(query), self.entities, query.size(-1))
        boundary.scatter_add_(1, heads[:, None, None].expand_as(query[:, None]), query[:, None])
        x = boundary
        for layer in self.layers:
            x = x + layer(x, query, boundary, edge_index, kind)
        x = torch.cat([x, query.unsqueeze(1).expand(-1, self.entities, -1)], dim=-1)
        return self.head(x.gather(1, tails.unsqueeze(-1).expand(-1, -1, x.size(-1)))).squeeze(-1)


def nbfnet_workload(scale=1, **options):
    n, m = int(2000 * scale), int(16_000 * scale)
    graph = skewed(n, n, m, np.random.default_rng(0)), torch.randint(20, (m,))
    queries = [
        (torch.randint(n, (4,)), torch.randint(20, (4,)), torch.randint(n, (4, 33)))
        for _ in range(4)
    ]
    return NBFNet(n, **options), [(*graph, *query) for query in queries], square


# Rampášek et al. 2022, GraphGPS: message passing beside attention within each graph


class GPSBlock(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.local = gnn.ResGatedGraphConv(width, width, edge_dim=width)
        self.attention = nn.MultiheadAttention(width, 4, batch_first=True)
        self.norms = nn.ModuleList(nn.BatchNorm1d(width) for _ in range(3))
        self.after = nn.Sequential(
            nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )

    def forward(self, x, edge_index, edge_attr, batch):
        near = self.norms[0](x + self.local(x, edge_index, edge_attr))
        dense, mask = to_dense_batch(x, batch)
        far = self.attention(dense, dense, dense, key_padding_mask=~mask, need_weights=False)[0]
        x = near + self.norms[1](x + far[mask])
        return self.norms[2](x + self.after(x))


class GPS(nn.Module):
    def __init__(self, width=64, depth=2):
        super().__init__()
        self.atoms = nn.ModuleList(nn.Embedding(10, width - 16) for _ in range(3))
        self.bond, self.walks = nn.Embedding(4, width), nn.Linear(12, 16)
        self.blocks = nn.ModuleList(GPSBlock(width) for _ in range(depth))
        self.head = nn.Linear(width, 1)

    def forward(self, atom, walks, edge_index, bond, batch):
        x = 0
        for column, table in enumerate(self.atoms):
            x += table(atom[:, column])
        x, edge_attr = torch.cat([x, self.walks(walks)], 1), self.bond(bond)
        for block in self.blocks:
            x = block(x, edge_index, edge_attr, batch)
        return self.head(gnn.global_add_pool(x, batch))


def gps_workload(scale=1, **options):
    rng, batches = np.random.default_rng(0), []
    for more in range(4):
        batch, edges = molecules(160 * scale + more, 24, 3, rng)
        atom, bond = torch.randint(10, (len(batch), 3)), torch.randint(4, edges.shape[1:])
        batches.append((atom, torch.rand(len(batch), 12), edges, bond, batch))
    return GPS(**options), batches, square


# Xie and Grossman 2018, CGCNN: a table with the same number of neighbours for each atom


class CrystalConv(nn.Module):
    def __init__(self, width, bond_width):
        super().__init__()
        self.linear = nn.Linear(2 * width + bond_width, 2 * width)
        self.inner, self.outer = nn.BatchNorm1d(2 * width), nn.BatchNorm1d(width)

    def forward(self, x, bonds, neighbours):
        (n, k), width = neighbours.shape, x.size(1)
        z = torch.cat([x.unsqueeze(1).expand(n, k, width), x[neighbours, :], bonds], dim=2)
        z = self.inner(self.linear(z).view(-1, 2 * width)).view(n, k, 2 * width)
        gate, core = z.chunk(2, dim=2)
        return F.softplus(x + self.outer(torch.sum(gate.sigmoid() * F.softplus(core), dim=1)))


class CGCNN(nn.Module):
    def __init__(self, width=64, depth=3):
        super().__init__()
        self.embedding, self.head = nn.Linear(92, width), nn.Linear(width, 1)
        self.convs = nn.ModuleList(CrystalConv(width, 41) for _ in range(depth))

    def forward(self, atoms, bonds, neighbours, batch):
        x = self.embedding(atoms)
        for conv in self.convs:
            x = conv(x, bonds, neighbours)
        return self.head(F.softplus(gnn.global_mean_pool(x, batch)))


def cgcnn_workload(scale=1, **options):
    rng, batches = np.random.default_rng(0), []
    for more in range(4):
        batch, edges = molecules(64 * scale + more, 24, 12, rng)
        n = len(batch)
        batches.append((torch.randn(n, 92), torch.rand(n, 12, 41), edges[0].view(n, 12), batch))
    return CGCNN(**options), batches, square


# Chien et al. 2022, AllSet: attention from vertices to hyperedges, and back


class SetAttention(gnn.MessagePassing):
    def __init__(self, width, flow, heads=4):
        super().__init__(aggr="add", flow=flow, node_dim=0)
        self.key, self.value = nn.Linear(width, width), nn.Linear(width, width)
        self.seed = nn.Parameter(torch.randn(1, heads, width // heads))
        self.first, self.second = nn.LayerNorm(width), nn.LayerNorm(width)
        self.after = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width))

    def forward(self, x, incidence, size):
        key, value = (f(x).view(-1, *self.seed.shape[1:]) for f in (self.key, self.value))
        out = self.propagate(incidence, x=value, score=(key * self.seed).sum(dim=-1), size=size)
        out += self.seed
        out = self.first(out.flatten(1))
        return self.second(out + F.relu(self.after(out)))

    def message(self, x_j, score_j, index, ptr, size_i):
        return x_j * softmax(F.leaky_relu(score_j, 0.2), index, ptr, size_i).unsqueeze(-1)


class AllSet(nn.Module):
    def __init__(self, width=64, depth=1):
        super().__init__()
        self.first, self.head = nn.Linear(100, width), nn.Linear(width, 10)
        flows = ["source_to_target", "target_to_source"] * depth
        self.layers = nn.ModuleList(SetAttention(width, flow) for flow in flows)

    def forward(self, x, incidence):
        x, size = self.first(x), (x.size(0), int(incidence[1].max()) + 1)
        for layer in self.layers:
            x = F.relu(layer(x, incidence, size))
        return self.head(x).log_softmax(dim=1)


def allset_workload(scale=1, **options):
    n, sets, m = (int(count * scale) for count in (15_000, 5_000, 100_000))
    return (
        AllSet(**options),
        [(torch.randn(n, 100), skewed(n, sets, m, np.random.default_rng(0)))],
        square,
    )


WORKLOADS = {
    "painn": painn_workload,
    "nbfnet": nbfnet_workload,
    "gps": gps_workload,
    "cgcnn": cgcnn_workload,
    "allset": allset_workload,
}
