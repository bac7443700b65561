"""The driver behind device "cuda-emulated"."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

from gdsl.errors import DeviceError
from gdsl.runtime.cuda.driver import Driver, Kernel, Matrix, not_allocated, out_of_memory
from gdsl.runtime.cuda.emulator.launch import Executable
from gdsl.runtime.cuda.emulator.memory import ALLOCATION_BITS, Region, window_middle, window_of


class EmulatedDriver(Driver):
    """A device in host memory that holds at most `limit` bytes.

    `used_bytes` and `peak_bytes` count what was allocated, and `instructions` what threads ran.
    """

    def __init__(self, limit: int = 16 << 30, capability: tuple[int, int] = (8, 0)) -> None:
        super().__init__()
        self.limit = limit
        self.used_bytes = self.peak_bytes = self.instructions = 0
        self._capability = capability
        self._allocations: dict[int, Region] = {}
        self._windows = itertools.count(1)
        # Re-entrant, because the garbage collector may free a buffer in the middle of `allocate`.
        self._lock = threading.RLock()

    @property
    def identity(self) -> str:
        return "an emulator of sm_{}{}".format(*self._capability)

    @property
    def capability(self) -> tuple[int, int]:
        return self._capability

    def allocate(self, size: int) -> int:
        with self._lock:
            if size > self.free_bytes():
                raise out_of_memory(size, self.free_bytes())
            address = window_middle(next(self._windows), ALLOCATION_BITS)
            self._allocations[address] = Region("global", size)
            self.used_bytes += size
            self.peak_bytes = max(self.peak_bytes, self.used_bytes)
        return address

    def free(self, address: int) -> None:
        with self._lock:
            if address not in self._allocations:
                raise not_allocated(address)
            size = self._allocations.pop(address).size
            self.used_bytes -= size

    def free_bytes(self) -> int:
        return self.limit - self.used_bytes

    def copy_in(self, address: int, array: np.ndarray) -> None:
        if array.size:
            region, span = self._find(address, array.nbytes)
            region.data[span] = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
            region.written[span] = True
            region.note_writes()

    def copy_out(self, address: int, shape: int | tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        array = np.empty(shape, dtype)
        if array.size:
            region, span = self._find(address, array.nbytes)
            if not region.is_complete and not region.written[span].all():
                raise DeviceError(
                    f"Unwritten memory: offset {span.start + region.written[span].argmin()} of an "
                    f"array of {region.size} bytes is read, but nothing has written it."
                )
            array.reshape(-1).view(np.uint8)[:] = region.data[span]
        return array

    def copy(self, target: int, source: int, size: int) -> None:
        _require_apart(target, size, source, size)
        self.copy_in(target, self.copy_out(source, size, np.uint8))

    def fill(self, address: int, count: int, value: np.generic) -> None:
        self.copy_in(address, np.full(count, value))

    def synchronize(self) -> None:
        """Every call has finished by the time it returns."""

    def _load(self, ptx: str, name: str) -> Executable:
        return Executable(ptx, name)

    def _launch(
        self, kernel: Kernel, blocks: int, threads: int, arguments: Sequence[np.generic]
    ) -> None:
        executed = kernel.code.run(self._allocations, blocks, threads, arguments)
        self.instructions += executed

    def _matmul(
        self, out: Matrix, left: Matrix, right: Matrix, dtype: np.dtype, accumulate: bool
    ) -> None:
        def read(matrix: Matrix) -> np.ndarray:
            array = self.copy_out(matrix.address, (matrix.rows, matrix.columns), dtype)
            return array.T if matrix.transposed else array

        a, b = read(left), read(right)
        with np.errstate(all="ignore"):
            product = a @ b + read(out) if accumulate else a @ b
        _require_apart(out.address, product.nbytes, left.address, a.nbytes)
        _require_apart(out.address, product.nbytes, right.address, b.nbytes)
        self.copy_in(out.address, product)

    def _find(self, address: int, size: int) -> tuple[Region, slice]:
        base = window_of(address)
        region, start = self._allocations.get(base), address - base
        if region is None:
            raise DeviceError(f"Out of bounds: {address:#x} is in no live allocation.")
        if start < 0 or start + size > region.size:
            raise DeviceError(
                f"Out of bounds: {size} bytes at offset {start} of an array of {region.size} bytes."
            )
        return region, slice(start, start + size)


def _require_apart(target: int, target_size: int, source: int, source_size: int) -> None:
    if target < source + source_size and source < target + target_size:
        raise DeviceError("The result overlaps an input, which is undefined on a GPU.")
