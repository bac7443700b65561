"""Calls under a memory limit give what they give without one, and keep to the limit."""

import gc
import math
import os
import resource
import signal
import tempfile

import gpus
import graphs
import layers
import numpy as np
import pytest
from compiler import oracle

import gdsl
from gdsl import nn
from gdsl.runtime.cuda import EmulatedDriver, drivers
from gdsl.runtime.cuda.driver import Product
from gdsl.streaming.grid import Grid
from gdsl.streaming.recycler import Recycler
from scale import chunking
from scale.chunking import FULL, limit_for, lumpy_graph

SAMPLE = {"cpu": ["gat", "pna", "attention_weight", "typed_sum"], "cuda-emulated": ["gcn"]}


@pytest.fixture
def emulator(monkeypatch):
    gpus.require_compiler()
    monkeypatch.setitem(drivers._drivers, "cuda-emulated", driver := EmulatedDriver())
    return driver


def streamed(device, request, side=4):
    """Runs a function on a grid. The emulator's allocator refuses to go past the limit."""
    driver = request.getfixturevalue("emulator") if device == "cuda-emulated" else None

    def run(function, *args):
        limit = limit_for(side, device, function, *args)
        with gdsl.device(device, memory_limit=limit):
            results = function(*args)
        assert driver is None or 0 < driver.peak_bytes <= limit
        return results

    return run


@pytest.mark.parametrize(
    ("device", "name"),
    [(device, name) for device in SAMPLE for name in (layers.CASES if FULL else SAMPLE[device])]
    + [pytest.param("cuda", name, marks=pytest.mark.gpu) for name in SAMPLE["cpu"]],
)
def test_a_layer_on_a_grid_has_its_values_and_gradients(device, name, rng, request):
    # On 40 vertices, the weights of `sage` take so much that no limit asks for a grid this fine.
    layer, args = graphs.case(name, lumpy_graph(rng, 80 if name == "sage" else 40), rng)
    chunking.assert_same(*chunking.with_gradient(layer, args, rng), streamed(device, request))


@pytest.mark.parametrize(
    ("device", "name"),
    [("cpu", name) for name in chunking.AWKWARD]
    + [("cuda-emulated", name) for name in (chunking.AWKWARD if FULL else ["heaviest"])],
)
def test_ids_and_indices_mean_the_same_on_a_grid(device, name, rng, request):
    function, args = chunking.awkward_case(name, lumpy_graph(rng), rng)
    chunking.assert_same(function, args, streamed(device, request))


class Normed(nn.Module):
    def __init__(self):
        self.first, self.norm, self.second = nn.GCNConv(6, 8), nn.BatchNorm(8), nn.GCNConv(8, 3)

    def forward(self, graph, x):
        x = nn.relu(self.norm(self.first(graph, x)))
        return self.second(graph, nn.dropout(x, 0.5, self.training))


@gdsl.jit
def step(model, optimizer, graph, x, y, train):
    loss = nn.cross_entropy(model(graph, x)[train], y[train])
    optimizer.minimize(loss)
    return loss


def training(vertices=200):
    gdsl.seed(0)
    rng, model = np.random.default_rng(0), Normed()
    x, y = rng.normal(size=(vertices, 6)).astype("f4"), rng.integers(0, 3, vertices)
    data = lumpy_graph(rng, vertices), x, y, rng.permutation(vertices)[: vertices // 3]
    return model, nn.SGD(model.parameters(), lr=0.1, momentum=0.5), *data


def test_training_matches_step_for_step_as_the_arguments_change():
    def trained(limit):
        args = model, _, _, x, _, train = training()
        with gdsl.device("cpu", memory_limit=limit):
            losses = []
            for _ in range(4):
                losses.append(step(*args))
                x *= 1.5
                train[:] = 199 - train
        return {"losses": losses, **model.state_dict()}

    whole, cut = trained(None), trained(limit_for(4, "cpu", step, *training()))
    for name in whole:
        np.testing.assert_allclose(cut[name], whole[name], atol=1e-5, err_msg=name)


def test_work_on_constants_is_done_once_and_is_never_stale(rng):
    twice = gdsl.jit(lambda graph, x, w, k, y: chunking.weighted(graph, k * x, w) * y)
    graph = lumpy_graph(rng)
    x, w = gdsl.constant(rng.normal(size=(40, 3))), gdsl.constant(rng.normal(size=160))
    y, limit = np.ones((40, 3)), limit_for(2, "cpu", twice, graph, x, w, 1.0, np.ones((40, 3)))
    for args in [(graph, x, w, 1.0), (graph, x, w, 1.0), (graph, x, w, 3.0)]:
        for each in (args, (lumpy_graph(rng), *args[1:])):
            with gdsl.device("cpu", memory_limit=limit):
                actual = twice(*each, y)
                assert any(kernel.once for kernel in gdsl.explain(twice, *each, y).kernels)
            oracle.assert_close(actual, oracle.evaluated(twice, *each, y)[0])


def test_a_limit_that_is_too_small_names_one_that_works(rng):
    layer, args = graphs.case("weighted_sum", lumpy_graph(rng), rng)
    least = chunking.minimum("cpu", layer, *args)
    refused = pytest.raises(gdsl.Error, match=f"minimum for this call is {least:,} bytes")
    with gdsl.device("cpu", memory_limit=least - 4), refused:
        layer(*args)
    with gdsl.device("cpu", memory_limit=least):
        oracle.assert_close(layer(*args), oracle.evaluated(layer, *args)[0])


@pytest.mark.parametrize("limit", [0, -1, "lots", "12 apples", True, float("nan"), "1e9MB"])
def test_a_limit_must_be_a_size(limit):
    with pytest.raises(gdsl.Error, match="memory_limit"):
        gdsl.device("cpu", memory_limit=limit)


def test_explain_shows_the_grid_and_the_bytes_that_move():
    vertices = np.arange(4000)
    chain = gdsl.Graph(vertices[:-1], vertices[1:])
    args = chain, np.ones((4000, 41)), np.ones(3999)
    limit = limit_for(4, "cpu", layers.weighted_sum, *args)
    with gdsl.device("cpu", memory_limit=limit):
        explanation = gdsl.explain(layers.weighted_sum, *args)
        with pytest.raises(gdsl.Error, match="runs in chunks"):
            gdsl.profile(layers.weighted_sum, *args)
    (grid,), moved = explanation.streaming.grids, explanation.streaming.bytes_moved
    side = grid.shape[0]
    assert f"{side} × {side} grid, {2 * side - 1} chunks" in repr(explanation)  # none is empty
    # Each row is read once and written once, since a chunk with one edge takes one row.
    assert 2 * args[1].nbytes < moved < 2.2 * args[1].nbytes
    with gdsl.device("cpu", memory_limit="1GB"):
        assert gdsl.explain(layers.weighted_sum, *args).streaming is None


def test_a_full_disk_is_explained_and_leaves_nothing(tmp_path, monkeypatch):
    args = model, *_ = training()
    limit = limit_for(4, "cpu", step, *training())
    with gdsl.device("cpu", memory_limit=limit):
        step(*training())  # so that no kernel has to be written to the cache
        before = model.state_dict()
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
        sizes = resource.getrlimit(resource.RLIMIT_FSIZE)
        handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (15_000, sizes[1]))
        try:
            with pytest.raises(gdsl.Error, match=f"Cannot keep chunks in {tmp_path}.*TMPDIR"):
                step(*args)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, sizes)
            signal.signal(signal.SIGXFSZ, handler)
        assert not list(tmp_path.iterdir())
        np.testing.assert_equal(model.state_dict(), before)
        assert np.isfinite(step(*args))


@pytest.mark.skipif(not os.path.isdir("/dev/fd"), reason="open files cannot be listed")
def test_the_files_of_a_graph_are_closed_when_it_dies():
    limit = limit_for(4, "cpu", step, *training())

    def open_files_after(graphs):
        with gdsl.device("cpu", memory_limit=limit):
            for _ in range(graphs):
                step(*training())
        gc.collect()
        return len(os.listdir("/dev/fd"))

    assert open_files_after(1) == open_files_after(3)


def test_on_a_gpu_the_next_rows_are_copied_beside_the_kernels(emulator, rng):
    layer, args = graphs.case("weighted_sum", lumpy_graph(rng, 120), rng)
    limit = limit_for(4, "cuda-emulated", layer, *args)
    with gdsl.device("cuda-emulated", memory_limit=limit):
        oracle.assert_close(layer(*args), oracle.evaluated(layer, *args)[0])
    assert emulator.overlapped_bytes > args[1].nbytes and emulator.peak_bytes <= limit


def test_the_emulator_refuses_copies_that_could_race_on_a_gpu():
    driver, rows = EmulatedDriver(), np.ones(2, "f4")
    pinned = driver.pinned(8)
    pinned[:] = rows.view(np.uint8)
    x, out, early = driver.allocate(8), driver.allocate(4), driver.mark()
    with pytest.raises(gdsl.Error, match="pinned"):
        driver.start_copy_in(x, rows, early)
    wait = driver.start_copy_in(x, pinned, early)
    product = Product(False, False, np.dtype("f4"), False, 0), [out, x, x, 1, 2, 1]
    with pytest.raises(gdsl.Error, match="Unwritten memory"):
        driver.run_once(*product)
    with pytest.raises(gdsl.Error, match="still writing"):
        driver.free(x)
    wait()
    driver.run_once(*product)
    with pytest.raises(gdsl.Error, match="earlier use"):
        driver.start_copy_in(driver.allocate(8), pinned, early)
    with pytest.raises(gdsl.Error, match="may still be running"):
        driver.exposed(out, 4, None, written=False)
    assert driver.copy_out(out, 1, "f4") == 2


def test_recycled_memory_is_lent_once_at_a_time_and_a_steady_call_needs_no_more(rng):
    fresh = []
    recycler = Recycler(lambda size: fresh.append(size) or np.empty(size, np.uint8), math.inf)
    script = list(zip(rng.integers(0, 8, 200), rng.integers(1, 999, 200)))
    for _ in range(2):
        recycler.grow()
        fresh.clear()
        views = {}
        for slot, size in script:
            views[slot] = recycler.take(size)[::-1]  # only a view keeps the loan
            views[slot][:] = slot
            assert all((view == key).all() for key, view in views.items())
    assert not fresh


def test_edges_into_rows_that_the_loss_does_not_read_are_left_out(rng, monkeypatch):
    gradient = gdsl.value_and_grad(
        lambda graph, x, w, ids: np.sin(chunking.weighted(graph, x, w)[ids]).sum(), 1
    )
    graph, ids = lumpy_graph(rng), np.array([20, 3, 3, 39])
    args = graph, rng.normal(size=(40, 3)), rng.normal(size=160), ids
    visited, chunk = [], Grid.chunk

    def counted(grid, *which):
        found = chunk(grid, *which)
        visited.append(found.grouping.start[-1] * (grid.bounds[-1] == graph.num_edges))
        return found

    monkeypatch.setattr(Grid, "chunk", counted)
    with gdsl.device("cpu", memory_limit=limit_for(3, "cpu", gradient, *args)):
        for ids[1] in (3, 7):
            visited.clear()
            chunking.assert_same(gradient, args, lambda function, *args: function(*args))
            assert sum(visited) == 2 * np.isin(graph.dst, ids).sum()


def test_a_gpu_that_is_too_small_streams_by_itself(emulator, rng):
    layer, args = graphs.case("weighted_sum", lumpy_graph(rng, 120), rng)
    with gdsl.device("cuda-emulated"):
        emulator.limit = args[1].nbytes + gdsl.explain(layer, *args).peak_bytes // 2
        oracle.assert_close(layer(*args), oracle.evaluated(layer, *args)[0])
        assert gdsl.explain(layer, *args).streaming.limit <= emulator.limit
        emulator.limit *= 100  # as when another library has freed what it held
        oracle.assert_close(layer(*args), oracle.evaluated(layer, *args)[0])
        assert gdsl.explain(layer, *args).streaming is None
