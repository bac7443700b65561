"""`sorted` over edges. No data moves: the loop keeps its keys, and a slice filters by rank."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from gdsl.errors import CompileError
from gdsl.frontend.arrays.arithmetic import promoted, shapes_differ, where
from gdsl.frontend.arrays.casts import finest
from gdsl.frontend.arrays.context import current
from gdsl.frontend.arrays.scopes import Scope, meeting
from gdsl.frontend.arrays.tracer import Tracer, kind_of
from gdsl.frontend.language import edge_reductions
from gdsl.frontend.language.sequences import Each, Edges, is_one_loop
from gdsl.ir import elementwise as ew
from gdsl.ir import rows
from gdsl.ir.core import INT64, Node
from gdsl.ir.host import RANK
from gdsl.ir.leaves import ROW_ID


def is_sorted(value: Any) -> bool:
    return isinstance(value, list | tuple) and is_one_loop(value[:]) and bool(value[0].loop.order)


@contextlib.contextmanager
def inside(items: Sequence[Any]) -> Iterator[tuple[Scope, tuple[Tracer, ...], Any]]:
    """The loop that `items` is, with its conditions and its value."""
    if not is_one_loop(items):
        raise CompileError(
            "Only one loop over edges can be sorted, but this list is nested or has other parts.",
            "Sort each part by itself.",
        )
    with items[0].entered() as each:
        yield each.loop, each.conditions, each.value


def rank(loop: Scope, conditions: Sequence[Tracer], keys: Sequence[Tracer]) -> Tracer:
    """Each edge's place among those that pass the `conditions`."""
    current().effects.refuse_in_functor("A sort over edges")
    scope = meeting([*keys, *conditions], loop)
    current().require_rows(scope.space)
    active = ew.all_of([condition.within(scope) for condition in conditions])
    nodes = (rows.broadcast(key.within(scope), key.example_shape, scope.space) for key in keys)
    return Tracer(ew.cast(RANK(scope.index, active, *nodes), INT64), scope)


def _position(loop: Scope, conditions: Sequence[Tracer]) -> Tracer:
    return rank(loop, conditions, [Tracer(key, loop.holding(key)) for key in loop.order])


def _flipped(key: Node) -> Node:
    return ew.negative(key) if key.is_float else ew.subtract(-1, key)  # which cannot overflow


def by_key(items: Sequence[Any], key: Callable[[Any], Any], reverse: bool = False) -> Edges:
    with inside(items) as (loop, conditions, value):
        keys = []
        for part in found if isinstance(found := key(value), tuple | list) else [found]:
            number = finest(promoted([part], "i")[0] if kind_of(part) != "f" else part)
            if number.node.size != 1 or number.rows:
                advice = "A key must be one number. To sort each element, use `np.sort`."
                raise shapes_differ("order the edges by", [number], advice)
            node = rows.reshape(number.within(meeting([number], loop)), ())
            keys.append(_flipped(node) if reverse else node)
        loop.order = (*keys, *loop.order)
    return Edges([Each(loop, conditions, value)])


def backwards(items: Sequence[Any]) -> Edges:
    with inside(items) as (loop, conditions, value):
        loop.order = tuple(map(_flipped, [*loop.order, ROW_ID(space=loop.space)]))
    return Edges([Each(loop, conditions, value)])


def positions(items: Sequence[Any]) -> list[Each]:
    with inside(items) as (loop, conditions, _):
        return [Each(loop, conditions, _position(loop, conditions))]


def numbered(items: Sequence[Any]) -> list[Each]:
    """Each value after a number that rises along the list."""
    with inside(items) as (loop, conditions, value):
        own = Tracer(ROW_ID(space=loop.space), loop)
        return [Each(loop, conditions, (_position(loop, conditions) if loop.order else own, value))]


def forwards(span: slice) -> tuple[bool, Any, Any]:
    """Whether to turn a list round first, and the bounds of `span` in what that gives."""
    step = 1 if span.step is None else operator.index(span.step)
    if step not in (1, -1):
        raise CompileError(
            f"Sorted edges are sliced with a step of {step}.",
            "Filter on the counter of `enumerate` instead.",
        )
    bounds = [None if x is None else whole_number(x) for x in (span.start, span.stop)]
    start, stop = (x if x is None or step == 1 else -1 - x for x in bounds)
    return step == -1, start, stop


def whole_number(position: Any) -> Any:
    if isinstance(position, Tracer) and not position.ndim and not position.node.is_float:
        return position
    return operator.index(position)


def from_start(position: Any, length: Any) -> Any:
    if isinstance(position, Tracer):
        return where(position < 0, position + length, position)
    return position + length if position < 0 else position


def at(items: Sequence[Any], position: Any) -> Any:
    """`items[position]`. Where Python would raise an `IndexError`, it is zero."""
    length = edge_reductions.count(items)
    if not isinstance(position, slice):
        wanted = from_start(whole_number(position), length)
        with inside(items) as (loop, conditions, value):
            is_wanted = _position(loop, conditions) == wanted
            return edge_reductions.only(value, loop, [*conditions, is_wanted])
    turned, start, stop = forwards(position)
    with inside(backwards(items) if turned else items) as (loop, conditions, value):
        place = _position(loop, conditions)
        tests = ((np.greater_equal, start), (np.less, stop))
        window: Any = [test(place, from_start(x, length)) for test, x in tests if x is not None]
    return Edges([Each(loop, (*conditions, *window), value)])
