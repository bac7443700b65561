"""Recognises multiply-and-sum patterns as matrix products, and expands small products back."""

from __future__ import annotations

from gdsl.ir import elementwise as ew
from gdsl.ir import reducers, rows
from gdsl.ir.core import Node
from gdsl.ir.products import LINEAR, OUTER, ROW_OUTER, TYPED, dimensions, linear
from gdsl.ir.relations import GATHER, REDUCE, TOTAL, always, is_graph_end
from gdsl.passes import costs
from gdsl.passes.factors import unwrapped

_LEAST_TYPED = 512  # elements of a weight


def _matrix_vector(node: Node) -> tuple[Node, Node, bool] | None:
    """If `node` sums a vector times a matrix: those two, and whether along the matrix's rows."""
    if node.op is not rows.SUM or not node.is_float or node.size < 2:
        return None
    terms, axis = node.args[0], node.attrs["axis"]
    long = [i for i, length in enumerate(terms.shape) if length != 1]
    if terms.op not in (ew.multiply, ew.mul_no_nan) or len(long) != 2 or axis not in long:
        return None
    x, matrix = sorted(terms.args, key=lambda arg: arg.size)
    along = ((1,) * len(terms.shape) + x.shape)[axis - len(terms.shape)]
    if matrix.size != terms.size or x.size != along or along == 1 or x.space is None:
        return None
    shape = [terms.shape[i] for i in long]
    return rows.reshape(x, (x.size,)), rows.reshape(matrix, shape), axis == long[1]


def as_linear(node: Node) -> Node | None:
    """(x[:, None] * W).sum(0) = x @ W"""
    if not (found := _matrix_vector(node)) or found[1].space or node.args[0].op is not ew.multiply:
        return None
    x, weight, transposed = found
    return rows.reshape(linear(x, rows.transpose(weight) if transposed else weight), node.shape)


def expanded(product: Node) -> Node:
    (x, other), (k, n) = product.args, dimensions(product)
    lead = x.size // k
    left = rows.reshape(x, (lead, k, 1))
    if product.op is LINEAR:
        return rows.reshape(rows.fold(rows.SUM, ew.multiply(left, other), [1]), product.shape)
    terms = rows.fold(rows.SUM, ew.mul_no_nan(left, rows.reshape(other, (lead, 1, n))), [0])
    return rows.reshape(TOTAL(terms, reducer=reducers.SUM) if x.space else terms, product.shape)


def expand_small(node: Node) -> Node | None:
    """They then fuse with their neighbours, in registers."""
    return expanded(node) if node.op in (LINEAR, OUTER) and costs.fits_registers(node) else None


def expand_all(node: Node) -> Node | None:
    return expanded(node) if node.op in (LINEAR, OUTER) else None


def by_type(node: Node) -> Node | None:
    """x @ W[kind] and its gradients, as passes over the rows of each type."""
    if node.op is REDUCE and node.attrs["reducer"] is reducers.SUM:
        is_typed = node.args[1] is always() and not is_graph_end(node.args[0])
        return (
            _sum_of_outers(node, node.args[2]) if is_typed and node.size >= _LEAST_TYPED else None
        )
    if not (found := _matrix_vector(node)) or (chosen := unwrapped(found[1])).op is not GATHER:
        return None
    (x, matrix, transposed), (table, kind) = found, chosen.args
    if is_graph_end(kind) or matrix.size < _LEAST_TYPED:
        return None
    weights = rows.reshape(table, matrix.shape)
    how = {"transposed": transposed, "zero_wins": node.args[0].op is ew.mul_no_nan}
    return rows.reshape(TYPED(kind, x, weights, space=table.space, **how), node.shape)


def _sum_of_outers(total: Node, terms: Node) -> Node | None:
    terms = unwrapped(terms)
    if terms.op is ew.add and all(side.size == terms.size for side in terms.args):
        parts = [_sum_of_outers(total, side) for side in terms.args]
        return ew.add(*parts) if all(parts) else None
    long = [i - len(terms.shape) for i, length in enumerate(terms.shape) if length != 1]
    if terms.op is not ew.mul_no_nan or len(long) != 2 or not all(x.space for x in terms.args):
        return None
    k, n = (terms.shape[axis] for axis in long)
    for x, grad in (terms.args, terms.args[::-1]):
        lengths = [((1,) * len(terms.shape) + side.shape)[i] for side in (x, grad) for i in long]
        if lengths == [k, 1, 1, n]:
            outer = ROW_OUTER(rows.reshape(x, (k,)), rows.reshape(grad, (n,)))
            return rows.reshape(total.with_args(*total.args[:2], outer), total.shape)
    return None
