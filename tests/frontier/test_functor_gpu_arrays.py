"""Arrays that live on a GPU are changed where they lie. The emulator stands in for the GPU."""

import sys
import types

import numpy as np
import pytest

import gdsl
from gdsl.codegen.cuda import toolchain
from gdsl.errors import DataError
from gdsl.frontier import advance, atomic_add, for_each
from gdsl.runtime.cuda import EmulatedDriver, drivers

pytestmark = pytest.mark.skipif(not toolchain.is_installed(), reason="needs the cuda extra")
GRAPH = gdsl.Graph([0, 0, 1], [1, 2, 2])


@pytest.fixture
def on_gpu(monkeypatch):
    driver = EmulatedDriver()
    driver.gpu = 0

    class Array:
        """As much of a CuPy array as gdsl uses."""

        device = types.SimpleNamespace(id=0)
        __array__ = __cuda_array_interface__ = None

        def __init__(self, given):
            known = getattr(given, "__cuda_array_interface__", None)
            if known is None:
                driver.copy_in(address := driver.allocate(given.nbytes), given)
                known = {"shape": given.shape, "typestr": given.dtype.str, "data": (address, False)}
            self.base, self.__cuda_array_interface__, self.shape = given, known, known["shape"]
            self.ndim, self._address = len(self.shape), known["data"][0]

        def get(self, order="C"):
            typestr = self.__cuda_array_interface__["typestr"]
            return driver.copy_out(self._address, self.shape, typestr)

        def __setitem__(self, key, value):
            driver.copy_in(self._address, value.get())

    cuda = types.SimpleNamespace(get_current_stream=lambda: types.SimpleNamespace(ptr=0))
    monkeypatch.setitem(sys.modules, "cupy", types.SimpleNamespace(asarray=Array, cuda=cuda))
    monkeypatch.setattr(drivers, "driver_for", lambda device: driver)
    return Array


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
