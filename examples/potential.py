"""An equivariant interatomic potential, with spherical harmonics and tensor products up to l = 2.

    python examples/potential.py train.xyz test.xyz --minutes 30

It reads extended XYZ, trains on energies and forces, and then runs molecular dynamics through ASE.
A feature of degree l has shape (2l + 1, channels). Units are eV and Å.
"""

import argparse
import itertools
import time

import ase.io
import numpy as np
from ase import units
from ase.calculators.calculator import Calculator, all_changes
from ase.md.verlet import VelocityVerlet

import gdsl
from gdsl import nn

CUTOFF, BESSELS, HIDDEN, NEIGHBOURS, DEGREES = 5.0, 8, 32, 12, (0, 1, 2)


def harmonics(u):
    """Of a unit vector, by degree. Each component has a mean square of one over the sphere."""
    x, y, z = u
    second = [x * y, y * z, (3 * z * z - 1) / 12**0.5, x * z, (x * x - y * y) / 2]
    return np.ones_like(u[:1]), 3**0.5 * u, 15**0.5 * np.stack(second)


def couplings():
    """For each path (l1, l2, l3), the mean of Y_l1 Y_l2 Y_l3 over the sphere. The rule is exact."""
    heights, weights = np.polynomial.legendre.leggauss(4)
    z, ring = np.repeat(heights, 8), np.tile(np.exp(2j * np.pi * np.arange(8) / 8), 4)
    ring, weights = ring * np.sqrt(1 - z * z), np.repeat(weights / 16, 8)
    Y = harmonics(np.stack([ring.real, ring.imag, z]))
    for path in itertools.product(DEGREES, repeat=3):
        mean = np.einsum("in,jn,kn,n->ijk", *(Y[degree] for degree in path), weights).round(14)
        if mean.any():
            yield path, (mean * (2 * path[2] + 1) ** 0.5 / np.linalg.norm(mean)).tolist()


COUPLINGS = dict(couplings())


def couple(path, a, b):
    """The part of degree l3 of the tensor product of `a` and `b`, channel by channel."""
    return np.einsum("ijk,jc,ic->kc", np.array(COUPLINGS[path]), b, a)


@gdsl.edge
def geometry(e, position, offset):
    """Each edge's harmonics, and its length in a basis that fades smoothly at the cutoff."""
    vector = position[e.src] - position[e.dst] + offset[e]
    length = np.linalg.norm(vector)
    r = length / CUTOFF
    envelope = 1 - 21 * r**5 + 35 * r**6 - 15 * r**7
    bessel = np.sin(np.pi * np.arange(1, BESSELS + 1) * r) / r
    return harmonics(vector / length), bessel * envelope


def weight(rows, columns):
    bound = (3 / rows) ** 0.5
    return nn.Parameter(nn.Linear(rows, columns).weight.value * bound * rows**0.5)


class Interaction(nn.Module):
    """A convolution as in NequIP, and then a product of its result with itself, as in MACE."""

    def __init__(self, channels, given, wanted):
        self.on_edges = [path for path in COUPLINGS if path[0] in given]
        self.on_atoms = [path for path in COUPLINGS if path[2] in wanted and path[0] <= path[1]]
        self.hidden = weight(BESSELS, HIDDEN)
        self.radial = [weight(HIDDEN, channels) for _ in self.on_edges]
        self.mix, self.out = (
            [weight(channels * (own + sum(p[2] == l3 for p in paths)), channels) for l3 in degrees]
            for paths, degrees, own in ((self.on_edges, DEGREES, 0), (self.on_atoms, wanted, 1))
        )
        self.skip = [weight(channels, channels) for degree in wanted if degree in given]

    @gdsl.vertex
    def forward(self, v, h, Y, basis):
        def message(e, path, radial):
            filters = nn.silu(basis[e] @ self.hidden) @ radial
            return filters * couple(path, h[path[0]][e.src], Y[path[1]][e][:, None])

        sums = [[] for _ in DEGREES]
        for path, radial in zip(self.on_edges, self.radial):
            sums[path[2]].append(sum(message(e, path, radial) for e in v.in_edges))
        a = [np.concatenate(parts, -1) @ W / NEIGHBOURS for parts, W in zip(sums, self.mix)]
        out = []
        for degree, W in enumerate(self.out):
            products = [couple(p, a[p[0]], a[p[1]]) for p in self.on_atoms if p[2] == degree]
            out.append(np.concatenate([a[degree], *products], -1) @ W)
        for degree, W in enumerate(self.skip):
            out[degree] = out[degree] + h[degree][v] @ W
        return tuple(out)


class Potential(nn.Module):
    def __init__(self, channels=32, depth=2):
        degrees = [(0,), *[DEGREES] * (depth - 1), (0,)]
        self.elements = nn.Embedding(119, channels)
        self.layers = [Interaction(channels, *pair) for pair in itertools.pairwise(degrees)]
        self.energy = nn.Sequential(nn.Linear(channels, 16), nn.SiLU(), nn.Linear(16, 1, False))

    @gdsl.jit
    def forward(self, graph, element, position, offset):
        """Each atom's energy, and the force on it."""

        def total(position):
            Y, basis = geometry(graph, position, offset)
            h = [self.elements(element)[:, None]]
            for layer in self.layers:
                h = layer(graph, h, Y, basis)
            energies = self.energy(h[0][:, 0])[:, 0]
            return energies.sum(), energies

        (_, energies), slopes = gdsl.value_and_grad(total, has_aux=True)(position)
        return energies, -slopes


def inputs(frames, dtype=np.float32):
    """Several structures as one graph: the model's arguments, and each atom's structure."""
    ids = np.repeat(np.arange(len(frames)), list(map(len, frames)))
    element, position, cell, periodic = (
        np.concatenate(part)
        for part in zip(*((x.numbers, x.positions, [x.cell.array], [x.pbc]) for x in frames))
    )
    graph, shifts = gdsl.radius_graph(position, CUTOFF, graph_ids=ids, cell=cell, periodic=periodic)
    offset = np.einsum("ei,eij->ej", shifts, cell[ids[graph.dst]])
    return (graph, element, position.astype(dtype), offset.astype(dtype)), ids


def labels(frames, baseline):
    energy = [x.get_potential_energy() - baseline[x.numbers].sum() for x in frames]
    return np.float32(energy), np.concatenate([x.get_forces() for x in frames], dtype=np.float32)


@gdsl.jit
def errors(model, arguments, ids, energy, force):
    """The mean squared errors of the structures' energies, and of the forces' components."""
    energies, forces = model(*arguments)
    totals = np.zeros_like(energy)
    np.add.at(totals, ids, energies)
    return nn.mse_loss(totals, energy), nn.mse_loss(forces, force)


@gdsl.jit
def step(model, optimizer, *batch):
    of_energy, of_force = errors(model, *batch)
    optimizer.minimize(loss := 0.05 * of_energy + of_force)
    return loss


def train(model, frames, minutes, size=5, rate=0.003):
    """Gives the energy of each element by itself, on top of which the model has learned."""
    counts = [np.bincount(x.numbers, minlength=119) for x in frames]
    baseline = np.linalg.lstsq(counts, [x.get_potential_energy() for x in frames])[0]
    # At a rate of 0.01, a long run can diverge and then predict no force at all.
    optimizer, rng = nn.Adam(model.parameters(), lr=rate), np.random.default_rng(0)
    parts = np.array_split(rng.permutation(len(frames)), -(-len(frames) // size))
    chosen = ([frames[i] for i in part] for part in parts)
    batches = [(*inputs(some), *labels(some, baseline)) for some in chosen]
    step(model, optimizer, *batches[0])  # which compiles
    start, losses = time.monotonic(), []
    while (done := (time.monotonic() - start) / (60 * minutes)) < 1:
        optimizer.lr = rate * min(50 * done, (1 - done) ** 2)
        losses.append(float(step(model, optimizer, *batches[rng.integers(len(batches))])))
        if len(losses) == 5000:
            print(f"{done:4.0%} of the time: mean loss {np.mean(losses):.2e}", flush=True)
            losses.clear()
    return baseline


class PotentialCalculator(Calculator):
    implemented_properties = ("energy", "forces")

    def __init__(self, model, baseline):
        super().__init__()
        self.model, self.baseline = model, baseline

    def calculate(self, atoms=None, properties=None, system_changes=all_changes):
        super().calculate(atoms, properties, system_changes)
        energies, forces = self.model(*inputs([self.atoms], self.model.elements.weight.dtype)[0])
        energy = energies.sum(dtype=float) + self.baseline[self.atoms.numbers].sum()
        self.results = {"energy": energy, "forces": forces.astype(float)}


def dynamics(atoms, calculator, steps, femtoseconds=0.25):
    """The total energy after each step, from 300 K and with no thermostat."""
    atoms, energies = atoms.copy(), []
    atoms.calc = calculator
    spread = np.sqrt(atoms.get_masses() * units.kB * 300)[:, None]
    atoms.set_momenta(spread * np.random.default_rng(0).normal(size=(len(atoms), 3)))
    verlet = VelocityVerlet(atoms, femtoseconds * units.fs)
    verlet.attach(lambda: energies.append(atoms.get_total_energy()))
    verlet.run(steps)
    return np.array(energies)


def main(train_file, test_file, minutes=30.0, channels=32, depth=2, steps=10_000):
    gdsl.seed(0)
    model, test = Potential(channels, depth), ase.io.read(test_file, ":")
    baseline = train(model, ase.io.read(train_file, ":"), minutes)
    of_energy, of_force = np.sqrt(errors(model, *inputs(test), *labels(test, baseline)))
    print(f"test RMSE: energy {1000 * of_energy:.1f} meV, force {1000 * of_force:.1f} meV/Å")
    spread = np.ptp(dynamics(test[0], PotentialCalculator(model, baseline), steps))
    print(
        f"over {steps:,} steps of dynamics, the total energy stays within {1000 * spread:.2f} meV"
    )
    return of_force, spread


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train_file")
    parser.add_argument("test_file")
    for name, default in {"minutes": 30.0, "channels": 32, "depth": 2, "steps": 10_000}.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    main(**vars(parser.parse_args()))
