"""Finds the products that must not be recomputed, since their last bits decide a comparison.

BLAS may round a row differently in a tile of another size. An edge's value that is computed again
could then differ from the maximum that it gave, and `m == max(m)` would hold on no edge.
"""

from __future__ import annotations

import collections
from collections.abc import Sequence

from gdsl.ir import elementwise as ew
from gdsl.ir import reducers
from gdsl.ir.core import BOOL, Node
from gdsl.ir.products import LINEAR
from gdsl.ir.relations import GATHER, REDUCE, TOTAL

_BLURRING = (LINEAR, ew.exp, ew.softmax_weight)  # past these, nothing is expected to be equal


def compared_products(order: Sequence[Node]) -> set[Node]:
    """Those on the edges that meet their own maximum or minimum in a comparison."""
    products = [x for x in order if x.op is LINEAR and x.on_edges]
    # Sets of products, as bits: the last ones behind a value, and those whose extreme it holds.
    behind = collections.defaultdict(int, {x: 1 << i for i, x in enumerate(products)})
    extremes, compared = collections.defaultdict[Node, int](int), 0
    for node in order if products else ():
        for arg in (arg for arg in node.args if arg.is_float and node.op is not LINEAR):
            if node.op in (REDUCE, TOTAL):
                extremes[node] |= behind[arg] if _selects(node.attrs["reducer"]) else 0
            elif node.op.rowwise or node.op is GATHER:
                behind[node] |= behind[arg]
                extremes[node] |= 0 if node.op in _BLURRING else extremes[arg]
        if node.dtype == BOOL:
            compared |= behind[node] & extremes[node]
    return {x for i, x in enumerate(products) if compared >> i & 1}


def _selects(reducer: reducers.Reducer) -> bool:
    return reducer in (reducers.MAX, reducers.MIN) or isinstance(reducer, reducers.Custom)
