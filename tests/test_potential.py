"""The example of an interatomic potential obeys the laws of physics, and learns."""

import os
import runpy
from pathlib import Path

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import gdsl

ase = pytest.importorskip("ase")
FULL = bool(os.environ.get("GDSL_TEST_FULL"))


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(str(Path(__file__).parent.parent / "examples" / "potential.py"))


def calculator(example, depth):
    gdsl.seed(0)
    model = example["Potential"](4, depth).astype(np.float64)
    return example["PotentialCalculator"](model, np.zeros(119))


def crystal(rng):
    cell = np.array([[4.2, 0, 0], [1, 4.5, 0], [0.5, -1, 4.8]])
    return ase.Atoms("CHOH", scaled_positions=rng.random((4, 3)), cell=cell, pbc=True)


def test_turning_mirroring_and_repeating_a_crystal(example, rng):
    model, atoms = calculator(example, 2), crystal(rng)
    turn = -Rotation.random(rng=rng).as_matrix()
    turned = ase.Atoms(atoms.numbers, atoms.positions @ turn + 7, cell=atoms.cell @ turn, pbc=True)
    with gdsl.device("cpu" if FULL else "python"):
        (energy, forces), after, doubled = (
            (model.get_potential_energy(x), model.get_forces(x))
            for x in (atoms, turned, atoms.repeat((2, 1, 1)))
        )
    assert np.abs(forces).max() > 1e-3
    assert (after[0], doubled[0]) == pytest.approx((energy, 2 * energy), rel=1e-9)
    np.testing.assert_allclose(after[1], forces @ turn, atol=1e-9)
    np.testing.assert_allclose(doubled[1], np.tile(forces, (2, 1)), atol=1e-9)


def test_dynamics_conserve_energy_while_edges_come_and_go(example, rng):
    model, atoms = calculator(example, 1), crystal(rng)
    seen = []
    calculate = model.calculate
    model.calculate = lambda *args: (calculate(*args), seen.append(model.results["energy"]))
    energies = example["dynamics"](atoms, model, 10_000 if FULL else 400, femtoseconds=0.1)
    assert np.ptp(energies) < 0.01 * np.ptp(seen)


@pytest.mark.thorough
def test_it_learns_acetylacetone(example):
    folder = Path(os.environ.get("GDSL_DATA", "")) / "acac"
    if not folder.exists():
        pytest.skip("GDSL_DATA has no acac")
    of_force, spread = example["main"](
        folder / "train_300K.xyz", folder / "test_MD_300K.xyz", minutes=1, steps=200
    )
    assert of_force < 0.2 and spread < 0.02  # the forces themselves are about 1 eV/Å
