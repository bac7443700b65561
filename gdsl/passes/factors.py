"""Splits a value into its factors, so that a pass can move one and leave the others."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Literal, NamedTuple

from gdsl.ir import elementwise as ew
from gdsl.ir import rows
from gdsl.ir.core import Node
from gdsl.ir.leaves import constant

_MOST_FACTORS = 12


class Factor(NamedTuple):
    node: Node
    role: Literal["times", "over", "mask"]  # a mask is the condition of `where(c, rest, 0)`


def factors(node: Node, depth: int = _MOST_FACTORS) -> list[Factor]:
    """Factors that all broadcast to the shape of `node`."""
    whole = [Factor(node, "times")]
    if depth == 0 or not node.is_float:
        return whole
    op, args = node.op, node.args
    found = whole
    if op is ew.multiply and args[0] is not args[1]:
        found = factors(args[0], depth - 1) + factors(args[1], depth - 1)
    elif op is ew.divide and rows.uniform_value(args[0]) != 1:  # a reciprocal stays one factor
        found = [*factors(args[0], depth - 1), Factor(args[1], "over")]
    elif op is ew.negative:
        found = [*factors(args[0], depth - 1), Factor(constant(-1, node.dtype), "times")]
    elif op is ew.where and rows.uniform_value(args[2]) == 0 and args[2].size == 1:
        found = [*factors(args[1], depth - 1), Factor(args[0], "mask")]
    elif op is rows.RESHAPE:
        found = []
        for factor in factors(args[0], depth - 1):
            if (shape := rows.relaid(factor.node.shape, args[0].shape, node.shape)) is None:
                return whole
            found.append(factor._replace(node=rows.reshape(factor.node, shape)))
    return found if len(found) <= _MOST_FACTORS else whole


def product(parts: Iterable[Factor], like: Node) -> Node:
    """Multiply in the given order, then mask. `like` gives the dtype."""
    result = constant(1, like.dtype)
    for node, role in sorted(parts, key=lambda factor: factor.role == "mask"):
        if role == "mask":
            result = ew.where(node, result, 0)
        else:
            result = (ew.multiply if role == "times" else ew.divide)(result, node)
    return result


class Scaled(NamedTuple):
    """A row times factors of one element each, which commute with a product by a matrix."""

    core: Node
    scalars: list[Factor]

    def with_core(self, core: Node) -> Node:
        scalars = [f._replace(node=rows.reshape(f.node, ())) for f in self.scalars]
        return product([Factor(core, "times"), *scalars], core)


def scaled(node: Node) -> Scaled:
    parts = factors(node)
    wide = [factor for factor in parts if factor.node.size > 1]
    if len(wide) == 1 and wide[0].role == "times" and wide[0].node.type == node.type:
        return Scaled(wide[0].node, [factor for factor in parts if factor.node.size == 1])
    return Scaled(node, [])


def unwrapped(node: Node) -> Node:
    return node.args[0] if node.op is rows.RESHAPE else node
