"""Cut out of a program what has to run before it, or need not run every time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from gdsl.ir import rows
from gdsl.ir.core import Node, substitute, walk
from gdsl.ir.leaves import Port, input_of
from gdsl.ir.products import LINEAR, OUTER
from gdsl.ir.relations import REDUCE, TOTAL, is_end
from gdsl.passes.kernels import GROUPED
from gdsl.passes.notes import note


class Cut(NamedTuple):
    earlier: dict[Port, Node]  # each new input, and the value that it stands for
    rest: list[Node]


def _cut(outputs: Sequence[Node], nodes: Sequence[Node]) -> Cut:
    inputs = {
        node: input_of(
            Port(node.name or node.op.name, node.type, "fixed" if node.fixed else "data")
        )
        for node in nodes
    }
    ports = {new.attrs["port"]: node for node, new in inputs.items()}
    return Cut(ports, substitute(outputs, inputs))


def cut_fixed(outputs: Sequence[Node]) -> Cut:
    """Reductions and products of graphs and constants, which are computed once."""
    dear: set[Node] = set()
    for node in walk(outputs):
        crosses_rows = node.op in (REDUCE, TOTAL, LINEAR, OUTER)
        if node.fixed and (crosses_rows or not dear.isdisjoint(node.args)):
            dear.add(node)

    def is_kept(node: Node) -> bool:
        return node in dear and not node.on_edges and node.op is not rows.BROADCAST

    kept = list(filter(is_kept, walk(outputs, stop=is_kept)))
    for node in kept:
        note("computed once", node, "A value depends only on the graph and on constants.")
    return _cut(outputs, kept)


def cut_indices(outputs: Sequence[Node]) -> Cut:
    """Computed indices that are reduced along. They are sorted before the kernels run."""
    indices = (node.args[0] for node in walk(outputs) if node.op in GROUPED)
    return _cut(outputs, [index for index in dict.fromkeys(indices) if not is_end(index)])
