"""Converting a user's frontier to the sorted, distinct, in-range ids that kernels require."""

from __future__ import annotations

from typing import Any

import numpy as np

from gdsl.errors import DataError, DataTypeError
from gdsl.graph import host_views
from gdsl.graph.subsets import distinct
from gdsl.runtime.foreign import off_the_gpu


def as_array(frontier: Any) -> np.ndarray:
    frontier = off_the_gpu(frontier)
    try:
        listed = list(frontier) if isinstance(frontier, set | frozenset) else frontier
        ids = host_views.as_array(listed, "frontier")
    except ValueError:
        raise DataError("`frontier` is not a flat list of ids.") from None
    if ids.ndim != 1:
        raise DataError(
            f"`frontier` must be a flat list, as in `[source]`, but its shape is {ids.shape}."
        )
    if ids.size and ids.dtype.kind not in "iub":
        raise DataTypeError(f"`frontier` must hold integer ids, but its dtype is {ids.dtype}.")
    return ids if ids.size else ids.astype(np.int64)


def members(frontier: Any, count: int, plural: str) -> np.ndarray:
    """Always a copy, so that a functor which changes the user's array cannot spoil it."""
    ids = frontier if type(frontier) is np.ndarray and frontier.ndim == 1 else as_array(frontier)
    if ids.dtype.kind == "b":
        if len(ids) != count:
            raise DataError(f"`frontier` is a mask of {len(ids)}, but there are {count} {plural}.")
        return np.flatnonzero(ids)
    if ids.dtype.kind not in "iu":
        ids = as_array(ids)
    if len(ids) > 1 and (ids[1:] <= ids[:-1]).any():
        ids = distinct(ids)
    if len(ids) and (ids[0] < 0 or int(ids[-1]) >= count):
        wrong = ids[0] if ids[0] < 0 else ids[-1]
        raise DataError(f"`frontier` holds {wrong}, but the graph has {count} {plural}.")
    return ids.astype(np.int64)
