"""Subsets of rows, as in `subsets`, for ids that lie on a GPU. Ids are int32, and in range."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from gdsl.graph.gpu_arrays import GpuArray, working_on


def all_ids(count: int, gpu: int) -> GpuArray:
    with working_on(gpu) as cupy:
        return GpuArray(cupy.arange(count, dtype=np.int32))


def take(table: GpuArray, ids: GpuArray) -> GpuArray:
    with working_on(ids.gpu):
        return GpuArray(table.values[ids.values])


def distinct_ids(parts: Sequence[GpuArray], count: int) -> GpuArray:
    """Those that any part holds, in order. They are rows of a space of `count`."""
    with working_on(parts[0].gpu) as cupy:
        is_named = cupy.zeros(count, bool)
        for ids in parts:
            is_named[ids.values] = True
        return GpuArray(cupy.flatnonzero(is_named).astype(np.int32))


def positions(ids: GpuArray, subset: GpuArray, count: int) -> GpuArray:
    """Where `subset` holds each of `ids`, or 0."""
    with working_on(ids.gpu) as cupy:
        table = cupy.zeros(count, np.int32)
        table[subset.values] = cupy.arange(len(subset), dtype=np.int32)
        return GpuArray(table[ids.values])


def are_members(ids: GpuArray, subset: GpuArray, count: int) -> GpuArray:
    with working_on(ids.gpu) as cupy:
        table = cupy.zeros(count, bool)
        table[subset.values] = True
        return GpuArray(table[ids.values])


def preimage(index: GpuArray, targets: GpuArray, count: int) -> GpuArray:
    """The rows at which `index` names one of `targets`, one target after another."""
    is_wanted, places = are_members(index, targets, count), positions(index, targets, count)
    with working_on(index.gpu) as cupy:
        rows = cupy.flatnonzero(is_wanted.values)
        if len(rows):
            rows = rows[cupy.argsort(places.values[rows])]  # which is always stable in CuPy
        return GpuArray(rows.astype(np.int32))
