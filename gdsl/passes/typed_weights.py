"""Move a product with one of a few weights, `x @ W[kind[e]]`, to the vertices.

Before:  t: E[64] = gather(x, src);  w: E[64,16] = gather(W, kind);  m: E[16] = sum(t * w)
After:   t: V[3,16] = linear(x, all of W);  m: E[16] = the row `kind` of gather(t, src)

Each vertex then meets every weight, so this pays only while there are few.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from gdsl.ir import elementwise as ew
from gdsl.ir import rows
from gdsl.ir.core import Node, Rule, Shape
from gdsl.ir.leaves import iota
from gdsl.ir.products import linear
from gdsl.ir.relations import GATHER, is_graph_end, view
from gdsl.passes.factors import scaled, unwrapped
from gdsl.passes.hoist import is_coarser_row
from gdsl.passes.notes import note
from gdsl.passes.reassociate import is_edge_sum

_MOST_KINDS = 8
_LEAST_WEIGHT = 256  # elements


def are_few(count: int, shape: Shape) -> bool:
    """Whether a trace should be tied to the number of these weights, so that these rules apply."""
    return 0 < count <= _MOST_KINDS and len(shape) > 1 and math.prod(shape) >= _LEAST_WEIGHT


class _Typed(NamedTuple):
    """The sum along `axis` of `x` times `weights[kind]`."""

    x: Node
    weights: Node
    kind: Node
    axis: int

    @property
    def is_plain(self) -> bool:
        """Whether `x` is one vector."""
        return self.x.size == self.x.shape[self.axis]

    def where_chosen(self, x: Node) -> Node:
        """`x`, whose first axis runs over the kinds, with zeros for all but the edge's own."""
        return ew.where(ew.equal(self.kind, iota((self.weights.shape[0], 1))), x, 0)

    def matrices(self, order: tuple[int, int]) -> Node:
        """The weights, with the kinds and the summed axis first, in that `order`."""
        first = [(0, self.axis + 1)[i] for i in order]
        rest = [axis for axis in range(len(self.weights.shape)) if axis not in first]
        return rows.transpose(self.weights, [*first, *rest])


def _typed(node: Node) -> _Typed | None:
    if node.op is not rows.SUM or not node.on_edges or node.args[0].op is not ew.multiply:
        return None
    (terms,) = node.args
    x, weight = sorted(terms.args, key=lambda arg: arg.size)
    chosen = unwrapped(weight)
    if not is_coarser_row(chosen) or weight.shape != terms.shape or not x.space:
        return None
    (table, kind), axis = chosen.args, node.attrs["axis"]
    count = (table.space and table.space.fixed) or 0
    x = rows.reshape(x, (1,) * (len(terms.shape) - len(x.shape)) + x.shape)
    if is_graph_end(kind) or not are_few(count, weight.shape) or x.shape[axis] < 2 * count:
        return None
    return _Typed(x, view(table, None, (count, *weight.shape)), kind, axis)


def multiply_by_each(node: Node) -> Node | None:
    """x[end] @ W[kind] = (x @ W)[end][kind]"""
    if not (typed := _typed(node)) or not is_coarser_row((row := scaled(unwrapped(typed.x))).core):
        return None
    note(
        "hoisted", node, "Each vertex is multiplied by all of a few weights, and an edge picks one."
    )
    (table, end), count = row.core.args, typed.weights.shape[0]
    if typed.is_plain:
        weight = rows.reshape(typed.matrices((1, 0)), (table.size, count * node.size))
        each = linear(rows.reshape(table, (table.size,)), weight)
    else:
        terms = ew.multiply(rows.reshape(table, typed.x.shape), typed.weights)
        each = rows.fold(rows.SUM, terms, [typed.axis + 1])
    chosen = typed.where_chosen(GATHER(rows.reshape(each, (count, node.size)), end))
    return row.with_core(rows.reshape(rows.fold(rows.SUM, chosen, [0]), node.shape))


def sum_by_kind(node: Node) -> Node | None:
    """sum(m @ W[kind]) = the sums of `m` over each kind, side by side, @ W"""
    if not is_edge_sum(node):
        return None
    message = scaled(node.args[2])
    if not (typed := _typed(unwrapped(message.core))) or not typed.is_plain:
        return None
    note(
        "swapped", message.core, "Each kind has a sum of its own, so products run on the vertices."
    )
    spread = typed.where_chosen(rows.reshape(typed.x, (typed.x.size,)))
    sums = node.with_args(*node.args[:2], message.with_core(rows.reshape(spread, (spread.size,))))
    weight = rows.reshape(typed.matrices((0, 1)), (spread.size, node.size))
    return rows.reshape(linear(sums, weight, derived=True), node.shape)


RULES: tuple[Rule, ...] = (multiply_by_each, sum_by_kind)
