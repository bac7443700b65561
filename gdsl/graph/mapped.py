"""Reading memory-mapped arrays a slab of rows at a time, since mapped pages count as resident."""

from __future__ import annotations

import contextlib
import mmap
import tempfile
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from gdsl.errors import DeviceError

_SLAB_BYTES = 1 << 20
_LARGEST_FOLIO = 2 << 20  # one page fault may map this much around its page


def file_of(array: Any) -> np.memmap | None:
    """The map that holds `array`, if dropping its pages loses nothing."""
    if not isinstance(array, np.ndarray) or not array.flags.c_contiguous or not array.ndim:
        return None
    while isinstance(array.base, np.ndarray):
        array = array.base
    is_map = isinstance(array, np.memmap) and isinstance(array.base, mmap.mmap)
    return array if is_map and array.mode != "c" else None


def is_read_only_file(array: Any) -> bool:
    file = file_of(array)
    return file is not None and file.mode == "r"


def slabs(array: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Views of runs of rows, each with its first row's number. Its pages go after its turn."""
    step = _slab_rows(array)
    for start in range(0, len(array), step):
        yield start, np.asarray(array[start : start + step])
        _give_back(array[start : start + step])


def rows_of(array: np.ndarray, rows: slice | np.ndarray) -> np.ndarray:
    """A range of rows, or those with ascending ids. Of a mapped file they are a copy."""
    if file_of(array) is None:
        return array[rows] if isinstance(rows, slice) else array.take(rows, axis=0)
    if isinstance(rows, slice):
        copy = np.empty(array[rows].shape, array.dtype)
        for start, slab in slabs(array[rows]):
            copy[start : start + len(slab)] = slab
        return copy
    copy, done = np.empty((len(rows), *array.shape[1:]), array.dtype), 0
    while done < len(rows):
        start = int(rows[done])
        stop = min(start + _slab_rows(array), len(array))
        end = int(np.searchsorted(rows, rows.dtype.type(stop)))
        copy[done:end] = array.take(rows[done:end], axis=0)
        _give_back(array[start:stop])
        done = end
    return copy


def spilled(parts: Iterable[np.ndarray], shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """The parts end to end, read-only. Unless they are small, they go to a file with no name."""
    if np.prod(shape) * np.dtype(dtype).itemsize <= _SLAB_BYTES:
        array = np.concatenate([np.empty((0, *shape[1:]), dtype), *parts], dtype=dtype)
        array.flags.writeable = False
        return array
    with scratch_errors(), tempfile.TemporaryFile(prefix="gdsl-") as file:
        for part in parts:
            file.write(np.ascontiguousarray(part, dtype).data)
        file.flush()
        return np.asarray(np.memmap(file, dtype, "r", shape=shape))


@contextlib.contextmanager
def scratch_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DeviceError(
            f"Cannot keep chunks in {tempfile.tempdir or 'a temporary folder'}: "
            f"{error.strerror or error}. Free some space there, or set TMPDIR to a folder on a "
            "larger disk."
        ) from None


def _slab_rows(array: np.ndarray) -> int:
    return max(1, _SLAB_BYTES // max(array[:1].nbytes, 1))


def _give_back(part: np.ndarray) -> None:
    file = file_of(part)
    if file is not None and hasattr(mmap, "MADV_DONTNEED"):
        mapping: Any = file.base
        offset = part.ctypes.data - np.frombuffer(mapping, np.uint8, 1).ctypes.data
        start = max(0, offset - _LARGEST_FOLIO) // mmap.PAGESIZE * mmap.PAGESIZE
        mapping.madvise(mmap.MADV_DONTNEED, start, offset - start + part.nbytes + _LARGEST_FOLIO)
