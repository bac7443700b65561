"""Programs beyond the limits of docs/limits.md. A broadcast view is large without any memory."""

import itertools

import numpy as np
import pytest

import gdsl


def test_more_rows_than_ids_even_after_a_smaller_call():
    total = gdsl.jit(lambda x: x.sum())
    assert total(np.ones(3, np.float32)) == 3
    with pytest.raises(gdsl.Error, match="`x` has 2,147,483,648 rows"):
        total(np.broadcast_to(np.float32(1), 2**31))


def test_a_row_that_is_too_wide():
    outer = gdsl.vertex(lambda v, x: (x[v][:, None] * x[v]).max())
    with pytest.raises(gdsl.Error, match="has 4,294,967,296 elements"):
        outer(gdsl.Graph([0], [1]), np.ones((2, 2**16), np.float32))


@pytest.mark.parametrize("turns", [lambda: range(10**9), lambda: itertools.repeat(1)])
def test_a_loop_that_is_too_long_to_unroll(turns):
    @gdsl.jit
    def squared(x):
        for _ in turns():
            x = x * x
        return x

    with pytest.raises(gdsl.CompileError, match="over 100,000 turns"):
        squared(np.ones(2))
