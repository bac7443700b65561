"""Parameters and other state, kept on a device between steps until the host reads them."""

from __future__ import annotations

import dataclasses
import math
import weakref
from collections.abc import Iterable
from typing import Any, Protocol

import numpy as np

from gdsl.graph.gpu_arrays import GpuArray, cupy_works
from gdsl.graph.indexed import UnreadEnd
from gdsl.native.identity import IdentityCache
from gdsl.runtime.foreign import ForeignArray


class DeviceCopy(Protocol):
    driver: Any
    address: int

    def read(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray: ...


class Placed:
    """An array that is left on a device for the next run."""

    def __init__(self, copy: DeviceCopy, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self.copy, self.shape, self.dtype, self.size = copy, shape, dtype, math.prod(shape)
        self.evicted: np.ndarray | None = None  # its values, once the device has needed the room

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if self.evicted is not None:
            return np.asarray(self.evicted, dtype)
        return np.asarray(self.copy.read(self.shape, self.dtype), dtype)

    def for_cupy(self) -> Any:
        """As a `GpuArray`, which can be sorted on the GPU. On the host, if CuPy cannot do that."""
        gpu = self.copy.driver.gpu
        if self.size and self.shape and cupy_works(gpu):
            return GpuArray.at(gpu, self.copy, self.shape, self.dtype)
        return np.asarray(self)


_ELSEWHERE = ForeignArray, GpuArray, Placed, UnreadEnd
lasting: weakref.WeakSet[Placed] = weakref.WeakSet()  # those that are kept from call to call


@dataclasses.dataclass(slots=True)
class Loan:
    copy: DeviceCopy
    is_newer: bool
    spare: DeviceCopy | None = None  # the copy before this one, for the next to be written to


loans = IdentityCache[Loan]()  # for host arrays


def lend(arrays: Iterable[np.ndarray], copies: Iterable[DeviceCopy], is_newer: bool) -> None:
    """Make each device copy the current value of its host array.

    The host array becomes read-only, since a write to it would be lost.
    """
    for array, copy in zip(arrays, copies):
        if loan := loans.get(id(array)):
            loan.spare, loan.copy, loan.is_newer = loan.copy, copy, is_newer
        else:
            loans.keep(array, Loan(copy, is_newer))
            array.flags.writeable = False


def take_spares(arrays: Iterable[np.ndarray], driver: Any) -> list[Any]:
    """For each state, the buffer of its previous value on that device, to reuse, or None."""
    spares: list[Any] = []
    for loan in map(loans.get, map(id, arrays)):
        if loan and loan.spare and loan.spare.driver is driver:
            spares.append(loan.spare)
            loan.spare = None
        else:
            spares.append(None)
    return spares


def make_room(driver: Any) -> None:
    """Free device memory: move cached results to the host, and drop spare buffers."""
    for array in list(lasting):
        if array.copy.driver is driver:
            array.evicted = np.asarray(array)
            lasting.discard(array)
            del array.copy
    for loan in list(loans.values()):
        loan.spare = None


def on_host(array: Any) -> np.ndarray:
    """The current value in host memory.

    A state's device copy is dropped, since the caller may change the array.
    """
    if isinstance(array, _ELSEWHERE):
        return np.asarray(array)
    if loan := loans.get(id(array)):
        array.flags.writeable = True
        if loan.is_newer:
            array[...] = loan.copy.read(array.shape, array.dtype)
        loans.pop(id(array), None)
    return array
