"""Sum a long axis as a tree of short sums, since the error of one loop grows with its length.

Before:  s: [1] = sum(x: [1000000])
After:   t: [7812,1] = sum(reshape(x[:999936], [7812,128]));  s = sum(t) + sum(x[999936:])
"""

from __future__ import annotations

from collections.abc import Callable

from gdsl.ir import elementwise as ew
from gdsl.ir import rows
from gdsl.ir.core import Node

_BLOCK, _LONGEST = 128, 1024


def sum_in_blocks(node: Node) -> Node | None:
    if node.op is not rows.SUM or not node.is_float:
        return None
    (x,), axis = node.args, node.attrs["axis"]
    # A row times a matrix is a product, which kernels never store.
    is_product = node.space and x.op is ew.multiply and max(x.shape[axis + 1 :], default=1) > 1
    if x.shape[axis] <= _LONGEST or is_product:
        return None
    return in_blocks(rows.SUM, x, axis, lambda part, along: rows.SUM(part, axis=along))


def in_blocks(op: rows.Fold, x: Node, axis: int, fold: Callable[[Node, int], Node]) -> Node:
    """`op` along an axis, as two levels of shorter folds. `fold` makes each of those."""
    before, length, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    blocks, rest = divmod(length, _BLOCK)
    whole, tail = rows.split(x, axis, [length - rest, rest])
    parts = fold(rows.reshape(whole, (*before, blocks, _BLOCK, *after)), axis + 1)
    total = fold(rows.reshape(parts, (*before, blocks, *after)), axis)
    return op.combine(total, fold(tail, axis) if rest > 1 else tail) if rest else total
