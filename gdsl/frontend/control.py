"""Branches on data. Both sides are traced, and what they leave behind is joined by a select."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gdsl.errors import CompileError
from gdsl.frontend import handles
from gdsl.frontend.arithmetic import where
from gdsl.frontend.context import current
from gdsl.frontend.tracer import Tracer, as_tracer, is_numeric


@dataclasses.dataclass(eq=False)
class Unusable:
    """A variable with no meaning that can be compiled. Only reading it is an error."""

    error: CompileError


def unusable(problem: str, advice: str) -> Unusable:
    return Unusable(CompileError(problem, advice, current().user_line))


class Path(NamedTuple):
    """One way through a function: how it left a block, and all the conditions that led there."""

    kind: str  # "return", "break", "continue" or "end"
    control: tuple[Any, ...]
    variables: dict[str, Any]
    value: Any = None

    def taken(self, depth: int) -> Any:
        return functools.reduce(operator.and_, self.control[depth:], True)


def select(condition: Tracer, first: Any, second: Any, name: str = "The result") -> Any:
    if first is second:
        return first
    for side in (first, second):
        if isinstance(side, Unusable):
            return side
    if is_numeric(first) and is_numeric(second):
        a, b = as_tracer(first), as_tracer(second)
        if a.example_shape != b.example_shape and a.ndim and b.ndim:
            return unusable(
                f"{name} has shape {a.example_shape} on one side of a branch on data, and "
                f"{b.example_shape} on the other.",
                "Give both sides one shape.",
            )
        chosen = where(condition, first, second)
        chosen.argument = a.argument or b.argument
        return chosen
    if type(first) is type(second):
        if isinstance(first, handles.Handle) and first.space.root is second.space.root:
            return handles.chosen(condition, first, second)
        if isinstance(first, tuple | list) and len(first) == len(second):
            parts = [select(condition, a, b, name) for a, b in zip(first[:], second[:])]
            broken = next((part for part in parts if isinstance(part, Unusable)), None)
            return broken or (first._make(parts) if hasattr(first, "_make") else type(first)(parts))
        if isinstance(first, str) and first == second:
            return first
    return unusable(
        f"{name} is not an array or a number on both sides of a branch on data.",
        "Give it a value on every side, or select the results rather than the objects.",
    )


def usable(value: Any) -> Any:
    if isinstance(value, Unusable):
        raise value.error
    return value


def joined_value(paths: Sequence[Path], depth: int) -> Any:
    value = paths[-1].value
    for path in reversed(paths[:-1]):
        value = select(path.taken(depth), path.value, value)
    return usable(value)


def joined_variables(paths: Sequence[Path], depth: int) -> dict[str, Any]:
    variables = dict(paths[-1].variables)
    for path in reversed(paths[:-1]):
        condition = path.taken(depth)
        for name in dict.fromkeys([*path.variables, *variables]):
            mine, theirs = (side.get(name, _UNSET) for side in (path.variables, variables))
            variables[name] = select(condition, mine, theirs, f"`{name}`")
    return variables


_UNSET = object()


def shares_memory(value: Any, array: Any) -> bool:
    """Whether changing `array` in place would show through `value`."""
    if type(value) in (list, tuple, dict):
        items = value.values() if isinstance(value, dict) else value
        return any(shares_memory(item, array) for item in items)
    mine, theirs = (x.memory if isinstance(x, Tracer) else x for x in (value, array))
    if isinstance(mine, np.ndarray) and isinstance(theirs, np.ndarray):
        return np.may_share_memory(mine, theirs)
    if mine is theirs:
        return True
    if hasattr(value, "after"):  # a variable that an edge loop carries
        return shares_memory(value.initial, array)
    return hasattr(value, "conditions") and shares_memory(value.value, array)
