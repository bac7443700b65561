"""Sampling on bipartite and typed graphs, and by time."""

import collections

import numpy as np
import pytest
import scipy.stats

import gdsl
from gdsl import nn

BUYS, SOLD, KNOWS = ("user", "buys", "item"), ("item", "sold", "user"), ("user", "knows", "user")


def shop():
    rng = np.random.default_rng(0)
    buys = gdsl.Graph(rng.integers(60, size=500), rng.integers(40, size=500), (60, 40))
    knows = gdsl.Graph(*rng.integers(60, size=(2, 200)), 60)
    return {BUYS: buys, SOLD: buys.reversed(), KNOWS: knows}


def assert_real_edges(graphs, sample):
    for relation, graph in graphs.items():
        part, ids = sample.graph[relation], sample.edge_ids[relation]
        sources, targets = sample.node_ids[relation[0]], sample.node_ids[relation[2]]
        assert (part.num_src, part.num_dst) == (len(sources), len(targets))
        assert np.array_equal(sources[part.src], graph.src[ids])
        assert np.array_equal(targets[part.dst], graph.dst[ids])


def test_each_relation_takes_its_own_fanout_at_each_hop():
    graphs, fanouts = shop(), {SOLD: [3, 1, 0], BUYS: [2, -1, 2], KNOWS: [0, 2, 1]}
    seeds = {"user": [7, 3, 50], "item": [4]}
    sample = gdsl.sample_neighbors(graphs, seeds, fanouts, seed=0)
    assert_real_edges(graphs, sample)
    assert all(sample.node_ids[kind][: len(ids)].tolist() == ids for kind, ids in seeds.items())
    frontier = {(kind, v) for kind, ids in seeds.items() for v in ids}
    seen, expected = set(frontier), collections.Counter()
    for hop in range(3):
        reached = set()
        for relation, graph in graphs.items():
            limit, ids = fanouts[relation][hop], sample.edge_ids[relation]
            for v in (v for kind, v in frontier if kind == relation[2]):
                degree = int((graph.dst == v).sum())
                expected[relation, v] = degree if limit < 0 else min(degree, limit)
                reached |= {(relation[0], u) for u in graph.src[ids][graph.dst[ids] == v]}
        frontier = reached - seen
        seen |= frontier
    taken = [(r, v) for r, graph in graphs.items() for v in graph.dst[sample.edge_ids[r]]]
    assert collections.Counter(taken) == +expected
    assert sorted(seen) == sorted((k, v) for k, ids in sample.node_ids.items() for v in ids)


def test_a_relation_without_a_fanout_is_not_followed():
    sample = gdsl.sample_neighbors(shop(), {"user": [1]}, {KNOWS: [-1]})
    assert sample.graph[SOLD].num_edges == len(sample.node_ids["item"]) == 0
    assert sample.graph[KNOWS].num_edges == (shop()[KNOWS].dst == 1).sum() > 0


def test_a_full_bipartite_sample_gives_the_seeds_their_exact_rows():
    graph, rng, layer = shop()[BUYS], np.random.default_rng(0), nn.SAGEConv((4, 3), 2)
    users, items = rng.random((60, 4), "f4"), rng.random((40, 3), "f4")
    part, (sources, targets), _ = gdsl.sample_neighbors(graph, [9, 2], [-1])
    rows = layer(part, (users[sources], items[targets]))
    np.testing.assert_allclose(rows, layer(graph, (users, items))[[9, 2]], atol=1e-6)


def test_relations_draw_uniformly_and_independently():
    stars = np.arange(4000)
    graph = gdsl.Graph(np.tile(np.arange(4), 4000), np.repeat(stars, 4), (4, 4000))
    first, second = ("a", "first", "b"), ("a", "second", "b")
    ids = gdsl.sample_neighbors({first: graph, second: graph}, {"b": stars}, [1], seed=0).edge_ids
    counts = np.bincount(ids[first] % 4 * 4 + ids[second] % 4, minlength=16)
    assert scipy.stats.chisquare(counts).pvalue > 1e-4


@pytest.mark.parametrize("dtype", ["int64", "float32", "datetime64[s]"])
@pytest.mark.parametrize("fanout", [2, -1])
def test_nothing_that_reaches_a_seed_is_as_late_as_its_time(dtype, fanout):
    graphs, rng = shop(), np.random.default_rng(1)
    times = {r: rng.integers(20, size=g.num_edges).astype(dtype) for r, g in graphs.items()}
    seeds = {"item": [5, 5, 8], "user": [5, 1]}
    when = {"user": np.array([9, 0]).astype(dtype), "item": np.array([3, 15, 7]).astype(dtype)}
    sample = gdsl.sample_neighbors(graphs, seeds, [fanout] * 3, edge_time=times, seed_time=when)
    assert_real_edges(graphs, sample)
    for kind, position in ((kind, i) for kind, ids in seeds.items() for i in range(len(ids))):
        frontier, seen, limit = {(kind, position)}, set(), when[kind][position]
        for hop in range(10):  # a deeper model must not see more, either
            seen |= frontier
            reached = set()
            for relation, part in sample.graph.items():
                for v in (v for own, v in frontier if own == relation[2]):
                    assert (times[relation][sample.edge_ids[relation][part.dst == v]] < limit).all()
                    whole = graphs[relation].dst == sample.node_ids[relation[2]][v]
                    earlier = (times[relation][whole] < limit).sum() * (hop < 3)
                    assert (part.dst == v).sum() == (earlier if fanout < 0 else min(earlier, 2))
                    reached |= {(relation[0], u) for u in part.src[part.dst == v]}
            frontier = reached - seen


def test_repeated_seeds_draw_uniformly_among_the_earlier_edges():
    graph, times = gdsl.Graph(np.arange(1, 9), np.zeros(8, int)), np.array([5, 1, 9, 2, 7, 3, 5, 4])
    seeds = np.zeros(4000, int)
    sample = gdsl.sample_neighbors(graph, seeds, [1], 0, edge_time=times, seed_time=seeds + 5)
    counts = collections.Counter(sample.edge_ids.tolist())
    assert sorted(counts) == [1, 3, 5, 7]
    assert scipy.stats.chisquare(list(counts.values())).pvalue > 1e-4


def test_times_are_exact_and_never_stale():
    graph, times = gdsl.Graph([1, 2], [0, 0]), np.array([2**60, 2**60 + 1])

    def seen(times):
        given = {"edge_time": times, "seed_time": [2**60 + 1]}
        return gdsl.sample_neighbors(graph, [0], [-1], **given).edge_ids.tolist()

    assert seen(times) == [0]
    times[:] = times[::-1]
    assert seen(times) == seen(gdsl.constant(times)) == seen(times) == [1]
    times.flags.writeable = True
    times[0] = 0
    assert seen(times) == [0, 1]


def test_a_large_timed_sample_does_not_depend_on_the_thread_count(monkeypatch):
    rng = np.random.default_rng(0)
    graph, seeds = gdsl.Graph(*rng.integers(300, size=(2, 9000)), 300), rng.integers(300, size=2000)
    times = {"edge_time": rng.random(9000), "seed_time": rng.random(2000)}

    def drawn(threads):
        monkeypatch.setenv("GDSL_NUM_THREADS", str(threads))
        sample = gdsl.sample_neighbors(graph, seeds, [8, 5], seed=0, **times)
        return [x.tobytes() for x in (sample.graph.src, *sample[1:])]

    assert drawn(1) == drawn(4)


TIMES = {relation: np.zeros(graph.num_edges) for relation, graph in shop().items()}
GAP = np.where(np.arange(200) == 17, np.nan, 0)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"fanouts": {("user", "likes", "item"): [1]}}, "names .*'likes'.* no relation"),
        ({"fanouts": {BUYS: [1], SOLD: [1, 1]}}, "'buys'.* has 1 hops"),
        ({"fanouts": {BUYS: [-2]}}, r"'buys'.*\[0\]` is -2"),
        ({"seeds": {"shop": [0]}}, "names 'shop'"),
        ({"seeds": [0]}, "`seeds` must be a dict"),
        ({"seeds": {"user": [60]}}, r"seeds\['user'\]\[0\]` is 60"),
        ({"graph": shop() | {KNOWS: gdsl.Graph([0], [1])}}, "has 2 vertices of type 'user'"),
        ({"graph": {"buys": gdsl.Graph([0], [1])}}, "'buys' is no relation"),
        ({"edge_time": None}, "needs both"),
        ({"edge_time": {BUYS: TIMES[BUYS], SOLD: TIMES[SOLD]}}, "no times for .*'knows'"),
        ({"edge_time": TIMES | {KNOWS: GAP}}, r"'knows'.*\[17\]` is missing"),
        ({"edge_time": TIMES | {KNOWS: np.ma.masked_invalid(GAP)}}, r"\[17\]` is missing"),
        ({"edge_time": TIMES | {KNOWS: [0] * 199 + [None]}}, r"\[199\]` is missing"),
        ({"edge_time": TIMES | {KNOWS: np.full(200, "NaT", "M8[s]")}}, "200 of the 200 edges"),
        ({"edge_time": TIMES | {KNOWS: np.zeros(150)}}, "'knows'.* each of the 200 edges"),
        ({"edge_time": TIMES | {KNOWS: ["May"] * 200}}, "Times are numbers"),
        ({"seed_time": {}}, "no times for 'user'"),
        ({"seed_time": {"user": [np.nan]}}, r"seed_time\['user'\]\[0\]` is missing"),
        ({"seed_time": {"user": np.zeros(1, "M8[s]")}}, "but `edge_time` is float64"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    good = {"graph": shop(), "seeds": {"user": [0]}, "fanouts": [1], "edge_time": TIMES}
    with pytest.raises(gdsl.Error, match=message):
        gdsl.sample_neighbors(**good | {"seed_time": [1]} | changes)


NOW = 1_700_000_000_000_000_000
DAYS = ["2020-01-01", "2020-01-02", "2020-01-03"]


@pytest.mark.parametrize(
    "edge_time, seed_time, seen",
    [
        (np.array([NOW - 1, NOW, NOW + 1]), [float(NOW)], [0]),
        (np.array([NOW - 1, NOW, NOW + 1]), np.uint64([NOW + 1]), [0, 1]),
        (np.array([NOW - 1, NOW, NOW + 1]), [np.inf], [0, 1, 2]),
        (np.array([NOW - 256, NOW, NOW + 256], float), [NOW + 1], [0, 1]),
        (np.array(DAYS, "M8[ns]"), np.array(["9999-12-31"], "M8[D]"), [0, 1, 2]),
        (np.array([*DAYS[:2], "9999-12-31"], "M8[s]"), np.array(DAYS[1:2], "M8[ns]"), [0]),
        (np.array([*DAYS[:2], "9999-12-31"], "M8[s]"), np.array(DAYS[2:], "M8[ns]"), [0, 1]),
    ],
)
def test_times_of_two_dtypes_are_compared_exactly(edge_time, seed_time, seen):
    graph = gdsl.Graph([1, 2, 3], [0, 0, 0])
    sample = gdsl.sample_neighbors(graph, [0], [-1], edge_time=edge_time, seed_time=seed_time)
    assert sample.edge_ids.tolist() == seen


def test_seed_times_that_fit_no_one_dtype_are_refused():
    relation = "user", "buys", "item"
    graphs, seeds = {relation: gdsl.Graph([0], [0], (1, 1))}, {"user": [0], "item": [0]}
    times = {"edge_time": {relation: [NOW]}, "seed_time": {"user": [0.5], "item": [NOW + 1]}}
    with pytest.raises(gdsl.Error, match="mixes float64 and int64"):
        gdsl.sample_neighbors(graphs, seeds, [1], **times)
