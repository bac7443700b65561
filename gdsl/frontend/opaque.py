"""Code that Python has to run itself: library functions, and functions with no source.

We cannot see what such code reads, so everything that it can reach is guarded by value. A function
with no source gets traced stand-ins for its globals, and can loop over edges in generator
expressions, which are the one form whose every step we drive.
"""

from __future__ import annotations

import builtins
import functools
import inspect
import pickle
import sys
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from gdsl.errors import CompileError
from gdsl.frontend.context import current
from gdsl.frontend.definitions import is_library, nested_code
from gdsl.frontend.outside import BY_VALUE, Outside
from gdsl.frontend.recorder import Source
from gdsl.frontend.sequences import Each, guarded
from gdsl.frontend.state import State
from gdsl.graph.graph import Graph
from gdsl.runtime.binding import same_contents

_MOST_WATCHED = 20_000
_MOST_ITEMS = 100_000
_WRAPPED = ("__wrapped__", "pyfunc")  # where a library's wrapper keeps the user's function


def drain(iterable: Iterable[Any]) -> list[Any]:
    control = current().control
    depth, items = len(control), []
    for value in iterable:
        items.append(guarded(value, control[depth:]))
        if len(items) > _MOST_ITEMS:
            raise CompileError(
                f"This loop has over {_MOST_ITEMS:,} turns, and a compiled function unrolls them.",
                "Loop outside the function, or work on whole arrays.",
            )
    return items


def iterate_natively(items: list[Any]) -> Iterator[Any]:
    frame: Any = sys._getframe(1)
    while frame.f_code.co_name == "<genexpr>":
        frame = frame.f_back
    if frame.f_code is not drain.__code__:
        raise CompileError(
            "gdsl cannot read the source of this loop over edges.",
            "Define the function in a file or a notebook cell, or write the loop as a generator "
            "expression: `sum(x[e.src] for e in v.in_edges)`.",
        )
    yield from _unfolded(items)


def _unfolded(items: list[Any]) -> Iterator[Any]:
    for item in items:
        if isinstance(item, Each):
            with item.entered() as value:
                yield from _unfolded([value])
        else:
            yield item


class _Module:
    """A library whose functions go through the interpreter, so that `math.sqrt` takes a row."""

    def __init__(self, module: types.ModuleType) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        return _for_native_code(getattr(self._module, name))


def _for_native_code(value: Any) -> Any:
    if isinstance(value, types.ModuleType) and is_library(value):
        return _Module(value)
    routines = (types.FunctionType, types.BuiltinFunctionType, types.MethodType, type(np.sum))
    if isinstance(value, routines):
        return functools.partial(current().interpreter.call_with, value)
    watch(current().interpreter.outside, value)
    return value


_SUBSTITUTED = """sum len min max abs pow round any all zip enumerate map filter list tuple reversed
    sorted print"""


def with_stand_ins(outside: Outside, function: types.FunctionType) -> types.FunctionType:
    source, code = outside.source_of(function), function.__code__
    names = {name for part in nested_code(code) for name in part.co_names}
    call = current().interpreter.call_with
    # For `isinstance`, `list` and `tuple` have to stay types.
    kept = ("list", "tuple") if "isinstance" in names else ()
    replaced = vars(builtins) | {
        name: functools.partial(call, getattr(builtins, name))
        for name in _SUBSTITUTED.split()
        if name not in kept
    }
    namespace = {"__builtins__": replaced, "__name__": function.__globals__.get("__name__")}
    for name in sorted(names & function.__globals__.keys()):
        value = outside.global_(function, name)
        if isinstance(value, types.ModuleType) and not is_library(value):
            for attribute in sorted(names & vars(value).keys()):
                _Watcher(outside).visit(f"{outside.source_of(value)}.{attribute}", name)
        namespace[name] = _for_native_code(value)
    cells = tuple(
        types.CellType(
            _for_native_code(outside.admit(f"{source}.__closure__[{i}].cell_contents", name))
        )
        for i, name in enumerate(code.co_freevars)
    )
    copy = types.FunctionType(code, namespace, function.__name__, None, cells)
    copy.__defaults__ = outside.admit(f"{source}.__defaults__", "a default")
    copy.__kwdefaults__ = outside.contents(outside.admit(f"{source}.__kwdefaults__", "a default"))
    return copy


def watch(outside: Outside, value: Any) -> None:
    """Guard all that can be reached from `value`, if it comes from outside."""
    if origin := outside.origins.get(id(value)):
        _Watcher(outside).visit(origin.source, origin.name)
    elif type(value) in (list, tuple, dict):
        for item in value.values() if isinstance(value, dict) else value:
            watch(outside, item)


def _is_foreign(kind: type) -> bool:
    return is_library(kind) and not kind.__module__.startswith(("gdsl", "types"))


def _state_of(value: Any) -> bytes | None:
    try:
        return pickle.dumps(dict(value) if isinstance(value, Mapping) else value)
    except Exception:  # then its identity is all that there is to go by
        return None


class _Watcher:
    def __init__(self, outside: Outside) -> None:
        self._outside, self._recorder = outside, outside.recorder

    def visit(self, expression: Source, name: str) -> None:
        pending = [(expression, name)]
        while pending:
            expression, name = pending.pop()
            source = expression if expression.isidentifier() else self._recorder.let(expression)
            pending += [(part, f"{name}{step}") for part, step in self._guard(source, name)]
            if len(self._outside.watched) > _MOST_WATCHED:
                raise CompileError(
                    f"`{name}` is too large to watch for changes.", "Pass its arrays as arguments."
                )

    def _guard(self, source: Source, name: str) -> list[tuple[str, str]]:
        """Guard one value, and list its parts."""
        outside, recorder = self._outside, self._recorder
        value, hold = recorder.value(source), recorder.hold
        if isinstance(value, np.ndarray):
            recorder.require(f"{hold(same_contents)}({source}, {hold(value.copy())})", name)
            return []
        if isinstance(value, Graph):
            recorder.require(f"{source} is {hold(value)}", name)
            return []
        if isinstance(value, (int, float, np.number, *BY_VALUE)):
            recorder.pin(source, name)
            return []
        outside.admit(source, name)
        if isinstance(value, State) or id(value) in outside.watched:
            return []
        outside.watched[id(value)] = value
        if isinstance(value, list | tuple | set | dict):
            outside.contents(value)
            keys = (
                value if isinstance(value, dict) else range(len(value) * (type(value) is not set))
            )
            return [(f"{source}[{hold(key)}]", f"[{key!r}]") for key in keys]
        if isinstance(value, types.MethodType):
            return [(f"{source}.__self__", ""), (f"{source}.__func__", "")]
        if isinstance(value, types.FunctionType):
            return [] if is_library(value) else self._reach(source, value)
        if isinstance(value, functools.partial):
            return [(f"{source}.{part}", "") for part in ("func", "args", "keywords")]
        if isinstance(value, types.ModuleType) or (isinstance(value, type) and is_library(value)):
            return []
        if not isinstance(value, type) and _is_foreign(type(value)):
            # Its state may lie in C, where only pickling can see it.
            same = f"{hold(_state_of)}({source}) == {hold(_state_of(value))}"
            recorder.require(f"{source} is {hold(value)} and {same}", name)
            return [(f"{source}.{field}", "") for field in _WRAPPED if hasattr(value, field)]
        kinds = value.__mro__ if isinstance(value, type) else type(value).__mro__
        fields = [
            *getattr(value, "__dict__", ()),
            *(n for k in kinds if not is_library(k) for n in vars(k)),
        ]
        wanted = (
            n
            for n in dict.fromkeys(fields)
            if not n.startswith(("__", "_abc")) or inspect.isfunction(getattr(kinds[0], n, None))
        )
        plain = (n for n in wanted if not isinstance(getattr(kinds[0], n, None), property))
        return [(f"getattr({source}, {field!r}, None)", f".{field}") for field in plain]

    @staticmethod
    def _reach(source: Source, function: types.FunctionType) -> list[tuple[str, str]]:
        names = {name for part in nested_code(function.__code__) for name in part.co_names}
        cells = range(len(function.__closure__ or ()))
        parts = [f"{source}.__closure__[{i}].cell_contents" for i in cells]
        for name in sorted(names & function.__globals__.keys()):
            parts.append(found := f"{source}.__globals__[{name!r}]")
            if isinstance(
                module := function.__globals__[name], types.ModuleType
            ) and not is_library(module):
                parts += [
                    f"{found}.{attribute}" for attribute in sorted(names & vars(module).keys())
                ]
        return [(part, "") for part in (*parts, f"{source}.__defaults__")]
