"""Move linear work across a sum over edges, so that less of it happens on the edges.

Before:  s: V[128] = reduce(gather(x, src), dst);  y: V[16] = linear(s, W)
After:   t: V[16] = linear(x, W);                  y: V[16] = reduce(gather(t, src), dst)
"""

from __future__ import annotations

import functools

from gdsl.ir import elementwise as ew
from gdsl.ir import reducers, rows
from gdsl.ir.core import Node, Rule, walk
from gdsl.ir.leaves import constant
from gdsl.ir.products import LINEAR, linear
from gdsl.ir.relations import DENSIFY, GATHER, REDUCE, gather, is_graph_end
from gdsl.passes import differences
from gdsl.passes.bounds import is_moderate, is_positive
from gdsl.passes.factors import Factor, Scaled, factors, product, scaled, unwrapped
from gdsl.passes.notes import note

_DEAR_COLUMNS = 32  # of a weight, from which a product costs more than a few sums of its rows


def is_edge_sum(node: Node) -> bool:
    return node.op is REDUCE and node.attrs["reducer"] is reducers.SUM and node.args[0].on_edges


def _sum_of(node: Node, value: Node) -> Node:
    return node.with_args(*node.args[:2], value)


def _has_few_targets(index: Node) -> bool:
    """Then a product after the sum runs for far fewer rows than one before it."""
    return is_graph_end(index) and index.attrs["port"].names_few_rows


def _is_sparse(node: Node) -> bool:
    """Whether `node` is a sparse matrix, perhaps after sums over edges."""
    while True:
        node = scaled(node).core
        if node.op is not GATHER and not is_edge_sum(node):
            return node.op is DENSIFY
        node = node.args[0 if node.op is GATHER else 2]


def product_first(node: Node) -> Node | None:
    """sum(x[src]) @ W = sum((x @ W)[src]), where that is narrower or keeps `x` sparse."""
    # A derived product shares its operand with the weight's gradient, so the sum would run twice.
    if node.op is not LINEAR or node.attrs["derived"] or node.on_edges:
        return None
    x, weight = node.args
    outer, sparse = scaled(x), _is_sparse(x)
    if not sparse and (x.fixed or weight.shape[1] >= weight.shape[0]):
        return None
    if not is_edge_sum(outer.core):
        if outer.core.op is GATHER and sparse:
            table, ids = outer.core.args
            return outer.with_core(GATHER(node.with_args(table, weight), ids))
        return outer.with_core(node.with_args(outer.core, weight)) if outer.scalars else None
    _, active, message = outer.core.args
    inner = scaled(message)
    # Filtered sums of one array share its gather, which each one's own product would end.
    if inner.core.op is not GATHER or not (sparse or rows.uniform_value(active)):
        return None
    k, n = weight.shape
    if n >= _DEAR_COLUMNS and _has_few_targets(outer.core.args[0]) and not sparse:
        return None
    # Weights of both signs make the sum a difference, and so few columns cost little.
    signed = not all(is_moderate(factor.node) for factor in inner.scalars)
    if signed and k <= differences.WIDEST_ON_EDGES and not sparse:
        return None
    note("swapped", node, f"The product runs before the sum, so edges carry {n} values, not {k}.")
    table, end = inner.core.args
    moved = GATHER(linear(table, weight), end)
    return outer.with_core(_sum_of(outer.core, inner.with_core(moved)))


def product_before_both(node: Node) -> Node | None:
    """(sum(x[src]) + c * x) @ W = sum((x @ W)[src]) + c * (x @ W), which is still one product."""
    if node.op is not LINEAR or node.attrs["derived"] or node.on_edges:
        return None
    x, weight = node.args
    outer = scaled(x)
    if outer.core.op not in (ew.add, ew.subtract):
        return None
    sides = outer.core.args
    if any(side.type != x.type for side in sides):
        return None
    # A mean less the vertex's own row is small, where each product is as large as their offset.
    if differences.is_difference(outer.core) and not any(map(_is_sparse, sides)):
        return None
    for summed, own in (sides, sides[::-1]):
        total = scaled(summed).core
        message = scaled(total.args[2]).core if is_edge_sum(total) else total
        same = message.op is GATHER and message is not total and message.args[0] is _row(own).core
        if same and product_first(linear(total, weight)):
            products = (row.with_core(linear(row.core, weight)) for row in map(_row, sides))
            return outer.with_core(outer.core.op(*products))
    return None


def _row(x: Node) -> Scaled:
    """As `scaled`, which cannot see a factor that has gone into a sparse matrix's values."""
    if x.op is DENSIFY and x.args[0].op is ew.multiply:
        factor, values = sorted(x.args[0].args, key=lambda arg: arg.space is not None)
        if factor.space is None and values.space:
            return Scaled(x.with_args(values, *x.args[1:]), [Factor(factor, "times")])
    return scaled(x)


def product_last(node: Node) -> Node | None:
    """sum(m @ W) = sum(m) @ W, where `m` is on the edges or is the narrower side."""
    if not is_edge_sum(node):
        return None
    message = scaled(node.args[2])
    core = message.core
    if core.op is LINEAR and core.space:
        x, weight = core.args
        note("swapped", core, "The product runs after the sum, so once for each vertex.")
    elif core.op is GATHER and core.args[0].op is LINEAR and not core.args[0].on_edges:
        table, weight = core.args[0].args
        k, n = weight.shape
        if k >= n or _is_sparse(table):
            return None
        x = GATHER(table, core.args[1])
        note(
            "swapped", core, f"The product runs after the sum, so edges carry {k} values, not {n}."
        )
    else:
        return _without_bias(node, core, message.with_core)
    return linear(_sum_of(node, message.with_core(x)), weight, derived=core.op is LINEAR)


def _without_bias(node: Node, core: Node, rescale: Rule) -> Node | None:
    """sum(m @ W + b) = sum(m @ W) + sum(1) * b, which frees the product."""
    if core.op is not ew.add:
        return None
    for term, bias in (core.args, core.args[::-1]):
        if term.op is LINEAR and term.type == core.type and bias.space is None:
            sums = [_sum_of(node, rescale(x) or x) for x in (term, constant(1, node.dtype))]
            return ew.add(sums[0], ew.mul_no_nan(sums[1], bias))
    return None


def split_degrees(node: Node) -> Node | None:
    """sqrt(a * b) = sqrt(a) * sqrt(b) and x / (a * b) = x * (1 / a) * (1 / b), for degrees."""
    if node.op not in (ew.sqrt, ew.divide, ew.CAST) or not node.on_edges or not node.is_float:
        return None
    degrees = node.args[-1]
    if degrees.op is not ew.multiply or not is_moderate(degrees):
        return None
    if node.op is not ew.divide:
        return ew.multiply(*(node.with_args(side) for side in degrees.args))
    return ew.multiply(node.args[0], ew.multiply(*(ew.divide(1, side) for side in degrees.args)))


def pull_factors(node: Node) -> Node | None:
    """sum(f[v] * m) = f[v] * sum(m), where `f` is known to be finite, so nothing can overflow."""
    if not is_edge_sum(node) or not is_graph_end(index := node.args[0]):
        return None
    inside: list[Factor] = []
    outside: list[Factor] = []
    for factor in factors(node.args[2]):
        row = unwrapped(factor.node)
        own = row.args[0] if row.op is GATHER and row.args[1] is index else None
        if own and factor.role == "times" and unwrapped(own).op is ew.normaliser:
            outside.append(Factor(rows.reshape(own, factor.node.shape), "times"))
        elif own and factor.role != "mask" and is_positive(own, index):
            # On a vertex with no edges, the factor may be zero or infinite.
            safe = ew.where(ew.and_(ew.less(0, own), ew.less(own, rows.highest(own.dtype))), own, 1)
            outside.append(Factor(rows.reshape(safe, factor.node.shape), factor.role))
        else:
            inside.append(factor)
    if not outside:
        return None
    note("hoisted", node, "A factor that is the same for all of a vertex's edges leaves their sum.")
    total = Factor(_sum_of(node, product(inside, node)), "times")
    return rows.broadcast(product([total, *outside], node), node.shape)


def pull_gradient(node: Node) -> Node | None:
    """sum(mul_no_nan(g[v], m)) = mul_no_nan(g, sum(m)).

    The new sum needs no gradient, so it joins the forward pass, and a backward pass is saved.
    """
    if not is_edge_sum(node) or not is_graph_end(index := node.args[0]) or node.size == 1:
        return None
    first, others = node.args[2], []
    while first.op is ew.mul_no_nan:  # a gradient is always the first argument
        first, other = first.args
        others.append(other)
    is_own = first.op is GATHER and first.args[1] is index and first.shape == node.shape
    # A sum of mere gathers would be no less work in the forward pass.
    if not is_own or all(unwrapped(other).op is GATHER or not other.space for other in others):
        return None
    note(
        "hoisted", node, "A gradient leaves a sum over edges, which can then join the forward pass."
    )
    return ew.mul_no_nan(
        first.args[0], _sum_of(node, functools.reduce(ew.mul_no_nan, reversed(others)))
    )


def sum_before_layout(node: Node) -> Node | None:
    """sum(reshape(m)) = reshape(sum(m)), and so for a broadcast."""
    if is_edge_sum(node) and (message := node.args[2]).op in (rows.RESHAPE, rows.BROADCAST):
        total = _sum_of(node, message.args[0])
        return (rows.reshape if message.op is rows.RESHAPE else rows.broadcast)(total, node.shape)
    return None


def one_pass_softmax(node: Node) -> Node | None:
    """Find the peak and the weighted sum together. Runs after autodiff, and has no gradient."""
    if not is_edge_sum(node):
        return None
    index, active, message = node.args
    parts = factors(message)
    for factor in parts:
        weight = unwrapped(factor.node)
        if factor.role != "times" or weight.op is not ew.softmax_weight:
            continue
        score, shift = weight.args
        peak = REDUCE(index, active, score, reducer=reducers.MAX, space=node.attrs["space"])
        rest = list(parts)
        rest.remove(factor)
        if shift is gather(peak, index) and not any(_uses(other.node, peak) for other in rest):
            note("fused", node, "Softmax and its weighted sum take one pass over the edges.")
            layout = (1,) * (len(node.shape) - len(factor.node.shape)) + factor.node.shape
            value = rows.broadcast(product(rest, node), node.shape)
            reducer = reducers.SoftmaxSum(layout)
            return REDUCE(index, active, value, score, reducer=reducer, space=node.attrs["space"])
    return None


def _uses(node: Node, earlier: Node) -> bool:
    return earlier in walk([node], stop=lambda other: other.serial < earlier.serial)


RULES: tuple[Rule, ...] = (
    split_degrees,
    sum_before_layout,
    pull_factors,
    product_first,
    product_before_both,
    product_last,
)
