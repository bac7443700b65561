"""Number types where they meet lookups, attributes, constants and state."""

import numpy as np
import pytest

import gdsl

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
