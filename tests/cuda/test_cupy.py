"""Device "cuda" through the real CuPy driver and adapter, on a strict fake of CuPy."""

import os
import sys

import layers
import numpy as np
import pytest
from scale.chunking import limit_for

import gdsl
from gdsl import frontier
from gdsl.codegen.cuda import toolchain
from gdsl.errors import DataError, DeviceError
from gdsl.runtime.best_device import best_device
from gdsl.runtime.cuda import drivers, recording, self_test

SELF_TEST = self_test.require_pass


@pytest.fixture
def summed(graph, rng):
    x = rng.normal(size=(graph.num_nodes, 7)).astype("f4")
    return graph, x, rng.normal(size=graph.num_edges).astype("f4")


def assert_close(on_gpu, expected):
    np.testing.assert_allclose(on_gpu.get(), expected, rtol=1e-5, atol=1e-5)


def test_the_self_test_refuses_a_wrong_gpu_and_remembers_a_pass(machine, monkeypatch, tmp_path):
    monkeypatch.setenv("GDSL_CACHE", str(tmp_path))
    monkeypatch.setattr(self_test, "require_pass", SELF_TEST)
    with monkeypatch.context() as broken:
        gemm = machine.cublas.cublasSgemm_v2  # given the same factor twice
        broken.setattr(machine.cublas, "cublasSgemm_v2", lambda *x: gemm(*x[:7], x[9], *x[8:]))
        with pytest.raises(DeviceError, match=r"failed its self-test.*a dense product"):
            drivers.driver_for("cuda")
        with pytest.warns(UserWarning, match="failed its self-test"):
            assert best_device() == "cpu"
    assert best_device() == "cuda"
    monkeypatch.setattr(drivers, "_drivers", {})
    before = machine.memory.instructions
    assert drivers.driver_for("cuda") and machine.memory.instructions == before


def test_an_array_on_the_gpu_is_read_in_place(machine, summed):
    graph, x, w = summed
    assert best_device() == "cuda"
    given, expected = machine.asarray(x), layers.weighted_sum(*summed)
    machine.copied_in.clear(), machine.copied_out.clear()
    result = layers.weighted_sum(graph, given, w)
    assert x.nbytes not in machine.copied_in and not machine.copied_out
    assert_close(result, expected)
    for device in ("cpu", "python"):
        with gdsl.device(device):
            np.testing.assert_allclose(layers.weighted_sum(graph, given, w), expected, atol=1e-5)


def test_an_array_on_the_gpu_may_be_held_or_taken_by_elements(machine, rng):
    x = rng.normal(size=(5, 3))
    held = {"x": machine.asarray(x)}
    doubled = gdsl.jit(lambda: held["x"] * 2)
    with gdsl.device("cuda"):
        assert_close(doubled(), x * 2)
        held["x"].fill(1)
        assert_close(doubled(), np.full((5, 3), 2))
    assert_close(frontier.for_each(lambda a: a * 2, machine.asarray(x)), x * 2)


@pytest.mark.parametrize("streamed", [False, True])
def test_another_stream_never_races_with_the_kernels(machine, summed, streamed):
    graph, x, w = summed
    limit = limit_for(2, "cuda", layers.weighted_sum, *summed) if streamed else None
    expected = layers.weighted_sum(*summed)
    with gdsl.device("cuda", memory_limit=limit):
        with machine.Stream(non_blocking=True) as stream:
            given = machine.asarray(x)
            result = layers.weighted_sum(graph, given, w)
            given.fill(0)
            copy = result.copy()
            del result
        for _ in range(2):  # which reuse whatever memory was released
            np.testing.assert_allclose(layers.weighted_sum(*summed), expected, atol=1e-5)
    with stream:
        assert_close(copy, expected)


def test_gradients_indices_and_misaligned_views(machine, rng):
    @gdsl.jit
    def loss(W, x, rows):
        return np.tanh(x @ W)[rows].sum()

    W, x, rows = rng.normal(size=(3, 2)), rng.normal(size=(10, 3)), np.array([0, 8, 8], "i2")
    given = machine.asarray(W), machine.asarray(x)[1:], machine.asarray(rows)
    assert_close(gdsl.grad(loss)(*given), gdsl.grad(loss)(W, x[1:], rows))
    with pytest.raises(gdsl.Error, match="9"):
        loss(*given[:2], machine.asarray(rows + 1))


def test_a_product_with_more_rows_than_cublas_counts(machine, rng, monkeypatch):
    both = gdsl.value_and_grad(lambda W, x: np.tanh(x @ W).sum())
    drivers.driver_for("cuda")
    monkeypatch.setattr(recording, "_MOST_ROWS", 4)
    machine.most_rows = 4
    W, x = rng.normal(size=(3, 2)), rng.normal(size=(10, 3))
    value, grad = both(machine.asarray(W), x)
    assert_close(value, np.tanh(x @ W).sum())
    assert_close(grad, x.T @ (1 - np.tanh(x @ W) ** 2))


@pytest.mark.parametrize("start", [None, [2]])
def test_a_functor_changes_an_array_where_it_lies(machine, graph, start):
    def count(e, seen):
        frontier.atomic_add(seen, e.dst, 1)

    expected = np.zeros(graph.num_nodes, "i4")
    with machine.Stream(non_blocking=True):
        seen = machine.asarray(expected)
        for array in (seen, expected):
            frontier.advance(graph, count, array, frontier=start)
        assert expected.any()
        assert_close(seen, expected)


def test_any_librarys_array_is_taken_by_its_interface(machine, summed):
    class Array:
        """Like JAX's, it is of one type wherever it lies."""

        def __init__(self, values):
            self.values = values

        @property
        def __cuda_array_interface__(self):
            return self.values.__cuda_array_interface__ | {"stream": stream.ptr}

        def __array__(self, dtype=None, copy=None):
            return np.asarray(self.values)

    (graph, x, w), expected = summed, layers.weighted_sum(*summed)
    with machine.Stream(non_blocking=True) as stream:
        on_gpu = Array(machine.asarray(x))
    assert_close(layers.weighted_sum(graph, on_gpu, w), expected)
    np.testing.assert_array_equal(layers.weighted_sum(graph, Array(x), w), expected)


def test_a_process_stays_on_the_gpu_that_was_current_at_first(machine, summed):
    graph, x, w = summed
    with machine.cupy.cuda.Device(1):
        given = machine.asarray(x)
        drivers.driver_for("cuda")
    result = layers.weighted_sum(graph, given, w)
    assert (result.device.id, machine.device) == (1, 0)
    with pytest.raises(DataError, match="`x` is on GPU 0"):
        layers.weighted_sum(graph, machine.asarray(x), w)


def test_a_gpu_that_is_too_old_is_refused_and_never_chosen(machine):
    machine.capability = "70"
    with pytest.raises(DeviceError, match=r"capability 7\.0"):
        drivers.driver_for("cuda")
    with pytest.warns(UserWarning, match=r"runs on the CPU.*capability 7\.0"):
        assert best_device() == "cpu"


def test_the_oldest_gpu_gets_code_that_assembles(ptx_of):
    text = "def kernel(x: pointer(T)):\n    gpu.shared_min(x, 0, gpu.shuffle(1, x[1], 0, 1))"
    assert toolchain.assemble(ptx_of(text, capability=toolchain.OLDEST), toolchain.OLDEST).registers


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")
def test_a_forked_child_is_told_why_it_has_no_gpu(machine):
    drivers.driver_for("cuda")
    if not (child := os.fork()):
        try:
            drivers.driver_for("cuda")
        finally:
            os._exit(0 if "'spawn'" in str(sys.exc_info()[1]) else 1)
    assert os.waitpid(child, 0)[1] == 0
