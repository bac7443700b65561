"""The host's part of a CUDA step, over a CuPy that does nothing. It needs no GPU.

    python benchmarks/cuda_host.py

The first two rows are steady steps of two layers. The last is a step of a four-layer GIN on a new
batch of molecules each time, which has to be sorted and shared out first.
"""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import gpu_molecules
import numpy as np

import gdsl
from gdsl import nn
from gdsl.bench import ours, problems
from gdsl.bench.harness import median_seconds
from gdsl.runtime.cuda import CupyDriver, cublas, drivers


class Nothing:
    """Stands for any of CuPy's modules, objects and functions."""

    ptr, compute_capability = 0, "80"

    def __getattr__(self, name: str) -> Nothing:
        return vars(self).setdefault(name, self)

    def __call__(self, *args: Any, **keywords: Any) -> Nothing:
        return self

    def __bool__(self) -> bool:
        return False


def install() -> list[int]:
    """Gives the count of launches and products so far."""
    cupy, library, launches = Nothing(), Nothing(), [0]
    addresses = itertools.count(1 << 40, 1 << 32)

    def count(*_: Any) -> None:
        launches[0] += 1

    cupy.driverGetVersion, cupy.getDeviceCount, cupy.getDevice = lambda: 13000, lambda: 1, int
    cupy.getDeviceProperties = lambda gpu: {"name": b"nothing"}
    cupy.malloc = lambda size: SimpleNamespace(ptr=next(addresses))
    cupy.PinnedMemory, cupy.PinnedMemoryPointer = lambda size, _: bytearray(size), lambda x, _: x
    cupy.launchKernel = library.cublasSgemm_v2 = count
    sys.modules["cupy"], cublas.library = cupy, lambda: library
    drivers._drivers["cuda"] = driver = CupyDriver()
    driver.copy_all_out = _as_faultless(driver.copy_all_out)
    return launches


def _as_faultless(copy: Callable[..., None]) -> Callable[..., None]:
    """No kernel has run, so an integer result must not look like a failed check."""
    from gdsl.ir.checks import NO_FAULT

    def copied(copies: Any) -> None:
        copy(copies)
        for array, _ in copies:
            array[...] = NO_FAULT if array.dtype == np.int64 else 0

    return copied


def steady(model: str) -> Callable[[], Any]:
    step, (graph, *rest) = ours.training_step("plain", problems.arrays_of("tiny", 1), model)
    args = graph, *map(gdsl.constant, rest)
    return lambda: step(*args)


def new_batches() -> Callable[[], Any]:
    rng, model = np.random.default_rng(0), gpu_molecules.Gin()
    batches = itertools.cycle([gpu_molecules.batch(128, rng) for _ in range(16)])
    optimizer = nn.Adam(model.parameters())
    return lambda: gpu_molecules.train(model, optimizer, *next(batches))


def main() -> None:
    launches = install()
    with gdsl.device("cuda"):
        for name, work in ("GCN", steady("gcn")), ("GAT", steady("gat")), ("new", new_batches()):
            work(), work()
            launches[0] = 0
            work()
            count, taken = launches[0], 1e6 * median_seconds({name: work})[name]
            print(f"{name}: {count} launches, {taken:.0f} µs, {taken / count:.1f} µs a launch")


if __name__ == "__main__":
    main()
