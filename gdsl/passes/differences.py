"""Hoists `(x[src] - x[dst]) @ W` to the vertices without catastrophic cancellation.

Near rows subtract exactly, whatever their offset, but their products are each rounded at the size
of that offset. So a narrow row stays on the edges, where its product is cheap. From a wide one the
offset that all rows share is taken off first. In between, a row is multiplied in float64, which
also serves clusters that lie far apart, but doubles the bytes that each edge reads:

Before:  d: E[16] = gather(x, src) - gather(x, dst);  m: E[32] = linear(d, W)
After:   t: V[32] = linear(float64(x), float64(W));   m = float32(gather(t, src) - gather(t, dst))
"""

from __future__ import annotations

import functools
import math

from gdsl.ir import elementwise as ew
from gdsl.ir import reducers, rows
from gdsl.ir.core import FLOAT32, FLOAT64, Node
from gdsl.ir.leaves import STOP_GRADIENT
from gdsl.ir.products import LINEAR
from gdsl.ir.relations import DENSIFY, GATHER, TOTAL
from gdsl.passes.factors import Factor, Scaled, scaled
from gdsl.passes.notes import note

WIDEST_ON_EDGES = 8  # columns, as of coordinates
WIDEST_IN_FLOAT64 = 31
# A weight that `split` has cast. The gradient of a user's own cast has to stay in float64.
WIDENED = ew.Elementwise(
    "widened", lambda x: x, "{dtype}({0})", lambda g, y, x: [ew.cast(g, x.dtype)], FLOAT64
)


def is_difference(x: Node) -> bool:
    """Whether a sum of two terms has a minus in it."""
    numbers = (rows.uniform_value(f.node) for side in x.args for f in scaled(side).scalars)
    return x.op is ew.subtract or any(number is not None and number < 0 for number in numbers)


def may_cancel(x: Node) -> bool:
    """Of a sum of rows. Two ends of one array cannot, but a second array may be its negative."""
    if any(_table(scaled(side).core).op is DENSIFY for side in x.args):
        return False  # zeros leave no room for an offset, and the split keeps the matrix sparse
    return is_difference(x) or _table(x.args[0]) is not _table(x.args[1])


def _table(x: Node) -> Node:
    return x.args[0] if x.op is GATHER else x


def split(node: Node) -> Node | None:
    """A product with a sum whose terms are each a scaled row of a vertex, or a global."""
    x, weight = node.args
    if weight.shape[0] <= WIDEST_ON_EDGES:
        return None
    is_plain = x.op is ew.subtract and all(side.op is GATHER for side in x.args)
    if node.dtype == FLOAT32 and not (is_plain and weight.shape[0] > WIDEST_IN_FLOAT64):
        note("hoisted", node, "A difference's product runs on the vertices, in float64.")
        return ew.cast(_in_float64(node, x), FLOAT32)
    if not is_plain:
        return None
    note("hoisted", node, "A difference's product runs on the vertices, less their common offset.")
    offset = _common_offset([side.args[0] for side in x.args])
    moved = (GATHER(ew.subtract(side.args[0], offset), side.args[1]) for side in x.args)
    return ew.subtract(*(node.with_args(side, weight) for side in moved))


def _in_float64(product: Node, x: Node) -> Node:
    core, scalars = scaled(x)
    if core.op in (ew.add, ew.subtract) and core.space:
        wide = core.op(*(_in_float64(product, side) for side in core.args))
    else:
        wide = product.with_args(ew.cast(core, FLOAT64), WIDENED(product.args[1]))
    factors = [f if f.role == "mask" else Factor(ew.cast(f.node, FLOAT64), f.role) for f in scalars]
    return Scaled(wide, factors).with_core(wide)


def _common_offset(tables: list[Node]) -> Node:
    """The point of each column's range that is nearest zero, so that no element grows by it."""

    def extreme(reducer: reducers.Plain) -> Node:
        unit = reducer.fold.unit(tables[0].dtype)
        ends = (TOTAL(ew.where(_is_finite(x), x, unit), reducer=reducer) for x in tables)
        return functools.reduce(reducer.fold.combine, dict.fromkeys(ends))

    offset = ew.add(ew.maximum(extreme(reducers.MIN), 0), ew.minimum(extreme(reducers.MAX), 0))
    return STOP_GRADIENT(ew.where(_is_finite(offset), offset, 0))


def _is_finite(x: Node) -> Node:
    return ew.less(ew.absolute(x), math.inf)


def narrow_gradient(node: Node) -> Node | None:
    """float32(g @ float64(W).T) = float32(g) @ W.T, since the rows' gradient meets no offset."""
    if node.op is not ew.CAST or node.dtype != FLOAT32 or node.args[0].op is not LINEAR:
        return None
    product = node.args[0]
    grad, weight = product.args
    if not product.attrs["derived"] or weight.op is not rows.TRANSPOSE:
        return None
    if weight.args[0].op is not WIDENED:
        return None
    return product.with_args(ew.cast(grad, FLOAT32), weight.with_args(weight.args[0].args[0]))
