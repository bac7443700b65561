"""Checks on the ids and counts that describe a graph."""

from __future__ import annotations

import operator
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from gdsl.errors import DataError, DataTypeError
from gdsl.graph.gpu_arrays import GpuArray, OutOfMemory, cupy_view, fetched, gpu_copy, working_on
from gdsl.graph.host_views import as_array

# Ids are stored in 32 bits, which halves the memory traffic for structure.
MOST_IDS = 2**31 - 3
_BYTES_PER_VERTEX = 32  # to group the edges by one end and share them among threads


def _is_one_integer(value: Any) -> bool:
    try:
        operator.index(value)
    except TypeError:
        return False
    return True


def checked_count(name: str, value: Any) -> int:
    if isinstance(value, bool) or not _is_one_integer(value):
        raise DataTypeError(f"`{name}` must be a whole number, but it is {value!r}.")
    if not 0 <= operator.index(value) <= MOST_IDS:
        raise DataError(f"`{name}` is {value}, but it must be from 0 to {MOST_IDS}.")
    return operator.index(value)


def checked_ids(name: str, values: Any, count: int | None) -> np.ndarray:
    """A private, read-only int32 copy of ids that all lie below `count`."""
    try:
        ids = as_array(fetched(values), name)
    except ValueError as error:
        raise DataError(f"`{name}` is not a flat list of vertex ids: {error}") from None
    if ids.ndim != 1:
        raise DataError(f"`{name}` must be a flat list of ids, but its shape is {ids.shape}.")
    checked_count(f"len({name})", len(ids))
    if ids.dtype.kind == "f":
        _refuse_first(
            name, ids, ~np.isfinite(ids) | (ids != np.floor(ids)), "ids are whole numbers"
        )
    elif ids.dtype.kind not in "iu" and not all(type(value) is int for value in ids):
        raise DataTypeError(f"`{name}` must hold integer ids, but its dtype is {ids.dtype}.")
    limit = MOST_IDS if count is None else count
    if len(ids) and (ids.min() < 0 or int(ids.max()) >= limit):
        _refuse_first(name, ids, ids < 0, "ids cannot be negative")
        reason = f"there are only {count} vertices" if count is not None else f"ids end at {limit}"
        wide = ids if ids.dtype == object else ids.astype(np.float64)
        _refuse_first(name, ids, wide >= limit, reason)
    ids = ids.astype(np.int32)
    ids.flags.writeable = False
    return ids


def checked_on_gpu(
    ends: Sequence[Any], counts: Sequence[int | None]
) -> tuple[list[GpuArray], int] | None:
    """Private int32 copies of ids that are on one GPU and below their counts, and the largest id.

    For all other ids it gives None. `checked_ids` takes those, and says what is wrong with them.
    """
    views, largest = [], 0
    try:
        for ids, count in zip(ends, counts):
            view = None if type(ids) is np.ndarray else cupy_view(ids)
            if view is None or view.ndim != 1 or view.dtype.kind not in "iu":
                return None
            views.append(view)
            if len(view) > MOST_IDS or view.device.id != views[0].device.id:
                return None
            with working_on(view.device.id):
                least, most = int(view.min()), int(view.max())
            if least < 0 or most >= (MOST_IDS if count is None else count):
                return None
            largest = max(largest, most)
        return [gpu_copy(view, np.int32) for view in views], largest
    except OutOfMemory:
        return None


def implied_count(largest: int) -> int:
    """The vertices that ids up to `largest` make. Raw ids, such as users', may be far too many."""
    if largest >> 24 and _BYTES_PER_VERTEX * largest > machine_memory():
        raise DataError(
            f"The largest id is {largest:,}, and a graph with that many vertices does not fit this "
            "machine's memory. Number the vertices from 0, as `gdsl.load_dataset` does."
        )
    return largest + 1


def machine_memory() -> float:
    try:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    except (AttributeError, ValueError):
        return float("inf")


def _refuse_first(name: str, ids: np.ndarray, wrong: np.ndarray, reason: str) -> None:
    if wrong.any():
        position = int(wrong.argmax())
        raise DataError(f"`{name}[{position}]` is {ids[position]}, but {reason}.")
