"""Cache blocking: kernels over the same rows run one after another on each task's rows.

A dense product is alone in its kernel, but in such a *chain* the kernels next to it find its rows
in the cache. A buffer that only the chain uses is a *tile*: it holds one task's rows, never all of
them.
"""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Container
from typing import NamedTuple

from gdsl.ir.core import Node, Space, walk
from gdsl.ir.relations import VIEW
from gdsl.passes.kernels import Kernel, Plan, buffer_of, cone, is_given, operands_of
from gdsl.passes.memory import Waiting
from gdsl.passes.notes import note

_LONGEST = 24
_MOST_READERS = 32  # of one buffer that are tried, so that long programs take linear time


class Chain(NamedTuple):
    kernels: list[Kernel]
    tiles: list[Node]

    def as_kernel(self) -> Kernel:
        """With all that must stay in place while the chain runs."""
        reads = {x: None for kernel in self.kernels for x in kernel.reads if x not in self.tiles}
        writes = [x for kernel in self.kernels for x in kernel.writes if x not in self.tiles]
        return Kernel(self.kernels[0].space, reads=reads, writes=writes)


def joined(chains: list[Chain], plan: Plan) -> Plan:
    """As the placing of buffers must see it, with each chain as one kernel."""
    return Plan([chain.as_kernel() for chain in chains], plan.outputs)


def edge_chains(plan: Plan) -> list[Chain]:
    """For a GPU, whose chains do not fit a cache and only spare it whole edge arrays."""
    spaces = {k.space for k in plan.kernels if k.product and k.space and k.space.edges}
    return in_chains(plan, spaces) if spaces else [Chain([k], []) for k in plan.kernels]


def in_chains(plan: Plan, spaces: Container[Space] | None = None) -> list[Chain]:
    """Every kernel once. They keep their order, except to join a chain or to let one form."""
    waiting, outputs = Waiting(plan.kernels), {buffer_of(output) for output in plan.outputs}
    # A kernel without rows runs as soon as it can, since a chain may be waiting for it.
    early = [i for i, k in enumerate(plan.kernels) if k.space is None and waiting.is_ready(k)]
    in_order = (kernel for kernel in plan.kernels if kernel in waiting.places)
    chains = []
    while waiting.places:
        first = plan.kernels[heapq.heappop(early)] if early else next(in_order)
        kernels = _chain(first, waiting) if spaces is None or first.space in spaces else [first]
        for woken in [other for kernel in kernels for other in waiting.run(kernel)]:
            if woken.space is None:
                heapq.heappush(early, waiting.places[woken])
        made = [node for kernel in kernels for node in kernel.writes]
        own = (x for x in made if x not in outputs and not is_given(x))
        tiles = [x for x in own if not waiting.readers[x]]
        for tile in tiles:
            note("fused", tile, "A product and the work next to it take turns on some of the rows.")
        chains.append(Chain(kernels, tiles))
    return chains


def _is_rowwise(kernel: Kernel) -> bool:
    return kernel.space is not None and kernel.index is None


def _chain(first: Kernel, waiting: Waiting) -> list[Kernel]:
    """With the later kernels that use rows which it, or they, bring into the cache."""
    chain, space, made = [first], first.space, set[Node]()
    sharing: dict[Kernel, None] = {}
    while _is_rowwise(first) and len(chain) < _LONGEST:
        last = chain[-1]
        made.update(x for x in last.writes if x.space is space)
        for node in (*last.reads, *last.writes):
            if node.space is space and node.size > 1:
                sharing |= dict.fromkeys(itertools.islice(waiting.readers[node], _MOST_READERS))
        for kernel in sorted(sharing, key=waiting.places.__getitem__):
            del sharing[kernel]
            if waiting.places[kernel] > waiting.places[last] and _may_follow(
                kernel, space, made, waiting
            ):
                chain.append(kernel)
                break
        else:
            break
    return chain


def _may_follow(kernel: Kernel, space: Space | None, made: set[Node], waiting: Waiting) -> bool:
    if kernel.space is not space or not _is_rowwise(kernel):
        return False
    can_run = made.issuperset(waiting.unmade.intersection(kernel.reads))
    return can_run and made.isdisjoint(_read_at_other_rows(kernel))


def _read_at_other_rows(kernel: Kernel) -> list[Node]:
    if kernel.product:
        operands = walk(kernel.product.args, stop=kernel.reads.__contains__)
        return [buffer_of(node) for node in operands if node.op is VIEW]
    roots = [x for member in kernel.members for x in operands_of(member)[0]]
    return cone(roots, kernel.reads.__contains__).elsewhere
