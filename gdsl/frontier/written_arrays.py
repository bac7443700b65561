"""Each call's checks on an array that a functor changes: writability and aliasing."""

from __future__ import annotations

from typing import Any

import numpy as np

from gdsl.errors import DataError, DataTypeError
from gdsl.runtime.devices import current_device
from gdsl.runtime.foreign import ForeignArray


def require_writable(array: Any, name: str, used: Any) -> None:
    """`used` is what a kernel would be given. A change to a copy would be lost."""
    if isinstance(array, np.ndarray) and not array.flags.writeable:
        raise DataError(f"`{name}` is read-only, but the functor changes it. Pass a copy.")
    if isinstance(array, ForeignArray) and (device := current_device([array.array])) != "cuda":
        raise DataError(
            f"`{name}` is on a GPU, where a functor on the device {device!r} cannot change it."
        )
    if used is array:
        return
    if used.dtype != array.dtype:
        raise DataTypeError(
            f"`{name}` is {array.dtype}, but an array that a functor changes must be int32, int64, "
            "float32, float64 or bool."
        )
    raise DataError(
        f"`{name}` is not contiguous and aligned in memory, but the functor changes it. "
        f"Pass `{name}.copy()`."
    )


def is_same(target: Any, other: Any, name: str, other_name: str) -> bool:
    if target is other:
        return True
    if isinstance(target, ForeignArray) or isinstance(other, ForeignArray):
        if type(target) is not type(other):
            return False
        starts = target.address, other.address
        ends = [x.address + x.size * x.dtype.itemsize for x in (target, other)]
        overlap, alike = max(starts) < min(ends), starts[0] == starts[1]
    elif overlap := np.may_share_memory(target, other):
        alike = (target.ctypes.data, target.strides) == (other.ctypes.data, other.strides)
    if overlap and not (alike and target.shape == other.shape and target.dtype == other.dtype):
        raise DataError(
            f"`{other_name}` overlaps `{name}`, which the functor changes. "
            "Pass the very same array, or a copy."
        )
    return overlap
