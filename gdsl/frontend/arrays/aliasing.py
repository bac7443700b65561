"""Alias analysis: which traced arrays would share memory in plain Python."""

from __future__ import annotations

from typing import Any

import numpy as np

from gdsl.frontend.arrays.tracer import Tracer


def unshared(value: Any) -> Any:
    """The same value, in memory of its own."""
    if isinstance(value, Tracer):
        return Tracer(value.node, value.scope, value.argument)
    return value.copy() if isinstance(value, np.ndarray) else value


def memory_of(value: Any) -> tuple[Any, ...]:
    if isinstance(value, np.ndarray):
        return (value,)
    return value.memory if isinstance(value, Tracer) else ()


def shares_memory(value: Any, array: Any) -> bool:
    """Whether changing `array` in place would show through `value`."""
    if type(value) in (list, tuple, dict):
        items = value.values() if isinstance(value, dict) else value
        return any(shares_memory(item, array) for item in items)
    if hasattr(type(value), "after"):  # a variable that an edge loop carries
        return shares_memory(value.initial, array)
    return any(
        a is b
        or (isinstance(a, np.ndarray) and isinstance(b, np.ndarray) and np.may_share_memory(a, b))
        for a in memory_of(value)
        for b in memory_of(array)
    )
