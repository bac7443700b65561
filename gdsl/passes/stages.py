"""Splits off the parts of a program that must run first, or whose results can be cached."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from gdsl.ir import rows
from gdsl.ir.core import Node, substitute, walk
from gdsl.ir.host import HostOp
from gdsl.ir.leaves import Port, input_of
from gdsl.ir.products import LINEAR, OUTER, ROW_OUTER
from gdsl.ir.relations import REDUCE, TOTAL, is_end
from gdsl.passes.compared import compared_values
from gdsl.passes.kernels import GROUPED
from gdsl.passes.notes import note


class Cut(NamedTuple):
    earlier: dict[Port, Node]  # each new input, and the value that it stands for
    rest: list[Node]


def _cut(outputs: Sequence[Node], nodes: Sequence[Node]) -> Cut:
    earlier = {Port(x.name or x.op.name, x.type, "fixed" if x.fixed else "data"): x for x in nodes}
    return Cut(earlier, substitute(outputs, {x: input_of(port) for port, x in earlier.items()}))


def cut_host_work(outputs: Sequence[Node]) -> tuple[list[dict[Port, Node]], Sequence[Node]]:
    """Stages in their order: what a sort or a draw reads, and then that op by itself."""
    stages = []
    while node := next((x for x in walk(outputs) if isinstance(x.op, HostOp)), None):
        operands, (node, *rest) = _cut([node, *outputs], [arg for arg in node.args if arg.args])
        result, outputs = _cut(rest, [node])
        stages += [operands, result]
    return list(filter(None, stages)), outputs


def cut_fixed(outputs: Sequence[Node]) -> Cut:
    """Reductions and products of graphs and constants, which are computed once."""
    dear: set[Node] = set()
    for node in (order := walk(outputs)):
        crosses_rows = node.op in (REDUCE, TOTAL, LINEAR, OUTER)
        if node.fixed and (crosses_rows or not dear.isdisjoint(node.args)):
            dear.add(node)

    compared = compared_values(order)

    def is_kept(node: Node) -> bool:
        is_small = not node.on_edges and node.op not in (rows.BROADCAST, ROW_OUTER)
        return node in dear and (is_small or node in compared)

    kept = list(filter(is_kept, walk(outputs, stop=is_kept)))
    for node in kept:
        note("computed once", node, "A value depends only on the graph and on constants.")
    return _cut(outputs, kept)


def cut_indices(outputs: Sequence[Node]) -> Cut:
    """Computed indices that are reduced along. They are sorted before the kernels run."""
    indices = (node.args[0] for node in walk(outputs) if node.op in GROUPED)
    return _cut(outputs, [index for index in dict.fromkeys(indices) if not is_end(index)])
