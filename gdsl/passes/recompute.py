"""Decides which values are materialised. Each kernel recomputes the others that it needs."""

from __future__ import annotations

from collections.abc import Sequence

from gdsl.ir import rows
from gdsl.ir.core import Node
from gdsl.ir.products import LINEAR, OUTER, TYPED
from gdsl.ir.relations import GATHER, SCAN, TOTAL, VIEW
from gdsl.passes import costs
from gdsl.passes.kernels import (
    GROUPED,
    buffer_of,
    cone,
    dense_operands,
    is_given,
    is_large,
    is_private,
    operands_of,
)
from gdsl.passes.notes import note


def must_store(order: Sequence[Node], outputs: Sequence[Node], device: str) -> set[Node]:
    stored = {buffer_of(output) for output in outputs}
    in_every_task: set[Node] = set()
    for node in reversed(order):
        if costs.goes_to_blas(node, device):
            stored.update([node, *dense_operands(node, device)[:2]])
            continue
        if node.op in (GATHER, VIEW):
            stored.add(buffer_of(node.args[0]))
        if node.op is SCAN:
            work = cone(operands_of(node)[0], lambda x: not x.on_edges).nodes
            # It may run backwards, and tiles cannot.
            stored.update(x for x in work if x.op is LINEAR)
            note("stored", node, "The gradient of `gdsl.reduce` keeps two rows for each edge.")
        if node.op in (TOTAL, OUTER, SCAN, TYPED):
            stored.add(node)
        if node.op in GROUPED:
            stored.update(operands_of(node)[1])
        repeated_work = node in in_every_task and node.op not in (rows.RESHAPE, rows.BROADCAST)
        if repeated_work and is_large(node) and not is_private(node):
            stored.add(node)
        if node.space or (node in in_every_task and node not in stored):
            in_every_task.update(arg for arg in node.args if arg.space is None)
    return {node for node in stored if not is_given(node)}
