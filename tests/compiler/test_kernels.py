"""Kernels against the evaluator, in the corners that random programs seldom reach."""

import ast
import math
import re

import graphs
import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal

import gdsl
from compiler import oracle
from gdsl import nn
from gdsl.codegen.cpu.printer import RESERVED


def assert_kernels_agree(function, *args):
    expected = oracle.evaluated(function, *args)
    for actual, wanted in zip(oracle.flat(function(*args)), expected, strict=True):
        oracle.assert_close(actual, wanted)


def assert_right_both_ways(function, *args):
    """The value against the literal run, and the gradient against the IR and finite differences."""

    def loss(*args):
        result = function(*args)
        return np.sin(0.1 * result).sum(), result

    varying = tuple(i for i, x in enumerate(args) if isinstance(x, np.ndarray) and x.dtype == float)
    step = gdsl.value_and_grad(loss, varying, has_aux=True)
    assert_kernels_agree(step, *args)
    (_, result), grads = step(*args)
    oracle.assert_close(result, oracle.literally(function, *args))
    oracle.assert_matches_differences(
        lambda *moved: step(*moved)[0][0], args, dict(zip(varying, grads)), np.random.default_rng(0)
    )


@pytest.mark.parametrize("shape", [(), (3, 101)])
def test_every_reducer_on_hubs(shape, rng):
    @gdsl.vertex
    def everything(v, x, w):
        near = [x[e.src] * w[e] for e in v.in_edges if w[e] > -0.3]
        weighted = sum(a * m for a, m in zip(gdsl.softmax(near), near))
        product = gdsl.reduce(lambda a, b: a * b, (1 + 0.01 * m for m in near), 1.0)
        reductions = (gdsl.mean, gdsl.max, gdsl.min, gdsl.var, gdsl.std)
        finite = np.maximum(gdsl.logsumexp(near), -9)
        return np.stack([weighted, product, finite, *(reduction(near) for reduction in reductions)])

    graph = graphs.hubs(rng)
    x, w = (graphs.array(s, graph, rng) for s in (("V", *shape), ("E",)))
    assert_right_both_ways(everything, graph, x, w)


def test_a_custom_reduction_that_closes_over_its_vertex(rng):
    @gdsl.vertex
    def blend(v, x, k):
        messages = (k[v] * x[e.src] for e in v.in_edges)
        return gdsl.reduce(lambda a, b: a + b + k[v] * a * b, messages, 0.0)

    @gdsl.jit
    def beside_an_edge_array(graph, x, k):
        own = gdsl.edge(lambda e, k: k[e.dst])(graph, k)
        first = gdsl.vertex(lambda v, w: sum(w[e] for e in v.out_edges))(graph, own)
        return own, blend(graph, x + 1e-6 * first, k)

    graph = gdsl.Graph(rng.integers(0, 12, 1110), [*range(10), *[11] * 1100])
    x, k = 0.01 * rng.normal(size=(12, 2)), rng.normal(size=(12, 2))
    assert_right_both_ways(blend, graph, x, k)
    assert_kernels_agree(beside_an_edge_array, graph, x, k)


@pytest.mark.parametrize(
    ("combine", "initial"),
    [(np.logaddexp, -np.inf), (lambda a, b: np.sign(a + b) * abs(a + b), 0.0)],
    ids=["logaddexp", "sign"],
)
def test_a_custom_reduction_made_of_library_functions(combine, initial, rng):
    @gdsl.vertex
    def layer(v, x):
        return np.maximum(gdsl.reduce(combine, (x[e.src] for e in v.in_edges), initial), -9)

    assert_right_both_ways(layer, graphs.plain(rng), rng.normal(size=(12, 3)))


WHOLE_ARRAY_WORK = {
    "gathered rows": lambda x, W, ids: x[ids],
    "one row": lambda x, W, ids: x[3] * x[ids[0]],
    "rows of itself": lambda x, W, ids: x[ids][ids] * x[ids],
    "as many ids as rows": lambda x, W, ids: x[ids[:300]] * x + x[ids[:300]].sum(0),
    "slices": lambda x, W, ids: x[1:] * x[:-1],
    "transposed": lambda x, W, ids: x.T @ np.tanh(x @ W),
    "reshaped": lambda x, W, ids: x.reshape(-1, 3) * W[0, :3],
    "extremes": lambda x, W, ids: x.max(0) - x[ids].min() + x.std(0),
    "a row of a weight": lambda x, W, ids: W[ids % 6] @ W.T,
    "weights alone": lambda x, W, ids: (W @ W.T) @ W,
    "no columns": lambda x, W, ids: np.concatenate([x[:, :0], x], 1) @ W + x[:, :0] @ W[:0],
    "an empty result": lambda x, W, ids: x @ W[:, :0],
    "no rows": lambda x, W, ids: (x[ids[:0]] @ W).sum(0) + x[ids[:0]].sum(),
    "an empty stack": lambda x, W, ids: (x[:, None][:, :0] @ W).sum(1),
}


@pytest.mark.parametrize("name", WHOLE_ARRAY_WORK)
def test_whole_array_work(name, rng):
    x, W, ids = rng.normal(size=(300, 6)), rng.normal(size=(6, 7)), rng.integers(0, 300, 1500)
    ids[::5] = ids[1::5] = ids[2::5] = ids[3::5] = 7  # so that one row is a hub
    assert_right_both_ways(gdsl.jit(WHOLE_ARRAY_WORK[name]), x, W, ids)


@pytest.mark.parametrize("name", ["sum", "max", "std", "logsumexp"])
def test_rows_of_no_width(name, rng):
    reduction = getattr(gdsl, name)
    layer = gdsl.vertex(lambda v, x, w: reduction(w[e] * x[e.src] for e in v.in_edges))
    graph = graphs.plain(rng)
    assert_right_both_ways(layer, graph, np.ones((12, 0)), rng.normal(size=graph.num_edges))


@pytest.mark.parametrize("density", [0, 0.2])
@pytest.mark.parametrize(
    "work",
    [lambda s, W, k: (k * s) @ W, lambda s, W, k: np.tanh(s + k) @ W + s.sum(1)[:, None]],
    ids=["kept sparse", "made dense"],
)
def test_sparse_features(work, density, rng):
    dense = np.where(rng.random((9, 300)) < density, rng.normal(size=(9, 300)), 0)
    W, k = rng.normal(size=(300, 5)), np.array(0.3)
    step = gdsl.value_and_grad(lambda *args: np.sin(work(*args)).sum(), (1, 2))
    results = (oracle.flat(step(s, W, k)) for s in (scipy.sparse.csr_array(dense), dense))
    for sparse, wanted in zip(*results):
        oracle.assert_close(sparse, wanted)


def test_dropout_draws_what_the_evaluator_draws(rng):
    layer = gdsl.vertex(lambda v, x: sum(nn.dropout(x[e.src], 0.3, True) for e in v.in_edges))
    step = gdsl.value_and_grad(lambda graph, x: np.sin(layer(graph, x)).sum(), 1)
    for width in (5, 300):
        assert_kernels_agree(step, graphs.hubs(rng), rng.normal(size=(12, width)))


def test_a_weights_gradient_ignores_infinite_rows_that_no_edge_reads(rng):
    layer = gdsl.vertex(lambda v, x, W: gdsl.max(np.log(x[e.src]) @ W for e in v.in_edges))
    x = rng.uniform(1, 2, (12, 6))
    x[9:] = [[0], [-1], [np.inf]]
    assert_right_both_ways(layer, graphs.plain(rng), x, rng.normal(size=(6, 7)))


def test_the_first_of_all_tied_edges_wins_though_edges_run_by_destination():
    near = gdsl.vertex(lambda v, w: sum(w[e] for e in v.in_edges))
    step = gdsl.grad(lambda graph, w: (near(graph, w * w) ** 2).sum() + (w * w).max(), 1)
    assert_array_equal(step(gdsl.Graph([0, 0], [1, 0]), np.ones(2)), [6, 4])


def test_integer_and_boolean_rows(rng):
    @gdsl.vertex
    def count(v, n):
        near = [n[e.src] for e in v.in_edges]
        odd = sum((m % 2 == 1) & ~(m // -3 < 0) for m in near)
        return odd, gdsl.max(near), gdsl.min(near).argmax(), (n[v] > 0).any(), n[v] > 0

    for width in (3, 300):
        args = graphs.hubs(rng), rng.integers(-9, 9, (12, width))
        for actual, wanted in zip(count(*args), oracle.literally(count, *args)):
            assert_array_equal(actual, wanted, strict=True)


def test_a_kernel_uses_no_name_that_a_user_could_take(rng):
    from gdsl.native import simd

    outside_kernels = {"atomic_add", "atomic_load", "give_way", "copy_bytes"}
    outside_kernels |= {"words_at", "call_kernel", "microseconds"}
    only_in_products = {"nonzero_bits", "lowest_bit"}
    # Products hold none of the user's names
    assert set(simd.NAMES) - set(RESERVED.split()) == outside_kernels | only_in_products

    @gdsl.vertex
    def load(v, store, slot, last, shape):
        exp = sum(math.exp(slot[u]) * store[u.src] for u in v.in_edges)
        return exp.reshape(2, 2).T * last[v] + shape

    graph = graphs.hubs(rng)
    shapes = [("V", 4), ("E",), ("V", 2), ()]
    assert_right_both_ways(load, graph, *(graphs.array(shape, graph, rng) for shape in shapes))


@pytest.mark.parametrize("name", ["gcn", "gat", "weighted_sum"])
def test_source_quotes_the_user_and_has_nothing_unused(name, rng):
    layer, args = graphs.case(name, graphs.plain(rng), rng)
    sources = [k.source for k in gdsl.explain(layer, *args).kernels if k.kind != "dense"]
    assert re.search(r"# layers\.py:\d+ .* v\.in_edges", "".join(sources))
    for source in sources:
        nodes = list(ast.walk(ast.parse(source)))
        names = [(x.id, type(x.ctx)) for x in nodes if isinstance(x, ast.Name)]
        made = {x.arg for x in nodes if isinstance(x, ast.arg)} | {name for name, _ in names}
        assert made - {name for name, use in names if use is ast.Load} <= {"worker", "part"}


def test_layers_that_differ_in_names_and_numbers_share_machine_code(rng, monkeypatch, tmp_path):
    first = gdsl.vertex(lambda v, x: sum(np.tanh(0.3 * x[e.src] + x[v]) for e in v.in_edges))
    second = gdsl.vertex(lambda u, h: sum(np.tanh(0.7 * h[f.src] + h[u]) for f in u.in_edges))
    args = graphs.plain(rng), rng.normal(size=(12, 3))
    monkeypatch.setenv("GDSL_CACHE", str(tmp_path))
    assert_kernels_agree(first, *args)
    compiled = set(tmp_path.rglob("*"))
    assert_kernels_agree(second, *args)
    assert set(tmp_path.rglob("*")) == compiled
    assert_kernels_agree(first, args[0], rng.normal(size=(12, 29)))
    assert set(tmp_path.rglob("*")) > compiled
