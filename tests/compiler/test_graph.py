"""`Graph`: validation, storage, transforms and batches."""

import copy
import gc
import pickle

import graphs
import layers
import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal

import gdsl
from gdsl.graph.segments import Sharing, segments_of


def pairs(graph):
    return list(zip(graph.src.tolist(), graph.dst.tolist()))


@pytest.mark.parametrize(
    ("src", "count", "kind", "message"),
    [
        ([np.nan], None, ValueError, "is nan"),
        ([np.inf], None, ValueError, "is inf"),
        ([2**70], None, ValueError, str(2**70)),
        (np.array([2**63], np.uint64), 4, ValueError, str(2**63)),
        ([True], None, TypeError, "bool"),
        (["0"], None, TypeError, "integer ids"),
        ([None], None, TypeError, "integer ids"),
        ([[0]], None, ValueError, "shape is"),
        ([[0], [0, 1]], None, ValueError, "flat list"),
        (0, None, ValueError, "flat list"),
        ([0], 0, ValueError, "only 0 vertices"),
        ([0], -1, ValueError, "num_nodes"),
        ([0], 2.0, TypeError, "num_nodes"),
        ([0], True, TypeError, "num_nodes"),
        ([0], np.array([2, 2]), TypeError, "num_nodes"),
        ([0], 2**31, ValueError, "num_nodes"),
        ([0], (1, 2, 3), ValueError, "sources, targets"),
        ([0], (None, 3), TypeError, "num_nodes"),
        ([1], (1, 5), ValueError, "only 1 vertices"),
    ],
)
def test_bad_graphs_are_refused(src, count, kind, message):
    with pytest.raises(kind, match=message) as raised:
        gdsl.Graph(src, [0], count)
    assert isinstance(raised.value, gdsl.Error)


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, ">i4", np.uint64, np.float32, object])
def test_ids_of_any_whole_kind_are_accepted(dtype):
    graph = gdsl.Graph(np.array([3, 9, 0], dtype)[::-2], range(2))
    assert (pairs(graph), graph.num_nodes) == ([(0, 0), (3, 1)], 4)


def test_a_graph_is_immutable():
    src = np.array([0, 1], np.int32)
    graph = gdsl.Graph(src, src)
    src[0] = 1
    assert pairs(graph) == [(0, 0), (1, 1)]
    with pytest.raises(ValueError, match="read-only"):
        graph.src[0] = 1


@pytest.mark.parametrize(
    "degrees",
    [[], [0, 0], [1024], [1025], [0, 3000, 0], [1025, 1] * 40, [3] * 2000, [400_000, 0, 5, 2000]],
)
@pytest.mark.parametrize(
    "sharing",
    [Sharing(), Sharing(grain=16), Sharing(source_block=7, by_degree=True), Sharing(whole=True)],
)
def test_tasks_cover_each_edge_and_finish_each_vertex_once(degrees, sharing, rng):
    count = len(degrees)
    dst = rng.permutation(np.repeat(np.arange(count), degrees))
    graph = gdsl.Graph(rng.permutation(dst), dst, count)
    segments = segments_of(graph._grouping("dst"), sharing)
    visits, finishes, owners = np.zeros(len(dst)), np.zeros(count), {}
    table = segments.table.tolist()
    for first, last, part in segments.tasks.tolist():
        for (low, v, piece, merged), (high, _, _, end) in zip(
            table[first:last], table[first + 1 :]
        ):
            edges = segments.order[low:high]
            visits[edges] += 1
            assert (np.diff(edges) > 0).all() and (dst[edges] == v).all()
            assert_array_equal(segments.neighbours[low:high], graph.src[edges])
            assert all(owners.pop(p) == v for p in range(merged, end))
            assert (part >= segments.num_tasks) == (end > merged)
            if piece >= 0:
                assert piece not in owners and piece < segments.num_pieces and not sharing.whole
                owners[piece] = v
            else:
                finishes[v] += 1
    assert_array_equal(visits, 1)
    assert (finishes == 1).all() and not owners


def test_transforms_put_the_given_edges_first():
    graph = gdsl.Graph([0, 1, 2, 2], [1, 0, 0, 2], 4)
    given = pairs(graph)
    assert pairs(graph.undirected()) == [*given, (0, 2)]
    assert pairs(graph.with_self_loops()) == [*given, (0, 0), (1, 1), (3, 3)]
    assert pairs(graph.reversed()) == [pair[::-1] for pair in given]
    assert graph.undirected() is graph.undirected()


def test_ids_whose_product_passes_32_bits_are_told_apart():
    graph = gdsl.Graph([0, 1], [1, 2**16], 2**16 + 1).undirected()
    assert pairs(graph)[2:] == [(1, 0), (2**16, 1)]


@pytest.mark.parametrize("vertices", [0, 2])
def test_transforms_of_no_edges(vertices):
    graph = gdsl.Graph([], [], vertices).undirected().reversed().with_self_loops()
    assert_array_equal(graph.edge_values(np.zeros((0, 3)), "mean"), np.zeros((vertices, 3)))


def test_a_bipartite_graph_reverses_and_has_no_other_transform():
    graph = gdsl.Graph([4], [1], (5, 2))
    assert (graph.num_src, graph.num_dst, graph.reversed().num_nodes) == (5, 2, (2, 5))
    for transform in (graph.undirected, graph.with_self_loops):
        with pytest.raises(gdsl.Error, match="bipartite"):
            transform()


def test_edge_values_follow_a_chain_of_transforms():
    undirected = gdsl.Graph([0, 2], [1, 1], 4).undirected()
    graph = undirected.with_self_loops()
    assert_array_equal(graph.edge_values([2, 5], 7), [2, 5, 2, 5, 7, 7, 7, 7], strict=True)
    assert_array_equal(graph.edge_values([2, 5], "mean"), [2, 5, 2, 5, 2, 3.5, 5, 0])
    assert_array_equal(graph.edge_values([1, 2, 3, 4]), [1, 2, 3, 4, 0, 0, 0, 0])
    assert_array_equal(graph.reversed().edge_values([2, 5], 0.5), [2, 5, 2, 5] + [0.5] * 4)
    assert graph.edge_values(np.ones((2, 3, 2), np.float32), "mean").shape == (8, 3, 2)


@pytest.mark.parametrize(
    ("dtype", "fill"), [(np.uint8, -1), (np.int8, 300), (bool, 2), (int, -np.inf), (int, np.nan)]
)
@pytest.mark.filterwarnings("error")
def test_a_fill_that_the_dtype_cannot_hold_is_kept(dtype, fill):
    graph = gdsl.Graph([0], [1]).with_self_loops()
    assert_array_equal(graph.edge_values(np.ones(1, dtype), fill), [1, fill, fill])


@pytest.mark.parametrize(
    ("values", "fill", "message"),
    [([1, 2], 0, "2 rows"), (1, 0, "one row for each edge"), ([1], "max", "'max'")],
)
def test_bad_edge_values_are_refused(values, fill, message):
    with pytest.raises(gdsl.Error, match=message):
        gdsl.Graph([0], [1]).with_self_loops().edge_values(values, fill)


@pytest.mark.parametrize("layout", ["csr", "csc", "coo", "lil"])
@pytest.mark.parametrize("shape", [(5, 5), (4, 6)])
def test_from_scipy_is_the_matrix_product(layout, shape, rng):
    dense = np.where(rng.random(shape) < 0.4, rng.normal(size=shape), 0)
    for rows, product in (("dst", dense), ("src", dense.T)):
        graph, w = gdsl.Graph.from_scipy(scipy.sparse.coo_array(dense).asformat(layout), rows=rows)
        x = rng.normal(size=(product.shape[1], 2))
        np.testing.assert_allclose(layers.weighted_sum(graph, x, w), product @ x, atol=1e-12)


def test_from_scipy_refuses_what_it_cannot_read():
    with pytest.raises(gdsl.Error, match="`rows` is 'row'"):
        gdsl.Graph.from_scipy(scipy.sparse.eye_array(2), rows="row")
    with pytest.raises(gdsl.Error, match="ndarray"):
        gdsl.Graph.from_scipy(np.eye(2), rows="src")


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_keeps_its_history_and_none_of_its_addresses(clone, rng):
    parent = graphs.hubs(rng)
    graph, x = parent.undirected().with_self_loops(), rng.normal(size=(12, 2))
    w = rng.normal(size=parent.num_edges)
    unused = pickle.dumps(graph)
    expected = layers.weighted_sum(graph, x, graph.edge_values(w, 1))
    twin = clone(graph)
    assert len(pickle.dumps(graph)) == len(unused) and not np.shares_memory(twin.src, graph.src)
    del parent, graph
    gc.collect()
    assert_array_equal(layers.weighted_sum(twin, x, twin.edge_values(w, 1)), expected)


def test_a_batch_is_the_disjoint_union():
    members = [gdsl.Graph([0], [1]), gdsl.Graph([], [], 0), gdsl.Graph([0], [0])]
    members.append(members[1])
    batch = gdsl.batch(iter(members))
    assert (pairs(batch.graph), batch.num_graphs) == ([(0, 1), (2, 2)], 4)
    assert batch.graph_ids.tolist() == [0, 0, 2]
    assert batch.unbatch() == members
    assert batch.unbatch([3, 5, 7]) == [[3, 5], [], [7], []]
    assert gdsl.batch([]).graph.num_nodes == 0


def test_bad_batches_are_refused():
    graph = gdsl.Graph([0], [1])
    with pytest.raises(gdsl.Error, match=r"`graphs\[1\]` is a str"):
        gdsl.batch([graph, "graph"])
    with pytest.raises(gdsl.Error, match="bipartite"):
        gdsl.batch([gdsl.Graph([0], [0], (1, 2))])
    with pytest.raises(gdsl.Error, match="3 rows for 2 vertices"):
        gdsl.batch([graph]).unbatch([1, 2, 3])


@pytest.mark.parametrize(
    ("vertices", "edges"), [(1, 0), (3, 20_000), (300, 40_000), (2**31 - 3, 9)]
)
def test_undirected_adds_exactly_the_missing_reverses(vertices, edges):
    src, dst = np.random.default_rng(0).integers(vertices, size=(2, edges)).tolist()
    present = set(zip(src, dst))
    missing = [e for e in range(edges) if (dst[e], src[e]) not in present]
    graph = gdsl.Graph(src, dst, vertices).undirected()
    assert graph.src.tolist() == src + [dst[e] for e in missing]
    assert graph.edge_values(np.arange(edges)).tolist() == [*range(edges), *missing]
