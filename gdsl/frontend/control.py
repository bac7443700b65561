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
from gdsl.frontend.sequences import Edges, guarded, varies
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
    if type(first) is not type(second):
        first, second = map(handles.as_id, (first, second))
    if is_numeric(first) and is_numeric(second):
        # Either may have been changed in place, but only on the other's path.
        sides = unshared(first), unshared(second)
        a, b = map(as_tracer, sides)
        if a.example_shape != b.example_shape and a.ndim and b.ndim:
            return unusable(
                f"{name} has shape {a.example_shape} on one side of a branch on data, and "
                f"{b.example_shape} on the other.",
                "Give both sides one shape.",
            )
        chosen, dead = where(condition, *sides), current().effects.overwritten
        shared = (part for x in (first, second) for part in memory_of(x) if id(part) not in dead)
        chosen.memory += tuple(shared) if chosen.ndim else ()
        chosen.argument = a.argument or b.argument
        chosen.chosen_from = first, second
        return chosen
    first, second = map(current().interpreter.outside.contents, (first, second))
    lists = isinstance(first, list) and isinstance(second, list)
    if lists and (varies(first) or varies(second) or len(first) != len(second)):
        both = (first, condition), (second, ~condition)
        return Edges([guarded(item, [taken]) for items, taken in both for item in items[:]])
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
            if mine is not theirs:
                current().effects.made(variables[name])
    return variables


_UNSET = object()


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
