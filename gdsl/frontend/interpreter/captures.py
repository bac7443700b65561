"""What a traced function reads from outside: arguments, globals, attributes and items.

An array becomes an input, a number a run-time value, and anything else is guarded. An object is
looked into only as far as the function looks, so a field that it never reads may change freely.
"""

from __future__ import annotations

import builtins
import enum
import inspect
import operator
import sys
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gdsl.errors import CompileError
from gdsl.frontend.arrays import casts, text
from gdsl.frontend.arrays.arithmetic import as_float
from gdsl.frontend.arrays.numbers import Number
from gdsl.frontend.arrays.state import State
from gdsl.frontend.arrays.trace import CAPTURED, GIVEN, Trace
from gdsl.frontend.arrays.tracer import Tracer
from gdsl.frontend.language.definitions import is_interpreted, is_library
from gdsl.frontend.language.handles import TracedGraph
from gdsl.frontend.program import adapters, inputs
from gdsl.frontend.program.recorder import Source
from gdsl.graph.graph import Graph
from gdsl.ir.core import Node
from gdsl.ir.relations import DENSIFY
from gdsl.runtime import foreign

BY_VALUE = (bool, np.bool_, str, bytes, complex, range, frozenset, np.dtype, enum.Enum)
CONTAINERS = (list, dict, set)
_ABSENT = object()


class Origin(NamedTuple):
    value: Any  # kept, so that its id stays its own
    source: Source
    name: str
    firmness: int


class Captures:
    def __init__(self, trace: Trace) -> None:
        self.trace, self.recorder = trace, trace.recorder
        self.origins: dict[int, Origin] = {}
        self.watched: dict[int, Any] = {}  # by `uninterpreted.watch`
        self.unseen: set[int] = set()  # those of them whose state no guard can read
        self.replaced: dict[int, Origin] = {}  # stand-ins that do not tell the object they are for
        self._admitted: dict[Source, Any] = {}
        self._written: dict[tuple[int, Any], Any] = {}
        self._appended: dict[int, list[Any]] = {}
        self._distinct: set[type] = set()
        self._undo: list[Callable[[], Any]] = []

    def admit(self, expression: str, name: str, firmness: int = CAPTURED) -> Any:
        """What the function sees for the value of `expression`."""
        source = expression if expression.isidentifier() else self.recorder.let(expression)
        if source not in self._admitted:
            made = self._admitted[source] = self._stand_in(source, name, firmness)
            if isinstance(made, Tracer) or (isinstance(made, tuple) and made):
                self.replaced[id(made)] = Origin(made, source, name, firmness)
        return self._admitted[source]

    def admit_argument(self, expression: str, name: str) -> Any:
        """As `admit`, but anything that is an array in all but type becomes one."""
        value = self.recorder.value(expression)
        numbers = inputs.is_list_of_numbers(value)
        array_like = hasattr(type(value), "__array__") and not isinstance(
            value, np.ndarray | np.generic | State
        )
        if foreign.is_tensor(value) or not (numbers or array_like):
            return self.admit(expression, name, GIVEN)
        self._require_type(expression, value, name)
        array = self.recorder.call(inputs.array_from, expression, repr(name))
        tracer = self._array(array, name, None if numbers else GIVEN)
        tracer.python_type = type(value)
        self.replaced[id(tracer)] = Origin(tracer, self.recorder.let(expression), name, GIVEN)
        return tracer

    def adopt(self, value: Any) -> Any:
        """A graph or a matrix that was made during the trace, or came through native code."""
        if isinstance(value, Graph) or inputs.is_sparse(value):
            return self.admit(
                self.recorder.hold(value), "graph" if isinstance(value, Graph) else "x"
            )
        return value

    def _stand_in(self, source: Source, name: str, firmness: int) -> Any:
        recorder, value = self.recorder, self.recorder.value(source)
        if value is None or value is Ellipsis or _is_fixed_code(value):
            if not source.startswith("held"):
                recorder.require(f"{source} is {recorder.hold(value)}", name)
            return value
        if (known := self.origins.get(id(value))) and self._admitted.get(known.source) is value:
            self.register(value, source, name)  # the guard of its identity covers its type
            return value
        if isinstance(value, np.ndarray | foreign.ForeignArray):
            return self._array(source, name, firmness)
        if foreign.is_tensor(value):
            return self._tensor(source, name, firmness)
        if isinstance(value, float):  # NumPy's float64 too, as a schedule may give either
            recorder.require(f"isinstance({source}, float)", name)
            return Number(source, name)
        self._require_type(source, value, name)
        if foreign.is_cuda_array(value):
            return self._array(recorder.call(inputs.array_from, source, repr(name)), name, firmness)
        if isinstance(value, BY_VALUE):
            return recorder.pin(source, name)
        if isinstance(value, int | float | np.integer | np.floating):
            return Number(source, name)
        if isinstance(value, Graph):
            return TracedGraph(source, name)
        if inputs.is_sparse(value):
            return self._sparse(source, name, firmness)
        if isinstance(value, tuple):
            items = self._elements(Origin(value, source, name, firmness))
            return value._make(items) if hasattr(value, "_make") else tuple(items)
        if isinstance(value, slice):
            return slice(*self.admit(f"({source}.start, {source}.stop, {source}.step)", name))
        if isinstance(value, types.MethodType):
            owner = self.admit(f"{source}.__self__", name.rpartition(".")[0] or "self", firmness)
            return types.MethodType(self.admit(f"{source}.__func__", name), owner)
        if isinstance(value, types.BuiltinMethodType):
            return getattr(self.admit(f"{source}.__self__", name), value.__name__)
        self.register(value, source, name, firmness)
        return value

    def register(self, value: Any, source: Source, name: str, firmness: int = CAPTURED) -> None:
        if known := self.origins.get(id(value)):
            if known.source != source:
                self.recorder.require(f"{source} is {known.source}", name)
            return
        self.origins[id(value)] = Origin(value, source, name, firmness)
        if isinstance(value, types.FunctionType):
            self.recorder.require(
                f"{source}.__code__ is {self.recorder.hold(value.__code__)}", name
            )
        elif isinstance(value, type | types.ModuleType):
            self.recorder.require(f"{source} is {self.recorder.hold(value)}", name)
        elif isinstance(value, State):
            self.trace.meet_state(value, source, name.removeprefix("self."))

    def _require_type(self, source: Source, value: Any, name: str) -> None:
        self.recorder.require(f"type({source}) is {self.recorder.hold(type(value))}", name)

    def _array(self, source: Source, name: str, firmness: int | None) -> Tracer:
        """With no `firmness`, its floats adopt the call's type, as Python's own do."""
        trace = self.trace
        array = self.recorder.value(source)
        dtype = inputs.stored_dtype(name, array)
        if dtype.kind == "f":
            if firmness is not None:
                trace.meet_float(dtype, firmness, name)
            dtype = dtype if firmness == GIVEN else trace.float
        node = trace.array(source, name, dtype)
        if firmness == CAPTURED:
            trace.captured.add(node.attrs["port"])
        casts.note_input(node, source)
        return self._whole(node, source, name)

    def _tensor(self, source: Source, name: str, firmness: int) -> Tracer:
        node = self.trace.tensor(source, name, lambda x, _: self._array(x, name, firmness).node)
        array = self.recorder.call(adapters.tensors.array_of, source, repr(name))
        return self._whole(node, array, name)

    def _sparse(self, source: Source, name: str, firmness: int) -> Tracer:
        trace, parts = self.trace, self.recorder.call(inputs.sparse_parts, source, repr(name))
        entries = TracedGraph(self.recorder.let(f"{parts}.entries"), name)
        values = self._array(self.recorder.let(f"{parts}.values"), name, firmness).node
        assert values.space is not None
        trace.merge(entries.edges, values.space)
        columns, space = entries.vertices["src"], entries.vertices["dst"]
        columns.name, space.name, entries.edges.name = "columns", f"{name}.rows", "entries"
        trace.pin(columns)
        ends = entries.ends["dst"], entries.ends["src"]
        ends[0].name, ends[1].name = "row", "column"
        node = DENSIFY(as_float(Tracer(values)).node, *ends, space=space, columns=columns)
        node.name = name
        return self._whole(node, source, name)

    def _whole(self, node: Node, source: Source, name: str) -> Tracer:
        tracer = Tracer(node, argument=name)
        tracer.source, tracer.python_type = source, type(self.recorder.value(source))
        return tracer

    def _elements(self, origin: Origin) -> list[Any]:
        value, source, name, firmness = origin
        self.recorder.require(f"len({source}) == {len(value)}", name)
        return [self.admit(f"{source}[{i}]", f"{name}[{i}]", firmness) for i in range(len(value))]

    def contents(self, value: Any) -> Any:
        """A container from outside as a private one of stand-ins. Anything else as it is."""
        origin = self.origins.get(id(value))
        if origin is None or not isinstance(value, CONTAINERS):
            return value
        if isinstance(value, list):
            return self._elements(origin) + self._appended.get(id(value), [])
        keys = list(value)
        self.recorder.require(f"list({origin.source}) == {self.recorder.hold(keys)}", origin.name)
        for key in keys:
            if (
                type(key).__hash__ is object.__hash__
                and not _is_fixed_code(key)
                and key is not None
            ):
                self.register(key, self.recorder.hold(key), f"a key of {origin.name}")
        return (
            {key: self.item(value, key) for key in keys} if isinstance(value, dict) else set(keys)
        )

    def item(self, mapping: dict[Any, Any], key: Any) -> Any:
        _, source, name, firmness = self.origins[id(mapping)]
        if (id(mapping), key) in self._written:
            return self._written[id(mapping), key]
        return self.admit(f"{source}[{self._key_source(key)}]", f"{name}[{key!r}]", firmness)

    def _key_source(self, key: Any) -> Source:
        """An object from outside may be another one at the next call."""
        if type(key) is tuple:
            return f"({''.join(f'{self._key_source(part)}, ' for part in key)})"
        return self.origins[id(key)].source if id(key) in self.origins else self.recorder.hold(key)

    def global_(self, function: types.FunctionType, name: str) -> Any:
        namespace, recorder = function.__globals__, self.recorder
        if (id(namespace), name) in self._written:
            return self._written[id(namespace), name]
        fixed = is_library(function)
        source = "" if fixed else recorder.let(f"{self.source_of(function)}.__globals__")
        if name in namespace:
            return self.admit(
                recorder.hold(namespace[name]) if fixed else f"{source}[{name!r}]", name
            )
        if not fixed:
            recorder.require(f"{name!r} not in {source}", name)
        if not hasattr(builtins, name):
            recorder.require(f"not hasattr({recorder.hold(builtins)}, {name!r})", name)
            raise NameError(f"name {name!r} is not defined")
        found = getattr(builtins, name)
        if _is_fixed_code(found) or name in ("NotImplemented", "Ellipsis", "__debug__"):
            return found
        return self.admit(f"{recorder.hold(builtins)}.{name}", name)  # someone put it there

    def imported(self, name: str, within: Any = None, names: Any = (), level: int = 0) -> Any:
        """As `__import__`, for the globals `within`. A later import may find another module."""
        recorder = self.recorder
        modules = recorder.hold(sys.modules)
        try:
            module = __import__(name, within, None, names, level)
        except ImportError as error:  # a handler may go on without it
            if sys.modules.get(missing := error.name or name) is None:
                same_path = f"{recorder.hold(sys)}.path == {recorder.hold(sys.path[:])}"
                recorder.require(f"{modules}.get({missing!r}) is None and {same_path}", missing)
            raise
        key = module.__name__ if level else name if names else name.partition(".")[0]
        return self.admit(f"{modules}[{key!r}]", key)

    def of_library(self, module: types.ModuleType, name: str, may_be_rebound: bool) -> Any:
        """An attribute of a library. Its numbers stay constants, as `math.pi` should."""
        fetch, label = f"{self.recorder.hold(module)}.{name}", f"{module.__name__}.{name}"
        if not hasattr(module, name):
            self.recorder.require(f"not hasattr({self.recorder.hold(module)}, {name!r})", label)
        value = getattr(module, name)
        ours = type(value).__module__.startswith(("gdsl", "numpy"))
        fixed = value is None or isinstance(value, (int, float, tuple, types.ModuleType, *BY_VALUE))
        if isinstance(value, np.ndarray) or not (ours or fixed or callable(value)):
            return self.admit(fetch, label)
        if may_be_rebound and name in vars(module):
            same = "==" if type(value) in (int, str) else "is"  # those are held as text
            self.recorder.require(f"{fetch} {same} {self.recorder.hold(value)}", label)
        return value

    def source_of(self, value: Any) -> Source:
        if id(value) not in self.origins:
            self.register(value, self.recorder.hold(value), getattr(value, "__name__", "a value"))
        return self.origins[id(value)].source

    def attribute(self, owner: Any, name: str) -> Any:
        if (id(owner), name) in self._written:
            return self._written[id(owner), name]
        _, source, label, firmness = self.origins[id(owner)]
        if inspect.getattr_static(owner, name, _ABSENT) is _ABSENT and not hasattr(owner, name):
            self.recorder.require(f"not hasattr({source}, {name!r})", f"{label}.{name}")
        fetch = f"{source}.{name}" if name.isidentifier() else f"getattr({source}, {name!r})"
        return self.admit(fetch, f"{label}.{name}", firmness)

    def write(self, owner: Any, key: Any, value: Any, is_item: bool = False) -> None:
        """Set an attribute or a dict's item, now and at each later call."""
        text.require_known(key)
        source, new = self.source_of(owner), self.plain_source(value, f"`{key}`")
        slot = {key: getattr(owner, key)} if not is_item and hasattr(owner, key) else {}
        old = (owner if is_item else getattr(owner, "__dict__", slot)).get(key, _ABSENT)
        put: Any = operator.setitem if is_item else setattr
        remove: Any = operator.delitem if is_item else delattr
        put(owner, key, self.recorder.value(new))
        self._undo.append(lambda: remove(owner, key) if old is _ABSENT else put(owner, key, old))
        self.tell_apart(owner)
        self._written[id(owner), key] = value
        item = f"{source}[{self._key_source(key)}] = {new}"
        self.recorder.repeat(item if is_item else f"setattr({source}, {key!r}, {new})")

    def append(self, target: list[Any], value: Any) -> None:
        """Add to a list at each call."""
        _, source, name, _ = self.origins[id(target)]
        self.recorder.repeat(f"{source}.append({self.plain_source(value, f'`{name}`')})")
        self._appended.setdefault(id(target), []).append(value)

    def plain_source(self, value: Any, target: str) -> Source:
        """For a value that the function leaves behind in `target`."""
        if self.trace.control:
            raise CompileError(
                f"{target} lies outside the function, and would be changed once for each vertex or "
                "edge, or only in a branch.",
                "Return the value instead.",
            )
        if isinstance(value, Number):
            return value.source
        text.require_known(value)
        if origin := self.origins.get(id(value)):
            return origin.source
        if value is None or isinstance(value, (int, float, *BY_VALUE)):
            return self.recorder.hold(value)
        raise CompileError(
            f"{target} lies outside the compiled function, and cannot keep a value computed in it.",
            "Return the value instead, or hold it in an `nn.Buffer` and set its `.value`.",
        )

    def tell_apart(self, value: Any) -> None:
        """The trace changes `value` or goes by its identity, so it matters which others it is."""
        self._distinct.add(type(value))

    def require_distinct(self) -> None:
        for kind in sorted(self._distinct, key=str):
            alike = (x.source for x in self.origins.values() if type(x.value) is kind)
            if len(sources := list(alike)) > 1:
                ids = ", ".join(f"id({source})" for source in sources)
                self.recorder.require(
                    f"len({{{ids}}}) == {len(sources)}", "which objects are shared"
                )

    def restore(self) -> None:
        while self._undo:
            self._undo.pop()()


def _is_fixed_code(value: Any) -> bool:
    if isinstance(value, types.FunctionType):
        return not is_interpreted(value)
    if isinstance(value, types.BuiltinFunctionType):
        return isinstance(value.__self__, types.ModuleType | None)
    if isinstance(value, type | types.ModuleType):
        return is_library(value)
    return isinstance(value, np.ufunc | type(np.sum))
