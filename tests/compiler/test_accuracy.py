"""What runs is about as accurate as what the user wrote, on data with a large common offset."""

import math

import graphs
import numpy as np
import pytest
import scipy.special
from numpy.testing import assert_allclose, assert_array_equal

import gdsl
from compiler import oracle
from gdsl import nn
from gdsl.ir.core import FLOAT64, walk
from gdsl.ir.products import LINEAR, OUTER
from gdsl.passes import pipeline

OFFSETS = {np.float32: 5e6, np.float64: 5e14}


@pytest.fixture(params=["cpu", "cuda-emulated"])
def device(request):
    if request.param == "cuda-emulated":
        pytest.importorskip("numba_cuda", reason="needs the cuda extra")
    with gdsl.device(request.param):
        yield request.param


def near_rows(rng, shape, dtype):
    """Rows with an offset, and exactly the same rows without it, in float64."""
    rows = (OFFSETS[dtype] + 10 * rng.normal(size=shape)).astype(dtype)
    return rows, np.float64(rows - dtype(OFFSETS[dtype]))


def assert_accurate(ours, exact):
    allowed = 50 * np.finfo(ours.dtype).eps * np.abs(exact).max()
    assert_allclose(ours, exact, rtol=0, atol=allowed)


def subtracted_in_turn(v, p, W):
    total = 0
    for e in v.in_edges:
        total += p[e.src]
        total -= p[v]
    return total @ W


DIFFERENCES = {
    "plain": gdsl.edge(lambda e, p, W: (p[e.src] - p[e.dst]) @ W),
    "negated": gdsl.edge(lambda e, p, W: (-p[e.dst] + p[e.src]) @ W),
    "scaled": gdsl.edge(lambda e, p, W: ((p[e.src] / 2 - p[e.dst] / 2) * e.dst.in_degree) @ W),
    "transposed": gdsl.edge(lambda e, p, W: W.T @ (p[e.src] - p[e.dst])),
    "joined": gdsl.edge(
        lambda e, p, W: np.concatenate([np.ones(1), p[e.src, 1:] - p[e.dst, 1:]]) @ W
    ),
    "summed": gdsl.vertex(lambda v, p, W: sum((p[e.src] - p[v]) @ W for e in v.in_edges)),
    "maximum": gdsl.vertex(lambda v, p, W: gdsl.max((p[e.src] - p[v]) @ W for e in v.in_edges)),
    "sum less own": gdsl.vertex(lambda v, p, W: (sum(p[e.src] for e in v.in_edges) - p[v]) @ W),
    "in turn": gdsl.vertex(subtracted_in_turn),
}


@pytest.mark.parametrize("dtype", OFFSETS)
@pytest.mark.parametrize("width", [2, 24, 40])
@pytest.mark.parametrize("name", DIFFERENCES)
def test_a_difference_keeps_its_digits_through_a_product(name, width, dtype, rng):
    layer, ring = DIFFERENCES[name], gdsl.Graph(np.arange(12), np.roll(np.arange(12), 1))
    graph = ring if name == "sum less own" else graphs.plain(rng)
    (p, small), W = near_rows(rng, (12, width), dtype), rng.normal(size=(width, 5)).astype(dtype)

    def loss(p, W):
        out = layer(graph, p, W)
        return (out * out).sum(), out

    step = gdsl.grad(loss, (0, 1), has_aux=True)
    exact = oracle.flat(oracle.literally(step, small, np.float64(W)))
    for ours, theirs in zip(oracle.flat(step(p, W)), exact, strict=True):
        assert_accurate(ours, theirs)


def test_a_second_derivative_keeps_the_digits_of_a_difference(rng):
    graph, (p, small) = graphs.plain(rng), near_rows(rng, (12, 5), np.float32)
    W, g = (np.float32(rng.normal(size=shape)) for shape in ((5, 4), (graph.num_edges, 4)))
    first = gdsl.grad(lambda W, g, p: (DIFFERENCES["negated"](graph, p, W) * g).sum())
    second = gdsl.grad(lambda W, g, p: (first(W, g, p) ** 2).sum(), 1)
    assert_accurate(second(W, g, p), oracle.literally(second, np.float64(W), np.float64(g), small))


def test_a_signed_sum_of_coordinates_keeps_its_digits(rng):
    signed = gdsl.vertex(lambda v, p, sign, W: sum(sign[e] * p[e.src] for e in v.in_edges) @ W)
    p, W = near_rows(rng, (2, 3), np.float32)[0], np.float32(rng.normal(size=(3, 2)))
    ours = signed(gdsl.Graph([0, 1], [0, 0], 2), p, np.float32([1, -1]), W)
    assert_accurate(ours[0], np.float64(p[0] - p[1]) @ W)


def test_far_clusters_and_unread_rows_cost_no_digits(device, rng):
    p, W = near_rows(rng, (6, 24), np.float32)[0], np.float32(rng.normal(size=(24, 5)))
    p[2:4], p[4], p[5] = -p[2:4], np.nan, 1e30
    ours = DIFFERENCES["plain"](gdsl.Graph([0, 2, 1], [1, 3, 1], 6), p, W)
    assert_accurate(ours, np.float64(p[[0, 2, 1]] - p[[1, 3, 1]]) @ W)


def test_edge_conv_on_wide_rows_multiplies_on_the_vertices(rng):
    layer, x = nn.EdgeConv(nn.Linear(128, 64)), np.float32(rng.normal(size=(12, 64)))
    step = gdsl.grad(lambda layer, x, graph: layer(graph, x).sum(), (0, 1))
    work = walk(pipeline.optimise(oracle.traced(step, layer, x, graphs.plain(rng))[0]))
    assert max(node.size for node in work if node.on_edges) == 64
    products = [node for node in work if node.op in (LINEAR, OUTER)]
    assert len(products) == 6 and all(node.dtype != FLOAT64 for node in products)


@pytest.mark.parametrize("dtype", OFFSETS)
def test_a_variance_is_blind_to_an_offset(dtype, device, rng):
    @gdsl.vertex
    def spreads(v, p):
        near = [p[e.src] for e in v.in_edges]
        return gdsl.var(near), gdsl.std([p[v], *near]), gdsl.var(m for m in near if m[0] > p[v, 0])

    graph, (p, small) = graphs.hubs(rng), near_rows(rng, (12, 3), dtype)
    for ours, theirs in zip(spreads(graph, p), oracle.literally(spreads, graph, small)):
        assert_accurate(ours, theirs)


def test_softmax_is_blind_to_an_offset(rng):
    @gdsl.vertex
    def weights(v, p):
        near = np.stack([p[v]] + [p[e.src] for e in v.in_edges])
        return scipy.special.softmax(p[v]), scipy.special.log_softmax(near).max(0)

    graph, (p, small) = graphs.plain(rng), near_rows(rng, (12, 3), np.float32)
    for ours, theirs in zip(weights(graph, p), oracle.literally(weights, graph, small)):
        assert_accurate(ours, theirs)


@pytest.mark.parametrize("dtype", OFFSETS)
def test_whole_logarithms_and_roots_are_exact(dtype):
    n = np.arange(10, dtype=dtype)
    formulas = gdsl.jit(lambda a, b, c, n: (np.log2(a), np.log10(b), np.cbrt(c), np.exp2(3 * n)))
    assert_array_equal(formulas(8**n, 10**n, n**3, n), [3 * n, n, n, 8**n])
    slope = gdsl.grad(lambda x: np.log2(x).sum())(2**n)
    assert_allclose(slope, 1 / (2**n * math.log(2)), rtol=1e-6)


LONG_SUMS = {
    "all": ((20_003, 64), lambda x: x.mean()),
    "columns": ((200_003, 3), lambda x: x.mean(0)),
    "rows": ((2, 500_003), lambda x: x.mean(1)),
    "vector": ((1_000_003,), lambda x: x.mean()),
    "dot": ((1_000_003,), lambda x: (x * 10) @ x / 1_000_003),
}


@pytest.mark.parametrize("dtype", OFFSETS)
@pytest.mark.parametrize("held", [np.asarray, nn.Parameter])
@pytest.mark.parametrize("name", LONG_SUMS)
def test_a_long_sum_keeps_its_digits(name, held, dtype):
    shape, mean = LONG_SUMS[name]
    assert_accurate(gdsl.jit(mean)(held(np.full(shape, 0.1, dtype))), 0.1)


def test_the_mean_at_a_huge_hub_keeps_four_digits():
    mean = gdsl.vertex(lambda v, x: gdsl.mean(x[e.src] for e in v.in_edges))
    ends = np.zeros(6_000_000, np.int32)
    assert_allclose(mean(gdsl.Graph(ends, ends), np.float32([0.1])), 0.1, rtol=1e-4)


def test_a_long_sum_has_each_term_once(device, rng):
    x = rng.integers(-9, 9, (1301, 2)).astype(np.float32)
    sums = gdsl.jit(lambda x, p: (x.sum(0), p.sum(), p.sum(0), p.T.sum(1)))(x, nn.Parameter(x))
    for ours, theirs in zip(sums, (x.sum(0), x.sum(), x.sum(0), x.sum(0))):
        assert_array_equal(ours, theirs)


def test_a_total_keeps_an_infinity(device):
    x = np.float32([[1, np.inf, np.inf], [np.inf, 1, -np.inf], [2, 3, 4]])
    assert_array_equal(gdsl.jit(lambda x: x.sum(0))(x), [np.inf, np.inf, np.nan])
