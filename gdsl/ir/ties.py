"""Consistent tie-breaking between the maxima and minima in a user's `combine`, for its gradient.

Each would give a tie to its first argument, so `maximum(p, q) + minimum(p, q)` would count `p`
twice. Instead each edge's value gets its own infinitesimal perturbation, which is propagated like a
forward-mode derivative and breaks the ties. No value changes.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

from gdsl.ir import elementwise as ew
from gdsl.ir import rows
from gdsl.ir.autodiff import backpropagate
from gdsl.ir.core import Node, at_line, substitute, walk
from gdsl.ir.leaves import STOP_GRADIENT, constant, placeholder, variable
from gdsl.ir.reducers import Custom

_ORDERS = (ew.less, ew.less_equal)


class Nudged(NamedTuple):
    reducer: Custom  # of values that are `paired` with their nudges
    direction: int  # in which nudges grow with the edge's id, so that the first edge wins


class _Choice(NamedTuple):
    """A value that depends on which of `a` and `b` is greater, and is the same at a tie."""

    a: Node
    b: Node
    if_a: Node
    if_b: Node


def paired(value: Node, nudge: Node) -> Node:
    return rows.concat([rows.reshape(x, (1, *value.shape)) for x in (value, nudge)], 0)


def halves(pair: Node) -> list[Node]:
    return [rows.reshape(half, pair.shape[1:]) for half in rows.split(pair, 0, [1, 1])]


def nudged(reducer: Custom) -> Nudged | None:
    """None where nothing could disagree."""
    order = walk([reducer.body])
    choices = {node: choice for node in order if (choice := _choice(node))}
    # A comparison that decides anything else has to be obeyed, since a value depends on it.
    obeyed = [x for node in order if node not in choices for x in node.args if x.op in _ORDERS]
    varying = walk([reducer.body], stop=lambda node: not node.is_float)
    deciders = {x.args[0] if x.op is ew.where else x for x in varying if x in choices}
    if not deciders or len(deciders.union(obeyed)) < 2:
        return None
    greater = {frozenset(x.args): x.args[x.op is ew.less_equal] for x in obeyed}
    state, value, *captured = reducer.parameters
    pairs = [placeholder(x.type._replace(shape=(2, *x.shape))) for x in (state, value)]
    new = {state: halves(pairs[0])[0], value: halves(pairs[1])[0]}
    nudges = {state: halves(pairs[0])[1], value: halves(pairs[1])[1]}

    def renewed(x: Node) -> Node:
        return substitute([x], new)[0]

    def nudge_of(x: Node) -> Node:
        if x not in nudges and x.op is ew.negative:  # the other side of an `absolute`
            return ew.negative(nudge_of(x.args[0]))
        return nudges.get(x) or constant(0, x.dtype)

    for node in order:
        if new.keys().isdisjoint(node.args):
            continue
        with at_line(node.line):
            if choice := choices.get(node):
                a, b, if_a, if_b = map(renewed, choice)
                b_wins = ew.less(a, b)
                if (said := greater.get(frozenset(choice[:2]))) is choice.b:
                    b_wins = ew.less_equal(a, b)
                elif said is None:
                    by_nudge = ew.less(nudge_of(choice.a), nudge_of(choice.b))
                    b_wins = ew.or_(b_wins, ew.and_(ew.equal(a, b), by_nudge))
                new[node] = ew.where(b_wins, if_b, if_a)
                nudges[node] = ew.where(b_wins, nudge_of(choice.if_b), nudge_of(choice.if_a))
            else:
                new[node] = renewed(node)
                if nudge := _derivative(new[node], [nudges.get(x) for x in node.args]):
                    nudges[node] = nudge
    body = paired(
        renewed(reducer.body), STOP_GRADIENT(rows.broadcast(nudge_of(reducer.body), state.shape))
    )
    has_maximum = any(choice.if_a is choice.a for choice in choices.values())
    return Nudged(Custom((*pairs, *captured), body), -1 if has_maximum else 1)


def _choice(node: Node) -> _Choice | None:
    if not node.is_float:
        return None
    if node.op in (ew.maximum, ew.minimum):
        a, b = node.args
        return _Choice(a, b, a, b) if node.op is ew.maximum else _Choice(a, b, b, a)
    if node.op is ew.absolute:
        (x,) = node.args
        return _Choice(x, constant(0, x.dtype), x, ew.negative(x))
    if node.op is ew.where and (test := node.args[0]).op in _ORDERS:
        lesser, greater = test.args
        if set(node.args[1:]) == {lesser, greater}:
            return _Choice(greater, lesser, *node.args[1:])
    return None


def _derivative(node: Node, nudges: list[Node | None]) -> Node | None:
    """How far `node` moves when its arguments do. This is the transpose of its gradient."""
    if not node.is_float:
        return None
    marked = [variable(x) if nudge else x for x, nudge in zip(node.args, nudges)]
    moving = {x: nudge for x, nudge in zip(marked, nudges) if nudge}
    seed = placeholder(node.type)
    grads = backpropagate(node.with_args(*marked), seed, list(moving))
    terms = [backpropagate(grads[x], moving[x], [seed]).get(seed) for x in moving if x in grads]
    if not any(terms):
        return None
    total = functools.reduce(ew.add, filter(None, terms))
    return substitute([total], {x: x.args[0] for x in moving})[0]
