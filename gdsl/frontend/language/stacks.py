"""Reductions such as `np.stack(arrays).mean(0)`, computed without building the stack.

That leaves the number of rows of whole arrays a run-time value.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from gdsl.frontend.arrays import integers, shaping
from gdsl.frontend.arrays.tracer import Tracer
from gdsl.frontend.language import reductions

_REDUCTIONS = (np.sum, np.mean, np.max, np.min, np.var, np.std)


class Stack(Tracer):
    """A lazy `np.stack`, which is built only if another operation needs it."""

    def __init__(self, items: list[Any]) -> None:
        self.items = items

    @functools.cached_property
    def _joined(self) -> Tracer:
        return shaping.stack(self.items)

    def __getattr__(self, name: str) -> Any:
        if name in ("node", "scope", "argument", "memory", "counts", "source", "python_type"):
            return getattr(self._joined, name)
        return super().__getattr__(name)


def is_deferred(function: Any, args: Sequence[Any], keywords: dict[str, Any]) -> bool:
    """Whether this call stacks a list whose items' length is a run-time value."""
    if not any(function is f for f in (np.stack, np.array, np.asarray)) or keywords.get("axis", 0):
        return False
    if len(args) != 1 or keywords.keys() - {"axis"} or not isinstance(args[0], list | tuple):
        return False
    return any(isinstance(x, Tracer) and x.rows for x in args[0][:])


def reduced(function: Any, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
    """The result, if this call reduces a list or a stack along its first axis. Otherwise None."""
    if not any(function is f for f in _REDUCTIONS) or not args or keywords.keys() - {"axis"}:
        return None
    items = args[0].items if isinstance(args[0], Stack) else args[0]
    axis = [*args[1:], *keywords.values(), None][0]
    if not isinstance(items, list | tuple) or args[2:]:
        return None
    shapes = {x.example_shape for x in items[:] if isinstance(x, Tracer)}
    if len(shapes) != 1 or not all(isinstance(x, Tracer) for x in items):
        return None
    result = getattr(reductions, function.__name__)(list(map(integers.in_64_bits, items)))
    if axis != 0 and (axis is not None or result.ndim):
        return None
    return result
