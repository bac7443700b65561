"""Arrays that live on a GPU are changed where they lie. A fake CuPy stands in for the GPU."""

import sys

import numpy as np
import pytest

import gdsl
from gdsl.errors import DataError
from gdsl.frontier import advance, atomic_add, for_each

GRAPH = gdsl.Graph([0, 0, 1], [1, 2, 2])


@pytest.fixture
def on_gpu(machine):
    return sys.modules["cupy"].asarray


@pytest.mark.parametrize("frontier", [None, [0, 1]], ids=["reduced", "atomic"])
def test_targets_on_the_gpu_and_on_the_host(on_gpu, frontier):
    def send(e, x, there, here):
        atomic_add(there, e.dst, x[e.src] - x.min())
        atomic_add(here, e.src, 1)
        return x[e.src] > 1

    x, there, here = on_gpu(np.array([1.0, 5, 9])), on_gpu(np.ones(3)), np.zeros(3)
    assert list(advance(GRAPH, send, x, there, here, frontier=frontier)) == [2]
    assert list(there.get()) == [1, 1, 5] and list(here) == [2, 1, 0]
    with gdsl.device("cpu"), pytest.raises(DataError, match="`there` is on a GPU"):
        advance(GRAPH, send, x, there, here, frontier=frontier)


def test_results_stay_with_their_library(on_gpu):
    x = on_gpu(np.array([1.0, 5]))
    assert list(for_each(lambda i, x: atomic_add(x, i, 1), x).get()) == [1, 5]
    assert list(x.get()) == [2, 6]
