"""Scopes: which of the user's edge loops a value belongs to, and how an inner loop gathers it."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from gdsl.errors import CompileError
from gdsl.frontend.arrays.context import current
from gdsl.frontend.program.graphs import GraphInput
from gdsl.frontend.program.pairs import pairs_of
from gdsl.ir.core import Node, Space, substitute, walk
from gdsl.ir.leaves import ROW_ID, Relation
from gdsl.ir.relations import GATHER, gather
from gdsl.ir.rows import BROADCAST, broadcast


@dataclasses.dataclass(eq=False)
class Scope:
    """One run of a decorated function's body, or of an edge loop, for all its rows at once.

    A loop runs over the edges whose `index` names a given vertex. That vertex is the `parent`'s own
    row, or the one that `anchor` names, as in `e.src.in_edges`. Either way the loop is computed
    once for each of `vertices`, so it sees an outer edge only through that vertex.

    A value that depends on both edges lives in the loop's `widest` scope. That is one more loop,
    over pairs of edges. Its vertices are the outer loop's rows, and `inner` is the user's loop.
    """

    graph: GraphInput
    space: Space
    parent: Scope | None = None
    index: Any = None
    vertices: Any = None
    anchor: Node | None = None
    open: bool = True
    outer: Scope | None = None  # in which it is entered, which may lie inside its parent
    inner: Scope | None = None
    pairs: Relation | None = None  # set once something lives in `widest`
    order: tuple[Node, ...] = ()  # the keys by which its edges are sorted, if they are
    _joint: Scope | None = dataclasses.field(default=None, init=False)

    @property
    def widest(self) -> Scope:
        """The scope that has a row for each time that Python would run this one's body."""
        if self.inner or self.parent is None:
            return self
        outer = (self.outer or self.parent).widest
        if outer is self.parent and self.anchor is None:
            return self
        if self._joint is None:
            current().effects.refuse_in_functor("A loop over pairs of edges")
            self.pairs = self.pairs or pairs_of(current(), self.index, self.anchor_in(outer))
            index = self.pairs.indices[0]
            self._joint = Scope(self.graph, self.pairs.space, outer, index, outer.space, inner=self)
        return self._joint

    @property
    def depth(self) -> int:
        outer = (self.inner or self).outer
        return outer.depth + 1 if outer else 0

    def anchor_in(self, outer: Any) -> Node:
        """The loop's vertex, for each row of a scope around it."""
        return carried(self.anchor or ROW_ID(space=self.vertices), self.parent, outer)

    def holding(self, node: Node) -> Scope:
        """Which of this loop's two scopes the node belongs to."""
        return self.widest if self.pairs and node.space is self.pairs.space else self

    def encloses(self, other: Scope | None) -> bool:
        while other is not None and self not in (other, other.inner):
            other = other.parent
        return other is not None

    def runs_like(self, other: Scope) -> bool:
        mine, theirs = ((x.parent, x.index, x.anchor, x.order) for x in (self, other))
        return mine == theirs

    def at_vertex(self, node: Node) -> Node:
        """A value of the parent, as a value of the loop's vertex."""
        if self.anchor is None or node.space is None:
            return node
        found = {}

        def operands(part: Node) -> tuple[Node, ...]:
            if part is self.anchor:
                found[part] = ROW_ID(space=self.vertices)
            elif part.op is GATHER and part.args[1] is self.anchor:
                found[part] = part.args[0]
            elif part.op is GATHER:
                return part.args[1:]
            elif part.op is BROADCAST and part.args[0].space is None:
                found[part] = broadcast(part.args[0], part.shape)
            elif not part.op.rowwise:
                raise _depends_on_two_edges()
            else:
                return tuple(arg for arg in part.args if arg.space)
            return ()

        walk([node], operands=operands)
        return substitute([node], found)[0]

    def in_parent(self, node: Node) -> Node:
        """A value of the loop's vertex, as a value of the parent."""
        return node if self.anchor is None else gather(node, self.anchor)


def carried(node: Node, origin: Scope | None, target: Scope) -> Node:
    """`node`, which lives in `origin`, as seen from `target`."""
    if origin is not None and not (origin.inner or origin).open:
        raise CompileError(
            "A value from inside an edge loop is used after the loop has ended.",
            "Reduce over the edges instead, with `sum`, `gdsl.mean` or `gdsl.max`.",
        )
    if origin is None or origin is target:
        return node
    if origin is target.inner and origin.pairs:
        return gather(node, origin.pairs.indices[1])
    if not origin.encloses(target):
        raise _depends_on_two_edges()
    assert target.parent is not None
    return gather(target.at_vertex(carried(node, origin, target.parent)), target.index)


def paired_again(node: Node, old: Scope, new: Scope) -> Node:
    """A value of one loop's pairs, for the pairs of the same loop when it is entered further in."""
    assert old.inner and old.inner.pairs and new.inner and new.inner.pairs
    (outer, inner), found = old.inner.pairs.indices, {}

    def operands(part: Node) -> tuple[Node, ...]:
        if part.space is not old.space:
            found[part] = part
        elif part.op is GATHER and part.args[1] in (outer, inner):
            origin = old.parent if part.args[1] is outer else new.inner
            found[part] = carried(part.args[0], origin, new)
        elif part.op is GATHER or (part.op.rowwise and any(arg.space for arg in part.args)):
            return part.args
        else:
            raise _depends_on_two_edges()
        return ()

    walk([node], operands=operands)
    return substitute([node], found)[0]


def innermost(scopes: list[Scope | None]) -> Scope | None:
    best = None
    for scope in filter(None, scopes):
        if best is None or best.encloses(scope):
            best = scope
    return best


def meeting(values: Sequence[Any], *scopes: Scope) -> Any:
    """The scope with the fewest rows that sees all these traced values, and the `scopes`."""
    own = [x for x in values if x.scope]
    every = [*scopes, *(x.scope for x in own)]
    best: Any = innermost(every)
    try:
        for x in own:
            carried(x.node, x.scope, best)
        if all(scope.encloses(best) for scope in scopes):
            return best
    except _OutOfSight:
        pass
    return max(every, key=lambda scope: scope.depth).widest


def only_picks_pairs(condition: Any, scope: Scope | None) -> bool:
    """Whether it filters pairs by their ids, which is no reason to check a value for each pair."""
    is_of_pairs = condition.scope and condition.scope.inner and condition.node.fixed
    return bool(is_of_pairs) and not (scope and scope.inner)


class _OutOfSight(CompileError):
    pass


def _depends_on_two_edges() -> CompileError:
    return _OutOfSight(
        "An inner edge loop depends on the outer loop's edge in a way that gdsl does not compile.",
        "Build the inner list inside the loop whose edge it uses, and take gradients outside both.",
    )
