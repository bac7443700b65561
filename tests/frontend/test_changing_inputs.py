"""Constants that are edited, reads that fail at first, and sparse features where none can go."""

import math

import numpy as np
import pytest
import scipy.sparse

import gdsl
from gdsl import nn

GRAPH, ONE = gdsl.Graph([0, 1], [1, 0]), np.ones(1)


@gdsl.vertex
def total(v, x):
    return sum(x[e.src] for e in v.in_edges)


@pytest.mark.parametrize("between", ["a call", "nothing", "the flag"])
@pytest.mark.parametrize(("dtype", "order"), [("f8", "C"), ("f8", "F"), ("u1", "C")])
def test_a_constant_that_is_edited_and_marked_again(dtype, order, between):
    x = gdsl.constant(np.array([[1, 2], [3, 4]], dtype, order=order))
    for _ in range(2):
        assert np.array_equal(total(GRAPH, x), x[::-1])
        old = x
        x.flags.writeable = True
        x[0, 1] += 5
        if between == "a call":
            assert np.array_equal(total(GRAPH, x), x[::-1])
        x.flags.writeable = between != "the flag"
        x = gdsl.constant(x)
        for marked in (x, old):
            assert np.array_equal(total(GRAPH, marked), x[::-1])
    assert gdsl.constant(x) is x
    assert [kernel.once for kernel in gdsl.explain(total, GRAPH, x).kernels].count(True)


def test_a_sparse_constant_that_is_edited_and_marked_again():
    matrix = gdsl.constant(scipy.sparse.csr_array(np.eye(2)))
    total(GRAPH, matrix)
    for part in (matrix.indices, matrix.data):
        part.flags.writeable = True
    matrix.indices[:], matrix.data[:] = [1, 0], [2, 3]
    matrix = gdsl.constant(matrix)
    assert np.array_equal(total(GRAPH, matrix), matrix.toarray()[::-1])


@pytest.mark.parametrize(
    ("read", "failing", "working"),
    [
        (lambda k: 1 / k, 0.0, 4.0),
        (lambda k: math.sqrt(k), -1.0, 4.0),
        (lambda k: int(k), math.nan, 4.0),
        (lambda options: options["k"], {}, {"k": 4.0}),
    ],
)
def test_an_error_that_was_caught_may_not_recur(read, failing, working):
    def scaled(x, argument):
        try:
            return x * read(argument)
        except (ZeroDivisionError, ValueError, KeyError):
            return -x

    compiled = gdsl.jit(scaled)
    for argument in (failing, working, failing):
        assert compiled(ONE, argument) == scaled(ONE, argument)


@pytest.mark.parametrize(
    "function",
    [
        *(nn.relu, nn.leaky_relu, nn.elu, nn.gelu, nn.silu, nn.softplus, nn.sigmoid, nn.softmax),
        *(nn.log_softmax, nn.ReLU(), nn.LayerNorm(2), nn.BatchNorm(2)),
        lambda x: nn.cross_entropy(x, np.arange(2)),
        lambda x: nn.binary_cross_entropy(x, np.eye(2, dtype="f4")),
        lambda x: nn.binary_cross_entropy_with_logits(x, np.eye(2, dtype="f4")),
    ],
)
def test_sparse_features_where_dense_ones_are_needed(function):
    x = scipy.sparse.csr_array(np.eye(2, dtype="f4") / 2)
    with pytest.raises(gdsl.Error, match=r"sparse matrix.*`x\.toarray\(\)`"):
        function(x)
    assert np.isfinite(function(x.toarray())).all()
