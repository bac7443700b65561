import threading
import time

import gpus
import numpy as np
import pytest
from temporal.streams import SCALES, Mirrored, assert_same

import gdsl
from gdsl.codegen.cuda import toolchain
from gdsl.temporal import DynamicGraph, pool
from gdsl.temporal.buckets import Buckets
from gdsl.temporal.pool import NeighbourPool


def pooled(graph, nodes, times, **options):
    return graph.walks(nodes, times, method="pooled", **{"seed": 0} | options)


@pytest.mark.parametrize("scale", SCALES)
def test_steps_follow_the_weights_before_the_earliest_query(scale, rng):
    alpha, to_time = SCALES[scale]
    both = Mirrored(alpha)
    # The clock stays, moves to the last batch's end, and stops short of it or goes past it.
    for start, end in [(100, 300), (100, 300), (300, 500), (500, 900), (600, 700), (950, 999)]:
        both.churn(rng, to_time(rng.integers(1000, size=90)))
        times = to_time(np.array([end, start, end, end, start, end, end]))
        walks = pooled(both.graph, np.arange(7), times, count=5000)
        both.assert_real(type(walks)(*(array[:, :20] for array in walks)))
        for vertex in range(7):
            both.assert_weighted(walks.events[vertex, :, 0], vertex, to_time(start))
            second = walks.events[..., 1][walks.nodes[..., 1] == vertex]
            both.assert_weighted(second, vertex, to_time(start))


def test_rows_that_were_drawn_in_the_background_follow_the_weights(rng):
    """Batches so small that slots serve nearly every walker, and some are left over."""
    both = Mirrored(0.005)
    for start in (500, 1000):
        both.churn(rng, rng.integers(start - 500, start, size=45))
        batches = [pooled(both.graph, [0, 1], start, count=16, length=4) for _ in range(150)]
        for vertex in (0, 1):
            both.assert_weighted(np.array([w.events[vertex, :, 0] for w in batches]), vertex)


def test_a_hub_that_exhausts_its_row_never_repeats_a_slot():
    graph = DynamicGraph()
    graph.insert(0, np.arange(100_000) + 1, 1)
    drawn = np.array([pooled(graph, [0] * 50, 2, count=8, length=1).events for _ in range(10)])
    assert len(np.unique(drawn)) > 3880  # 4,000 independent draws give 3,921 ± 9


def test_unused_slots_go_when_their_vertex_changes():
    graph = DynamicGraph(alpha=1)
    graph.insert(0, [1, 2], [0, 100])
    assert (pooled(graph, 0, 500).nodes[..., 1] == 2).all()
    graph.delete(0, 2, 100)
    assert (pooled(graph, 0, 500).nodes[..., 1] == 1).all()
    graph.insert(3, 0, 200)  # late
    assert (pooled(graph, 0, 500).nodes[..., 1] == 3).all()
    graph.insert(9000, 0, 300)
    assert (pooled(graph, 0, 500).nodes[..., 1] == 9000).all()


def stream_walks(batches=12, queries=150, between=lambda graph: None):
    rng, graph, found = np.random.default_rng(1), DynamicGraph(alpha=0.01), []
    graph.insert(*rng.zipf(1.5, size=(2, 600)) % 40, rng.integers(100 * batches, size=600))
    for batch in range(batches):
        times = 100 * batch + rng.integers(100, size=queries)
        found += pooled(graph, rng.integers(50, size=queries), times, count=7, seed=batch)
        graph.insert(batch, 45, 100 * batch)
        between(graph)
    return found


def refills():
    return {thread for thread in threading.enumerate() if thread.name == "gdsl refill"}


def test_a_seed_gives_the_same_walks_whatever_the_timing(monkeypatch):
    monkeypatch.setenv("GDSL_NUM_THREADS", "1")
    expected, replace = (
        stream_walks(between=lambda graph: [thread.join() for thread in refills()]),
        NeighbourPool._replace,
    )
    monkeypatch.setenv("GDSL_NUM_THREADS", "3")
    monkeypatch.setattr("gdsl.graph.routines._TASK_WORK", 64)
    monkeypatch.setattr(NeighbourPool, "_replace", lambda *a: (time.sleep(0.005), replace(*a)))
    assert_same(stream_walks(), expected)


def test_the_refill_runs_beside_the_caller_and_serves_the_next_batch(monkeypatch):
    go, replace, draw = threading.Event(), NeighbourPool._replace, Buckets.draw
    monkeypatch.setattr(NeighbourPool, "_replace", lambda *a: (go.wait(30), replace(*a)))
    graph, earlier = DynamicGraph(), refills()
    graph.insert(0, [1, 2, 3], [1, 2, 15])
    pooled(graph, [0, 4], [10, 20], length=1)
    graph.insert(1, 2, 30)
    assert refills() - earlier
    go.set()
    waited_for = []

    def noted(self, vertices, *rest):
        if threading.current_thread().name != "gdsl refill":
            waited_for.extend(vertices)
        draw(self, vertices, *rest)

    monkeypatch.setattr(Buckets, "draw", noted)
    assert set(pooled(graph, 0, 20, length=1).nodes[0, :, 1].tolist()) == {1, 2, 3}
    assert waited_for == []


def test_a_query_before_the_clock_is_refused_and_changes_nothing():
    graph, untouched = DynamicGraph(), DynamicGraph()
    for each in (graph, untouched):
        each.insert(0, np.arange(20), np.arange(20))
        pooled(each, 0, [10, 14])
    with pytest.raises(gdsl.Error, match=r"9\.5 is earlier than the pool's clock, 10"):
        pooled(graph, 0, [30, 9.5])
    assert_same(pooled(graph, 0, 10), pooled(untouched, 0, 10))
    assert graph.walks(0, 2).events.max() == 1
    graph.reset_pool()
    assert pooled(graph, 0, 2).events.max() == 1


def test_rows_shrink_to_keep_the_pool_within_its_memory(monkeypatch):
    monkeypatch.setattr(pool, "_MOST_SLOTS", 3000)
    slots, matrix = [], pool.Matrix
    monkeypatch.setattr(pool, "Matrix", lambda *a: slots.append(a[1] * a[2]) or matrix(*a))
    both = Mirrored(0.1)
    both.insert(np.zeros(9, int), np.arange(9) * 100, np.arange(9))
    for _ in range(2):
        both.assert_weighted(pooled(both.graph, 0, 9, count=5000, length=1).events, 0)
    assert 0 < max(slots) <= 3000


@pytest.mark.skipif(not toolchain.is_installed(), reason="needs the cuda extra")
@pytest.mark.parametrize("queries", [1, 43])
@pytest.mark.parametrize("device", ["cuda-emulated", gpus.GPU])
def test_cuda_gathers_the_same_walks(device, queries):
    with gdsl.device(device):
        found = stream_walks(4, queries)
    assert_same(found, stream_walks(4, queries))
