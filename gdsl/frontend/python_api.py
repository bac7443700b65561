"""Calls of builtins, `math`, NumPy and other libraries from a traced function."""

from __future__ import annotations

import builtins
import functools
import itertools
import math
import operator
import random
import types
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from gdsl.errors import CompileError
from gdsl.frontend import (
    edge_reductions,
    ieee,
    numbers,
    numpy_api,
    reductions,
    sequences,
    shaping,
    stacks,
    trees,
)
from gdsl.frontend.arithmetic import as_float, shapes_differ, where
from gdsl.frontend.context import current
from gdsl.frontend.control import select, usable
from gdsl.frontend.effects import CHANGING_METHODS
from gdsl.frontend.frames import Generator
from gdsl.frontend.handles import Handle, TracedGraph
from gdsl.frontend.numbers import Number
from gdsl.frontend.sequences import Each, Edges, varies
from gdsl.frontend.state import State, seed
from gdsl.frontend.tracer import UNKNOWN_FUNCTION, Tracer, as_tracer, kind_of
from gdsl.graph.graph import Graph
from gdsl.ir import reducers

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
_MISSING = object()
_HANDLERS: dict[Any, Callable[..., Any]] = {}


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

    _HANDLERS[function] = handler
    return function


def takes_traced_values(function: Callable[..., Any]) -> Callable[..., Any]:
    """Mark a function of ours that gets its arguments just as the interpreter holds them."""
    _HANDLERS[function] = lambda run, *args, **keywords: function(*args, **keywords)
    return function


def is_handled(function: Any) -> bool:
    return function in _HANDLERS


def call(run: Interpreter, function: Any, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
    if not callable(function):
        raise TypeError(f"{getattr(function, 'described', repr(function))} is not callable")
    owner = getattr(function, "__self__", None)
    if (
        isinstance(function, types.FunctionType | types.BuiltinFunctionType | type)
        and function in _HANDLERS
    ):
        return _HANDLERS[function](run, *args, **keywords)
    if getattr(function, "__module__", None) == reductions.__name__:
        return function(*args, **keywords)
    _refuse_unrepeatable(function, owner)
    if hasattr(function, "dispatch") and args:  # `functools.singledispatch`
        return run.call(function.dispatch(_plain_type(args[0])), args, keywords)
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
    if stacks.is_deferred(function, args, keywords):
        return stacks.Stack(args[0][:])
    if (result := stacks.reduced(function, args, keywords)) is not None:
        return result
    if any(map(varies, args)):
        name = getattr(function, "__name__", "This function")
        ours = f"`gdsl.{name}`" if hasattr(reductions, name) else "`sum`, `gdsl.mean` or `gdsl.max`"
        raise CompileError(
            f"`{name}` needs a fixed number of items, but this list has one for each edge.",
            f"Reduce over edges with {ours}.",
        )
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
            return function(*args, **keywords)
    except CompileError as error:
        name = getattr(function, "__name__", "")
        error.problem = error.problem.replace(
            UNKNOWN_FUNCTION, f"gdsl does not know `{name}`, which"
        )
        raise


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


def _handles(*functions: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(handler: Callable[..., Any]) -> Callable[..., Any]:
        _HANDLERS.update(dict.fromkeys(functions, handler))
        return handler

    return register


def _listed(items: list[Any]) -> list[Any]:
    return Edges(items) if varies(items) else items


def _lazily(items: list[Any]) -> Any:
    return Generator(items.copy)


def _scalar(name: str, value: Any) -> Tracer:
    x = as_tracer(value)
    if x.ndim and x.example_shape.count(1) != x.ndim:
        advice = (
            "It takes one number. For each element, use the NumPy function, such as `np.maximum`."
        )
        raise shapes_differ(f"apply `{name}` to", [x], advice)
    return x.reshape(())


def _on_scalars(
    name: str, plain: Callable[..., Any], traced: Callable[..., Any]
) -> Callable[..., Any]:
    def handler(run: Interpreter, *args: Any) -> Any:
        if run.is_traced(list(args), numbers=False):
            return traced(
                *(
                    _scalar(name, x.id if name == "int" and isinstance(x, Handle) else x)
                    for x in args
                )
            )
        return numbers.apply(plain, *map(run.plain, args))

    return handler


for _name, _traced in ieee.FUNCTIONS.items():
    _HANDLERS[getattr(math, _name)] = _on_scalars(
        f"math.{_name}", getattr(ieee.ieee_math, _name), _traced
    )
_HANDLERS |= {
    float: _on_scalars("float", float, as_float),
    int: _on_scalars("int", int, lambda x: x.astype(int)),
    round: _on_scalars("round", round, lambda x, digits=0: np.round(x, int(digits))),
    bool: lambda run, x=False: run.truth(x),
    abs: lambda run, x: abs(run.plain(x)),
    pow: lambda run, x, y: run.plain(x) ** run.plain(y),
    divmod: lambda run, x, y: (run.plain(x) // run.plain(y), run.plain(x) % run.plain(y)),
    sum: lambda run, *args, **keywords: reductions.sum(*args, **keywords),
    math.dist: lambda run, p, q: (
        np.linalg.norm(as_tracer(run.plain(p)) - run.plain(q))
        if run.is_traced([p, q])
        else math.dist(*run.for_native([p, q]))
    ),
    math.isclose: lambda run, a, b, *, rel_tol=1e-9, abs_tol=0.0: (
        (a == b)
        | (abs(a - b) <= np.maximum(rel_tol * np.maximum(abs(a), abs(b)), abs_tol))
        & np.isfinite(a - b)
    ),
    math.fsum: lambda run, values: reductions.sum(values, 0.0),
    math.prod: lambda run, values, *, start=1: _product(run.items(values), start),
    any: lambda run, values: _how_many(run, values, run.truth) > 0,
    all: lambda run, values: _how_many(run, values, lambda x: 1 - run.truth(x)) == 0,
    list: lambda run, values=(): _listed(run.items(values)),
    iter: lambda run, values: _lazily(run.items(values)),
    reversed: lambda run, values: _lazily(run.fixed_items(values, "`reversed`")[::-1]),
    itertools.chain: lambda run, *parts: _lazily([x for part in parts for x in run.items(part)]),
    setattr: lambda run, owner, name, value: run.set_attribute(owner, name, value),
    hasattr: lambda run, owner, name: _getattr(run, owner, name, _MISSING) is not _MISSING,
    callable: lambda run, value: callable(value),
    super: lambda run, *args: super(*args),
    slice: lambda run, *bounds: slice(*bounds),
    functools.partial: lambda run, f, /, *args, **keywords: functools.partial(f, *args, **keywords),
}


_IDENTITIES = {
    operator.add: 0.0,
    np.add: 0.0,
    operator.mul: 1.0,
    np.multiply: 1.0,
    np.maximum: -math.inf,
    np.minimum: math.inf,
    np.logaddexp: -math.inf,
}


@_handles(functools.reduce)
def _reduce(run: Interpreter, combine: Any, values: Any, *initial: Any) -> Any:
    items, call = [*initial, *run.items(values)], functools.partial(run.call_with, combine)
    if not varies(items):
        return functools.reduce(call, items)
    if combine not in _IDENTITIES:
        raise CompileError(
            "`functools.reduce` over edges would depend on their order.",
            "If `combine` is associative and commutative, use `gdsl.reduce`.",
        )
    return reductions.reduce(combine, items, _IDENTITIES[combine])


@_handles(seed)
def _seed(run: Interpreter, n: Any) -> None:
    raise CompileError(
        "`gdsl.seed` would run only while compiling.", "Call it before the function."
    )


def _how_many(run: Interpreter, values: Any, test: Callable[[Any], Any]) -> Any:
    return edge_reductions.total(edge_reductions.mapped(test, run.items(values)))


@_handles(tuple)
def _tuple(run: Interpreter, values: Any = ()) -> Any:
    items = run.items(values)
    return Edges(items) if varies(items) else tuple(items)


@_handles(next)
def _next(run: Interpreter, values: Any, *default: Any) -> Any:
    if isinstance(values, Edges):
        run.fixed_items(values, "`next`")
    run.before_change(values)
    return next(values, *default)


def _product(items: list[Any], start: Any) -> Any:
    return (
        start * reductions.reduce(operator.mul, items, 1.0)
        if varies(items)
        else math.prod(items, start=start)
    )


@_handles(getattr)
def _getattr(run: Interpreter, owner: Any, name: str, *default: Any) -> Any:
    try:
        return run.attribute(owner, name)
    except AttributeError:
        if default:
            return default[0]
        raise


@_handles(print, builtins.breakpoint)
def _print(run: Interpreter, *values: Any, **keywords: Any) -> None:
    if values and not run.trace.quiet:
        print(*trees.mapped(numbers.example_of, values), **keywords)


def _plain_type(value: Any) -> type:
    if isinstance(value, Tracer):
        is_sparse = hasattr(value.python_type, "tocsr")
        return value.python_type if is_sparse else np.ndarray if value.ndim else value.dtype.type
    if isinstance(value, TracedGraph | Edges):
        return Graph if isinstance(value, TracedGraph) else list
    return type(numbers.example_of(value))


_HANDLERS[type] = lambda run, value: run.outside.admit(
    run.trace.recorder.hold(_plain_type(value)), "a type"
)
_HANDLERS[isinstance] = lambda run, value, kinds: issubclass(_plain_type(value), kinds)


@_handles(len)
def _len(run: Interpreter, value: Any) -> Any:
    if isinstance(value, Tracer | State):
        return as_tracer(value).length()
    if method := run.special(value, "__len__"):
        return run.call_with(method)
    if not varies(value := run.plain(value)):
        return len(value)
    count = edge_reductions.count(value[:])
    count.counts = value
    return count


@_handles(range)
def _range(run: Interpreter, *bounds: Any) -> Any:
    if len(bounds) == 1 and getattr(bounds[0], "counts", None):
        return Edges(sequences.positions(bounds[0].counts[:]))
    return range(*bounds)


@_handles(zip)
def _zip(run: Interpreter, *iterables: Any, strict: bool = False) -> Any:
    endless = (itertools.count, itertools.repeat, itertools.cycle)
    columns: list[Any] = [x if isinstance(x, endless) else run.items(x) for x in iterables]
    if any(map(varies, columns)):
        like = next(filter(varies, columns))
        for i, column in enumerate(columns):
            if isinstance(column, itertools.repeat):
                columns[i] = edge_reductions.mapped(lambda _: next(column), like)  # noqa: B023
            elif isinstance(column, endless):
                columns[i] = []  # which does not line up, and is refused
        return _lazily(sequences.zipped(columns))
    return _lazily(list(zip(*columns, strict=strict)))


@_handles(enumerate)
def _enumerate(run: Interpreter, values: Any, start: Any = 0) -> Any:
    items = run.items(values)
    if varies(items) and start == 0:
        return _lazily(sequences.zipped([sequences.positions(items), items]))
    return _lazily(list(enumerate(run.fixed_items(items, "`enumerate` with a start"), start)))


@_handles(map)
def _map(run: Interpreter, function: Any, *iterables: Any) -> Any:
    rows = run.items(_zip(run, *iterables))
    return _lazily(edge_reductions.mapped(lambda row: run.call_with(function, *row), rows))


@_handles(filter)
def _filter(run: Interpreter, test: Any, values: Any) -> Any:
    def kept(item: Any) -> list[Any]:
        if not isinstance(item, Each):
            passes = run.truth(run.call_with(test, item) if test else item)
            return [item] * passes if isinstance(passes, bool) else [Each(None, (passes,), item)]
        depth = len(run.trace.control)
        with item.entered() as value:
            return [sequences.guarded(x, run.trace.control[depth:]) for x in kept(value)]

    return _lazily([x for item in run.items(values) for x in kept(item)])


def _extreme(
    reducer: reducers.Plain, run: Interpreter, *args: Any, key: Any = None, default: Any = None
) -> Any:
    items, name = run.items(args[0]) if len(args) == 1 else list(args), reducer.name
    score = functools.partial(run.call_with, key) if key else run.plain
    if varies(items) and key:
        return edge_reductions.at_extreme(reducer, items, score, default)
    if varies(items):
        items = edge_reductions.mapped(functools.partial(_one_number, name), items)
        return edge_reductions.extreme(reducer, items, 0 if default is None else default)
    if not items:
        return getattr(builtins, name)(items) if default is None else default
    scores = list(map(score, items))
    if not run.is_traced(scores, numbers=False):
        if key or not all(map(numbers.is_number, scores)):
            return items[getattr(builtins, name)(range(len(items)), key=scores.__getitem__)]
        return numbers.apply(getattr(builtins, name), *scores, scores[0])
    best, best_score = items[0], _one_number(name, scores[0])
    for item, new in zip(items[1:], map(functools.partial(_one_number, name), scores[1:])):
        wins = new > best_score if reducer is reducers.MAX else new < best_score
        best_score = where(wins, new, best_score)
        best = usable(select(wins.reshape(()), item, best)) if key else best_score
    return best


def _one_number(name: str, value: Any) -> Any:
    if isinstance(value, tuple):
        raise CompileError(f"gdsl does not take the `{name}` of tuples.", "Compare by `key=`.")
    x = as_tracer(value)
    if x.node.size != 1 or x.rows:
        advice = (
            f"Python's `{name}` compares numbers. Use `gdsl.{name}` over edges, or `np.{name}imum`."
        )
        raise shapes_differ(f"apply `{name}` to", [x], advice)
    return x if isinstance(value, Tracer | State) else value


_HANDLERS[max] = functools.partial(_extreme, reducers.MAX)
_HANDLERS[min] = functools.partial(_extreme, reducers.MIN)
