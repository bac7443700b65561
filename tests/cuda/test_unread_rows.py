"""Rows that nothing reads are skipped on CUDA, against the trace as NumPy evaluates it."""

import numpy as np
import pytest
from nn.test_pruning import READS, WIDTH, chain, leaves, three_layers

import gdsl
from gdsl import nn
from gdsl.errors import DataError
from gdsl.graph import gpu_subsets
from gdsl.graph.gpu_arrays import GpuArray, OutOfMemory, fetched
from gdsl.runtime import pruning


@pytest.fixture
def chosen(monkeypatch):
    """What each pruned call adds to its binding. No call is too small."""
    added, run = [], pruning.Choice.run
    monkeypatch.setattr(pruning, "LEAST_ROWS", 0)
    monkeypatch.setattr(pruning, "LEAST_ROWS_FOR_NEW_IDS", 0)
    monkeypatch.setattr(pruning.Choice, "run", lambda x, to: added.append(x.added) or run(x, to))
    return added


def edges_kept(added):
    return sorted(size for space, size in added.sizes.items() if space.edges)


def is_on_gpu(added):
    return {type(array) for array in added.arrays.values()} == {GpuArray}


def assert_agrees(step, given, on_host, device="cuda"):
    results = []
    for name, args in ((device, given), ("python", on_host)):
        gdsl.seed(0)
        with gdsl.device(name):
            results.append(list(map(fetched, leaves(step(*args)))))
    for mine, theirs in zip(*results, strict=True):
        np.testing.assert_allclose(mine, theirs, rtol=1e-9, atol=1e-9)


def moved(cupy, graph):
    return gdsl.Graph(cupy.asarray(graph.src), cupy.asarray(graph.dst), graph.num_nodes)


@gdsl.value_and_grad
def step(model, graph, x, ids):
    return np.sin(model(graph, x)[ids]).sum()


@pytest.mark.parametrize("kind", [nn.GCNConv, nn.GATConv])
def test_only_the_edges_into_the_named_rows_are_visited(cuda, kind, rng, chosen):
    graph, x = gdsl.Graph(*rng.integers(0, 40, (2, 300)), 40), rng.normal(size=(40, 6))
    layer = kind(6, 4).astype("float64")
    for ids in (gdsl.constant([3, 3, 20]), np.array([7, 1, 39]), np.array([-2])):
        assert_agrees(step, args := (layer, graph, x, ids), args, cuda)
        count = np.isin(graph.with_self_loops().dst, ids % 40).sum()
        assert edges_kept(chosen.pop()) == [count]
        with gdsl.device(cuda):
            kernels = gdsl.explain(step, *args).kernels
        assert max(k.loads["auto"].sum() for k in kernels if k.loads and not k.once) == count


@pytest.mark.parametrize("there", ["graph", "ids", "graph and ids", "nothing"])
def test_the_gpu_chooses_rows_wherever_the_ids_lie(cupy, there, rng, chosen):
    graph, model, x = chain(60), three_layers(), rng.normal(size=(60, WIDTH))
    given = moved(cupy, graph) if "graph" in there else graph
    place = cupy.asarray if "ids" in there else np.array
    ids = place(np.array([0]))
    for new, edges in ((0, [2, 6, 14]), (59, [0, 0, 0]), (1, [2, 6, 14])):  # 59 has no in-edges
        ids[...] = place(np.array([new]))
        assert_agrees(step, (model, given, x, ids), (model, graph, x, np.array([new])))
        assert is_on_gpu(chosen[-1]) and edges_kept(chosen.pop()) == edges


@pytest.mark.parametrize(
    "name",
    [
        name
        if name in ("chosen edge", "rows of ids")
        else pytest.param(name, marks=pytest.mark.thorough)
        for name in READS
    ],
)
def test_other_ways_to_read_some_rows(cupy, name, rng, chosen):
    graph, read = gdsl.Graph(*rng.integers(80, size=(2, 120)), 80), READS[name]
    layer, x = nn.SAGEConv(WIDTH, WIDTH, "max").astype("float64"), rng.normal(size=(80, WIDTH))
    both = gdsl.value_and_grad(lambda layer, g, x, a, b: read(g, layer(g, x), a, b), (0, 2))
    ids = rng.integers(80, size=(2, 5))
    there = layer, moved(cupy, graph), x, *map(cupy.asarray, ids)
    assert_agrees(both, there, (layer, graph, x, *ids))
    pruned = [added for added in chosen if added.arrays]
    assert all(map(is_on_gpu, pruned)) and bool(pruned) == (name != "all rows too")


def test_only_counts_come_to_the_host_and_the_same_ids_reuse_the_choice(machine, rng, chosen):
    model, copies = nn.GCNConv(WIDTH, WIDTH), []
    forward = gdsl.jit(lambda graph, x, ids: model(graph, x)[ids].sum())
    gradient = gdsl.grad(forward, 1)
    assert pruning.cupy_works(0)
    for count in (60, 200):
        x, ids = map(machine.asarray, (np.ones((count, WIDTH), "f4"), np.arange(count // 10)))
        machine.copied_out.clear()
        gradient(graph := moved(machine.cupy, chain(count)), x, ids)
        copies.append(list(machine.copied_out))
        gradient(graph, x, ids)
        assert chosen[-1] is chosen[-2]
    assert copies[0] == copies[1] and max(copies[0]) <= 16


def test_a_small_call_prunes_only_for_constant_ids(cupy, rng, chosen, monkeypatch):
    monkeypatch.setattr(pruning, "LEAST_ROWS_FOR_NEW_IDS", 100)
    layer, ids = nn.SAGEConv(WIDTH, WIDTH).astype("float64"), np.array([3])
    for count, given, is_pruned in ((60, ids, 0), (60, gdsl.constant([3]), 1), (100, ids, 1)):
        graph, x = chain(count), rng.normal(size=(count, WIDTH))
        assert_agrees(step, (layer, moved(cupy, graph), x, given), (layer, graph, x, ids))
        assert len(chosen) == is_pruned and all(map(is_on_gpu, chosen))
        chosen.clear()


def test_a_wrong_id_raises_and_without_room_the_whole_program_runs(cupy, rng, chosen, monkeypatch):
    args = nn.SAGEConv(WIDTH, WIDTH).astype("float64"), chain(60), rng.normal(size=(60, WIDTH))
    with pytest.raises(DataError, match="60"):
        step(*args, cupy.asarray(np.array([3, 60])))

    def refuse(*_):
        raise OutOfMemory("Out of device memory")

    monkeypatch.setattr(gpu_subsets, "preimage", refuse)
    assert_agrees(step, (*args, cupy.asarray(np.array([3]))), (*args, np.array([3])))
    assert not chosen
