"""Order kernels and place buffers by lifetime, before any size is known."""

from __future__ import annotations

import collections
from collections.abc import Sequence

from gdsl.ir.core import Node, Space
from gdsl.passes.kernels import Kernel, Plan, buffer_of, is_given

ALIGNMENT = 64


def row_bytes(node: Node) -> int:
    return node.size * node.dtype.itemsize


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def in_frugal_order(kernels: Sequence[Kernel], outputs: set[Node]) -> list[Kernel]:
    """Keep the given order, but run first any kernel that frees more than it takes."""
    made = {node for kernel in kernels for node in kernel.writes}
    readers = collections.Counter(node for kernel in kernels for node in kernel.reads)
    missing = {kernel: made.intersection(kernel.reads) for kernel in kernels}

    def takes_memory(kernel: Kernel) -> bool:
        freed = (x for x in kernel.reads if x in made and readers[x] == 1 and x not in outputs)
        taken = sum(row_bytes(x) for x in kernel.writes if x.space)
        return taken > sum(row_bytes(x) for x in freed if x.space)

    order = []
    while missing:
        kernel = min((k for k, needs in missing.items() if not needs), key=takes_memory)
        order.append(kernel)
        del missing[kernel]
        readers.subtract(kernel.reads.keys())
        for needs in missing.values():
            needs.difference_update(kernel.writes)
    return order


class Arena:
    """Where a plan's intermediate buffers lie.

    Each space has a region, and a buffer a range of it that is measured in bytes for each row. So
    one placement serves every graph.
    """

    def __init__(self, plan: Plan, returned: Sequence[Node]) -> None:
        """`returned` outputs lie elsewhere. The other outputs last until the end."""
        outputs = {buffer_of(output) for output in returned}
        last_use: dict[Node, Kernel | None] = {x: k for k in plan.kernels for x in k.reads}
        last_use |= {buffer_of(output): None for output in plan.outputs}
        self.starts: dict[Node, int] = {}
        self.widths: dict[Space | None, int] = collections.defaultdict(int)
        live: dict[Node, tuple[int, int]] = {}
        for kernel in plan.kernels:
            for node in sorted(kernel.writes, key=row_bytes, reverse=True):
                if node not in outputs and not is_given(node):
                    width = row_bytes(node) if node.space else aligned(row_bytes(node))
                    taken = [span for other, span in live.items() if other.space is node.space]
                    start = self.starts[node] = _first_gap(taken, width)
                    live[node] = start, start + width
                    self.widths[node.space] = max(self.widths[node.space], start + width)
            for node in kernel.reads:
                if last_use[node] is kernel:
                    live.pop(node, None)


def _first_gap(taken: list[tuple[int, int]], width: int) -> int:
    start = 0
    for low, high in sorted(taken):
        if low - start >= width:
            break
        start = max(start, high)
    return start
