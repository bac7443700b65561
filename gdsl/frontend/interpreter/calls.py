"""Runs the user's Python on traced values.

Python cannot overload `if`, `for` or a global's name, so functions are interpreted from their
syntax trees. That also gives every value the user's name and line, and shows exactly what a trace
read from outside. This file holds calls, attributes and containers; `statements` holds the syntax.
"""

from __future__ import annotations

import abc
import ast
import functools
import inspect
import itertools
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import numpy as np

import gdsl.frontend.interpreter.builtin_api
import gdsl.frontend.interpreter.sorts_and_pairs  # noqa: F401  (they register the handlers)
from gdsl.errors import CompileError
from gdsl.frontend.arrays import shaping, text
from gdsl.frontend.arrays.arithmetic import as_bool, shapes_differ
from gdsl.frontend.arrays.effects import CHANGING_METHODS
from gdsl.frontend.arrays.numbers import Number
from gdsl.frontend.arrays.precision import as_asked
from gdsl.frontend.arrays.scopes import Scope
from gdsl.frontend.arrays.state import OWN_ATTRIBUTES, State
from gdsl.frontend.arrays.tracer import Tracer, as_tracer
from gdsl.frontend.interpreter import (
    attributes,
    catching,
    lookups,
    python_api,
    python_types,
    uninterpreted,
)
from gdsl.frontend.interpreter.captures import CONTAINERS
from gdsl.frontend.interpreter.frames import Choice, Closure, Frame, Generator
from gdsl.frontend.interpreter.run import Run
from gdsl.frontend.interpreter.statements import Statements
from gdsl.frontend.language import edge_reductions, ordering, sequences
from gdsl.frontend.language.definitions import (
    definition_of,
    is_generator,
    is_interpreted,
    is_library,
    signature_of,
)
from gdsl.frontend.language.edge_arrays import EdgeArray
from gdsl.frontend.language.handles import Handle, TracedGraph
from gdsl.frontend.language.sequences import Each, Edges, EdgeTuple, Position, varies
from gdsl.frontend.program import adapters
from gdsl.ir.leaves import CONSTANT, constant_array

_DEEPEST_CALL = 40
_SEARCHING = ("get", "pop", "setdefault", "index", "count", "remove", "add", "discard")


class Traceable(abc.ABC):
    """A callable with its own implementation for use during tracing."""

    @abc.abstractmethod
    def in_trace(self, run: Interpreter, args: Sequence[Any], keywords: dict[str, Any]) -> Any: ...


class Interpreter(Run):
    def call(self, function: Any, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
        if isinstance(function, types.MethodType) and _is_ours_to_run(function.__func__):
            return self.call(function.__func__, [function.__self__, *args], keywords)
        if isinstance(function, Choice):
            return function(*args, **keywords)
        if isinstance(function, Traceable):
            return function.in_trace(self, args, keywords)
        if isinstance(function, Closure):
            outer = function.frame
            frame = Frame(
                outer.function, outer.file, function.__name__, len(self.trace.control), outer
            )
            return self._run(function.node, frame, args, keywords, function.defaults.__getitem__)
        if isinstance(function, types.FunctionType) and _is_ours_to_run(function):
            return self._call_function(function, args, keywords)
        if isinstance(function, functools.partial):
            inner, first, named = (
                self.attribute(function, n) for n in ("func", "args", "keywords")
            )
            return self.call(inner, [*first, *args], self.plain(named) | keywords)
        if _is_ours_to_run(inspect.getattr_static(type(function), "__call__", None)):
            return self.call(self.attribute(function, "__call__"), args, keywords)
        if type(function) is type and _is_ours_to_run(inspect.getattr_static(function, "__init__")):
            made = self.made(cast(Any, function).__new__(function))
            self.call(self.attribute(function, "__init__"), [made, *args], keywords)
            return made
        is_pytorchs = _is_pytorchs(function) and self.is_traced([*args, keywords], numbers=False)
        if is_pytorchs and (spelling := adapters.tensors.spelling_of(function)):
            self.trace.differentiates = True  # the literal run has no tensors to give it
            return self.call(spelling[0], [*spelling[1:], *args], keywords)
        owner = getattr(function, "__self__", None)
        if method := lookups.method_for(owner, getattr(function, "__name__", ""), args):
            return method(self, owner, *args, **keywords)
        if isinstance(owner, (*CONTAINERS, np.ndarray)):
            return self._call_method(owner, function.__name__, args, keywords)
        return self.made(python_api.call(self, function, args, keywords))

    def _call_function(self, function: Any, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
        source = self.captures.source_of(function)
        if (definition := definition_of(function)) is None:
            uninterpreted.watch(self.captures, [*args, keywords])
            if self.is_traced([*args, keywords], numbers=False):
                catching.refuse_native_handlers(function.__code__)
            return self.made(
                uninterpreted.with_stand_ins(self.captures, function)(*args, **keywords)
            )

        def default(name: str) -> Any:
            code = function.__code__
            place = code.co_varnames.index(name) - code.co_argcount
            stored = f"__defaults__[{place}]" if place < 0 else f"__kwdefaults__[{name!r}]"
            return self.captures.admit(f"{source}.{stored}", name)

        frame = Frame(function, definition.file, function.__code__.co_name, len(self.trace.control))
        return self._run(definition.node, frame, args, keywords, default)

    def _run(
        self,
        node: Any,
        frame: Frame,
        args: Sequence[Any],
        keywords: dict[str, Any],
        default: Callable[[str], Any],
    ) -> Any:
        signature = signature_of(node.args)
        try:
            bound = signature.bind(*args, **keywords)
        except TypeError as error:
            raise TypeError(f"{frame.name}(): {error}") from None
        given = set(bound.arguments)
        bound.apply_defaults()
        if node.args.kwarg:
            self.made(bound.arguments[node.args.kwarg.arg])
        for name, value in bound.arguments.items():
            frame.write(
                name,
                default(name) if value is ... and name not in given else value,
            )
        if not is_generator(node):
            return self._run_body(node, frame)

        def run_to_the_end() -> list[Any]:
            frame.depth = len(self.trace.control)
            self._run_body(node, frame)
            return frame.yielded

        return Generator(run_to_the_end)

    def _run_body(self, node: Any, frame: Frame) -> Any:
        if len(self.frames) >= _DEEPEST_CALL:
            raise CompileError(
                f"`{frame.name}` is called {_DEEPEST_CALL} deep.",
                "Recursion must end on a Python value, such as a depth, and not on the data.",
            )
        self.frames.append(frame)
        try:
            body = Statements(self, frame)
            return (
                body.value(node.body)
                if isinstance(node, ast.Lambda)
                else body.function_body(node.body)
            )
        finally:
            self.frames.pop()

    def _call_method(
        self, owner: Any, name: str, args: Sequence[Any], keywords: dict[str, Any]
    ) -> Any:
        if isinstance(owner, list) and name in ("append", "extend"):
            return self._extend(owner, list(args) if name == "append" else self.items(*args))
        if name in CHANGING_METHODS:
            self.before_change(owner)
        elif isinstance(owner, np.ndarray) and self.is_traced([*args, keywords]):
            return getattr(as_tracer(owner), name)(*args, **keywords)
        if varies(owner) and name == "sort":
            owner[:] = self.call_with(sorted, owner, *args, **keywords)[:]
            return None
        if varies(owner) and name != "copy":
            raise _needs_fixed_length(f"`{name}`")
        if isinstance(owner, np.ndarray):
            args, keywords = self.for_native([list(args), keywords])
        elif name in _SEARCHING:
            args = [*map(self.compared, args[:1]), *args[1:]]
        elif name != "insert":  # which keeps the very object
            args = list(map(self.plain, args))
        if name in ("index", "count", "remove", "sort"):
            searched = self.compared(owner)  # which guards all that the search reads
            owner = owner if name in CHANGING_METHODS else searched
        keywords = self.with_key(keywords) if name == "sort" else keywords
        result = getattr(self.plain(owner), name)(*args, **keywords)
        if isinstance(owner, np.ndarray) and result is not owner:
            result = as_asked(result, owner, *args, *keywords.values())
        return self.made(result)

    def _extend(self, target: list[Any], items: list[Any]) -> None:
        if id(target) in self.captures.origins:
            for item in items:
                self.captures.append(target, item)
        else:
            self.trace.effects.use_list(target, "append")
            control = self.trace.effects.control_since(target)
            if any(isinstance(entry, Scope) and entry.parent is None for entry in control):
                self.before_change(target)  # it is not this vertex's own list
            target += [sequences.guarded(item, control) for item in items]

    def attribute(self, owner: Any, name: str, is_optional: bool = False) -> Any:
        is_optional = is_optional or bool(self.catchers)
        if isinstance(owner, python_types.STAND_INS):
            return attributes.of_stand_in(owner, name, is_optional)
        if isinstance(owner, State) and not attributes.is_set_on(owner, name):
            return attributes.of_state(owner, name, is_optional)
        if isinstance(owner, super):
            return self._inherited(owner, name)
        if isinstance(owner, types.ModuleType) and is_library(owner):
            return self.captures.of_library(owner, name, python_types.in_users_code())
        if isinstance(owner, types.ModuleType | type) and not is_library(owner):
            self.captures.source_of(owner)  # however the function came by it
        found = inspect.getattr_static(type(owner), name, None)
        if isinstance(found, property) and _is_ours_to_run(found.fget):
            return self.call_with(found.fget, owner)
        if id(owner) in self.captures.origins and not (isinstance(owner, CONTAINERS) and found):
            return self.captures.attribute(owner, name)
        inherited = found is not None and name not in getattr(owner, "__dict__", (name,))
        if inherited and not hasattr(found, "__get__") and not is_library(type(owner)):
            return self.captures.admit(f"{self.captures.source_of(type(owner))}.{name}", name)
        return getattr(owner, name)

    def _inherited(self, parent: Any, name: str) -> Any:
        classes, owner = parent.__self_class__.__mro__, parent.__self__
        later = classes[classes.index(parent.__thisclass__) + 1 :]
        home = next((kind for kind in later if name in vars(kind)), object)
        if is_library(home):
            return getattr(parent, name)
        found = self.captures.admit(f"vars({self.captures.source_of(home)})[{name!r}]", name)
        if isinstance(found, property):
            return self.call_with(found.fget, owner)
        return found.__get__(owner, type(owner)) if hasattr(type(found), "__get__") else found

    def set_attribute(self, owner: Any, name: str, value: Any) -> None:
        found = inspect.getattr_static(type(owner), name, None)
        if isinstance(found, property) and _is_ours_to_run(found.fset):
            self.call_with(found.fset, owner, value)
        elif isinstance(owner, State) and name in OWN_ATTRIBUTES:
            setattr(owner, name, value)
        elif id(owner) in self.captures.origins:
            self.captures.write(owner, name, value)
        else:
            self.before_change(owner)
            setattr(owner, name, value)

    def subscript(self, owner: Any, key: Any) -> Any:
        if method := self.special(owner, "__getitem__"):
            return self.call_with(method, key)
        if isinstance(owner, dict):
            return self._item(owner, key)
        key = tuple(map(self.plain, key)) if type(key) is tuple else self.plain(key)
        if isinstance(owner, Tracer | State) and any(
            map(varies, key if type(key) is tuple else [key])
        ):
            raise CompileError(
                "An array is indexed by a list with an item for each edge.",
                "Index it for one edge at a time: `np.stack([x[e.src] for e in v.in_edges])`.",
            )
        if owner is np.r_ and self.is_traced(key, numbers=False):
            parts = map(as_tracer, key if isinstance(key, tuple) else [key])
            return shaping.concatenate([part if part.ndim else part[None] for part in parts])
        owner = self.plain(owner)
        if ordering.is_sorted(owner) and not isinstance(key, Position):
            if not isinstance(key, slice):
                catching.may_raise("A subscript", "Test the list's length first.", IndexError)
            return self.made(ordering.at(self.items(owner), key))
        if varies(owner) or isinstance(key, Position):
            return sequences.at_position(self.items(owner), key)
        if (
            isinstance(owner, list | tuple)
            and isinstance(key, Tracer)
            and all(map(callable, owner))
        ):
            return Choice(owner, key)
        if isinstance(owner, list | tuple | np.ndarray) and self.is_traced(key, numbers=False):
            if not isinstance(owner, np.ndarray) and isinstance(key, Tracer) and not key.scope:
                return owner[key]
            owner = as_tracer(owner)
        if isinstance(owner, np.ndarray):
            key = self.for_native(key)
        if isinstance(owner, Tracer) and owner.python_type is not list:
            keys = key if isinstance(key, tuple) else [key]
            keeps_array = np.asarray if any(k is Ellipsis for k in keys) else None
            found = python_types.from_numpy(owner[key], [owner], keeps_array)
        else:
            found = owner[key]
        return self.made(found) if isinstance(key, slice) else found

    def _item(self, mapping: dict[Any, Any], key: Any) -> Any:
        if lookups.is_data(key):
            return lookups.in_dict(self, mapping, key)
        if id(mapping) not in self.captures.origins:
            return mapping[self.hashed(key)]
        return self.captures.item(mapping, self.hashed(key))

    def set_item(self, owner: Any, key: Any, value: Any) -> None:
        if isinstance(owner, dict) and id(owner) in self.captures.origins:
            self.captures.write(owner, self.hashed(key), value, is_item=True)
            return
        self.before_change(owner)
        if varies(owner):
            raise _needs_fixed_length("Setting an item")
        owner[self.hashed(key) if isinstance(owner, dict) else self.plain(key)] = value

    def special(self, owner: Any, name: str) -> Any:
        """The method, if it is one to interpret."""
        found = inspect.getattr_static(type(owner), name, None)
        return self.attribute(owner, name) if _is_ours_to_run(found) else None

    def plain(self, value: Any) -> Any:
        """`value` as an operand."""
        if isinstance(value, State):
            return value.value
        if isinstance(value, str):
            text.require_known(value)
        if isinstance(value, list):
            self.trace.effects.use_list(value, "read")
        if isinstance(value, CONTAINERS):
            return self.captures.contents(value)
        is_users = not is_library(type(value)) and not isinstance(value, tuple)
        if id(value) in self.captures.origins or is_users:
            uninterpreted.watch(self.captures, value)
        return value

    def compared(self, value: Any) -> Any:
        """`value` for Python to compare or to hash, with all that this reads guarded."""
        if isinstance(value, TracedGraph):
            recorder = self.trace.recorder
            graph = recorder.value(value.source)
            recorder.require(f"{value.source} is {recorder.hold(graph)}", value.name)
            return graph
        by_identity = type(value).__eq__ is object.__eq__ or isinstance(value, State)
        if by_identity and id(value) in self.captures.origins:
            self.captures.tell_apart(value)
        if by_identity or isinstance(value, Number):
            return value
        value = self.plain(value)
        if isinstance(value, list | tuple) and not varies(value):
            parts = [self.compared(part) for part in value[:]]
            return type(value)(parts) if type(value) in (list, tuple) else value
        if isinstance(value, dict):
            items = {self.compared(key): self.compared(part) for key, part in value.items()}
            return items if type(value) is dict else value
        return value

    def with_key(self, keywords: dict[str, Any]) -> dict[str, Any]:
        """For a function such as `sorted`, which compares what its `key` gives."""
        if not callable(key := keywords.get("key")):
            return keywords
        return keywords | {"key": lambda item: self.compared(self.call_with(key, item))}

    def hashed(self, key: Any) -> Any:
        """`key` as a dict or a set may keep it."""
        if type(key) is tuple:
            return tuple(map(self.hashed, key))
        if isinstance(key, Tracer):
            return key.as_key()
        return key.pinned() if isinstance(key, Number) else self.compared(key)

    def for_native(self, value: Any, keep_numbers: bool = False, is_shown: bool = False) -> Any:
        """`value` for code that Python runs itself. What `is_shown` may be text made from data."""
        if isinstance(value, Number):
            return value if keep_numbers else value.pinned()
        if isinstance(value, str) and is_shown:
            return value
        if isinstance(value, Generator):
            value = value.take()
        if isinstance(value, types.FunctionType | types.MethodType) and _is_ours_to_run(
            getattr(value, "__func__", value)
        ):
            return functools.partial(self.call_with, value)
        value = self.plain(value)
        convert = functools.partial(self.for_native, keep_numbers=keep_numbers, is_shown=is_shown)
        if type(value) in (list, tuple, Edges, EdgeTuple):
            return type(value)(list(map(convert, value[:])))
        if isinstance(value, slice):
            return slice(*map(convert, (value.start, value.stop, value.step)))
        return {key: convert(item) for key, item in value.items()} if type(value) is dict else value

    def is_traced(self, value: Any, numbers: bool = True) -> bool:
        if type(value) in (list, tuple, dict, Edges, EdgeTuple):
            items = value.values() if isinstance(value, dict) else value[:]
            return any(self.is_traced(item, numbers) for item in items)
        traced = (Tracer, State, Handle, Each, TracedGraph, Position)
        return isinstance(value, traced) or (numbers and isinstance(value, Number))

    def truth(self, value: Any) -> Any:
        """A bool, or a traced one."""
        if method := self.special(value, "__bool__") or self.special(value, "__len__"):
            return self.truth(self.call_with(method))
        always = not hasattr(type(value), "__len__") and not hasattr(type(value), "__bool__")
        if always and not isinstance(value, python_types.STAND_INS):
            return True
        if isinstance(value, str):  # it may be made from data
            return bool(value)
        value = self.plain(value)
        if varies(value):
            value = edge_reductions.count(self.items(value)) > 0
        if hasattr(value, "advice"):
            as_tracer(value)
        if not isinstance(value, Tracer):
            return bool(value)
        if value.rows or value.node.size != 1:
            if value.example_shape.count(1) != value.ndim:
                advice = "Use `.any()` or `.all()`, or `np.where` to choose element by element."
                raise shapes_differ("branch on", [value], advice)
            value = value.like(value.whole())
        if value.node.op is CONSTANT:
            return bool(constant_array(value.node).item())
        return as_bool(value.reshape(()))

    def items(self, value: Any) -> list[Any]:
        """What iterating gives. An `Each` among them stands for a number that the data decides."""
        if method := self.special(value, "__iter__"):
            return self.items(self.call_with(method))
        if isinstance(value, Generator):
            return value.take()
        if isinstance(value, Iterator) and id(value) in self.captures.origins:
            self.before_change(value)
        if isinstance(value := self.plain(value), EdgeArray):
            return value.listed()
        if isinstance(value, itertools.groupby):  # each group ends when the next is read
            return [(key, Generator(list(group).copy)) for key, group in value]
        if isinstance(value, Handle):
            raise CompileError(
                f"Python cannot loop over or unpack {value.described}.", value.members
            )
        if hasattr(value, "advice"):
            as_tracer(value)
        return list(value[:]) if isinstance(value, list | tuple) else sequences.drain(value)

    def fixed_items(self, value: Any, what: str) -> list[Any]:
        items = self.items(value)
        if varies(items):
            raise _needs_fixed_length(what)
        return items


def _is_ours_to_run(function: Any) -> bool:
    if isinstance(function, types.FunctionType):
        return is_interpreted(function) and not python_api.is_handled(function)
    return isinstance(function, Traceable | Closure)


def _is_pytorchs(function: Any) -> bool:
    owners = function, *type(function).__mro__
    return any(str(getattr(x, "__module__", "")).partition(".")[0] == "torch" for x in owners)


def _needs_fixed_length(what: str) -> CompileError:
    return CompileError(
        f"{what} needs a fixed number of items, but this list has one for each edge.",
        "Reduce it with `sum`, `gdsl.mean`, `gdsl.max` or `gdsl.softmax`, or loop over it.",
    )
