"""Ids that lie on the GPU are checked, sorted and shared out there, with the host's results.

The tests that count copies need the fake of CuPy. The others also run on a real GPU.
"""

import copy
import gc

import layers
import numpy as np
import pytest
from scale.chunking import limit_for

import gdsl
from gdsl import frontier, nn
from gdsl.codegen.cuda.mappings import MAPPINGS
from gdsl.errors import DataError, DataTypeError
from gdsl.graph import gpu_arrays
from gdsl.runtime.cuda import drivers
from gdsl.runtime.devices import BALANCES
from gdsl.streaming.shares import balanced_shares


def moved(cupy, graph):
    there = gdsl.Graph(cupy.asarray(graph.src), cupy.asarray(graph.dst), graph.num_nodes)
    assert there._gpu_ids
    return there


def is_fetched(graph):
    return any("on_host" in vars(ids) for ids in graph._gpu_ids.values())


def assert_same(on_gpu, expected):
    np.testing.assert_array_equal(on_gpu.get(), expected, strict=True)


def copied_out(machine, work):
    machine.copied_out.clear()
    work()
    return list(machine.copied_out)


def shapes(rng):
    hubs = rng.integers(0, 5000, (2, 9000))
    hubs[1, :3000], hubs[1, 3000:3100], hubs[0, ::9] = 4500, 7, 11
    yield gdsl.Graph(*hubs, 5100)
    yield gdsl.Graph([0], [0])
    yield gdsl.Graph([2] * 70, [1] * 70, 4)
    yield gdsl.Graph(rng.integers(0, 9, 50), rng.integers(0, 3, 50), (9, 5))


@pytest.mark.parametrize("balance", BALANCES)
def test_groupings_degrees_and_plans_are_the_hosts(cupy, balance, rng):
    for graph in shapes(rng):
        there = moved(cupy, graph)
        for end, cut in (("dst", None), ("src", 3)):
            ours, theirs = there._grouping(end).on_gpu, graph._grouping(end)
            for name in ("start", "order", "neighbours"):
                assert_same(getattr(ours, name), getattr(theirs, name))
            assert_same(there._bound_degree(end).values, graph._degree(end))
            assert there._grouping(end).extent() == theirs.extent()
            found, expected = (MAPPINGS[balance].plan(x.start, 8, cut) for x in (ours, theirs))
            assert found.pieces == expected.pieces
            for mine, other in zip(found.launches, expected.launches, strict=True):
                assert_same(mine.work, other.work)
                for name, value in other.arguments.items():
                    if isinstance(value, int):
                        assert type(mine.arguments[name]) is int and mine.arguments[name] == value
                    else:
                        assert mine.arguments[name].flags.c_contiguous
                        assert_same(mine.arguments[name], value)
        assert not is_fetched(there)


@pytest.mark.parametrize("dtype", ["i4", "i8", "u1", "u8", "f4"])
def test_ids_of_any_type_and_stride_make_a_graph_of_their_own(cupy, dtype, rng):
    pairs = rng.integers(0, 20, (60, 2)).astype(dtype)
    given, rows = cupy.asarray(pairs), cupy.asarray(pairs.T.copy())
    graphs = gdsl.Graph(given[::2, 0], given[::2, 1]), gdsl.Graph.from_edge_index(rows[:, ::2])
    given.fill(99), rows.fill(99)
    expected = gdsl.Graph(*pairs[::2].T)
    for graph in graphs:
        assert bool(graph._gpu_ids) == (dtype != "f4")
        for transform in ("with_self_loops", "reversed", "undirected"):
            ours, theirs = (getattr(x, transform)() for x in (graph, expected))
            assert bool(ours._gpu_ids) == (dtype != "f4" and transform != "undirected")
            assert ours.num_nodes == theirs.num_nodes
            np.testing.assert_array_equal([ours.src, ours.dst], [theirs.src, theirs.dst])


@pytest.mark.parametrize(
    ("src", "dst", "count"),
    [
        ([0, -1], [0, 1], None),
        ([0, 1], [3, 1], 3),
        ([0, 2**32], [0, 1], 3),  # which would be 0 in 32 bits
        ([0, 2**40], [0, 1], None),
        ([0, 1], [0, 4], (5, 4)),
        ([0, 1], [0], None),
        ([[0, 1]], [[0, 1]], None),
        ([0.5], [0], None),
        ([True], [False], None),
    ],
)
def test_wrong_ids_raise_as_on_the_host(cupy, src, dst, count):
    with pytest.raises((DataError, DataTypeError)) as expected:
        gdsl.Graph(np.array(src), np.array(dst), count)
    with pytest.raises(expected.type) as found:
        gdsl.Graph(cupy.asarray(np.array(src)), cupy.asarray(np.array(dst)), count)
    assert str(found.value) == str(expected.value)


@pytest.mark.parametrize("count", [0, 3])
def test_a_graph_with_no_edges(cupy, count):
    graph = gdsl.Graph.from_edge_index(cupy.asarray(np.zeros((2, 0), int)), count)
    x = cupy.asarray(np.ones((count, 7), "f4"))
    assert_same(layers.weighted_sum(graph, x, np.zeros(0, "f4")), np.zeros((count, 7), "f4"))


@pytest.mark.parametrize("balance", BALANCES)
def test_kernels_give_the_same_bits_as_with_ids_from_the_host(cupy, graph, balance, rng):
    x, w = rng.normal(size=(graph.num_nodes, 7)).astype("f4"), rng.normal(size=56).astype("f4")
    there = moved(cupy, graph)
    with gdsl.device("cuda", balance, cut=5):
        found, expected = (layers.weighted_sum(g, x, w) for g in (there, graph))
    np.testing.assert_array_equal(found, expected)
    assert not is_fetched(there)


def test_a_constant_edge_array_is_sorted_there(cupy, graph, rng):
    x, there = rng.normal(size=(graph.num_nodes, 7)).astype("f4"), moved(cupy, graph)
    for _ in range(2):
        w = gdsl.constant(rng.normal(size=graph.num_edges).astype("f4"))
        with gdsl.device("cuda"):
            np.testing.assert_array_equal(*(layers.weighted_sum(g, x, w) for g in (there, graph)))
    assert not is_fetched(there)


@gdsl.jit
def step(layer, optimizer, graph, x, ids, y):
    loss = nn.cross_entropy(layer(graph, x)[ids], y)
    optimizer.minimize(loss)
    return loss


def learner(kind):
    gdsl.seed(0)
    layer = kind(6, 4)
    return layer, nn.SGD(layer.parameters(), lr=0.1)


def batch(rng, vertices):
    ends = rng.integers(0, vertices - 1, (2, 4 * vertices))
    x = rng.normal(size=(vertices, 6)).astype("f4")
    return ends, x, rng.integers(-vertices, vertices, vertices), rng.integers(0, 4, vertices)


@pytest.mark.parametrize("kind", [nn.GCNConv, nn.GATConv])
def test_a_step_on_a_new_graph_copies_only_a_few_numbers(machine, kind, rng, monkeypatch):
    monkeypatch.setattr("gdsl.runtime.pruning.LEAST_ROWS", 0)
    assert gpu_arrays.cupy_works(0)
    model, copies = learner(kind), []
    for vertices in (12, 80):
        ends, *rest = map(machine.asarray, batch(rng, vertices))
        machine.copied_out.clear(), machine.copied_in.clear()
        step(*model, gdsl.Graph.from_edge_index(ends, vertices), *rest)
        copies.append(list(machine.copied_out))
    assert copies[0] == copies[1] and max(copies[0]) <= 16 and sum(copies[0]) < 160
    assert sum(machine.copied_in) < 100  # the optimiser's numbers


def test_training_matches_the_host_and_a_wrong_id_changes_nothing(cupy, rng):
    ours, theirs = learner(nn.GCNConv), learner(nn.GCNConv)
    ends, x, ids, y = batch(rng, 12)
    graph = gdsl.Graph(*ends, 12)
    there, given = moved(cupy, graph), list(map(cupy.asarray, (x, ids, y)))
    for new in (ids, ids, ids[::-1].copy()):  # the last is written into the same array
        given[1][...] = cupy.asarray(new)
        with gdsl.device("cuda"):
            assert step(*ours, there, *given).get() == step(*theirs, graph, x, new, y)
    for place, wrong in ((1, 12), (1, -13), (1, 2**32), (2, 4), (2, -1)):
        args = [x, ids.copy(), y.copy()]
        args[place][5] = wrong
        with pytest.raises(DataError) as expected, gdsl.device("cuda"):
            step(*theirs, graph, *args)
        with pytest.raises(DataError) as found:
            step(*ours, there, *map(cupy.asarray, args))
        assert str(found.value) == str(expected.value)
    np.testing.assert_equal(ours[0].state_dict(), theirs[0].state_dict())


def test_ids_that_have_not_changed_are_not_sorted_again(machine, rng):
    model, (ends, *rest) = learner(nn.GCNConv), map(machine.asarray, batch(rng, 12))
    graph = gdsl.Graph.from_edge_index(ends, 12)
    step(*model, graph, *rest)
    # The two checks' answers, and that `ids` is what it was.
    assert copied_out(machine, lambda: step(*model, graph, *rest)) == [16, 1]


def test_features_stay_there_and_only_ids_are_sent(machine, rng):
    table = rng.normal(size=(500, 16)).astype("f4")
    rows = gdsl.jit(lambda x, ids: np.tanh(x[ids]))
    for x in (gdsl.constant(table), machine.asarray(table)):
        for _ in range(2):
            ids = rng.integers(0, 500, 9)
            machine.copied_in.clear()
            with gdsl.device("cuda"):
                found = rows(x, ids)
        assert machine.copied_in == [ids.nbytes]
        np.testing.assert_allclose(gpu_arrays.fetched(found), np.tanh(table[ids]), atol=1e-6)


def test_a_sampled_fit_sends_no_features_if_they_fit(machine, rng, monkeypatch):
    x, graph = rng.normal(size=(40, 17)).astype("f4"), gdsl.Graph(*rng.integers(40, size=(2, 200)))
    data = gdsl.Dataset(graph, x, y=rng.integers(3, size=40), train=np.arange(12))
    model = nn.SAGEConv(17, 3)

    def fit():
        machine.copied_in.clear()
        with gdsl.device("cuda"):
            options = {"fanouts": [3], "batch_size": 6, "progress": False}
            gdsl.fit(trained := copy.deepcopy(model), data, 1, **options)
        rows = [n // x[0].nbytes for n in machine.copied_in if n % x[0].nbytes == 0]
        return trained.state_dict(), [n for n in rows if n >= 6]

    there, sent = fit()
    assert sent == [40]
    monkeypatch.setattr(drivers.driver_for("cuda"), "free_bytes", lambda: 3 * x.nbytes)
    uploaded, sent = fit()
    assert len([n for n in sent if n < 40]) == 2
    for name, value in uploaded.items():
        np.testing.assert_allclose(there[name], value, atol=1e-5)


def test_integers_that_follow_from_the_graph_stay_there(cupy, graph, rng):
    @gdsl.vertex
    def by_degree(v, table):
        reach = sum(e.src.in_degree for e in v.in_edges)
        return table[reach % 5] * sum(table[e.src.out_degree % 5] for e in v.in_edges)

    gradient = gdsl.grad(lambda table, graph: np.sin(by_degree(graph, table)).sum())
    there, table = moved(cupy, graph), rng.normal(size=(5, 2))
    with gdsl.device("cuda"):
        found = gradient(table, there)
    with gdsl.device("python"):
        np.testing.assert_allclose(found, gradient(table, graph))
    assert not is_fetched(there)


def test_what_needs_ids_on_the_host_fetches_them_once(machine, graph, rng):
    x, w = rng.normal(size=(graph.num_nodes, 7)).astype("f4"), rng.normal(size=56).astype("f4")
    there, expected = moved(machine.cupy, graph), layers.weighted_sum(graph, x, w)

    def uses(graph):
        for name in ("cpu", "python"):
            with gdsl.device(name):
                np.testing.assert_allclose(layers.weighted_sum(graph, x, w), expected, atol=1e-5)
        sample = gdsl.sample_neighbors(graph, [5], [3], 0)
        return sample.edge_ids, copy.deepcopy(graph).src, gdsl.batch([graph]).graph.dst

    assert (
        copied_out(machine, lambda: np.testing.assert_equal(uses(there), uses(graph))) == [224] * 2
    )
    shares = (balanced_shares(14, [g._bound("dst")], 3, 8) for g in (there, graph))
    np.testing.assert_array_equal(*shares)
    limit = limit_for(2, "cuda", layers.weighted_sum, graph, x, w)
    for options in ({"name": "cuda-emulated"}, {"name": "cuda", "memory_limit": limit}):
        with gdsl.device(**options):
            np.testing.assert_allclose(layers.weighted_sum(there, x, w), expected, atol=1e-5)


@pytest.mark.parametrize("start", [None, [2]])
def test_a_functor(cupy, graph, start):
    def count(e, seen):
        frontier.atomic_add(seen, e.dst, 1)

    expected = np.zeros(graph.num_nodes, "i4")
    seen = cupy.asarray(expected)
    frontier.advance(moved(cupy, graph), count, seen, frontier=start)
    frontier.advance(graph, count, expected, frontier=start)
    assert_same(seen, expected)


def test_ids_written_on_another_stream_are_waited_for(cupy, rng):
    model, given, losses = learner(nn.GCNConv), batch(rng, 12), []
    for _ in range(2):
        with cupy.cuda.Stream(non_blocking=True) as stream:
            ends, *rest = map(cupy.asarray, given)
            graph = gdsl.Graph.from_edge_index(ends, 12)
            ends.fill(0)
            losses.append(step(*model, graph, *rest).get())
            assert cupy.cuda.get_current_stream() is stream
    model, graph = learner(nn.GCNConv), gdsl.Graph(*given[0], 12)
    np.testing.assert_allclose(losses, [step(*model, graph, *given[1:]) for _ in losses], 1e-5)


def test_a_graph_on_another_gpu_goes_by_the_host_and_frees_its_memory(machine, graph, rng):
    x, w = rng.normal(size=(graph.num_nodes, 7)).astype("f4"), rng.normal(size=56).astype("f4")
    with gdsl.device("cuda"):
        expected, before = layers.weighted_sum(graph, x, w), machine.used_bytes
        for gpu in (1, 0):
            with machine.cupy.cuda.Device(gpu):
                there = moved(machine.cupy, graph)
            np.testing.assert_array_equal(layers.weighted_sum(there, x, w), expected)
            assert is_fetched(there) == bool(gpu)
    del there
    gc.collect()
    assert machine.used_bytes == before


def test_the_host_sorts_if_cupy_cannot(machine, graph, rng, monkeypatch):
    x, w = rng.normal(size=(graph.num_nodes, 7)).astype("f4"), rng.normal(size=56).astype("f4")
    there = moved(machine.cupy, graph)
    monkeypatch.setattr(machine.cupy, "argsort", lambda keys: machine.malloc(1 << 50))
    gpu_arrays.cupy_works.cache_clear()
    try:
        with pytest.warns(UserWarning, match="sorts ids on the host"):
            refused = gdsl.Graph(machine.asarray(graph.src), machine.asarray(graph.dst), 14)
    finally:
        gpu_arrays.cupy_works.cache_clear()
    assert not refused._gpu_ids
    with gdsl.device("cuda"):
        found = [layers.weighted_sum(g, x, w) for g in (there, refused, graph)]
    np.testing.assert_array_equal(found[:2], [found[2]] * 2)
