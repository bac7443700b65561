"""The example algorithms against SciPy and NetworkX."""

import os
import runpy
import sys
from pathlib import Path

import networkx as nx
import numpy as np
import pytest
import scipy.io
import scipy.sparse
from scipy.sparse import csgraph

import gdsl
from gdsl.graph.generators import skewed_graph

ROOT = Path(__file__).parents[2]
NAMES = ("bfs", "shortest_paths", "pagerank", "connected_components")
EXAMPLES = {name: runpy.run_path(str(ROOT / "examples" / f"{name}.py")) for name in NAMES}
bfs, shortest_paths, pagerank, connected_components = (EXAMPLES[name][name] for name in NAMES)


def check_all_four(graph, tolerance=1e-10):
    """`graph` has no repeated edge, which SciPy would sum."""
    size, w = graph.num_nodes, np.random.default_rng(0).uniform(1, 10, graph.num_edges)
    matrix = scipy.sparse.csr_matrix((w, (graph.src, graph.dst)), (size, size))
    for source in (np.bincount(graph.src).argmax(), graph.dst[-1]):
        hops = csgraph.shortest_path(matrix, unweighted=True, indices=source)
        np.testing.assert_array_equal(bfs(graph, source), np.where(np.isinf(hops), -1, hops))
        expected = csgraph.dijkstra(matrix, indices=source)
        np.testing.assert_allclose(shortest_paths(graph, w, source), expected, rtol=1e-12)
    labels = csgraph.connected_components(matrix, directed=False)[1]
    lowest = np.unique(labels, return_index=True)[1]
    np.testing.assert_array_equal(connected_components(graph), lowest[labels])
    peer = nx.from_scipy_sparse_array(matrix, create_using=nx.DiGraph)
    ranks = nx.pagerank(peer, weight=None, tol=1e-15, max_iter=1000)
    found = pagerank(graph, tolerance=tolerance)
    assert np.abs(found - [ranks[v] for v in range(size)]).sum() < 10 * tolerance


def test_every_mapping(mapping):
    both_ways = skewed_graph(40, 120, skew=1)
    check_all_four(gdsl.Graph(both_ways.src[:90], both_ways.dst[:90], 43), tolerance=1e-4)


def test_literal_run():
    with gdsl.device("python"):
        check_all_four(skewed_graph(30, 60))


def test_many_threads(monkeypatch):
    monkeypatch.setenv("GDSL_NUM_THREADS", "3")
    check_all_four(skewed_graph(10_000, 60_000, skew=0.9))


def _real_edges(name):
    path = Path(os.environ["GDSL_DATA"], name)
    if not path.suffix:
        graph = gdsl.load_dataset(name).graph
        return np.stack([graph.src, graph.dst], axis=1)
    if not path.exists():
        pytest.skip(f"GDSL_DATA has no {name}")
    if path.suffix == ".mtx":
        return np.stack(scipy.io.mmread(path, spmatrix=False).nonzero(), axis=1)
    comma, header = "," if ".csv" in name else None, int(name.endswith(".csv"))
    return np.loadtxt(path, int, delimiter=comma, skiprows=header, usecols=(0, 1))


@pytest.mark.skipif(not os.environ.get("GDSL_DATA"), reason="needs the graphs in GDSL_DATA")
@pytest.mark.parametrize(
    "name",
    """cora citeseer pubmed snap/as20graph.txt snap/Wiki-Vote.txt collegemsg/CollegeMsg.txt
    bitcoin/soc-sign-bitcoinotc.csv.gz bitcoin/soc-sign-bitcoinalpha.csv.gz
    twitch-ptbr/PTBR_edges.csv matrix-market/karate.mtx matrix-market/Erdos971.mtx
    matrix-market/GD98_a.mtx matrix-market/west0067.mtx""".split(),
)
def test_real_graphs(name):
    edges = np.random.default_rng(0).permutation(np.unique(_real_edges(name), axis=0))
    check_all_four(gdsl.Graph(*edges.T))


def test_negative_weights():
    graph = gdsl.Graph([0, 0, 2, 1], [1, 2, 1, 2])
    assert list(shortest_paths(graph, np.array([1.0, 3, -4, 5]), 0)) == [0, -1, 3]
    with pytest.raises(ValueError, match="negative"):
        shortest_paths(graph, np.array([1.0, 3, -4, 2]), 0)


@pytest.mark.parametrize("name", NAMES)
def test_examples_run(name):
    assert len(EXAMPLES[name]["main"](500)) == 500


def test_benchmark_runs(monkeypatch, capsys):
    options = "--edges 4000 --repeats 1 --dataset synthetic --epochs 3"
    monkeypatch.setattr(sys, "argv", ["frontier.py", *options.split()])
    runpy.run_path(str(ROOT / "benchmarks" / "frontier.py"), run_name="__main__")
    assert capsys.readouterr().out.count("×") == 4
