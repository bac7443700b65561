"""Reading a tensor as a NumPy array, and leaving it as it was.

`Tensor.numpy()`, which `np.asarray` calls too, forbids resizing the tensor's storage for good.
Reversible layers and sharded training free memory that way.
"""

from __future__ import annotations

import functools
import sys
from typing import Any

import numpy as np

from gdsl.errors import DataError
from gdsl.graph.untraced import is_tensor

_SHARED_DTYPES = ("float32", "float64", "bool", "uint8", "int8", "int16", "int32", "int64")


class _Bytes:
    """Shows a storage to NumPy, and keeps it alive."""

    def __init__(self, storage: Any) -> None:
        self.storage = storage
        self.__array_interface__ = {
            "data": (storage.data_ptr(), False),
            "shape": (storage.nbytes(),),
            "typestr": "|u1",
            "version": 3,
        }


def bytes_of(storage: Any) -> np.ndarray:
    return np.asarray(_Bytes(storage))


def storage_under(array: np.ndarray) -> Any:
    """The PyTorch storage that an array views, or None."""
    base: Any = array
    while isinstance(base, np.ndarray):
        base = base.base
    return base.storage if isinstance(base, _Bytes) else None


@functools.cache
def _numpy_dtypes() -> dict[Any, np.dtype]:
    return {getattr(sys.modules["torch"], name): np.dtype(name) for name in _SHARED_DTYPES}


def host_view(tensor: Any, name: str) -> np.ndarray:
    """The tensor's own memory where NumPy can read it, and otherwise a copy.

    Do not keep it past the call, since resizing the storage moves that memory.
    """
    torch, dtype = sys.modules["torch"], _numpy_dtypes().get(tensor.dtype)
    if (
        dtype is None
        or not tensor.is_cpu
        or tensor.layout is not torch.strided
        or type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        or tensor.is_neg()
        or tensor._is_zerotensor()
        or not tensor.numel()
    ):
        return tensor.detach().to("cpu", copy=True).numpy(force=True)
    memory, size = bytes_of(tensor.untyped_storage()), dtype.itemsize
    strides = None if tensor.is_contiguous() else [size * step for step in tensor.stride()]
    if len(memory):  # NumPy takes an empty buffer for none
        try:
            return np.ndarray(tensor.shape, dtype, memory, size * tensor.storage_offset(), strides)
        except (TypeError, ValueError):
            pass
    raise DataError(
        f"The storage of `{name}` has been freed or shrunk, to {len(memory)} bytes. Restore its "
        "contents before gdsl reads it, in the backward pass too."
    )


def as_array(value: Any, name: str) -> np.ndarray:
    """As `np.asarray`, but a tensor is copied, so the result may be kept."""
    return host_view(value, name).copy() if is_tensor(value) else np.asarray(value)
