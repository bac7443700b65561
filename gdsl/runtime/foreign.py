"""Other libraries' arrays: those on a GPU, which kernels read where they lie, and tensors."""

from __future__ import annotations

import importlib
import math
import sys
from collections.abc import Collection
from typing import Any

import numpy as np

from gdsl.graph.untraced import is_tensor as is_tensor

_ALIGNMENT = 16  # of a vector load
_ON_HOST: set[type] = set()  # types of arguments that are never on a GPU
_MOST_TYPES = 256


class _CuPy:
    def converted(self, array: Any, dtype: np.dtype) -> Any:
        return array.astype(dtype, order="C")

    def on_host(self, array: Any) -> np.ndarray:
        return array.get(order="C")

    def adopted(self, result: Any) -> Any:
        return sys.modules["cupy"].asarray(result)

    def gpu(self, array: Any) -> int:
        return array.device.id

    def finish_writing(self) -> None:
        stream = sys.modules["cupy"].cuda.get_current_stream()
        if stream.ptr:  # kernels run on the default stream
            stream.synchronize()


class _Torch:
    def converted(self, array: Any, dtype: np.dtype) -> Any:
        torch = sys.modules["torch"]
        return array.to(getattr(torch, dtype.name), copy=True).contiguous()

    def on_host(self, array: Any) -> np.ndarray:
        return array.contiguous().cpu().numpy()

    def adopted(self, result: Any) -> Any:
        return sys.modules["torch"].as_tensor(result, device="cuda")

    def gpu(self, array: Any) -> int:
        return array.device.index

    def finish_writing(self) -> None:
        pass  # the adapter has ordered the streams


_ADAPTERS = {name: f"gdsl.torch.{name}" for name in ("tensors", "structure", "custom_op")}


def __getattr__(name: str) -> Any:
    """An adapter is loaded when it is first needed, in a way that `torch.compile` can follow."""
    if name not in _ADAPTERS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return globals().setdefault(name, importlib.import_module(_ADAPTERS[name]))


def is_cuda_array(value: Any) -> bool:
    # PyTorch has the attribute on every tensor's type.
    return hasattr(type(value), "__cuda_array_interface__") and getattr(value, "is_cuda", True)


def any_cuda_array(values: Collection[Any]) -> bool:
    if _ON_HOST.issuperset(map(type, values)):
        return False
    if len(_ON_HOST) > _MOST_TYPES:  # classes made on the fly would be kept for ever
        _ON_HOST.clear()
    _ON_HOST.update(x for x in map(type, values) if not hasattr(x, "__cuda_array_interface__"))
    return any(map(is_cuda_array, values))


class ForeignArray:
    """Another library's array on a GPU. It has what tracing asks of an array."""

    def __init__(self, array: Any, name: str) -> None:
        self.library = _Torch() if hasattr(array, "is_cuda") else _CuPy()
        self.array, self.name, interface = array, name, array.__cuda_array_interface__
        self.shape, self.dtype = tuple(interface["shape"]), np.dtype(interface["typestr"])
        self.address: int = interface["data"][0]
        self._is_dense = interface.get("strides") is None
        self.ndim, self.size = len(self.shape), math.prod(self.shape)

    def prepared(self, dtype: np.dtype) -> ForeignArray:
        """Contiguous, aligned and of `dtype`. If it is not, it is copied on the GPU."""
        if self.dtype == dtype and self._is_dense and self.address % _ALIGNMENT == 0:
            return self
        return ForeignArray(self.library.converted(self.array, dtype), self.name)

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.library.on_host(self.array), dtype)
