"""Products on the edges, in tiles or moved to the vertices, against NumPy's evaluation."""

import graphs
import numpy as np
import pytest

import gdsl
from compiler import oracle
from gdsl.ir.core import walk
from gdsl.passes import pipeline


@gdsl.vertex
def filtered_mlp(v, x, A, B):
    near = [e for e in v.in_edges if x[e.src][0, 0] > -0.3]
    return sum(np.tanh(np.tanh((x[e.src] * x[v]) @ A) @ B) for e in near)


@gdsl.edge
def mlp_of_roots(e, w, A):
    return np.sqrt(w[e]) @ A if w[e].min() > 0 else 0


@gdsl.vertex
def many_kinds(v, x, kind, W):
    return sum(np.tanh(x[e.src] @ W[kind[e]]) for e in v.in_edges)


def assert_kernels_agree(layer, args, varying):
    step = gdsl.value_and_grad(lambda *args: np.sin(layer(*args)).sum(), varying)
    expected = oracle.flat(oracle.literally(step, *args))
    for ours, theirs in zip(oracle.flat(step(*args)), expected, strict=True):
        assert np.isfinite(theirs).all()
        oracle.assert_close(ours, theirs)
    return gdsl.explain(step, *args)


def edge_arrays(explained):
    return [x.type for kernel in explained.kernels for x in kernel.writes if x.type[0] == "E"]


def has_tiles(explained):
    return any("tiles of edges" in note.text for note in explained.notes)


@pytest.mark.parametrize("make", graphs.GRAPHS.values())
def test_a_tile_spans_vertices_and_the_pieces_of_a_hub(make, rng):
    graph = make(rng)
    arrays = [graphs.array(shape, graph, rng) for shape in (("V", 2, 24), (24, 23), (23, 8))]
    assert has_tiles(assert_kernels_agree(filtered_mlp, [graph, *arrays], (1, 2, 3)))


def test_a_branch_not_taken_adds_no_nan_to_a_batched_gradient(rng):
    graph = graphs.many_vertices(rng)
    w = rng.uniform(0.1, 1, (graph.num_edges, 32))
    w[rng.integers(0, len(w), 5), 3] = -1
    assert has_tiles(assert_kernels_agree(mlp_of_roots, [graph, w, rng.normal(size=(32, 16))], 2))


def test_each_of_many_kinds_gets_its_own_batches(rng):
    graph = graphs.hubs(rng)
    x, W = graphs.array(("V", 32), graph, rng), graphs.array((12, 32, 16), graph, rng)
    args = [graph, x, rng.integers(0, 11, graph.num_edges), W]
    explained = assert_kernels_agree(many_kinds, args, (1, 3))
    assert has_tiles(explained) and "E[32,16]" not in edge_arrays(explained)


def test_two_typed_weights_on_a_vertex_that_reads_a_wide_row(rng):
    @gdsl.vertex
    def layer(v, x, kind, other, W, U):
        return np.tanh(x[v].mean(0) @ W[kind[v]] + x[v].mean(0) @ U[other[v]])

    graph, kinds = graphs.plain(rng), rng.integers(0, 11, (2, 12))
    x, W, U = (graphs.array(s, graph, rng) for s in (("V", 80, 32), (12, 32, 16), (12, 32, 16)))
    assert_kernels_agree(layer, [graph, x, *kinds, W, U], (4, 5))


def test_the_gradient_of_typed_weights_from_constant_rows(rng):
    @gdsl.vertex
    def layer(v, x, target, kind, W):
        return sum(x[e.src] for e in v.in_edges) @ W[kind[v]] * target[v]

    graph, gradient = graphs.plain(rng), gdsl.grad(lambda *args: layer(*args).sum(), 4)
    x, target = (gdsl.constant(graphs.array(("V", n), graph, rng)) for n in (32, 16))
    args = graph, x, target, rng.integers(0, 11, 12), graphs.array((12, 32, 16), graph, rng)
    oracle.assert_close(gradient(*args), oracle.literally(gradient, *args))


@gdsl.vertex
def known_kinds(v, x, kind, W, A):
    hidden = [(np.tanh((x[e.src] * x[v]) @ A), kind[e]) for e in v.in_edges]
    return sum(np.tanh(h + (h @ W[k] if k >= 0 else 1)) for h, k in hidden)


@pytest.mark.parametrize("kinds", [12, 0])
def test_a_weight_that_only_a_branch_not_taken_names_may_be_nan_or_missing(kinds, rng):
    graph, x, A, *_ = network_arguments(32, rng)
    W = graphs.array((kinds, 32, 32), graph, rng)
    W[-1:] = np.nan
    kind = rng.integers(-1, max(kinds - 1, 0), graph.num_edges)
    assert (kind < 0).any()
    assert_kernels_agree(known_kinds, [graph, x, kind, W, A], (1, 3, 4))


@pytest.mark.parametrize("device", ["cpu", "cuda-emulated"])
def test_the_gradient_of_an_empty_table_leaves_the_other_work_on_its_rows(device, rng):
    scaled = gdsl.edge(lambda e, w, k, table: np.tanh(w[e] * (table[k[e]] if k[e] >= 0 else 1)))
    graph = graphs.plain(rng)
    w, kind = graphs.array(("E", 8), graph, rng), np.full(graph.num_edges, -1)
    with gdsl.device(device):
        assert_kernels_agree(scaled, [graph, w, kind, np.zeros((0, 8))], (1, 3))


def test_a_product_equals_its_own_maximum_on_some_edge(rng):
    best = gdsl.vertex(lambda v, w, A: gdsl.max(w[e] @ A for e in v.in_edges))
    wins = gdsl.vertex(lambda v, w, A, top: sum(w[e] @ A == top[e.dst] for e in v.out_edges))
    count = gdsl.jit(lambda graph, w, A: wins(graph, w, A, best(graph, w, A)).sum(0))
    graph = gdsl.Graph(*rng.integers(0, 390, (2, 3000)), 400)
    w, A = (graphs.array(shape, graph, rng, np.float32) for shape in (("E", 40), (40, 260)))
    assert (count(graph, w, A) == len(set(graph.dst))).all()
    assert "E[260]" in edge_arrays(gdsl.explain(count, graph, w, A))

    # The maximum of constants is computed once, and the comparison at every call.
    each = gdsl.edge(lambda e, w, A, top, vote: (w[e] @ A == top[e.dst]) * vote[e])
    votes = gdsl.jit(lambda graph, w, A, vote: each(graph, w, A, best(graph, w, A), vote).sum(0))
    found = votes(graph, gdsl.constant(w), gdsl.constant(A), np.ones(len(w), np.float32))
    assert (found == len(set(graph.dst))).all()


@gdsl.vertex
def network(v, x, A, B, C, unrelated=None):
    return gdsl.max(np.tanh(np.tanh((x[e.src] * x[v]) @ A) @ B) @ C for e in v.in_edges)


def network_arguments(width, rng):
    graph = graphs.plain(rng)
    weights = (rng.normal(size=(width, width)) / width**0.5 for _ in range(3))
    return [graph, graphs.array(("V", width), graph, rng), *weights]


@pytest.mark.parametrize("width", [12, 100])
def test_the_backward_pass_goes_through_an_edge_network_once(width, rng):
    args = network_arguments(width, rng)
    assert not edge_arrays(gdsl.explain(network, *args))
    kept = edge_arrays(assert_kernels_agree(network, args, (1, 2, 3, 4)))
    assert bool(kept) == (width == 100) and len(kept) <= 3


def test_second_derivatives_of_an_edge_network(rng):
    @gdsl.vertex
    def energy(v, x, A, B):
        return sum(np.tanh(np.tanh((x[e.src] * x[v]) @ A) @ B) for e in v.in_edges)

    def forces(graph, x, A, B):
        return gdsl.grad(lambda x: np.sin(energy(graph, x, A, B)).sum())(x)

    assert has_tiles(assert_kernels_agree(forces, network_arguments(40, rng)[:4], (2, 3)))


def test_the_plan_ignores_other_arguments_and_where_a_product_is_written(rng):
    graph, x, A, B, _ = network_arguments(64, rng)
    pairs = gdsl.edge(lambda e, x: x[e.src] * x[e.dst])
    total = gdsl.vertex(lambda v, m: gdsl.max(m[e] for e in v.in_edges))
    inside = gdsl.edge(lambda e, x, A, B: np.tanh((x[e.src] * x[e.dst]) @ A) @ B)
    by_hand = gdsl.edge(lambda e, p, A, B: (np.tanh(p[e] @ A)[:, None] * B).sum(0))
    spellings = [
        lambda x, A, B: inside(graph, x, A, B),
        lambda x, A, B: np.tanh(pairs(graph, x) @ A) @ B,
        lambda x, A, B: by_hand(graph, pairs(graph, x), A, B),
    ]

    def plan(messages, *others):
        def step(x, A, B, *others):
            loss = lambda *args: total(graph, messages(*args)).sum()  # noqa: E731
            return gdsl.grad(loss, (0, 1, 2))(x, A, B), [other.sum() for other in others]

        explained = gdsl.explain(step, x, A, B, *others)
        return [k.kind for k in explained.kernels if k.kind == "advance"], edge_arrays(explained)

    on_edges = gdsl.edge(lambda e, w: w[e])(graph, np.ones((graph.num_edges, 64)))
    plans = [*map(plan, spellings), plan(spellings[0], on_edges)]
    assert all(found == plans[0] for found in plans)


MESSAGES = {
    "row first": lambda x, W, e: np.tanh(2 * x[e.src] @ W),
    "weight first": lambda x, W, e: np.tanh(W @ x[e.dst]),
    "transposed": lambda x, W, e: np.tanh(W.T @ x[e.src]),
    "heads": lambda x, W, e: np.einsum("hd,hdf->hf", x[e.src].reshape(2, 8), W.reshape(2, 8, 16)),
    "summed": lambda x, W, e: (x[e.src] * x[e.dst]) @ W / e.src.out_degree,
    "summed, weight first": lambda x, W, e: W @ np.sin(x[e.src] - x[e.dst]),
}


@pytest.mark.parametrize("name", MESSAGES)
def test_a_few_typed_weights_leave_the_edges(name, rng):
    @gdsl.vertex
    def layer(v, x, kind, W):
        return sum(MESSAGES[name](x, W[kind[e]], e) for e in v.in_edges if e.src != v)

    graph = graphs.plain(rng)
    x, W = graphs.array(("V", 16), graph, rng), graphs.array((3, 16, 16), graph, rng)
    args = graph, x, rng.integers(-3, 3, graph.num_edges), W
    step = gdsl.value_and_grad(lambda *args: np.sin(layer(*args)).sum(), (1, 3))
    nodes, binding = oracle.traced(step, *args)
    outputs = pipeline.optimise(nodes)
    assert max(x.size for x in walk(outputs) if x.on_edges) <= 3 * 32
    value, dx, dW = oracle.Formulas(outputs)(binding)[:3]

    def loss(*args):
        return np.sin(oracle.literally(layer, *args)).sum()

    oracle.assert_close(value, loss(*args))
    oracle.assert_matches_differences(loss, args, {1: dx, 3: dW}, rng)


VARIANCES = {
    "var": lambda m: m.var(0),
    "square": lambda m: np.square(m - m.mean(0)).mean(0),
    "power, about another point": lambda m: ((m - m.sum(0) / (len(m) + 9)) ** 2).sum(0) / len(m),
}


@pytest.mark.parametrize("name", VARIANCES)
def test_batch_norm_over_the_edges_takes_one_pass_for_its_statistics(name, rng):
    pairs = gdsl.edge(lambda e, x: x[e.src] * x[e.dst] + 100)
    total = gdsl.vertex(lambda v, m: sum(np.tanh(m[e]) for e in v.in_edges))

    def normed(graph, x, gain):
        m = pairs(graph, x)
        return total(graph, (m - m.mean(0)) / np.sqrt(VARIANCES[name](m) + 1e-5) * gain)

    graph = graphs.hubs(rng)
    args = [graph, graphs.array(("V", 5), graph, rng), rng.normal(size=5)]
    assert_kernels_agree(normed, args, (1, 2))
    on_edges = [k for k in gdsl.explain(normed, *args).kernels if k.is_graph_work]
    assert len(on_edges) == 2


def test_an_edge_at_minus_infinity_is_infinitely_far_from_the_maximum(rng):
    doubled = gdsl.edge(lambda e, w: 2 * w[e])
    spread = gdsl.jit(lambda graph, w: (((m := doubled(graph, w)) - m.max(0)) ** 2).sum(0))
    graph = graphs.plain(rng)
    w = graphs.array(("E", 3), graph, rng)
    w[4, 1] = -np.inf
    oracle.assert_close(spread(graph, w), oracle.literally(spread, graph, w))


def test_a_profile_gives_the_rate_of_the_products(rng):
    graph, x, *weights = network_arguments(100, rng)
    profile = gdsl.profile(network, graph, x, *weights)
    assert profile.flops == 3 * 2 * 100 * 100 * graph.num_edges
    assert f"A large product runs at {profile.gemm_rate / 1e9:.0f}" in repr(profile)


def test_only_the_product_flushes_subnormals(rng):
    @gdsl.edge
    def expanded(e, basis, W):
        return (basis[e] * 2) @ W, basis[e] * 2

    graph = graphs.plain(rng)
    basis = np.full((graph.num_edges, 16), 1e-41, np.float32)
    basis[:, 0] = rng.normal(size=graph.num_edges)
    W = rng.normal(size=(16, 32)).astype(np.float32)
    product, doubled = expanded(graph, basis, W)
    oracle.assert_close(product, 2 * basis @ W)
    assert doubled.tobytes() == (2 * basis).tobytes() and doubled[0, 1] > 0
    assert np.float32(1e-41) * np.float32(2) > 0  # this thread's mode is as it was
