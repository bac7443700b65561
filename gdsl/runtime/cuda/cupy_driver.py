"""The driver for a real GPU, on CuPy's memory pool, streams and cuBLAS."""

from __future__ import annotations

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from gdsl.codegen.cuda import toolchain
from gdsl.errors import DeviceError, how_to_install
from gdsl.runtime.cuda.driver import Driver, Kernel, Matrix, not_allocated, out_of_memory

_INSTALL = how_to_install("cuda")
_OLDEST_DRIVER = 13000  # CUDA 13.0, as cudaDriverGetVersion writes it


def _import_cupy() -> Any:
    """CuPy, once it is known that the extra, the driver and a GPU are all there."""
    try:
        cupy = importlib.import_module("cupy")
    except ImportError as error:
        raise DeviceError(f'Device "cuda" needs CuPy. {_INSTALL}') from error
    runtime = cupy.cuda.runtime
    version = runtime.driverGetVersion()
    if version == 0:
        raise DeviceError('Device "cuda" needs the NVIDIA driver, and none is installed.')
    if version < _OLDEST_DRIVER:
        raise DeviceError(
            'Device "cuda" needs an NVIDIA driver for CUDA 13.0 or later; the one installed is '
            f"for CUDA {version // 1000}.{version % 1000 // 10}."
        )
    try:
        runtime.getDeviceCount()
    except runtime.CUDARuntimeError as error:
        raise DeviceError(f'Device "cuda" found the NVIDIA driver but no GPU ({error}).') from error
    return cupy


class CupyDriver(Driver):
    """One GPU: CuPy's current device, unless `index` names another.

    Work goes to one stream. By default that is CUDA's default stream, which CuPy and PyTorch also
    use, so that their arrays can be read with no further waiting. `stream` is a CuPy stream.
    """

    def __init__(self, index: int | None = None, stream: Any = None) -> None:
        super().__init__()
        self._cupy = _import_cupy()
        cuda = self._cupy.cuda
        count = cuda.runtime.getDeviceCount()
        if index is not None and not 0 <= index < count:
            raise DeviceError(f"There is no GPU {index}: {count} can be seen.")
        self.gpu = cuda.runtime.getDevice() if index is None else index
        self._stream = cuda.Stream.null if stream is None else stream
        self._pool = self._cupy.get_default_memory_pool()
        self._allocations: dict[int, Any] = {}

    @property
    def identity(self) -> str:
        runtime = self._cupy.cuda.runtime
        name = runtime.getDeviceProperties(self.gpu)["name"].decode()
        return f"{name}, driver {runtime.driverGetVersion()}, CuPy {self._cupy.__version__}"

    @functools.cached_property
    def capability(self) -> tuple[int, int]:
        return divmod(int(self._cupy.cuda.Device(self.gpu).compute_capability), 10)

    def allocate(self, size: int) -> int:
        with self._current():
            try:
                # The pool gives address 0 for every empty allocation.
                memory = self._pool.malloc(max(1, size))
            except self._cupy.cuda.memory.OutOfMemoryError as error:
                raise out_of_memory(size, self.free_bytes()) from error
        self._allocations[memory.ptr] = memory
        return int(memory.ptr)

    def free(self, address: int) -> None:
        # The pool takes memory back when its pointer dies, and reuses it in stream order.
        if self._allocations.pop(address, None) is None:
            raise not_allocated(address)

    def free_bytes(self) -> int:
        with self._current():
            free, _ = self._cupy.cuda.runtime.memGetInfo()
            free += self._pool.free_bytes()
            if limit := self._pool.get_limit():  # as from CUPY_GPU_MEMORY_LIMIT
                free = min(free, limit - self._pool.used_bytes())
            return int(free)

    def copy_in(self, address: int, array: np.ndarray) -> None:
        array = np.ascontiguousarray(array)
        self._transfer(address, array.ctypes.data, array.nbytes)
        # A copy from pinned memory returns before it has read the array.
        self.synchronize()

    def copy_out_to(self, array: np.ndarray, address: int) -> None:
        self._transfer(array.ctypes.data, address, array.nbytes)
        self.synchronize()

    def copy(self, target: int, source: int, size: int) -> None:
        self._transfer(target, source, size)

    def fill(self, address: int, count: int, value: np.generic) -> None:
        if count == 0:
            return
        pattern = value.tobytes()
        with self._current():
            if len(set(pattern)) == 1:
                size = count * len(pattern)
                self._cupy.cuda.runtime.memsetAsync(address, pattern[0], size, self._stream.ptr)
            else:
                self._array(Matrix(address, 1, count), value.dtype).fill(value)

    def synchronize(self) -> None:
        with self._current():
            self._stream.synchronize()

    def pinned(self, size: int) -> np.ndarray:
        # Not from CuPy's pool, which rounds up to a power of two and keeps what is freed.
        cuda = self._cupy.cuda
        with self._current():
            memory = cuda.PinnedMemory(max(1, size), cuda.runtime.hostAllocPortable)
        return np.frombuffer(cuda.PinnedMemoryPointer(memory, 0), np.uint8, size)

    def mark(self) -> Any:
        with self._current():
            return self._stream.record(self._cupy.cuda.Event(disable_timing=True))

    def start_copy_in(self, address: int, array: np.ndarray, after: Any) -> Callable[[], None]:
        cuda, source = self._cupy.cuda, array.ctypes.data
        with self._current():
            stream, kind = self._copy_stream, cuda.runtime.memcpyHostToDevice
            stream.wait_event(after)
            cuda.runtime.memcpyAsync(address, source, array.nbytes, kind, stream.ptr)
            done = stream.record(cuda.Event(disable_timing=True))

        def wait() -> None:
            with self._current():
                done.synchronize()

        return wait

    def exposed(self, address: int, size: int, owner: Any, written: bool) -> Any:
        with self._current():
            return self._array(Matrix(address, 1, size), np.dtype(np.uint8), owner).reshape(-1)

    @functools.cached_property
    def _copy_stream(self) -> Any:
        # Any other kind takes turns with the default stream.
        return self._cupy.cuda.Stream(non_blocking=True)

    def _load(self, ptx: str, name: str) -> Any:
        # Assembling here means that the code which runs is the code whose registers are reported.
        cubin = toolchain.assemble(ptx, self.capability).cubin
        with self._current():
            module = self._cupy.cuda.function.Module()
            module.load(cubin)
            return module.get_function(name)

    def _launch(
        self, kernel: Kernel, blocks: int, threads: int, arguments: Sequence[np.generic]
    ) -> None:
        with self._current():
            kernel.code((blocks,), (threads,), tuple(arguments), stream=self._stream)

    def _matmul(
        self, out: Matrix, left: Matrix, right: Matrix, dtype: np.dtype, accumulate: bool
    ) -> None:
        try:
            cublas = importlib.import_module("cupy.cublas")
        except ImportError as error:
            raise DeviceError(f"Dense products need cuBLAS ({error}). {_INSTALL}") from error
        with self._current():
            a, b, c = (self._array(matrix, dtype) for matrix in (left, right, out))
            orders = ("T" if matrix.transposed else "N" for matrix in (left, right))
            cublas.gemm(*orders, a, b, out=c, beta=float(accumulate))

    def _transfer(self, target: int, source: int, size: int) -> None:
        if size:
            runtime = self._cupy.cuda.runtime
            with self._current():
                runtime.memcpyAsync(target, source, size, runtime.memcpyDefault, self._stream.ptr)

    def _array(self, matrix: Matrix, dtype: np.dtype, owner: Any = None) -> Any:
        cuda = self._cupy.cuda
        size = matrix.rows * matrix.columns * dtype.itemsize
        memory = cuda.UnownedMemory(matrix.address, size, owner or self, self.gpu)
        shape = (matrix.rows, matrix.columns)
        return self._cupy.ndarray(shape, dtype, cuda.MemoryPointer(memory, 0))

    @contextlib.contextmanager
    def _current(self) -> Iterator[None]:
        """Select this GPU and stream for the calling thread, and report its failures as ours."""
        cuda = self._cupy.cuda
        try:
            with cuda.Device(self.gpu), self._stream:
                yield
        except DeviceError:
            raise
        except RuntimeError as error:  # the base of the runtime's, driver's and cuBLAS's errors
            raise DeviceError(f"The GPU reported an error: {error}") from error
