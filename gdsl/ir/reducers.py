"""Reductions as states, with `start`, `step` and `merge`.

Each is written in IR, so that one definition serves every target. The same `merge` joins the pieces
of a hub, the partial sums of threads, and any other way to split the edges. A state is a list of
fields, and its last field is the result.
"""

from __future__ import annotations

import abc
import dataclasses
import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gdsl.ir import elementwise as ew
from gdsl.ir import rows
from gdsl.ir.core import INT32, Node, Space, Type, rewrite, substitute
from gdsl.ir.evaluate import evaluate
from gdsl.ir.leaves import constant, drop_markers, placeholder

Nodes = Sequence[Node]
NO_WINNER = rows.highest(INT32)
_MODERATE = -16, 80  # peaks whose `exp` neither overflows nor pushes a value into underflow


class Item(NamedTuple):
    """The inputs of a reduction step for one edge."""

    active: Node  # false where a filter left the edge out
    values: Nodes
    id: Node  # its original id


class Field(NamedTuple):
    """One part of a state. Reductions in one pass share the fields that have equal keys."""

    key: Hashable
    name: str
    start: Node


class Groups(NamedTuple):
    """For a NumPy meaning: the active edges' ids, the group of each, and how many groups exist."""

    ids: np.ndarray
    of: np.ndarray
    number: int

    def reduce(self, ufunc: np.ufunc, values: np.ndarray, unit: Any) -> np.ndarray:
        if self.number == 1 and len(values):  # a total, as in every check of ids, needs no sorting
            return ufunc.reduceat(values, [0], axis=0).astype(values.dtype, copy=False)
        result = np.full((self.number, *values.shape[1:]), unit, dtype=values.dtype)
        if len(values):
            order = np.argsort(self.of, kind="stable")
            present, starts = np.unique(self.of[order], return_index=True)
            result[present] = ufunc.reduceat(values[order], starts, axis=0)
        return result


class Reducer(abc.ABC):
    """The operands are `arity` values on the edges, and then extras on the vertices."""

    name: str
    arity = 1

    def result_dtype(self, value: Node) -> np.dtype:
        return value.dtype

    @abc.abstractmethod
    def meaning(self, groups: Groups, *operands: np.ndarray) -> np.ndarray:
        """The result in NumPy, from the active edges' values."""

    @abc.abstractmethod
    def start(self, item: Item, extras: Nodes) -> list[Field]: ...

    @abc.abstractmethod
    def step(self, state: Nodes, item: Item, extras: Nodes) -> Nodes: ...

    @abc.abstractmethod
    def merge(self, first: Nodes, second: Nodes, extras: Nodes) -> Nodes: ...

    def speculative_sum(self, state: Nodes, item: Item) -> tuple[Node, Node] | None:
        """If the last field is a sum: a step for it, and its true value after such steps.

        These need only be right when they come out finite. See `passes.speculative_math`.
        """
        return None

    def __repr__(self) -> str:
        return self.name


def _row_of(value: float, like: Node, dtype: np.dtype | None = None) -> Node:
    return rows.filled(value, Type(None, like.shape, dtype or like.dtype))


class Plain(Reducer):
    """A sum, maximum or minimum. With no edges it gives its identity."""

    def __init__(self, fold: rows.Fold, ufunc: np.ufunc) -> None:
        self.name, self.fold, self._ufunc = fold.name, fold, ufunc

    def meaning(self, groups: Groups, *operands: np.ndarray) -> np.ndarray:
        return groups.reduce(self._ufunc, operands[0], self.fold.unit(operands[0].dtype))

    def start(self, item: Item, extras: Nodes) -> list[Field]:
        value = item.values[0]
        unit = _row_of(self.fold.unit(value.dtype), value)
        return [Field((self, item.active, value), "total" if self is SUM else "best", unit)]

    def offered(self, item: Item) -> Node:
        value = item.values[0]
        return ew.where(item.active, value, self.fold.unit(value.dtype))

    def step(self, state: Nodes, item: Item, extras: Nodes) -> Nodes:
        return self.merge(state[:1], [self.offered(item)], extras)

    def merge(self, first: Nodes, second: Nodes, extras: Nodes) -> Nodes:
        return [self.fold.combine(first[0], second[0])]

    def speculative_sum(self, state: Nodes, item: Item) -> tuple[Node, Node] | None:
        return (self.step(state, item, ())[0], state[0]) if self is SUM else None


SUM, MAX, MIN = Plain(rows.SUM, np.add), Plain(rows.MAX, np.maximum), Plain(rows.MIN, np.minimum)


class Winner(Reducer):
    """The id of the first edge that holds the maximum or minimum."""

    def __init__(self, extreme: Plain) -> None:
        self.name, self._extreme = f"arg{extreme.name}", extreme

    def result_dtype(self, value: Node) -> np.dtype:
        return INT32

    def meaning(self, groups: Groups, *operands: np.ndarray) -> np.ndarray:
        values = operands[0]
        best = self._extreme.meaning(groups, values)[groups.of]
        wins = ((values == best) | (values != values)) & (
            values != self._extreme.fold.unit(values.dtype)
        )
        ids = groups.ids.reshape(-1, *(1,) * (values.ndim - 1))
        return groups.reduce(np.minimum, np.where(wins, ids, NO_WINNER), NO_WINNER)

    def start(self, item: Item, extras: Nodes) -> list[Field]:
        (best,) = self._extreme.start(item, extras)
        return [best, Field((self, best.key), "winner", _row_of(NO_WINNER, best.start, INT32))]

    def _beats(self, new: Node, best: Node) -> Node:
        no_better = ew.less_equal(*((new, best) if self._extreme is MAX else (best, new)))
        return ew.and_(ew.not_(no_better), ew.equal(best, best))

    def step(self, state: Nodes, item: Item, extras: Nodes) -> Nodes:
        # Steps come in the order of the ids, so a tie keeps the winner that it has.
        wins = self._beats(self._extreme.offered(item), state[0])
        return [*self._extreme.step(state, item, extras), ew.where(wins, item.id, state[1])]

    def merge(self, first: Nodes, second: Nodes, extras: Nodes) -> Nodes:
        tied = ew.minimum(first[1], second[1])
        winner = ew.where(self._beats(first[0], second[0]), first[1], tied)
        winner = ew.where(self._beats(second[0], first[0]), second[1], winner)
        return [*self._extreme.merge(first, second, extras), winner]


WINNERS = {MAX: Winner(MAX), MIN: Winner(MIN)}


class Moments(Reducer):
    """Welford's running mean, or the sum of squared distances from it.

    Equal values give exactly their value and exactly zero, which sums of squares would not.
    The mean is kept from the first value, its origin, so that a common offset costs no digits.
    """

    def __init__(self, name: str) -> None:
        self.name = name

    def meaning(self, groups: Groups, *operands: np.ndarray) -> np.ndarray:
        values = operands[0]
        origin = groups.reduce(np.maximum, values, 0)
        counts = groups.reduce(np.add, np.ones_like(values), 1)
        values = values - origin[groups.of]
        mean = groups.reduce(np.add, values, 0) / counts
        if self is CENTRE:
            return origin + mean
        return groups.reduce(np.add, (values - mean[groups.of]) ** 2, 0)

    def start(self, item: Item, extras: Nodes) -> list[Field]:
        value = item.values[0]
        count = Field(("count", item.active), "count", constant(0, INT32))
        names = "origin", "mean", self.name
        return [count, *(Field((n, item.active, value), n, _row_of(0, value)) for n in names)]

    def step(self, state: Nodes, item: Item, extras: Nodes) -> Nodes:
        origin = ew.where(ew.and_(item.active, ew.equal(state[0], 0)), item.values[0], state[1])
        value = ew.where(item.active, ew.subtract(item.values[0], origin), state[2])
        count = ew.add(state[0], ew.cast(item.active, INT32))
        offset = ew.subtract(value, state[2])
        mean = ew.add(state[2], ew.multiply(offset, ew.normaliser(ew.cast(count, value.dtype))))
        spread = ew.add(state[3], ew.multiply(offset, ew.subtract(value, mean)))
        return [count, origin, mean, ew.add(origin, mean) if self is CENTRE else spread]

    def merge(self, first: Nodes, second: Nodes, extras: Nodes) -> Nodes:
        count, dtype = ew.add(first[0], second[0]), first[1].dtype
        share = ew.divide(ew.cast(second[0], dtype), ew.cast(ew.maximum(count, 1), dtype))
        origin = ew.where(ew.equal(first[0], 0), second[1], first[1])
        apart = ew.where(ew.equal(second[0], 0), 0, ew.subtract(second[1], origin))
        offset = ew.add(apart, ew.subtract(second[2], first[2]))
        moved = ew.multiply(offset, share)
        gain = ew.multiply(moved, ew.multiply(offset, ew.cast(first[0], dtype)))
        mean, spread = ew.add(first[2], moved), ew.add(ew.add(first[3], second[3]), gain)
        return [count, origin, mean, ew.add(origin, mean) if self is CENTRE else spread]


CENTRE, SPREAD = Moments("centre"), Moments("spread")


@dataclasses.dataclass(frozen=True, repr=False)
class SoftmaxSum(Reducer):
    """The sum of `softmax_weight(score, peak) * value` in one pass, rescaled as the peak rises.

    `layout` is the shape in which the scores broadcast against the values.
    """

    layout: tuple[int, ...]
    name = "softmax_sum"
    arity = 2

    def meaning(self, groups: Groups, *operands: np.ndarray) -> np.ndarray:
        values, scores = operands
        peak = MAX.meaning(groups, scores)[groups.of]
        weights = np.exp(scores - np.where(np.isinf(peak), 0, peak))
        return SUM.meaning(groups, values * weights.reshape(len(scores), *self.layout))

    def start(self, item: Item, extras: Nodes) -> list[Field]:
        (peak,) = MAX.start(item._replace(values=item.values[1:]), extras)
        total = Field((self, peak.key, item.values[0]), "total", _row_of(0, item.values[0]))
        return [peak._replace(name="peak"), total]

    def step(self, state: Nodes, item: Item, extras: Nodes) -> Nodes:
        score = MAX.offered(item._replace(values=item.values[1:]))
        return self.merge(state, [score, SUM.offered(item)], extras)

    def merge(self, first: Nodes, second: Nodes, extras: Nodes) -> Nodes:
        peak = ew.maximum(first[0], second[0])
        rescaled = (
            ew.multiply(rows.reshape(ew.softmax_weight(own, peak), self.layout), total)
            for own, total in (first, second)
        )
        return [peak, ew.add(*rescaled)]

    def speculative_sum(self, state: Nodes, item: Item) -> tuple[Node, Node] | None:
        """While the peak is moderate the scores need no shift, so one rescaling will do."""
        peak, total = state
        weight = ew.exp(MAX.offered(item._replace(values=item.values[1:])))
        step = ew.add(total, ew.multiply(rows.reshape(weight, self.layout), SUM.offered(item)))
        shift = ew.where(ew.equal(peak, -math.inf), 0, peak)
        moderate = ew.and_(ew.less(_MODERATE[0], shift), ew.less(shift, _MODERATE[1]))
        scale = ew.where(moderate, ew.exp(ew.negative(shift)), math.nan)
        return step, ew.multiply(total, rows.reshape(scale, self.layout))


@dataclasses.dataclass(frozen=True, repr=False)
class Custom(Reducer):
    """The user's `combine`. Its extras are the initial value and what `combine` closes over."""

    parameters: tuple[Node, ...]  # two values, and then one for each captured extra
    body: Node
    name = "reduce"

    def combine(self, first: Node, second: Node, extras: Nodes) -> Node:
        arguments = dict(zip(self.parameters, [first, second, *extras[1:]]))
        return substitute([self.body], arguments)[0]

    def meaning(self, groups: Groups, *operands: np.ndarray) -> np.ndarray:
        return self.running(groups, *operands)[0]

    def running(self, groups: Groups, *operands: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The result, and for each edge the state before it."""
        space, values = Space("groups"), operands[: self.arity]
        inputs = {p: placeholder(p.type._replace(space=space)) for p in self.parameters}
        (body,) = substitute([self.body], inputs)
        extras = [np.broadcast_to(x, (groups.number, *x.shape[1:])) for x in operands[self.arity :]]
        state, before = extras[0].copy(), np.empty_like(values[0])
        order = np.argsort(groups.of, kind="stable")
        ranks = np.arange(len(order)) - np.searchsorted(groups.of[order], groups.of[order])
        for rank in range(ranks.max(initial=-1) + 1):
            edges = order[ranks == rank]
            at = groups.of[edges]
            before[edges] = state[at]
            arrays = [state[at], *(x[edges] for x in values), *(x[at] for x in extras[1:])]
            state[at] = evaluate([body], dict(zip(inputs.values(), arrays)), {space: len(edges)})[0]
        return state, before

    def start(self, item: Item, extras: Nodes) -> list[Field]:
        return [Field((self, item.active, *item.values, *extras), "state", extras[0])]

    def step(self, state: Nodes, item: Item, extras: Nodes) -> Nodes:
        return [ew.where(item.active, self._applied(state[0], *item.values, *extras[1:]), state[0])]

    def merge(self, first: Nodes, second: Nodes, extras: Nodes) -> Nodes:
        return [self._applied(first[0], second[0], *extras[1:])]

    def _applied(self, *arguments: Node) -> Node:
        # No pass looks inside the body, whose markers matter only to its gradient.
        unmarked = rewrite([self.body], drop_markers)
        return substitute(unmarked, dict(zip(self.parameters, arguments)))[0]


@dataclasses.dataclass(frozen=True, repr=False)
class Recurrence(Custom):
    """`state = body(state, a, b)` at each edge in turn. Only a scan, which is never split, has one.

    Two runs of edges cannot be joined. The second has to start from the state that the first left.
    """

    name = "recurrence"
    arity = 2

    def merge(self, first: Nodes, second: Nodes, extras: Nodes) -> Nodes:
        return second
