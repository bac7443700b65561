"""Sum a long axis as a tree of short sums, since the error of one loop grows with its length.

Before:  s: [1] = sum(x: [1000000])
After:   t: [7812,1] = sum(reshape(x[:999936], [7812,128]));  s = sum(t) + sum(x[999936:])
"""

from __future__ import annotations

from gdsl.ir import elementwise as ew
from gdsl.ir import rows
from gdsl.ir.core import Node

_BLOCK, _LONGEST = 128, 1024


def sum_in_blocks(node: Node) -> Node | None:
    if node.op is not rows.SUM or not node.is_float:
        return None
    (x,), axis = node.args, node.attrs["axis"]
    before, length, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    # A row times a matrix is a product, which kernels never store.
    if length <= _LONGEST or (node.space and x.op is ew.multiply and max(after, default=1) > 1):
        return None
    blocks, rest = divmod(length, _BLOCK)
    whole, tail = rows.split(x, axis, [length - rest, rest])
    parts = rows.SUM(rows.reshape(whole, (*before, blocks, _BLOCK, *after)), axis=axis + 1)
    total = rows.SUM(rows.reshape(parts, (*before, blocks, *after)), axis=axis)
    return ew.add(total, rows.fold(rows.SUM, tail, [axis])) if rest else total
