"""Calls from a traced function to code that is not interpreted: NumPy, other libraries, our own."""

from __future__ import annotations

import random
import types
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from gdsl.errors import ArgumentError, CompileError
from gdsl.frontend import (
    edge_arrays,
    numbers,
    numpy_api,
    reductions,
    shaping,
    stacks,
)
from gdsl.frontend.context import current
from gdsl.frontend.effects import CHANGING_METHODS
from gdsl.frontend.handles import TracedGraph, as_id
from gdsl.frontend.numbers import Number
from gdsl.frontend.precision import as_asked
from gdsl.frontend.sequences import Edges
from gdsl.frontend.tracer import UNKNOWN_FUNCTION, Tracer, described, kind_of
from gdsl.graph.graph import Graph

if TYPE_CHECKING:
    from gdsl.frontend.interpreter import Interpreter

_UNREPEATABLE = (
    "random",
    "_random",
    "numpy.random",
    "time",
    "secrets",
    "uuid",
    "os",
    "posix",
    "io",
    "_io",
)
_SCIPY: dict[Any, Callable[..., Any]] = {
    ("scipy.special", name): getattr(numpy_api, name)
    for name in ("softmax", "log_softmax", "logsumexp")
}
_UNREPEATABLE_NAMES = "rvs now today utcnow load loadtxt genfromtxt read_text read_bytes input"
HANDLERS: dict[Any, Callable[..., Any]] = {}


def at_each_call(function: Callable[..., Any]) -> Callable[..., Any]:
    """Mark a function of objects from outside that Python runs before each call of a program."""

    def handler(run: Interpreter, *args: Any) -> Any:
        sources = [
            run.outside.origins[id(a)].source
            if id(a) in run.outside.origins
            else numbers.source_of(a)
            for a in args
        ]
        name = (
            run.outside.origins[id(args[0])].name
            if id(args[0]) in run.outside.origins
            else function.__name__
        )
        return run.outside.admit(run.trace.recorder.call(function, *sources), name)

    HANDLERS[function] = handler
    return function


def takes_traced_values(function: Callable[..., Any]) -> Callable[..., Any]:
    """Mark a function of ours that gets its arguments just as the interpreter holds them."""
    HANDLERS[function] = lambda run, *args, **keywords: function(*args, **keywords)
    return function


def is_handled(function: Any) -> bool:
    return function in HANDLERS


def call(run: Interpreter, function: Any, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
    if not callable(function):
        if isinstance(function, Edges | Tracer | Number | int):
            advice = "Leave out the parentheses, as in `v.in_edges`, `v.in_degree` or `x.shape[0]`."
            raise ArgumentError(f"This calls {described(function)}.", advice)
        raise TypeError(f"{getattr(function, 'described', repr(function))} is not callable")
    owner = getattr(function, "__self__", None)
    if not keywords and _takes_numbers(function):
        args = list(map(as_id, args))
    if (
        isinstance(function, types.FunctionType | types.BuiltinFunctionType | type)
        and function in HANDLERS
    ):
        return HANDLERS[function](run, *args, **keywords)
    if getattr(function, "__module__", None) == reductions.__name__:
        return function(*args, **keywords)
    _refuse_unrepeatable(function, owner)
    if hasattr(function, "dispatch") and args:  # `functools.singledispatch`
        return run.call(function.dispatch(plain_type(args[0])), args, keywords)
    run.plain(owner), run.plain(function)  # what native code may read is guarded
    changes = getattr(function, "__name__", "") in CHANGING_METHODS
    if changes and not isinstance(owner, types.ModuleType | np.ufunc):
        run.before_change(owner)
    if isinstance(owner, np.ufunc) and run.is_traced(list(args), numbers=False):
        return numpy_api.call_ufunc(owner, function.__name__, run.for_native(args), keywords)
    if function is np.arange and not keywords and len(args) == 1 and _is_size(args[0]):
        return shaping.row_ids(args[0])
    return _call_library(run, function, args, keywords)


def _call_library(run: Interpreter, function: Any, args: Any, keywords: dict[str, Any]) -> Any:
    """By our own version where there is one and it is needed, and else by Python."""
    is_numpy = isinstance(function, np.ufunc | type(np.sum)) or any(
        function is f for f in numpy_api.FUNCTIONS
    )
    is_ours = (
        isinstance(getattr(function, "__self__", None), Tracer | TracedGraph)
        or getattr(function, "__module__", "") == "_operator"
    )
    args, keywords = run.for_native([list(args), keywords], keep_numbers=is_numpy or is_ours)
    if (is_numpy or not is_ours) and edge_arrays.is_among(args):
        return edge_arrays.call(_SCIPY.get(_name_of(function), function), args, keywords)
    if stacks.is_deferred(function, args, keywords):
        return stacks.Stack(args[0][:])
    if (result := stacks.reduced(function, args, keywords)) is not None:
        return result
    if is_numpy and not isinstance(function, np.ufunc):
        if run.is_traced([args, keywords], numbers=False) or _has_run_time_numbers(function, args):
            return numpy_api.call_function(function, args, keywords)
        args, keywords = run.for_native([args, keywords])
    elif is_numpy and run.is_traced(args):
        return numpy_api.call_ufunc(function, "__call__", args, keywords)
    if run.is_traced([args, keywords], numbers=False) and _name_of(function) in _SCIPY:
        return _SCIPY[_name_of(function)](*args, **keywords)
    if run.trace.control:  # a change to an array would show in every row and on every path
        args = list(map(_read_only, args))
    try:
        with np.errstate(all="ignore"):
            return as_asked(function(*args, **keywords), function, *args, *keywords.values())
    except CompileError as error:
        name = getattr(function, "__name__", "")
        error.problem = error.problem.replace(
            UNKNOWN_FUNCTION, f"gdsl does not know `{name}`, which"
        )
        raise


def _takes_numbers(function: Any) -> bool:
    builtin = any(function is f for f in (min, max, int, float, bool, abs, divmod))
    return builtin or isinstance(function, np.ufunc | type(np.sum))


def _is_size(value: Any) -> bool:
    return isinstance(value, Number) and value.space is not None


def _read_only(value: Any) -> Any:
    if isinstance(value, np.ndarray) and current().effects.control_since(value):
        value = value.view()
        value.flags.writeable = False
    return value


def _name_of(function: Any) -> tuple[Any, Any]:
    return (getattr(function, "__module__", None) or "")[:13], getattr(function, "__name__", None)


def _has_run_time_numbers(function: Any, args: Sequence[Any]) -> bool:
    """Whether tying the trace to the numbers among `args` would make it retrace for no reason."""
    flat = [x for arg in args for x in (arg if isinstance(arg, list | tuple) else [arg])]
    changing = any(isinstance(x, Number) and (x.space or kind_of(x) == "f") for x in flat)
    return changing and function in numpy_api.FUNCTIONS


def _refuse_unrepeatable(function: Any, owner: Any) -> None:
    module = getattr(function, "__module__", None) or type(owner).__module__
    generators = (random.Random, np.random.Generator, np.random.RandomState)
    if (
        isinstance(owner, generators)
        or module in _UNREPEATABLE
        or module.startswith("numpy.random")
        or getattr(function, "__name__", "") in _UNREPEATABLE_NAMES.split()
    ):
        raise CompileError(
            f"`{function.__name__}` gives a new result at each call, but would run only once, "
            "while the function is compiled.",
            "Use `nn.dropout`, or draw the values outside and pass them in as an array.",
        )


def handles(*functions: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(handler: Callable[..., Any]) -> Callable[..., Any]:
        HANDLERS.update(dict.fromkeys(functions, handler))
        return handler

    return register


def plain_type(value: Any) -> type:
    if isinstance(value, Tracer):
        is_sparse = hasattr(value.python_type, "tocsr")
        return value.python_type if is_sparse else np.ndarray if value.ndim else value.dtype.type
    if isinstance(value, TracedGraph | Edges):
        return Graph if isinstance(value, TracedGraph) else list
    return type(numbers.example_of(value))
