"""The backing store of a grid's edges and of other blocks: host memory, or a file."""

from __future__ import annotations

import collections
import math
import os
import tempfile
import threading
import weakref
from typing import Any

import numpy as np

from gdsl.graph.mapped import scratch_errors
from gdsl.runtime.buffers import allocate

# A NumPy array or a `FileArray`. Both are read and written by slices of rows.
Block = Any


class HostMemory:
    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> Block:
        return np.empty(shape, dtype)

    def kept(self, array: np.ndarray) -> Block:
        return array


class Disk:
    """A file with no name, so that nothing is left behind however the process ends.

    It is read and written, never mapped, since mapped pages count as resident.
    """

    def __init__(self) -> None:
        with scratch_errors():
            self._file = tempfile.TemporaryFile(prefix="gdsl-", buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._end, self._lock = 0, threading.Lock()
        # Every step asks for the same sizes, so a freed range is only reused whole.
        self._free: dict[int, list[int]] = collections.defaultdict(list)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> Block:
        size = math.prod(shape) * dtype.itemsize
        with self._lock:
            if self._free[size]:
                offset = self._free[size].pop()
            else:
                offset, self._end = self._end, self._end + size
        array = FileArray(self, offset, shape, dtype)
        weakref.finalize(array, self._free[size].append, offset).atexit = False
        return array

    def kept(self, array: np.ndarray) -> Block:
        block = self.empty(array.shape, array.dtype)
        block[:] = array
        return block

    def transfer(self, array: np.ndarray, offset: int, write: bool) -> None:
        rest, move = array.reshape(-1).view(np.uint8).data, os.pwritev if write else os.preadv
        with scratch_errors():
            while len(rest):
                count = move(self._file.fileno(), [rest], offset)
                if not count:
                    raise OSError("the file ends too soon")
                rest, offset = rest[count:], offset + count


class FileArray:
    def __init__(self, disk: Disk, offset: int, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self._disk, self._offset, self.shape, self.dtype = disk, offset, shape, dtype
        self._row_bytes = math.prod(shape[1:]) * dtype.itemsize

    def __getitem__(self, rows: slice) -> np.ndarray:
        start, stop, _ = rows.indices(self.shape[0])
        array = allocate((stop - start, *self.shape[1:]), self.dtype)
        self._disk.transfer(array, self._offset + start * self._row_bytes, write=False)
        return array

    def __setitem__(self, rows: slice, array: np.ndarray) -> None:
        offset = self._offset + (rows.start or 0) * self._row_bytes
        self._disk.transfer(np.ascontiguousarray(array, self.dtype), offset, write=True)


Store = HostMemory | Disk
