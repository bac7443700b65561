"""Each example runs at a small size, and learns."""

import runpy
from pathlib import Path

EXAMPLES = Path(__file__).parent.parent / "examples"


def run(name, **sizes):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))["main"](**sizes)


def test_first_layer():
    assert run("first_layer", vertices=600, epochs=60) > 0.8  # chance is 0.25


def test_new_attention():
    results = run("new_attention", vertices=500, epochs=150, seeds=2)
    # Without attention, the commonest class among the neighbours is right half the time.
    assert min(results["distance"]) > 0.8 and min(results["GATv2"]) > 0.6
    assert len(set(results["distance"])) == 2


def test_schnet():
    of_energy, of_force = run("schnet", steps=300, depth=1)
    assert of_energy < 0.1 and of_force < 0.1


def test_lightgcn():
    assert run("lightgcn", users=300, steps=60) > 0.8  # chance is 0.1


def test_two_vertex_types():
    assert run("two_vertex_types", authors=300, epochs=40) > 0.85  # chance is a third


def test_dgcnn():
    assert run("dgcnn", steps=100, points=96, widths=(16, 16)) > 0.8  # chance is 0.25
