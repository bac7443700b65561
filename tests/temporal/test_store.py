import copy
import datetime
import pickle

import numpy as np
import pytest
from temporal.streams import SCALES, Mirrored, assert_same

import gdsl
from gdsl.temporal import DynamicGraph, growing
from gdsl.temporal.buckets import Buckets


def neighbours(graph, vertex):
    return set(graph.sample_neighbors(vertex, 200, seed=0).nodes.tolist())


@pytest.mark.parametrize("scale", SCALES)
def test_draws_follow_the_weights_after_inserts_and_deletes(scale, rng):
    alpha, to_time = SCALES[scale]
    both = Mirrored(alpha)
    for turn in range(6):
        both.churn(rng, to_time(rng.integers(1000, size=90)))
        drawn = both.graph.sample_neighbors(np.arange(7), 20_000, seed=turn)
        for vertex in range(7):
            both.assert_weighted(drawn.events[vertex], vertex)
        for node, time, event in zip(*(x[2, :50].tolist() for x in drawn)):
            assert both.events[event] in [(2, node, time), (node, 2, time)]
    assert len(both.graph) == len(both.events)


@pytest.mark.parametrize("order", ["rising", "falling", "shuffled"])
def test_a_hub_falls_back_on_older_buckets_as_the_newest_go(order, rng):
    times = np.arange(20_000) * 3
    given = {"rising": times, "falling": times[::-1], "shuffled": rng.permutation(times)}[order]
    both = Mirrored(0.2)
    both.insert(np.zeros_like(times), given + 1, given)
    for end in (20_000, 19_990, 5_000, 3):
        gone = [t for _, _, t in both.events.values() if t >= 3 * end]
        for i in both.graph.delete(0, np.array(gone, int) + 1, gone):
            del both.events[i]
        both.assert_weighted(both.graph.sample_neighbors(0, 20_000, seed=end).events, 0)
    both.insert(np.zeros(9, int), np.arange(9), times[9000:9009])  # into emptied buckets
    both.assert_weighted(both.graph.sample_neighbors(0, 20_000, seed=1).events, 0)


def test_ids_count_up_and_equal_events_are_deleted_newest_first():
    graph = DynamicGraph()
    assert graph.insert(0, 1, 12) == 0
    assert graph.insert(0, [1, 1, 7], 12).tolist() == [1, 2, 3]
    assert graph.insert([], [], []).tolist() == graph.delete([], [], []).tolist() == []
    assert (graph.num_vertices, graph.num_events) == (8, 4)
    assert graph.delete(0, 1, 12) == 2
    assert graph.insert(0, 1, 12) == 4
    assert graph.delete([0] * 3, [1] * 3, [12.0] * 3).tolist() == [4, 1, 0]
    assert (neighbours(graph, 0), neighbours(graph, 1)) == ({7}, {-1})


def test_times_keep_their_value_when_integers_and_floats_mix():
    graph = DynamicGraph(alpha=0.1)
    graph.insert(0, [1, 4], 12)
    graph.delete(0, 4, 12)
    graph.insert(0, 2, 12.5)
    graph.insert(0, 3, -0.0)
    assert set(graph.sample_neighbors(0, 200, seed=0).times.tolist()) == {0, 12, 12.5}
    assert graph.delete(0, [1, 3], [12, 0]).tolist() == [0, 3]


def test_alpha_is_per_second_for_dates():
    graph = DynamicGraph(alpha=np.log(3) / 86_400)
    graph.insert(0, 1, np.datetime64("2024-01-01"))
    zone = datetime.timezone(datetime.timedelta(hours=2))
    graph.insert(0, 2, datetime.datetime(2024, 1, 2, 2, tzinfo=zone))
    drawn = graph.sample_neighbors(0, 20_000, seed=0)
    assert (drawn.nodes == 2).mean() == pytest.approx(0.75, abs=0.015)
    assert drawn.times.max() == np.datetime64("2024-01-02")


BIG = 2**53 + 1
REFUSALS = {
    "NaN": lambda g: g.insert([0, 9], [1, 2], [3.0, np.nan]),
    "finite": lambda g: g.insert(0, 9, np.inf),
    "NaT": lambda g: g.insert(0, 9, np.datetime64("NaT", "s")),
    "holds dates": lambda g: g.insert(0, 9, np.datetime64("2024-01-01")),
    "from 1678": lambda g: g.insert(0, 9, np.datetime64("3024-01-01")),
    "no dtype holds": lambda g: g.insert(0, 9, 0.5),
    "cannot hold it": lambda g: g.insert(0, 9, [BIG, 1.0]),
    "too far apart": lambda g: g.insert(0, 9, -(2**63) + 5),
    "fit in int64": lambda g: g.insert(0, 9, 2**63),
    "dtype is <U": lambda g: g.insert(0, 9, "noon"),
    "negative": lambda g: g.insert([9, -1], 1, 3),
    "whole numbers": lambda g: g.insert(0.5, 9, 3),
    "one length": lambda g: g.insert([0, 9], [1], [3, 4]),
    "flat list": lambda g: g.insert(0, 9, [[3]]),
    "no event from 0 to 1 at time 6": lambda g: g.delete(0, 1, 6),
    "no event from 1 to 0": lambda g: g.delete(1, 0, 5),
    "no event from 0 to 1 at time 4.5": lambda g: g.delete(0, 1, 4.5),
    "no event from 99": lambda g: g.delete([0, 99], [2, 1], [BIG, 5]),
    "number 2 of the batch": lambda g: g.delete(0, 1, [5, 5, 5]),
    "cannot be NaN": lambda g: g.walks([0], [np.nan], method="pooled"),
    "`times` holds dates": lambda g: g.walks(0, np.datetime64("2024-01-01")),
    "choices are": lambda g: g.walks(0, 9, method="fast"),
    "`count`": lambda g: g.walks(0, 9, count=-1),
    "`length`": lambda g: g.walks(0, 9, length=1.5),
    "`seed`": lambda g: g.walks(0, 99, seed="x", method="pooled"),
    "`keys` has 1": lambda g: g.walks([0, 1], 9, keys=[1]),
    "Use batches": lambda g: g.walks([0, 1], 9, count=2**30),
    "`alpha`": lambda g: DynamicGraph(alpha=-1),
    "below 1e18": lambda g: DynamicGraph(alpha=1).insert(0, 1, 1e300),
    "no event from 0 to 0": lambda g: DynamicGraph().delete(0, 0, 0),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_bad_input_is_refused_and_changes_nothing(message):
    graph, untouched = DynamicGraph(), DynamicGraph()
    for each in (graph, untouched):
        each.insert(0, [1, 1, 2], [5, 5, BIG])
    with pytest.raises(gdsl.Error, match=message) as caught:
        REFUSALS[message](graph)
    assert isinstance(caught.value, (ValueError, TypeError))
    assert repr(graph) == repr(untouched)
    for method in ("exact", "pooled"):
        assert_same(*(g.walks(0, 6, seed=0, method=method) for g in (graph, untouched)))
    assert graph.insert(0, 1, 7) == 3
    assert graph.delete(0, [1, 1, 2], [5, 5, BIG]).tolist() == [1, 0, 2]


def test_an_interrupted_insert_leaves_a_graph_that_works(monkeypatch):
    graph, add = DynamicGraph(), Buckets.add

    def interrupted(self, events):
        add(self, events)
        raise KeyboardInterrupt

    graph.insert(0, 1, 1)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Buckets, "add", interrupted)
        graph.insert(0, 2, np.arange(300))
    assert neighbours(graph, 0) <= {1, 2} and len(graph) == 301
    graph.delete(0, 2, np.arange(300))
    assert neighbours(graph, 0) == {1}


@pytest.mark.parametrize(
    "copier", [copy.copy, copy.deepcopy, lambda g: pickle.loads(pickle.dumps(g))]
)
def test_a_copy_goes_its_own_way(copier):
    graph = DynamicGraph(alpha=0.1)
    graph.insert(0, [1, 2], [1, 2])
    graph.walks(0, 3, method="pooled")
    other = copier(graph)
    other.delete(0, 1, 1)
    assert (neighbours(graph, 0), neighbours(other, 0)) == ({1, 2}, {2})


@pytest.mark.parametrize("dtype", ["int64", "datetime64[ns]"])
def test_a_large_array_keeps_its_rows_and_its_views_as_it_grows(dtype):
    column, size = growing.zeros(dtype, 2), 100_000
    column.reserve(size)[:size] = np.arange(size)[:, None].astype(dtype)
    column.reserve(3 * size)
    view = column.array[:size]
    for each in (column, pickle.loads(pickle.dumps(column))):
        rows = each.reserve(9 * size).view(int)
        assert (rows[:size, 1] == np.arange(size)).all() and not rows[size : 9 * size].any()
    assert (view.view(int)[:, 0] == np.arange(size)).all()
