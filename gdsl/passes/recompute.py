"""Which values must be in memory. All others are recomputed by each kernel that needs them."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Sequence

from gdsl.ir import elementwise as ew
from gdsl.ir import rows
from gdsl.ir.core import Node
from gdsl.ir.leaves import STORED
from gdsl.ir.products import LINEAR, OUTER
from gdsl.ir.relations import GATHER, REDUCE, SCAN, TOTAL, VIEW
from gdsl.passes.kernels import buffer_of, cone, dense_operands, is_given, operands_of
from gdsl.passes.notes import note

_SMALL_GLOBAL = 64  # every task can afford to compute this many elements for itself
_DEAR_PRODUCT = 1024  # multiplications, which take longer than writing and reading a row
_MOST_READ = 4  # times its own size that recomputing a vertex value may read


def _is_private(node: Node) -> bool:
    """Whether it is only right in the kernel that uses it."""
    return node.attrs.get("private", False)


def must_store(order: Sequence[Node], outputs: Sequence[Node]) -> set[Node]:
    stored = {buffer_of(output) for output in outputs}
    in_every_task: set[Node] = set()
    for node in reversed(order):
        if node.op in (LINEAR, OUTER):
            stored.update([node, *dense_operands(node)[:2]])
            continue
        if node.op in (GATHER, VIEW, STORED):
            stored.add(buffer_of(node.args[0]))
        if node.op is STORED:
            note("stored", node, "An edge function's result is kept: it is too dear to recompute.")
        elif node.op is SCAN:
            note("stored", node, "The gradient of `gdsl.reduce` keeps two rows for each edge.")
        if node.op in (TOTAL, SCAN):
            stored.add(node)
        if node.op in (REDUCE, SCAN):
            stored.update(operands_of(node)[1])
        repeated_work = node in in_every_task and node.op not in (rows.RESHAPE, rows.BROADCAST)
        is_large = any(x.size > _SMALL_GLOBAL for x in (node, *node.args))
        if repeated_work and is_large and not _is_private(node):
            stored.add(node)
        if node.space or (node in in_every_task and node not in stored):
            in_every_task.update(arg for arg in node.args if arg.space is None)
    stored.update(_summed_at_both_ends(order, outputs, stored))
    return {node for node in stored if not is_given(node)}


def _summed_at_both_ends(
    order: Sequence[Node], outputs: Sequence[Node], stored: set[Node]
) -> Iterator[Node]:
    """Edge values with a product in them, which two passes would each compute.

    They are kept only if the user has an edge array that is as wide.
    """
    arrays = (x for x in (*filter(is_given, order), *outputs) if x.on_edges)
    widest = max((x.size for x in arrays), default=0)
    indices = collections.defaultdict(set)
    for node in order:
        if node.op is REDUCE and node.args[2].on_edges and node.args[2].size <= widest:
            indices[buffer_of(node.args[2])].add(node.args[0])
    for value in (value for value, ends in indices.items() if len(ends) > 1):
        work = cone([value], stored.__contains__).nodes
        if any(x.op is rows.SUM and x.on_edges and x.args[0].size >= _DEAR_PRODUCT for x in work):
            note("stored", value, "An edge value with a product in it is kept for a second pass.")
            yield value


def worth_keeping(order: Sequence[Node], stored: set[Node]) -> set[Node]:
    """Vertex values to compute once, as early as can be, and to store if another kernel asks.

    Otherwise a sum over all the layers of a deep model would keep every term alive until its end.
    """
    users = collections.defaultdict(list)
    for node in order:
        for arg in node.args:
            users[arg].append(node)
    kept: set[Node] = set()
    loads: dict[Node, set[Node]] = {}
    for node in order:
        if node.space is None or node.on_edges:
            continue
        loads[node] = {node}
        if node.op.rowwise and node not in stored:
            needed = set().union(*(loads.get(arg, ()) for arg in node.args))
            read = sum(load.size for load in needed)
            running_sum = node.op is ew.add and [user.op for user in users[node]] == [ew.add]
            dear = read > _MOST_READ * node.size or (running_sum and read >= 2 * node.size)
            if dear and len(needed) > 1 and node.op is not rows.RESHAPE and not _is_private(node):
                kept.add(node)
            else:
                loads[node] = needed
    return kept
