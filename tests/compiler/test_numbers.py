"""Numbers keep their meaning: casts, large integers and small integer types, against NumPy."""

import math
import sys

import numpy as np
import pytest
import scipy.sparse
import scipy.special
from numpy.testing import assert_allclose, assert_array_equal

import gdsl
from gdsl import frontier, nn
from gdsl.errors import DataError
from gdsl.frontend.language.literal import Vertex

EPOCH = 1_700_000_000
GRAPH = gdsl.Graph([0, 1, 2, 2], [1, 1, 0, 1], 4)
SMALL = np.float32([0.01, 0.02, 0.03, 0.04])
TIMES = EPOCH + np.array([3, 50, 21, 77])
REFERENCE = np.array([1e6 + 0.013, 1e6 + 0.027, 1e6, 1e6 - 0.011])
KINDS = np.array([1, 0, 3, 2])


@pytest.fixture(params=["cpu", "python", "cuda-emulated"])
def device(request):
    if request.param == "cuda-emulated":
        pytest.importorskip("numba_cuda", reason="needs the cuda extra")
    with gdsl.device(request.param):
        yield request.param


def each_vertex(function, *args):
    """Plain Python on the arrays as they are, at the two vertices that have edges."""
    return [function(Vertex(GRAPH, v, "dst"), *args) for v in (0, 1)]


def test_a_cast_to_float64_widens_what_follows(device):
    def formulas(x, shift, kinds):
        wide = x.astype(np.float64)
        stored = np.zeros(4)
        stored[1] = wide[1] + 1e6
        return (
            (wide - 1e6) + 1e6,
            (np.float64(x) + shift) - shift,
            (np.asarray(x, dtype="float64") + 1e6) - 1e6,
            (x.astype(float) + 1e6 + x) - 1e6,
            (x + np.float64(1e6)) - 1e6,
            (x + np.full(4, 1e6, np.float64)) - 1e6,
            np.add(x, 1e6, dtype=np.float64) - 1e6,
            np.concatenate([x, np.float32([1e6])]).sum(dtype=np.float64) - 1e6,
            (wide + 1e6) - REFERENCE[kinds] * 1.0,
            (wide + 1e6) - np.array([1e6 + 0.003, 1e6 + 0.001] * 2),
            (wide + 1e6) - np.where(x > 0.015, shift, 1e6 + 0.003),
            (wide + 1e6).astype(np.float32) - 1e6,
            (wide + 1e6).std(),
            (float(x[0]) + 1e6) - 1e6,
            (x[0].item() + 1e6) - 1e6,
            math.fsum([x[0], 1e6]) - 1e6,
            np.array([x[0], 1e6 + 0.001], np.float64).sum() - 1e6,
            stored[1] - 1e6,
        )

    args = SMALL, 1e6 + 0.007, KINDS
    for ours, theirs in zip(gdsl.jit(formulas)(*args), formulas(*args), strict=True):
        assert ours.dtype == np.float32
        assert_allclose(ours, theirs, rtol=1e-6)


def test_reductions_over_edges_are_widened(device):
    def reductions(v, x):
        near = [x[e.src].astype(np.float64) + 1e6 for e in v.in_edges]
        total = np.zeros(2, np.float64)
        for e in v.in_edges:
            total += x[e.src]
            total += 1e6
        number, slots = 0.0, np.zeros(2)
        for e in v.in_edges:
            number += float(x[e.src]) + 1e6
            slots[1] += np.float64(x[e.src]) + 1e6
        return (
            number % 1,
            slots % 1,
            gdsl.mean(near) - 1e6,
            gdsl.max(near) - 1e6,
            gdsl.std(near),
            gdsl.reduce(lambda a, b: a + b + 0 * a, near, 0.0) - 1e6 * v.in_degree,
            sum(a * x[e.src] for a, e in zip(gdsl.softmax(near), v.in_edges)),
            sum(m / 3 for m in near) * (3 / np.maximum(v.in_degree, 1)) - 1e6,
            total - 1e6 * v.in_degree,
        )

    expected = zip(*each_vertex(reductions, SMALL))
    for ours, theirs in zip(gdsl.vertex(reductions)(GRAPH, SMALL), expected, strict=True):
        assert ours.dtype == np.float32
        assert_allclose(ours[:2], theirs, rtol=1e-6)


def test_a_wide_value_passes_through_layers_and_gradients(device):
    difference = gdsl.edge(lambda e, p, w: (p[e.src] - p[e.dst]) * w)

    def loss(x, w):
        return (difference(GRAPH, x.astype(np.float64) + 1e6, w) ** 2).sum()

    args, exact = (SMALL, np.float32([2, 3])), (np.float64(SMALL), np.float64([2, 3]))
    assert_allclose(gdsl.jit(loss)(*args), loss(*exact), rtol=1e-6)
    with gdsl.debug():
        assert_allclose(gdsl.jit(loss)(*args), loss(*exact), rtol=1e-6)
    for ours, theirs in zip(*(gdsl.grad(loss, (0, 1))(*given) for given in (args, exact))):
        assert ours.dtype == np.float32
        assert_allclose(ours, theirs, rtol=1e-5)


def test_a_model_trains_through_a_cast():
    layer, x = nn.Linear(1, 1), SMALL[:, None]
    optimiser = nn.SGD(layer.parameters(), lr=0.25)
    step = gdsl.jit(lambda: optimiser.minimize(((layer(x.astype(float) + 0) - 1) ** 2).mean()))
    for _ in range(30):
        step()
    assert layer.weight.dtype == np.float32
    assert_allclose(layer(x), 1, atol=0.05)


def test_a_cast_to_float32_rounds_in_a_float64_call(device):
    lost = gdsl.jit(lambda x: x - x.astype(np.float32))(REFERENCE)
    assert_array_equal(lost, REFERENCE - REFERENCE.astype(np.float32), strict=True)


def test_check_grad_allows_for_a_cast_to_float32():
    gdsl.check_grad(gdsl.vertex(lambda v, x: np.sin(x[v].astype(np.float32))), GRAPH, SMALL)


def test_integers_meet_python_floats_in_float64(device):
    def formulas(t, now, x):
        return (
            now - t,
            np.exp(-(now - t) / 30) * x,
            t / 3600 - now / 3600,
            t > now,
            t > np.float32(EPOCH) + x,
            np.where(t < 0, t, x),
            t % 7.5,
            (t / 7).astype(np.int64),
            (t * 1.0).argmax(),
            t - t.mean(),
            t.std(),
            np.log1p(t) * x,
            x / t,
            np.isclose(t, now, rtol=0, atol=10),
            scipy.special.softmax(t / 20),
            np.sin(t.astype(np.float64) * x),
        )

    args = TIMES, EPOCH + 60.5, SMALL
    for ours, theirs in zip(gdsl.jit(formulas)(*args), formulas(*args), strict=True):
        assert_allclose(ours, theirs, rtol=1e-5 if ours.dtype.kind == "f" else 0)


def test_timestamps_on_the_edges(device):
    def recent(v, x, t, now):
        age = 0
        for e in v.in_edges:
            age += now - t[e]
        return (
            sum(x[e.src] for e in v.in_edges if now - t[e] < 30),
            gdsl.mean(t[e] for e in v.in_edges) - now if v.in_degree else 0,
            x[max(v.in_edges, key=lambda e: t[e] * 0.5).src] if v.in_degree else 0,
            x[math.floor((t[v] - EPOCH) / 25)],
            sum(x[e.src] * t[e] for e in v.in_edges if t[e] < 100) + x[v],
            age,
        )

    args = SMALL, TIMES, EPOCH + 60.0
    for ours, theirs in zip(gdsl.vertex(recent)(GRAPH, *args), zip(*each_vertex(recent, *args))):
        assert ours.dtype == np.float32
        assert_allclose(ours[:2], theirs, rtol=1e-6)


def test_timestamps_in_a_functor():
    def count(e, t, now, seen):
        if now - t[e] < 30:
            frontier.atomic_add(seen, e.dst, 1)

    seen = np.zeros(4, np.int64)
    frontier.advance(GRAPH, count, TIMES, EPOCH + 60.0, seen)
    assert seen.tolist() == [0, 2, 0, 0]


def latest(v, t, x):
    best = -math.inf
    for e in v.in_edges:
        best = max(best, t[e])
    return best


def product(v, t, x):
    return math.prod(t[e] for e in v.in_edges)


TOO_LONG = {
    "result": lambda v, t, x: gdsl.min(t[e.src] for e in v.in_edges),
    "product": lambda v, t, x: np.sin(t[v] * x[v]),
    "sum": lambda v, t, x: t[v] + 0.5,
    "selection": lambda v, t, x: t[v] if x[v] > 0 else math.inf,
    "joined": lambda v, t, x: np.array([t[v], x[v]]),
    "features": lambda v, t, x: nn.relu(t[v]),
    "cast": lambda v, t, x: t[v].astype(np.float64),
    "power": lambda v, t, x: 3 ** (t[v] // 10**8),
    "accumulator": latest,
    "reduce": product,
}


@pytest.mark.parametrize("name", TOO_LONG)
def test_an_integer_that_float32_cannot_hold_raises(name, device):
    layer, small = gdsl.vertex(TOO_LONG[name]), TIMES - EPOCH
    fitting = layer(GRAPH, small, SMALL)
    assert fitting.dtype == np.float32
    assert_allclose(fitting[:2], each_vertex(TOO_LONG[name], small, SMALL), rtol=1e-6)
    with pytest.raises(DataError, match=r"(?s)`t`.*float32 cannot hold.*\.astype\(np\."):
        layer(GRAPH, TIMES, SMALL)


def test_a_result_that_is_cast_stays_an_integer(device):
    @gdsl.vertex
    def smallest(v, t):
        return (
            gdsl.min(t[e.src] for e in v.in_edges).astype(np.int64),
            gdsl.min(np.int64(t[e.src]) for e in v.in_edges),
            np.int64(t[v]) if v.in_degree else 0,
        )

    for t in (TIMES, TIMES - EPOCH, TIMES * 10**9 + 1):
        expected = [t[2], t[0], 0, 0], [t[2], t[0], 0, 0], [t[0], t[1], 0, 0]
        assert_array_equal(smallest(GRAPH, t), expected, strict=True)


def test_sparse_features_are_checked_and_widened():
    counts = scipy.sparse.csr_array(np.diag(TIMES))
    with pytest.raises(DataError, match="float32 cannot hold"):
        gdsl.jit(lambda counts: counts @ SMALL)(counts)
    precise = gdsl.jit(lambda x: x.astype(np.float64) @ REFERENCE % 1)
    x = scipy.sparse.csr_array(np.diag(SMALL))
    assert_allclose(precise(x), SMALL * REFERENCE % 1, rtol=1e-6)


def test_float64_has_its_limit_too(device):
    layer = gdsl.vertex(lambda v, t, x: (t[v], x[v]))
    assert layer(GRAPH, TIMES, REFERENCE)[0].tolist() == TIMES.tolist()
    with pytest.raises(DataError, match="float64 cannot hold"):
        layer(GRAPH, TIMES * 10**9 + 1, REFERENCE)


def test_a_power_of_integers_has_one_type_for_every_exponent():
    power = gdsl.jit(lambda k, n: k**n)
    for n in (0, 1, 2, 9, 39):
        assert_array_equal(power(KINDS, n), KINDS**n, strict=True)


def test_large_floats_and_accepted_rounding_do_not_raise():
    def formulas(k, t, x):
        return k * 6e23 * x, np.exp(9 * k), 2**k, t.astype(np.float32) * x, np.isfinite(t)

    args = KINDS, TIMES, SMALL
    for ours, theirs in zip(gdsl.jit(formulas)(*args), formulas(*args)):
        assert_allclose(ours, theirs, rtol=1e-6)


def test_no_state_changes_when_a_number_does_not_fit():
    total = nn.Buffer(np.zeros(4, np.float32))

    @gdsl.jit
    def add(t):
        total.value = total + t

    with pytest.raises(DataError, match="cannot hold"):
        add(TIMES)
    assert not total.value.any()


WRAPPING = {
    "add": lambda a, b: a + b,
    "subtract": lambda a, b: (b - a) - a - a,
    "scale": lambda a, b: (a * 3 > b)[::-1],
    "square": lambda a, b: a**2 / 2,
    "chosen": lambda a, b: np.where(a > b, a, b)[::-1] + a.max(),
    "dot": lambda a, b: a @ (b // b),
    "flag": lambda a, b: a + (b > 0),
    "zeros": lambda a, b: np.zeros_like(a) + 1 + a,
    "sorted": lambda a, b: np.sort(a) * 2,
    "picked": lambda a, b: a[b.argmax()] * 2,
}


@pytest.mark.parametrize("dtype", ["u1", "i1", "i2", "i4", "u4"])
@pytest.mark.parametrize("name", WRAPPING)
def test_small_integers_raise_where_numpy_wraps(name, dtype):
    formula, most = WRAPPING[name], np.iinfo(dtype).max
    a, b = np.array([[1, 2, 3], [9, 9, 11]], dtype)
    assert_allclose(gdsl.jit(formula)(a, b), formula(a, b))
    with pytest.raises(DataError, match=rf"(?s)fit in {np.dtype(dtype)}.*astype\(np.int64\)"):
        gdsl.jit(formula)(*np.array([[most, most - 1, most], [5, 4, 3]], dtype))


def test_small_integers_that_numpy_widens(device):
    def formulas(a, b):
        return (
            a.astype(np.int64) + a,
            a + b,
            a + np.int64(200),
            a.sum(),
            a.prod(),
            a.mean(),
            np.cumsum(a),
            np.mean([a, a], axis=0),
            np.trace(a.reshape(2, 2)),
            np.isclose(a, a[::-1]),
            a * 2.0,
            a << 1,
            ~a,
            ~a & a[::-1],
        )

    args = np.array([200, 255, 7, 100], np.uint8), np.array([127, -128, 0, 1], np.int8)
    for ours, theirs in zip(gdsl.jit(formulas)(*args), formulas(*args), strict=True):
        assert_array_equal(ours, theirs)


def accumulated(v, a):
    total = 0
    for e in v.in_edges:
        total += a[e.src]
    return total


def test_small_integers_in_a_layer(device):
    pixels = np.array([200, 255, 7, 100], np.uint8)

    @gdsl.vertex
    def rises(v, a):
        steps = [a[v] - a[e.src] for e in v.in_edges if a[v] > a[e.src]]
        return np.sum(steps), gdsl.mean(steps), ~a[v]

    assert_array_equal(rises(GRAPH, pixels), [[193, 303, 0, 0], [193, 151.5, 0, 0], ~pixels])
    for wrapping in (
        gdsl.edge(lambda e, a: a[e.src] - a[e.dst]),
        gdsl.vertex(lambda v, a: sum(a[e.src] for e in v.in_edges)),
        gdsl.vertex(accumulated),
    ):
        with pytest.raises(DataError, match="does not fit in uint8"):
            wrapping(GRAPH, pixels)


def test_a_cast_to_int32_raises_where_numpy_wraps():
    narrowed = gdsl.jit(lambda t: t.astype(np.int32))
    assert narrowed(TIMES).tolist() == TIMES.tolist()
    with pytest.raises(DataError, match="does not fit in int32"):
        narrowed(2 * TIMES)


def test_a_large_integer_in_the_code_is_a_filler_and_not_data():
    x, y, graph = np.float32([1, 2]), np.array([0, 1]), gdsl.Graph([0], [1])
    masked = gdsl.jit(lambda x, y: (x + np.where(y == 0, -(10**12), 0), x + (1 - y) * -999999999))
    np.testing.assert_allclose(masked(x, y), [[-1e12, 2], [-1e9, 2]], rtol=1e-6)

    @gdsl.vertex
    def least(v, z):
        return (
            min((z[e.src] for e in v.in_edges), default=999999999),
            min((z[e.src] for e in v.in_edges), default=sys.maxsize),
        )

    np.testing.assert_allclose(least(graph, y + 5), [[1e9, 5], [2.0**63, 5]], rtol=1e-6)
    with pytest.raises(gdsl.Error, match="1700000001"):
        least(graph, y + 1_700_000_001)


def test_only_a_cast_to_int64_keeps_a_result_whole():
    @gdsl.vertex
    def casts(v, z):
        return int(z[v]), (z[v] > 0).astype(np.int32), z[v].astype(np.int64)

    found = casts(gdsl.Graph([0], [1]), np.array([0, 3]))
    assert [x.dtype for x in found] == [np.float32, np.float32, np.int64]
