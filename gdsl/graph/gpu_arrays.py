"""Arrays that gdsl keeps on a GPU and works on with CuPy's routines, such as a graph's ids.

That work runs on the default stream, and is waited for. Its results can then be read on any stream.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from gdsl.errors import DeviceError
from gdsl.graph.untraced import is_tensor

_TENSOR_DTYPES = "bool uint8 int8 int16 int32 int64 float32 float64".split()


class OutOfMemory(DeviceError):
    """One allocation failed. If it is known, the whole call would take `needed` bytes."""

    def __init__(self, message: str, needed: int = 0) -> None:
        super().__init__(message)
        self.needed = needed


class GpuArray:
    """A contiguous CuPy array that never changes. NumPy's first read copies it to the host."""

    def __init__(self, values: Any) -> None:
        self.values, self.gpu, self.address = values, values.device.id, values.data.ptr
        self.shape, self.dtype, self.size = values.shape, values.dtype, values.size
        self.ndim, self.nbytes = values.ndim, values.nbytes

    @classmethod
    def at(cls, gpu: int, memory: Any, shape: tuple[int, ...], dtype: np.dtype) -> GpuArray:
        """What lies at `memory.address`. It keeps `memory` alive."""
        cupy, size = sys.modules["cupy"], int(np.prod(shape)) * dtype.itemsize
        block = cupy.cuda.UnownedMemory(memory.address, size, memory, gpu)
        return cls(cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(block, 0)))

    @functools.cached_property
    def on_host(self) -> np.ndarray:
        with working_on(self.gpu):
            copy = self.values.get()
        copy.flags.writeable = False
        return copy

    def reshape(self, *shape: int) -> GpuArray:
        return GpuArray(self.values.reshape(*shape))

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, key: Any) -> np.ndarray:
        return self.on_host[key]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.on_host, dtype, copy=copy)


def array_module(array: Any) -> Any:
    """NumPy or CuPy. Code for both may use only what the tests' fake of CuPy has."""
    return np if isinstance(array, np.ndarray) else sys.modules["cupy"]


@contextlib.contextmanager
def working_on(gpu: int) -> Iterator[Any]:
    """A block for CuPy's routines. It gives that module."""
    cupy = sys.modules["cupy"]
    try:
        with cupy.cuda.Device(gpu):
            # Not a `with` block, whose end would forget a stream that the user chose with `use()`.
            current, default = cupy.cuda.get_current_stream(), cupy.cuda.Stream.null
            default.use()
            try:
                yield cupy
            finally:
                current.use()
                default.synchronize()
    except cupy.cuda.memory.OutOfMemoryError as error:
        raise OutOfMemory(f"Out of device memory: {error}") from None
    except DeviceError:
        raise
    except RuntimeError as error:  # the base of the runtime's and the driver's errors
        raise DeviceError(f"The GPU reported an error: {error}") from error


def where_they_lie(function: Callable[..., Sequence[Any]], *arrays: Any) -> Sequence[Any]:
    """`function` of NumPy arrays, or of the values of `GpuArray`s. It makes new arrays."""
    if type(arrays[0]) is not GpuArray:
        return function(*arrays)
    with working_on(arrays[0].gpu):
        return list(map(GpuArray, function(*(x.values for x in arrays))))


@functools.cache
def cupy_works(gpu: int) -> bool:
    """CuPy compiles its routines at their first use, for which it needs more than gdsl does."""
    keys = np.arange(5000, dtype=np.int32) * 7919 % 101
    try:
        importlib.import_module("cupy")
        with working_on(gpu) as cupy:
            there = cupy.asarray(keys)
            places = cupy.argsort(there)
            start = cupy.searchsorted(there[places], there).get()
            order, most = places.get(), int(there[::2].max())
        is_sorted = np.array_equal(order, np.argsort(keys, kind="stable"))
        if is_sorted and most == 100 and np.array_equal(start, np.sort(keys).searchsorted(keys)):
            return True
        problem = "a test of its sort gave a wrong result"
    except ModuleNotFoundError:
        return False
    except Exception as error:  # the libraries that CUDA needs can be broken in any way
        problem = f"{type(error).__name__}: {error}"
    message = f"CuPy does not work on GPU {gpu} ({problem}), so gdsl sorts ids on the host."
    warnings.warn(message, stacklevel=2)
    return False


def cupy_view(value: Any) -> Any:
    """A CuPy array or a CUDA tensor as a CuPy array, once the work that writes it is done.

    None if it has to be read on the host: it lies there, it is empty, or CuPy cannot work on it.
    """
    if type(value) is GpuArray:
        return value.values
    if is_tensor(value):
        return _tensor_view(value) if value.is_cuda else None
    if not (
        is_cupy_array(value) and value.size and value.ndim and cupy_works(gpu := value.device.id)
    ):
        return None
    cuda = sys.modules["cupy"].cuda
    with cuda.Device(gpu):
        cuda.get_current_stream().synchronize()
    return value


def _tensor_view(tensor: Any) -> Any:
    torch = sys.modules["torch"]
    is_plain = (
        tensor.layout is torch.strided
        and str(tensor.dtype).removeprefix("torch.") in _TENSOR_DTYPES
        and type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and not (tensor.is_neg() or tensor._is_zerotensor())
        and tensor.numel()
        and tensor.ndim
        and tensor.untyped_storage().nbytes()
    )
    if not (is_plain and cupy_works(gpu := tensor.get_device())):
        return None
    with working_on(gpu) as cupy:
        cupy.cuda.runtime.streamSynchronize(torch._C._cuda_getCurrentRawStream(gpu))
        return cupy.asarray(tensor.detach())


def is_cupy_array(value: Any) -> bool:
    kind = getattr(sys.modules.get("cupy"), "ndarray", None)
    return isinstance(kind, type) and isinstance(value, kind)


def gpu_copy(view: Any, dtype: Any = None) -> GpuArray:
    """Of what `cupy_view` gave."""
    with working_on(view.device.id):
        return GpuArray(view.astype(dtype or view.dtype, order="C"))


def fetched(value: Any) -> Any:
    """For NumPy, which cannot read a CuPy array. Any other value stays as it is."""
    return value.get() if is_cupy_array(value) else value
