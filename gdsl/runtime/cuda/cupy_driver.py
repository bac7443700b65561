"""The driver for a real GPU, on CuPy's memory pool, streams and launches."""

from __future__ import annotations

import contextlib
import functools
import importlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from gdsl.codegen.cuda import toolchain
from gdsl.errors import DeviceError, how_to_install
from gdsl.runtime.cuda.cublas import Cublas
from gdsl.runtime.cuda.driver import Commands, Driver, Launch, Product, not_allocated, out_of_memory

T = TypeVar("T")

_INSTALL = how_to_install("cuda")
_OLDEST_DRIVER = 13000  # CUDA 13.0, as cudaDriverGetVersion writes it
_STAGED_BYTES = 1 << 17


class NoGpu(DeviceError):
    """The driver is there, but it shows no GPU."""


def _import_cupy() -> Any:
    """CuPy, once it is known that the extra, the driver and a GPU are all there."""
    try:
        cupy = importlib.import_module("cupy")
    except ImportError as error:
        raise DeviceError(f'Device "cuda" needs CuPy ({error}). {_INSTALL}') from error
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
        raise NoGpu(f'Device "cuda" found the NVIDIA driver but no GPU ({error}).') from error
    return cupy


def _on_gpu(method: Callable[..., T]) -> Callable[..., T]:
    """Outside a turn, the method takes one of its own."""

    @functools.wraps(method)
    def selecting(self: CupyDriver, *args: Any, **keywords: Any) -> T:
        if self._holder == threading.get_ident():
            return method(self, *args, **keywords)
        with self.turn():
            return method(self, *args, **keywords)

    return selecting


class CupyDriver(Driver):
    """One GPU: CuPy's current device, unless `index` names another.

    A turn on another stream comes between the default stream's earlier and later work. So all our
    work has one order, and our memory can be the default stream's whichever stream uses it.
    """

    def __init__(self, index: int | None = None) -> None:
        super().__init__()
        self._cupy = _import_cupy()
        self._runtime = runtime = self._cupy.cuda.runtime
        count = runtime.getDeviceCount()
        if index is not None and not 0 <= index < count:
            raise DeviceError(f"There is no GPU {index}: {count} can be seen.")
        self.gpu = runtime.getDevice() if index is None else index
        self._pool = self._cupy.get_default_memory_pool()
        self._allocations: dict[int, Any] = {}
        self._holder: int | None = None  # the thread whose turn it is
        self._stream = 0

    @property
    def identity(self) -> str:
        runtime = self._runtime
        name = runtime.getDeviceProperties(self.gpu)["name"].decode()
        return f"{name}, driver {runtime.driverGetVersion()}, CuPy {self._cupy.__version__}"

    @functools.cached_property
    def capability(self) -> tuple[int, int]:
        return divmod(int(self._cupy.cuda.Device(self.gpu).compute_capability), 10)

    @contextlib.contextmanager
    def turn(self, streams: Sequence[int] = ()) -> Iterator[None]:
        runtime, stream = self._runtime, streams[0] if streams else 0
        with self._lock:
            before, device = (self._holder, self._stream), self.gpu
            others = {self._stream, *streams} - {stream}
            try:
                device = runtime.getDevice()
                runtime.setDevice(self.gpu)  # which also gives a new thread its context
                if stream and runtime.streamIsCapturing(stream):
                    raise DeviceError(
                        "gdsl cannot run while the current stream is captured in a CUDA graph. "
                        "Call it outside the capture."
                    )
                for other in others:
                    self._order(other, stream)
                self._holder, self._stream = threading.get_ident(), stream
                try:
                    yield
                finally:
                    for other in others:
                        self._order(stream, other)
            except DeviceError:
                raise
            except RuntimeError as error:  # the base of the runtime's and the driver's errors
                raise DeviceError(f"The GPU reported an error: {error}") from error
            finally:
                self._holder, self._stream = before
                if device != self.gpu:
                    runtime.setDevice(device)

    def _order(self, first: int, then: int) -> None:
        self._runtime.eventRecord(self._event.ptr, first)
        self._runtime.streamWaitEvent(then, self._event.ptr)

    @_on_gpu
    def allocate(self, size: int) -> int:
        cuda = self._cupy.cuda
        # Not a `with` block, whose end would forget a stream that the user chose with `use()`.
        current = cuda.get_current_stream()
        if current.ptr:
            cuda.Stream.null.use()
        try:
            memory = self._pool.malloc(max(1, size))  # an empty allocation would have address 0
        except cuda.memory.OutOfMemoryError as error:
            raise out_of_memory(size, self.free_bytes()) from error
        finally:
            if current.ptr:
                current.use()
        self._allocations[memory.ptr] = memory
        return int(memory.ptr)

    def free(self, address: int) -> None:
        # The pool takes memory back when its pointer dies, and reuses it in stream order.
        if self._allocations.pop(address, None) is None:
            raise not_allocated(address)

    @_on_gpu
    def free_bytes(self) -> int:
        free, _ = self._runtime.memGetInfo()
        free += self._pool.free_bytes()
        if limit := self._pool.get_limit():  # as from CUPY_GPU_MEMORY_LIMIT
            free = min(free, limit - self._pool.used_bytes())
        return int(free)

    @_on_gpu
    def copy_in(self, address: int, array: np.ndarray) -> None:
        # CUDA has read pageable memory by the time it returns, but `array` may be pinned.
        is_small = array.nbytes <= _STAGED_BYTES
        array = np.array(array, order="C") if is_small else np.ascontiguousarray(array)
        self._transfer(address, array.ctypes.data, array.nbytes)
        if not is_small:
            self.synchronize()

    @_on_gpu
    def copy_all_out(self, copies: Sequence[tuple[np.ndarray, int]]) -> None:
        # A copy to pageable memory would wait by itself, so small ones go through pinned memory.
        (stage, base), staged, used = self._stage, [], 0
        for array, address in copies:
            if used + array.nbytes > _STAGED_BYTES:
                self._transfer(array.ctypes.data, address, array.nbytes)
                continue
            self._transfer(base + used, address, array.nbytes)
            staged.append((array, np.ndarray(array.shape, array.dtype, stage, used)))
            used += -(-array.nbytes // 8) * 8
        self.synchronize()
        for array, values in staged:
            array[...] = values

    @_on_gpu
    def run(self, commands: Commands) -> None:
        launch, stream, words = self._cupy.cuda.driver.launchKernel, self._stream, commands.words
        pointers = commands.pointers
        for item in commands.items:
            if isinstance(item, Launch):
                kernel, blocks, threads, first = item
                arguments = pointers + 8 * first
                launch(kernel.code.ptr, blocks, 1, 1, threads, 1, 1, 0, stream, arguments, 0)
            elif isinstance(item, Product):
                self._cublas.multiply(item, words[item.first : item.first + 6].tolist(), stream)
            else:
                address, size = words[item.first : item.first + 2].tolist()
                self._runtime.memsetAsync(address, 0, size, stream)

    @_on_gpu
    def synchronize(self) -> None:
        self._runtime.streamSynchronize(self._stream)

    @_on_gpu
    def pinned(self, size: int) -> np.ndarray:
        # Not from CuPy's pool, which rounds up to a power of two and keeps what is freed.
        cuda = self._cupy.cuda
        memory = cuda.PinnedMemory(max(1, size), self._runtime.hostAllocPortable)
        return np.frombuffer(cuda.PinnedMemoryPointer(memory, 0), np.uint8, size)

    @_on_gpu
    def mark(self) -> Any:
        event = self._cupy.cuda.Event(disable_timing=True)
        self._runtime.eventRecord(event.ptr, self._stream)
        return event

    @_on_gpu
    def start_copy_in(self, address: int, array: np.ndarray, after: Any) -> Callable[[], None]:
        stream, runtime = self._copy_stream, self._runtime
        stream.wait_event(after)
        kind = runtime.memcpyHostToDevice
        runtime.memcpyAsync(address, array.ctypes.data, array.nbytes, kind, stream.ptr)
        done = stream.record(self._cupy.cuda.Event(disable_timing=True))

        def wait() -> None:
            with self.turn():
                done.synchronize()

        return wait

    @_on_gpu
    def exposed(self, address: int, size: int, owner: Any, written: bool) -> Any:
        cuda = self._cupy.cuda
        memory = cuda.UnownedMemory(address, size, owner, self.gpu)
        return self._cupy.ndarray((size,), np.uint8, cuda.MemoryPointer(memory, 0))

    @_on_gpu
    def _load(self, ptx: str, name: str) -> Any:
        # Assembling here means that the code which runs is the code whose registers are reported.
        module = self._cupy.cuda.function.Module()
        module.load(toolchain.assemble(ptx, self.capability).cubin)
        return module.get_function(name)

    def _transfer(self, target: int, source: int, size: int) -> None:
        if size:
            runtime = self._runtime
            runtime.memcpyAsync(target, source, size, runtime.memcpyDefault, self._stream)

    @functools.cached_property
    def _stage(self) -> tuple[np.ndarray, int]:
        memory = self.pinned(_STAGED_BYTES)
        return memory, memory.ctypes.data

    @functools.cached_property
    def _event(self) -> Any:
        return self._cupy.cuda.Event(disable_timing=True)

    @functools.cached_property
    def _cublas(self) -> Cublas:
        return Cublas()

    @functools.cached_property
    def _copy_stream(self) -> Any:
        # Any other kind takes turns with the default stream.
        return self._cupy.cuda.Stream(non_blocking=True)
