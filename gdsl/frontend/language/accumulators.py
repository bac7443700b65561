"""Loop-carried variables of an edge loop, recognised as reductions.

The body is traced once, with a placeholder for each. Where the new value is the placeholder
combined with terms that do not depend on it, the loop is a reduction of those terms.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gdsl.errors import CompileError
from gdsl.frontend.arrays import casts, integers
from gdsl.frontend.arrays.aliasing import memory_of, unshared
from gdsl.frontend.arrays.arithmetic import as_bool, elementwise, promoted, where
from gdsl.frontend.arrays.context import current
from gdsl.frontend.arrays.scopes import Scope, meeting
from gdsl.frontend.arrays.tracer import Tracer, as_tracer, is_numeric
from gdsl.frontend.language import custom_reduction
from gdsl.frontend.language.branches import Unusable
from gdsl.frontend.language.edge_reductions import over_edges
from gdsl.ir import elementwise as ew
from gdsl.ir import reducers, rows
from gdsl.ir.core import FLOAT64, Node, Type, walk
from gdsl.ir.leaves import placeholder
from gdsl.ir.relations import GATHER


def order_dependent(name: str) -> CompileError:
    return CompileError(
        f"`{name}` carries a value from one edge to the next in a way that depends on their order.",
        "An accumulator starts as a number, is updated only by one of `+`, `*`, `max`, `min`, "
        "`and` and `or`, and is not otherwise read in the loop. For the best edge write "
        "`max(..., key=...)`, and for another associative update `gdsl.reduce`.",
        current().user_line,
    )


def escaped(name: str) -> Unusable:
    return Unusable(
        CompileError(
            f"`{name}` is set inside an edge loop and used after it, where it would be the value "
            "of whichever edge came last.",
            "Reduce over the edges instead, with `sum`, `gdsl.mean` or `gdsl.max`.",
        )
    )


class _Term(NamedTuple):
    op: ew.Elementwise
    value: Node
    conditions: tuple[Node, ...] = ()


class _NoReduction(Exception):
    pass


class Carried:
    """A loop-carried variable. `initial` is its value before the loop."""

    def __init__(self, name: str, initial: Any, loop: Scope) -> None:
        self.name, self.initial, self._loop = name, initial, loop
        self._stand_in: Tracer | None = None

    def read(self) -> Tracer:
        if isinstance(self.initial, Carried):
            self.initial = self.initial.read()
        if isinstance(self.initial, Unusable):
            raise self.initial.error
        if not is_numeric(self.initial):
            raise order_dependent(self.name)
        if self._stand_in is None:
            initial = as_tracer(unshared(self.initial))
            node = placeholder(Type(self._loop.space, initial.example_shape, initial.dtype))
            current().unusable[node] = order_dependent(self.name)
            if casts.is_weak(initial):  # as `total = 0.0` is, which takes the type of its terms
                current().precision.unrounded[node] = functools.partial(ew.cast, node, FLOAT64)
            self._stand_in = Tracer(node, self._loop, initial.argument if initial.ndim else "")
            self._stand_in.memory += memory_of(self.initial)
        return self._stand_in

    def after(self, new: Any, filters: Sequence[Tracer]) -> Any:
        """The value after the loop, given the value at the end of its body."""
        if new is self or new is self._stand_in:
            return self.initial
        if self._stand_in is None or not isinstance(new, Tracer):
            return new if isinstance(new, Unusable) else escaped(self.name)
        carry, node = self._stand_in.node, new.within(meeting([new], self._loop))
        self._depends = {carry}
        for part in walk([node], stop=lambda x: x.serial < carry.serial):
            if not self._depends.isdisjoint(part.args):
                self._depends.add(part)
        if node not in self._depends:
            return escaped(self.name)
        try:
            terms = self._terms(node)
            if len({term.op for term in terms}) > 1:
                raise _NoReduction
        except _NoReduction:
            return Unusable(current().unusable[carry])
        start = unshared(self.initial)
        total = functools.reduce(functools.partial(self._apply, filters), _paired(terms), start)
        return total if casts.is_wide(new) else casts.adopted(total)

    def _terms(self, node: Node) -> list[_Term]:
        terms: list[_Term] = []
        while self._stand_in is not None and node is not self._stand_in.node:
            mine = [arg for arg in node.args if arg in self._depends]
            others = [arg for arg in node.args if arg not in self._depends]
            if node.op is rows.BROADCAST or _widens(node) or self._is_paired(node):
                node = mine[0]
            elif node.op is ew.where:
                return [*self._branch_terms(*node.args), *reversed(terms)]
            elif len(mine) == 1 and node.op in _COMBINING:
                terms.append(_Term(node.op, others[0]))
                node = mine[0]
            elif mine == [node.args[0]] and node.op in (ew.subtract, ew.divide):
                inverse = (
                    ew.negative(others[0]) if node.op is ew.subtract else ew.divide(1, others[0])
                )
                terms.append(_Term(ew.add if node.op is ew.subtract else ew.multiply, inverse))
                node = mine[0]
            else:
                raise _NoReduction
        return terms[::-1]

    def _is_paired(self, node: Node) -> bool:
        """Whether it only carries a value of this loop's edge to the pairs of edges."""
        pairs = self._loop.pairs
        return node.op is GATHER and pairs is not None and node.args[1] is pairs.indices[1]

    def _branch_terms(self, condition: Node, first: Node, second: Node) -> list[_Term]:
        if condition in self._depends:
            return self._selection_terms(condition, first, second)
        terms, sides = [], []
        for side, taken in ((first, condition), (second, ew.not_(condition))):
            if side in self._depends:
                sides.append((self._terms(side), taken))
            elif side.dtype.kind == "b" and (flag := rows.uniform_value(side)) is not None:
                sides.append(([_Term(ew.or_ if flag else ew.and_, side)], taken))  # found = True
            else:
                raise _NoReduction
        while all(own for own, _ in sides) and sides[0][0][0] == sides[1][0][0]:
            terms.append(sides[0][0].pop(0))  # from before the branch
            sides[1][0].pop(0)
        for own, taken in sides:
            terms += [term._replace(conditions=(taken, *term.conditions)) for term in own]
        return terms

    def _selection_terms(self, condition: Node, first: Node, second: Node) -> list[_Term]:
        """`if value > best: best = value`, which is also how Python's `max` and `or` go."""
        filters: tuple[Node, ...] = ()
        if condition.op is ew.and_ and (condition.args[0] in self._depends) != (
            condition.args[1] in self._depends
        ):
            other, condition = sorted(condition.args, key=self._depends.__contains__)
            filters = (other,)
        sides = [_bare(first), _bare(second)]
        new = [side for side in (first, second) if side not in self._depends]
        if len(new) != 1 or condition.op not in (ew.less, ew.less_equal):
            raise _NoReduction
        compared = [_bare(arg) for arg in condition.args]
        if compared not in (sides, sides[::-1]) or (filters and new[0] is not first):
            raise _NoReduction
        if new[0] is first:  # a comparison with NaN fails, so such an edge is passed over
            filters = (*filters, ew.equal(first, first))
        before = self._terms(second if new[0] is first else first)
        return [*before, _Term(ew.minimum if compared == sides else ew.maximum, new[0], filters)]

    def _apply(self, filters: Sequence[Tracer], total: Any, term: _Term) -> Tracer:
        loop = self._loop
        value, *conditions = (Tracer(x, loop.holding(x)) for x in (term.value, *term.conditions))
        reducer = {ew.add: reducers.SUM, ew.maximum: reducers.MAX, ew.minimum: reducers.MIN}.get(
            term.op
        )
        unit = reducer.fold.unit(value.dtype) if reducer else term.op is not ew.or_
        for wide in (condition for condition in conditions if condition.ndim):
            value = where(wide, value, unit)
        active = [*filters, *(condition for condition in conditions if not condition.ndim)]
        if term.op is ew.multiply:
            return total * custom_reduction.reduce_loop(np.multiply, value, loop, active, 1.0)
        if reducer:
            result = elementwise(term.op, total, over_edges(reducer, value, loop, active))
            return integers.typed(result, [total, value], may_grow=term.op is ew.add)
        if value.dtype.kind != "b":
            raise order_dependent(self.name)
        votes = promoted([value if term.op is ew.or_ else ~value], "i")[0]
        some = over_edges(reducers.SUM, votes, loop, active) > 0
        return as_bool(total) | some if term.op is ew.or_ else as_bool(total) & ~some


_COMBINING = (ew.add, ew.multiply, ew.maximum, ew.minimum, ew.or_, ew.and_)


def _paired(terms: list[_Term]) -> list[_Term]:
    """`total + a - b` sums `a - b`. Two sums would lose the digits that the difference has."""
    paired: list[_Term] = []
    for term in terms:
        last = paired[-1] if paired else None
        alike = last and (last.conditions, last.value.dtype) == (term.conditions, term.value.dtype)
        alike = alike and len({x.value.space for x in (*paired[-1:], term)} - {None}) < 2
        if last and alike and term.op is ew.add and ew.negative in (last.value.op, term.value.op):
            paired[-1] = term._replace(value=ew.add(last.value, term.value))
        else:
            paired.append(term)
    return paired


def _widens(node: Node) -> bool:
    if node.op not in (ew.CAST, ew.ADOPT):
        return False
    return "bif".index(node.dtype.kind) >= "bif".index(node.args[0].dtype.kind)


def _bare(node: Node) -> Node:
    while _widens(node):
        node = node.args[0]
    return node
