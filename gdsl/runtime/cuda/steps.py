"""One kernel of a plan, printed for CUDA: its source, its launches and its use of registers."""

from __future__ import annotations

import contextlib
import copy
import functools
import re
from typing import Any, NamedTuple

import numpy as np

from gdsl.codegen.cuda import toolchain
from gdsl.codegen.cuda.dense import print_mending
from gdsl.codegen.cuda.effect_printer import print_members
from gdsl.codegen.cuda.frame import Printed
from gdsl.codegen.cuda.mappings import MAPPINGS
from gdsl.codegen.cuda.mappings.schedule import Schedule
from gdsl.codegen.cuda.printer import print_rows, print_totals
from gdsl.codegen.loops import EffectNest, nest_of
from gdsl.codegen.source import Source
from gdsl.graph.gpu_arrays import working_on
from gdsl.graph.gpu_grouping import GpuGrouping
from gdsl.graph.grouping import Grouping
from gdsl.ir.products import LINEAR
from gdsl.ir.reducers import Winner
from gdsl.native import cache
from gdsl.passes.kernels import Kernel, kernel_name
from gdsl.runtime.binding import Binding, stays_on_gpu
from gdsl.runtime.cuda import driver
from gdsl.runtime.devices import RunOptions

# Newer GPUs get the PTX of this one too, so what runs is what was emulated and explained.
_BASELINE = (8, 0)
# Workers that need memory of their own are bounded, and each takes many tasks. The bounds are the
# same on every GPU, and so is the order of every sum.
_MOST_THREADS, _MOST_WORKER_BYTES = 1 << 18, 1 << 27


def ptx_of(printed: Printed, capability: toolchain.Capability) -> str:
    """Kernels that differ only in their names are compiled once, under the name `kernel`."""
    text = re.sub(r"def \w+\(", "def kernel(", printed.source.structure, count=1)
    return toolchain.compile_ptx(text, "kernel", min(capability, _BASELINE), printed.block)


def loaded(printed: Printed, on: driver.Driver) -> driver.Kernel:
    source = printed.source
    if source.structure not in on.loaded:
        on.loaded[source.structure] = on.load(ptx_of(printed, on.capability))
    return on.loaded[source.structure]._replace(name=source.name)


def sorted_on(gpu: int | None, grouping: Grouping, binding: Binding) -> Grouping | None:
    """The grouping with CuPy arrays, if its ids lie on that GPU and are sorted there."""
    is_there = isinstance(grouping, GpuGrouping) and grouping.gpu == gpu and stays_on_gpu(binding)
    return grouping.on_gpu if is_there else None  # type: ignore[attr-defined]


class Pass(NamedTuple):
    """A kernel's pass over the edges of one graph."""

    printed: Printed
    grouping: Grouping
    schedule: Schedule


class CudaKernel:
    _balance = "auto"

    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.nest, self._name = kernel, nest_of(kernel), kernel_name(kernel)
        self._printed: dict[Any, Printed] = {}

    def under(self, options: RunOptions) -> CudaKernel:
        """For inspection: the same kernel, with that mapping unless another is named."""
        twin = copy.copy(self)
        twin._balance = options.balance.name
        return twin

    def main(self, balance: str | None = None) -> Printed:
        printer: Any = print_members if isinstance(self.nest, EffectNest) else print_rows
        if self.kernel.index:
            printer = MAPPINGS[self._mapping(balance)].print
        if printer not in self._printed:
            self._printed[printer] = printer(self.nest, self._name)
        return self._printed[printer]

    @functools.cached_property
    def after(self) -> Printed | None:
        """What runs next: the merging of totals, or the mending of a weight's gradient."""
        if product := self.kernel.product:
            return None if product.op is LINEAR else print_mending(product, self._name)
        return print_totals(self.nest, self._name) if self.nest.totals.states else None

    @functools.cached_property
    def tuning_key(self) -> str:
        return cache.key(self.main("auto").source.structure)

    @property
    def sources(self) -> list[Source]:
        sources = [printed.source for printed in self._compiled]
        if product := self.kernel.product:
            formula = "x @ other" if product.op is LINEAR else "x.T @ other"
            sources.insert(0, Source(self._name, f"# cuBLAS: out = {formula}\n", [], set()))
        return sources

    def assembly(self) -> str:
        texts = ((ptx_of(printed, _BASELINE), printed.source.name) for printed in self._compiled)
        return "\n".join(re.sub(r"\bkernel(?=_param_|\b)", name, ptx) for ptx, name in texts)

    def assembled(self, capability: toolchain.Capability = _BASELINE) -> list[toolchain.Assembled]:
        return [toolchain.assemble(ptx_of(s, capability), capability) for s in self._compiled]

    def details(self, binding: Binding) -> dict[str, Any]:
        found: dict[str, Any] = {"library": "cuBLAS"} if self.kernel.product else {}
        if reports := self.assembled():
            found["registers"] = max(report.registers for report in reports)
            found["spills"] = sum(report.spill_bytes for report in reports)
        if not self.kernel.product:
            found["lanes"] = self.main().lanes
        if self.kernel.index:
            found["balance"] = self._mapping(None)
        if self.kernel.index and binding.arrays:  # a streamed kernel has no one graph
            found["busiest_share"] = {name: self._busiest(binding, name) for name in MAPPINGS}
        return found

    def grouping(self, binding: Binding) -> Grouping:
        index, space = self.kernel.index, self.kernel.space
        assert index is not None and space is not None
        return binding.groupings[self.kernel.grouped_by](binding.sizes[space])

    def planned(self, binding: Binding, balance: str | None = None, gpu: int | None = None) -> Pass:
        """Ids that lie on `gpu` are shared out there. The plan then holds CuPy arrays."""
        name = self._mapping(balance or binding.options.balance.name)
        printed, grouping, mapping = self.main(name), self.grouping(binding), MAPPINGS[name]
        grouping = (there := sorted_on(gpu, grouping, binding)) or grouping
        settings = printed.lanes if mapping.depends_on_lanes else 1, binding.options.balance.cut
        if (key := (mapping.plan, settings)) not in grouping.derived:
            with working_on(gpu) if there and gpu is not None else contextlib.nullcontext():
                schedule = mapping.plan(grouping.start, *settings)
            if isinstance(self.nest, EffectNest):  # later launches would have nothing to merge
                schedule = Schedule(schedule.launches[:1])
            grouping.derived[key] = schedule
        return Pass(printed, grouping, grouping.derived[key])

    def workers(self, printed: Printed, tasks: int) -> int:
        totals, groups = self.nest.totals.states, printed.groups
        if not (totals or printed.scratch):
            return tasks
        own = sum(count * dtype.itemsize for dtype, count in printed.scratch.items())
        most = min(_MOST_THREADS // printed.lanes, _MOST_WORKER_BYTES // max(own, 1))
        # All the groups of a block merge their totals, so none may be missing.
        return min(
            -(-tasks // groups) * groups if totals else tasks, max(most // groups, 1) * groups
        )

    def row_workers(self, rows: int) -> int:
        """For a kernel with no pass over edges."""
        printed, space = self.main(), self.kernel.space
        if space:
            return self.workers(printed, rows)
        # The workers share a global's elements.
        stripes = -(-max((x.size for x in self.kernel.writes), default=1) // printed.lanes)
        return printed.groups if printed.is_one_block else self.workers(printed, stripes)

    def worker_loads(self, binding: Binding, balance: str, of: str = "work") -> list[np.ndarray]:
        """For each launch, the "work" or the "edges" of each worker."""
        loads = []
        for launch in self.planned(binding, balance).schedule.launches:
            tasks = getattr(launch, of)
            workers = max(1, self.workers(self.main(balance), len(tasks)))
            loads.append(np.bincount(np.arange(len(tasks)) % workers, tasks, minlength=1))
        return loads

    @property
    def _compiled(self) -> list[Printed]:
        kernels = [None if self.kernel.product else self.main(), self.after]
        return [printed for printed in kernels if printed]

    def _mapping(self, balance: str | None) -> str:
        name = balance or self._balance
        if self.kernel.kind == "scan" and name != "thread":  # a running value cannot be cut
            return "warp"
        return "merge_path" if name == "auto" and self._needs_order else name

    @functools.cached_property
    def _needs_order(self) -> bool:
        """The first of several tied rows is found only by a worker that meets them in order."""
        if isinstance(self.nest, EffectNest):  # whose positions follow the frontier
            return True
        return any(isinstance(x.attrs.get("reducer"), Winner) for x in self.kernel.on_rows)

    def _busiest(self, binding: Binding, balance: str) -> float:
        edges = self.worker_loads(binding, balance, "edges")[0]
        return float(f"{edges.max() / max(edges.sum(), 1):.3g}")
