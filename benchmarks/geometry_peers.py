"""The models of `geometry.py` in e3nn and in PyTorch, with the weights of ours."""

import math
from typing import Any

import numpy as np
import torch
from e3nn import o3
from torch.nn.functional import silu


def learned(array: Any) -> torch.nn.Parameter:
    return torch.nn.Parameter(torch.tensor(np.array(array), dtype=torch.float32))


def irreps(channels: int, degrees: Any) -> o3.Irreps:
    return o3.Irreps([(channels, (degree, (-1) ** degree)) for degree in degrees])


def sign(path: tuple[int, int, int]) -> float:
    """Of e3nn's coupling, against the mean of three harmonics that the example uses."""
    harmonics = (o3.spherical_harmonics(degree, torch.ones(3), True) for degree in path)
    return float(torch.einsum("ijk,i,j,k", o3.wigner_3j(*path), *harmonics).sign())


def linear(given: o3.Irreps, wanted: o3.Irreps, blocks: list[np.ndarray]) -> o3.Linear:
    layer = o3.Linear(given.simplify(), wanted)
    layer.weight = learned(np.concatenate([x.ravel() * len(x) ** 0.5 for x in blocks]))
    return layer


class Interaction(torch.nn.Module):
    def __init__(self, ours: Any, neighbours: float) -> None:
        super().__init__()
        channels, degrees = ours.mix[0].shape[1], range(len(ours.mix))
        given, whole = (
            irreps(channels, sorted({p[0] for p in ours.on_edges})),
            irreps(channels, degrees),
        )
        wanted = irreps(channels, range(len(ours.out)))

        def product(paths: Any, a: o3.Irreps, b: o3.Irreps, mode: str) -> o3.TensorProduct:
            instructions = [(p[0], p[1], i, mode, mode == "uvu") for i, p in enumerate(paths)]
            out = irreps(channels, [p[2] for p in paths])
            options = {"shared_weights": False, "internal_weights": False} if mode == "uvu" else {}
            return o3.TensorProduct(a, b, out, instructions, path_normalization="none", **options)

        def signed(paths: Any, blocks: list[np.ndarray]) -> list[np.ndarray]:
            signs = ([sign(p) for p in paths if p[2] == degree] for degree in degrees)
            return [x * np.repeat(s, channels)[:, None] for x, s in zip(blocks, signs)]

        edges, atoms = (sorted(x, key=lambda p: p[2]) for x in (ours.on_edges, ours.on_atoms))
        self.hidden = learned(ours.hidden.value)
        self.radial = learned(np.hstack([ours.radial[ours.on_edges.index(p)].value for p in edges]))
        self.message = product(edges, given, irreps(1, degrees), "uvu")
        mix = signed(edges, [x.value / neighbours for x in ours.mix])
        self.mix = linear(self.message.irreps_out, whole, mix)
        self.square = product(atoms, whole, whole, "uuu")
        self.first = linear(whole, wanted, [x.value[:channels] for x in ours.out])
        second = signed(atoms, [x.value[channels:] for x in ours.out])
        self.second = linear(self.square.irreps_out, wanted, second)
        self.skip = linear(given, wanted, [x.value for x in ours.skip])

    def forward(self, h: Any, src: Any, dst: Any, harmonics: Any, basis: Any) -> torch.Tensor:
        filters = silu(basis @ self.hidden) @ self.radial
        messages = self.message(h.index_select(0, src), harmonics, filters)
        a = self.mix(messages.new_zeros(len(h), messages.shape[1]).index_add_(0, dst, messages))
        return self.first(a) + self.second(self.square(a, a)) + self.skip(h)


class Potential(torch.nn.Module):
    def __init__(self, ours: Any, example: Any) -> None:
        super().__init__()
        self.cutoff, self.waves = example.CUTOFF, math.pi * torch.arange(1, example.BESSELS + 1)
        self.elements = learned(ours.elements.weight.value)
        self.layers = torch.nn.ModuleList(Interaction(x, example.NEIGHBOURS) for x in ours.layers)
        self.head = torch.nn.ParameterList(learned(p.value) for p in ours.energy.parameters())
        self.harmonics = o3.SphericalHarmonics(list(example.DEGREES), True, "component")

    def forward(self, src: Any, dst: Any, element: Any, position: Any, offset: Any) -> Any:
        position = position.detach().requires_grad_()
        vector = position.index_select(0, src) - position.index_select(0, dst) + offset
        r = vector.norm(dim=1, keepdim=True) / self.cutoff
        basis = torch.sin(self.waves * r) / r * (1 - 21 * r**5 + 35 * r**6 - 15 * r**7)
        h, harmonics = self.elements[element], self.harmonics(vector)
        for layer in self.layers:
            h = layer(h, src, dst, harmonics, basis)
        energies = (silu(h @ self.head[0] + self.head[1]) @ self.head[2])[:, 0]
        (slopes,) = torch.autograd.grad(energies.sum(), position, create_graph=self.training)
        return energies, -slopes


def potential_step(model: Any, optimizer: Any, arguments: Any, ids: Any, *wanted: Any) -> float:
    optimizer.zero_grad()
    energies, forces = model(*arguments)
    totals = torch.zeros_like(wanted[0]).index_add(0, ids, energies)
    loss = 0.05 * (totals - wanted[0]).square().mean() + (forces - wanted[1]).square().mean()
    loss.backward()
    optimizer.step()
    return loss.item()


def summed(rows: torch.Tensor, ids: torch.Tensor, count: int) -> torch.Tensor:
    return rows.new_zeros(count, rows.shape[1]).index_add_(0, ids, rows)


def bond_messages(weights: Any, h: Any, position: Any, ids: dict[str, torch.Tensor]) -> Any:
    """As Chemprop does it: each atom's total, less the reverse bond."""
    start = h
    for weight in weights:
        totals = summed(h, ids["dst"], len(position)).index_select(0, ids["src"])
        h = torch.relu(start + (totals - h.index_select(0, ids["reverse"])) @ weight)
    return h.square().mean()


def directional(weights: Any, m: Any, position: Any, ids: dict[str, torch.Tensor]) -> Any:
    """As PyG's DimeNet++ does it: the angles' basis once, and products on the edges."""
    vector = position[ids["dst"]] - position[ids["src"]]
    cosine = -(vector[ids["outer"]] * vector[ids["inner"]]).sum(1, keepdim=True) / 25
    basis = torch.cos(torch.arange(len(weights[1])) * cosine)
    for down, angle, up in zip(weights[::3], weights[1::3], weights[2::3]):
        terms = silu(m @ down).index_select(0, ids["inner"]) * (basis @ angle)
        m = m + silu(summed(terms, ids["outer"], len(m)) @ up / 10)
    return m.square().mean()


def peak_bytes(step: Any) -> int:
    """The most that PyTorch allocates during a call."""
    with torch.profiler.profile(profile_memory=True) as profile:
        step()
    events = [x for x in profile.profiler.kineto_results.events() if x.name() == "[memory]"]
    return int(np.cumsum([x.nbytes() for x in sorted(events, key=lambda x: x.start_ns())]).max())
