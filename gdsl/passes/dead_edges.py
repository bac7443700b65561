"""Find the passes over edges that matter only at some vertices, as before `model(x)[train]`.

The gradient of `out[ids]` is zero outside `ids`, and so is what `mul_no_nan` makes of it. Whatever
is read only at `ids`, or only meets those zeros, may hold anything elsewhere. A kernel whose sums
are all of these two kinds can leave out the edges that do not end in `ids`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from gdsl.ir import elementwise as ew
from gdsl.ir import reducers, rows
from gdsl.ir.core import Node, Space, walk
from gdsl.ir.products import LINEAR, OUTER
from gdsl.ir.relations import GATHER, REDUCE, TOTAL, is_graph_end
from gdsl.passes.kernels import Kernel, Plan
from gdsl.passes.notes import note

_KEEP_ZEROS = (
    ew.add, ew.subtract, ew.negative, rows.SUM, rows.RESHAPE, rows.BROADCAST, rows.TRANSPOSE,
    rows.SLICE, rows.PAD, rows.CONCAT,
)  # fmt: skip


class Rows(NamedTuple):
    """The rows of `space` that `ids` names, or the edges whose `end` is one of them."""

    ids: Node
    space: Space
    end: Node | None = None


class Unread:
    """What a program with these outputs does not read."""

    def __init__(self, outputs: Sequence[Node], fixed_only: bool = False) -> None:
        """With `fixed_only`, ids that may differ from call to call leave nothing out."""
        order = walk(outputs)
        self._nonzero = {
            x: at for x, at in _supports(order).items() if at.ids.fixed or not fixed_only
        }
        self._read = _demands(order, outputs, self._nonzero) if self._nonzero else {}

    def wanted(self, index: Node, members: Sequence[Node]) -> Rows | None:
        """The edges that are enough for a pass along `index` that gives `members`."""
        if not (self._nonzero and is_graph_end(index)):
            return None
        port = index.attrs["port"]
        shared = filter(None, set.intersection(*map(self._enough, members)))
        ours = [x for x in shared if x.end and x.end.attrs["port"] in (port, port.opposite)]
        if not ours:
            return None
        note("skipped", members[0], "Edges into rows that nothing reads are left out.")
        return min(ours, key=lambda x: (x.ids.serial, x.end is not index))

    def _enough(self, member: Node) -> set[Rows | None]:
        value = member.args[2 if member.op is REDUCE else 0] if _is_sum(member) else None
        own = self._read[member] if member.op is REDUCE else None
        nonzero = self._nonzero.get(value) if value else None
        return {nonzero, own and own._replace(end=member.args[0])}


def wanted_edges(plan: Plan, fixed_only: bool = False) -> dict[Kernel, Rows]:
    unread, found = Unread(plan.outputs, fixed_only), {}
    for kernel in plan.kernels:
        index = kernel.index if kernel.kind == "advance" else None
        if index and (wanted := unread.wanted(index, kernel.on_edges)):
            found[kernel] = wanted
    return found


def _is_sum(node: Node) -> bool:
    return node.op in (REDUCE, TOTAL) and node.attrs["reducer"] is reducers.SUM


def _supports(order: Sequence[Node]) -> dict[Node, Rows]:
    """The values that are zero outside some rows, whatever their other arguments hold there."""
    found: dict[Node, Rows] = {}
    for node in order:
        if node.space and (support := _support(node, found)):
            found[node] = support
    return found


def _support(node: Node, found: dict[Node, Rows]) -> Rows | None:
    op, args, space = node.op, node.args, node.space
    if op is REDUCE and _is_sum(node) and space:
        if not is_graph_end(args[0]):
            return Rows(args[0], space)
        inner = found.get(args[2])
        return inner._replace(end=None) if inner and inner.end is args[0] else None
    if found.keys().isdisjoint(args):
        return None
    first = next(found[x] for x in args if x in found)
    if op is GATHER:
        return first._replace(end=args[1]) if is_graph_end(args[1]) and not first.end else None
    numbers = [number for number in map(rows.uniform_value, args) if number is not None]
    scales = op is ew.multiply and numbers and math.isfinite(numbers[0])
    if op is ew.mul_no_nan or scales or (op is LINEAR and node.attrs["derived"]):
        return first
    terms = args[1:] if op is ew.where else args if op in _KEEP_ZEROS else ()
    zero = terms and all(found.get(x) == first or rows.uniform_value(x) == 0 for x in terms)
    return first if zero else None


def _demands(
    order: Sequence[Node], outputs: Sequence[Node], nonzero: dict[Node, Rows]
) -> dict[Node, Rows | None]:
    """The rows at which each value matters. None is all of them."""
    known = {support for support in nonzero.values() if not support.end}
    found: dict[Node, Rows | None] = dict.fromkeys(outputs)
    for node in reversed(order):
        for position, arg in enumerate(node.args):
            needed = _needed(node, position, found[node], nonzero, known) if arg.space else None
            found[arg] = needed if found.get(arg, needed) == needed else None
    return found


def _needed(
    user: Node, position: int, own: Rows | None, nonzero: dict[Node, Rows], known: set[Rows]
) -> Rows | None:
    op, args = user.op, user.args
    if op is GATHER and position == 0 and args[0].space:
        if (named := Rows(args[1], args[0].space)) in known:
            return named
        return own._replace(end=None) if own and own.end is args[1] else None
    if op is REDUCE and own and not own.end and is_graph_end(args[0]):
        return own._replace(end=args[0]) if 0 < position < 2 + user.attrs["reducer"].arity else None
    if op is OUTER:
        return nonzero.get(args[1 - position])
    return nonzero.get(user, own) if op.rowwise else None
