"""Where in the user's loops a value lives, and how it is carried into an inner one."""

from __future__ import annotations

import dataclasses
from typing import Any

from gdsl.errors import CompileError
from gdsl.frontend.program.graphs import GraphInput
from gdsl.ir.core import Node, Space, substitute, walk
from gdsl.ir.leaves import ROW_ID
from gdsl.ir.relations import GATHER, gather
from gdsl.ir.rows import BROADCAST, broadcast


@dataclasses.dataclass(eq=False)
class Scope:
    """One run of a decorated function's body, or of an edge loop, for all its rows at once.

    A loop runs over the edges whose `index` names a given vertex. That vertex is the `parent`'s own
    row, or the one that `anchor` names, as in `e.src.in_edges`. Either way the loop is computed
    once for each of `vertices`, so it may depend on an outer edge only through that vertex.
    """

    graph: GraphInput
    space: Space
    parent: Scope | None = None
    index: Any = None
    vertices: Any = None
    anchor: Node | None = None
    open: bool = True

    def encloses(self, other: Scope | None) -> bool:
        while other is not None and other is not self:
            other = other.parent
        return other is self

    def runs_like(self, other: Scope) -> bool:
        return (self.parent, self.index, self.anchor) == (other.parent, other.index, other.anchor)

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
    if origin is not None and not origin.open:
        raise CompileError(
            "A value from inside an edge loop is used after the loop has ended.",
            "Reduce over the edges instead, with `sum`, `gdsl.mean` or `gdsl.max`.",
        )
    if origin is None or origin is target:
        return node
    if not origin.encloses(target):
        raise _depends_on_two_edges()
    assert target.parent is not None
    return gather(target.at_vertex(carried(node, origin, target.parent)), target.index)


def innermost(scopes: list[Scope | None]) -> Scope | None:
    best = None
    for scope in filter(None, scopes):
        if best is None or best.encloses(scope):
            best = scope
    return best


def _depends_on_two_edges() -> CompileError:
    return CompileError(
        "An inner edge loop depends on the outer loop's edge, which would pair every edge with "
        "every other.",
        "An inner loop over `u.in_edges` may use only its own edge and values of `u`. Move the "
        "rest outside it: `w[e] * sum(x[f.src] for f in e.src.in_edges)`.",
    )
