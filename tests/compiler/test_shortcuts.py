"""Work that the CPU back end leaves out or reorders must not show in any result."""

import re

import graphs
import numpy as np
import pytest
import scipy.sparse
import scipy.special
from numpy.testing import assert_allclose, assert_array_equal

import gdsl
from compiler import oracle
from gdsl import nn


def assert_kernels_agree(function, *args):
    with np.errstate(all="ignore"):
        expected = oracle.evaluated(function, *args)
    for actual, wanted in zip(oracle.flat(function(*args)), expected, strict=True):
        oracle.assert_close(actual, wanted)


def has_an_exact_form(layer, *args):
    """Whether its pass over edges is speculative, and so is followed by a second form."""
    passes = [k for k in gdsl.explain(layer, *args).kernels if k.kind == "advance"]
    return any(len(re.findall("^def ", k.source, re.M)) > 1 for k in passes)


def decisions(function, *args):
    return {note.action for note in gdsl.explain(function, *args).notes}


@gdsl.vertex
def attend(v, score, x):
    alpha = gdsl.softmax(score[e] for e in v.in_edges)
    return sum(a * x[e.src] for a, e in zip(alpha, v.in_edges))


@pytest.mark.parametrize("width", [3, 300])
@pytest.mark.parametrize("level", [0, -15, -30, -120, 75, 85, 200])
def test_softmax_is_right_at_every_level_of_the_scores(level, width, rng):
    graph = graphs.hubs(rng)
    score = np.float32(level + rng.normal(size=graph.num_edges))
    x = np.float32(1e-25 * rng.uniform(1, 2, (12, width)))
    assert has_an_exact_form(attend, graph, score, x)
    for v, row in enumerate(attend(graph, score, x)[1:8], 1):
        weights = scipy.special.softmax(np.float64(score[graph.dst == v]))
        assert_allclose(row, weights @ x[graph.src[graph.dst == v]], rtol=1e-4)


def test_a_plain_sum_needs_no_second_form(rng):
    layer = gdsl.vertex(lambda v, x: sum(x[e.src] for e in v.in_edges))
    assert not has_an_exact_form(layer, graphs.hubs(rng), rng.normal(size=(12, 5)))


@pytest.mark.parametrize("width", [5, 300])
@pytest.mark.parametrize("bad", [np.inf, np.nan])
def test_a_masked_message_adds_nothing_even_if_it_is_not_finite(bad, width, rng):
    layer = gdsl.vertex(lambda v, x, w: sum(w[e] * x[e.src] for e in v.in_edges if w[e] > 0))
    step = gdsl.value_and_grad(lambda graph, x, w: np.sin(layer(graph, x, w)).sum(), (1, 2))
    graph = graphs.hubs(rng)
    x, w = rng.normal(size=(12, width)), rng.normal(size=graph.num_edges)
    w[graph.src == 3], x[3, -1] = -1, bad
    assert has_an_exact_form(layer, graph, x, w)
    assert_kernels_agree(step, graph, x, w)
    assert all(np.isfinite(result).all() for result in oracle.flat(step(graph, x, w)))
    w[graph.src == 3] = 1
    oracle.assert_close(layer(graph, x, w), oracle.literally(layer, graph, x, w))


def test_a_step_that_is_redone_with_care_updates_its_state_once(rng):
    graph, shift = graphs.plain(rng), nn.Parameter(np.zeros(3))
    optimizer = nn.SGD([shift], lr=0.5)

    @gdsl.jit
    def step(graph, score, x):
        optimizer.minimize((attend(graph, score, x) + shift).sum())

    step(graph, np.full(graph.num_edges, 500.0), rng.normal(size=(12, 3)))
    assert_array_equal(shift.value, [-6, -6, -6])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("k", "n"), [(128, 7), (203, 150)])
def test_products_skip_zeros_row_by_row(k, n, dtype, rng):
    density = np.repeat([0.05, 1, 0, 0.2, 0.3, 0.02], 70)[:, None]
    x = (rng.normal(size=(420, k)) * (rng.random((420, k)) < density)).astype(dtype)
    W, g = (rng.normal(size=shape).astype(dtype) for shape in ((k, n), (420, n)))
    step = gdsl.grad(lambda W, x, g: ((x @ W * g).sum(), x @ W), has_aux=True)
    products = [k for k in gdsl.explain(step, W, x, g).kernels if k.kind == "dense"]
    assert any(re.search("tzcnt|bsf|rbit", k.assembly) for k in products)  # finds the next non-zero
    for actual, wanted in zip(step(W, x, g), (x.T @ g, x @ W)):
        oracle.assert_close(actual, wanted)
    x[5, k - 1], g[5], W[3, n - 1] = np.nan, 0, np.inf  # zero wins only in the gradient
    with np.errstate(all="ignore"):
        for actual, wanted in zip(step(W, x, g), (np.nan_to_num(x).T @ g, x @ W)):
            oracle.assert_close(actual, wanted)


@pytest.mark.parametrize(
    ("count", "k", "n"), [(1, 5, 4), (11, 13, 9), (157, 25, 17), (300, 12, 41), (99, 300, 200)]
)
def test_products_of_awkward_sizes(count, k, n, rng):
    step = gdsl.grad(lambda x, W, g: ((x @ W * g).sum(), x @ W), (0, 1), has_aux=True)
    for dtype in (np.float32, np.float64):
        x, W, g = (rng.normal(size=s).astype(dtype) for s in ((count, k), (k, n), (count, n)))
        for actual, wanted in zip(oracle.flat(step(x, W, g)), (g @ W.T, x.T @ g, x @ W)):
            oracle.assert_close(actual, wanted)


def test_rows_between_products_are_never_all_in_memory(rng):
    mlp = gdsl.jit(lambda x, A, B: np.tanh(np.maximum(x @ A, 0) @ B))
    x, A, B = (rng.normal(size=shape) / 9 for shape in ((50_001, 8), (8, 200), (200, 4)))
    oracle.assert_close(mlp(x, A, B), np.tanh(np.maximum(x @ A, 0) @ B))
    assert gdsl.explain(mlp, x, A, B).peak_bytes < len(x) * 200 * 8 / 4
    assert all(kernel.seconds > 0 for kernel in gdsl.profile(mlp, x, A, B).kernels)


OTHER_ROWS = {
    "gathered": lambda h, ids: h[ids] * h,
    "as a weight": lambda h, ids: h @ h.reshape(-1, 300)[:6],
    "as its own weight": lambda h, ids: np.tanh(h @ h.T) @ h,
    "totalled": lambda h, ids: h - h.mean(0),
}


@pytest.mark.parametrize("name", OTHER_ROWS)
def test_work_that_reads_other_rows_waits_for_all_of_them(name, rng):
    work = OTHER_ROWS[name]
    x, W, ids = rng.normal(size=(300, 5)), rng.normal(size=(5, 6)), rng.permutation(300)
    compiled = gdsl.jit(lambda x, W, ids: work(np.tanh(x @ W), ids))
    oracle.assert_close(compiled(x, W, ids), work(np.tanh(x @ W), ids))


LAST_LAYERS = {
    "gcn": lambda: nn.GCNConv(5, 3),
    "attention": lambda: nn.GATv2Conv(5, 3, heads=2, dropout=0.5),
    "max": lambda: nn.SAGEConv(5, 6, aggr="max", normalize=True, root_weight=False, bias=False),
}


@pytest.mark.parametrize("name", LAST_LAYERS)
@pytest.mark.parametrize("also", ["nothing", "all rows", "other rows"])
def test_edges_into_unread_rows_are_skipped_only_if_nothing_reads_them(name, also, rng):
    graph = gdsl.Graph(
        rng.integers(0, 300, 6000), np.r_[rng.integers(0, 290, 4500), [7] * 1500], 300
    )
    first, last = nn.SAGEConv(5, 5), LAST_LAYERS[name]()

    def loss(x, train, other):
        out = last(graph, np.tanh(first(graph, x)))
        seen = {"nothing": out[train], "all rows": out, "other rows": out[other]}[also]
        return np.sin(out[train]).sum(), seen

    step, x = gdsl.grad(loss, has_aux=True), np.float32(rng.normal(size=(300, 5)))
    train, other = np.array([7, 3, 3, 295, 40]), np.arange(100, 120)
    assert_kernels_agree(step, x, train, other)
    train[1:3] = 11, 12  # in place, so what was remembered is stale
    assert_kernels_agree(step, x, train, other)
    assert "skipped" in decisions(step, x, train, other)


def test_a_sum_of_neighbours_and_self_is_multiplied_once_and_first(rng):
    graph, layer = graphs.plain(rng), nn.GINConv(nn.Linear(40, 3), eps=0.3)
    x = np.float32(rng.normal(size=(12, 40)))
    kernels = gdsl.explain(layer, graph, x).kernels
    assert [k.kind for k in kernels if k.kind != "global"] == ["dense", "advance"]
    adjacency = scipy.sparse.coo_array((np.ones(graph.num_edges), (graph.dst, graph.src)), (12, 12))
    for given in (x, scipy.sparse.csr_array(x)):
        oracle.assert_close(layer(graph, given), layer.nn(np.float32(adjacency @ x + 1.3 * x)))
    assert "V[40]" not in gdsl.explain(layer, graph, given).ir


def test_a_gate_needs_one_pass_for_its_gradient_not_two(rng):
    gate = gdsl.vertex(lambda v, k, q: sum(np.tanh(k[v] + q[e.src]) * q[e.src] for e in v.in_edges))
    step = gdsl.grad(lambda *args: np.sin(gate(*args)).sum(), (1, 2))
    args = graphs.plain(rng), *rng.normal(size=(2, 12, 5))
    assert [k.kind for k in gdsl.explain(step, *args).kernels].count("advance") == 2
    assert_kernels_agree(step, *args)


@pytest.mark.parametrize("shape", [(8, 8), (4, 16), (16, 2), (8, 6), (3, 8), (2, 4, 4), (32, 4)])
def test_many_short_sums_in_one_row(shape, rng):
    x = np.float32(rng.normal(size=(5, *shape)))
    folded = gdsl.jit(lambda x: (x.sum(-1), x.max(-1), x.sum(1)))(x)
    for actual, wanted in zip(folded, (x.sum(-1), x.max(-1), x.sum(1))):
        oracle.assert_close(actual, wanted)


def test_sigmoid_over_its_whole_range():
    x = np.float32([*np.linspace(-110, 110, 4093), np.inf, -np.inf, np.nan]).reshape(-1, 16)
    assert_allclose(nn.sigmoid(x), scipy.special.expit(np.float64(x)), rtol=6e-7, atol=1e-38)


def test_a_sum_within_a_row_that_one_condition_selects(rng):
    """The shape of code on which LLVM's vector combiner aborts."""
    chosen = gdsl.jit(lambda c, x, y: np.where(c[:, None] > 0, x, y).sum(-1) * x[:, 0])
    c, x, y = rng.normal(size=9), *rng.normal(size=(2, 9, 41))
    oracle.assert_close(chosen(c, x, y), np.where(c[:, None] > 0, x, y).sum(-1) * x[:, 0])
