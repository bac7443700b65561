"""Data-dependent branches. Both sides are traced, and their results are merged with a select."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from gdsl.errors import CompileError
from gdsl.frontend.arrays.aliasing import memory_of, unshared
from gdsl.frontend.arrays.arithmetic import where
from gdsl.frontend.arrays.context import current
from gdsl.frontend.arrays.tracer import Tracer, as_tracer, is_numeric
from gdsl.frontend.language import handles
from gdsl.frontend.language.sequences import Edges, guarded, varies
from gdsl.frontend.program import trees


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
    first, second = map(current().host.contents, (first, second))
    lists = isinstance(first, list) and isinstance(second, list)
    if lists and (varies(first) or varies(second) or len(first) != len(second)):
        both = (first, condition), (second, ~condition)
        return Edges([guarded(item, [taken]) for items, taken in both for item in items[:]])
    if type(first) is type(second):
        is_handle = isinstance(first, handles.Handle) and first.graph is second.graph
        if is_handle and first.space.root is second.space.root:
            return handles.chosen(condition, first, second)
        if isinstance(first, tuple | list) and len(first) == len(second):
            parts = [select(condition, a, b, name) for a, b in zip(first[:], second[:])]
            broken = next((part for part in parts if isinstance(part, Unusable)), None)
            return broken or trees.like(first, parts)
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
