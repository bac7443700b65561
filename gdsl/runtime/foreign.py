"""Other libraries' arrays: those on a GPU, which kernels read where they lie, and tensors."""

from __future__ import annotations

import abc
import contextlib
import functools
import math
import sys
from collections.abc import Collection
from typing import Any

import numpy as np

from gdsl.errors import DataTypeError, import_extra
from gdsl.graph.untraced import is_tensor as is_tensor

_ALIGNMENT = 16  # of a vector load
_ON_HOST: set[type] = set()  # types of arguments that are never on a GPU
_MOST_TYPES = 256


class Library(abc.ABC):
    """One library on one GPU. Its arrays are made and used on its current stream."""

    def __init__(self, gpu: int) -> None:
        self.gpu = gpu

    @abc.abstractmethod
    def stream(self) -> int:
        """The current one, as CUDA knows it."""

    @abc.abstractmethod
    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> tuple[Any, int]:
        """An array and its address, or a `MemoryError`. The GPU is the current one."""

    @abc.abstractmethod
    def adopted(self, result: Any) -> Any:
        """As one of the library's arrays."""

    @abc.abstractmethod
    def converted(self, array: Any, dtype: np.dtype) -> Any:
        """A contiguous copy."""

    @abc.abstractmethod
    def are_equal(self, first: Any, second: Any) -> bool:
        """For arrays of one shape. Only the answer comes to the host."""

    @abc.abstractmethod
    def on_host(self, array: Any) -> np.ndarray: ...


@functools.cache
class _CuPy(Library):
    def stream(self) -> int:
        return sys.modules["cupy"].cuda.get_current_stream(self.gpu).ptr

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> tuple[Any, int]:
        array = sys.modules["cupy"].ndarray(shape, dtype)
        return array, array.data.ptr

    def adopted(self, result: Any) -> Any:
        with sys.modules["cupy"].cuda.Device(self.gpu):
            return sys.modules["cupy"].asarray(result)

    def converted(self, array: Any, dtype: np.dtype) -> Any:
        with sys.modules["cupy"].cuda.Device(self.gpu):
            return array.astype(dtype, order="C")

    def are_equal(self, first: Any, second: Any) -> bool:
        with sys.modules["cupy"].cuda.Device(self.gpu):
            return bool((first == second).all())

    def on_host(self, array: Any) -> np.ndarray:
        return array.get(order="C")


@functools.cache
class _Torch(Library):
    def stream(self) -> int:
        return sys.modules["torch"]._C._cuda_getCurrentRawStream(self.gpu)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> tuple[Any, int]:
        torch = sys.modules["torch"]
        try:
            tensor = torch.empty(shape, dtype=_torch_dtypes()[dtype], device=self.gpu)
        except torch.OutOfMemoryError as error:
            raise MemoryError(str(error)) from None
        return tensor, tensor.data_ptr()

    def adopted(self, result: Any) -> Any:
        return sys.modules["torch"].as_tensor(result, device=f"cuda:{self.gpu}")

    def converted(self, array: Any, dtype: np.dtype) -> Any:
        return array.to(_torch_dtypes()[dtype], copy=True).contiguous()

    def are_equal(self, first: Any, second: Any) -> bool:
        return first.equal(second)

    def on_host(self, array: Any) -> np.ndarray:
        return array.contiguous().cpu().numpy()


@functools.cache
def _torch_dtypes() -> dict[Any, Any]:
    """From NumPy's to PyTorch's, and back."""
    names = "bool float32 float64 int8 int16 int32 int64 uint8 uint16 uint32 uint64".split()
    pairs = [(np.dtype(name), getattr(sys.modules["torch"], name)) for name in names]
    return dict(pairs) | {theirs: ours for ours, theirs in pairs}


def backward_on_this_thread() -> contextlib.AbstractContextManager[Any]:
    """For CUDA tensors PyTorch would use a thread of its own, which has none of our settings."""
    autograd = sys.modules.get("torch.autograd")
    return autograd.set_multithreading_enabled(False) if autograd else contextlib.nullcontext()


def is_cuda_array(value: Any) -> bool:
    # PyTorch and JAX have the attribute on the type of their arrays on the CPU too.
    if not hasattr(type(value), "__cuda_array_interface__"):
        return False
    return value.is_cuda if is_tensor(value) else hasattr(value, "__cuda_array_interface__")


def off_the_gpu(value: Any) -> Any:
    """A CUDA array's copy on the host, or any other value as it is."""
    return np.asarray(ForeignArray(value, "an array")) if is_cuda_array(value) else value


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
        if is_tensor(array):  # its own description takes as long as a launch
            self.library: Library = _Torch(array.get_device())
            if array.dtype not in _torch_dtypes():
                raise DataTypeError(f"`{name}` is {array.dtype}, which gdsl cannot read.")
            self.shape, self.dtype = tuple(array.shape), _torch_dtypes()[array.dtype]
            self.address: int = array.data_ptr()
            self._is_dense: bool = array.is_contiguous()
        else:  # CuPy takes any library's, and waits for the stream that it names
            array = import_extra("cupy", "cuda", f"`{name}`, an array on a GPU,").asarray(array)
            self.library, self.shape, self.dtype = _CuPy(array.device.id), array.shape, array.dtype
            self.address, self._is_dense = array.data.ptr, array.flags.c_contiguous
        self.array, self.name = array, name
        self.ndim, self.size = len(self.shape), math.prod(self.shape)

    def prepared(self, dtype: np.dtype) -> ForeignArray:
        """Contiguous, aligned and of `dtype`. If it is not, it is copied on the GPU."""
        if self.dtype == dtype and self._is_dense and self.address % _ALIGNMENT == 0:
            return self
        return ForeignArray(self.library.converted(self.array, dtype), self.name)

    def copy(self) -> ForeignArray:
        return ForeignArray(self.library.converted(self.array, self.dtype), self.name)

    def equals(self, other: ForeignArray) -> bool:
        alike = (self.library, self.shape, self.dtype) == (other.library, other.shape, other.dtype)
        return alike and (not self.size or self.library.are_equal(self.array, other.array))

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.library.on_host(self.array), dtype)
