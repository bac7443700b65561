"""A value equals the maximum that it gave, in whichever kernel it is compared."""

import gpus
import numpy as np
import pytest
from scale.chunking import limit_for

import gdsl
from gdsl.runtime import pruning

MESSAGES = {
    "two products": lambda a, b, w, q: w * a + q * b,
    "dot product": lambda a, b, w, q: (w * a) @ b,
    "function of a product": lambda a, b, w, q: np.tanh(w * a) - q,
    "one product": lambda a, b, w, q: w * a,
    "maximum of a row": lambda a, b, w, q: (w * a + q * b).max(),
}
TESTS = {
    "equal": lambda m, top: m == top,
    "difference": lambda m, top: m - top >= 0,
    "weight": lambda m, top: np.exp(m - top) == 1,
}


def ties_of(message, test=TESTS["equal"]):
    @gdsl.vertex
    def ties(v, x, w, q):
        messages = [message(x[e.src], x[v], w[e], q[e]) for e in v.in_edges]
        top = gdsl.max(messages)
        # Using the product again changes which multiplications the compiler fuses.
        other = sum((w[e] * x[e.src] + top) * (w[e] * x[e.src]) for e in v.in_edges)
        return sum(test(m, top) * 1.0 for m in messages), other

    return ties


@pytest.fixture
def arguments(rng):
    graph = gdsl.Graph(rng.integers(0, 30, 200), np.arange(200) % 30)
    return graph, rng.normal(size=(30, 12)).astype("f4"), *rng.normal(size=(2, 200)).astype("f4")


@pytest.mark.parametrize("device", ["cpu", "cuda-emulated"])
@pytest.mark.parametrize(
    ("message", "test"),
    [
        *((name, "equal") for name in MESSAGES),
        ("one product", "difference"),
        ("two products", "weight"),
    ],
)
def test_some_edge_equals_the_maximum(device, message, test, arguments):
    if device != "cpu":
        gpus.require_compiler()
    with gdsl.device(device):
        assert ties_of(MESSAGES[message], TESTS[test])(*arguments)[0].min() == 1


def test_also_when_pruned_or_streamed(arguments, monkeypatch):
    monkeypatch.setattr(pruning, "LEAST_ROWS", 0)
    ties = ties_of(MESSAGES["two products"])

    @gdsl.jit
    def some(first, second):
        counts, other = ties(*arguments)
        return counts[first], other[second]

    assert some(np.arange(8), np.arange(4, 14))[0].min() == 1
    with gdsl.device("cpu", memory_limit=limit_for(3, "cpu", ties, *arguments)):
        assert ties(*arguments)[0].min() == 1


def test_a_vertex_equals_the_maximum_over_all(arguments):
    @gdsl.jit
    def ties(x):
        z = (first := x * np.abs(x)) + x * 0.3
        return (z == z.max(axis=0)).sum(axis=0), (first + z.max(axis=0)) * first

    assert ties(arguments[1])[0].min() == 1


def test_a_value_that_rounds_once_is_not_stored(arguments):
    for name, stored in (("one product", 0), ("two products", 1)):
        kernels = gdsl.explain(ties_of(MESSAGES[name]), *arguments).kernels
        assert sum(x.type.startswith("E[") for k in kernels for x in k.writes) == stored
