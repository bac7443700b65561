"""The operators and the atomics on every device, against NumPy."""

import functools
import tracemalloc
from pathlib import Path

import graphs
import networkx as nx
import numpy as np
import pytest

import gdsl
from gdsl.frontier import (
    advance,
    atomic_add,
    atomic_cas,
    atomic_max,
    atomic_min,
    filter,
    for_each,
)
from gdsl.graph.generators import skewed_graph

equal = np.testing.assert_array_equal
DTYPES = [np.int32, np.int64, np.float32, np.float64]


@pytest.fixture
def graph(rng):
    return graphs.plain(rng)


def count(e, visits, w):
    visits[e] += 1
    return w[e] > 0


@pytest.mark.parametrize("name", graphs.GRAPHS)
def test_advance_visits_each_edge_of_the_frontier_once(device, name, rng):
    graph = graphs.GRAPHS[name](rng)
    size, w = graph.num_nodes, rng.normal(size=graph.num_edges)
    frontiers = [None, [], *(rng.integers(0, max(size, 1), n * bool(size)) for n in (1, 5, 300))]
    for frontier in frontiers:
        visits = np.zeros(graph.num_edges, np.int32)
        found = advance(graph, count, visits, w, frontier=frontier)
        leaving = np.isin(graph.src, graph.src if frontier is None else frontier)
        equal(visits, leaving)
        equal(found, np.unique(graph.dst[leaving & (w > 0)]))
        assert found.dtype == np.int64


def test_a_frontier_may_be_any_collection_or_a_mask(graph):
    expected = np.unique(graph.dst[graph.src < 2])
    kinds = [(1, 0), {0, 1}, range(2), np.arange(12) < 2, np.array([1, 0, 1], np.uint8)]
    for frontier in [*kinds, np.array([0, 9, 1])[::2]]:
        equal(advance(graph, lambda e: True, frontier=frontier), expected)


def test_filter(device, graph, rng):
    x = rng.normal(size=12)
    equal(filter(graph, lambda v, x: x[v] > 0, x), np.flatnonzero(x > 0))
    some = np.array([1, 4, 7, 11])
    equal(filter(graph, lambda v, x: x[v] > 0, x, frontier=[7, 1, 11, 4, 1]), some[x[some] > 0])
    rising = x[graph.src] < x[graph.dst]
    equal(filter(graph, lambda e: x[e.src] < x[e.dst], over="edges"), np.flatnonzero(rising))
    found = filter(graph, lambda e: x[e.src] < x[e.dst], over="edges", frontier=some + 12)
    equal(found, some[rising[some + 12]] + 12)
    pulled = filter(graph, lambda v: sum(x[e.src] for e in v.in_edges) > 0)
    equal(pulled, np.flatnonzero(np.bincount(graph.dst, x[graph.src], 12) > 0))
    assert len(filter(graph, lambda v: False)) == len(filter(graph, lambda v: 0, frontier=[1])) == 0


def test_for_each_maps_elements(device, rng):
    a, b = rng.normal(size=(2, 5, 3))
    found = for_each(lambda a, b, k: max(a, 0) + k * b, a, b, 2.0)
    np.testing.assert_allclose(found, np.maximum(a, 0) + 2 * b)
    bins, keys = np.zeros(4, np.int64), rng.integers(0, 4, 50)
    tickets, odd = for_each(lambda key: (atomic_add(bins, key, 1), key % 2 == 1), keys)
    equal(bins, np.bincount(keys))
    equal(np.sort(tickets[keys == 2]), np.arange(bins[2]))
    equal(odd, keys % 2 == 1)
    assert for_each(lambda a: 2 * a, np.zeros((0, 3))).shape == (0, 3)


def test_for_each_by_index(device, rng):
    def scale(i, x, y, flags):
        if x[i].sum() > 0:
            y[i] = 2 * x[i]
            y[i, 1] -= y[i][0]
            flags[i] = True

    x, y, flags = rng.normal(size=(9, 3)), np.zeros((9, 3)), np.zeros(9, bool)
    assert for_each(scale, x, y, flags) is None
    equal(flags, x.sum(1) > 0)
    np.testing.assert_allclose(y, 2 * flags[:, None] * (x - np.outer(x[:, 0], [0, 1, 0])))
    parent = rng.integers(0, 9, 9)
    equal(for_each(lambda i, parent: parent[parent[i]], parent), parent[parent])


def all_three(e, x, total, low, high):
    atomic_add(total, e.dst, x[e])
    atomic_min(low, e.dst, x[e])
    atomic_max(high, e.src, x[e])


@pytest.mark.parametrize(
    ("dtype", "shape"),
    [*((d, ()) for d in DTYPES), (np.int32, (3,)), (np.float32, (2, 3)), (np.float64, (300,))],
)
@pytest.mark.parametrize("frontier", [None, range(12)], ids=["reduced", "atomic"])
def test_atomics_agree_with_ufunc_at(device, graph, rng, dtype, shape, frontier):
    x = rng.integers(-50, 50, (graph.num_edges, *shape)).astype(dtype)
    if x.dtype.kind == "f":
        x[3] = np.nan
    found = rng.integers(-20, 20, (3, 12, *shape)).astype(dtype)
    expected = found.copy()
    advance(graph, all_three, x, *found, frontier=frontier)
    with np.errstate(invalid="ignore"):
        for ufunc, array, end in zip((np.add, np.minimum, np.maximum), expected, "dds"):
            ufunc.at(array, graph.dst if end == "d" else graph.src, x)
    equal(found, expected)


@pytest.mark.parametrize(
    ("dtype", "shape"), [*((d, ()) for d in DTYPES), (np.float32, (3,)), (np.int64, (300,))]
)
def test_exactly_one_swap_wins(device, graph, dtype, shape):
    def claim(e, owner, won):
        won[e] = atomic_cas(owner, e.dst, 0, e + 1) == 0

    owner = -np.zeros((12, *shape), dtype)  # minus zero equals zero, though its bits differ
    won = np.zeros((graph.num_edges, *shape), bool)
    advance(graph, claim, owner, won)
    ids = np.arange(1, len(won) + 1).reshape(-1, *[1] * len(shape))
    equal(won, owner[graph.dst] == ids)
    assert (owner[graph.dst] > 0).all()


def test_branches_guard_effects(device, graph, rng):
    def branchy(e, w, hits, kind):
        if w[e] < -1:
            return False
        if w[e] < 0:
            atomic_add(hits, 0, 1)
        elif kind[e] < 2 and atomic_add(hits, 1 + kind[e], 1) >= 0:
            return True
        for k in range(2):
            if kind[e] == k + 2:
                break
            atomic_add(hits, 3 + k, 1)

    w, kind = rng.normal(size=graph.num_edges), rng.choice([0, 1, 2, 3, 99], graph.num_edges)
    hits, early = np.zeros(5, np.int64), (w >= 0) & (kind < 2)
    equal(advance(graph, branchy, w, hits, kind), np.unique(graph.dst[early]))
    late = (w >= -1) & ~early & (kind != 2)
    middle = np.bincount(kind[early], minlength=2)
    equal(hits, [((w >= -1) & (w < 0)).sum(), *middle, late.sum(), (late & (kind != 3)).sum()])


@pytest.mark.parametrize("shape", [(), (4,), (300,)])
def test_a_read_sees_the_updates_before_it_even_under_another_name(device, shape):
    def steps(i, a, b, seen):
        before = b[i]
        atomic_add(a, i, 10)
        between = b[i]
        a[i] = 0
        seen[i] = 100 * before + between + b[i]

    a, seen = np.ones((3, *shape), np.int64), np.zeros((3, *shape), np.int64)
    for other, expected in ((a.copy(), 102), (a[:], 111), (a.copy(), 102)):
        a[...] = 1
        for_each(steps, a, other, seen)
        equal(seen, expected)


def test_vertices_are_their_ids_and_any_element_can_be_named(device, graph, rng):
    def vote(e, label, votes, lowest, source):
        atomic_add(votes, (e.dst, label[e.src]), 1)
        if e.src < e.dst and label[source] != e.src:
            atomic_min(lowest, e.dst, min(e.src, 5))

    label = rng.integers(0, 3, 12)
    for source in (2, 7):
        votes, lowest = np.zeros((12, 3), np.int32), np.full(12, 99, np.int32)
        expected = votes.copy(), lowest.copy()
        advance(graph, vote, label, votes, lowest, source)
        np.add.at(expected[0], (graph.dst, label[graph.src]), 1)
        used = (graph.src < graph.dst) & (graph.src != label[source])
        np.minimum.at(expected[1], graph.dst[used], graph.src[used].clip(max=5))
        equal(votes, expected[0]), equal(lowest, expected[1])


@pytest.mark.parametrize("frontier", [None, range(12)], ids=["reduced", "atomic"])
def test_products_whole_arrays_and_counters(device, graph, rng, frontier):
    def send(e, x, weight, out, total):
        message = np.tanh((2 * x)[e.src] @ weight.T) - x.mean()
        atomic_add(out, e.dst, message)
        atomic_add(total, 1, message.sum())

    x, weight = rng.normal(size=(12, 20)), rng.normal(size=(6, 20))
    out, total, expected = np.zeros((12, 6)), np.zeros(2), np.zeros((12, 6))
    advance(graph, send, x, weight, out, total, frontier=frontier)
    np.add.at(expected, graph.dst, np.tanh(2 * x[graph.src] @ weight.T) - x.mean())
    np.testing.assert_allclose(out, expected)
    np.testing.assert_allclose(total, [0, expected.sum()])


def test_a_row_that_was_read_is_a_copy(device):
    def lower(e):
        before = x[e.dst]
        atomic_min(x, e.dst, x[e.src])
        return (x[e.dst] < before).any()

    graph, x = gdsl.Graph([0, 0], [1, 2]), np.array([[2.0, 5], [3, 3], [1, 1]])
    equal(advance(graph, functor=lower), [1])
    equal(x, [[2, 5], [2, 3], [1, 1]])


def test_ids_mix_with_numbers(device):
    graph, total = gdsl.Graph([0, 1, 3], [1, 2, 2]), np.zeros(4, np.int64)
    advance(graph, lambda e: atomic_add(total, e.dst, e.src if e.src in (1, e.dst) else -5))
    equal(total, [0, -5, -4, 0])
    equal(filter(graph, lambda v: v), [1, 2, 3])
    equal(for_each(lambda x, k: k * x, total, k=2), 2 * total)


def test_an_unreached_int32_distance_does_not_wrap(device):
    depth = np.array([0, *[2**31 - 1] * 3], np.int32)
    graph = gdsl.Graph([0, 2], [1, 3])
    found = advance(graph, lambda e, d: d[e.src] + 1 < atomic_min(d, e.dst, d[e.src] + 1), depth)
    equal(found, [1]), equal(depth, [0, 1, 2**31 - 1, 2**31 - 1])


def test_bipartite_graph(device):
    graph, got = gdsl.Graph([0, 4, 4], [1, 0, 1], (5, 2)), np.zeros(2)
    equal(advance(graph, lambda e: atomic_add(got, e.dst, e.src) >= 0, frontier=[4]), [0, 1])
    equal(got, [4, 4])


def test_core_numbers_by_peeling(device):
    def peel(e, degree, k):
        return atomic_add(degree, e.dst, -1) == k + 1

    graph = skewed_graph(40, 200)
    degree, core = np.bincount(graph.src, minlength=40), np.full(40, -1)
    for k in range(10):
        frontier = filter(graph, lambda v, k: core[v] < 0 and degree[v] <= k, k)
        while len(frontier):
            core[frontier] = k
            frontier = advance(graph, peel, degree, k, frontier=frontier)
    peer = nx.empty_graph(40)
    peer.add_edges_from(zip(graph.src, graph.dst))
    assert dict(enumerate(core)) == nx.core_number(peer)


def test_a_functor_may_change_the_frontier_array(graph):
    queue = np.arange(12)
    found = advance(graph, lambda e: atomic_max(queue, e.dst, 10**9) >= 0, frontier=queue)
    equal(found, np.unique(graph.dst))


def test_threads_share_a_hub_and_lose_no_update(monkeypatch):
    def draw(e, tickets, next_ticket, total):
        tickets[e] = atomic_add(next_ticket, 0, 1)
        atomic_add(total, e.dst, 1.0)

    monkeypatch.setenv("GDSL_NUM_THREADS", "4")
    size = 400_000
    graph = gdsl.Graph(np.zeros(size, int), np.arange(size) % 2)
    tickets, total = np.zeros(size, np.int64), np.zeros(2, np.float32)
    advance(graph, draw, tickets, np.zeros(1, np.int64), total, frontier=[0])
    equal(np.sort(tickets), np.arange(size)), equal(total, size // 2)


def relax(e, dist, w, scale=1.0):
    new = dist[e.src] + scale * w[e]
    return new < atomic_min(dist, e.dst, new)


def test_a_small_frontier_takes_no_memory_for_the_graph():
    size = 300_000
    graph, w = gdsl.Graph(np.arange(size - 1), np.arange(1, size)), np.ones(size - 1)
    dist, ids = np.r_[0, np.full(size - 1, np.inf)], np.arange(size)

    def step(frontier):
        frontier = filter(graph, lambda v: ids[ids[v]] >= 0, frontier=frontier)
        return advance(graph, relax, dist, w, frontier=frontier)

    frontier = step(np.array([0]))
    tracemalloc.start()
    frontier = step(step(frontier))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert list(frontier) == [3] and peak < size // 10


def test_new_graphs_numbers_and_closures_need_no_new_trace(graph, rng, monkeypatch, capsys):
    def search(graph, scale):
        dist, w = np.r_[0, np.full(graph.num_nodes - 1, np.inf)], np.ones(graph.num_edges)
        advance(graph, lambda e: relax(e, dist, w, scale=scale), frontier=[0])
        advance(graph, functools.partial(relax, scale=scale), dist, w, frontier=[0])
        return set(dist[graph.dst[graph.src == 0]]) - {0}

    assert search(graph, 2.0) == {2}
    monkeypatch.setenv("GDSL_LOG", "compile")
    assert search(gdsl.Graph([0, 0, 1], [1, 4, 2]), 5.0) == {5}
    assert "tracing" not in capsys.readouterr().err


@pytest.mark.parametrize("device", ["cpu", "cuda-emulated"], indirect=True)
def test_explain_and_profile_change_nothing(device, graph):
    def add(e, x, out):
        atomic_add(out, e.dst, x[e.src])

    dist, w = np.arange(12.0) * 9, np.ones(graph.num_edges)
    plan = gdsl.explain(advance, graph, relax, dist, w, frontier=[0, 1])
    (kernel,) = plan.kernels
    assert kernel.kind == "functor" and "atomic_min(dist, e.dst, new)" in kernel.source
    assert "relax" in str(plan) and "relax" in plan.html() and kernel.assembly
    assert len(gdsl.profile(advance, graph, relax, dist, w, frontier=[0, 1]).kernels) == 1
    equal(dist, np.arange(12.0) * 9)
    (kernel,) = gdsl.explain(advance, graph, add, dist, np.zeros(12)).kernels
    assert kernel.kind == "advance"
    assert "atom." not in kernel.assembly and "cmpxchg" not in kernel.assembly


def test_tensors_are_changed_in_place(device):
    torch = pytest.importorskip("torch", reason="needs the torch extra")
    graph, dist = gdsl.Graph([0, 1], [1, 2]), torch.tensor([0, np.inf, np.inf])
    found = advance(graph, relax, dist, torch.ones(2), frontier=torch.tensor([0]))
    assert advance(graph, relax, dist, torch.ones(2), frontier=found).tolist() == [2]
    assert dist.tolist() == [0, 1, 2]
    assert for_each(lambda d: 2 * d, dist.reshape(3, 1)).tolist() == [[0], [2], [4]]
    advance(graph, lambda e: atomic_add(dist, e.src, 1), frontier=[1])
    assert dist.tolist() == [0, 2, 2]
    with pytest.raises(gdsl.Error, match="needs a gradient"):
        for_each(lambda d: 2 * d, dist.requires_grad_())


def test_every_name_is_documented():
    page = (Path(__file__).parents[2] / "docs" / "frontier.md").read_text()
    assert [name for name in gdsl.frontier.__all__ if f"`{name}(" not in page] == []
