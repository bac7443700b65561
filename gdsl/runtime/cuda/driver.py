"""What the host asks of a CUDA device. Checks that every device needs are made here, once."""

from __future__ import annotations

import contextlib
import re
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from gdsl.errors import DeviceError
from gdsl.graph.gpu_arrays import OutOfMemory as OutOfMemory

MAX_THREADS = 1024
MAX_BLOCKS = 2**31 - 1


class Kernel(NamedTuple):
    """A loaded kernel. `code` belongs to the driver that loaded it."""

    name: str
    parameter_bytes: tuple[int, ...]
    max_threads: int
    code: Any


class Launch(NamedTuple):
    """Like every command, it finds its arguments among its list's words, from `first` on."""

    kernel: Kernel
    blocks: int
    threads: int
    first: int


class Product(NamedTuple):
    """`out = left @ right`, or `out += ...`. A factor that `flips` is stored transposed.

    Its words are the addresses of these contiguous row-major matrices, and the lengths: rows,
    inner and columns. `out` overlaps neither factor. With a length of 0, nothing is written.
    """

    flips_left: bool
    flips_right: bool
    dtype: np.dtype
    accumulates: bool
    first: int


class Zero(NamedTuple):
    """Clear memory. Its words are an address and a size."""

    first: int


Command = Launch | Product | Zero


class Commands:
    """Work that may be run many times, with other `words` (int64) written in place each time."""

    def __init__(self, items: Sequence[Command], words: np.ndarray) -> None:
        self.items, self.words = items, words
        # CUDA takes the address of each argument. A narrow one is the low bytes of its word.
        self._pointers = words.ctypes.data + 8 * np.arange(len(words) + 1)
        self.pointers: int = self._pointers.ctypes.data
        for kernel, blocks, threads, _ in (item for item in items if isinstance(item, Launch)):
            if not (1 <= blocks <= MAX_BLOCKS and 1 <= threads <= kernel.max_threads):
                raise DeviceError(
                    f"Cannot launch `{kernel.name}` with {blocks} blocks of {threads} threads: the "
                    f"limits are {MAX_BLOCKS} blocks of 1 to {kernel.max_threads} threads."
                )


class Driver(ABC):
    """A device whose memory is named by integer addresses. Work runs in the order it is given."""

    gpu: int | None = None  # the number by which other libraries know it, if they do

    def __init__(self) -> None:
        self.loaded: dict[str, Kernel] = {}  # by source
        # Re-entrant, because the garbage collector may free a buffer in the middle of a call.
        self._lock = threading.RLock()

    @property
    @abstractmethod
    def identity(self) -> str:
        """The hardware and its software, in words."""

    @property
    @abstractmethod
    def capability(self) -> tuple[int, int]:
        """The compute capability to compile for."""

    @abstractmethod
    def allocate(self, size: int) -> int:
        """The address of `size` unwritten bytes, aligned to 256. Each call gives a new address."""

    @abstractmethod
    def free(self, address: int) -> None:
        """Release an allocation. Work that was already given may still use it."""

    def carve(self, address: int, offsets: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """The addresses of unwritten parts of an allocation. They hold until it is carved again."""
        return address + offsets

    @abstractmethod
    def free_bytes(self) -> int:
        """How much more can be allocated."""

    @abstractmethod
    def copy_in(self, address: int, array: np.ndarray) -> None:
        """Write an array's elements in row-major order. The array may be changed afterwards."""

    def copy_out(self, address: int, shape: int | tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        """Wait for earlier work, and read a new array."""
        array = np.empty(shape, dtype)
        self.copy_all_out([(array, address)])
        return array

    @abstractmethod
    def copy_all_out(self, copies: Sequence[tuple[np.ndarray, int]]) -> None:
        """Wait once for earlier work, and fill each contiguous array from its address."""

    def turn(self, streams: Sequence[int] = ()) -> contextlib.AbstractContextManager[Any]:
        """A block that no other thread's work comes into.

        Its work goes to the first of `streams`, after all that any of them was given so far.
        """
        return self._lock

    @abstractmethod
    def run(self, commands: Commands) -> None:
        """Call it in a `turn`. The words may be changed afterwards."""

    @abstractmethod
    def synchronize(self) -> None:
        """Wait for all work, and raise if any of it failed."""

    @abstractmethod
    def pinned(self, size: int) -> np.ndarray:
        """Unwritten bytes of page-locked host memory, which are freed with the last view."""

    @abstractmethod
    def mark(self) -> Any:
        """An event that stands for the work given so far."""

    @abstractmethod
    def start_copy_in(self, address: int, array: np.ndarray, after: Any) -> Callable[[], None]:
        """Copy a contiguous, pinned array beside the work that was given since the mark `after`.

        Memory is reused while earlier work may still need it, so the mark must be newer than the
        allocation. The result waits for the copy. Until then, leave both ends alone.
        """

    @abstractmethod
    def exposed(self, address: int, size: int, owner: Any, written: bool) -> Any:
        """An array of these bytes, for MPI to read, or to fill if they are to be `written`.

        MPI knows nothing of the order of work, so `synchronize` first. The array keeps `owner`.
        """

    def load(self, ptx: str) -> Kernel:
        """Load PTX that holds one kernel."""
        entries = re.findall(r"\.entry\s+([\w$]+)\s*\(([^)]*)\)([^{]*)", ptx)
        if len(entries) != 1:
            raise DeviceError(f"Expected PTX with one kernel, but it has {len(entries)}.")
        name, parameters, directives = entries[0]
        sizes = tuple(int(bits) // 8 for bits in re.findall(r"\.param\s+\.[a-z](\d+)", parameters))
        bound = re.search(r"\.maxntid\s+(\d+)", directives)
        return Kernel(name, sizes, int(bound[1]) if bound else MAX_THREADS, self._load(ptx, name))

    def run_once(self, command: Command, words: Sequence[int] | np.ndarray) -> None:
        with self.turn():
            self.run(Commands([command], np.array(words, np.int64)))

    def launch(
        self, kernel: Kernel, blocks: int, threads: int, arguments: Sequence[int | np.generic]
    ) -> None:
        """Run `blocks` blocks of `threads` threads; no blocks means no work.

        An argument is a NumPy scalar of its parameter's type. A Python integer serves for an
        address or an int64.
        """
        scalars = [np.int64(value) if isinstance(value, int) else value for value in arguments]
        if (sizes := tuple(scalar.nbytes for scalar in scalars)) != kernel.parameter_bytes:
            raise DeviceError(
                f"`{kernel.name}` takes arguments of {kernel.parameter_bytes} bytes, "
                f"but was given {sizes}."
            )
        words = b"".join(scalar.tobytes().ljust(8, b"\0") for scalar in scalars)
        if blocks:
            self.run_once(Launch(kernel, int(blocks), threads, 0), np.frombuffer(words, np.int64))

    @abstractmethod
    def _load(self, ptx: str, name: str) -> Any: ...


def out_of_memory(needed: int, free: int) -> DeviceError:
    return OutOfMemory(
        f"Out of device memory: {needed:,} bytes were needed, and {free:,} are free."
    )


def not_allocated(address: int) -> DeviceError:
    return DeviceError(f"Cannot free {address:#x}: it is not the start of a live allocation.")
