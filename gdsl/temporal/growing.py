"""Arrays that grow at their end, without the pause that copying a large one would cause."""

from __future__ import annotations

import contextlib
import mmap
import sys
from typing import Any

import numpy as np

_LEAST_MAPPED = 1 << 20  # bytes


class Growing:
    """`array` has at least the rows that were reserved. New rows are zeros, and take no memory
    until they are written. On Linux a large array grows by remapping its pages."""

    def __init__(self, first: np.ndarray) -> None:
        self.array = first
        self._pages: mmap.mmap | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Growing, (self.array,)

    def reserve(self, rows: int) -> np.ndarray:
        if rows <= len(self.array):
            return self.array
        dtype, row = self.array.dtype, self.array.shape[1:]
        rows = max(int(rows), 2 * len(self.array))
        size = rows * self.array[:1].nbytes
        if self._pages is not None:
            try:
                del self.array
                # Refused while any view is alive, so none is left pointing at the old address.
                with contextlib.suppress(BufferError, OSError):
                    self._pages.resize(size)
            finally:
                self.array = np.frombuffer(self._pages, dtype).reshape(-1, *row)
        if len(self.array) < rows:
            pages = _mapped(size)
            larger = np.frombuffer(pages, dtype) if pages else np.zeros((rows, *row), dtype)
            larger = larger.reshape(rows, *row)
            larger[: len(self.array)] = self.array
            self.array, self._pages = larger, pages
        return self.array


def zeros(dtype: Any, *row: int) -> Growing:
    """It starts with one row."""
    return Growing(np.zeros((1, *row), dtype))


def _mapped(size: int) -> mmap.mmap | None:
    pages = None
    if sys.platform == "linux" and size >= _LEAST_MAPPED:
        with contextlib.suppress(OSError):
            pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
            pages.madvise(mmap.MADV_HUGEPAGE)
    return pages
