import runpy
from pathlib import Path

import numpy as np
import pytest
from temporal.streams import SCALES, Mirrored, assert_same

from gdsl.temporal import DynamicGraph

DAY = np.datetime64("2024-01-01T00:00:00", "ns")


@pytest.mark.parametrize("method", ["exact", "pooled"])
@pytest.mark.parametrize("alpha", [0, 1e-5, 1])
@pytest.mark.parametrize(
    ("times", "query", "sees_first"),
    [
        ([12, 15, 15, 19], 15, True),
        ([12, 15, 15, 19], 12, False),
        ([12, 15, 15, 19], 12.25, True),
        ([12, 15, 15, 19], -np.inf, False),
        ([12], np.inf, True),
        ([2**53, 2**53 + 1], 2**53 + 1, True),
        ([2.0**53, 2.0**53 + 2], 2**53 + 1, True),
        ([1700000000.25, 1700000000.75], 1700000000.5, True),
        ([DAY, DAY + 1], DAY + 1, True),
    ],
)
def test_only_strictly_earlier_events_are_seen(times, query, sees_first, alpha, method):
    graph = DynamicGraph(alpha=alpha)
    graph.insert(0, np.arange(len(times)) + 1, times)
    walks = graph.walks([0], [query], count=50, length=1, seed=0, method=method)
    assert walks.nodes.tolist() == [[[0, 1 if sees_first else -1]] * 50]
    assert walks.events.tolist() == [[[0 if sees_first else -1]] * 50]
    assert (walks.times[..., 0] == query).all()
    expected = times[0] if sees_first else query
    assert walks.times[..., 1].tolist() == [[np.array(expected).item()] * 50]


def test_a_query_at_infinity_does_not_round_nanoseconds():
    graph = DynamicGraph()
    graph.insert(0, 1, 2**60 + 1)
    assert graph.walks(0, np.inf).times[0, 0, 1].item() == 2**60 + 1


@pytest.mark.parametrize("scale", SCALES)
def test_both_steps_follow_the_weights_after_inserts_and_deletes(scale, rng):
    alpha, to_time = SCALES[scale]
    both = Mirrored(alpha)
    for turn in range(5):
        both.churn(rng, to_time(rng.integers(1000, size=200)))
        times = to_time(rng.integers(1100, size=7))
        walks = both.graph.walks(np.arange(7), times, count=20_000, seed=turn)
        both.assert_real(type(walks)(*(array[:, :20] for array in walks)))
        for vertex, (first, second) in enumerate(walks.events.transpose(0, 2, 1)):
            both.assert_weighted(first, vertex, times[vertex].item())
            same = first == first[0]
            there, then = walks.nodes[vertex, 0, 1], walks.times[vertex, 0, 1].item()
            both.assert_weighted(second[same], there, then)


@pytest.mark.parametrize("method", ["exact", "pooled"])
@pytest.mark.parametrize("query", [10**6, 10**15 - 1, 10**17])
def test_weights_hold_far_from_the_query_and_from_other_events(query, method):
    both = Mirrored(0.5)
    times = np.concatenate([start + np.arange(8) for start in (10**15, -(10**15), 0)])
    both.insert(np.zeros(24, int), np.arange(24) + 1, times)
    walks = both.graph.walks(0, query, count=20_000, length=1, seed=0, method=method)
    both.assert_weighted(walks.events, 0, query)


@pytest.mark.parametrize("alpha", [0, 1e-4, 0.05])
def test_a_hub_is_searched_through_its_whole_length(alpha, rng):
    both = Mirrored(alpha)
    both.insert(np.zeros(9000, int), np.arange(9000), rng.integers(30_000, size=9000))
    walks = both.graph.walks(0, 25_000, count=200_000, length=1, seed=0)
    both.assert_weighted(walks.events, 0, 25_000)


@pytest.mark.parametrize("alpha", [0, 0.03])
def test_a_walk_is_the_same_whatever_comes_at_or_after_its_time(alpha, rng, monkeypatch):
    past = (*rng.integers(9, size=(2, 300)), rng.integers(100, size=300))
    alone, crowded = DynamicGraph(alpha=alpha), DynamicGraph(alpha=alpha)
    alone.insert(*past)
    expected = alone.walks(3, 100, count=500, length=3, seed=1)
    crowded.insert(*rng.integers(40, size=(2, 200)), 100 + rng.integers(3, size=200) * 10**9)
    for part in np.array_split(np.arange(300), 5):
        crowded.insert(*(column[part] for column in past))
        crowded.walks(3, 100)
    crowded.insert(3, 4, 100.5)  # so that even the dtype differs
    monkeypatch.setenv("GDSL_NUM_THREADS", "3")
    found = crowded.walks([5, 3, 3, 2], [100, 700, 100, 50], count=500, length=3, seed=1)
    assert_same([found.nodes[2], found.times[2]], [expected.nodes[0], expected.times[0]])
    assert (found.events[2] == np.where(expected.events < 0, -1, expected.events + 200)).all()


def test_repeated_queries_are_independent_unless_their_keys_agree():
    both = Mirrored(0.1)
    both.insert(np.zeros(9, int), np.arange(9), np.arange(9))
    both.assert_weighted(both.graph.walks([0] * 5000, 9, count=1, length=1, seed=0).events, 0)
    first, second, third = both.graph.walks(0, 9, keys=[4, 5, 4], seed=0).events
    assert (first == third).all() and (first != second).any()
    assert (first != both.graph.walks(0, 9, keys=4, seed=1).events).any()


@pytest.mark.parametrize("method", ["exact", "pooled"])
def test_empty_graphs_batches_and_walks(method):
    graph = DynamicGraph()
    for _ in range(2):
        walks = graph.walks([7, 10**9], 2.5, count=1, method=method)
        assert walks.nodes.tolist() == [[[7, -1, -1]], [[10**9, -1, -1]]]
        assert (walks.times == 2.5).all() and (walks.events == -1).all()
        assert graph.walks([], [], count=3, method=method).nodes.shape == (0, 3, 3)
        assert graph.walks(0, 2.5, count=0, method=method).events.shape == (1, 0, 2)
        assert graph.walks(0, 2.5, count=1, length=0, method=method).nodes.tolist() == [[[0]]]
        graph.insert(0, 1, 1)


def test_the_benchmarks_numpy_sampler_takes_the_same_kind_of_walk():
    benchmark = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "temporal_walks.py"))
    src, dst, times = benchmark["generated"](8, 60)
    stream = src[src != dst], dst[src != dst], times[src != dst]
    graph, query = DynamicGraph(alpha=2e-7), (stream[0][-1:], stream[2][-1:])
    graph.insert(*stream)
    theirs = benchmark["NumpySampler"](*stream, 2e-7).walks(*query, 3000)
    ours = graph.walks(*query, count=3000, seed=0).nodes
    shares = [np.bincount(nodes[0, :, 2] + 1, minlength=9) / 3000 for nodes in (ours, theirs)]
    np.testing.assert_allclose(*shares, atol=0.04)
