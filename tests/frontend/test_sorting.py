"""Sorted edges, medians, and `jit`'s sorts, scatters and draws, against plain Python and NumPy."""

import heapq
import itertools
import statistics

import graphs
import numpy as np
import pytest
import scipy.stats
from compiler import oracle

import gdsl
from gdsl import nn


def by_weight(v, w):
    return sorted(v.in_edges, key=lambda e: w[e])


def near(v, x, w):
    return np.stack([x[e.src] * w[e] for e in v.in_edges])


def in_place(v, x, w):
    pairs = [(w[e], x[e.src]) for e in v.in_edges]
    pairs.sort(key=lambda pair: pair[0], reverse=True)
    return gdsl.mean(row for _, row in pairs[:2])


def second_best(v, x, w):
    return x[by_weight(v, w)[-2].src] if v.in_degree > 1 else 0 * x[v]


FORMS = {
    "last": lambda v, x, w: sum(x[e.src] for e in by_weight(v, w)[-2:]),
    "trimmed": lambda v, x, w: sum(x[e.src] for e in by_weight(v, w)[1:-1]),
    "turned": lambda v, x, w: sum(x[e.src] for e in by_weight(v, w)[::-1][:2]),
    "turned slice": lambda v, x, w: sum(x[e.src] for e in by_weight(v, w)[2:0:-1]),
    "reversed": lambda v, x, w: sum(x[e.src] for e in list(reversed(by_weight(v, w)))[:1]),
    "half": lambda v, x, w: sum(x[e.src] for e in by_weight(v, w)[: v.in_degree // 2]),
    "twice": lambda v, x, w: sum(x[e.src] for e in by_weight(v, w)[1:][:2]),
    "filtered": lambda v, x, w: sum([x[e.src] for e in by_weight(v, w) if e.src != v][:2]),
    "two keys": lambda v, x, w: sum(
        x[e.src] for e in sorted(v.in_edges, key=lambda e: (w[e], -int(e.src)), reverse=True)[:2]
    ),
    "sorted again": lambda v, x, w: sum(
        x[e.src] * w[e] for e in sorted(by_weight(v, w), key=lambda e: int(e.src) % 2)[:2]
    ),
    "values": lambda v, x, w: sum(sorted(x[e.src, 0] for e in v.in_edges)[:2]),
    "counted": lambda v, x, w: sum(x[e.src] / i for i, e in enumerate(by_weight(v, w), 1)),
    "best of sorted": lambda v, x, w: x[max(by_weight(v, -w), key=lambda e: w[e] > -9).src],
    "softmax": lambda v, x, w: sum(
        a * x[e.src]
        for a, e in zip(gdsl.softmax(w[e] for e in by_weight(v, w)[:2]), by_weight(v, w)[:2])
    ),
    "stacked": lambda v, x, w: np.stack([x[e.src] for e in by_weight(v, w)])[:2, 1].sum(),
    "in place": in_place,
    "second best": second_best,
    "sort numbers": lambda v, x, w: (np.sort([x[e.src, 0] for e in v.in_edges])[-2:] ** 2).sum(),
    "sort top": lambda v, x, w: np.sort(near(v, x, w), axis=0)[-2:].mean(0),
    "sort turned": lambda v, x, w: np.tanh(np.sort(near(v, x, w), axis=0)[::-1][:3]).sum(0),
    "sort trimmed": lambda v, x, w: np.sort(near(v, x, w), axis=0)[1:-1].sum(0),
    "sort row": lambda v, x, w: np.sort(near(v, x, w), axis=0)[v.in_degree // 2],
    "sort across": lambda v, x, w: np.sort(near(v, x, w).T)[:, :2].max(1),
    "sort within": lambda v, x, w: np.sort(near(v, x, w))[:, 0].sum(),
    "median": lambda v, x, w: np.median([x[e.src, 0] for e in v.in_edges]),
    "median with self": lambda v, x, w: np.median(
        [x[v], *(x[e.src] for e in v.in_edges), 0 * x[v]], axis=0
    ),
    "quantile": lambda v, x, w: np.quantile(near(v, x, w), 0.3, axis=0),
    "percentile": lambda v, x, w: np.percentile(near(v, x, w).T, 100, axis=1),
    "statistics": lambda v, x, w: statistics.median(x[e.src, 0] for e in v.in_edges),
    "heap": lambda v, x, w: sum(x[e.src] for e in heapq.nlargest(2, v.in_edges, lambda e: w[e])),
    "sorted pairs": lambda v, x, w: sum(
        x[a.src] * w[b] for a, b in itertools.combinations(by_weight(v, w)[:3], 2)
    ),
    "median within": lambda v, x, w: np.median(near(v, x, w), axis=1).sum(),
    "argsort within": lambda v, x, w: x[v][np.argsort(-x[v])[:2]],
}


@pytest.mark.parametrize("name", FORMS)
def test_sorted_edges_match_the_literal_run_even_at_ties(name, rng):
    graph, layer = graphs.plain(rng).with_self_loops(), gdsl.vertex(FORMS[name])
    x, w = rng.normal(size=(graph.num_nodes, 3)), rng.integers(1, 4, graph.num_edges) / 2
    oracle.assert_close(
        oracle.evaluated(layer, graph, x, w)[0], oracle.literally(layer, graph, x, w)
    )
    with gdsl.device("python"):
        gradient = gdsl.grad(lambda x: np.sin(layer(graph, x, w)).sum())(x)
        loss = lambda x: np.sin(layer(graph, x, w)).sum()  # noqa: E731
        oracle.assert_matches_differences(loss, [x], {0: gradient}, rng)


def test_a_median_on_hubs_and_with_nan(rng):
    graph, layer = graphs.hubs(rng).with_self_loops(), gdsl.vertex(FORMS["median with self"])
    x = rng.normal(size=(graph.num_nodes, 3))
    x[7, 0], x[3, 1] = np.nan, np.inf
    oracle.assert_close(layer(graph, x, None), oracle.literally(layer, graph, x, None))


@pytest.mark.parametrize(
    "function, message",
    [
        (lambda v, x, w: sum(w[a] * w[b] for a, b in zip(by_weight(v, w), v.in_edges)), "pair up"),
        (lambda v, x, w: sum(sorted(x[e.src] for e in v.in_edges)), "must be one number"),
        (lambda v, x, w: sum(sorted([w[0]] + [w[e] for e in v.in_edges])), "Only one loop"),
        (lambda v, x, w: sum(w[e] for e in by_weight(v, w)[::2]), "step of 2"),
        (lambda v, x, w: (np.sort(near(v, x, w), axis=0) ** 2).sum(), "never laid out"),
        (lambda v, x, w: np.median(near(v, x, w)), "over edges and another axis"),
    ],
)
def test_what_an_order_cannot_give_is_refused(function, message, rng):
    graph = graphs.plain(rng)
    with pytest.raises(gdsl.CompileError, match=message):
        gdsl.vertex(function)(graph, np.ones((graph.num_nodes, 3)), np.ones(graph.num_edges))


def test_a_step_sorts_by_the_parameters_that_it_has_now(rng):
    graph, layer = graphs.plain(rng), gdsl.vertex(FORMS["last"])
    x, start = rng.normal(size=(graph.num_nodes, 3)), rng.normal(size=graph.num_edges)

    @gdsl.jit
    def step(w):
        result = layer(graph, layer(graph, x, w), -w)
        w.value = np.sin(5 * w)
        return result

    w = nn.Parameter(start.copy())
    for _ in range(3):
        expected = oracle.literally(layer, graph, oracle.literally(layer, graph, x, start), -start)
        oracle.assert_close(step(w), expected)
        start = np.sin(5 * start)


def top_k_pooling(x, p):
    score = x @ p
    kept = np.argsort(-score)[:4]
    again = x[kept] * np.tanh(score[kept])[:, None]
    return again[again[:, 0].argsort()]


def nearest_rows(x, p):
    distances = ((x[:, None] - x[None]) ** 2 * p**2).sum(-1)
    return x[np.argpartition(distances, 3, axis=1)[:, :3]].mean(1)


def scatters(x, p):
    ids = (x[:, 0] > 0) + 2 * (x[:, 1] > 0)
    total, peak, count = np.zeros((5, 3)), np.full((5, 3), -1.0), np.ones(5)
    np.add.at(total, ids, x * p)
    np.subtract.at(total, -ids, p)
    np.maximum.at(peak, ids, x)
    np.add.at(count, ids, 1)
    return total / count[:, None] + peak


@pytest.mark.parametrize(
    "function",
    [top_k_pooling, nearest_rows, scatters, lambda x, p: np.sort(x @ p)[2:] * np.median(x @ p)],
)
def test_whole_arrays_are_sorted_and_scattered_as_in_numpy(function, rng):
    compiled = gdsl.jit(function)
    for rows in (9, 9, 14):
        x, p = rng.normal(size=(rows, 3)), rng.normal(size=3)
        oracle.assert_close(compiled(x, p), function(x, p))
    loss = lambda x, p: np.sin(function(x, p)).sum()  # noqa: E731
    found = dict(enumerate(gdsl.grad(loss, (0, 1))(x, p)))
    oracle.assert_matches_differences(loss, [x, p], found, rng)


def test_a_scatter_checks_its_ids_and_never_changes_an_argument(rng):
    def degrees(ids, like):
        out = np.zeros(len(like), dtype=int)
        np.add.at(out, ids, 1)
        return out

    def into_argument(ids, x):
        np.add.at(x, ids, 1)
        return x

    def under_two_names(ids, x):
        out = alias = np.zeros_like(x)
        np.add.at(out, ids, 1)
        return alias

    assert gdsl.jit(degrees)(np.array([2, 0, 2]), np.ones(4)).tolist() == [1, 0, 2, 0]
    for function, message in [
        (degrees, "holds 4, but .* has 4 rows"),
        (into_argument, "writes to the argument"),
        (under_two_names, "shares its memory"),
    ]:
        with pytest.raises(gdsl.Error, match=message):
            gdsl.jit(function)(np.array([2, 4]), np.ones(4))


@gdsl.jit
def draws(x):
    return {
        "norm": (np.random.normal(x, 2.0) - x) / 2,
        "uniform": np.random.rand(len(x)),
        "gumbel_r": np.random.gumbel(size=x.shape),
        "dice": np.random.randint(1, 7, len(x)),
        "coins": np.random.binomial(1, 0.25 + 0 * x),
        "order": np.random.permutation(len(x)),
        "chosen": np.random.choice(x, 50, replace=False),
    }


def test_draws_have_their_distributions_and_follow_the_seed():
    x = np.arange(4000.0)
    gdsl.seed(1)
    first, second = draws(x), draws(x)
    gdsl.seed(1)
    with gdsl.device("python"):
        again = draws(x)
    for name, values in first.items():
        np.testing.assert_allclose(values, again[name], atol=1e-9)
        assert not np.array_equal(values, second[name])
    for name in ("norm", "uniform", "gumbel_r"):
        assert scipy.stats.kstest(first[name], name).pvalue > 1e-3
    assert set(first["dice"]) == {1, 2, 3, 4, 5, 6} and abs(first["coins"].mean() - 0.25) < 0.03
    assert sorted(first["order"]) == list(x) and len(set(first["chosen"]) & set(x)) == 50
    assert len(draws(x[:60])["order"]) == 60


def test_a_gradient_sees_the_draws_of_its_value():
    def loss(scale):
        noise = np.random.normal(0.0, scale)
        return (noise**2).sum(), noise

    scale = np.full(5, 3.0)
    (_, noise), gradient = gdsl.value_and_grad(loss, has_aux=True)(scale)
    oracle.assert_close(gradient, 2 * noise**2 / scale)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("shape", [(3, 2), (0, 2), (3, 0)])
def test_a_sort_of_all_axes_and_a_median_of_nothing_are_numpys(shape, rng):
    def function(x):
        return np.sort(x, None), np.median(x), np.median(x, 0), np.median(x, axis=1)

    x = rng.normal(size=shape)
    for found, expected in zip(gdsl.jit(function)(x), function(x), strict=True):
        np.testing.assert_allclose(found, expected, strict=True)
