"""Python's builtins and `math`, on traced values and on lists over edges."""

from __future__ import annotations

import ast
import builtins
import copy
import functools
import itertools
import math
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from gdsl.errors import CompileError
from gdsl.frontend.arrays import numbers, text
from gdsl.frontend.arrays.arithmetic import shapes_differ, where
from gdsl.frontend.arrays.casts import python_float
from gdsl.frontend.arrays.state import State
from gdsl.frontend.arrays.tracer import Tracer, as_tracer
from gdsl.frontend.interpreter import catching, identity, lookups, python_types
from gdsl.frontend.interpreter.frames import Generator
from gdsl.frontend.interpreter.operators import OPERATORS, operate
from gdsl.frontend.interpreter.python_api import HANDLERS, call_library, handles
from gdsl.frontend.language import edge_reductions, ieee, ordering, reductions, sequences
from gdsl.frontend.language.branches import select, usable
from gdsl.frontend.language.definitions import nested_code
from gdsl.frontend.language.handles import Handle
from gdsl.frontend.language.sequences import Each, Edges, EdgeTuple, varies
from gdsl.frontend.program import trees
from gdsl.frontend.program.randomness import seed
from gdsl.ir import reducers

if TYPE_CHECKING:
    from gdsl.frontend.interpreter.calls import Interpreter

_MISSING = object()
_NEVER_RAISE = "float tanh atan atan2 asinh erf erfc fabs cbrt copysign hypot degrees radians"
_ITERATOR: type = type(iter([]))
_GIVE_INTEGERS = "int round floor ceil trunc"


def _listed(items: list[Any]) -> list[Any]:
    return Edges(items) if varies(items) else items


def _lazily(items: list[Any], kind: type = _ITERATOR) -> Any:
    return Generator(items.copy, python_type=kind)


def _scalar(name: str, value: Any) -> Tracer:
    x = as_tracer(value)
    if x.ndim and x.example_shape.count(1) != x.ndim:
        advice = "It takes one number. For each element, use NumPy's function, as in `np.exp(x)`."
        raise shapes_differ(f"apply `{name}` to", [x], advice)
    return x.reshape(())


def _on_scalars(
    name: str, plain: Callable[..., Any], traced: Callable[..., Any]
) -> Callable[..., Any]:
    short = name.removeprefix("math.")

    def handler(run: Interpreter, *args: Any) -> Any:
        if not run.is_traced(list(args), numbers=False):
            values = list(map(run.plain, args))
            return numbers.apply(_raising(run, name) or plain, *values)
        operands = [
            _scalar(name, x.id if name == "int" and isinstance(x, Handle) else x) for x in args
        ]
        is_whole = short in _GIVE_INTEGERS.split() and len(args) == 1
        is_test = short.startswith("is")
        is_safe = is_test or short in _NEVER_RAISE.split()
        if not is_safe and not (is_whole and operands[0].dtype.kind != "f"):
            advice = "Test the argument first, or the result with `math.isfinite`."
            catching.may_raise(f"`{name}`", advice, ValueError, OverflowError)
        if name == "round" and not is_whole:
            return traced(*operands)
        return python_types.typed(
            traced(*operands), bool if is_test else int if is_whole else float
        )

    return handler


def _raising(run: Interpreter, name: str) -> Any:
    """Python's own function from `math`, if a handler waits for its errors."""
    if not run.catchers or not name.startswith("math.") or not python_types.in_users_code():
        return None
    return getattr(math, name.removeprefix("math."))


for _name, _traced in ieee.FUNCTIONS.items():
    HANDLERS[getattr(math, _name)] = _on_scalars(
        f"math.{_name}", getattr(ieee.ieee_math, _name), _traced
    )
HANDLERS |= {
    float: _on_scalars("float", float, python_float),
    int: _on_scalars("int", int, lambda x: x.astype(int)),
    round: _on_scalars("round", round, lambda x, digits=0: np.round(x, int(digits))),
    bool: lambda run, x=False: run.truth(x),
    pow: functools.partial(operate, ast.Pow()),
    divmod: lambda run, x, y: tuple(operate(op, run, x, y) for op in (ast.FloorDiv(), ast.Mod())),
    operator.is_: lambda run, a, b: identity.identical(a, b),
    operator.is_not: lambda run, a, b: not identity.identical(a, b),
    operator.contains: lookups.contains,
    operator.getitem: lambda run, owner, key: run.subscript(owner, key),
    id: lambda run, value: identity.address(value),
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
    itertools.chain: lambda run, *parts: _lazily(
        [x for part in parts for x in run.items(part)], itertools.chain
    ),
    setattr: lambda run, owner, name, value: run.set_attribute(owner, run.plain(name), value),
    callable: lambda run, value: callable(value),
    super: lambda run, *args: super(*args),
    slice: lambda run, *bounds: slice(*bounds),
    functools.partial: lambda run, f, /, *args, **keywords: functools.partial(f, *args, **keywords),
}
HANDLERS |= {f: functools.partial(operate, syntax()) for syntax, f in OPERATORS.items()}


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


@handles(abs)
def _abs(run: Interpreter, value: Any) -> Any:
    result = abs(value := run.plain(value))
    return (
        result if python_types.follows_python([value]) else python_types.from_numpy(result, [value])
    )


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
    return EdgeTuple(items) if varies(items) else tuple(items)


@handles(reversed)
def _reversed(run: Interpreter, values: Any) -> Any:
    if ordering.is_sorted(items := run.items(values)):
        return _lazily(ordering.backwards(items)[:])
    return _lazily(run.fixed_items(items, "`reversed`")[::-1])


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


@handles(copy.deepcopy)
def _deepcopy(run: Interpreter, x: Any, memo: Any = None) -> Any:
    return call_library(run, copy.deepcopy, [_detached(run, x), memo], {})


def _detached(run: Interpreter, value: Any) -> Any:
    """A parameter's copy is another parameter, from which no gradient reaches the first."""
    if isinstance(value, State):
        return value.data
    if type(value) in (list, tuple, dict) and not varies(value := run.plain(value)):
        return trees.like(value, [_detached(run, part) for part in trees.parts(value)])
    return value


@handles(getattr)
def _getattr(run: Interpreter, owner: Any, name: str, *default: Any) -> Any:
    if not default:
        return run.attribute(owner, run.plain(name))
    depth = len(run.trace.control)
    try:
        return run.attribute(owner, run.plain(name), is_optional=True)
    except AttributeError as error:
        catching.require_catchable(error, depth)
        return default[0]


@handles(hasattr)
def _hasattr(run: Interpreter, owner: Any, name: str) -> bool:
    if isinstance(owner, python_types.STAND_INS):
        return python_types.has_attribute(owner, run.plain(name))
    if isinstance(owner, State) and hasattr(np.ndarray, name):
        return hasattr(type(owner), name) or not name.startswith("_")
    return _getattr(run, owner, name, _MISSING) is not _MISSING


@handles(vars)
def _vars(run: Interpreter, *owner: Any) -> Any:
    if not owner:
        return _locals(run)
    try:
        return run.attribute(owner[0], "__dict__", is_optional=True)
    except AttributeError:
        raise TypeError("vars() argument must have __dict__ attribute") from None


@handles(locals)
def _locals(run: Interpreter) -> Any:
    raise CompileError(
        "A compiled function cannot list its variables.", "Name them, or keep them in a dict."
    )


@handles(globals)
def _globals(run: Interpreter) -> Any:
    source = run.captures.source_of(run.frames[-1].function)
    return run.captures.admit(f"{source}.__globals__", "globals()")


@handles(eval)
def _eval(run: Interpreter, source: Any, *namespaces: Any) -> Any:
    code = compile(run.plain(source).strip(), "<string>", "eval")
    if not namespaces and any(part.co_names for part in nested_code(code)):
        raise CompileError(
            "`eval` would read names that gdsl cannot follow.",
            "Write the expression out, or pick a function from a dict.",
        )
    return eval(code, *run.for_native(namespaces or ({},)))


@handles(exec)
def _exec(run: Interpreter, *args: Any) -> None:
    raise CompileError("`exec` would run only while compiling.", "Write the statements out.")


@handles(__import__)
def _import(
    run: Interpreter,
    name: Any,
    globals: Any = None,
    locals: Any = None,
    fromlist: Any = (),
    level: int = 0,
) -> Any:
    return run.captures.imported(run.plain(name), globals, run.for_native(fromlist), level)


@handles(print, builtins.breakpoint)
def _print(run: Interpreter, *values: Any, **keywords: Any) -> None:
    if values and not run.trace.quiet:
        print(*trees.mapped(numbers.example_of, values), **keywords)


@handles(type)
def _type(run: Interpreter, value: Any) -> Any:
    kind = python_types.answer(value, lambda kind: kind, "`type`")
    return run.captures.admit(run.trace.recorder.hold(kind), "a type")


@handles(isinstance)
def _isinstance(run: Interpreter, value: Any, kinds: Any) -> bool:
    def is_one(kind: type) -> bool:
        return issubclass(kind, kinds)

    return python_types.answer(value, is_one, "`isinstance`")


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
        return _lazily(sequences.zipped(columns), zip)
    return _lazily(list(zip(*columns, strict=strict)), zip)


@handles(enumerate)
def _enumerate(run: Interpreter, values: Any, start: Any = 0) -> Any:
    items = run.items(values)
    if ordering.is_sorted(items):
        counter = edge_reductions.mapped(lambda i: i + start, ordering.positions(items))
        return _lazily(sequences.zipped([counter, items]), enumerate)
    if varies(items) and start == 0:
        return _lazily(sequences.zipped([sequences.positions(items), items]), enumerate)
    counted = enumerate(run.fixed_items(items, "`enumerate` with a start"), start)
    return _lazily(list(counted), enumerate)


@handles(map)
def _map(run: Interpreter, function: Any, *iterables: Any) -> Any:
    rows = run.items(_zip(run, *iterables))
    return _lazily(edge_reductions.mapped(lambda row: run.call_with(function, *row), rows), map)


@handles(filter)
def _filter(run: Interpreter, test: Any, values: Any) -> Any:
    def kept(item: Any) -> list[Any]:
        if not isinstance(item, Each):
            passes = run.truth(run.call_with(test, item) if test else item)
            return [item] * passes if isinstance(passes, bool) else [Each(None, (passes,), item)]
        with item.entered() as each:
            return [sequences.guarded(x, each.control) for x in kept(each.value)]

    return _lazily([x for item in run.items(values) for x in kept(item)], filter)


def _extreme(
    reducer: reducers.Plain, run: Interpreter, *args: Any, key: Any = None, default: Any = _MISSING
) -> Any:
    items, name = run.items(args[0]) if len(args) == 1 else list(args), reducer.name
    score = functools.partial(run.call_with, key) if key else run.plain
    if not items and default is not _MISSING:
        return default
    if items and all(isinstance(item, Each) for item in items):
        if default is None:
            raise CompileError(
                f"Whether this `{name}` is `None` depends on the graph.",
                "Give a number as the default, or test `v.in_degree == 0`.",
            )
        if default is _MISSING:
            catching.may_raise(f"`{name}` of no items", "Give it a `default=`.", ValueError)
    default = None if default is _MISSING else default
    if ordering.is_sorted(items) and key:  # a tie goes to the first in that order
        best = ordering.at(ordering.by_key(items, score, reducer is reducers.MAX)[:], 0)
        return best if default is None else select(edge_reductions.count(items) > 0, best, default)
    if varies(items) and key:
        return edge_reductions.at_extreme(reducer, items, score, default)
    if varies(items):
        items = edge_reductions.mapped(functools.partial(_one_number, name), items)
        return edge_reductions.extreme(reducer, items, 0 if default is None else default)
    if not items:
        return getattr(builtins, name)(items)
    scores = list(map(score, items))
    text.require_known(scores)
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
