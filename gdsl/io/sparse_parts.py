"""A sparse matrix from the arrays that a file holds.

SciPy rounds positions that are not whole, and even its full check passes some offsets that make it
read outside the arrays. So the parts are checked here first.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import scipy.sparse

from gdsl.graph.validation import MOST_IDS


def storable(values: Any) -> Any:
    """In a dtype that SciPy's sparse matrices can hold."""
    if values.dtype.kind not in "fiub":
        raise ValueError(f"its values are {values.dtype}, not real numbers")
    dtype = values.dtype.newbyteorder("=")
    dtype = np.dtype(np.float32) if dtype == np.float16 else dtype
    return values if values.dtype == dtype else values.astype(dtype)


def matrix_from(form: str, shape: Any, values: Any, first: Any, second: Any) -> Any:
    """`first` and `second` are rows and columns for "coo", and else indices and offsets.

    It raises ValueError, for the caller to name the file.
    """
    shape, values = _below("sizes", shape, MOST_IDS + 1).tolist(), storable(np.asarray(values))
    if form not in ("csr", "csc", "coo"):
        raise ValueError(f"its format is {form!r}")
    if len(shape) != 2 or values.ndim != 1 or values.shape != np.shape(first):
        raise ValueError(f"it has shape {shape}, {values.size} values and {np.size(first)} places")
    if form == "coo":
        places = _below("rows", first, shape[0]), _below("columns", second, shape[1])
        return scipy.sparse.coo_matrix((values, places), tuple(shape))
    major, minor = shape if form == "csr" else shape[::-1]
    indices, offsets = _below("indices", first, minor), _below("offsets", second, len(values) + 1)
    ends = len(offsets) == major + 1 and offsets[0] == 0 and offsets[-1] == len(values)
    if not ends or (offsets[1:] < offsets[:-1]).any():
        raise ValueError(f"its offsets do not rise from 0 to {len(values)} in {major} steps")
    make = scipy.sparse.csr_matrix if form == "csr" else scipy.sparse.csc_matrix
    return make((values, indices, offsets), tuple(shape))


def _below(name: str, given: Any, bound: int) -> np.ndarray:
    array = np.asarray(given)
    whole = array.dtype.kind in "iu" or (array.dtype.kind == "f" and (array == array.round()).all())
    if array.ndim != 1 or not whole:
        raise ValueError(f"its {name} are not a list of whole numbers")
    if len(array) and not 0 <= array.min().item() <= array.max().item() < bound:
        raise ValueError(f"its {name} are not all from 0 to {bound - 1}")
    return array if array.dtype in (np.int32, np.int64) else array.astype(np.int64)
