"""A SchNet-style model trained on the energies and forces of generated molecules.

Forces are minus the gradient of the energy, so training takes the gradient of a gradient.
"""

import numpy as np

import gdsl
from gdsl import nn

WIDTH, CENTRES = 16, np.linspace(0, 3, 12, dtype=np.float32)


class Interaction(nn.Module):
    def __init__(self):
        self.filter = nn.Sequential(nn.Linear(12, WIDTH), nn.SiLU(), nn.Linear(WIDTH, WIDTH))
        self.before = nn.Linear(WIDTH, WIDTH, bias=False)
        self.after = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.SiLU(), nn.Linear(WIDTH, WIDTH))

    @gdsl.vertex
    def forward(self, v, h, position):
        def message(e):
            distance = np.linalg.norm(position[e.src] - position[v])
            return self.before(h[e.src]) * self.filter(np.exp(-6 * (distance - CENTRES) ** 2))

        return h[v] + self.after(sum(message(e) for e in v.in_edges))


class SchNet(nn.Module):
    def __init__(self, depth):
        self.elements = nn.Embedding(2, WIDTH)
        self.energy = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.SiLU(), nn.Linear(WIDTH, 1))
        self.interactions = [Interaction() for _ in range(depth)]

    def forward(self, batch, element, position):
        """Each molecule's energy, and the force on each atom."""

        def total(position):
            h = self.elements(element)
            for interaction in self.interactions:
                h = interaction(batch.graph, h, position)
            energies = nn.readout(batch, self.energy(h))[:, 0]
            return energies.sum(), energies

        (_, energies), slopes = gdsl.value_and_grad(total, has_aux=True)(position)
        return energies, -slopes


def molecules(count, rng):
    """Three to five atoms that all interact: like elements repel, and unlike ones attract."""
    sizes = rng.integers(3, 6, count)
    batch = gdsl.batch(gdsl.Graph(*np.nonzero(1 - np.eye(n)), n) for n in sizes)
    element, position = rng.integers(0, 2, sizes.sum()), rng.uniform(0, 1.7, (sizes.sum(), 3))
    src, dst = batch.graph.src, batch.graph.dst
    offset = position[dst] - position[src]
    pair = np.where(element[src] == element[dst], 1, -1) * np.exp(-(offset**2).sum(1))
    energy, force = np.bincount(batch.graph_ids[dst], pair / 2), np.zeros_like(position)
    np.add.at(force, dst, 2 * pair[:, None] * offset)
    return batch, element, *map(np.float32, (position, energy, force))


@gdsl.jit
def step(model, optimizer, batch, element, position, energy, force):
    energies, forces = model(batch, element, position)
    errors = nn.mse_loss(energies, energy), nn.mse_loss(forces, force)
    optimizer.minimize(0.1 * errors[0] + errors[1])
    return errors


def main(steps=2000, depth=2):
    """Each batch is new, so its errors before the update are errors on unseen molecules."""
    gdsl.seed(0)
    rng, model = np.random.default_rng(0), SchNet(depth)
    optimizer, unexplained = nn.Adam(model.parameters(), lr=0.01), []
    for done in range(steps):
        optimizer.lr = 0.01 * (1 - done / steps)
        *inputs, energy, force = molecules(32, rng)
        errors = step(model, optimizer, *inputs, energy, force)
        unexplained.append((errors[0] / energy.var(), errors[1] / force.var()))
    of_energy, of_force = np.mean(unexplained[-20:], 0)
    print(f"unexplained variance: energy {of_energy:.2%}, force {of_force:.2%}")
    return of_energy, of_force


if __name__ == "__main__":
    main()
