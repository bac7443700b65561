"""What stays on the device, what is refused, and what `explain` says without a GPU."""

import copy
import dataclasses
import gc
import subprocess
import sys

import gpus
import layers
import numpy as np
import pytest
from cases import thorough

import gdsl
from gdsl import nn
from gdsl.errors import DeviceError
from gdsl.io import datasets
from gdsl.runtime.best_device import best_device
from gdsl.runtime.cuda import arrays, drivers
from gdsl.training import recipes


class Net(nn.Module):
    def __init__(self):
        self.first, self.second = nn.GCNConv(6, 8), nn.Linear(8, 3)

    def forward(self, graph, x):
        return self.second(nn.dropout(nn.relu(self.first(graph, x)), 0.5, self.training))


@gdsl.jit
def step(model, optimizer, graph, x, y):
    loss = nn.cross_entropy(model(graph, x), y)
    optimizer.minimize(loss)
    return loss


@pytest.fixture
def training(graph, rng):
    """Makes the arguments of `step`, the same each time."""
    x = gdsl.constant(rng.normal(size=(graph.num_nodes, 6)).astype("f4"))
    y = gdsl.constant(rng.integers(0, 3, graph.num_nodes))

    def make():
        gdsl.seed(0)
        model = Net()
        return model, nn.Adam(model.parameters(), lr=0.05), graph, x, y

    return make


@pytest.fixture
def summed(graph, rng):
    x = rng.normal(size=(graph.num_nodes, 7)).astype("f4")
    return graph, x, rng.normal(size=graph.num_edges).astype("f4")


def test_training_agrees_with_the_cpu_and_may_move_between_them(cuda, training):
    runs = []
    for route in (["cpu"] * 5, [cuda, cuda, "cpu", cuda, "python"]):
        args, losses = training(), []
        for device in route:
            with gdsl.device(device):
                losses.append(step(*args))
        runs.append([losses, *args[0].state_dict().values()])
    for expected, found in zip(*runs):
        np.testing.assert_allclose(found, expected, atol=1e-4)


def test_state_comes_back_when_it_is_read_or_copied(emulated, training):
    model, *rest = training()
    early, before = model.second.weight.value, model.state_dict()
    step(model, *rest)
    with pytest.raises(ValueError, match="read-only"):
        early[...] = 0
    trained = copy.deepcopy(model).state_dict()
    assert all((trained[name] != before[name]).any() for name in before)
    model.load_state_dict({name: 0 * array for name, array in before.items()})
    np.testing.assert_allclose(step(model, *rest), np.log(3), rtol=1e-6)


def test_a_graphs_copy_goes_with_the_graph(emulated, summed):
    _, x, w = summed
    layers.weighted_sum(*summed)
    gc.collect()
    held, other = emulated.used_bytes, gdsl.Graph(summed[0].dst, summed[0].src, len(x))
    layers.weighted_sum(other, x, w)
    assert emulated.used_bytes > held
    del other
    gc.collect()
    assert emulated.used_bytes == held


def test_an_array_that_changed_is_sent_again(cuda, summed):
    with gdsl.device(cuda):
        first = layers.weighted_sum(*summed)
        summed[1][...] *= 2
        np.testing.assert_array_equal(layers.weighted_sum(*summed), 2 * first)


def test_an_index_that_only_a_kernel_can_check(cuda):
    look_up = gdsl.jit(lambda table, at: table[at.astype(np.int64)])
    with gdsl.device(cuda), pytest.raises(gdsl.Error, match="9"):
        look_up(np.ones((3, 4), "f4"), np.array([1, 9], "f4"))


def test_running_out_of_memory_says_how_much_and_changes_nothing(emulated, training):
    model, *rest = training()
    step(model, *rest)
    before = copy.deepcopy(model).state_dict()
    arrays.forget_copies(emulated)
    emulated.limit = emulated.used_bytes + 300
    with pytest.raises(DeviceError, match=r"Out of device memory.*whole call needs [\d,]+ bytes"):
        step(model, *rest)
    np.testing.assert_equal(model.state_dict(), before)


def test_what_was_computed_once_makes_way_when_the_device_is_full(emulated, rng):
    @gdsl.vertex
    def hop(v, x):
        return sum(x[e.src] for e in v.in_edges)

    project = gdsl.jit(lambda graph, x, W: hop(graph, x) @ W)
    x, W = gdsl.constant(rng.normal(size=(50, 64))), rng.normal(size=(64, 64))
    graphs = [gdsl.Graph(*rng.integers(0, 50, (2, 60)), 50) for _ in range(8)]
    emulated.limit = 6 * x.nbytes
    for graph in [*graphs, graphs[0]]:
        expected = np.zeros_like(x)
        np.add.at(expected, graph.dst, x[graph.src])
        np.testing.assert_allclose(project(graph, x, W), expected @ W, atol=1e-9)


def test_planned_memory_is_what_is_used(emulated, rng):
    graph = gdsl.Graph(*rng.integers(0, 300, (2, 900)), 300)
    x = np.ones((300, 7), "f4")
    args = graph, x, gdsl.constant(np.ones(900, "f4"))
    layers.weighted_sum(*args)
    held = emulated.peak_bytes = emulated.used_bytes
    layers.weighted_sum(*args)
    used = emulated.peak_bytes - held - x.nbytes
    assert gdsl.explain(layers.weighted_sum, *args).peak_bytes == used


def test_explain_needs_no_gpu(compiler, graph, monkeypatch):
    monkeypatch.setattr(drivers, "_drivers", None)  # any use of a driver would raise
    given = [np.ones(shape, "f4") for shape in [(14, 12), (12, 64), (8, 8), (8, 8)]]
    *_, kernel = gdsl.explain(layers.gat, graph, *given, device="cuda").kernels
    assert "layers.py" in kernel.source
    assert f".entry {kernel.name}(" in kernel.assembly and "ld.global.nc.v4.f32" in kernel.assembly
    assert kernel.details["registers"] > 0 and kernel.details["spills"] == 0
    shares = kernel.details["busiest_share"]
    assert shares["warp"] == pytest.approx(np.bincount(graph.dst).max() / graph.num_edges, 0.01)
    assert shares["merge_path"] < shares["warp"]


def test_explain_does_not_run_what_is_computed_once(compiler, graph, monkeypatch):
    monkeypatch.setattr(drivers, "_drivers", None)
    x, w = np.ones((14, 6), "f4"), gdsl.constant(np.ones(graph.num_edges, "f4"))
    kernels = gdsl.explain(nn.GCNConv(6, 4), graph, x, w, device="cuda").kernels
    assert any(kernel.once for kernel in kernels)


def test_profile_times_each_kernel(cuda, summed):
    with gdsl.device(cuda):
        assert [k.seconds > 0 for k in gdsl.profile(layers.weighted_sum, *summed).kernels] == [True]


def test_with_no_gpu_cuda_is_refused_and_never_chosen(summed, monkeypatch):
    monkeypatch.setattr(drivers, "_drivers", {})
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.delenv("GDSL_DEVICE", raising=False)
    with gdsl.device("cuda"), pytest.raises(DeviceError, match=r"gdsl\[cuda\]"):
        layers.weighted_sum(*summed)
    assert best_device() == "cpu"


@pytest.mark.gpu
@pytest.mark.parametrize("library", ["cupy", "torch"])
def test_real_gpu_arrays_come_back_as_they_went_in(library, summed):
    if gpus.IS_FAKE:
        pytest.skip("the fake's arrays have no strides")
    module, (graph, x, w) = pytest.importorskip(library), summed
    if library == "torch" and not module.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    given = module.asarray(x) if library == "cupy" else module.from_numpy(x).cuda()
    result = layers.weighted_sum(graph, given[:, 1:], w)
    assert type(result) is type(given)
    np.testing.assert_allclose(result.tolist(), layers.weighted_sum(graph, x[:, 1:], w), atol=1e-5)


def test_the_cpu_needs_nothing_from_cuda():
    code = """
import sys, numpy as np, gdsl
gdsl.jit(lambda x: x + 1)(np.ones(3))
assert not {"cupy", "numba_cuda", "gdsl.runtime.cuda"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("model", ["gcn", thorough("gat")])
def test_cora_gives_the_cpus_losses(cuda, model):
    if datasets.local_folder("cora") is None:
        pytest.skip("GDSL_DATA does not hold cora")
    recipe, losses = dataclasses.replace(recipes.recipe_for(model, "cora"), epochs=3), []
    for device in ("cpu", cuda):
        with gdsl.device(device):
            history = recipes.train(recipe, gdsl.load_dataset("cora"), 0).result.history
        losses.append([(epoch.loss, epoch.val_loss) for epoch in history])
    np.testing.assert_allclose(*losses, rtol=0, atol=1e-4)
