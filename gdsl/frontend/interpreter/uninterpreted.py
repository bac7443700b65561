"""Code that Python has to run itself: library functions, and functions with no source.

We cannot see what such code reads, so everything that it can reach is guarded by value. A function
with no source gets traced stand-ins for its globals, and can loop over edges in generator
expressions, which are the one form whose every step we drive.
"""

from __future__ import annotations

import builtins
import functools
import inspect
import sys
import types
from collections.abc import Iterator
from typing import Any

import numpy as np

from gdsl.errors import CompileError
from gdsl.frontend.arrays import text
from gdsl.frontend.arrays.state import State
from gdsl.frontend.interpreter.captures import BY_VALUE, Captures
from gdsl.frontend.interpreter.run import running
from gdsl.frontend.interpreter.snapshots import snapshot
from gdsl.frontend.language.definitions import is_library, nested_code
from gdsl.frontend.program.recorder import Source
from gdsl.graph.graph import Graph
from gdsl.runtime.binding import same_contents

_MOST_WATCHED = 20_000
_WRAPPED = ("__wrapped__", "pyfunc")  # where a library's wrapper keeps the user's function
_WRITTEN_IN_C = 1 << 8


class _Module:
    """A library whose functions go through the interpreter, so that `math.sqrt` takes a row."""

    def __init__(self, module: types.ModuleType) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        return _for_native_code(running().attribute(self._module, name))


def _for_native_code(value: Any) -> Any:
    if isinstance(value, types.ModuleType) and is_library(value):
        return _Module(value)
    routines = (types.FunctionType, types.BuiltinFunctionType, types.MethodType, type(np.sum))
    if isinstance(value, routines):
        return functools.partial(running().call_with, value)
    watch(running().captures, value)
    return value


_SUBSTITUTED = """sum len min max abs pow round any all zip enumerate map filter list tuple reversed
    sorted print isinstance hasattr getattr id open"""
_SHOWING = {"print", "warn", "debug", "info", "warning", "error"}


def with_stand_ins(captures: Captures, function: types.FunctionType) -> types.FunctionType:
    source, code = captures.source_of(function), function.__code__
    names = {name for part in nested_code(code) for name in part.co_names}
    call = running().call_with
    # For `isinstance`, `list` and `tuple` have to stay types.
    kept = ("list", "tuple") if "isinstance" in names else ()
    replaced = vars(builtins) | {
        name: functools.partial(call, getattr(builtins, name))
        for name in _SUBSTITUTED.split()
        if name not in kept
    }

    def imported(name: str, _: Any = None, __: Any = None, parts: Any = (), level: int = 0) -> Any:
        module = captures.imported(name, function.__globals__, parts, level)
        return _guarded_module(captures, module, names)

    replaced |= {"__import__": imported, "type": _Type}
    shows = bool(names & _SHOWING) or any(name.endswith(("Error", "Exception")) for name in names)
    namespace: dict[str, Any] = {"__builtins__": replaced, text.SHOWS_TEXT: shows}
    namespace |= {name: function.__globals__.get(name) for name in ("__name__", "__package__")}
    for name in sorted(names & function.__globals__.keys()):
        value = captures.global_(function, name)
        namespace[name] = _guarded_module(captures, value, names)
    cells = tuple(
        types.CellType(
            _guarded_module(
                captures, captures.admit(f"{source}.__closure__[{i}].cell_contents", name), names
            )
        )
        for i, name in enumerate(code.co_freevars)
    )
    copy = types.FunctionType(code, namespace, function.__name__, None, cells)
    copy.__defaults__ = captures.admit(f"{source}.__defaults__", "a default")
    copy.__kwdefaults__ = captures.contents(captures.admit(f"{source}.__kwdefaults__", "a default"))
    return copy


def _guarded_module(captures: Captures, value: Any, names: set[str]) -> Any:
    """As `_for_native_code`. Of a module of the user's, those of `names` are guarded."""
    if isinstance(value, types.ModuleType) and not is_library(value):
        for part in _parts_of_module(captures.source_of(value), value, names):
            _Watcher(captures).visit(part, value.__name__)
    return _for_native_code(value)


def _parts_of_module(
    source: Source, module: Any, names: set[str], path: tuple[Any, ...] = ()
) -> Iterator[str]:
    if isinstance(module, types.ModuleType) and not is_library(module) and module not in path:
        for name in sorted(names & vars(module).keys()):
            yield (part := f"{source}.{name}")
            yield from _parts_of_module(part, vars(module)[name], names, (*path, module))


class _TypeOfValue(type):
    def __call__(cls, *args: Any) -> Any:
        return running().call_with(type, *args)

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, type)

    def __subclasscheck__(cls, kind: type) -> bool:
        return issubclass(kind, type)


class _Type(metaclass=_TypeOfValue):
    """`type`, for a function with no source."""


def watch(captures: Captures, value: Any) -> None:
    """Guard all that can be reached from `value` and comes from outside."""
    pending, seen = [value], set()
    while pending:
        if id(value := pending.pop()) in seen:
            continue
        seen.add(id(value))
        if origin := captures.origins.get(id(value)):
            _Watcher(captures).visit(origin.source, origin.name)
        elif isinstance(value, list | tuple | dict):
            pending += value.values() if isinstance(value, dict) else value[:]
        elif not is_library(kind := type(value)) and not isinstance(value, BY_VALUE):
            # It was made in the trace, but its class was not.
            _Watcher(captures).visit(captures.source_of(kind), kind.__name__)
            pending += getattr(value, "__dict__", {}).values()


def by_value(captures: Captures, source: Source, name: str) -> Any:
    """As `admit`, but numbers and arrays stay what they are, and are compared at each call."""
    value = captures.recorder.value(source)
    if isinstance(value, int | float | np.number | np.ndarray):
        captures.recorder.require(f"type({source}) is {captures.recorder.hold(type(value))}", name)
        _Watcher(captures).visit(source, name)
        return value
    if type(value) is tuple:
        captures.recorder.require(f"len({source}) == {len(value)}", name)
        parts = (captures.recorder.let(f"{source}[{i}]") for i in range(len(value)))
        return tuple(by_value(captures, part, name) for part in parts)
    return captures.admit(source, name)


def _is_foreign(kind: type) -> bool:
    """Whether a library keeps the state of such an object, or a part of it."""
    if is_library(kind):
        return not kind.__module__.startswith(("gdsl", "types"))
    return any(base.__flags__ & _WRITTEN_IN_C and base is not object for base in kind.__mro__)


class _Watcher:
    def __init__(self, captures: Captures) -> None:
        self._captures, self._recorder = captures, captures.recorder

    def visit(self, expression: Source, name: str) -> None:
        pending = [(expression, name)]
        while pending:
            expression, name = pending.pop()
            source = expression if expression.isidentifier() else self._recorder.let(expression)
            pending += [(part, f"{name}{step}") for part, step in self._guard(source, name)]
            if len(self._captures.watched) > _MOST_WATCHED:
                raise CompileError(
                    f"`{name}` is too large to watch for changes.", "Pass its arrays as arguments."
                )

    def _guard(self, source: Source, name: str) -> list[tuple[str, str]]:
        """Guard one value, and list its parts."""
        captures, recorder = self._captures, self._recorder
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
        captures.admit(source, name)
        if isinstance(value, State) or id(value) in captures.watched:
            return []
        captures.watched[id(value)] = value
        captures.tell_apart(value)
        if isinstance(value, list | tuple | set | dict):
            captures.contents(value)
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
        if isinstance(value, property):
            return [(f"{source}.fget", "")]
        parts = []
        if not isinstance(value, type) and _is_foreign(type(value)):
            parts = self._guard_state(source, value, name)
            if is_library(type(value)):
                return parts
        if hasattr(value, "__dict__") and not isinstance(value, type):
            recorder.require(f"len({source}.__dict__) == {len(vars(value))}", name)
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
        for field in wanted:
            if isinstance(found := getattr(kinds[0], field, None), property):
                parts.append((hold(found), f".{field}"))
            else:
                parts.append((f"getattr({source}, {field!r}, None)", f".{field}"))
        return parts

    def _guard_state(self, source: Source, value: Any, name: str) -> list[tuple[str, str]]:
        hold, functions = self._recorder.hold, list[types.FunctionType]()
        state = snapshot(value, functions)
        if state is None or type(value).__eq__ is object.__eq__:
            self._recorder.require(f"{source} is {hold(value)}", name)
        if state is None:
            self._captures.unseen.add(id(value))
        else:
            self._recorder.require(f"{hold(snapshot)}({source}) == {hold(state)}", name)
        wrapped = [f"{source}.{field}" for field in _WRAPPED if hasattr(value, field)]
        return [(part, "") for part in (*wrapped, *map(hold, functions))]

    def _reach(self, source: Source, function: types.FunctionType) -> list[tuple[str, str]]:
        names = {name for part in nested_code(function.__code__) for name in part.co_names}
        found = {
            f"{source}.__closure__[{i}].cell_contents": cell.cell_contents
            for i, cell in enumerate(function.__closure__ or ())
        }
        for name in sorted(names & function.__globals__.keys()):
            found[f"{source}.__globals__[{name!r}]"] = function.__globals__[name]
        for name in sorted(names & sys.modules.keys()):  # which it may import
            found[f"{self._recorder.hold(sys.modules)}[{name!r}]"] = sys.modules[name]
        inner = (x for part, value in found.items() for x in _parts_of_module(part, value, names))
        defaults = f"{source}.__defaults__", f"{source}.__kwdefaults__"
        return [(part, "") for part in (*found, *inner, *defaults)]
