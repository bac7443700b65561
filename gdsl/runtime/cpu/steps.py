"""One kernel of a plan, printed for the CPU under one schedule."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

from gdsl.codegen.cpu.dense import print_exact_product, print_product
from gdsl.codegen.cpu.effect_printer import print_effects
from gdsl.codegen.cpu.printer import Printed, print_kernel, print_totals
from gdsl.codegen.cpu.schedule import DEFAULT, Schedule
from gdsl.codegen.cpu.tiles import default_tile, tileable_width
from gdsl.codegen.loops import EffectNest, LoopNest, nest_of
from gdsl.graph.grouping import Grouping
from gdsl.graph.segments import Segments, Sharing, segments_of
from gdsl.ir.core import Space
from gdsl.ir.leaves import Port
from gdsl.ir.products import multiply_adds
from gdsl.native import cache, library
from gdsl.passes.kernels import Kernel, kernel_name
from gdsl.passes.memory import row_bytes
from gdsl.runtime.binding import Binding
from gdsl.runtime.devices import RunOptions

_SCATTERED = 4  # how much dearer a functor's work is, whose reads and updates land anywhere


_PARTIAL_BYTES = 1 << 22  # of all the tasks' totals, unless that leaves under `_LEAST_PARTS`
_LEAST_PARTS = 64


def most_tasks(*nests: LoopNest) -> int:
    partials = (state.current for nest in nests for state in nest.totals.states)
    return max(_PARTIAL_BYTES // max(sum(map(row_bytes, partials)), 1), _LEAST_PARTS)


class EdgePass(NamedTuple):
    """The edges that a kernel visits, and their split into tasks. Several kernels may share one."""

    end: Port
    space: Space
    sharing: Sharing

    def grouping(self, binding: Binding) -> Grouping:
        return binding.groupings[self.end](binding.sizes[self.space])

    def segments(self, binding: Binding) -> Segments:
        return segments_of(self.grouping(binding), self.sharing)


class CpuKernel:
    """`exact` redoes a task if the speculative `main` fails; `totals` merges partial totals."""

    def __init__(self, kernel: Kernel, schedule: Schedule = DEFAULT) -> None:
        self.kernel, self.nest = kernel, nest_of(kernel)
        nest, name, self.feature_tiles = self.nest, kernel_name(kernel), 1
        self.exact: Printed | None = None
        if kernel.by_slot:  # another order of the edges would not match the other passes'
            schedule = schedule._replace(source_block=0, by_degree=False)
        schedule = schedule._replace(feature_tile=schedule.feature_tile or default_tile(nest))
        if schedule.feature_tile and tileable_width(nest) > schedule.feature_tile:
            self.feature_tiles = -(-tileable_width(nest) // schedule.feature_tile)
        else:
            schedule = schedule._replace(feature_tile=0)
        if isinstance(nest, EffectNest):
            self.main = print_effects(nest, name)
        elif kernel.product:
            self.main, self.exact = print_product(nest, name), print_exact_product(nest, name)
        # Tiles share their narrow results, so they must all take one form.
        elif (
            kernel.kind == "advance"
            and self.feature_tiles == 1
            and (speculative := nest.speculative())
        ):
            self.main = print_kernel(speculative, name, schedule)
            self.exact = print_kernel(nest, f"{name}_exact", schedule)
        else:
            self.main = print_kernel(nest, name, schedule)
        self.totals = print_totals(nest, name) if nest.totals.states else None
        self.printed = [x for x in (self.main, self.exact, self.totals) if x]
        self.sources = [printed.source for printed in self.printed]
        self.row_work = 1 + sum(node.size for node in (*nest.edges, *nest.epilogue))
        self.row_work += sum(map(multiply_adds, nest.tiled_products)) // 4
        if isinstance(nest, EffectNest):
            self.row_work *= _SCATTERED
        if product := kernel.product:
            self.row_work = product.args[0].size * product.shape[-1] // 4 + 1
        self.edge_pass: EdgePass | None = None
        if kernel.index and kernel.space and kernel.task_space is kernel.space:
            self.edge_pass = EdgePass(
                kernel.index.attrs["port"],
                kernel.space,
                schedule.sharing(whole=kernel.kind == "scan")._replace(
                    most_tasks=min(most_tasks(nest), Sharing().most_tasks)
                ),
            )

    @functools.cached_property
    def tuning_key(self) -> str:
        return cache.key(self.main.source.structure)

    def grouping(self, binding: Binding) -> Grouping:
        assert self.edge_pass is not None
        return self.edge_pass.grouping(binding)

    def under(self, options: RunOptions) -> CpuKernel:
        return self

    def assembly(self) -> str:
        return "\n".join(library.assembly(source.text, source.name) for source in self.sources)

    def details(self, binding: Binding) -> dict[str, Any]:
        return {}
