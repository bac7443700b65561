import numpy as np
import pytest

import gdsl
from gdsl.graph.generators import community_graph, skewed_graph


@pytest.mark.parametrize(
    "make",
    [
        lambda seed: community_graph(500, 7, seed=seed)[0],
        lambda seed: skewed_graph(500, 4000, seed=seed),
    ],
)
def test_graphs_are_seeded_simple_and_symmetric(make):
    first, again, other = (list(zip(g.src, g.dst)) for g in map(make, (1, 1, 2)))
    assert first == again and first != other
    assert len(set(first)) == len(first)
    assert all(src != dst for src, dst in first)
    assert set(first) == {pair[::-1] for pair in first}


@pytest.mark.parametrize("mixing", [0.0, 0.3])
def test_edges_stay_in_their_community(mixing):
    graph, community = community_graph(3001, 6, degree=10, mixing=mixing)
    assert set(np.bincount(community)) == {500, 501}
    assert graph.num_edges / graph.num_nodes == pytest.approx(10, rel=0.03)
    crossing = np.mean(community[graph.src] != community[graph.dst])
    assert crossing == pytest.approx(mixing * 5 / 6, rel=0.05)


def test_hubs_exist_and_are_scattered():
    graph = skewed_graph(10_000, 100_000)
    degree = np.bincount(graph.dst, minlength=10_000)
    assert graph.num_edges == 100_000
    assert degree.max() > 50 * degree.mean()
    assert 4000 < np.argsort(degree)[-200:].mean() < 6000


@pytest.mark.parametrize(("vertices", "edges"), [(0, 0), (5, 0), (20, 190)])
def test_the_sparsest_and_densest_skewed_graphs(vertices, edges):
    graph = skewed_graph(vertices, edges, skew=1)
    assert (graph.num_nodes, graph.num_edges) == (vertices, edges // 2 * 2)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: community_graph(5, 6), "`communities` is 6"),
        (lambda: community_graph(50, 2, mixing=2), "`mixing` is 2"),
        (lambda: community_graph(50, 2, degree=-1), "`degree` is -1"),
        (lambda: skewed_graph(5, 100), "`num_edges` is 100"),
        (lambda: skewed_graph(50, 100, skew=9), "`skew` is 9"),
        (lambda: skewed_graph(50, 100, seed=-1), "`seed` is -1"),
    ],
)
def test_bad_arguments_are_named(make, message):
    with pytest.raises(gdsl.Error, match=message):
        make()
