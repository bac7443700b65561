"""Products that should not go to BLAS become multiplies and sums, which fuse with their neighbours.

On the edges that is what avoids an edges × width array, for the value and for a weight's gradient.
"""

from __future__ import annotations

from gdsl.ir import elementwise as ew
from gdsl.ir import reducers, rows
from gdsl.ir.core import Node
from gdsl.ir.products import LINEAR, OUTER
from gdsl.ir.relations import TOTAL

_TINY = 16  # elements of a weight


def expand_products(node: Node) -> Node | None:
    if node.op not in (LINEAR, OUTER):
        return None
    x, other = node.args
    k, n = other.shape if node.op is LINEAR else node.shape
    if not (min(k, n) <= 1 or k * n <= _TINY or (x.on_edges and not node.attrs["whole"])):
        return None
    lead = x.size // k
    left = rows.reshape(x, (lead, k, 1))
    if node.op is LINEAR:
        return rows.reshape(rows.fold(rows.SUM, ew.multiply(left, other), [1]), node.shape)
    terms = ew.mul_no_nan(left, rows.reshape(other, (lead, 1, n)))
    terms = rows.fold(rows.SUM, terms, [0])
    return rows.reshape(TOTAL(terms, reducer=reducers.SUM) if x.space else terms, node.shape)
