"""Take the statistics of all the edges, as batch norm does, in as few passes as can be.

A total that uses another total needs a pass of its own, after that one. These rules move the
other total out of the sum, so that both can share a pass. They run after every gradient is taken.
"""

from __future__ import annotations

from gdsl.ir import elementwise as ew
from gdsl.ir import reducers
from gdsl.ir.core import Node, Rule, Space, walk
from gdsl.ir.leaves import SIZE
from gdsl.ir.relations import TOTAL
from gdsl.passes.notes import note

_MOST_TERMS = 4


def _is_edge_total(node: Node) -> bool:
    is_sum = node.op is TOTAL and node.attrs["reducer"] is reducers.SUM
    return is_sum and node.is_float and node.args[0].on_edges


def _totals_in(value: Node, space: Space | None) -> list[Node]:
    """The totals over `space` that a global is made from."""
    work = [] if value.space else walk([value], stop=lambda x: not x.op.rowwise)
    return [x for x in work if x.op is TOTAL and x.args[0].space is space]


def one_pass_variance(node: Node) -> Node | None:
    """sum((x - m)²) = spread(x) + n * (mean(x) - m)², by Welford's running mean."""
    if not _is_edge_total(node) or (square := node.args[0]).op is not ew.multiply:
        return None
    if square.args[0] is not square.args[1] or square.args[0].op is not ew.subtract:
        return None
    x, m = square.args[0].args
    # An infinite x makes the running mean NaN. It does that to x - m too, if m is made from a sum.
    summed = (total.args[0] for total in _totals_in(m, x.space) if _is_edge_total(total))
    if x.type != square.type or x not in summed:
        return None
    note("fused", node, "A mean and a variance over all the edges take one pass.")
    count = ew.cast(SIZE(space=x.space), x.dtype)
    apart = ew.subtract(TOTAL(x, reducer=reducers.CENTRE), m)
    return ew.add(TOTAL(x, reducer=reducers.SPREAD), ew.mul_no_nan(count, ew.square(apart)))


def totals_out_of_total(node: Node) -> Node | None:
    """sum(a * x + b * y) = a * sum(x) + b * sum(y), where a global factor is itself a total."""
    if not _is_edge_total(node):
        return None
    waits = False

    def summed(x: Node, depth: int) -> Node:
        nonlocal waits
        wide = [arg for arg in x.args if arg.space]
        if depth and all(arg.type == x.type for arg in wide):
            if x.op in (ew.add, ew.subtract, ew.negative) and len(wide) == len(x.args):
                return x.op(*(summed(arg, depth - 1) for arg in x.args))
            if x.op is ew.mul_no_nan and len(wide) == 1:  # as every gradient's factor is
                (factor,) = (arg for arg in x.args if not arg.space)
                waits |= bool(_totals_in(factor, x.space))
                return x.op(factor, summed(wide[0], depth - 1))
        return node.with_args(x)

    found = summed(node.args[0], _MOST_TERMS)
    return found if waits else None


RULES: tuple[Rule, ...] = (one_pass_variance, totals_out_of_total)
