"""Other libraries' arrays: those on a GPU, which kernels read where they lie, and tensors."""

from __future__ import annotations

import abc
import contextlib
import importlib
import math
import sys
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from gdsl.errors import import_extra
from gdsl.graph.untraced import is_tensor as is_tensor

_ALIGNMENT = 16  # of a vector load
_ON_HOST: set[type] = set()  # types of arguments that are never on a GPU
_MOST_TYPES = 256


class _Library(abc.ABC):
    """On one GPU. The library works on its current stream, and kernels on the default one."""

    def __init__(self, gpu: int) -> None:
        self.gpu = gpu

    @contextlib.contextmanager
    def in_order(self) -> Iterator[None]:
        """Kernels in the block come after the library's work so far, and before the rest."""
        current, default = self._streams()
        self._order(current, default)
        try:
            yield
        finally:
            self._order(default, current)

    def adopted(self, result: Any) -> Any:
        """As one of the library's arrays. Device memory is copied only for another stream."""
        current, default = self._streams()
        with self._selected():
            array = self._wrapped(result)
            if current == default or isinstance(result, np.ndarray):
                return array
            # Once it is dropped, our memory is reused with no regard for that stream's readers.
            self._order(default, current)
            copy = self._copied(array)
            self._order(current, default)
            return copy

    def _order(self, first: Any, then: Any) -> None:
        if first != then:
            with self._selected():
                then.wait_event(self._event(first))

    @abc.abstractmethod
    def converted(self, array: Any, dtype: np.dtype) -> Any:
        """A contiguous copy."""

    @abc.abstractmethod
    def on_host(self, array: Any) -> np.ndarray: ...

    @abc.abstractmethod
    def _selected(self) -> contextlib.AbstractContextManager[Any]: ...

    @abc.abstractmethod
    def _streams(self) -> tuple[Any, Any]:
        """The current one, and the default one."""

    @abc.abstractmethod
    def _event(self, stream: Any) -> Any: ...

    @abc.abstractmethod
    def _wrapped(self, result: Any) -> Any: ...

    @abc.abstractmethod
    def _copied(self, array: Any) -> Any: ...


class _CuPy(_Library):
    def converted(self, array: Any, dtype: np.dtype) -> Any:
        with self._selected():
            return array.astype(dtype, order="C")

    def on_host(self, array: Any) -> np.ndarray:
        return array.get(order="C")

    def _selected(self) -> Any:
        return sys.modules["cupy"].cuda.Device(self.gpu)

    def _streams(self) -> tuple[Any, Any]:
        cuda = sys.modules["cupy"].cuda
        return cuda.get_current_stream(self.gpu), cuda.Stream.null

    def _event(self, stream: Any) -> Any:
        return stream.record()

    def _wrapped(self, result: Any) -> Any:
        return sys.modules["cupy"].asarray(result)

    def _copied(self, array: Any) -> Any:
        return array.copy()


class _Torch(_Library):
    def converted(self, array: Any, dtype: np.dtype) -> Any:
        torch = sys.modules["torch"]
        return array.to(getattr(torch, dtype.name), copy=True).contiguous()

    def on_host(self, array: Any) -> np.ndarray:
        return array.contiguous().cpu().numpy()

    def _selected(self) -> Any:
        return sys.modules["torch"].cuda.device(self.gpu)

    def _streams(self) -> tuple[Any, Any]:
        cuda = sys.modules["torch"].cuda
        return cuda.current_stream(self.gpu), cuda.default_stream(self.gpu)

    def _event(self, stream: Any) -> Any:
        return stream.record_event()

    def _wrapped(self, result: Any) -> Any:
        return sys.modules["torch"].as_tensor(result, device=f"cuda:{self.gpu}")

    def _copied(self, array: Any) -> Any:
        return array.clone()


_ADAPTERS = {name: f"gdsl.torch.{name}" for name in ("tensors", "structure", "custom_op")}


def __getattr__(name: str) -> Any:
    """An adapter is loaded when it is first needed, in a way that `torch.compile` can follow."""
    if name not in _ADAPTERS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return globals().setdefault(name, importlib.import_module(_ADAPTERS[name]))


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
        if is_tensor(array):
            self.library: _Library = _Torch(array.device.index)
        else:  # CuPy takes any library's, and waits for the stream that it names
            array = import_extra("cupy", "cuda", f"`{name}`, an array on a GPU,").asarray(array)
            self.library = _CuPy(array.device.id)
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
