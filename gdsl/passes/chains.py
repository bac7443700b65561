"""Run kernels over the same rows together, a task's rows at a time.

A dense product is alone in its kernel, but in a chain its neighbours find its rows in the cache. A
buffer that only the chain uses is a *tile*: it exists for one task's rows, never for all of them.
"""

from __future__ import annotations

import collections
from typing import NamedTuple

from gdsl.ir.core import Node, walk
from gdsl.ir.relations import VIEW
from gdsl.passes.kernels import Kernel, Plan, buffer_of, cone, is_given, operands_of
from gdsl.passes.notes import note

_LONGEST = 24


class Chain(NamedTuple):
    kernels: list[Kernel]
    tiles: list[Node]

    def as_kernel(self) -> Kernel:
        """With all that must stay in place while the chain runs."""
        reads = {x: None for kernel in self.kernels for x in kernel.reads if x not in self.tiles}
        writes = [x for kernel in self.kernels for x in kernel.writes if x not in self.tiles]
        return Kernel(self.kernels[0].space, reads=reads, writes=writes)


def in_chains(plan: Plan) -> list[Chain]:
    """Every kernel once. They keep their order, except to join a chain or to let one form."""
    waiting = dict.fromkeys(plan.kernels)
    unmade = {node for kernel in waiting for node in kernel.writes}
    readers = collections.defaultdict(set)
    for kernel in waiting:
        for node in kernel.reads:
            readers[node].add(kernel)
    outputs = {buffer_of(output) for output in plan.outputs}
    globals_ = [kernel for kernel in waiting if kernel.space is None]
    chains = []
    while waiting:
        ready = (k for k in globals_ if k in waiting and unmade.isdisjoint(k.reads))
        kernels = [next(ready, None) or next(iter(waiting))]
        del waiting[kernels[0]]
        for kernel in waiting if _is_rowwise(kernels[0]) else ():
            if len(kernels) < _LONGEST and _may_follow(kernels, kernel, unmade):
                kernels.append(kernel)
        made = [node for kernel in kernels for node in kernel.writes]
        for kernel in kernels[1:]:
            del waiting[kernel]
        unmade.difference_update(made)
        own = (x for x in made if x not in outputs and not is_given(x))
        tiles = [x for x in own if readers[x].issubset(kernels)]
        for tile in tiles:
            note(
                "fused", tile, "A product and the work next to it take turns on rows in the cache."
            )
        chains.append(Chain(kernels, tiles))
    return chains


def _is_rowwise(kernel: Kernel) -> bool:
    return kernel.space is not None and kernel.index is None


def _may_follow(chain: list[Kernel], kernel: Kernel, unmade: set[Node]) -> bool:
    space = chain[0].space
    if kernel.space is not space or not _is_rowwise(kernel):
        return False
    made = {x for other in chain for x in other.writes if x.space is space}
    if not made.issuperset(unmade.intersection(kernel.reads)):
        return False
    used = made.union(*(other.reads for other in chain))
    shares = any(x in used and x.space is space and x.size > 1 for x in kernel.reads)
    return shares and made.isdisjoint(_read_at_other_rows(kernel))


def _read_at_other_rows(kernel: Kernel) -> list[Node]:
    if kernel.product:
        operands = walk(kernel.product.args, stop=kernel.reads.__contains__)
        return [buffer_of(node) for node in operands if node.op is VIEW]
    roots = [x for member in kernel.members for x in operands_of(member)[0]]
    return cone(roots, kernel.reads.__contains__).elsewhere
