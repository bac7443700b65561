"""`nn.FunctorLayer` against the library's layers, the literal run and finite differences."""

import math
import os
import runpy
from pathlib import Path

import graphs
import numpy as np
import pytest

import gdsl
from gdsl import nn
from gdsl.errors import CompileError, GradientError
from gdsl.frontier import atomic_add, atomic_cas, atomic_max
from gdsl.io.synthetic import community_dataset

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "functor_gcn.py"))
forward, backward = EXAMPLE["forward"], EXAMPLE["backward"]
close = np.testing.assert_allclose


@pytest.fixture
def graph(rng):
    return graphs.plain(rng).with_self_loops()


@pytest.mark.parametrize("rule", [backward, None], ids=["written", "derived"])
def test_graph_sum_and_its_gradient(device, graph, rng, rule):
    x, weights = rng.normal(size=(2, 12, 3))
    degree, matrix = np.bincount(graph.dst), np.zeros((12, 12))
    np.add.at(matrix, (graph.dst, graph.src), (degree[graph.src] * degree[graph.dst]) ** -0.5)
    layer = nn.FunctorLayer(forward, rule)
    close(layer(graph, x), matrix @ x)
    close(gdsl.grad(lambda x: (layer(graph, x) * weights).sum())(x), matrix.T @ weights)


def test_check_grad_rejects_a_missing_square_root(graph, rng):
    def wrong(e, grad, dx):
        atomic_add(dx, e.src, grad[e.dst] / (e.src.in_degree * e.dst.in_degree))

    x = rng.normal(size=(12, 3))
    gdsl.check_grad(nn.FunctorLayer(forward, backward), graph, x)
    with pytest.raises(GradientError, match="`x`"):
        gdsl.check_grad(nn.FunctorLayer(forward, wrong), graph, x)


def weighted(e, x, out, w):
    if w[e] > 0:
        atomic_add(out, e.dst, math.sqrt(w[e]) * x[e.src])


def weighted_backward(e, grad, dx, w):
    if w[e] > 0:
        atomic_add(dx, e.src, math.sqrt(w[e]) * grad[e.dst])


def both_ends(e, x, out, w):
    flow = w[e] * np.tanh(x[e.src] - x[e.dst])
    atomic_add(out, e.dst, flow)
    atomic_add(out, e.src, -flow)


def scattered(e, x, out, w):
    atomic_add(out, ((e.src + e.dst) % 5, e % 2), w[e] * x[e.src].sum())
    atomic_add(out, 0, x[e.dst, :2])


def largest(e, x, out, w):
    atomic_max(out, e.dst, w[e] * x[e.src])


@pytest.mark.parametrize(
    "layer",
    [
        nn.FunctorLayer(weighted, weighted_backward),
        nn.FunctorLayer(both_ends),
        nn.FunctorLayer(scattered, shape=2),
        nn.FunctorLayer(largest),
    ],
    ids=lambda layer: layer.forward_functor.__name__,
)
def test_other_layers(layer, graph, rng):
    x, w = rng.normal(size=(12, 3)), rng.normal(size=graph.num_edges)
    with gdsl.device("python"):
        expected = layer(graph, x, w)
    close(layer(graph, x, w), expected, atol=1e-12)
    gdsl.check_grad(layer, graph, x, w)


def test_a_functor_may_use_parameters_on_a_bipartite_graph(rng):
    class Project(nn.Module):
        def __init__(self):
            self.lin = nn.Linear(3, 2)
            self.layer = nn.FunctorLayer(self.send, shape=2)

        def send(self, e, x, out):
            atomic_add(out, e.dst, self.lin(x[e.src]))

        def forward(self, graph, x):
            return self.layer(graph, x)

    graph, model = gdsl.Graph([0, 4, 4], [1, 0, 1], (5, 2)), Project()
    x = rng.normal(size=(5, 3)).astype(np.float32)
    rows = model.lin(x)
    close(model(graph, x), [rows[4], rows[0] + rows[4]], rtol=1e-5)
    gdsl.check_grad(model, graph, x)


@pytest.mark.parametrize(
    ("functor", "message"),
    [
        (lambda e, x, out: atomic_add(out, e.dst, out[e.src]), "order of the edges"),
        (lambda e, x, out: atomic_add(out, e.dst, atomic_add(out, e.src, 1)), "order of the edges"),
        (lambda e, x, out: atomic_cas(out, e.dst, 0, x[e.src]), "order of the edges"),
        (lambda e, x, out: atomic_add(x, e.dst, 1), "only its third argument"),
        (lambda e, x, out: x[e.src], "never changes `out`"),
    ],
)
def test_refusals(graph, functor, message):
    with pytest.raises(CompileError, match=message):
        nn.FunctorLayer(functor)(graph, np.ones((12, 2)))


def test_pytorch_takes_the_written_gradient(graph):
    torch = pytest.importorskip("torch", reason="needs the torch extra")
    x = torch.ones(12, requires_grad=True)
    layer = nn.FunctorLayer(forward, lambda e, grad, dx: atomic_add(dx, e.src, grad[e.dst]))
    layer(graph, x).sum().backward()
    assert x.grad.tolist() == np.bincount(graph.src).tolist()


def _twins(data):
    models = [
        EXAMPLE["gcn"](data.num_features, data.num_classes, layer)
        for layer in (EXAMPLE["GCNLayer"], nn.GCNConv)
    ]
    models[0].load_state_dict(models[1].state_dict())
    return models


def test_gcn_trains_as_the_librarys_does_with_no_atomics():
    @gdsl.jit
    def step(model, optimizer, graph, x, y, train):
        loss = nn.cross_entropy(model(graph, x)[train], y[train])
        optimizer.minimize(loss)
        return loss

    data, losses = community_dataset(), []
    for model in _twins(data):
        arguments = model, nn.Adam(model.parameters(), lr=0.01), data.graph, data.x, data.y
        gdsl.seed(0)
        losses.append([step(*arguments, data.train) for _ in range(20)])
        assert "functor" not in [k.kind for k in gdsl.explain(step, *arguments, data.train).kernels]
    close(*losses, rtol=1e-3)
    assert losses[0][-1] < 0.7 * losses[0][0]


@pytest.mark.skipif(not os.environ.get("GDSL_DATA"), reason="needs the graphs in GDSL_DATA")
def test_gcn_reaches_the_published_accuracy_on_cora():
    assert EXAMPLE["main"]("cora") > 0.80  # Kipf and Welling report 81.5
