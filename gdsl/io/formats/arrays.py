"""Checks for the formats that hold arrays: `.npy`, matrices, PyG and NetworkX."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import IO, Any, Literal

import numpy as np
import scipy.sparse
from numpy.lib import format as npy

from gdsl.errors import DataError, Error
from gdsl.graph.graph import Graph
from gdsl.graph.validation import checked_ids
from gdsl.io.dataset import SPLITS, Dataset

_PARTS = {"train": ("train",), "val": ("val", "valid"), "test": ("test",)}
SPLIT_KEYS = {
    part: [form.format(word) for word in words for form in ("{}", "{}_mask", "{}_idx", "idx_{}")]
    for part, words in _PARTS.items()
}


def npy_header(
    stream: IO[bytes], label: str
) -> tuple[tuple[int, ...], Literal["C", "F"], np.dtype[Any]]:
    """The shape, order and dtype. The stream is left at the first element."""
    try:
        with warnings.catch_warnings(action="ignore"):  # of headers that Python 2 wrote
            if (version := npy.read_magic(stream)) not in ((1, 0), (2, 0), (3, 0)):
                raise ValueError(f"its version is {version}")
            read = npy.read_array_header_1_0 if version == (1, 0) else npy.read_array_header_2_0
            shape, is_fortran, dtype = read(stream)
        np.empty([min(n, 0) for n in shape], dtype)  # raises for too many axes
    except Exception as error:  # a damaged header can raise anything
        raise DataError(f"{label} is not a NumPy array: {str(error)[:200]}") from None
    return tuple(map(int, shape)), "F" if is_fortran else "C", dtype


def from_adjacency(matrix: Any, what: str, weighted: bool = True) -> Dataset:
    graph, weights = Graph.from_scipy(matrix, rows="src")
    data = Dataset(graph)
    if weighted:
        data.edge_attr = checked_features(weights, f"the weights in {what}", len(weights), "edges")
        data.edge_feature_names = ("weight",)
    return data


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
    count, used = data.graph.num_src, set()
    for part in SPLITS:
        if (key := next((key for key in SPLIT_KEYS[part] if key in arrays), None)) is None:
            continue
        used.add(key)
        members = np.asarray(arrays[key])
        if members.dtype == bool or key.endswith("_mask"):
            if members.shape[:1] != (count,) or members.ndim > 2 or not members.size:
                raise DataError(f"`{key}` of {label} has shape {members.shape}, not ({count},).")
            if members.dtype.kind not in "fiub" or not np.isin(members, (0, 1)).all():
                raise DataError(f"`{key}` of {label} is a mask, but holds more than 0 and 1.")
            if members.ndim == 2:
                data.notes.append(f"`{key}` holds {members.shape[1]} splits. The first is used.")
            members = np.flatnonzero(members if members.ndim == 1 else members[:, 0])
        try:
            ids = np.sort(checked_ids(key, members, count)).astype(np.int64)
        except Error as error:
            raise DataError(f"In {label}, {error}") from None
        if len(twice := ids[1:][ids[1:] == ids[:-1]]):
            raise DataError(
                f"`{key}` of {label} lists vertex {twice[0]} twice. If it is a mask, store it as "
                f"booleans or name it `{part}_mask`."
            )
        setattr(data, part, ids)
    return used
