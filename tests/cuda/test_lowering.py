"""Every kind of op against NumPy, in rows that fit in registers and in rows that do not."""

import math
import os

import numpy as np
import pytest
from compiler import fuzz

import gdsl
from gdsl import nn
from gdsl.codegen.cuda.positions import Position
from gdsl.codegen.cuda.scopes import Scope, Value
from gdsl.codegen.source import Writer

FULL = bool(os.environ.get("GDSL_TEST_FULL"))


def agree(function, args, device):
    with gdsl.device("python"), np.errstate(all="ignore"):
        expected = function(*args)
    with device:
        found = function(*args)
    for mine, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(mine, theirs, rtol=2e-4, atol=2e-5)


def test_arithmetic_on_positions(rng):
    """Random expressions, printed and then evaluated for every value of their variables."""

    class gpu:
        int64 = uint32 = staticmethod(lambda x: x)
        div, rem, minimum, maximum = np.floor_divide, np.remainder, np.minimum, np.maximum

    for _ in range(300):
        out = Writer(["a", "b"])
        scope, (a, b) = Scope(out), np.mgrid[:8, :5]
        p, q, offset = rng.choice([-4, -1, 0, 1, 2, 3, 4, 8, 12], 3).tolist()
        at = Position.of(Value("a", scope), 7) * p + Position.of(Value("b", scope), 4) * q + offset
        expected, n, m = a * p + b * q + offset, *rng.choice([1, 2, 3, 4, 6, 8, 16], 2).tolist()
        results = [at // n, at % n, at // n % m, at.clamped(n)]
        scope.line(f"return {', '.join(map(str, results))}")
        scope.write()
        defined = {"gpu": gpu}
        exec(out.finish("positions", "a, b").text, defined)
        *exact, clamped = values = np.broadcast_arrays(*defined["positions"](a, b), a)[:-1]
        np.testing.assert_array_equal(exact, [expected // n, expected % n, expected // n % m])
        inside = (expected >= 0) & (expected < n)
        assert (clamped == expected)[inside].all() and ((clamped >= 0) & (clamped < n)).all()
        assert all(r.lowest <= v.min() and v.max() <= r.highest for r, v in zip(results, values))


@gdsl.vertex
def rearranged(v, x):
    best = gdsl.max(x[e.src] for e in v.in_edges)
    joined = np.concatenate([best[::-1], best.sum(0, keepdims=True), x[v][1::2]])
    return joined.T * joined.max(), joined.min(1), best.argmax(-1)


@pytest.mark.parametrize("shape", [(3, 5), (3, 200), (17, 8)][: 3 if FULL else 2])
def test_rearranging_and_folding_a_state(on_device, shape, graph, rng):
    def with_gradient(graph, x):
        def loss(x):
            return (rearranged(graph, x)[0][:, ::-2] ** 2).mean()

        return *rearranged(graph, x), gdsl.grad(loss)(x)

    x = rng.normal(size=(graph.num_nodes, *shape)).astype("f4")
    agree(gdsl.jit(with_gradient), (graph, x), on_device("block", 4))


def test_elementwise_functions_at_awkward_values(on_device):
    unary = (
        "exp expm1 log log1p sqrt tanh sin cos tan sinh cosh arcsin arccos arctan floor ceil abs"
    )
    functions = [getattr(np, name) for name in unary.split()]

    @gdsl.jit
    def everything(a, b, i, j):
        pairs = a % b, a / b, a**b, np.maximum(a, b), np.arctan2(a, b), nn.sigmoid(a)
        integers = i // j, i % j, -i * j, abs(i), (i > j) & ~(a < b), (i > 0).astype(np.float32)
        return *(f(a) for f in functions), *pairs, *integers

    floats = np.array([0, 1, -1, 0.3, -2.5, 7, np.inf, -np.inf, np.nan], "f4")
    whole = np.array([0, 1, -1, 2, -2, 7, -7, 100, -33], "i4")
    args = [x.ravel() for values in (floats, whole) for x in np.meshgrid(values, values)]
    agree(everything, args, on_device())


@gdsl.vertex
def noisy_or(v, x):
    return gdsl.reduce(lambda a, b: a + b - a * b, (x[e.src] for e in v.in_edges), 0.0)


def test_a_custom_reduction_and_its_scans(on_device, graph, rng):
    function = gdsl.value_and_grad(lambda graph, x: (noisy_or(graph, x) ** 2).sum(), 1)
    x = rng.uniform(0, 0.2, (graph.num_nodes, 6)).astype("f4")
    agree(function, (graph, x), on_device("merge_path", 4))


def test_a_tie_has_the_same_winner_however_a_hub_is_cut(on_device, graph):
    layer = gdsl.vertex(lambda v, w: gdsl.max(w[e] for e in v.in_edges))
    function = gdsl.value_and_grad(lambda graph, w: layer(graph, w).sum(), 1)
    for balance in ("block", "merge_path"):
        agree(function, (graph, np.ones(graph.num_edges, "f4")), on_device(balance, 3))


def test_zero_beats_infinity_in_a_weights_gradient(on_device, rng):
    x, weight = rng.normal(size=(9, 6)).astype("f4"), rng.normal(size=(6, 5)).astype("f4")
    x[2, 3] = math.inf
    gradient = gdsl.grad(lambda weight, x, ids: np.tanh(x @ weight)[ids].sum())
    with on_device():
        found = gradient(weight, x, np.array([0, 4]))
    np.testing.assert_allclose(found, gradient(weight, x[[0, 4]], np.array([0, 1])), atol=1e-5)


def test_dropout_draws_the_same_bits(cuda):
    drop, masks = gdsl.jit(lambda x: nn.dropout(x, 0.3, True)), []
    for device in ("python", cuda):
        gdsl.seed(5)
        with gdsl.device(device):
            masks.append(drop(np.ones((70, 41), "f4")) > 0)
    np.testing.assert_array_equal(*masks)
    assert 0.6 < masks[0].mean() < 0.8


@pytest.mark.parametrize("seed", range(1, 9 if FULL else 2))
def test_random_programs(cuda, seed, tmp_path):
    fuzz.check(seed, tmp_path, cuda)
