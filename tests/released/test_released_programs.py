"""The release's examples and the programs of its manual still run, and give what they gave."""

import os
import runpy
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse
from scipy.sparse import csgraph

import gdsl

HERE = Path(__file__).parent
EXTRAS = {
    "cuda": ("numba_cuda", "cuda-compiler"),
    "data": ("pyarrow", "tables"),
    "torch": ("torch_geometric", "peers"),
}


def example(name):
    return runpy.run_path(str(HERE / "examples" / f"{name}.py"))


@pytest.mark.parametrize("page", sorted(path.stem for path in (HERE / "manual").glob("*.py")))
def test_manual(page, tmp_path, monkeypatch):
    if page in EXTRAS:
        module, extra = EXTRAS[page]
        pytest.importorskip(module, reason=f"needs the {extra} extra")
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("GDSL_DATA", raising=False)
    gdsl.seed(0)
    runpy.run_path(str(HERE / "manual" / f"{page}.py"))


def test_first_layer():
    assert example("first_layer")["main"](vertices=600, epochs=60) > 0.8


def test_new_attention():
    results = example("new_attention")["main"](vertices=500, epochs=150, seeds=1)
    assert min(results["distance"]) > 0.8 and min(results["GATv2"]) > 0.6


def test_schnet():
    of_energy, of_force = example("schnet")["main"](steps=300, depth=1)
    assert of_energy < 0.1 and of_force < 0.1


def test_lightgcn():
    assert example("lightgcn")["main"](users=300, steps=60) > 0.8


def test_two_vertex_types():
    assert example("two_vertex_types")["main"](authors=300, epochs=40) > 0.85


def test_functor_gcn():
    assert example("functor_gcn")["main"](epochs=50) > 0.7


def test_patched_pyg():
    pytest.importorskip("torch_geometric", reason="needs the peers extra")
    folder = os.environ.get("GDSL_DATA")
    if not folder or not any(Path(folder).glob("planetoid/ind.cora.*")):
        pytest.skip("GDSL_DATA does not hold planetoid/ind.cora.*")
    try:
        assert example("patched_pyg")["main"](epochs=30) > 0.5
    finally:
        gdsl.torch.unpatch()


@pytest.fixture
def weighted():
    """A graph, its weights, and the same as a matrix."""
    matrix = scipy.sparse.random(300, 300, 0.005, "coo", random_state=0)
    return gdsl.Graph(matrix.row, matrix.col, 300), matrix.data, matrix.tocsr()


def test_bfs(weighted):
    graph, _, matrix = weighted
    source = np.bincount(graph.src).argmax()
    hops = csgraph.shortest_path(matrix, unweighted=True, indices=source)
    assert np.array_equal(example("bfs")["bfs"](graph, source), np.where(np.isinf(hops), -1, hops))


def test_shortest_paths(weighted):
    graph, w, matrix = weighted
    source = np.bincount(graph.src).argmax()
    found = example("shortest_paths")["shortest_paths"](graph, w, source)
    np.testing.assert_allclose(found, csgraph.dijkstra(matrix, indices=source), rtol=1e-12)


def test_connected_components(weighted):
    graph, _, matrix = weighted
    labels = csgraph.connected_components(matrix, directed=False)[1]
    found = example("connected_components")["connected_components"](graph)
    assert np.array_equal(found, np.unique(labels, return_index=True)[1][labels])


def test_pagerank(weighted):
    graph, _, matrix = weighted
    links = (matrix.toarray() > 0) * 1.0
    links[links.sum(1) == 0] = 1
    moves = 0.85 * links / links.sum(1, keepdims=True)
    expected = np.linalg.solve(np.eye(300) - moves.T, np.full(300, 0.15 / 300))
    np.testing.assert_allclose(example("pagerank")["pagerank"](graph), expected, atol=1e-9)
