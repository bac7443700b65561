"""Number types where they meet lookups, attributes, constants and state."""

import numpy as np
import pytest

import gdsl
from gdsl import nn

GRAPH = gdsl.Graph([0, 1, 2, 2, 3], [1, 2, 1, 0, 0], 4)  # no edge enters the last vertex
Z = np.array([1, 6, 8, 3])
W = np.float32([0.1, 0.5, 0.3, 0.25])
RATES = {0.1: 1.0, 0.2: 2.0, 0.3: 3.0, 0.5: 5.0, 0.6: 6.0}


@pytest.fixture(params=["cpu", "python"])
def device(request):
    with gdsl.device(request.param):
        yield


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda v, z, w: RATES.get(z[v] / 10, 0.0), [1, 6, 0, 3]),
        (lambda v, z, w: RATES.get(v.in_degree / 10, 0.0), [2, 2, 1, 0]),
        (lambda v, z, w: 1.0 * (z[v] / 10 in {0.1, 0.3}), [1, 0, 0, 1]),
        (lambda v, z, w: RATES.get(w[v], 0.0), [0, 5, 0, 0]),
    ],
)
def test_a_float_key_has_the_digits_that_numpy_gives_it(function, expected):
    assert gdsl.vertex(function)(GRAPH, Z, W).tolist() == expected


TIMES = np.array([1_700_000_001, 1_700_000_003])


def stored(dtype, function, data):
    buffer = nn.Buffer(np.zeros(2, dtype))

    @gdsl.jit
    def step(t, w):
        buffer.value = function(t)
        return w

    step(data, W)
    return buffer.value.tolist()


@pytest.mark.parametrize(
    ("dtype", "function"),
    [
        (np.float32, lambda t: t),
        (np.float32, lambda t: t * 1.0),
        (np.float32, lambda t: t.astype(np.float64)),
        (np.int32, lambda t: t * 2),
    ],
)
def test_a_buffer_raises_for_an_integer_that_it_cannot_hold(dtype, function):
    assert stored(dtype, function, Z[:2]) == function(Z[:2]).tolist()
    with pytest.raises(gdsl.Error, match=r"buffer of `np\.int64`"):
        stored(dtype, function, TIMES)


def test_an_integer_buffer_gets_all_the_digits(device):
    assert stored(np.int64, lambda t: np.floor(t * 1.0), TIMES) == TIMES.tolist()
    assert stored(np.float32, lambda t: t.astype(np.float32), TIMES) == [1.7e9, 1.7e9]


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.int32, np.uint32, np.int64])
@pytest.mark.parametrize(
    "function",
    [
        lambda z: z / 255 if z.dtype == np.uint8 else z * 1.0,
        lambda z: z / np.iinfo((z + 1).dtype).max,
        lambda z: z * (2.0 if np.issubdtype(z.dtype, np.unsignedinteger) else 3.0),
        lambda z: (z > 2).astype(z.dtype) + np.ones(z.shape, z.dtype) + (z / 2).astype(z.dtype),
    ],
)
def test_integers_show_their_own_dtype(function, dtype, device):
    z = Z.astype(dtype)
    layer = gdsl.vertex(lambda v, z: function(z[v]))
    np.testing.assert_allclose(gdsl.jit(function)(z), function(z), rtol=1e-6)
    np.testing.assert_allclose(layer(GRAPH, z), function(z), rtol=1e-6)


def test_a_cast_to_another_arrays_small_dtype_does_not_wrap():
    with pytest.raises(gdsl.Error, match="does not fit in uint8"):
        gdsl.jit(lambda z, w: (w * 1000).astype(z.dtype))(Z.astype(np.uint8), W)


@pytest.mark.parametrize(
    "million",
    [
        lambda: np.float64(5e5) * 2,
        lambda: -np.float64(-1e6),
        lambda: np.sqrt(np.float64(1e12)),
        lambda: np.array([1e6]).astype(np.float64),
        lambda: np.ones(1).astype("float64") * 1e6,
        lambda: np.full(2, 5e5, np.float64).sum(),
    ],
)
def test_a_constant_stays_wide_after_its_cast(million):
    np.testing.assert_allclose(gdsl.jit(lambda w: (w + million()) - 1e6)(W), W, rtol=1e-6)


@pytest.mark.parametrize("default", [1e30, 1e9 + 1])
def test_a_large_float_default_for_the_least_integer(default):
    layer = gdsl.vertex(lambda v, z: min((z[e.src] for e in v.in_edges), default=default))
    np.testing.assert_allclose(layer(GRAPH, Z), [3, 1, 6, default], rtol=1e-6)
