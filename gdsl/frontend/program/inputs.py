"""Converting the user's arrays for kernels, and the registry of constant arrays."""

from __future__ import annotations

import dataclasses
import sys
import zlib
from typing import Any, NamedTuple, TypeVar

import numpy as np

from gdsl.errors import DataError, DataTypeError
from gdsl.frontend.program import adapters
from gdsl.graph.graph import Graph
from gdsl.graph.mapped import is_read_only_file
from gdsl.ir.core import BOOL, FLOAT32, FLOAT64, INT32, INT64
from gdsl.native.identity import IdentityCache
from gdsl.runtime import foreign
from gdsl.runtime.binding import same_contents
from gdsl.runtime.foreign import ForeignArray, is_cuda_array

T = TypeVar("T")


@dataclasses.dataclass
class _Marking:
    checksum: int | None  # when it was first marked
    holds: bool = True
    conversions: dict[np.dtype, np.ndarray] = dataclasses.field(default_factory=dict)


_constants = IdentityCache[_Marking]()


def is_sparse(value: Any) -> bool:
    sparse = sys.modules.get("scipy.sparse")
    return sparse is not None and sparse.issparse(value)


def constant(array: T) -> T:
    """Mark an array or a sparse matrix that never changes, so that work on it is done once.

    It is made read-only. Use the result: a view is copied, since its base could still change.
    A read-only map of a file stays one.
    """
    if is_cuda_array(array):
        raise DataTypeError(
            "An array on a GPU cannot be made read-only. Pass it as it is, since it is read in "
            "place, or mark a NumPy array, which is uploaded once."
        )
    if is_sparse(array):
        matrix = array.tocsr()  # type: ignore[attr-defined]
        for part in ("data", "indices", "indptr"):
            setattr(matrix, part, constant(getattr(matrix, part)))
        return matrix
    marked: Any = array_from(array, "array") if foreign.is_tensor(array) else np.asarray(array)
    stored_dtype("array", marked)
    marked.flags.writeable = False
    known, is_file = _constants.get(id(marked)), is_read_only_file(marked)
    checksum = None if is_file else zlib.crc32(marked.ravel("K").view(np.uint8).data)
    if known:
        # Work on a constant is kept under its id, so other contents need another array.
        known.holds = known.checksum == checksum
    if not known.holds if known else marked.base is not None and not is_file:
        return constant(marked.copy())
    _constants.keep(marked, known or _Marking(checksum))
    return marked


def is_constant(array: np.ndarray) -> bool:
    known = _constants.get(id(array))
    if known and array.flags.writeable:
        known.holds = False
    return known is not None and known.holds


def stored_dtype(name: str, array: np.ndarray) -> np.dtype:
    """The dtype in which kernels read `array`."""
    dtype = array.dtype.newbyteorder("=")
    if isinstance(array, np.ma.MaskedArray):
        raise DataTypeError(f"`{name}` is a masked array. Fill it first, with `{name}.filled(0)`.")
    if dtype in (FLOAT32, FLOAT64, INT32, BOOL):
        return dtype
    if dtype.kind in "iu":
        return INT64
    raise DataTypeError(
        f"`{name}` has dtype {array.dtype}. Use float32 or float64, integers or booleans."
    )


def prepared(array: np.ndarray | ForeignArray, dtype: np.dtype) -> np.ndarray | ForeignArray:
    """Contiguous, aligned and of `dtype`. A constant is converted only once."""
    if isinstance(array, ForeignArray):
        return array.prepared(dtype)
    flags = array.flags
    if array.dtype == dtype and flags.c_contiguous and flags.aligned:
        return array
    if array.dtype.kind == "u" and array.itemsize == 8 and array.max(initial=0) >= 2**63:
        raise DataError(f"An unsigned array holds {array.max()}, which does not fit in int64.")
    conversions = _constants[id(array)].conversions if is_constant(array) else {}
    if dtype not in conversions:
        conversions[dtype] = np.array(array, dtype=dtype, order="C")
    return conversions[dtype]


def is_list_of_numbers(value: Any) -> bool:
    while isinstance(value, list) and value and isinstance(value[0], list | tuple):
        value = list(value[0])
    return isinstance(value, list) and all(
        isinstance(x, int | float | np.number) for x in value[:1]
    )


def array_from(value: Any, name: str) -> Any:
    """A NumPy array, or a `ForeignArray` for one that is on a GPU."""
    if foreign.is_tensor(value):
        if adapters.tensors.needs_gradient(value):
            raise DataTypeError(
                f"`{name}` is a tensor that needs a gradient, which it gets only through a "
                f"decorated function. Call this inside `gdsl.jit`, or pass `{name}.detach()`."
            )
        return adapters.tensors.array_of(value, name)
    if is_cuda_array(value):
        return ForeignArray(value, name)
    try:
        return np.asarray(value)
    except ValueError:
        raise DataError(f"The rows of `{name}` differ in length.") from None


class SparseParts(NamedTuple):
    entries: Graph  # an edge from the column to the row of each stored value
    values: np.ndarray


_patterns = IdentityCache[tuple[tuple[np.ndarray, ...], Graph]]()


def sparse_parts(matrix: Any, name: str) -> SparseParts:
    """The pattern is remembered for as long as the matrix lives and still has it."""
    if matrix.ndim != 2:
        raise DataError(f"`{name}` is a sparse array of shape {matrix.shape}, not a matrix.")
    rows = matrix.tocsr()
    pattern = rows.indptr, rows.indices
    known = _patterns.get(id(matrix))
    unchanged = known is not None and all(map(_is_unchanged, known[0], pattern))
    if known is None or not unchanged or known[1].num_nodes != rows.shape[::-1]:
        lengths = np.diff(rows.indptr)
        if len(lengths) != rows.shape[0] or lengths.min(initial=0) < 0 or rows.indptr[0]:
            raise DataError(f"`{name}.indptr` does not describe {rows.shape[0]} rows.")
        row_ids = np.repeat(np.arange(len(lengths)), lengths)
        entries = Graph(rows.indices[: len(row_ids)], row_ids, rows.shape[::-1])
        kept = tuple(part if is_constant(part) else part.copy() for part in pattern)
        known = _patterns.keep(matrix, (kept, entries))
    count = known[1].num_edges
    if len(rows.data) < count:
        raise DataError(f"`{name}.data` has {len(rows.data)} values for {count} entries.")
    return SparseParts(known[1], rows.data if len(rows.data) == count else rows.data[:count])


def _is_unchanged(kept: np.ndarray, array: np.ndarray) -> bool:
    if id(kept) in _constants and not is_constant(kept):
        return False
    return kept is array or same_contents(kept, array)
