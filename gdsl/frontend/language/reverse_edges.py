"""Sums over a vertex's edges that exclude one, such as the reverse edge, without listing pairs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from gdsl.frontend.arrays.context import current
from gdsl.frontend.arrays.scopes import Scope, meeting
from gdsl.frontend.arrays.tracer import Tracer
from gdsl.frontend.program import pairs
from gdsl.ir import elementwise as ew
from gdsl.ir import rows
from gdsl.ir.core import Node, rewrite
from gdsl.ir.relations import GATHER
from gdsl.passes.simplify import identities


def sum_without_pairs(value: Tracer, loop: Scope, conditions: Sequence[Tracer]) -> Tracer | None:
    """None unless all that depends on the outer edge is one test of ids, as `k.src != e.dst` is."""
    joint = loop.widest
    assert loop.pairs is not None
    outer, inner = loop.pairs.indices

    def seen(x: Tracer) -> Node:
        return x.within(meeting([x], loop))

    def of_inner_edge(node: Node) -> Node | None:
        return _gathered(node, inner) if node.space is joint.space else node

    tests = [test for x in conditions for test in _conjuncts(rewrite([seen(x)], identities)[0])]
    of_both = [test for test in tests if of_inner_edge(test) is None]
    term = of_inner_edge(seen(value))
    if term is None or len(of_both) != 1:
        return None
    for mine, theirs in _unequal_sides(of_both[0]):
        key, left_out = _gathered(mine, inner), _gathered(theirs, outer)
        if key is None or left_out is None or key.is_float:
            continue
        ids = loop.index, key, loop.anchor_in(joint.parent), left_out
        if pairs.follows_from_integers(current(), ids):
            filters = list(filter(None, map(of_inner_edge, tests)))
            term = ew.where(ew.all_of(filters), term, 0) if filters else term
            term = rows.broadcast(term, term.shape, loop.space)
            return Tracer(pairs.sum_but_one(current(), term, ids), joint.parent)
    return None


def _gathered(node: Node, end: Node) -> Node | None:
    return node.args[0] if node.op is GATHER and node.args[1] is end else None


def _conjuncts(test: Node) -> Iterator[Node]:
    if test.op is ew.and_:
        for side in test.args:
            yield from _conjuncts(side)
    else:
        yield test


def _unequal_sides(test: Node) -> list[tuple[Node, ...]]:
    """Both ways round, if it tests that they differ."""
    if test.op is ew.not_ and test.args[0].op is ew.equal:
        return [test.args[0].args, test.args[0].args[::-1]]
    return [test.args, test.args[::-1]] if test.op is ew.not_equal else []
