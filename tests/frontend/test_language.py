"""Layers as a researcher might write them, against the literal run and finite differences."""

import dataclasses
import functools
import inspect
import math
from math import sqrt

import numpy as np
import pytest
import scipy.sparse
import scipy.special

import gdsl
from gdsl import nn

VERTICES, EDGES = 9, 24
LAYERS = {}
HEADS, SLOPES = 2, np.array([0.5, -1.0, 2.0, 0.25])
SHAPES = {"x": ("V", 4), "y": ("V", 4), "s": ("V",), "w": ("E",), "a": ("E", 4), "pos": ("V", 3)}
SHAPES |= {"W": (4, 4), "W2": (8, 3), "b": (4,), "T": (3, 4, 2), "table": (3, 4), "t": ()}


def case(decorator):
    return lambda function: LAYERS.setdefault(function.__name__, decorator(function))


vertex, edge = case(gdsl.vertex), case(gdsl.edge)


@vertex
def accumulator_then_product(v, x, w, W):
    total = 0
    for e in v.in_edges:
        total = total + w[e] * x[e.src] - x[v]
    return total @ W


@vertex
def two_accumulators_and_continue(v, x, w):
    total, count = np.zeros(4), 0
    for e in v.in_edges:
        if w[e] < 0:
            continue
        total += x[e.src]
        count += 1
    return total / count if count else total


@vertex
def accumulator_in_branches(v, x, w):
    total = x[v].copy()
    for e in v.in_edges:
        total += 1
        if w[e] > 0.5:
            total += x[e.src]
        elif w[e] > 0:
            total -= np.log(w[e]) * x[e.src]
    return total


@vertex
def running_extremes(v, x, w):
    best, least, top, wide = -math.inf, 9.0, -5.0, np.full(4, -3.0)
    for e in v.in_edges:
        best = max(best, w[e])
        least = min(w[e], least)
        wide = np.maximum(wide, x[e.src])
        if w[e] > top:
            top = w[e]
    return max(best, 0) + least + top + wide


@vertex
def running_product(v, x):
    product = 1.0
    for e in v.in_edges:
        product *= 1 - nn.sigmoid(x[e.src])
    return 1 - product


@vertex
def running_flags(v, x, w):
    found, every, some = False, True, False
    for e in v.in_edges:
        if w[e] > 1:
            found = True
        every = every and w[e] > -1
        some = some or e.src == v
    return x[v] * found + 2 * every + 4 * some


@vertex
def softmax_by_hand(v, x, y):
    scores, values = [], []
    for e in v.in_edges:
        scores.append(x[e.src] @ y[v])
        values.append(y[e.src])
    if not scores:
        return x[v]
    peak = max(scores)
    weights = [math.exp(score - peak) for score in scores]
    return sum(p / sum(weights) * value for p, value in zip(weights, values))


@vertex
def append_in_a_branch(v, x, w):
    near = [x[v]]
    for e in v.in_edges:
        if w[e] > 0:
            near.append(x[e.src])
    if x[v][0] > 0:
        near.append(2 * x[v])
    return gdsl.mean(near) + gdsl.max(near) + gdsl.var(near) + len(near)


@vertex
def softmax_with_itself(v, x, b):
    rows = [x[v]] + [x[e.src] for e in v.in_edges] + [x[e.dst] for e in v.out_edges]
    alpha = gdsl.softmax([row @ b for row in rows])
    return sum(p * row for p, row in zip(alpha, rows)) + gdsl.logsumexp(rows)


@vertex
def indexed_by_position(v, x, w):
    alpha = gdsl.softmax([w[e] for e in v.in_edges])
    near = [x[e.src] for e in v.in_edges]
    first = sum(alpha[i] * x[e.src] for i, e in enumerate(v.in_edges))
    return first + sum(alpha[i] ** 2 * near[i] for i in range(len(near)))


@vertex
def filtered_once_used_twice(v, x, w):
    kept = [e for e in v.in_edges if w[e] > -0.5 and e.src != v]
    alpha = gdsl.softmax(w[e] for e in kept)
    return sum(p * x[e.src] for p, e in zip(alpha, kept)) * len(kept)


@vertex
def best_edge(v, x, w):
    if v.in_degree == 0:
        return x[v]
    e = max(v.in_edges, key=lambda e: w[e])
    return x[e.src] * w[e] + min((x[f.src] for f in v.in_edges), key=lambda row: row[0])


@vertex
def two_hops(v, x, w):
    inner = sum(w[e] * gdsl.mean(x[f.src] - x[e.src] for f in e.src.in_edges) for e in v.in_edges)
    flat = [x[f.src] * w[f] for e in v.in_edges for f in e.src.in_edges]
    return inner + gdsl.mean(flat) + gdsl.max(flat) + np.exp(gdsl.logsumexp(flat))


@vertex
def two_hops_in_statements(v, x, w):
    total = 0
    for e in v.in_edges:
        for f in e.src.out_edges:
            total += w[f] * x[f.dst]
    return total


@vertex
def reduction_inside_its_own_loop(v, x):
    return sum((x[e.src] - gdsl.mean(x[f.src] for f in v.in_edges)) ** 2 for e in v.in_edges)


@edge
def share_of_both_ends(e, w):
    out = sum(abs(w[f]) for f in e.src.out_edges)
    return w[e] / sqrt(out * sum(abs(w[f]) for f in e.dst.in_edges)) / e.src.out_degree


@vertex
def custom_reductions(v, x, t):
    near = [x[e.src] for e in v.in_edges]
    either = gdsl.reduce(lambda p, q: p + q - p * q, map(nn.sigmoid, near), 0.0)
    biggest = gdsl.reduce(np.maximum, near, -np.inf)
    smooth = gdsl.reduce(lambda p, q: np.logaddexp(t * t * p, t * t * q) / (t * t), near, -np.inf)
    return either + np.exp(biggest) + np.exp(smooth)


@vertex
def reduction_of_pairs(v, x, w):
    def combine(p, q):
        return p[0] + q[0], np.minimum(p[1], q[1])

    total, least = gdsl.reduce(combine, ((x[e.src], w[e]) for e in v.in_edges), (0.0, np.inf))
    return total * np.tanh(least)


@vertex
def early_returns(v, x, s):
    for threshold in (1.0, 0.0):
        if s[v] > threshold:
            return x[v] * math.log(s[v] - threshold)
    if -1 < s[v] < -0.5 or not v.out_degree:
        return np.zeros(4)
    return x[v] / s[v]


@vertex
def break_from_a_fixed_loop(v, x):
    h = x[v]
    for _ in range(3):
        if np.linalg.norm(h) < 1:
            break
        h = h / 2
    else:
        h = -h
    return h


@vertex
def chosen_vertex(v, x, w):
    return sum(x[e.src if w[e] > 0 else e.dst] for e in v.in_edges)


@vertex
def typed_by_vertex_and_edge(v, x, kind, sort, T, table):
    messages = (x[e.src] @ T[sort[e.src]] * table[kind[e]][:2] for e in v.in_edges)
    return sum(messages) + table[sort[v], 1:3] + table[-1 - sort[v]][0]


@vertex
def index_that_a_branch_protects(v, x, kind, table):
    return sum(table[kind[e] + 2] * x[e.src] if kind[e] in (-1, 0) else x[v] for e in v.in_edges)


@vertex
def python_lists_as_tables(v, x, kind, W, b):
    scales, weights = [1.0, -2.0, 0.5], [W, W.T, W * b]
    return sum(scales[kind[e]] * x[e.src] @ weights[kind[e]] for e in v.in_edges)


@vertex
def binned_by_distance(v, x, w, table):
    return sum(table[min(math.floor(abs(w[e]) * 2), 2)] * x[e.src] for e in v.in_edges)


@vertex
def picked_from_a_row(v, x, y):
    k = np.argmax(y[v])
    hot = np.zeros(4)
    hot[k] = x[v][k]
    return hot + np.eye(4)[k] + y[v].min()


@vertex
def built_by_assignment(v, x, w):
    out = np.zeros((2, 4))
    out[0] = x[v]
    for e in v.in_edges:
        out = out + np.stack([x[e.src], w[e] * x[v]])
    out[1, ::2] += 1
    return out


@vertex
def heads_in_a_loop(v, x, W):
    parts = []
    for head in range(HEADS):
        block = W[:, head * 2 : (head + 1) * 2]
        parts.append(gdsl.std(x[e.src] @ block for e in v.in_edges))
    return np.hstack(parts) * SLOPES


@vertex
def geometry(v, pos, x):
    def message(e):
        d = pos[e.src] - pos[v]
        r = np.linalg.norm(d)
        basis = np.exp(-((r - np.linspace(0, 3, 4)) ** 2)) * 0.5 * (math.cos(math.pi * r / 5) + 1)
        return np.outer(np.cross(d, pos[v]), basis * x[e.src])

    return sum(message(e) for e in v.in_edges if e.src != v)


@vertex
def contractions(v, x, y, T, W):
    m = sum(np.einsum("i,kij,k->j", x[e.src], T, y[v][:3]) for e in v.in_edges)
    outer = np.einsum("i,j", x[v], y[v])
    return m + np.einsum("ii", outer) + (W @ x[v])[:2] + np.dot(outer @ W, y[v])[::-2]


@edge
def paper_attention(e, x, W2):
    joined = np.concatenate([x[e.src], x[e.dst]])
    return nn.leaky_relu(W2[:, 0] @ joined) + (joined * W2[:, 1]).sum() + W2.T @ joined


@edge
def functions_of_a_row(e, x, a):
    h = x[e.src] * a[e]
    smooth = np.sin(h) + np.arctan2(h, 2) + np.log1p(h * h) + scipy.special.erf(h) + 2.0**h
    moved = np.roll(h, 1) + np.flip(h) + np.sort(h) + np.cumsum(h) + np.tile(h[:2], 2)
    reduced = h.var() + h.std(ddof=1) + h.prod() + np.linalg.norm(h, 1) + np.tanh(h).mean()
    return (
        smooth + moved + reduced + np.clip(h, -0.3, 0.4) + h % 0.7 + nn.softmax(h) + h[[0, 2, 2, 1]]
    )


@edge
def several_results(e, x, w):
    first, second = np.split(x[e.src] - x[e.dst], 2)
    return first * second, [w[e], 1.0], w[e] > 0, e.dst.in_degree


@vertex
def whole_array_work(v, x, W):
    h = np.tanh((x - x.mean(0)) @ W)
    return sum(h[e.src] for e in v.in_edges) / len(x)


@vertex
def builtins_over_edges(v, x, w):
    flags = any(w[e] > 1 for e in v.in_edges) + 2 * all(w[e] > -1 for e in v.in_edges)
    positive = filter(lambda e: w[e] > 0, v.in_edges)
    peak = max((w[e] for e in v.in_edges), default=-1.0)
    return x[v] * flags + sum((w[e] for e in positive), peak) + math.prod(w[e] for e in v.out_edges)


@vertex
def walrus_and_star(v, x, w):
    rows = [*(h for e in v.in_edges if (h := w[e] * x[e.src])[0] > 0), x[v]]
    return gdsl.min(rows)


@vertex
def a_generator_runs_once(v, x):
    near = (x[e.src] for e in v.in_edges)
    return sum(near) + 2 * sum(near)


@vertex
def accumulators_in_slots(v, x, w, kind):
    out = np.zeros(7)
    for e in v.in_edges:
        out[3:] += x[e.src]
        out[kind[e]] -= w[e]
    return out


@vertex
def generator_function_and_match(v, x, w, kind):
    def messages():
        yield x[v], 1.0
        for e in v.in_edges:
            match kind[e]:
                case 0 | 1 if w[e] > 0:
                    yield x[e.src], w[e]
                case 2:
                    yield -x[e.src], 2.0

    rows, weights = zip(*messages())
    return sum(row * weight for row, weight in zip(rows, weights))


@vertex
def numpy_along_the_edges(v, x, w):
    if not v.in_edges:
        return x[v]
    near = [x[e.src] for e in v.in_edges]
    return np.mean(near, axis=0) + np.max(near, 0) + np.sum([w[e] for e in v.in_edges])


@edge
def more_of_numpy_and_scipy(e, x, a, b):
    h = x[e.src] * a[e]
    soft = scipy.special.softmax(h) + scipy.special.logsumexp(h) + math.dist(h, b)
    picked = np.average(h, weights=b * b) + np.median(h) + np.pad(h, (1, 0))[:4]
    return (
        soft + picked + np.polyval([1, 2, 3], h) + np.r_[h[1:], 1] + np.column_stack([h, b]).sum(1)
    )


@dataclasses.dataclass
class Gate:
    weight: np.ndarray
    scale: float = 2.0

    def __call__(self, row):
        return self.scale * nn.sigmoid(row @ self.weight)


def scaled(row, *, by):
    return row * by


@vertex
def objects_and_keywords(v, x, W, power=2, bias=None, **options):
    parts = {"gate": Gate(W), "half": functools.partial(scaled, by=0.5)}
    total = sum(parts["half"](parts["gate"](x[e.src])) ** power for e in v.in_edges)
    return total + options.get("shift", 1) if bias is None else bias


@vertex
def recursion_on_a_depth(v, x):
    def spread(u, depth):
        return x[u] if depth == 0 else gdsl.mean(spread(e.src, depth - 1) for e in u.in_edges)

    return spread(v, 3)


@vertex
def one_helper_for_two_shapes(v, x, s):
    def total(values):
        return sum(values[e.src] for e in v.in_edges)

    return np.concatenate([total(x), [total(s)], total(x)[:1]])


@pytest.fixture(scope="module")
def graph():
    random = np.random.default_rng(1)
    src, dst = random.integers(0, VERTICES - 1, EDGES), random.integers(1, VERTICES - 1, EDGES)
    src[:3], dst[:3] = [2, 2, 3], [4, 4, 3]  # a duplicate and a self-loop
    return gdsl.Graph(src, dst, VERTICES)


def arguments(layer, rng, dtype=np.float64):
    def make(name):
        if name in ("kind", "sort"):
            return rng.integers(0, 3, EDGES if name == "kind" else VERTICES)
        shape = [{"V": VERTICES, "E": EDGES}.get(n, n) for n in SHAPES[name]]
        return np.asarray(rng.normal(size=shape), dtype)

    names = list(inspect.signature(layer).parameters)[1:]
    return [make(name) for name in names if name in (*SHAPES, "kind", "sort")]


def assert_literal(layer, *args, **keywords):
    ours = layer(*args, **keywords)
    with gdsl.device("python"):
        literal = layer(*args, **keywords)
    for a, b in zip(*(x if isinstance(x, tuple) else (x,) for x in (ours, literal)), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-6)
    return ours


@pytest.mark.parametrize("name", LAYERS)
def test_layer_means_what_python_means(name, graph, rng):
    args = arguments(LAYERS[name], rng)
    assert_literal(LAYERS[name], graph, *args)
    gdsl.check_grad(LAYERS[name], graph, *args)


def test_keywords_defaults_and_none(graph, rng):
    x, W = arguments(objects_and_keywords, rng)
    plain = assert_literal(objects_and_keywords, graph, x, W)
    shifted = assert_literal(objects_and_keywords, graph, W=W, x=x, shift=3.5, bias=None)
    np.testing.assert_allclose(shifted - plain, 2.5)
    assert_literal(objects_and_keywords, graph, x, W, power=3)
    assert (assert_literal(objects_and_keywords, graph, x, W, bias=7) == 7).all()


def test_lists_integers_and_degrees_adopt_the_float_type():
    graph = gdsl.Graph([0, 1], [1, 1])
    layer = gdsl.vertex(lambda v, x, k: k * sum(x[e.src] for e in v.in_edges) + v.in_degree)
    for x, dtype in [
        ([1, 2], "f4"),
        ([1.0, 2.0], "f4"),
        (np.array([1, 2], "u1"), "f4"),
        (np.array([1.0, 2]), "f8"),
    ]:
        result = assert_literal(layer, graph, x, 2)
        assert result.dtype == dtype and result.tolist() == [0, 8]


def test_argmax_stays_an_integer():
    layer = gdsl.vertex(lambda v, x: np.argmax(x[v]))
    result = assert_literal(layer, gdsl.Graph([], [], 2), np.array([[1.0, 3, 3], [2, np.nan, 9]]))
    assert result.dtype == np.int64 and result.tolist() == [1, 1]


def test_math_follows_ieee():
    layer = gdsl.vertex(lambda v, s: (math.sqrt(s[v]), math.log(s[v]), 1 / v.in_degree))
    root, log, inverse = assert_literal(layer, gdsl.Graph([0], [1]), np.array([-1.0, 0.0]))
    np.testing.assert_equal([root, log, inverse], [[np.nan, 0], [np.nan, -np.inf], [np.inf, 1]])


def test_sparse_features(graph, rng):
    x = scipy.sparse.random(VERTICES, 4, 0.4, "coo", rng=rng)
    W = rng.normal(size=(4, 4))
    for layer in (recursion_on_a_depth, heads_in_a_loop, whole_array_work):
        args = (W,) * (layer is not recursion_on_a_depth)
        expected = layer(graph, x.toarray(), *args)
        np.testing.assert_allclose(assert_literal(layer, graph, x, *args), expected, atol=1e-12)


def test_bipartite_graph(rng):
    graph = gdsl.Graph([0, 4, 4, 2], [0, 0, 1, 1], (5, 3))
    users, items = rng.normal(size=(5, 2)), rng.normal(size=(3, 2))

    @gdsl.vertex
    def layer(v, users, items):
        back = (users[e.src] * sum(items[f.dst] for f in e.src.out_edges) for e in v.in_edges)
        return items[v] + sum(back)

    assert assert_literal(layer, graph, users, items).shape == (3, 2)
    assert assert_literal(layer, graph.reversed(), items, users).shape == (5, 2)
    gdsl.check_grad(layer, graph, users, items)


class Filter(nn.Module):
    def __init__(self):
        self.net = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 4))
        self.eps = nn.Parameter(0.3)

    @gdsl.edge
    def message(self, e, x, a):
        return self.net(a[e]) * x[e.src]

    @gdsl.vertex
    def forward(self, v, x, a):
        return (1 + self.eps) * x[v] + sum(self.message(e, x, a) for e in v.in_edges)


def test_decorated_methods_with_modules_in_the_loop(graph, rng):
    x, a = (rng.normal(size=(n, 4)).astype("f4") for n in (VERTICES, EDGES))
    module = Filter()
    assert_literal(module, graph, x, a)
    assert assert_literal(module.message, graph, x, a).shape == (EDGES, 4)
    gdsl.check_grad(module, graph, x, a)


def test_python_device_is_plain_python(capsys):
    seen = []

    @gdsl.vertex
    def chatty(v, x):
        print(x[v])
        for e in v.in_edges:
            seen.append(int(e.src))
            break
        return x[v]

    with gdsl.device("python"):
        result = chatty(gdsl.Graph([1, 0], [0, 0]), np.array([5.0, 6.0]))
    assert (result.tolist(), seen, capsys.readouterr().out) == ([5, 6], [1], "5.0\n6.0\n")


def test_dropout_in_an_edge_loop_is_drawn_for_each_edge():
    graph = gdsl.Graph(np.zeros(4000, int), np.ones(4000, int))
    layer = gdsl.vertex(lambda v, x: sum(nn.dropout(x[e.src], 0.5) for e in v.in_edges))
    for device in ("cpu", "python"):
        gdsl.seed(0)
        with gdsl.device(device):
            totals = layer(graph, np.ones((2, 3), "f4"))[1]
        assert (abs(totals - 4000) < 300).all() and len(set(totals)) > 1


def test_tails_that_a_naive_formula_would_lose():
    x = np.array([-2, 0.5, 5, 8], np.float32)
    tail = gdsl.jit(lambda x: np.log(scipy.special.erfc(x)))
    np.testing.assert_allclose(tail(x), np.log(scipy.special.erfc(x)), rtol=1e-5)
    slope = -2 / np.sqrt(np.pi) * np.exp(-x * x) / scipy.special.erfc(x)
    np.testing.assert_allclose(gdsl.grad(lambda x: tail(x).sum())(x), slope, rtol=1e-4)

    a, b = np.array([[3e30, 3e-30, 0, np.inf, 3], [4e30, 4e-30, 0, 1, -3]], np.float32)
    np.testing.assert_allclose(gdsl.jit(lambda a, b: np.hypot(a, b))(a, b), np.hypot(a, b), 1e-6)
    found = gdsl.grad(lambda a, b: np.hypot(a, b).sum())(a, b)
    np.testing.assert_allclose(found[[0, 1, 2, 4]], [0.6, 0.6, 0, 0.5**0.5], rtol=1e-5)
