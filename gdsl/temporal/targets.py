"""Kernels written once, for one item, and the CPU or CUDA device that runs them over all items."""

from __future__ import annotations

import functools
import math
import textwrap
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from gdsl.graph.routines import run_over
from gdsl.native.host import thread_count
from gdsl.runtime.devices import current_device

_CPU = """
def {name}(task: Int, worker: Int, items: Int, chunk: Int, {parameters}):
    for item in range(task * chunk, smaller(items, task * chunk + chunk)):
{body}
"""
_CUDA = """
import gdsl.codegen.cuda.language as gpu

Int, Int32s, Int64s = gpu.int64, gpu.pointer(gpu.int32), gpu.pointer(gpu.int64)

def {name}(items: Int, {parameters}):
    item = worker = gpu.global_id()
    if item < items:
{body}
"""
_THREADS = 128  # in a block


class ItemKernel(NamedTuple):
    """`body` sees its `item`, the number of `items`, and a `worker` that no other thread is."""

    name: str
    parameters: str
    body: str


@functools.cache
def _source(frame: str, kernel: ItemKernel) -> str:
    body = textwrap.indent(kernel.body.strip("\n"), " " * 8)
    return frame.format(name=kernel.name, parameters=kernel.parameters, body=body)


class Cpu:
    """Its buffers are NumPy arrays, so nothing is copied."""

    def empty(self, size: int, dtype: DTypeLike) -> Any:
        return np.empty(size, dtype)

    def zeros(self, size: int, dtype: DTypeLike) -> Any:
        return np.zeros(size, dtype)

    def upload(self, array: np.ndarray) -> Any:
        return np.ascontiguousarray(array).reshape(-1)

    def download(self, buffer: Any, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        return buffer[: math.prod(shape)].reshape(shape)

    def workers(self, items: int) -> int:
        return thread_count()

    def run(self, kernel: ItemKernel, items: int, *arguments: Any, work: int = 4) -> None:
        """`work` is about how many elements an item touches."""
        run_over(_source(_CPU, kernel), kernel.name, items, items * work, *arguments)


class Cuda:
    def __init__(self, driver: Any) -> None:
        from gdsl.runtime.cuda import arrays

        self._arrays, self._driver = arrays, driver

    def empty(self, size: int, dtype: DTypeLike) -> Any:
        return self._arrays.empty(self._driver, size * np.dtype(dtype).itemsize)

    def zeros(self, size: int, dtype: DTypeLike) -> Any:
        return self._arrays.zeros(self._driver, size * np.dtype(dtype).itemsize)

    def upload(self, array: np.ndarray) -> Any:
        return self._arrays.uploaded(self._driver, array)

    def download(self, buffer: Any, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        return buffer.read(shape, np.dtype(dtype))

    def workers(self, items: int) -> int:
        return items

    def run(self, kernel: ItemKernel, items: int, *arguments: Any, work: int = 4) -> None:
        from gdsl.codegen.cuda.toolchain import compile_ptx

        driver, source = self._driver, _source(_CUDA, kernel)
        if source not in driver.loaded:
            ptx = compile_ptx(source, kernel.name, driver.capability, _THREADS)
            driver.loaded[source] = driver.load(ptx)
        words = [getattr(argument, "address", argument) for argument in arguments]
        driver.launch(driver.loaded[source], -(-items // _THREADS), _THREADS, [items, *words])


Target = Cpu | Cuda


def current_target() -> Target:
    if not (device := current_device()).startswith("cuda"):
        return _target(None)
    from gdsl.runtime.cuda.drivers import driver_for

    return _target(driver_for(device))


@functools.cache
def _target(driver: Any) -> Target:
    return Cuda(driver) if driver else Cpu()
