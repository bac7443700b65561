"""Allocations on a device, and cached device copies of host arrays that never change."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import numpy as np

from gdsl.native.identity import IdentityCache
from gdsl.runtime import residency
from gdsl.runtime.cuda.driver import Driver, Zero

T = TypeVar("T")


class DeviceArray:
    """Bytes on a device. `owner` keeps them alive when they belong to another library."""

    __slots__ = ("address", "driver", "owner")

    def __init__(self, driver: Driver, address: int, owner: Any = None) -> None:
        self.driver, self.address, self.owner = driver, address, owner

    def __del__(self) -> None:
        if self.owner is None:
            self.driver.free(self.address)

    def read(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        return self.driver.copy_out(self.address, shape, dtype)


def empty(driver: Driver, size: int) -> DeviceArray:
    return DeviceArray(driver, driver.allocate(size))


def zeros(driver: Driver, size: int) -> DeviceArray:
    array = empty(driver, size)
    driver.run_once(Zero(0), [array.address, size])
    return array


def uploaded(driver: Driver, array: np.ndarray) -> DeviceArray:
    copy = empty(driver, array.nbytes)
    driver.copy_in(copy.address, array)
    return copy


_kept = IdentityCache[dict[Hashable, Any]]()


def kept_with(owner: Any, key: Hashable, make: Callable[[], T]) -> T:
    """What `make` gives, made once and dropped when `owner`, which never changes, dies."""
    if (known := _kept.get(id(owner))) is None:
        known = _kept.keep(owner, {})
    if key not in known:
        known[key] = make()
    return known[key]


def forget_copies(driver: Driver) -> None:
    """Make room on the device. What is needed again is uploaded again."""
    for known in list(_kept.values()):
        known.pop(driver, None)
    residency.make_room(driver)


def resident(driver: Driver, array: np.ndarray) -> DeviceArray:
    """The copy of an array that never changes."""
    return kept_with(array, driver, lambda: uploaded(driver, array))
