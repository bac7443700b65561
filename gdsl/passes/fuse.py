"""Group a program's values into kernels.

Reductions, totals and stored values are placed one by one. Each joins the kernel with which it
shares most, unless it needs that kernel to have finished, as when it gathers one of its results.
"""

from __future__ import annotations

import collections
import functools
import operator
from collections.abc import Sequence

from gdsl.ir import elementwise as ew
from gdsl.ir.core import Node, Space, walk
from gdsl.ir.products import CONTRACTIONS, OUTER
from gdsl.ir.reducers import Winner
from gdsl.ir.relations import GATHER, REDUCE, SCAN, TOTAL, is_graph_end
from gdsl.passes import costs, recompute
from gdsl.passes.kernels import (
    GROUPED,
    Cone,
    Kernel,
    Plan,
    buffer_of,
    cone,
    dense_operands,
    is_given,
    operands_of,
)
from gdsl.passes.memory import in_frugal_order
from gdsl.passes.notes import note
from gdsl.passes.parallel_folds import with_parallel_folds

_MOST_NODES = 400  # keeps compile times short
_NEAR = 12
COPY = ew.Elementwise("copy", lambda x: x, "{0}")


def fuse(outputs: Sequence[Node], device: str) -> Plan:
    outputs = _with_own_buffers(outputs if device == "cpu" else with_parallel_folds(outputs))
    order = walk(outputs)
    stored = recompute.must_store(order, outputs, device)
    placed = stored | costs.kept_on_vertices(order, stored) | costs.kept_on_edges(order, stored)
    placed |= costs.kept_in_long_chains(order, placed)
    fuser = _Fuser()
    for node in order:
        if node in placed or node.op is REDUCE:
            fuser.place(node, device)
    wanted = {buffer_of(output) for output in outputs}
    needed = wanted.union(*(kernel.reads for kernel in fuser.kernels))
    for kernel in fuser.kernels:
        kernel.writes = [node for node in kernel.members if node in needed]
    fuser.take_notes()
    return Plan(in_frugal_order(fuser.kernels, wanted), outputs)


def _with_own_buffers(outputs: Sequence[Node]) -> list[Node]:
    taken: set[Node] = set()
    distinct = []
    for output in outputs:
        while is_given(buffer_of(output)) or buffer_of(output) in taken:
            output = COPY(output)
        taken.add(buffer_of(output))
        distinct.append(output)
    return distinct


def _loses_order(kernel: Kernel, node: Node, inner: bool) -> bool:
    """The first of all the tied rows is found only by a loop that meets them in their order."""
    becomes_advance = node.op in GROUPED and kernel.index is None
    regrouped = kernel.on_rows if becomes_advance else [node] if inner else []
    return any(x.op is TOTAL and isinstance(x.attrs["reducer"], Winner) for x in regrouped)


class _Fuser:
    def __init__(self) -> None:
        self.kernels: list[Kernel] = []
        self._home: dict[Node, Kernel] = {}
        self._bits: dict[Kernel, int] = {}  # a set of kernels is the sum of their bits
        self._after: dict[Kernel, int] = {}  # the kernels that must have finished
        self._readers: dict[Kernel, set[Kernel]] = collections.defaultdict(set)
        self._nodes: dict[Kernel, dict[Node, None]] = {}
        # The kernels that compute or load each value, or follow it as their index.
        self._holders: dict[Node, list[Kernel]] = collections.defaultdict(list)

    def place(self, node: Node, device: str) -> None:
        if is_dense := costs.goes_to_blas(node, device):
            work = Cone([], [], list(dense_operands(node, device)[:2]))
        else:
            inline, extras = operands_of(node)
            work = cone(inline, self._home.__contains__)
            work.elsewhere.extend(extras)
        space = node.args[0].space if node.op in (REDUCE, TOTAL, OUTER) else node.space
        alone = is_dense or node.op is SCAN
        kernel, inner = (None if alone else self._best_kernel(node, space, work)) or (None, False)
        if kernel is None:
            kernel = Kernel(space, product=node if is_dense else None)
            self._bits[kernel] = 1 << len(self.kernels)
            self.kernels.append(kernel)
            self._after[kernel], self._nodes[kernel] = 0, {}
        if node.op in GROUPED and kernel.index is None:  # its rows become the inner loop
            kernel.on_edges, kernel.on_rows = kernel.on_rows, []
            kernel.space, kernel.index, inner = node.attrs["space"].root, node.args[0], True
            self._holders[kernel.index] += [] if alone else [kernel]
        (kernel.on_edges if inner else kernel.on_rows).append(node)
        self._home[node] = kernel
        for x in (*work.nodes, node):
            if x not in self._nodes[kernel]:
                self._nodes[kernel][x] = None
                self._holders[x] += [] if alone else [kernel]
        reads = [x for x in (*work.here, *work.elsewhere) if self._home.get(x) is not kernel]
        kernel.reads.update(dict.fromkeys(reads))
        for maker in (self._home[x] for x in reads if x in self._home):
            self._readers[maker].add(kernel)
        earlier, waiting = self._earlier(reads), [kernel]
        while waiting:
            if earlier & ~self._after[other := waiting.pop()]:
                self._after[other] |= earlier
                waiting += self._readers[other]

    def _earlier(self, buffers: Sequence[Node]) -> int:
        makers = {self._home[buffer] for buffer in buffers if buffer in self._home}
        return functools.reduce(operator.or_, (self._bits[x] | self._after[x] for x in makers), 0)

    def _candidates(self, node: Node, work: Cone) -> list[Kernel]:
        """Of the many kernels that a deep model has in common, only those at its two ends."""
        shared = [*work.nodes, *node.args[: node.op in GROUPED]]
        lists = (self._holders[x] for x in shared if x in self._holders)
        found = {kernel for some in lists for kernel in (*some[:_NEAR], *some[-_NEAR:])}
        return sorted(found, key=self._bits.__getitem__)

    def _best_kernel(
        self, node: Node, space: Space | None, work: Cone
    ) -> tuple[Kernel, bool] | None:
        """The kernel to join, and whether in its loop over edges."""
        best, most = None, 0.0
        has_tiles = any(x.op in CONTRACTIONS and x not in work.here for x in (node, *work.nodes))
        for kernel in self._candidates(node, work):
            if len(self._nodes[kernel]) + len(work.nodes) > _MOST_NODES:
                continue
            inner = kernel.index is not None and kernel.index.space is space
            if node.op in GROUPED and kernel.index is not None:
                if kernel.index is not node.args[0] or kernel.space is not node.attrs["space"].root:
                    continue
            elif inner and kernel.space is space:
                inner = False
            elif not inner and kernel.space is not space:
                continue
            if _loses_order(kernel, node, inner) or (has_tiles and kernel.index and not inner):
                continue
            gain = self._gain(kernel, node, space, work)
            if gain and gain >= most and self._may_join(kernel, inner, work):
                best, most = (kernel, inner), gain
        return best

    def _gain(self, kernel: Kernel, node: Node, space: Space | None, work: Cone) -> float:
        shared = [x for x in work.nodes if x in self._nodes[kernel] and x.space is space]
        if space is None:  # every parameter's update shares the optimiser's scalars
            return sum(x.size for x in shared if x.size == node.size)
        gain = sum(x.size for x in shared if x.is_float or x in kernel.members)
        if not gain and node.op is REDUCE and kernel.index is not None:
            # With nothing else in common, share the pass if neither has to wait for it.
            return 0.5 * (self._earlier([*work.here, *work.elsewhere]) == self._after[kernel])
        return gain

    def _may_join(self, kernel: Kernel, inner: bool, work: Cone) -> bool:
        in_registers = {x for x in (kernel.on_edges if inner else kernel.on_rows)}
        in_registers = {x for x in in_registers if x.op not in (REDUCE, TOTAL, OUTER)}
        if not inner:
            in_registers.update(x for x in kernel.on_edges if x.op is REDUCE)
        loads = [*(x for x in work.here if x not in in_registers), *work.elsewhere]
        return not self._bits[kernel] & self._earlier(loads)

    def take_notes(self) -> None:
        seen: set[Node] = set()
        read = {x for kernel in self.kernels for x in kernel.reads}
        for kernel in self.kernels:
            reductions = [x for x in kernel.on_edges if x.op is REDUCE]
            if len(reductions) > 1:
                note("fused", reductions[0], f"{len(reductions)} reductions share one pass.")
            if reductions and kernel.on_rows:
                note(
                    "fused", kernel.on_rows[0], "Work on a reduction's result ends the same kernel."
                )
            for x in self._nodes[kernel]:
                on_the_fly = x.on_edges and x.is_float and x.args and x not in self._home
                if on_the_fly and x in seen and x.op is not GATHER:
                    note("recomputed", x, "An edge value is computed again rather than kept.")
                seen.add(x)
            for x in () if kernel.product else self._nodes[kernel]:
                if x.op in CONTRACTIONS and x not in kernel.reads:
                    note("fused", x, "A product runs on tiles of edges, which stay in the cache.")
            for x in kernel.writes:
                if x.on_edges and x.is_float and x in read and x.op is not SCAN:
                    note("stored", x, "An edge value is kept, since a later pass needs it.")
                if x.op is REDUCE and not x.is_float and is_graph_end(x.args[0]):
                    note("stored", x, "The winning edge's id is kept for the backward pass.")
