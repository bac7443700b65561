"""A short run of the random programs. `fuzz.py` says how to make a long one."""

import numpy as np
import pytest
from cases import with_thorough

import gdsl
from compiler import fuzz, oracle
from gdsl.ir import elementwise as ew
from gdsl.passes import pipeline


@pytest.mark.parametrize("seed", with_thorough(range(36), {5, 8}))
def test_every_level_agrees(seed, tmp_path):
    fuzz.check(seed, tmp_path, "cpu" if seed < 10 else None)


def test_a_wrong_rule_is_found(tmp_path, monkeypatch):
    def wrong(node):
        return ew.add(*node.args) if node.op is ew.subtract else None

    monkeypatch.setitem(pipeline.AFTER_GRADIENTS, "planted", (wrong,))
    with pytest.raises(AssertionError, match="after planted"):
        for seed in range(10):
            fuzz.check(seed, tmp_path)


def test_the_gradient_of_a_custom_reduction_on_a_graph_with_no_vertices():
    @gdsl.vertex
    def product(v, x):
        return gdsl.reduce(lambda a, b: a + b + a * b * x[v], (x[e.src] for e in v.in_edges), 0)

    gradient = gdsl.grad(lambda x, graph: product(graph, x).sum())
    (found,) = oracle.evaluated(gradient, np.ones((0, 3)), gdsl.Graph([], [], 0))
    assert found.shape == (0, 3)
