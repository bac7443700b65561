"""Ops of a functor: a function of one edge or vertex that changes arrays in place.

Its statements are updates and checks, in order. What they compute with is ordinary IR, but for
`READ`, whose value depends on when it runs.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from gdsl.ir.core import INT32, INT64, Node, Op, Space, Type


def _no_meaning(node: Node, rows: int, *arrays: Any) -> Any:
    raise NotImplementedError(f"{node.op} has effects, so NumPy cannot evaluate it for all rows")


def _op(name: str, infer: Any) -> Op:
    return Op(name, infer, _no_meaning, rowwise=False, may_be_fixed=lambda **_: False)


# An array from outside as it is after `step` updates. Only tracing makes one.
VERSION = _op("version", lambda table, step: table.type)
# A row of an array that the functor changes, between its updates `step` - 1 and `step`.
READ = _op("read", lambda table, row, step, space: Type(space, table.shape, table.dtype))
# Where `active`, changes `table[row]` from its element `offset` on, and gives what was there.
# `how` is "add", "min", "max", "cas", "store", or "mark": a store whose rivals write the same.
UPDATE = _op(
    "update",
    lambda table, row, offset, active, *operands, how, token, space: Type(
        space, operands[-1].shape, table.dtype
    ),
)
# A row whose `fault` is not `NO_FAULT` stops here, and the call raises `rule(fault, sizes)`.
CHECK = _op("check", lambda fault, rule: fault.type)
# An edge's or a vertex's number among those that the call visits.
POSITION = _op("position", lambda space: Type(space, (), INT32))
# The whole call. Its value is the ids that it keeps.
APPLY = _op("apply", lambda *args, operator, space, token: Type(None, (0,), INT64))


class Application(NamedTuple):
    """The parts of an `APPLY`."""

    operator: str  # "advance", "filter" or "for_each"
    space: Space
    keep: Node
    frontier: Node | None  # sorted and distinct
    ends: Sequence[Node]  # for an advance: the edges' sources and destinations
    statements: Sequence[Node]

    def node(self) -> Node:
        frontier = [self.frontier] if self.frontier else []
        arguments = (self.keep, *frontier, *self.ends, *self.statements)
        counts = len(frontier), len(self.ends)
        return APPLY(*arguments, operator=self.operator, space=self.space, token=counts)

    @staticmethod
    def of(node: Node) -> Application:
        (keep, *rest), (frontiers, ends) = node.args, node.attrs["token"]
        frontier = rest.pop(0) if frontiers else None
        operator, space = node.attrs["operator"], node.attrs["space"].root
        return Application(operator, space, keep, frontier, rest[:ends], rest[ends:])
