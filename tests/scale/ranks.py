"""What the ranks of `test_ring.py` run: `python -m scale.ranks CHECK`. Each asserts for itself."""

import dataclasses
import itertools
import json
import sys
from pathlib import Path

import graphs
import layers
import numpy as np
import pytest
from compiler import oracle

import gdsl
from gdsl import nn
from gdsl.distributed import block, mpi
from gdsl.io import converted
from gdsl.io.dataset import Dataset
from gdsl.runtime.cuda.drivers import driver_for
from gdsl.training import recipes
from gdsl.training.checkpoint import fingerprint
from gdsl.training.checks import checked_features
from gdsl.training.classifiers import TwoLayers
from gdsl.training.encoding import Encoding
from scale import chunking
from scale.chunking import FULL


def shared(device="cpu", **options):
    def run(function, *args):
        with gdsl.distributed.ring(), gdsl.device(device, **options):
            return function(*args)

    return run


def awkward():
    mpi._MOST_ITEMS = 40  # as if messages were too long for one count
    rng = np.random.default_rng(0)
    for name in chunking.AWKWARD if FULL else ["tied", "products", "indexed"]:
        function, args = chunking.awkward_case(name, chunking.lumpy_graph(rng), rng)
        chunking.assert_same(function, args, shared())
        with gdsl.distributed.ring():
            limit = chunking.limit_for(5, "cpu", function, *args)
        chunking.assert_same(function, args, shared(memory_limit=limit))
    for name in ["tied", "gap", "extremes"] if FULL else ["tied"]:  # with more ranks than vertices
        function, args = chunking.awkward_case(name, gdsl.Graph([0, 1, 1], [1, 0, 0]), rng)
        chunking.assert_same(function, args, shared())


def each_layer(device="cpu", *names):
    rng = np.random.default_rng(0)
    for name in names or layers.CASES:
        layer, args = graphs.case(name, chunking.lumpy_graph(rng), rng)
        chunking.assert_same(*chunking.with_gradient(layer, args, rng), shared(device))


def on_gpus():
    """Rank 0 gives MPI its device's memory, as if MPI were CUDA-aware, and rank 1 host memory."""
    ranks, driver, exposed = block._job(), driver_for("cuda-emulated"), []
    ranks.takes_device_memory, expose = ranks.rank == 0, driver.exposed
    driver.exposed = lambda *args: exposed.append(args[-1]) or expose(*args)
    each_layer("cuda-emulated", "gcn")
    rng = np.random.default_rng(0)
    few = gdsl.Graph(*rng.integers(0, 40, (2, 30)), 40)  # so that rows are picked on the device
    for name in ["gcn", "gat"] if FULL else ["gcn"]:
        function, args = chunking.with_gradient(*graphs.case(name, few, rng), rng)
        chunking.assert_same(function, args, shared("cuda-emulated"))
    assert set(exposed) == ({False, True} if ranks.rank == 0 else set())
    with gdsl.distributed.ring():
        limit = chunking.limit_for(4, "cuda-emulated", function, *args)
    chunking.assert_same(function, args, shared("cuda-emulated", memory_limit=limit))


def losses(data, *models):
    """Prints them, for each model."""
    with gdsl.distributed.ring() as ring:
        found = {name: training_losses(name, data) for name in models}
    if ring.rank == 0:
        print(json.dumps(found))


def training_losses(name, data):
    data = gdsl.load_dataset(data)
    recipe = dataclasses.replace(recipes.recipe_for(name, data.name), epochs=10)
    return [epoch.loss for epoch in recipes.trainer_for(recipe, data, 0, 5e-4).run(False).history]


@gdsl.vertex
def projected_sum(v, x, W):
    return sum(x[e.src] @ W for e in v.in_edges)


def traffic():
    """The formula of docs/scale.md, where nearly every row is needed and where few are."""
    rng, vertices, width = np.random.default_rng(0), 30_000, 16
    x, W = np.ones((vertices, 20), "f4"), np.ones((20, width), "f4")
    gradient = gdsl.grad(lambda graph, x, W: np.sin(projected_sum(graph, x, W)).sum(), 2)
    for degree in (1, 12):
        graph = gdsl.Graph(*rng.integers(0, vertices, (2, degree * vertices)), vertices)
        with gdsl.distributed.ring() as ring:
            planned = gdsl.explain(gradient, graph, x, W).streaming.bytes_sent
            before = ring.bytes_sent, ring.bytes_summed
            gradient(graph, x, W)
        assert (ring.bytes_sent - before[0], ring.bytes_summed - before[1]) == (planned, W.nbytes)
        used = 1 - np.exp(-degree / ring.size)
        formula = (1 - 1 / ring.size) * vertices * (used if used < 0.75 else 1) * 2 * width * 4
        assert abs(planned / formula - 1) < 0.03, (planned, formula)


def own_share(folder):
    """Each rank has a copy of the folder in which all but about its share is spoilt."""
    rng, vertices, ranks = np.random.default_rng(0), 300, block._job()
    graph = gdsl.Graph(*rng.integers(0, vertices, (2, 3000)), vertices)
    x, y = rng.random((vertices, 4), "f4"), rng.integers(0, 3, vertices)
    data = Dataset(graph, x, y, train=np.arange(0, vertices, 3))
    converted.write(data, folder := Path(folder, str(ranks.rank)))
    spoilt = ["x", "src", "dst", "in_src", "in_edge", "out_dst", "out_edge"]
    for name in spoilt:
        array = np.load(folder / f"{name}.npy", mmap_mode="r+")
        low, high = (ranks.rank + np.array([-0.1, 1.1])) * len(array) / ranks.size
        array[: max(0, int(low))] = array[int(high) :] = np.nan if name == "x" else -1
        assert np.mean(array >= 0) <= 1.21 / ranks.size

    def trained(data):
        gdsl.seed(0)
        data = Encoding.of(data, standardize=True).applied(data)
        result = gdsl.fit(TwoLayers(nn.GCNConv, 4, 3), data, epochs=2, progress=False)
        return [epoch.loss for epoch in result.history]

    checksum, expected = fingerprint(data), trained(data) if FULL else None
    function, args = chunking.awkward_case("tied", graph.with_self_loops(), rng)
    with gdsl.distributed.ring():
        opened = gdsl.load_dataset(folder)
        looped = opened.graph.with_self_loops()
        assert fingerprint(opened) == checksum and Encoding.of(opened, True).scale is None
        checked_features("x", opened.x, vertices, "vertices")
        if FULL:
            np.testing.assert_allclose(trained(opened), expected, atol=1e-5)
        product = projected_sum(looped, opened.x, W := np.ones((4, 2), "f4"))
    np.testing.assert_allclose(product, oracle.evaluated(projected_sum, args[0], x, W)[0], 1e-5)
    for run in (shared(), shared(memory_limit="60kB")):
        chunking.assert_same(function, args, lambda f, _, *rest, run=run: run(f, looped, *rest))

    np.load(folder / "in_src.npy", mmap_mode="r+")[500] ^= 1  # still a vertex
    with pytest.raises(gdsl.Error, match="other edges by source"), gdsl.distributed.ring():
        function(gdsl.load_dataset(folder).graph.with_self_loops(), *args[1:])


def misuse(kind):
    graph, x, w = gdsl.Graph([0, 1], [1, 0]), np.ones((2, 3)), np.ones(2)
    with gdsl.distributed.ring() as ring:
        chunking.weighted(graph, x, w)
        if kind == "weights":
            projected_sum(graph, x, np.full((3, 8), float(ring.rank)))
        elif kind == "graph":
            chunking.weighted(gdsl.Graph([0, ring.rank], [1, 0]), x, w)
        elif ring.rank == 0:
            chunking.weighted(graph, x, w)
        elif kind == "raises":
            raise ZeroDivisionError("planted in one rank")


if __name__ == "__main__":
    for is_and, words in itertools.groupby(sys.argv[1:], "and".__eq__):  # one job for several
        if not is_and:
            name, *arguments = words
            globals()[name](*arguments)
