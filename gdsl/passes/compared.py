"""Finds the values that must not be recomputed, since their last bits decide a comparison.

Two kernels may round one formula differently. BLAS depends on the size of a tile, a sum along a row
on how the row is held, and `a * b + c` on whether the compiler fuses it. A value that is computed
again could then differ from the maximum that it gave, and `m == max(m)` would hold nowhere.
"""

from __future__ import annotations

import collections
from collections.abc import Sequence

from gdsl.ir import elementwise as ew
from gdsl.ir import reducers, rows
from gdsl.ir.core import BOOL, Node, walk
from gdsl.ir.products import LINEAR
from gdsl.ir.relations import GATHER, REDUCE, TOTAL, VIEW
from gdsl.passes.kernels import is_private

_ONE_ROUNDING = (ew.multiply, ew.mul_no_nan, ew.divide)
_SUMS = (ew.add, ew.subtract)
_EXACT = (ew.negative, ew.absolute, ew.where, ew.maximum, ew.minimum, ew.CAST)


def compared_values(order: Sequence[Node]) -> set[Node]:
    """The last ones that may round differently, on the way to both sides of such a comparison."""
    if not any(map(_selects, order)):
        return set()
    unsteady, products = _unsteady(order)
    candidates = [x for x in order if x in unsteady or x in products]
    own = {x: 1 << i for i, x in enumerate(candidates)}
    # Sets of candidates, as bits: those behind a value, those of them that may come out differently
    # in its kernel, and those whose extreme it holds.
    behind, varying, extremes = (collections.defaultdict[Node, int](int) for _ in range(3))
    found: set[Node] = set()
    for node in order:
        for arg in (arg for arg in node.args if arg.is_float and node.op is not LINEAR):
            if _selects(node):
                extremes[node] |= behind[arg] | extremes[arg]
            if node.op in (GATHER, VIEW):  # which read a stored value
                extremes[node] |= extremes[arg]
            elif node.op.rowwise:
                behind[node] |= behind[arg]
                varying[node] |= behind[arg] if node in unsteady else varying[arg]
                extremes[node] |= extremes[arg]
        behind[node] |= own.get(node, 0)
        varying[node] |= own[node] if node in unsteady else 0
        is_comparison = node.dtype == BOOL and len(set(node.args)) > 1  # and not a test for NaN
        if is_comparison and (both := varying[node] & extremes[node]):
            shared = {x for x in candidates if both & own[x]}
            found |= shared.intersection(walk([node], shared.__contains__, _read_in_place))
    return found


def _read_in_place(node: Node) -> Sequence[Node]:
    return node.args if node.op.rowwise and node.op is not LINEAR else ()


def _unsteady(order: Sequence[Node]) -> tuple[set[Node], set[Node]]:
    """Values whose rounding depends on the kernel, and products that a later sum may absorb."""
    unsteady, products, may_be_product = set(), set(), set[Node]()
    for node in (x for x in order if x.is_float and x.op.rowwise):
        op, reads_product = node.op, not may_be_product.isdisjoint(node.args)
        if op is rows.SUM or (op is LINEAR and node.on_edges):
            unsteady.add(node)
        elif op in _EXACT or not isinstance(op, ew.Elementwise):
            may_be_product.update([node] if reads_product and op is not LINEAR else [])
        else:
            if reads_product and op not in _ONE_ROUNDING:
                unsteady.add(node)
            if op not in _SUMS:  # a function may end in a product too
                products.add(node)
                may_be_product.add(node)
    return unsteady, products


def _selects(node: Node) -> bool:
    if node.op in (rows.MAX, rows.MIN):
        return not is_private(node)
    reducer = node.attrs["reducer"] if node.op in (REDUCE, TOTAL) else None
    return reducer in (reducers.MAX, reducers.MIN) or isinstance(reducer, reducers.Custom)
