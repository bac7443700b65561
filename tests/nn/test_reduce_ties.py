"""The gradient of `gdsl.reduce` where values tie, for results that are smooth all the same."""

import numpy as np
import pytest

import gdsl

INF = np.inf


def top_two(p, q):
    return np.maximum(p[0], q[0]), np.maximum(np.minimum(q[0], p[0]), np.maximum(p[1], q[1]))


def top_two_by_where(p, q):
    ahead = p[0] > q[0]
    second = np.where(ahead, np.maximum(p[1], q[0]), np.maximum(p[0], q[1]))
    return np.maximum(p[0], q[0]), second


def top_two_by_strict_tests(p, q):
    def most(a, b):
        return np.where(a > b, a, b)

    return most(p[0], q[0]), most(np.where(p[0] < q[0], p[0], q[0]), most(p[1], q[1]))


def top_two_by_negation(p, q):
    return np.maximum(p[0], q[0]), np.maximum(-np.maximum(-p[0], -q[0]), np.maximum(p[1], q[1]))


def top_three(p, q):
    second = np.maximum(np.maximum(p[1], np.minimum(p[0], q[0])), q[1])
    middle = np.maximum(np.minimum(p[1], q[0]), np.minimum(p[0], q[1]))
    return np.maximum(p[0], q[0]), second, np.maximum(np.maximum(p[2], middle), q[2])


def sum_of_top(merge, count):
    @gdsl.vertex
    def layer(v, x):
        rest = (-INF + np.zeros(x.shape[1]),) * (count - 1)
        messages = ((x[e.src], *rest) for e in v.in_edges if e.src != e.dst)
        best = gdsl.reduce(merge, messages, (-INF,) * count)
        return sum(np.where(part > -INF, part, 0) for part in best)

    return layer


def crowded(rng, degree):
    """Few distinct values, repeated edges, and self-loops for the filter."""
    graph = gdsl.Graph(rng.integers(0, 12, 12 * degree), rng.integers(0, 11, 12 * degree), 12)
    return graph, rng.integers(0, 3, (12, 2)).astype(float)


def assert_picks_the_top(layer, count, graph, x):
    """Each edge's value is counted once or not at all, and those counted are the greatest."""
    each = gdsl.Graph(
        np.where(graph.src == graph.dst, graph.dst, 12 + np.arange(graph.num_edges)), graph.dst
    )
    values = np.concatenate([x, x[graph.src]])[: each.num_nodes]
    picked = gdsl.grad(lambda values: layer(each, values).sum())(values)
    assert np.isin(picked, [0, 1]).all()
    for v in range(12):
        rows = each.src[(each.dst == v) & (each.src != v)]
        for k in range(2):
            found = np.sort(values[rows, k][picked[rows, k] == 1])
            assert found.tolist() == np.sort(values[rows, k])[-count:].tolist()


TOPS = [
    (top_two, 2),
    (top_two_by_where, 2),
    (top_two_by_strict_tests, 2),
    (top_two_by_negation, 2),
    (top_three, 3),
]


@pytest.mark.parametrize("device", ["cpu", "python"])
@pytest.mark.parametrize(("merge", "count"), TOPS, ids=lambda x: getattr(x, "__name__", x))
def test_equal_values_are_each_counted_once(merge, count, device, rng):
    layer = sum_of_top(merge, count)
    with gdsl.device(device):
        for degree in 1, 2, 5, 20:
            assert_picks_the_top(layer, count, *crowded(rng, degree))


def test_a_repeated_edge():
    graph, layer = gdsl.Graph([0, 3, 0], [1, 1, 1], 4), sum_of_top(top_two, 2)
    grad = gdsl.grad(lambda x: layer(graph, x).sum())(np.array([[3.0], [1], [2], [5]]))
    assert grad.ravel().tolist() == [1, 0, 0, 1]


def test_ties_on_the_emulated_gpu(rng):
    pytest.importorskip("numba_cuda", reason="needs the cuda extra")
    with gdsl.device("cuda-emulated"):
        assert_picks_the_top(sum_of_top(top_two, 2), 2, *crowded(rng, 4))


def test_ties_under_a_memory_limit(rng):
    layer, (graph, x) = sum_of_top(top_two, 2), crowded(rng, 400)
    gradient = gdsl.grad(lambda x: (layer(graph, x) * x).sum())
    x = x + np.arange(12)[:, None] % 5
    expected = gradient(x)
    with gdsl.device("cpu", memory_limit="200KB"):
        assert "chunk" in str(gdsl.explain(gradient, x))
        np.testing.assert_allclose(gradient(x), expected)


def soft_by_hand(p, q):
    return np.maximum(p, q) + np.log1p(np.exp(-np.abs(p - q)))


@pytest.mark.parametrize("combine", [soft_by_hand, np.logaddexp], ids=lambda f: f.__name__)
def test_a_smooth_combine_that_is_written_with_kinks(combine, rng):
    ours = gdsl.vertex(lambda v, x: gdsl.reduce(combine, (x[e.src] for e in v.in_edges), -1e30))
    graph, x = crowded(rng, 4)
    weights = np.exp(x[graph.src])
    totals, expected = np.zeros_like(x), np.zeros_like(x)
    np.add.at(totals, graph.dst, weights)
    np.add.at(expected, graph.src, weights / totals[graph.dst])
    np.testing.assert_allclose(gdsl.grad(lambda x: ours(graph, x).sum())(x), expected)


@pytest.mark.parametrize("first", [True, False])
def test_the_gradient_goes_to_the_edge_that_a_tied_key_chose(first, rng):
    def by_key(p, q):
        keeps = p[0] >= q[0] if first else p[0] > q[0]
        return np.maximum(p[0], q[0]), np.where(keeps, p[1], q[1])

    @gdsl.vertex
    def chosen(v, key, w):
        return gdsl.reduce(by_key, ((key[e.src], w[e]) for e in v.in_edges), (-INF, 0.0))[1]

    graph, x = crowded(rng, 5)
    w = 1.0 + np.arange(graph.num_edges)
    grad = gdsl.grad(lambda w: chosen(graph, x[:, 0], w).sum())(w)
    assert grad.tolist() == np.isin(w, chosen(graph, x[:, 0], w)).tolist()


@pytest.mark.parametrize("name", ["max", "min"])
def test_a_plain_extreme_gives_a_tie_to_the_first_edge(name, rng):
    combine, initial = (np.maximum, -INF) if name == "max" else (np.minimum, INF)
    ours = gdsl.vertex(lambda v, x: gdsl.reduce(combine, (x[e.src] for e in v.in_edges), initial))
    theirs = gdsl.vertex(lambda v, x: getattr(gdsl, name)(x[e.src] for e in v.in_edges))
    graph, x = crowded(rng, 5)
    np.testing.assert_array_equal(
        *(gdsl.grad(lambda x, f: f(graph, x).sum())(x, f) for f in (ours, theirs))
    )
