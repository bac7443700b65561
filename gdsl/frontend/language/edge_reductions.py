"""Reductions over edges, as they are traced. All are built from a few reducers of the IR."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gdsl.errors import CompileError
from gdsl.frontend.arrays import integers
from gdsl.frontend.arrays.arithmetic import elementwise, promoted, shapes_differ, where
from gdsl.frontend.arrays.casts import finest, floating
from gdsl.frontend.arrays.context import current
from gdsl.frontend.arrays.scopes import Scope, meeting
from gdsl.frontend.arrays.tracer import Tracer, as_tracer, kind_of
from gdsl.frontend.arrays.ufuncs import sqrt_or_zero
from gdsl.frontend.language.branches import select
from gdsl.frontend.language.handles import Handle
from gdsl.frontend.language.reverse_edges import sum_without_pairs
from gdsl.frontend.language.sequences import Each, is_one_loop
from gdsl.ir import elementwise as ew
from gdsl.ir import reducers
from gdsl.ir.core import INT32
from gdsl.ir.leaves import ROW_ID, STOP_GRADIENT
from gdsl.ir.relations import reduce


def mapped(function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    return [_mapped_item(function, item) for item in items]


def _mapped_item(function: Callable[[Any], Any], item: Any) -> Any:
    if not isinstance(item, Each):
        return function(item)
    with item.entered() as each:
        return Each(each.loop, each.conditions, _mapped_item(function, each.value))


def over_edges(
    reducer: reducers.Reducer,
    value: Any,
    loop: Scope,
    conditions: Sequence[Tracer],
    *extras: Tracer,
) -> Tracer:
    """One reducer over a loop that is still open. The `extras` come from outside the loop."""
    value = as_tracer(value)
    scope = meeting([value, *conditions, *extras], loop)
    is_paired_sum = scope is not loop and reducer is reducers.SUM
    if is_paired_sum and (found := sum_without_pairs(value, loop, conditions)) is not None:
        return found
    current().require_rows(scope.space)
    active = ew.all_of([condition.within(scope) for condition in conditions])
    more = (scope.at_vertex(extra.within(scope.parent)) for extra in extras)
    node = reduce(reducer, value.within(scope), scope.index, scope.vertices, active, *more)
    return Tracer(scope.in_parent(node), scope.parent)


def only(value: Any, loop: Scope, conditions: Sequence[Tracer]) -> Any:
    """`value` at the one edge that passes the conditions, or zero if none does."""
    if isinstance(value, tuple | list):
        return tuple(only(part, loop, conditions) for part in value)
    if isinstance(value, Handle):
        found = over_edges(reducers.SUM, value.id, loop, conditions)
        assert found.scope is not None
        return dataclasses.replace(value, scope=found.scope, index=ew.cast(found.node, INT32))
    return over_edges(reducers.SUM, promoted([value], "i")[0], loop, conditions)


def reduced(item: Any, step: Callable[[Any, Scope, Sequence[Tracer]], Any], unit: Any) -> Any:
    """`step` reduces one loop, and `unit(value)` stands in for an item that is not there."""
    if not isinstance(item, Each):
        return item
    with item.entered() as each:
        value = reduced(each.value, step, unit)
        if each.loop:
            return step(value, each.loop, each.conditions)
        return where(functools.reduce(operator.and_, each.conditions), value, unit(value))


def _plain(reducer: reducers.Plain, items: Sequence[Any]) -> list[Any]:
    def step(value: Any, loop: Scope, conditions: Sequence[Tracer]) -> Tracer:
        result = over_edges(reducer, promoted([value], "i")[0], loop, conditions)
        return integers.typed(result, [value], may_grow=reducer is reducers.SUM)

    def unit(value: Any) -> Any:
        return reducer.fold.unit(promoted([value], "i")[0].dtype)

    return [reduced(item, step, unit) for item in items]


def total(items: Sequence[Any], start: Any = 0) -> Any:
    start = current().host.plain(start)
    # Python's `sum` keeps the type of small integers, unless `start` has a wider one.
    items = items if type(start) is int else mapped(integers.in_64_bits, items)
    terms = map(current().host.plain, [start, *_plain(reducers.SUM, items)])
    return functools.reduce(operator.add, terms)


def count(items: Sequence[Any]) -> Any:
    def one(value: Any, loop: Scope, conditions: Sequence[Tracer]) -> Tracer:
        if conditions or isinstance(value, Tracer):
            return over_edges(reducers.SUM, value, loop, conditions)
        degree = next(
            d for end, d in loop.graph.degrees.items() if loop.graph.ends[end] is loop.index
        )
        return Tracer(loop.in_parent(degree), loop.parent)

    counts = [reduced(item, one, lambda _: 0) for item in mapped(lambda _: 1, items)]
    return functools.reduce(operator.add, counts) if counts else 0


def mean(items: Sequence[Any]) -> Tracer:
    return floating(total(mapped(integers.in_64_bits, items))) / np.maximum(count(items), 1)


def unbounded_extreme(reducer: reducers.Plain, items: Sequence[Any]) -> Tracer:
    """Infinite where there are no items."""
    parts = _plain(reducer, items)
    return functools.reduce(
        functools.partial(elementwise, reducer.fold.combine, selects=True), parts
    )


def extreme(reducer: reducers.Plain, items: Sequence[Any], default: Any = 0) -> Tracer:
    exists, found = count(items) > 0, unbounded_extreme(reducer, items)
    if kind_of(found) == "i" and kind_of(default) == "f":
        found = where(exists, found, 0)  # or the end of its type would pass for a large integer
    return where(exists, found, default)


def at_extreme(reducer: reducers.Plain, items: Sequence[Any], key: Any, default: Any) -> Any:
    """`max(items, key=key)`: the first item with the best key."""
    if not is_one_loop(items):
        raise CompileError("`key=` works on one loop over edges.", "Reduce each part by itself.")
    with items[0].entered() as each:
        loop, filters, value = each.loop, each.conditions, each.value
        score = finest(key(value))
        if score.node.size != 1:
            raise shapes_differ("order the edges by", [score], "A key must be one number.")
        scope = meeting([score, *filters], loop)
        ids = Tracer(ROW_ID(space=scope.space), scope)
        best = over_edges(reducers.WINNERS[reducer], score.reshape(()), loop, filters)
        first = over_edges(reducers.MIN, ids, loop, filters)  # wins if every key is infinite
        result = only(value, loop, [ids == where(best == reducers.NO_WINNER, first, best)])
    return result if default is None else select(count(items) > 0, result, default)


def var(items: Sequence[Any]) -> Tracer:
    items = mapped(floating, items)
    if any(isinstance(item, Each) and isinstance(item.value, Each) for item in items):
        raise CompileError(
            "A variance over nested edge loops cannot be compiled.",
            "Take `gdsl.mean` of the values and of their squares.",
        )

    if len(items) > 1:  # the parts' means are rounded, which matters less once they are small
        origin = mean(items)
        origin = origin.like(STOP_GRADIENT(origin.node))
        items = mapped(lambda x: x - origin, items)

    def moment(reducer: reducers.Reducer, item: Any) -> Any:
        if reducer is reducers.SPREAD and not getattr(item, "loop", None):
            return 0.0
        return reduced(item, functools.partial(over_edges, reducer), lambda _: 0)

    seen, spread = count(items[:1]), moment(reducers.SPREAD, items[0])
    centre = moment(reducers.CENTRE, items[0])
    for item in items[1:]:  # Chan's formula, as in the reducer's own merge
        more, offset = count([item]), moment(reducers.CENTRE, item) - centre
        share = more / np.maximum(seen + more, 1)
        spread = spread + moment(reducers.SPREAD, item) + offset * offset * (seen * share)
        seen, centre = seen + more, centre + offset * share
    if len(items) == 1 and not getattr(items[0], "loop", None):
        spread = centre - centre
    return spread / np.maximum(seen, 1)


def std(items: Sequence[Any]) -> Tracer:
    return sqrt_or_zero(var(items))  # so that equal values have no gradient


def _weights(items: Sequence[Any]) -> tuple[list[Any], Tracer, Tracer]:
    items = mapped(floating, items)
    peak = as_tracer(unbounded_extreme(reducers.MAX, items))
    peak = peak.like(STOP_GRADIENT(peak.node))
    weights = mapped(lambda score: elementwise(ew.softmax_weight, score, peak), items)
    return weights, peak, total(weights)


def softmax(items: Sequence[Any]) -> list[Any]:
    if len(items) > 1 and all(is_one_loop([item]) for item in items):
        return _softmax_of_loops(items)
    weights, _, summed = _weights(items)
    scale = summed.like(ew.normaliser(summed.node))
    return mapped(lambda weight: weight * scale, weights)


def _softmax_of_loops(loops: Sequence[Any]) -> list[Any]:
    """Each loop's scores are shifted by its own peak, so that none waits for the others' passes."""
    parts = [_weights([loop]) for loop in loops]
    peak = functools.reduce(functools.partial(elementwise, ew.maximum), [x[1] for x in parts])
    summed = sum(elementwise(ew.softmax_weight, own, peak) * part for _, own, part in parts)
    result = []
    for weights, own, _ in parts:
        shifted = summed * elementwise(ew.softmax_weight, where(np.isinf(peak), 0, peak), own)
        scale = elementwise(ew.normaliser, where(own == -np.inf, 0, shifted))
        result += mapped(functools.partial(operator.mul, scale), weights)
    return result


def logsumexp(items: Sequence[Any]) -> Tracer:
    if any(isinstance(item, Each) and isinstance(item.value, Each) for item in items):
        inner = functools.partial(reduced, unit=lambda _: -np.inf, step=_logsumexp_of_loop)
        items = list(map(inner, items))
    _, peak, summed = _weights(items)
    return where(np.isinf(peak), 0, peak) + np.log(summed)


def _logsumexp_of_loop(value: Any, loop: Scope, conditions: Sequence[Tracer]) -> Tracer:
    return logsumexp([Each(loop, tuple(conditions), value)])
