"""Host memory for results and for the intermediate values of a run."""

from __future__ import annotations

import contextvars
import math
import threading
from collections.abc import Callable

import numpy as np

from gdsl.errors import DeviceError
from gdsl.native.pool import address
from gdsl.passes.memory import ALIGNMENT

_ALIGN_FROM = 1 << 14
_PATIENCE = 200  # runs that need under a quarter of the workspace before it shrinks

# Gives the bytes of large arrays in a call that runs by blocks, which reuses them.
source = contextvars.ContextVar[Callable[[int], np.ndarray] | None]("source", default=None)


def allocate(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An uninitialised array. A large one starts on a cache line."""
    size = math.prod(shape) * dtype.itemsize
    if size < _ALIGN_FROM:
        return np.empty(shape, dtype)
    return np.ndarray(shape, dtype, (source.get() or aligned_bytes)(size))


def aligned_bytes(size: int) -> np.ndarray:
    try:
        block = np.empty(size + ALIGNMENT, np.uint8)
    except (MemoryError, ValueError):  # the latter beyond what an address can count
        raise DeviceError(f"Out of memory: the call needs {size / 1e6:,.0f} MB more.") from None
    start = -address(block) % ALIGNMENT
    return block[start : start + size]


class Workspace:
    """A block that one thread's programs share, so a steady step allocates none."""

    def __init__(self) -> None:
        self._block: np.ndarray | None = None
        self._size = self.address = self._small_runs = 0

    def reserve(self, size: int) -> int:
        size = max(size, _ALIGN_FROM)
        self._small_runs = self._small_runs + 1 if 4 * size < self._size else 0
        if size > self._size or self._small_runs > _PATIENCE:
            self._block, self._size = None, 0
            self._block = aligned_bytes(size)
            self._size, self.address = size, address(self._block)
        return self.address


class _Idle(threading.local):
    """Free workspaces. A run takes its own out, since a signal handler may start another run."""

    def __init__(self) -> None:
        self.workspaces: list[Workspace] = []


idle = _Idle()
