"""Calls from a traced function to code that is not interpreted: NumPy, other libraries, our own."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from gdsl.errors import ArgumentError, CompileError
from gdsl.frontend.arrays import draws, numbers, numpy_api, shaping, text
from gdsl.frontend.arrays.context import current
from gdsl.frontend.arrays.effects import CHANGING_METHODS
from gdsl.frontend.arrays.numbers import Number
from gdsl.frontend.arrays.precision import as_asked
from gdsl.frontend.arrays.tracer import UNKNOWN_FUNCTION, Tracer, described, kind_of
from gdsl.frontend.interpreter import catching, library_calls, python_types
from gdsl.frontend.language import edge_arrays, reductions, stacks
from gdsl.frontend.language.handles import Handle, TracedGraph, as_id
from gdsl.frontend.language.sequences import Edges

if TYPE_CHECKING:
    from gdsl.frontend.interpreter.calls import Interpreter

_SCIPY: dict[Any, Callable[..., Any]] = {
    ("scipy.special", name): getattr(numpy_api, name)
    for name in ("softmax", "log_softmax", "logsumexp")
}
_SORTING = ("heapq", "_bisect", "itertools")
_NEED_AN_ITEM = "stack vstack hstack concatenate max min amax amin argmax argmin"
HANDLERS: dict[Any, Callable[..., Any]] = {}


def at_each_call(function: Callable[..., Any]) -> Callable[..., Any]:
    """Mark a function of objects from outside that Python runs before each call of a program."""

    def handler(run: Interpreter, *args: Any) -> Any:
        sources = [
            run.captures.origins[id(a)].source
            if id(a) in run.captures.origins
            else numbers.source_of(a)
            for a in args
        ]
        name = (
            run.captures.origins[id(args[0])].name
            if id(args[0]) in run.captures.origins
            else function.__name__
        )
        return run.captures.admit(run.trace.recorder.call(function, *sources), name)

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
    if (draw := draws.version_of(function)) and numpy_api.accepts(draw, args, keywords):
        args, keywords = run.for_native([list(args), keywords], keep_numbers=True)
        return python_types.from_numpy(draw(*args, **keywords), args, function)
    library_calls.refuse_unrepeatable(function)
    if library_calls.is_question(function):
        return library_calls.asked_again(run, function, args, keywords)
    if hasattr(function, "dispatch") and args:  # `functools.singledispatch`
        chosen = python_types.answer(args[0], function.dispatch, "Which function to call")
        return run.call(chosen, args, keywords)
    is_stand_in = len(args) == 1 and isinstance(args[0], python_types.STAND_INS)
    if is_stand_in and python_types.is_type_test(function):
        return python_types.type_test(function, args[0])
    if library_calls.shows_text(function):
        args, keywords = run.for_native([list(args), keywords], is_shown=True)
        parts = [owner, *args, *keywords.values()]
        return text.formatted(function(*args, **keywords), parts, run.is_traced(parts))
    run.plain(owner), run.plain(function)  # what native code may read is guarded
    changes = getattr(function, "__name__", "") in CHANGING_METHODS
    if changes and not isinstance(owner, types.ModuleType | np.ufunc):
        run.before_change(owner)
    if isinstance(owner, np.ufunc) and run.is_traced(list(args), numbers=False):
        return numpy_api.call_ufunc(owner, function.__name__, run.for_native(args), keywords)
    if function is np.arange and not keywords and len(args) == 1 and _is_size(args[0]):
        return shaping.row_ids(args[0])
    sorts = getattr(function, "__module__", "") in _SORTING
    result = call_library(run, function, args, run.with_key(keywords) if sorts else keywords)
    return python_types.from_numpy(result, args, function) if _is_numpy(function) else result


def _is_numpy(function: Any) -> bool:
    return isinstance(function, np.ufunc | type(np.sum)) or any(
        function is f for f in numpy_api.FUNCTIONS
    )


def call_library(run: Interpreter, function: Any, args: Any, keywords: dict[str, Any]) -> Any:
    """By our own version where there is one and it is needed, and else by Python."""
    owner, is_numpy = getattr(function, "__self__", None), _is_numpy(function)
    is_ours = (
        isinstance(owner, Tracer | TracedGraph | Handle)
        or getattr(function, "__module__", "") == "_operator"
    )
    args, keywords = run.for_native([list(args), keywords], keep_numbers=is_numpy or is_ours)
    library_calls.require_visible(run, function, [owner, function, *args, *keywords.values()])
    if is_numpy and run.catchers:
        _refuse_handlers(run, function, args)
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
            call = functools.partial(function, *args, **keywords)
            result = library_calls.without_draws(function, call)
            return as_asked(result, function, *args, *keywords.values())
    except CompileError as error:
        name = getattr(function, "__name__", "")
        error.problem = error.problem.replace(
            UNKNOWN_FUNCTION, f"gdsl does not know `{name}`, which"
        )
        raise


def _refuse_handlers(run: Interpreter, function: Any, args: Sequence[Any]) -> None:
    catching.numpy_may_raise()
    name = f"`{function.__name__}`"
    if function in (np.linalg.inv, np.linalg.solve) and run.is_traced(args, numbers=False):
        catching.may_raise(name, "Test `np.linalg.det` first.", np.linalg.LinAlgError)
    if function.__name__ in _NEED_AN_ITEM.split() and edge_arrays.is_among(args):
        catching.may_raise(name, "Test for the case, as with `if v.in_degree == 0`.", ValueError)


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


def handles(*functions: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(handler: Callable[..., Any]) -> Callable[..., Any]:
        HANDLERS.update(dict.fromkeys(functions, handler))
        return handler

    return register
