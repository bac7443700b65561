"""Edge arrays stored in traversal order, which a kernel reads without looking up edge ids."""

from __future__ import annotations

import dataclasses

from gdsl.codegen.loops import EffectNest, LoopNest, nest_of
from gdsl.ir.core import Node
from gdsl.ir.leaves import INPUT
from gdsl.ir.relations import GATHER, VIEW, is_graph_end
from gdsl.passes.kernels import Kernel, Plan, buffer_of
from gdsl.passes.memory import row_bytes

_WIDEST = 32  # bytes. A wider row wastes little of the cache lines that it is read in


def sorted_arrays(nest: LoopNest) -> list[Node]:
    """Narrow constant arrays of a graph's edges, for which sorting once serves every call."""
    index = nest.kernel.index
    if index is None or isinstance(nest, EffectNest) or not is_graph_end(index):
        return []
    inputs = (x for x in nest.edges if x.op is INPUT and x.attrs["port"].kind == "fixed")
    own = (x for x in inputs if x.space is index.space and not is_graph_end(x))
    return [x for x in own if 0 < row_bytes(x) <= _WIDEST]


def stored_by_slot(plan: Plan) -> Plan:
    """Mark the buffers that only passes along one index use, each edge at its own row."""
    passes: dict[Node, set[tuple[Node | None, object] | None]] = {}
    made = {x for k in plan.kernels if k.kind == "advance" for x in k.writes if x.on_edges}
    made.difference_update(map(buffer_of, plan.outputs))
    for kernel in (k for k in plan.kernels if not made.isdisjoint((*k.reads, *k.writes))):
        own = _at_own_edge(kernel)
        for node in made.intersection((*kernel.reads, *kernel.writes)):
            way = (kernel.index, kernel.space) if node in own else None
            passes.setdefault(node, set()).add(way)
    chosen = {node for node, ways in passes.items() if len(ways) == 1 and None not in ways}

    def marked(kernel: Kernel) -> Kernel:
        own = frozenset(chosen.intersection((*kernel.reads, *kernel.writes)))
        return dataclasses.replace(kernel, by_slot=own) if own else kernel

    return Plan(list(map(marked, plan.kernels)), plan.outputs)


def _at_own_edge(kernel: Kernel) -> set[Node]:
    if kernel.kind != "advance" or kernel.index is None or kernel.index.space is kernel.space:
        return set()
    nest = nest_of(kernel)
    work = (*nest.setup, *nest.prologue, *nest.edges, *nest.epilogue)
    crossing = (x for x in work if x.op in (GATHER, VIEW) and x not in kernel.reads)
    own = {x for x in (*kernel.reads, *kernel.writes) if x.space is kernel.index.space}
    return own - {buffer_of(x.args[0]) for x in crossing}
