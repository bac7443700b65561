"""Loops that use two edges at once, against the literal run and finite differences."""

import itertools
import os

import graphs
import more_layers
import numpy as np
import pytest
from cases import thorough, with_thorough
from compiler import oracle

import gdsl
from gdsl import nn

FULL = bool(os.environ.get("GDSL_TEST_FULL"))


def case(name, graph, rng):
    arrays = [graphs.array(shape, graph, rng) for shape in more_layers.CASES[name]]
    return getattr(more_layers, name), [graph, *arrays]


def gradient_of(layer, args):
    def loss(*args):
        result = layer(*args)
        return np.sin(np.where(np.isnan(result), 0, result)).sum()

    return gdsl.grad(loss, tuple(range(1, len(args)))), loss


def cases_for(device, quick):
    return [
        (name, device) if name in quick else thorough(name, device) for name in more_layers.CASES
    ]


@pytest.mark.parametrize(
    ("name", "device"),
    cases_for("cpu", more_layers.CASES) + cases_for("cuda-emulated", {"other_bonds", "strongest"}),
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_layers_match_the_literal_run_and_its_differences(name, device, rng):
    for make in (graphs.plain, graphs.no_edges, graphs.no_vertices):
        layer, args = case(name, make(rng), rng)
        gradient, loss = gradient_of(layer, args)
        with gdsl.device(device):
            result, found = layer(*args), gradient(*args)
        oracle.assert_close(result, oracle.literally(layer, *args))
        literal = lambda *xs: oracle.literally(loss, *xs)  # noqa: B023, E731
        oracle.assert_matches_differences(literal, args, dict(enumerate(found, 1)), rng)


@pytest.mark.parametrize("name", more_layers.CASES)
def test_second_derivatives_match_differences(name, rng):
    layer, args = case(name, graphs.plain(rng), rng)
    first, _ = gradient_of(layer, args)

    @gdsl.jit
    def norm(*args):
        return sum((part**2).sum() for part in first(*args))

    second = gdsl.grad(norm, tuple(range(1, len(args))))
    with gdsl.device("cpu" if FULL or name == "directional" else "python"):
        found = second(*args)
    with gdsl.device("python"):
        oracle.assert_matches_differences(norm, args, dict(enumerate(found, 1)), rng)


def others(e):
    return [k for k in e.src.in_edges if k.src != e.dst]


def attention(e, x, w):
    alpha = gdsl.softmax(w[e] * w[k] for k in e.src.in_edges)
    return sum(x[k.src] * a for k, a in zip(e.src.in_edges, alpha))


def by_position(e, x, w):
    alpha = gdsl.softmax([w[e] * w[k] for k in others(e)])
    return sum(alpha[i] * x[k.src] for i, k in enumerate(others(e)))


def accumulators(e, x, w):
    total, best, product = x[e.src], -np.inf, 1.0
    for k in e.src.in_edges:
        total = total + x[k.src]
        if k.src == e.dst:
            continue
        total = total - w[e] * x[k.src] + w[k]
        best = max(best, w[k] * w[e])
        product *= 1 + w[k] * w[e]
    return total * product + np.tanh(best)


def nearest(e, x, w):
    if not others(e):
        return 0 * x[e.src]
    return x[min(others(e), key=lambda k: abs(w[k] - w[e])).src]


def statistics(e, x, w):
    rows = [x[k.src] * w[k] for k in others(e)]
    return gdsl.mean(rows) + gdsl.max(rows) + gdsl.var(rows) + len(rows)


def two_filters(e, x, w):
    return sum(x[k.src] for k in e.dst.out_edges if k != e and w[k] > 0)


def torsions(e, x, w):
    return sum(
        np.sin(x[j.src] * w[k] - x[e.dst])
        for k in others(e)
        for j in k.src.in_edges
        if j.src != e.src
    )


def two_hops(v, x, w):
    return sum(w[e] * np.tanh(sum(x[k.src] for k in others(e))) for e in v.in_edges)


def one_list_twice(v, x, w):
    near = [w[e] * x[e.src] for e in v.in_edges if w[e] > -0.3]
    return sum(np.tanh(a @ b) * a for a in near for b in near)


def statement_loops(v, x, w):
    total = 0
    for a in v.in_edges:
        for b in v.out_edges:
            if int(a.src) < int(b.dst):
                total += np.concatenate([x[a.src] * w[b], x[b.dst]])
    return total


def self_attention(v, x, w):
    def attended(a):
        alpha = gdsl.softmax(x[a.src] @ x[b.src] for b in v.in_edges)
        return sum(p * w[b] for p, b in zip(alpha, v.in_edges))

    return gdsl.mean(attended(a) * x[a.src] for a in v.in_edges)


def rows_of_an_array(v, x, w):
    near = np.stack([w[e] * x[e.src] for e in v.in_edges] + [x[v]])
    return sum(np.tanh(near @ row).sum() * row for row in near)


def combinations(v, x, w):
    near = [e for e in v.in_edges if w[e] > -0.5]
    return (
        sum(x[a.src] * w[b] for a, b in itertools.combinations(near, 2))
        + gdsl.mean(np.sin(w[a] - w[b] * w[c]) for a, b, c in itertools.permutations(near, 3))
        + sum(k * w[a] * x[b.dst] for a, k, b in itertools.product(near, (1, 2), v.out_edges))
    )


def triples(v, x, w):
    terms = [w[a] * w[c] + x[b.src] for a in v.in_edges for b in v.in_edges for c in v.in_edges]
    return gdsl.mean(np.sin(term) for term in terms)


def lookups(e, x, w):
    table = np.arange(4.0)
    return sum(table[(int(k.src) + int(e.dst)) % 4] * w[k] for k in e.src.in_edges) * x[e.src]


def others_twice(e, x, w):
    near = [(k, np.sin(w[k] * w[e])) for k in others(e)]

    def attended(a, p):
        alpha = gdsl.softmax(p * q + w[a] for _, q in near)
        return sum(share * x[b.src] for share, (b, _) in zip(alpha, near))

    return sum(attended(a, p) * sum(w[b] for b, _ in near if a != b) for a, p in near)


def sorted_twice(e, x, w):
    closest = sorted(others(e), key=lambda k: abs(w[k] - w[e]))
    return sum(x[a.src] * np.sin(w[a] + 2 * w[b]) for a in closest[:2] for b in closest[:3])


def sorted_pairs(e, x, w):
    closest = sorted(others(e), key=lambda k: abs(w[k] - w[e]))[:2]
    return sum(x[k.src] * w[k] for k in closest)


OF_EDGES = attention, by_position, accumulators, nearest, statistics, two_filters, torsions
OF_VERTICES = (
    two_hops,
    one_list_twice,
    statement_loops,
    self_attention,
    rows_of_an_array,
    combinations,
    triples,
)
FORMS = [
    *map(gdsl.edge, (*OF_EDGES, lookups, others_twice, sorted_pairs, sorted_twice)),
    *map(gdsl.vertex, OF_VERTICES),
]


@pytest.mark.parametrize("layer", FORMS, ids=lambda layer: layer.__name__)
def test_other_ways_to_write_pairs(layer, rng):
    graph = graphs.plain(rng)
    args = graph, rng.normal(size=(graph.num_nodes, 3)), rng.normal(size=graph.num_edges)
    gradient, loss = gradient_of(layer, args)

    def run(function):
        nodes, binding = oracle.traced(function, *args)
        optimised = oracle.Formulas(oracle.pipeline.optimise(nodes))
        return oracle.flat(function(*args)) if FULL else optimised(binding)

    oracle.assert_close(run(layer)[0], oracle.literally(layer, *args))
    found = dict(enumerate(run(gradient), 1))
    oracle.assert_matches_differences(lambda *xs: oracle.literally(loss, *xs), args, found, rng)


@gdsl.edge
def all_but_reverse(e, h):
    return sum(h[k] for k in e.src.in_edges if k.src != e.dst)


@gdsl.edge
def all_but_reverse_in_a_loop(e, h):
    total = 0
    for k in e.src.in_edges:
        if k.src == e.dst:
            continue
        total += h[k]
    return total


def star(leaves):
    ids = np.arange(1, leaves + 1)
    return gdsl.Graph(np.r_[ids, 0 * ids], np.r_[0 * ids, ids])


@pytest.mark.parametrize("layer", [all_but_reverse, all_but_reverse_in_a_loop])
def test_leaving_out_the_reverse_needs_no_pairs_and_loses_no_digits(layer, rng):
    leaves = 100_000  # whose pairs are beyond every limit
    h = rng.uniform(1, 2, 2 * leaves).astype(np.float32)
    rest = np.delete(h[:leaves], 5).sum(dtype=np.float64)
    for outlier in (1e30, np.nan, np.inf):
        h[5] = outlier
        result = layer(star(leaves), h)
        assert result[leaves + 5] == pytest.approx(rest, rel=1e-5) and not result[:leaves].any()
        np.testing.assert_allclose(result[leaves + 6], outlier, rtol=1e-5)
    gradient = gdsl.grad(lambda graph, h, seed: (layer(graph, h) * seed).sum(), 1)
    seed = np.ones_like(h)
    seed[leaves + 5] = 1e30
    assert gradient(star(leaves), np.ones_like(h), seed)[5] == leaves - 1


def test_leaving_out_the_reverse_on_graphs_of_other_forms(rng):
    for edges, vertices in [(30, 20), (300, 30), (700, 4), (10, 100), (300, 100)]:
        graph = gdsl.Graph(*rng.integers(0, vertices, (2, edges)) ** 2 // vertices, vertices)
        h = rng.normal(size=edges)
        follows = (graph.src[:, None] == graph.dst) & (graph.dst[:, None] != graph.src)
        oracle.assert_close(oracle.evaluated(all_but_reverse, graph, h)[0], follows @ h)


def test_the_edge_to_leave_out_may_come_from_an_array_that_changes(rng):
    @gdsl.edge
    def layer(e, h, skipped):
        return gdsl.mean(h[k] for k in e.src.in_edges if int(k) != skipped[e])

    graph, h, skipped = star(12), rng.normal(size=24), np.zeros(24, int)
    for _ in range(2):
        skipped[:] = rng.integers(-1, 12, 24)
        oracle.assert_close(layer(graph, h, skipped), oracle.literally(layer, graph, h, skipped))


def test_a_hub_with_too_many_pairs_is_named(rng):
    layer, args = case("three_body", graphs.plain(rng), rng)
    layer(*args)
    with pytest.raises(gdsl.Error, match="Vertex 0 has 100,000 edges, which make 10,000,000,000"):
        layer(*case("three_body", star(100_000), rng)[1])


def test_no_array_has_a_wide_row_for_each_pair(rng):
    graph = gdsl.Graph(*np.nonzero(1 - np.eye(40)))
    pairs, width = 40 * 39 * 39, 32
    shapes = [("E", width), ("V", 3), (width, width), (7, width)]
    args = [graph, *(graphs.array(shape, graph, rng, np.float32) for shape in shapes)]
    report = gdsl.explain(gradient_of(more_layers.directional, args)[0], *args)
    assert report.peak_bytes < pairs * width * 4 / 2


def test_dropout_draws_for_each_pair():
    @gdsl.edge
    def kept(e, w):
        return gdsl.mean(nn.dropout(w[k], 0.5, True) for k in e.src.in_edges)

    gdsl.seed(0)
    shares = kept(star(400), np.ones(800))[400:]
    assert shares.mean() == pytest.approx(1, abs=0.01)
    assert shares.std() == pytest.approx(400**-0.5, rel=0.2)


@pytest.mark.parametrize(
    "name",
    with_thorough(more_layers.CASES, {*more_layers.CASES} - {"other_bonds", "strongest", "robust"}),
)
def test_under_a_memory_limit_layers_agree_or_are_refused(name, rng):
    graph = gdsl.Graph(*rng.integers(0, 20_000, (2, 60_000)))
    layer, args = case(name, graph, rng)
    gradient = gradient_of(layer, args)[0]
    with gdsl.device("cpu", memory_limit="2MB"):
        if name in ("strongest", "robust"):
            with pytest.raises(gdsl.CompileError, match=r"A sort .* cannot be streamed"):
                gradient(*args)
            return
        found = gradient(*args)
    for ours, expected in zip(found, gradient(*args)):
        oracle.assert_close(ours, expected)


@pytest.mark.parametrize("name", ["other_bonds", "strongest"])
def test_pytorch_gets_the_same_gradients_and_debug_mode_agrees(name, rng):
    torch = pytest.importorskip("torch")
    layer, args = case(name, graphs.plain(rng), rng)
    tensors = [torch.tensor(x, requires_grad=True) for x in args[1:]]
    layer(args[0], *tensors).sin().sum().backward()
    with gdsl.debug():
        expected = gradient_of(layer, args)[0](*args)
    for tensor, gradient in zip(tensors, expected):
        oracle.assert_close(tensor.grad.numpy(), gradient)
    assert gdsl.explain(layer, *args).kernels


def test_a_functor_refuses_pairs_and_sorts(rng):
    def of_pairs(v, w):
        return sum(w[a] * w[b] for a in v.in_edges for b in v.in_edges) > 0

    def of_sorted(v, w):
        return sum(sorted(w[e] for e in v.in_edges)[:2]) > 0

    graph = graphs.plain(rng)
    for predicate in (of_pairs, of_sorted):
        with pytest.raises(gdsl.CompileError, match="cannot be compiled in a functor"):
            gdsl.frontier.filter(graph, predicate, np.ones(graph.num_edges))


@pytest.mark.parametrize("name", more_layers.CASES if FULL else ["other_bonds"])
def test_a_loss_on_a_few_rows_gets_the_gradient_of_the_whole_program(name, rng):
    graph = gdsl.Graph(*(5000 * rng.random((2, 30_000)) ** [[1], [1.5]]).astype(int), 5000)
    layer, args = case(name, graph.with_self_loops(), rng)
    rows = gdsl.constant(np.arange(0, 5000, 500))
    gradient = gdsl.grad(lambda *xs: np.sin(layer(*xs)[rows]).sum(), tuple(range(1, len(args))))
    expected = oracle.evaluated(gradient, *args)
    for ours, theirs in zip(gradient(*args), expected):
        oracle.assert_close(ours, theirs)
