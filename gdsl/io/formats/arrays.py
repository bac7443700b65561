"""Checks for the formats that hold arrays: `.npy`, matrices, PyG and NetworkX."""

from __future__ import annotations

import io
import math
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
from gdsl.io.sources import Source

_PARTS = {"train": ("train",), "val": ("val", "valid"), "test": ("test",)}
_FORMS = ("{}", "{}_mask", "{}_idx", "idx_{}")
_NEWER_FORMS = (
    "{}_masks", "{}_index", "{}_indices", "{}_ids", "{}_idxs", "{}_nodes", "mask_{}", "masks_{}",
    "{}ing_mask", "{}ation_mask", "{}ation_masks", "{}ation_idx", "{}ation",
)  # fmt: skip
OLD_SPLIT_KEYS, SPLIT_KEYS = (
    {part: [f.format(word) for word in words for f in forms] for part, words in _PARTS.items()}
    for forms in (_FORMS, _FORMS + _NEWER_FORMS)
)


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


def npy_view(source: Source) -> np.ndarray | None:
    """The array within the file's own bytes, or None if it is pickled."""
    shape, order, dtype = npy_header(stream := io.BytesIO(source.content), source.label)
    if dtype.hasobject:
        return None
    size, held = math.prod(shape) * dtype.itemsize, len(source.content) - stream.tell()
    if size != held or not dtype.itemsize or min(shape, default=0) < 0:
        raise DataError(
            f"{source.label} claims the shape {shape} of {dtype}, but holds {held:,} bytes."
        )
    # An array without elements may still claim any number of rows.
    source.limit.check(math.prod(max(n, 1) for n in shape), f"{source.label} has {shape},")
    return np.ndarray(shape, dtype, source.content, stream.tell(), order=order)


def read_npy(source: Source) -> np.ndarray:
    if (view := npy_view(source)) is None:
        raise DataError(f"{source.label} is pickled, and only plain arrays are loaded.")
    return view.copy("K")


def first_split(masks: np.ndarray, count: int, by_row: bool = False) -> np.ndarray:
    """Several splits are rows or columns, whichever has `count` members. `by_row` breaks a tie."""
    if masks.ndim != 2 or not masks.size:
        return masks
    return masks[0] if masks.shape[1] == count and (by_row or len(masks) != count) else masks[:, 0]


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


def add_split(data: Dataset, arrays: Mapping[str, Any], label: str, is_old: bool) -> set[str]:
    """Take the split from masks or ids under their usual names. Returns the names used."""
    count, used = data.graph.num_src, set()
    are_rows = False  # whether each row of ids is a split, which a single column does not show
    keys = OLD_SPLIT_KEYS if is_old else SPLIT_KEYS
    for part in SPLITS:
        if (key := next((key for key in keys[part] if key in arrays), None)) is None:
            continue
        used.add(key)
        members = np.asarray(arrays[key])
        is_mask, shape, size = members.dtype == bool or "mask" in key, members.shape, members.size
        if members.ndim == 2 and size:
            are_rows |= shape[1] > 1
            by_index = members[:, 0] if shape[1] == 1 and not are_rows else members[0]
            members = first_split(members, count, "masks" in key) if is_mask else by_index
            if size > len(members):
                data.notes.append(
                    f"`{key}` holds {size // len(members)} splits. The first is used."
                )
        if is_mask:
            if members.shape != (count,) or not size:
                raise DataError(f"`{key}` of {label} has shape {shape}, not ({count},).")
            if members.dtype.kind not in "fiub" or not np.isin(members, (0, 1)).all():
                raise DataError(f"`{key}` of {label} is a mask, but holds more than 0 and 1.")
            members = np.flatnonzero(members)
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
