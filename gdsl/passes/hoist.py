"""Move work to a coarser space: from edges to vertices, or from vertices to whole graphs.

Before:  t: E[16] = gather(x, src);  m: E[8] = linear(t, W)
After:   t: V[8] = linear(x, W);     m: E[8] = gather(t, src)

A vertex that no edge reads may get infinity or NaN. That is harmless: nothing gathers it, and its
gradient is zero, which wins in `mul_no_nan`. Random values depend on the edge's id, so they stay
put.
"""

from __future__ import annotations

import functools

from gdsl.ir import elementwise as ew
from gdsl.ir import rows
from gdsl.ir.core import Node, Rule
from gdsl.ir.leaves import INPUT
from gdsl.ir.products import LINEAR
from gdsl.ir.relations import GATHER, gather
from gdsl.passes import differences
from gdsl.passes.factors import scaled, unwrapped
from gdsl.passes.notes import note


def is_coarser_row(node: Node) -> bool:
    """Whether it is a vertex's row at an edge, a graph's at a vertex, or the like."""
    table = node.args[0].space if node.op is GATHER else None
    return bool(table and node.space and node.space.fineness > table.fineness)


def hoist_rows(node: Node) -> Node | None:
    """f(x[end], y[end], W) = f(x, y, W)[end]"""
    if node.op is GATHER and is_coarser_row(node.args[1]):
        table, (ids, end) = node.args[0], node.args[1].args
        return GATHER(GATHER(table, ids), end)
    if not node.op.rowwise or node.op is rows.BROADCAST:
        return None
    varying = [arg for arg in node.args if arg.space]
    if not all(map(is_coarser_row, varying)):
        return None
    if len({(arg.args[0].space, arg.args[1]) for arg in varying}) != 1:
        return None
    end = varying[0].args[1]
    if node.op is LINEAR or isinstance(node.op, rows.Fold):
        work = "A product" if node.op is LINEAR else f"A `{node.op.name}` within the row"
        note("hoisted", node, f"{work} reads one end of the edge, so it runs once for each vertex.")
    return GATHER(node.with_args(*(arg.args[0] if arg.space else arg for arg in node.args)), end)


def _separable(node: Node, depth: int = 6) -> bool:
    """Whether a product with `node` can run wholly on the vertices."""
    core = scaled(node).core
    if core.space is None or is_coarser_row(core):
        return True
    splits = core.op in (ew.add, ew.subtract) and all(a.shape == core.shape for a in core.args)
    return depth > 0 and splits and all(_separable(arg, depth - 1) for arg in core.args)


def _splits(joined: Node, axis: int) -> bool:
    if joined.op is not rows.CONCAT or joined.attrs["axis"] != axis:
        return False
    return any(map(_separable if joined.on_edges else is_coarser_row, joined.args))


def split_products(node: Node) -> Node | None:
    """concat(a, b) @ W = a @ W[:k] + b @ W[k:], and (s * a + b) @ W = s * (a @ W) + b @ W"""
    if node.op is not LINEAR:
        return None
    (x, weight), product = node.args, node.with_args
    row = scaled(x)
    if _splits(row.core, len(x.shape) - 1):
        note("hoisted", node, "A product with a concatenation is split, one part at a time.")
        blocks = rows.split(weight, 0, [part.shape[-1] for part in row.core.args])
        return row.with_core(functools.reduce(ew.add, map(product, row.core.args, blocks)))
    if not node.on_edges or not _separable(x):
        return None
    if row.scalars:
        return row.with_core(product(row.core, weight))
    if x.op not in (ew.add, ew.subtract):
        return None
    if differences.may_cancel(x):
        return differences.split(node)
    return x.op(*(product(side, weight) for side in x.args))


def split_sums(node: Node) -> Node | None:
    """(concat(a, b) * w).sum() = (a * w[:k]).sum() + (b * w[k:]).sum()"""
    if node.op is not rows.SUM or node.args[0].op is not ew.multiply:
        return None
    terms, axis = node.args[0], node.attrs["axis"]
    for joined, weight in (terms.args, terms.args[::-1]):
        if weight.space is None and joined.shape == terms.shape and _splits(joined, axis):
            lengths = [part.shape[axis] for part in joined.args]
            blocks = rows.split(rows.broadcast(weight, terms.shape), axis, lengths)
            sums = (
                rows.fold(rows.SUM, term, [axis]) for term in map(ew.multiply, joined.args, blocks)
            )
            return functools.reduce(ew.add, sums)
    return None


RULES: tuple[Rule, ...] = (hoist_rows, split_products, split_sums)


def sink(node: Node) -> Node | None:
    """Undo a hoist that would cost an array and save nothing."""
    if not is_coarser_row(node):
        return None
    x, end = node.args
    if x.op is GATHER and len(x.shape) > 1:  # a matrix for each type, not for each vertex
        return GATHER(x.args[0], GATHER(x.args[1], end))
    rescales = x.op in (ew.multiply, ew.divide, ew.mul_no_nan) and _scales_stored_rows(x)
    if rescales or x.op in (rows.RESHAPE, rows.CONCAT, ew.negative):
        return x.with_args(*(gather(arg, end) for arg in x.args))
    return None


def _scales_stored_rows(x: Node) -> bool:
    narrow, wide = sorted(x.args, key=lambda arg: arg.size)
    return narrow.size == 1 < wide.size and unwrapped(wide).op in (INPUT, LINEAR) and not x.fixed
