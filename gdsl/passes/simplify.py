"""Algebraic simplifications that are always profitable."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from gdsl.ir import elementwise as ew
from gdsl.ir import reducers, rows
from gdsl.ir.core import FLOAT32, FLOAT64, Node, Rule
from gdsl.ir.evaluate import evaluate
from gdsl.ir.leaves import CONSTANT, constant
from gdsl.ir.products import LINEAR
from gdsl.ir.relations import GATHER, REDUCE, VIEW, view
from gdsl.ir.rows import BROADCAST, uniform_value

_LARGEST_FOLDED = 4096


def _as(value: Node, node: Node) -> Node:
    return rows.broadcast(value, node.shape, node.space)


def fold_constants(node: Node) -> Node | None:
    if node.op is CONSTANT:
        return None
    if node.size == 0:  # no kernel has to handle a row with no elements
        is_work = node.op is not BROADCAST and node.args
        return _as(constant(0, node.dtype), node) if is_work else None
    foldable = node.op.rowwise and node.op is not BROADCAST and node.size <= _LARGEST_FOLDED
    if foldable and all(arg.op is CONSTANT for arg in node.args):
        return constant(evaluate([node], {}, {})[0], node.dtype)
    return None


def plain_casts(node: Node) -> Node | None:
    """Drop what only tracing needs to know of a cast, and a float's trip through a wider type."""
    if node.op not in (ew.CAST, ew.ADOPT):
        return None
    (x,) = node.args
    if x.op is CONSTANT:  # at any size, or each call would convert it again
        return constant(evaluate([node], {}, {})[0], node.dtype)
    if x.op is ew.CAST and x.dtype == FLOAT64 and x.args[0].dtype == node.dtype == FLOAT32:
        return x.args[0]
    return ew.cast(x, node.dtype)


def empty_sums(node: Node) -> Node | None:
    if node.op in (rows.PAD, LINEAR) and node.args[0].size == 0:
        return rows.filled(0, node.type)
    if isinstance(node.op, rows.Fold) and node.args[0].size == 0:
        return rows.filled(node.op.unit(node.dtype), node.type)
    is_sum = node.op is REDUCE and node.attrs["reducer"] is reducers.SUM
    if is_sum and 0 in map(uniform_value, node.args[1:]):  # of zeros, or of no edges
        return rows.filled(0, node.type)
    return None


def identities(node: Node) -> Node | None:
    """x + 0, x * 1, a `where` on a constant, and the like."""
    op, args = node.op, node.args
    if not isinstance(op, ew.Elementwise):
        return None
    known = [uniform_value(arg) for arg in args]
    if op is ew.where and (known[0] is not None or args[1] is args[2]):
        return _as(args[1] if known[0] else args[2], node)
    if op in (ew.negative, ew.not_) and args[0].op is op:
        return args[0].args[0]
    if known.count(None) == len(known):
        return None
    if op in (ew.subtract, ew.divide) and known[1] == (0 if op is ew.subtract else 1):
        return _as(args[0], node)
    units = {ew.add: 0, ew.multiply: 1, ew.mul_no_nan: 1, ew.or_: 0}
    if node.dtype.kind == "b":
        units[ew.and_] = 1
    for value, other in zip(known, reversed(args)) if op in units else ():
        if value == units[op]:
            return _as(other, node)
        if op is ew.mul_no_nan and value is not None and math.isfinite(value):
            return ew.multiply(*args) if value else rows.filled(0, node.type)
    return None


def join_branches(node: Node) -> Node | None:
    """where(c, a, 0) + k * where(c, 0, b) = where(c, a, k * b), as in a `where`'s gradient."""
    if node.op is not ew.add or not node.is_float:
        return None
    first, second = map(_one_branch, node.args)
    if not first or not second or first[0] is not second[0] or first[1] == second[1]:
        return None
    values = (first[2], second[2]) if first[1] else (second[2], first[2])
    return _as(ew.where(first[0], *(value() for value in values)), node)


def _one_branch(node: Node) -> tuple[Node, bool, Callable[[], Node]] | None:
    """A condition, which outcome of it is not zero, and how to make the value there."""
    if node.op is ew.where:
        zeros = [uniform_value(side) == 0 for side in node.args[1:]]
        return (node.args[0], zeros[1], lambda: node.args[1 + zeros[0]]) if any(zeros) else None
    if node.op in (ew.mul_no_nan, ew.multiply) and node.args[0].op is ew.where:
        factor = node.args[1]
        keeps_zeros = node.op is ew.mul_no_nan or math.isfinite(uniform_value(factor) or math.inf)
        if keeps_zeros and (inner := _one_branch(node.args[0])):
            return inner[0], inner[1], lambda: node.op(inner[2](), factor)
    return None


def powers(node: Node) -> Node | None:
    """Small constant exponents become products and square roots, which are vector instructions."""
    if node.op is not ew.power or (exponent := uniform_value(node.args[1])) is None:
        return None
    if not abs(exponent) <= 8 or exponent * 2 != round(exponent * 2):
        return None
    x = node.args[0]
    factors = [x] * int(abs(exponent)) + ([ew.sqrt(x)] if exponent % 1 else [])
    if exponent < 0:  # one over the product would overflow in its gradient long before the result
        factors = [ew.divide(1, factor) for factor in factors]
    return _as(functools.reduce(ew.multiply, factors, constant(1, x.dtype)), node)


def delay_broadcasts(node: Node) -> Node | None:
    """Work on a value before it is repeated."""
    if BROADCAST not in [arg.op for arg in node.args]:
        return None
    inner = [arg.args[0] if arg.op is BROADCAST else arg for arg in node.args]
    if isinstance(node.op, ew.Elementwise) or node.op is BROADCAST:
        return _as(inner[0] if node.op is BROADCAST else node.with_args(*inner), node)
    if node.op is GATHER and inner[0] is not node.args[0]:
        return _as(GATHER(inner[0], node.args[1]) if inner[0].space else inner[0], node)
    if node.op is rows.RESHAPE:
        if inner[0].size == 1:
            return _as(rows.reshape(inner[0], ()), node)
        if shape := rows.relaid(inner[0].shape, node.args[0].shape, node.shape):
            return _as(rows.reshape(inner[0], shape), node)
    return None


def layouts(node: Node) -> Node | None:
    """Apply the constructors' own simplifications again, once the arguments have changed."""
    if node.op is rows.RESHAPE:
        return rows.reshape(node.args[0], node.shape)
    if node.op is rows.TRANSPOSE:
        return rows.transpose(node.args[0], node.attrs["axes"])
    if node.op is BROADCAST:
        return _as(node.args[0], node)
    if node.op is VIEW:
        return view(node.args[0], node.space, node.shape)
    if node.op is rows.SLICE and node.args[0].op is rows.CONCAT and node.attrs["step"] == 1:
        joined, axis, start = node.args[0], node.attrs["axis"], node.attrs["start"]
        for part in joined.args if joined.attrs["axis"] == axis else ():
            if start >= 0 and start + node.shape[axis] <= part.shape[axis]:
                return _as(rows.slice_(part, axis, start, node.shape[axis]), node)
            start -= part.shape[axis]
    return None


RULES: tuple[Rule, ...] = (
    fold_constants,
    plain_casts,
    empty_sums,
    identities,
    join_branches,
    powers,
    delay_broadcasts,
    layouts,
)
