"""Order kernels and place buffers by lifetime, before any size is known."""

from __future__ import annotations

import bisect
import collections
import heapq
import sys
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
    waiting = Waiting(kernels)
    made = set(waiting.unmade) - outputs

    def rank(kernel: Kernel) -> tuple[bool, int]:
        freed = (x for x in kernel.reads if x in made and len(waiting.readers[x]) == 1)
        taken = sum(row_bytes(x) for x in kernel.writes if x.space)
        return taken > sum(row_bytes(x) for x in freed if x.space), waiting.places[kernel]

    order = []
    ready = sorted(rank(kernel) for kernel in kernels if waiting.is_ready(kernel))
    while ready:
        if (kernel := kernels[heapq.heappop(ready)[1]]) not in waiting.places:
            continue
        order.append(kernel)
        woken = waiting.run(kernel)
        last = [k for x in kernel.reads if len(waiting.readers[x]) == 1 for k in waiting.readers[x]]
        for other in (*woken, *filter(waiting.is_ready, last)):
            heapq.heappush(ready, rank(other))
    return order


class Waiting:
    """The kernels that are not yet scheduled, for a pass that orders them."""

    def __init__(self, kernels: Sequence[Kernel]) -> None:
        self.places = {kernel: place for place, kernel in enumerate(kernels)}
        self.unmade = {node for kernel in kernels for node in kernel.writes}
        self.readers: dict[Node, dict[Kernel, None]] = collections.defaultdict(dict)
        for kernel in kernels:
            for node in kernel.reads:
                self.readers[node][kernel] = None
        self._missing = {kernel: self.unmade.intersection(kernel.reads) for kernel in kernels}

    def is_ready(self, kernel: Kernel) -> bool:
        return not self._missing[kernel]

    def run(self, kernel: Kernel) -> list[Kernel]:
        """Returns those that waited only for it."""
        del self.places[kernel]
        self.unmade.difference_update(kernel.writes)
        for node in kernel.reads:
            del self.readers[node][kernel]
        later = {other: None for node in kernel.writes for other in self.readers[node]}
        for other in later:
            self._missing[other].difference_update(kernel.writes)
        return list(filter(self.is_ready, later))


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
        gaps: dict[Space | None, _Gaps] = collections.defaultdict(_Gaps)
        for kernel in plan.kernels:
            for node in sorted(kernel.writes, key=row_bytes, reverse=True):
                if node not in outputs and not is_given(node):
                    width = row_bytes(node) if node.space else aligned(row_bytes(node))
                    start = self.starts[node] = gaps[node.space].take(width)
                    live[node] = start, start + width
                    self.widths[node.space] = max(self.widths[node.space], start + width)
            for node in kernel.reads:
                if last_use[node] is kernel and node in live:
                    gaps[node.space].free(*live.pop(node))


class _Gaps:
    """The free ranges of a region, in order. The last is unbounded."""

    def __init__(self) -> None:
        self._ranges = [(0, sys.maxsize)]

    def take(self, width: int) -> int:
        place = next(i for i, (low, high) in enumerate(self._ranges) if high - low >= width)
        low, high = self._ranges[place]
        self._ranges[place : place + 1] = [(low + width, high)] * (low + width < high)
        return low

    def free(self, low: int, high: int) -> None:
        if low == high:
            return
        first = last = bisect.bisect(self._ranges, (low, high))
        if first and self._ranges[first - 1][1] == low:
            first, low = first - 1, self._ranges[first - 1][0]
        if self._ranges[last][0] == high:
            last, high = last + 1, self._ranges[last][1]
        self._ranges[first:last] = [(low, high)]
