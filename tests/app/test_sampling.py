"""Batches cut from a collection, neighbour sampling and negative edges."""

import collections
import dataclasses
import itertools

import numpy as np
import pytest
import scipy.stats

import gdsl
from gdsl import nn
from gdsl.graph.batching import Collection
from gdsl.graph.generators import skewed_graph
from gdsl.training.loop import Schedule, Trainer
from gdsl.training.task import NodeTask, Options, train_step


def pairs(graph):
    return list(zip(graph.src.tolist(), graph.dst.tolist()))


def is_uniform(counts):
    return scipy.stats.chisquare(list(counts)).pvalue > 1e-4


def test_c3_empty_graphs_keep_their_rows_in_a_batch():
    collection = Collection(gdsl.Graph([0], [1], 3), [0, 0, 2], 4)
    x = np.array([3, 5, 7], "f4")
    for ids, sums in (([0, 1, 2, 3], [8, 0, 7, 0]), ([3, 2, 0, 0, 1], [0, 7, 8, 8, 0]), ([], [])):
        batch, node_ids, _ = collection.take(ids)
        assert nn.readout(batch, x[node_ids]).tolist() == sums


def test_a_collection_in_any_order_gives_the_graphs_that_it_holds():
    rng = np.random.default_rng(0)
    members = [gdsl.Graph(*rng.integers(n, size=(2, 2 * n)), n) for n in rng.integers(1, 9, 30)]
    whole = gdsl.batch(members)
    new, edges = rng.permutation(whole.graph.num_nodes), rng.permutation(whole.graph.num_edges)
    mixed = gdsl.Graph(new[whole.graph.src[edges]], new[whole.graph.dst[edges]], len(new))
    owner = whole.graph_ids[np.argsort(new)]
    ids = rng.permutation(30)[:12]
    batch, node_ids, edge_ids = Collection(mixed, owner, 30).take(ids)
    assert np.array_equal(node_ids[batch.graph.src], mixed.src[edge_ids])
    assert np.array_equal(node_ids[batch.graph.dst], mixed.dst[edge_ids])
    assert np.array_equal(ids[batch.graph_ids], owner[node_ids])
    assert sorted(edge_ids) == np.flatnonzero(np.isin(owner[mixed.src], ids)).tolist()
    assert [repr(graph) for graph in batch.unbatch()] == [repr(members[i]) for i in ids]
    assert pairs(gdsl.batch(batch.unbatch()).graph) == pairs(batch.graph)


@pytest.mark.parametrize("replace", [False, True])
def test_c22_a_seed_without_edges_gets_none(replace):
    graph = gdsl.Graph([1, 2], [0, 0], 4)
    sample = gdsl.sample_neighbors(graph, [0, 3], [5], seed=0, replace=replace)
    assert sample.node_ids[:2].tolist() == [0, 3] and set(sample.node_ids[2:]) <= {1, 2}
    assert sample.graph.dst.tolist() == [0] * (5 if replace else 2)
    assert replace or sorted(sample.edge_ids) == [0, 1]
    assert np.array_equal(sample.node_ids[sample.graph.src], graph.src[sample.edge_ids])


@pytest.mark.parametrize("fanouts", [[3, 2], [-1, -1], [40, 0, 5], [1, 1, 1], []])
def test_each_hop_takes_its_share_of_real_edges(fanouts):
    graph, seeds = skewed_graph(300, 4000), np.random.default_rng(0).permutation(300)[:20]
    sample = gdsl.sample_neighbors(graph, seeds, fanouts, seed=1)
    assert np.array_equal(sample.node_ids[:20], seeds)
    assert np.array_equal(sample.node_ids[sample.graph.src], graph.src[sample.edge_ids])
    assert np.array_equal(sample.node_ids[sample.graph.dst], graph.dst[sample.edge_ids])
    assert len(set(sample.edge_ids)) == len(sample.edge_ids)
    edges, degree = [pairs(graph)[e] for e in sample.edge_ids], collections.Counter(graph.dst)
    seen, frontier, expected = set(seeds), set(seeds), collections.Counter()
    for limit in fanouts:
        expected.update({v: degree[v] if limit < 0 else min(degree[v], limit) for v in frontier})
        frontier = {u for u, v in edges if v in frontier} - seen
        seen |= frontier
    assert collections.Counter(v for _, v in edges) == expected
    assert sorted(sample.node_ids) == sorted(seen)


@pytest.mark.parametrize(("degree", "fanout"), [(6, 3), (22, 20)])  # one for each method
def test_every_subset_of_edges_is_as_likely(degree, fanout):
    stars = 5000
    graph = gdsl.Graph(np.zeros(stars * degree, int), np.repeat(np.arange(stars), degree))
    picks = gdsl.sample_neighbors(graph, np.arange(stars), [fanout], seed=0).edge_ids % degree
    counts = collections.Counter(map(frozenset, picks.reshape(stars, fanout).tolist()))
    assert is_uniform(counts[frozenset(c)] for c in itertools.combinations(range(degree), fanout))


def test_a_full_sample_gives_the_seeds_their_exact_rows():
    graph, x = skewed_graph(200, 600), np.random.default_rng(0).random((200, 8), "f4")
    model = nn.Sequential(nn.SAGEConv(8, 8), nn.SAGEConv(8, 8))
    sample = gdsl.sample_neighbors(graph, [7, 3, 150], [-1, -1])
    rows = model(sample.graph, x[sample.node_ids])[:3]
    np.testing.assert_allclose(rows, model(graph, x)[[7, 3, 150]], atol=1e-5)


def test_negatives_are_uniform_over_the_absent_edges():
    graph = gdsl.Graph([0, 0, 0, 0, 3, 3, 3, 3, 3, 3], [5, 1, 5, 6, 0, 1, 3, 4, 5, 6], 7)
    rows = gdsl.negative_edges(graph, [0, 3, 6], count=3000, seed=0)
    counts = [collections.Counter(row) for row in rows.tolist()]
    assert [sorted(c) for c in counts] == [[2, 3, 4], [2], [0, 1, 2, 3, 4, 5]]
    assert is_uniform(counts[0].values()) and is_uniform(counts[2].values())


def test_a_bipartite_source_may_draw_the_target_of_its_own_number():
    graph = gdsl.Graph([0, 1], [1, 1], (2, 2))
    assert gdsl.negative_edges(graph, [0, 1], 2).tolist() == [[0, 0], [0, 0]]
    assert gdsl.negative_edges(graph, [], 3).shape == (0, 3)


def test_results_follow_the_seed_and_not_the_thread_count(monkeypatch):
    graph, ids = skewed_graph(20_000, 200_000), np.arange(20_000)
    many = Collection(gdsl.Graph(graph.src, graph.src, 20_000), ids // 10, 2000)

    def drawn(threads, seed):
        monkeypatch.setenv("GDSL_NUM_THREADS", str(threads))
        sample = gdsl.sample_neighbors(graph, ids[::2], [5, 3], seed=seed)
        negatives = gdsl.negative_edges(graph, ids, 2, seed=seed)
        taken = many.take(ids[:2000][::-1])
        return [a.tobytes() for a in (*sample[1:], negatives, taken.batch.graph.src, *taken[1:])]

    first = drawn(1, 5)
    assert first == drawn(2, 5) == drawn(7, 5)
    assert all(a != b for a, b in zip(first[:3], drawn(1, 6)))
    gdsl.seed(3)
    unseeded = [drawn(1, None), drawn(1, None)]
    gdsl.seed(3)
    assert drawn(1, None) == unseeded[0] != unseeded[1]


PATH = gdsl.Graph([0, 0], [1, 2])


def test_empty_input_gives_empty_results():
    assert gdsl.sample_neighbors(PATH, [0], [1, 1]).node_ids.tolist() == [0]
    assert gdsl.sample_neighbors(PATH, [], [1, 1]).graph.num_nodes == 0
    assert gdsl.negative_edges(PATH, []).size == Collection(PATH, [0] * 3, 1).take([])[1].size == 0


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: gdsl.sample_neighbors(PATH, [3], [1]), r"`seeds\[0\]` is 3"),
        (lambda: gdsl.sample_neighbors(PATH, [1, 2, 1], [1]), "vertex 1 more than once"),
        (lambda: gdsl.sample_neighbors(PATH, np.ones(3, bool), [1]), "is a mask"),
        (lambda: gdsl.sample_neighbors(PATH, [0], 5), "`fanouts` is 5"),
        (lambda: gdsl.sample_neighbors(PATH, [0], [2, -2]), r"`fanouts\[1\]` is -2"),
        (lambda: gdsl.sample_neighbors(PATH, [0], [1], seed=-1), "cannot be negative"),
        (lambda: gdsl.sample_neighbors(gdsl.Graph([0], [0], (1, 2)), [0], [1, 1]), "bipartite"),
        (lambda: gdsl.sample_neighbors([[0], [1]], [0], [1]), "not a `gdsl.Graph`"),
        (lambda: gdsl.negative_edges(PATH, [1, 0]), "Vertex 0 has an edge to every other"),
        (lambda: gdsl.negative_edges(PATH, [-1]), r"`src\[0\]` is -1"),
        (lambda: gdsl.negative_edges(PATH, [1], count=1.5), "`count` must be a whole number"),
        (lambda: Collection(PATH, [0, 0, 1], 2), "Edge 1 runs from graph 0 to graph 1"),
        (lambda: Collection(PATH, [0, 0], 2), "2 rows for 3 vertices"),
        (lambda: Collection(PATH, [0, 0, 0], 1).take([1]), "only 1 graphs"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(gdsl.Error, match=message):
        call()


def test_sampled_training_is_the_same_ahead_of_time_and_resumed(monkeypatch):
    """The samples are large enough for their layers to be pruned."""
    data = gdsl.community_dataset(9000, classes=2, features=5)
    data = dataclasses.replace(data, train=np.arange(900), val=None, test=None)

    def trainer(threads):
        monkeypatch.setenv("GDSL_NUM_THREADS", str(threads))
        gdsl.seed(0)
        model = nn.Sequential(nn.SAGEConv(5, 5), nn.Dropout(0.5), nn.SAGEConv(5, 2))
        task = NodeTask(model, data, Options(batch_size=300, fanouts=[6, 6]))
        return Trainer(model, nn.Adam(model.parameters()), task, Schedule(epochs=2))

    def weights(trained):
        return [array.tobytes() for array in trained.model.state_dict().values()]

    alone, snapshots = trainer(1), []
    alone.run(False)
    ahead = trainer(3)
    ahead.run(False, lambda: snapshots.append(ahead.snapshot()))
    resumed = trainer(3)
    resumed.restore(snapshots[1])
    resumed.run(False)
    assert weights(alone) == weights(ahead) == weights(resumed)
    arguments = alone.task.step_arguments(alone.model, alone.optimizer, alone.task.batches(1)[0])
    assert "skipped" in [note.action for note in gdsl.explain(train_step, *arguments).notes]
