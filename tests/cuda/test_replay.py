"""What a training step asks of the GPU, counted on the fake of CuPy."""

import collections

import numpy as np
import pytest

import gdsl
from gdsl import nn
from gdsl.bench import ours, problems
from gdsl.runtime.cuda import recording


def counted(machine, work):
    machine.calls = collections.Counter()
    work()
    return machine.calls


@pytest.mark.parametrize(("model", "launches"), [("gcn", 16), ("gat", 24)])
def test_a_steady_step(machine, model, launches):
    step, (graph, *rest) = ours.training_step("plain", problems.arrays_of("tiny", 1), model)
    args = graph, *map(gdsl.constant, rest)
    with gdsl.device("cuda"):
        step(*args), step(*args)
        calls = counted(machine, lambda: step(*args))
    assert 0 < calls.pop("launch") + calls.pop("product") <= launches
    assert calls == {"allocation": 1, "upload": 1, "wait": 1}


class Net(nn.Module):
    def __init__(self):
        self.first, self.second = nn.GCNConv(6, 8), nn.Linear(8, 3)

    def forward(self, graph, x):
        return self.second(nn.relu(self.first(graph, x)))


@gdsl.jit
def step(model, optimizer, graph, x, y):
    loss = nn.cross_entropy(model(graph, x), y)
    optimizer.minimize(loss)
    return loss


def test_graphs_of_about_one_size_share_a_recording_and_train_as_on_the_cpu(cuda, monkeypatch):
    made, record, runs = [], recording.Recording.__init__, []
    monkeypatch.setattr(recording.Recording, "__init__", lambda *x: made.append(record(*x)))
    for device in ("cpu", cuda):
        gdsl.seed(0)
        model, rng, losses = Net(), np.random.default_rng(0), []
        optimizer = nn.Adam(model.parameters(), lr=0.05)
        for count in (69, 72, 70, 69, 71):
            ring = np.arange(count)
            graph = gdsl.Graph(np.r_[ring, ring], np.r_[np.roll(ring, 1), np.roll(ring, 7)])
            x, y = rng.normal(size=(count, 6)).astype("f4"), rng.integers(0, 3, count)
            with gdsl.device(device):
                losses.append(step(model, optimizer, graph, x, y))
        runs.append([losses, *model.state_dict().values()])
    assert len(made) <= 2 * 2  # the degrees' norms are a program of their own
    for expected, found in zip(*runs):
        np.testing.assert_allclose(found, expected, atol=1e-4)


def test_a_constant_edge_array_is_read_in_the_order_of_each_pass(on_device, graph, rng):
    @gdsl.vertex
    def weighted(v, x, w, pair):
        return sum(w[e] * x[e.src] * pair[e].prod() for e in v.in_edges)

    both = gdsl.value_and_grad(lambda *args: np.sin(weighted(*args)).sum(), 1)
    x = rng.normal(size=(graph.num_nodes, 20))
    for other in (graph, graph.reversed(), graph):
        arrays = rng.normal(size=graph.num_edges), rng.normal(size=(graph.num_edges, 2))
        with gdsl.device("python"):
            expected = both(other, x, *arrays)
        constants = list(map(gdsl.constant, arrays))
        with on_device():
            found = both(other, x, *constants)
        for mine, theirs in zip(found, expected):
            np.testing.assert_allclose(mine, theirs, rtol=1e-9)
