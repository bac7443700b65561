"""Checks for the formats that hold arrays: `.npz`, PyG's `Data` and NetworkX's attributes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import scipy.sparse

from gdsl.errors import DataError
from gdsl.graph.validation import checked_ids
from gdsl.io.dataset import SPLITS, Dataset

_PARTS = {"train": ("train",), "val": ("val", "valid"), "test": ("test",)}
SPLIT_KEYS = {
    part: [form.format(word) for word in words for form in ("{}", "{}_mask", "{}_idx", "idx_{}")]
    for part, words in _PARTS.items()
}


def checked_features(given: Any, what: str, rows: int, of: str) -> Any:
    """A float32 matrix, dense or CSR, with a row for each of `rows` things."""
    sparse = scipy.sparse.issparse(given)
    matrix: Any = scipy.sparse.csr_matrix(given) if sparse else np.asarray(given)
    if matrix.dtype.kind not in "fiub" or matrix.shape[:1] != (rows,):
        raise DataError(
            f"{what} has shape {matrix.shape} and type {matrix.dtype}, but it needs numbers for "
            f"each of {rows:,} {of}."
        )
    with np.errstate(over="ignore"):
        matrix = matrix.astype(np.float32)
    finite = np.isfinite(matrix.data if sparse else matrix)
    if not finite.all():
        at = int(finite.argmin())
        row = np.searchsorted(matrix.indptr, at, "right") - 1 if sparse else at // matrix[0].size
        raise DataError(f"Row {row} of {what} holds a value that is missing or not finite.")
    return matrix[:, None] if matrix.ndim == 1 else matrix


def add_split(data: Dataset, arrays: Mapping[str, Any], label: str) -> set[str]:
    """Take the split from masks or ids under their usual names. Returns the names used."""
    count, used = data.graph.num_nodes, set()
    for part in SPLITS:
        if (key := next((key for key in SPLIT_KEYS[part] if key in arrays), None)) is None:
            continue
        used.add(key)
        members = np.asarray(arrays[key])
        if members.dtype == bool or key.endswith("_mask"):
            if members.shape[:1] != (count,) or members.ndim > 2 or not members.size:
                raise DataError(f"`{key}` of {label} has shape {members.shape}, not ({count},).")
            if members.ndim == 2:
                data.notes.append(f"`{key}` holds {members.shape[1]} splits. The first is used.")
            members = np.flatnonzero(members if members.ndim == 1 else members[:, 0])
        setattr(data, part, np.sort(checked_ids(key, members, count)).astype(np.int64))
    return used
