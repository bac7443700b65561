"""What the host asks of a CUDA device. Checks that every device needs are made here, once."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from gdsl.errors import DeviceError

MAX_THREADS = 1024
MAX_BLOCKS = 2**31 - 1


class Kernel(NamedTuple):
    """A loaded kernel. `code` belongs to the driver that loaded it."""

    name: str
    parameter_bytes: tuple[int, ...]
    max_threads: int
    code: Any


class Matrix(NamedTuple):
    """A contiguous row-major matrix. `rows` and `columns` are as stored, before any transpose."""

    address: int
    rows: int
    columns: int
    transposed: bool = False

    @property
    def shape(self) -> tuple[int, int]:
        return (self.columns, self.rows) if self.transposed else (self.rows, self.columns)


class Driver(ABC):
    """A device whose memory is named by integer addresses. Work runs in the order it is given."""

    gpu: int | None = None  # the number by which other libraries know it, if they do

    def __init__(self) -> None:
        self.loaded: dict[str, Kernel] = {}  # by source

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

    @abstractmethod
    def free_bytes(self) -> int:
        """How much more can be allocated."""

    @abstractmethod
    def copy_in(self, address: int, array: np.ndarray) -> None:
        """Write an array's elements in row-major order. The array may be changed afterwards."""

    def copy_out(self, address: int, shape: int | tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        """Wait for earlier work, and read a new array."""
        array = np.empty(shape, dtype)
        self.copy_out_to(array, address)
        return array

    @abstractmethod
    def copy_out_to(self, array: np.ndarray, address: int) -> None:
        """Wait for earlier work, and fill a contiguous array."""

    @abstractmethod
    def copy(self, target: int, source: int, size: int) -> None:
        """Copy bytes between ranges of device memory that do not overlap."""

    @abstractmethod
    def fill(self, address: int, count: int, value: np.generic) -> None:
        """Write `count` copies of a NumPy scalar."""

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

    def launch(
        self, kernel: Kernel, blocks: int, threads: int, arguments: Sequence[int | np.generic]
    ) -> None:
        """Run `blocks` blocks of `threads` threads; no blocks means no work.

        An argument is a NumPy scalar of its parameter's type. A Python integer serves for an
        address or an int64.
        """
        if not (0 <= blocks <= MAX_BLOCKS and 1 <= threads <= kernel.max_threads):
            raise DeviceError(
                f"Cannot launch `{kernel.name}` with {blocks} blocks of {threads} threads: the "
                f"limits are {MAX_BLOCKS} blocks of 1 to {kernel.max_threads} threads."
            )
        scalars = [np.int64(value) if isinstance(value, int) else value for value in arguments]
        sizes = tuple(np.asarray(scalar).nbytes for scalar in scalars)
        if sizes != kernel.parameter_bytes:
            raise DeviceError(
                f"`{kernel.name}` takes arguments of {kernel.parameter_bytes} bytes, "
                f"but was given {sizes}."
            )
        if blocks:
            self._launch(kernel, int(blocks), int(threads), scalars)

    def matmul(
        self, out: int, left: Matrix, right: Matrix, dtype: DTypeLike, accumulate: bool = False
    ) -> None:
        """`out = left @ right`, or `out += left @ right`. `out` must not overlap either."""
        dtype = np.dtype(dtype)
        if dtype not in (np.float32, np.float64):
            raise DeviceError(f"Dense products take float32 or float64, not {dtype}.")
        if left.shape[1] != right.shape[0]:
            raise DeviceError(f"Cannot multiply shapes {left.shape} and {right.shape}.")
        result = Matrix(out, left.shape[0], right.shape[1])
        if min(*left.shape, *right.shape) > 0:
            self._matmul(result, left, right, dtype, accumulate)
        elif not accumulate:
            self.fill(out, result.rows * result.columns, dtype.type(0))

    @abstractmethod
    def _load(self, ptx: str, name: str) -> Any: ...

    @abstractmethod
    def _launch(
        self, kernel: Kernel, blocks: int, threads: int, arguments: Sequence[np.generic]
    ) -> None: ...

    @abstractmethod
    def _matmul(
        self, out: Matrix, left: Matrix, right: Matrix, dtype: np.dtype, accumulate: bool
    ) -> None: ...


class OutOfMemory(DeviceError):
    """One allocation failed."""


def out_of_memory(needed: int, free: int) -> DeviceError:
    return OutOfMemory(
        f"Out of device memory: {needed:,} bytes were needed, and {free:,} are free."
    )


def not_allocated(address: int) -> DeviceError:
    return DeviceError(f"Cannot free {address:#x}: it is not the start of a live allocation.")
