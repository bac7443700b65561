"""Keep a sparse feature matrix sparse.

Its entries are the edges of a bipartite graph from columns to rows, so a product with it is an
ordinary sum over edges, and dropout works on its stored values alone.
"""

from __future__ import annotations

from gdsl.ir import elementwise as ew
from gdsl.ir import reducers, rows
from gdsl.ir.core import Node, Rule, substitute, walk
from gdsl.ir.leaves import iota
from gdsl.ir.products import LINEAR
from gdsl.ir.relations import DENSIFY, GATHER, gather, reduce, view


def _row_sums(matrix: Node, values: Node) -> Node:
    return reduce(reducers.SUM, values, matrix.args[1], matrix.attrs["space"])


def _by_column(table: Node, matrix: Node) -> Node:
    return GATHER(view(table, matrix.attrs["columns"], table.shape[1:]), matrix.args[2])


def _at_entries(node: Node, matrix: Node) -> Node | None:
    """`node` where `matrix` has entries, if that needs no dense row."""
    cone = walk([node], stop=lambda x: not isinstance(x.op, ew.Elementwise) or x.shape == ())
    sampled = {}
    for leaf in cone:
        if leaf is iota(matrix.shape):
            sampled[leaf] = matrix.args[2]
        elif leaf.size == 1:
            sampled[leaf] = gather(rows.reshape(leaf, ()), matrix.args[1])
        elif not isinstance(leaf.op, ew.Elementwise):
            return None
    return substitute([node], sampled)[0]


def sparse_work(node: Node) -> Node | None:
    op, args = node.op, node.args
    if DENSIFY not in [arg.op for arg in args]:
        return None
    if op in (LINEAR, rows.SUM) and (matrix := args[0]).op is DENSIFY:
        values = matrix.args[0]
        if op is LINEAR:
            return _row_sums(matrix, ew.multiply(values, _by_column(args[1], matrix)))
        return rows.reshape(_row_sums(matrix, values), node.shape)
    if op is ew.CAST and node.is_float:
        return args[0].with_args(ew.cast(args[0].args[0], node.dtype), *args[0].args[1:])
    # These leave a zero as zero.
    keeps_zeros = {
        ew.multiply: [position for position in (0, 1) if args[1:] and args[1 - position].size == 1],
        ew.where: [1] if args[2:] and rows.uniform_value(args[2]) == 0 else [],
    }
    for position in keeps_zeros.get(op, ()) if isinstance(op, ew.Elementwise) else ():
        matrix = args[position]
        if matrix.op is DENSIFY and matrix.shape == node.shape:
            operands = [matrix.args[0] if x is matrix else _at_entries(x, matrix) for x in args]
            if all(operands):
                return matrix.with_args(op(*filter(None, operands)), *matrix.args[1:])
    return None


RULES: tuple[Rule, ...] = (sparse_work,)


def densify(node: Node) -> Node | None:
    """What is left needs dense rows."""
    if node.op is not DENSIFY:
        return None
    values, _, column = node.args
    return _row_sums(node, ew.where(ew.equal(iota(node.shape), column), values, 0))
