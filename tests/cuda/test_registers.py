"""The library's layers at width 64 keep their rows in registers, forward and backward."""

import os

import numpy as np
import pytest

import gdsl
from gdsl import nn
from gdsl.frontend.api import tracing

WIDTH = 64


def mlp(inputs=WIDTH):
    return nn.Sequential(nn.Linear(inputs, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH))


STATISTICS = ["mean", "min", "max", "std"], ["identity", "amplification"], np.array([2, 3, 5, 1])
# Each layer, and the arguments that follow the graph and `x`.
LAYERS = {
    "GCNConv": (lambda: nn.GCNConv(WIDTH, WIDTH), ""),
    "GATConv": (lambda: nn.GATConv(WIDTH, 8, 8), ""),
    "SAGEConv": (lambda: nn.SAGEConv(WIDTH, WIDTH, "max"), ""),
    "SGConv": (lambda: nn.SGConv(WIDTH, WIDTH, 2), ""),
    "APPNP": (lambda: nn.APPNP(2, 0.1), ""),
    "GCN2Conv": (lambda: nn.GCN2Conv(WIDTH, 0.1, 0.5, 2), "x"),
    "ChebConv": (lambda: nn.ChebConv(WIDTH, WIDTH, 3), ""),
    "GINConv": (lambda: nn.GINConv(mlp()), ""),
    "GINEConv": (lambda: nn.GINEConv(mlp()), "attributes"),
    "EdgeConv": (lambda: nn.EdgeConv(mlp(2 * WIDTH)), ""),
    "PNAConv": (lambda: nn.PNAConv(WIDTH, WIDTH, *STATISTICS), ""),
    "GATv2Conv": (lambda: nn.GATv2Conv(WIDTH, 8, 8), ""),
    "TransformerConv": (lambda: nn.TransformerConv(WIDTH, 8, 8), ""),
    "ResGatedGraphConv": (lambda: nn.ResGatedGraphConv(WIDTH, WIDTH), ""),
    "GatedGraphConv": (lambda: nn.GatedGraphConv(WIDTH, 1), ""),
    "RGCNConv": (lambda: nn.RGCNConv(WIDTH, WIDTH, 3), "kinds"),
    "GMMConv": (lambda: nn.GMMConv(WIDTH, WIDTH, 2, 3), "coordinates"),
}


@gdsl.jit
def gradients(layer, graph, x, *more):
    def loss(layer, x):
        return (layer(graph, x, *more) ** 2).sum()

    return gdsl.grad(loss, (0, 1))(layer, x)


@pytest.mark.parametrize("name", list(LAYERS)[: None if os.environ.get("GDSL_TEST_FULL") else 2])
def test_no_spills_under_auto(compiler, name, graph):
    make, more = LAYERS[name]
    arrays = {
        "x": np.ones((graph.num_nodes, WIDTH), "f4"),
        "attributes": np.ones((graph.num_edges, WIDTH), "f4"),
        "coordinates": np.ones((graph.num_edges, 2), "f4"),
        "kinds": np.zeros(graph.num_edges, int),
    }
    args = make(), graph, arrays["x"], *map(arrays.get, more.split())
    program = tracing.find(gradients, gradients.key, args, {}).compiled.program("cuda")
    steps = [step for part in program.parts() for step in part.executable.steps]
    reports = [r for step in steps for sm in [(8, 0), (9, 0)] for r in step.assembled(sm)]
    assert reports and not any(report.spill_bytes or report.stack_bytes for report in reports)
