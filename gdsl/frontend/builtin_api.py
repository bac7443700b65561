"""Python's builtins and `math`, on traced values and on lists over edges."""

from __future__ import annotations

import builtins
import functools
import itertools
import math
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from gdsl.errors import CompileError
from gdsl.frontend import (
    edge_reductions,
    ieee,
    numbers,
    reductions,
    sequences,
    trees,
)
from gdsl.frontend.arithmetic import shapes_differ, where
from gdsl.frontend.casts import python_float
from gdsl.frontend.control import select, usable
from gdsl.frontend.frames import Generator
from gdsl.frontend.handles import Handle
from gdsl.frontend.python_api import HANDLERS, handles, plain_type
from gdsl.frontend.sequences import Each, Edges, varies
from gdsl.frontend.state import State, seed
from gdsl.frontend.tracer import Tracer, as_tracer
from gdsl.ir import reducers

if TYPE_CHECKING:
    from gdsl.frontend.interpreter import Interpreter

_MISSING = object()


def _listed(items: list[Any]) -> list[Any]:
    return Edges(items) if varies(items) else items


def _lazily(items: list[Any]) -> Any:
    return Generator(items.copy)


def _scalar(name: str, value: Any) -> Tracer:
    x = as_tracer(value)
    if x.ndim and x.example_shape.count(1) != x.ndim:
        advice = "It takes one number. For each element, use NumPy's function, as in `np.exp(x)`."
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
    HANDLERS[getattr(math, _name)] = _on_scalars(
        f"math.{_name}", getattr(ieee.ieee_math, _name), _traced
    )
HANDLERS |= {
    float: _on_scalars("float", float, python_float),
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
    math.fsum: lambda run, values: reductions.sum(
        edge_reductions.mapped(lambda x: run.call_with(float, x), run.items(values)), 0.0
    ),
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


@handles(functools.reduce)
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


@handles(seed)
def _seed(run: Interpreter, n: Any) -> None:
    raise CompileError(
        "`gdsl.seed` would run only while compiling.", "Call it before the function."
    )


def _how_many(run: Interpreter, values: Any, test: Callable[[Any], Any]) -> Any:
    return edge_reductions.total(edge_reductions.mapped(test, run.items(values)))


@handles(tuple)
def _tuple(run: Interpreter, values: Any = ()) -> Any:
    items = run.items(values)
    return Edges(items) if varies(items) else tuple(items)


@handles(next)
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


@handles(getattr)
def _getattr(run: Interpreter, owner: Any, name: str, *default: Any) -> Any:
    try:
        return run.attribute(owner, name)
    except AttributeError:
        if default:
            return default[0]
        raise


@handles(print, builtins.breakpoint)
def _print(run: Interpreter, *values: Any, **keywords: Any) -> None:
    if values and not run.trace.quiet:
        print(*trees.mapped(numbers.example_of, values), **keywords)


HANDLERS[type] = lambda run, value: run.outside.admit(
    run.trace.recorder.hold(plain_type(value)), "a type"
)
HANDLERS[isinstance] = lambda run, value, kinds: issubclass(plain_type(value), kinds)


@handles(len)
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


@handles(range)
def _range(run: Interpreter, *bounds: Any) -> Any:
    if len(bounds) == 1 and getattr(bounds[0], "counts", None):
        return Edges(sequences.positions(bounds[0].counts[:]))
    return range(*bounds)


@handles(zip)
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


@handles(enumerate)
def _enumerate(run: Interpreter, values: Any, start: Any = 0) -> Any:
    items = run.items(values)
    if varies(items) and start == 0:
        return _lazily(sequences.zipped([sequences.positions(items), items]))
    return _lazily(list(enumerate(run.fixed_items(items, "`enumerate` with a start"), start)))


@handles(map)
def _map(run: Interpreter, function: Any, *iterables: Any) -> Any:
    rows = run.items(_zip(run, *iterables))
    return _lazily(edge_reductions.mapped(lambda row: run.call_with(function, *row), rows))


@handles(filter)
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


HANDLERS[max] = functools.partial(_extreme, reducers.MAX)
HANDLERS[min] = functools.partial(_extreme, reducers.MIN)
