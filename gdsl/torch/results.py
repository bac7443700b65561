"""Allocates CPU results through PyTorch, so that their storage can be resized like any other."""

from __future__ import annotations

import ctypes
import mmap
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from gdsl.errors import DeviceError
from gdsl.graph.host_views import bytes_of, storage_under
from gdsl.runtime import buffers

_HUGE_FROM = 1 << 22
_HUGE_PAGES: int | None = getattr(mmap, "MADV_HUGEPAGE", None)

# Storages that were allocated for a kernel, and that no tensor has taken yet.
_unclaimed: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()


def written_in_place(function: Callable[..., Any], *args: Any) -> Any:
    """Call a function that runs CPU kernels. `cpu_tensor` need not copy its large results."""
    token = buffers.source.set(_allocate)
    try:
        return function(*args)
    finally:
        buffers.source.reset(token)


def _allocate(size: int) -> np.ndarray:
    try:
        storage = torch.UntypedStorage(size, device="cpu")
    except RuntimeError:
        raise DeviceError(f"Out of memory: the call needs {size / 1e6:,.0f} MB more.") from None
    if size >= _HUGE_FROM and _HUGE_PAGES is not None:
        # As NumPy does and PyTorch does not. Page faults cost more than a light kernel.
        skipped = -storage.data_ptr() % mmap.PAGESIZE
        start, length = storage.data_ptr() + skipped, size - skipped
        ctypes.pythonapi.madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), _HUGE_PAGES)
    _unclaimed.add(storage)
    return bytes_of(storage)


def cpu_tensor(array: np.ndarray) -> torch.Tensor:
    """A tensor that shares its storage with no other."""
    storage = storage_under(array)
    if storage in _unclaimed and storage.nbytes() == array.nbytes and array.flags.c_contiguous:
        _unclaimed.remove(storage)
        dtype = getattr(torch, array.dtype.name)
        return torch.empty(0, dtype=dtype, device="cpu").set_(storage, 0, array.shape)
    is_plain = array.flags.writeable and array.flags.c_contiguous
    return torch.from_numpy(array if is_plain else array.copy()).clone()
