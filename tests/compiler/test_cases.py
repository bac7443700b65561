"""Tiny inputs, each aimed at a fault that users of graph libraries hit."""

import layers
import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import gdsl

INF, NAN = np.inf, np.nan


def over_sources(reduction):
    return gdsl.vertex(lambda v, x: reduction(x[e.src] for e in v.in_edges))


def over_messages(reduction):
    return gdsl.vertex(lambda v, w: reduction(w[e] for e in v.in_edges))


def into(*degrees):
    """Vertex i has `degrees[i]` in-edges."""
    dst = np.repeat(np.arange(len(degrees)), degrees)
    return gdsl.Graph(np.zeros_like(dst), dst, len(degrees))


def gradient(layer, graph, *args, of=1):
    return gdsl.grad(lambda graph, *args: layer(graph, *args).sum(), of)(graph, *args)


@pytest.mark.parametrize("vertices", [3, 0])
@pytest.mark.parametrize("name", ["sum", "mean", "max", "min", "var", "std", "logsumexp"])
def test_reductions_of_no_edges(name, vertices):
    layer, graph = over_sources(getattr(gdsl, name)), gdsl.Graph([], [], vertices)
    x = np.ones((vertices, 2))
    assert_array_equal(layer(graph, x), x * (-INF if name == "logsumexp" else 0), strict=True)
    assert_array_equal(gradient(layer, graph, x), 0 * x, strict=True)


def test_extremes_do_not_start_from_zero():
    graph, x = gdsl.Graph([0, 2], [1, 1]), np.array([-4.0, 9, -7])
    assert_array_equal(over_sources(gdsl.max)(graph, x), [0, -4, 0])
    assert_array_equal(over_sources(gdsl.min)(graph, -x), [0, 4, 0])


def test_a_tie_goes_to_the_first_edge():
    graph, x = gdsl.Graph([2, 1, 3], [0, 0, 0]), np.array([0.0, 6, 6, 1])
    largest = over_sources(gdsl.max)
    least = gdsl.vertex(lambda v, x: gdsl.min(-x[e.src] for e in v.in_edges))
    assert (largest(graph, x)[0], least(graph, x)[0]) == (6, -6)
    assert_array_equal(gradient(largest, graph, x), [0, 0, 1, 0])
    assert_array_equal(gradient(least, graph, x), [0, 0, -1, 0])


@pytest.mark.parametrize("first", [1, 1500, 2999])
def test_a_tie_across_the_pieces_of_a_hub_goes_to_the_first_edge(first):
    w = np.zeros(4000)
    w[[first, 3000, 3999]] = 5
    assert np.flatnonzero(gradient(over_messages(gdsl.max), into(4000), w)).tolist() == [first]


@pytest.mark.parametrize("messages", [[NAN, 2, 8], [2, NAN, 8], [2, 8, NAN]])
def test_nan_wins_wherever_it_comes(messages):
    graph, w = into(3, 2), np.array([*messages, 2, 8])
    assert_array_equal(over_messages(gdsl.max)(graph, w), [NAN, 8])
    assert_array_equal(over_messages(gdsl.min)(graph, w), [NAN, 2])


@pytest.mark.parametrize("reduction", [gdsl.var, gdsl.std])
@pytest.mark.parametrize("degree", [3, 3000])
def test_equal_messages_have_exactly_no_spread(reduction, degree):
    graph, w = into(degree, 1), np.array([0.7] * degree + [4])
    assert_array_equal(over_messages(reduction)(graph, w), [0, 0])
    assert_array_equal(gradient(over_messages(reduction), graph, w), 0 * w)


def test_variance_far_from_zero():
    graph, w = into(4), np.array([30001, 30003, 30005, 30007], np.float32)
    assert_allclose(over_messages(gdsl.var)(graph, w), [5], rtol=1e-6)
    assert_allclose(over_messages(gdsl.std)(graph, w), [2.236068], rtol=1e-6)
    assert_allclose(gradient(over_messages(gdsl.var), graph, w), [-1.5, -0.5, 0.5, 1.5], rtol=1e-6)


@gdsl.vertex
def softmax_rows(v, scores, marks):
    alpha = gdsl.softmax(scores[e] for e in v.in_edges)
    return sum(a * marks[e] for a, e in zip(alpha, v.in_edges))


@pytest.mark.parametrize(
    ("degrees", "scores", "weights", "totals"),
    [
        (
            (2, 2),
            [900, 901, -900, -901],
            [0.268941, 0.731059, 0.731059, 0.268941],
            [901.313262, -899.686738],
        ),
        ((3, 2), [-INF, 3, 3, -INF, -INF], [0, 0.5, 0.5, 0, 0], [3.693147, -INF]),
    ],
)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_softmax_of_extreme_scores(degrees, scores, weights, totals, dtype):
    graph, scores, marks = into(*degrees), np.array(scores, dtype), np.eye(5, dtype=dtype)
    marks = marks[: len(scores)]
    assert_allclose(softmax_rows(graph, scores, marks).sum(0)[: len(scores)], weights, atol=1e-6)
    assert_allclose(over_messages(gdsl.logsumexp)(graph, scores), totals, rtol=1e-6)
    assert np.isfinite(gradient(softmax_rows, graph, scores, marks.cumsum(0))).all()
    assert_allclose(gradient(over_messages(gdsl.logsumexp), graph, scores), weights, atol=1e-6)


def test_sums_have_the_same_bits_on_any_number_of_threads(monkeypatch):
    layer = gdsl.vertex(lambda v, w, k: sum(k * w[e] for e in v.in_edges))
    step = gdsl.value_and_grad(lambda graph, w, k: layer(graph, w, k).sum(), 2)
    graph, w = into(200_000), np.tile(np.array([1e8, 3, -1e8, 0.25], np.float32), 50_000)
    seen = set()
    for threads in "127":
        monkeypatch.setenv("GDSL_NUM_THREADS", threads)
        for _ in range(10):
            seen.add(np.array(step(graph, w, np.array(1.1, np.float32))).tobytes())
    assert len(seen) == 1


def test_duplicate_edges_count_twice():
    graph, x = gdsl.Graph([0, 0, 1], [2, 2, 2]), np.array([3.0, 9, 0])
    assert gdsl.vertex(lambda v: v.in_degree)(graph)[2] == 3
    found = [over_sources(r)(graph, x)[2] for r in (gdsl.sum, gdsl.mean, gdsl.var)]
    assert_allclose(found, [15, 5, 8])
    assert_array_equal(gradient(over_sources(gdsl.sum), graph, x), [2, 1, 0])


def test_edge_arrays_keep_the_callers_order():
    graph, w = gdsl.Graph([2, 0, 1], [1, 2, 0]), np.array([10.0, 20, 30])
    x, y = np.array([[2.0], [3], [5]]), np.array([[1.0], [10], [100]])
    assert_array_equal(layers.dot(graph, x, y), [50, 200, 3])
    assert_array_equal(layers.weighted_sum(graph, x, w)[:, 0], [90, 50, 40])
    assert_array_equal(gradient(layers.weighted_sum, graph, x, w, of=2), [5, 2, 3])
    assert (graph.src.tolist(), graph.dst.tolist()) == ([2, 0, 1], [1, 2, 0])


def test_every_way_to_give_an_edge_has_one_direction():
    adj_t = scipy.sparse.csr_array(([1.0], ([1], [0])), shape=(2, 2))
    x, backwards = np.array([4.0, 7]), gdsl.vertex(lambda v, x: sum(x[e.dst] for e in v.out_edges))
    from_matrix, _ = gdsl.Graph.from_scipy(adj_t, rows="dst")
    for graph in (gdsl.Graph([0], [1]), gdsl.Graph(*np.array([[0], [1]])), from_matrix):
        assert_array_equal(over_sources(gdsl.sum)(graph, x), [0, 4])
        assert_array_equal(backwards(graph, x), [7, 0])


def test_self_loops_are_added_once():
    graph = gdsl.Graph([0, 0], [0, 1]).with_self_loops().with_self_loops()
    assert (graph.src.tolist(), graph.dst.tolist()) == ([0, 0, 1], [0, 1, 1])
    assert_array_equal(gdsl.vertex(lambda v: v.in_degree)(graph), [1, 2])
    assert_allclose(layers.gcn(graph, [[2], [6]], [[1]], [0]), [[2], [4.414214]], rtol=1e-6)


@pytest.mark.parametrize("wrong", [4, -1, 2**32 + 1])
def test_an_id_out_of_range_is_named(wrong):
    with pytest.raises(gdsl.Error, match=rf"`src\[0\]` is {wrong},"):
        gdsl.Graph([wrong], [0], 4)
    with pytest.raises(gdsl.Error, match=rf"`dst\[0\]` is {wrong},"):
        gdsl.Graph([0], [wrong], 4)


def test_a_wrong_argument_is_named():
    with pytest.raises(gdsl.Error, match=r"`src\[1\]` is 1.5"):
        gdsl.Graph([0.0, 1.5], [0, 1])
    with pytest.raises(gdsl.Error, match="`src` has 3 ids but `dst` has 2"):
        gdsl.Graph([0, 1, 2], [0, 1])
    graph = gdsl.Graph([0, 1, 2], [1, 2, 3])
    layers.weighted_sum(graph, np.ones((4, 2)), np.ones(3))  # so that a trace is there to misuse
    with pytest.raises(gdsl.Error, match="`w` has 2 rows"):
        layers.weighted_sum(graph, np.ones((4, 2)), np.ones(2))
    with pytest.raises(gdsl.Error, match="`x` has 3 rows"):
        layers.weighted_sum(graph, np.ones((3, 2)), np.ones(3))


def test_views_are_read_as_copies_would_be():
    graph, x = gdsl.Graph([0, 2, 0], [1, 1, 2]), np.array([[1.0, 2, 3], [40, 50, 60]]).T
    assert_array_equal(over_sources(gdsl.sum)(graph, x), [[0, 0], [4, 100], [1, 40]])
    assert_array_equal(over_sources(gdsl.sum)(graph, x[::-1]), [[0, 0], [4, 100], [3, 60]])
