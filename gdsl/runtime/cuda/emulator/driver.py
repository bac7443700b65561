"""The driver behind device "cuda-emulated"."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gdsl.errors import DeviceError
from gdsl.runtime.cuda.driver import Commands, Driver, Launch, Product, not_allocated, out_of_memory
from gdsl.runtime.cuda.emulator.launch import Executable
from gdsl.runtime.cuda.emulator.memory import ALLOCATION_BITS, Region, window_middle, window_of


class EmulatedDriver(Driver):
    """A device in host memory that holds at most `limit` bytes.

    `used_bytes` and `peak_bytes` count what was allocated, and `instructions` what threads ran.
    `overlapped_bytes` are those of copies that a GPU could have run beside a kernel.
    """

    def __init__(self, limit: int = 16 << 30, capability: tuple[int, int] = (8, 0)) -> None:
        super().__init__()
        self.limit = limit
        self.used_bytes = self.peak_bytes = self.instructions = self.overlapped_bytes = 0
        self._capability = capability
        self._allocations: dict[int, Region] = {}
        self._pinned: weakref.WeakValueDictionary[int, np.ndarray] = weakref.WeakValueDictionary()
        self._copying: set[int] = set()  # allocations that a started copy will write
        # Kernels and products are counted: those given, and those that the host has waited for.
        self._given = self._awaited = 0
        self._given_before: dict[int, int] = {}  # each allocation
        self._windows = itertools.count(1)
        self._carved: dict[int, list[int]] = {}  # the parts of each allocation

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
            self._given_before[address] = self._given
            self.used_bytes += size
            self.peak_bytes = max(self.peak_bytes, self.used_bytes)
        return address

    def free(self, address: int) -> None:
        with self._lock:
            if address not in self._allocations:
                raise not_allocated(address)
            if address in self._copying:
                raise DeviceError(f"Cannot free {address:#x}: a copy is still writing it.")
            del self._given_before[address]
            self.used_bytes -= self._allocations.pop(address).size
            self._drop_parts(address)

    def carve(self, address: int, offsets: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """A part shares its bytes with those that it overlaps, but is checked by itself."""
        self._drop_parts(address)
        parts = self._carved[address] = []
        for offset, size in zip(offsets.tolist(), sizes.tolist()):
            if offset % 16:
                raise DeviceError(f"A buffer at offset {offset} is not aligned for a vector.")
            (whole, _), part = self._find(address + offset, size), Region("global", size)
            part.data = whole.data[offset : offset + part.stride]
            parts.append(window_middle(next(self._windows), ALLOCATION_BITS))
            self._allocations[parts[-1]] = part
        return np.array(parts, np.int64)

    def _drop_parts(self, address: int) -> None:
        for part in self._carved.pop(address, ()):
            del self._allocations[part]

    def free_bytes(self) -> int:
        return self.limit - self.used_bytes

    def copy_in(self, address: int, array: np.ndarray) -> None:
        self._write(address, array)

    def copy_all_out(self, copies: Sequence[tuple[np.ndarray, int]]) -> None:
        for array, address in copies:
            array.reshape(-1).view(np.uint8)[:] = self._read(address, array.nbytes)
        self.synchronize()

    def _write(self, address: int, array: np.ndarray) -> None:
        if array.size:
            region, span = self._find(address, array.nbytes)
            region.data[span] = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
            region.written[span] = True
            region.note_writes()

    def _read(self, address: int, size: int) -> np.ndarray:
        if not size:
            return np.empty(0, np.uint8)
        region, span = self._find(address, size)
        if not region.is_complete and not region.written[span].all():
            raise DeviceError(
                f"Unwritten memory: offset {span.start + region.written[span].argmin()} of an "
                f"array of {region.size} bytes is read, but nothing has written it."
            )
        return region.data[span]

    def synchronize(self) -> None:
        """Work is done as it is given. This only notes that the host may now rely on that."""
        self._awaited = self._given

    def pinned(self, size: int) -> np.ndarray:
        array = np.empty(size, np.uint8)
        self._pinned[array.ctypes.data] = array
        return array

    def mark(self) -> int:
        return self._given

    def start_copy_in(self, address: int, array: np.ndarray, after: Any) -> Callable[[], None]:
        """It happens as late as it may, so a kernel that does not wait reads unwritten memory."""
        self._find(address, array.nbytes)
        base, first = window_of(address), array.ctypes.data
        is_pinned = any(0 <= first - at <= x.size - array.nbytes for at, x in self._pinned.items())
        if not (is_pinned and array.flags.c_contiguous):
            raise DeviceError("A copy beside other work needs contiguous, pinned host memory.")
        if max(after, self._awaited) < self._given_before[base]:
            raise DeviceError(f"A copy to {address:#x} may race with the memory's earlier use.")
        self._copying.add(base)
        self.overlapped_bytes += array.nbytes if self._given > max(after, self._awaited) else 0

        def wait() -> None:
            self._copying.discard(base)
            self._write(address, array)

        return wait

    def exposed(self, address: int, size: int, owner: Any, written: bool) -> np.ndarray:
        if self._awaited < self._given:
            raise DeviceError("MPI was given device memory while a kernel may still be running.")
        if written:
            self._write(address, np.full(size, 0xFF, np.uint8))  # NaN, until the message comes
        return self._read(address, size)

    def _load(self, ptx: str, name: str) -> Executable:
        return Executable(ptx, name)

    def run(self, commands: Commands) -> None:
        for item in commands.items:
            words = commands.words[item.first :]
            if isinstance(item, Launch):
                sizes = item.kernel.parameter_bytes
                arguments = [words[i : i + 1].view(f"u{n}")[0] for i, n in enumerate(sizes)]
                code, self._given = item.kernel.code, self._given + 1
                self.instructions += code.run(self._allocations, *item[1:3], arguments)
            elif isinstance(item, Product):
                self._multiply(item, words[:6].tolist())
            else:
                self._write(int(words[0]), np.zeros(words[1], np.uint8))

    def _multiply(self, product: Product, words: Sequence[int]) -> None:
        def read(address: int, rows: int, columns: int, flips: bool = False) -> np.ndarray:
            array = self._read(address, rows * columns * dtype.itemsize).view(dtype)
            return array.reshape(columns, rows).T if flips else array.reshape(rows, columns)

        flips_left, flips_right, dtype, accumulates, _ = product
        out, left, right, rows, inner, columns = words
        if not (rows and inner and columns):
            return
        a, b = read(left, rows, inner, flips_left), read(right, inner, columns, flips_right)
        with np.errstate(all="ignore"):
            values = a @ b + read(out, rows, columns) if accumulates else a @ b
        self._write(out, values)
        target = self._read(out, values.nbytes)
        if np.may_share_memory(target, a) or np.may_share_memory(target, b):
            raise DeviceError("The result overlaps an input, which is undefined on a GPU.")
        self._given += 1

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
