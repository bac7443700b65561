"""The types that a traced value could have in plain Python, for type and attribute tests.

A single number from the data may be Python's or NumPy's, and after a branch it may be either. So a
value has several possible types, and a question is answered only if they all give one answer.
"""

from __future__ import annotations

import inspect
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from gdsl.errors import CompileError
from gdsl.frontend.arrays.context import current
from gdsl.frontend.arrays.numbers import Number
from gdsl.frontend.arrays.state import State
from gdsl.frontend.arrays.tracer import Tracer
from gdsl.frontend.interpreter.frames import Choice, Closure, Generator
from gdsl.frontend.interpreter.run import running
from gdsl.frontend.language import literal
from gdsl.frontend.language.definitions import is_library
from gdsl.frontend.language.handles import Handle, TracedGraph, Vertex
from gdsl.frontend.language.sequences import Edges, Position
from gdsl.frontend.language.stacks import Stack
from gdsl.graph.graph import Graph
from gdsl.ir import elementwise as ew
from gdsl.ir.core import walk

T = TypeVar("T")

STAND_INS = (Tracer, Number, Handle, TracedGraph, Edges, Position, Closure, Choice, Generator)
_PYTHONS = {"b": bool, "i": int, "f": float}
# Where these give us a float, Python may have an integer, as from `max(a, 0)` or `round(a)`.
_MAY_GIVE_INTEGERS = (ew.where, ew.maximum, ew.minimum, ew.floor, ew.ceil, ew.trunc, ew.rint)
_GIVE_ARRAYS = "where array asarray zeros ones full zeros_like ones_like full_like broadcast_to"
_GIVE_EITHER = "reshape squeeze transpose copy tensordot"


class _FunctorEdge(int):
    """In a functor, a vertex or an edge is also its id."""

    src = dst = None


class _FunctorVertex(int):
    in_edges = out_edges = in_degree = out_degree = None


def in_users_code() -> bool:
    frames = running().frames
    return not frames or not is_library(frames[-1].function)


def alternatives(value: Any) -> Iterator[Any]:
    """The objects that `value` may be, as branches on data have chosen."""
    pending, seen = [value], set()
    while pending:
        if id(value := pending.pop()) not in seen:
            seen.add(id(value))
            if isinstance(value, Tracer) and value.chosen_from:
                pending += value.chosen_from
            else:
                yield value


def possible_types(value: Any) -> list[type]:
    return list(dict.fromkeys(kind for one in alternatives(value) for kind in _types_of(one)))


def _types_of(value: Any) -> Sequence[type]:
    trace = current()
    if isinstance(value, Tracer):
        return _types_of_array(value)
    if isinstance(value, Number):
        return [trace.recorder.pin(trace.recorder.let(f"type({value.source})"), value.name)]
    if isinstance(value, Handle) and trace.effects.functor:
        return [_FunctorVertex if isinstance(value, Vertex) else _FunctorEdge]
    if isinstance(value, Handle):
        return [literal.Vertex if isinstance(value, Vertex) else literal.Edge]
    if isinstance(value, Choice):
        return [kind for function in value.functions for kind in _types_of(function)]
    if isinstance(value, Edges | Generator):
        return [value.python_type]
    for stand_in, kind in ((TracedGraph, Graph), (Position, int), (Closure, types.FunctionType)):
        if isinstance(value, stand_in):
            return [kind]
    return [type(value)]


def _types_of_array(x: Tracer) -> Sequence[type]:
    if isinstance(x, Stack):
        return [np.ndarray]
    kind = x.python_type
    # A layer gets these as arrays, and our own modules take a list of numbers for one.
    as_given = hasattr(kind, "tocsr") or (kind is list and in_users_code())
    if as_given and current().scope is None:
        return [kind]
    if x.ndim or x.argument:
        return [kind if issubclass(kind, np.ndarray) else np.ndarray]
    if x.scalar_types:
        return x.scalar_types
    work = walk([x.node], stop=lambda node: node.size > 1) if x.node.is_float else []
    may_be_whole = any(node.op in _MAY_GIVE_INTEGERS for node in work)
    return [_PYTHONS[x.dtype.kind], *[int] * may_be_whole, *_numpys(x, [])]


def _numpys(x: Tracer, operands: Sequence[Any]) -> tuple[type, ...]:
    """NumPy widens integers, and makes float64 of them."""
    if x.dtype.kind == "b" or any(_is_numpy(a) and a.dtype.kind == "f" for a in operands):
        return (np.int64 if x.dtype.kind == "i" else x.dtype.type,)
    return x.dtype.type, np.int64 if x.dtype.kind == "i" else np.float64


def _is_numpy(value: Any) -> bool:
    def is_surely(one: Any) -> bool:
        if isinstance(one, Stack | State | np.ndarray | np.generic):
            return True
        if not isinstance(one, Tracer):
            return False
        kinds = one.scalar_types or [float]
        return bool(one.ndim or one.argument) or all(k.__module__ == "numpy" for k in kinds)

    return all(map(is_surely, alternatives(value)))


def follows_python(operands: Sequence[Any]) -> bool:
    """Whether an operator may be Python's own, which raises where NumPy's gives infinity."""
    return not any(map(_is_numpy, operands))


def from_numpy(result: Any, operands: Sequence[Any], function: Any = None) -> Any:
    """Note that NumPy gives `result`, by a `function`, an operator or a subscript."""
    if not isinstance(result, Tracer) or isinstance(result, Stack):
        return result
    if result.python_type is list and any(result is operand for operand in operands):
        return result.sharing(result.node)
    if result.ndim or result.argument:
        return result
    name, scalars = getattr(function, "__name__", ""), _numpys(result, operands)
    if isinstance(function, type):
        return typed(result, function)
    if name in _GIVE_ARRAYS.split():
        return typed(result, np.ndarray)
    return typed(result, *scalars, *[np.ndarray] * (name in _GIVE_EITHER.split()))


def typed(x: Tracer, *kinds: type) -> Tracer:
    """The same number, known to be of one of these types."""
    result = x.like(x.node)
    result.scalar_types, result.counts = kinds, x.counts
    return result


def answer(value: Any, question: Callable[[type], T], what: str) -> T:
    kinds = possible_types(value)
    first, *others = map(question, kinds)
    if any(other != first for other in others):
        names = [f"`{'np.' * (k.__module__ == 'numpy')}{k.__name__}`" for k in kinds]
        raise CompileError(
            f"{what} has no one answer here: this value from the data may be {' or '.join(names)}.",
            "Ask what holds for them all, as with `isinstance(a, numbers.Integral)` or "
            "`np.ndim(a) == 0`, or convert it first, with `int` or `float`.",
        )
    return first


def has_attribute(value: Any, name: str) -> bool:
    def has(kind: type) -> bool:
        if kind is literal.Edge and name in ("src", "dst"):
            return True
        if hasattr(kind, "tocsr") and value.source:
            return hasattr(current().recorder.value(value.source), name)
        if kind is types.FunctionType:
            return hasattr(has, name)
        return any(name in vars(base) for base in kind.__mro__)

    return answer(value, has, f"Whether there is an attribute `{name}`")


def is_type_test(function: Any) -> bool:
    """Whether a library's function of one value looks only at its type."""
    module, name = getattr(function, "__module__", None) or "", getattr(function, "__name__", "")
    if module == "inspect":
        return name.startswith("is") and name != "isabstract"
    tests = "isscalar iterable issparse isspmatrix is_tensor is_dataclass"
    return name in tests.split() and inspect.isfunction(function)


def type_test(function: Callable[[Any], T], value: Any) -> T:
    def specimen(kind: Any) -> Any:
        if issubclass(kind, np.ndarray):
            return np.zeros((1,) * value.ndim)
        if hasattr(kind, "tocsr"):
            return kind((1, 1))
        if kind in (types.FunctionType, types.GeneratorType):
            return specimen if kind is types.FunctionType else (x for x in range(0))
        made = issubclass(kind, int | float | list | tuple | np.generic)
        return kind() if made else iter(()) if issubclass(kind, Iterator) else object()

    return answer(value, lambda kind: function(specimen(kind)), f"`{function.__name__}`")
