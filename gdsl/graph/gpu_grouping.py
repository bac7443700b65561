"""Grouping and counting ids that lie on a GPU, with the same results as on the host."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from gdsl.graph.gpu_arrays import GpuArray, OutOfMemory, working_on
from gdsl.graph.grouping import LOOKAHEAD, Grouping
from gdsl.native.identity import IdentityCache


class GpuGrouping(Grouping):
    """Its own arrays are on the host, and are made only if they are read. Kernels read `on_gpu`."""

    def __init__(self, keys: GpuArray, groups: int, others: Any = None) -> None:
        self._keys, self._groups, self._others = keys, groups, keys if others is None else others
        self.gpu, self.derived = keys.gpu, {}
        self._in_order = IdentityCache[GpuArray]()

    @functools.cached_property
    def _on_host(self) -> Grouping:
        return Grouping(self._keys.on_host, self._groups, np.asarray(self._others))

    start = property(lambda self: self._on_host.start)
    order = property(lambda self: self._on_host.order)
    neighbours = property(lambda self: self._on_host.neighbours)

    @functools.cached_property
    def on_gpu(self) -> Grouping | None:
        """With CuPy arrays. None if there is nothing to sort, or no room to sort it."""
        keys, edges = self._keys.values, len(self._keys)
        if not (edges and self._groups):
            return None
        try:
            with working_on(self.gpu) as cupy:
                places = cupy.argsort(keys)  # which is always stable in CuPy
                bounds = cupy.arange(self._groups + 1, dtype=np.int32)
                start = cupy.searchsorted(keys[places], bounds)
                order, neighbours = (cupy.zeros(edges + LOOKAHEAD, np.int32) for _ in range(2))
                order[:edges] = places.astype(np.int32)
                neighbours[:edges] = self._there(cupy, self._others)[places]
        except OutOfMemory:
            return None
        return Grouping.of(start, order, neighbours)

    def extent(self) -> tuple[int, int, int]:
        if not self.on_gpu:
            return super().extent()
        with working_on(self.gpu):
            start = self.on_gpu.start
            return self._groups, len(self._keys), int((start[1:] - start[:-1]).max())

    def sorted_on_gpu(self, array: Any) -> GpuArray:
        """A constant edge array in this order. The copy lasts as long as the array does."""
        assert self.on_gpu is not None
        if id(array) not in self._in_order:
            with working_on(self.gpu) as cupy:
                rows = self._there(cupy, array)[self.on_gpu.order[: len(self._keys)]]
            self._in_order.keep(array, GpuArray(rows))
        return self._in_order[id(array)]

    def _there(self, cupy: Any, array: Any) -> Any:
        if type(array) is GpuArray and array.gpu == self.gpu:
            return array.values
        return cupy.asarray(np.asarray(array))


def grouping_of(keys: Any, groups: int, others: Any = None) -> Grouping:
    """For ids on the host or on a GPU."""
    if type(keys) is GpuArray:
        return GpuGrouping(keys, groups, others)
    return Grouping(keys, groups, None if others is None else np.asarray(others))


def degrees_of(ids: Any, count: int) -> Any:
    """How often each of `count` ids occurs, where the ids lie."""
    if type(ids) is not GpuArray:
        return np.bincount(ids, minlength=count).astype(np.int32)
    with working_on(ids.gpu) as cupy:
        degrees = cupy.zeros(count, np.int32)
        cupy.add.at(degrees, ids.values, 1)
    return GpuArray(degrees)
