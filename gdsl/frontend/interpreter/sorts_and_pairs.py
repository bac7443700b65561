"""The standard library's sorts and combinations, on lists over edges."""

from __future__ import annotations

import functools
import heapq
import itertools
import operator
import statistics
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

import gdsl.frontend.language.order_statistics  # noqa: F401  (it registers NumPy's sorts)
from gdsl.errors import CompileError
from gdsl.frontend.interpreter import catching
from gdsl.frontend.interpreter.frames import Generator
from gdsl.frontend.interpreter.python_api import HANDLERS, call_library
from gdsl.frontend.language import ordering, sequences
from gdsl.frontend.language.edge_arrays import EdgeArray
from gdsl.frontend.language.sequences import Each, varies

if TYPE_CHECKING:
    from gdsl.frontend.interpreter.calls import Interpreter


def _over_edges(function: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Register our version of `function`, for when it is given a list over edges."""

    def register(ours: Callable[..., Any]) -> Callable[..., Any]:
        def handler(run: Interpreter, *args: Any, **keywords: Any) -> Any:
            lists = list | Generator | EdgeArray
            given = [run.items(x) if isinstance(x, lists) else x for x in args]
            if any(map(varies, given)):
                return ours(run, *given, **keywords)
            return call_library(run, function, given, run.with_key(keywords))

        HANDLERS[function] = handler
        return ours

    return register


@_over_edges(sorted)
def _sorted(run: Interpreter, items: list[Any], *, key: Any = None, reverse: Any = False) -> Any:
    score = functools.partial(run.call_with, key) if key else run.plain
    return ordering.by_key(items, score, bool(run.truth(reverse)))


def _first(reverse: bool, run: Interpreter, n: Any, items: list[Any], key: Any = None) -> Any:
    ordered = _sorted(run, items, key=key, reverse=reverse)
    return ordering.at(ordered[:], slice(np.maximum(n, 0)))


_over_edges(heapq.nsmallest)(functools.partial(_first, False))
_over_edges(heapq.nlargest)(functools.partial(_first, True))


@_over_edges(statistics.median)
def _median(run: Interpreter, items: list[Any]) -> Any:
    catching.may_raise("`median`", "Test `v.in_degree` first.", statistics.StatisticsError)
    return np.median(EdgeArray(items))


def _tuples(lists: list[list[Any]], chosen: tuple[Any, ...] = ()) -> list[Any]:
    if not lists:
        return [chosen]
    found = []
    for item in lists[0]:
        if isinstance(item, Each):
            with item.entered() as each:
                inner = _tuples([[each.value], *lists[1:]], chosen)
                found += [sequences.guarded(x, each.control) for x in inner]
        else:
            found += _tuples(lists[1:], (*chosen, item))
    return found


@_over_edges(itertools.product)
def _product(run: Interpreter, *lists: Any, repeat: Any = 1) -> Any:
    found = _tuples(list(map(run.items, lists)) * operator.index(repeat))
    return Generator(found.copy, python_type=itertools.product)


def _selections(function: Any, allows: Any, run: Interpreter, items: Any, r: Any = None) -> Any:
    """The tuples in which `allows` holds for the places of any two items."""
    if r is None or not sequences.is_one_loop(items):
        raise CompileError(
            f"`{function.__name__}` takes one loop over edges, and how many to choose.",
            "Write nested loops instead.",
        )

    def kept(item: Any) -> Any:
        if not isinstance(item, Each):
            tests = [allows(a[0], b[0]) for a, b in itertools.combinations(item, 2)]
            return sequences.guarded(tuple(value for _, value in item), tests)
        with item.entered() as each:
            inner, control = kept(each.value), each.control
        if isinstance(inner, Each) and inner.loop is None:  # a filter of the innermost loop
            inner, control = inner.value, [*control, *inner.conditions]
        return sequences.guarded(inner, control)

    found = list(map(kept, _tuples([ordering.numbered(items)] * operator.index(r))))
    return Generator(found.copy, python_type=function)


for _function, _allows in {
    itertools.permutations: operator.ne,
    itertools.combinations: operator.lt,
    itertools.combinations_with_replacement: operator.le,
}.items():
    _over_edges(_function)(functools.partial(_selections, _function, _allows))
