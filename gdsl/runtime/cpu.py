"""Running a kernel plan on the CPU's threads."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gdsl.codegen.cpu.dense import print_product
from gdsl.codegen.cpu.printer import Printed, print_kernel, print_totals
from gdsl.codegen.loops import LoopNest
from gdsl.codegen.source import Parameter, Source
from gdsl.graph.grouping import TASK_FIELDS, Grouping
from gdsl.ir.core import Node
from gdsl.ir.leaves import CONSTANT, INPUT, Port, constant_array
from gdsl.ir.products import OUTER
from gdsl.native import library, pool
from gdsl.native.host import thread_count
from gdsl.passes.kernels import Kernel, Plan, buffer_of, kernel_name
from gdsl.passes.memory import Arena, aligned, row_bytes
from gdsl.runtime import blas
from gdsl.runtime.binding import Binding
from gdsl.runtime.buffers import allocate, workspace
from gdsl.runtime.residency import on_host

_COMMIT = """
def commit(task: Int, worker: Int, target: Bools, source: Bools, size: Int):
    copy_bytes(target, source, size)
"""
_TASK_WORK = 1 << 16  # element operations that repay taking a task
_MOST_TASKS = 256
_MOST_PARTIAL_PRODUCTS = 64
_LEAST_SHARED_WORK = 1 << 20  # below this, waking a thread takes longer than the work
_REMEMBERED_LAYOUTS = 16
_STRUCTURE = ("start", "order", "neighbours", "tasks")  # as in `Grouping.addresses`


class Step:
    """One kernel of a plan, printed. A second source merges its totals, if it has some."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.nest, name = kernel, LoopNest(kernel), kernel_name(kernel)
        self.main = (print_product if kernel.product else print_kernel)(self.nest, name)
        self.totals = print_totals(self.nest, name) if self.nest.totals.states else None
        self.sources = [printed.source for printed in (self.main, self.totals) if printed]
        self.row_work = 1 + sum(node.size for node in (*self.nest.edges, *self.nest.epilogue))
        if product := kernel.product:
            self.row_work = product.args[0].size * product.shape[-1] // 4 + 1

    def assembly(self) -> str:
        return "\n".join(library.assembly(source.text, source.name) for source in self.sources)

    def details(self, binding: Binding) -> dict[str, Any]:
        return {}

    def chunk(self, rows: int) -> int:
        """Rows for each task. It depends on no thread count, so neither does any total."""
        product = self.kernel.product
        most = _MOST_PARTIAL_PRODUCTS if product and product.op is OUTER else _MOST_TASKS
        return max(128 if product else 1, _TASK_WORK // self.row_work, -(-rows // most))


class _Layout(NamedTuple):
    """The table for some sizes, but for the addresses of the workspace and of the arguments."""

    table: np.ndarray
    in_workspace: np.ndarray  # 1 where the table holds an offset into it
    bytes: int
    threads: int


class CpuExecutable:
    """A plan's last outputs are new values of `states`, which are copied there when all is done."""

    def __init__(self, plan: Plan, states: Sequence[Port] = ()) -> None:
        self.steps = [Step(kernel) for kernel in plan.kernels]
        self._results = plan.outputs[: len(plan.outputs) - len(states)]
        self._commits = list(zip(states, plan.outputs[len(self._results) :]))
        self._arena = Arena(plan, self._results)
        self._slots: dict[Hashable, int] = {}
        self._launches = [self._launches_of(step) for step in self.steps]
        self._commit_slots = [
            [self._slot(key) for key in (port, buffer_of(node), ("number", row_bytes(node)))]
            for port, node in self._commits
        ]
        self._one = self._slot(("number", 1))
        self._result_slots = [self._slot(buffer_of(node)) for node in self._results]
        self._inputs = [(key, slot) for key, slot in self._slots.items() if isinstance(key, Port)]
        self._indices = list(
            dict.fromkeys(_relation(s.kernel) for s in self.steps if s.kernel.index)
        )
        self._structure_slots = [
            self._slot((role, relation)) for relation in self._indices for role in _STRUCTURE
        ]
        self._join_slots = [self._slot(("joins", relation)) for relation in self._indices]
        self._constants = {
            key: constant_array(key).copy()
            for key in self._slots
            if isinstance(key, Node) and key.op is CONSTANT
        }
        gathered = [node for kernel in plan.kernels for node in kernel.reads if node.space]
        # What a clamped index into an empty array reads.
        self._spare_row = np.zeros(max(map(row_bytes, gathered), default=0) + 1, np.uint8)
        self._uses_blas = any(kernel.product for kernel in plan.kernels)
        self._layouts: dict[Hashable, _Layout] = {}

    def run(self, binding: Binding) -> list[np.ndarray]:
        job = self._job
        table, results, threads = self._bind(binding)
        with blas.one_thread if self._uses_blas else contextlib.nullcontext():
            job.run(table, threads)
        return results

    def time_steps(self, binding: Binding) -> list[float]:
        """Seconds for each step. No state is written."""
        jobs = [self._job_of(launches) for launches in self._launches]
        table, _results, threads = self._bind(binding)
        seconds = []
        with blas.one_thread if self._uses_blas else contextlib.nullcontext():
            for job in jobs:
                started = time.perf_counter()
                job.run(table, threads)
                seconds.append(time.perf_counter() - started)
        return seconds

    def peak_bytes(self, binding: Binding) -> int:
        layout = self._layout(binding, self._groupings(binding))
        rows = (binding.sizes[node.space] if node.space else 1 for node in self._results)
        return layout.bytes + sum(n * row_bytes(node) for n, node in zip(rows, self._results))

    @functools.cached_property
    def _job(self) -> pool.Job:
        launches = [launch for launches in self._launches for launch in launches]
        commit = Source("commit", _COMMIT, [], set())
        return self._job_of(
            [*launches, *((commit, slots, self._one) for slots in self._commit_slots)]
        )

    def _job_of(self, launches: Sequence[tuple[Source, list[int], int]]) -> pool.Job:
        return pool.Job(
            [pool.Launch(library.load(s.structure, s.name), slots, n) for s, slots, n in launches]
        )

    def _slot(self, key: Hashable) -> int:
        if isinstance(key, Node) and key.op is INPUT:
            key = key.attrs["port"]
        return self._slots.setdefault(key, len(self._slots))

    def _launches_of(self, step: Step) -> list[tuple[Source, list[int], int]]:
        def launch(printed: Printed, count: Hashable, tasks: str = "tasks") -> Any:
            keys = (_slot_key(step, printed, what, tasks) for what in printed.source.parameters)
            return printed.source, list(map(self._slot, keys)), self._slot(count)

        launches = [launch(step.main, ("count", step))]
        if step.kernel.index:
            launches.append(launch(step.main, ("join_count", step), "joins"))
        if step.totals:
            launches.append(launch(step.totals, ("number", 1)))
        return launches

    def _groupings(self, binding: Binding) -> list[Grouping]:
        return [binding.groupings[port](binding.sizes[space]) for port, space in self._indices]

    def _bind(self, binding: Binding) -> tuple[np.ndarray, list[np.ndarray], int]:
        groupings = self._groupings(binding)
        layout = self._layout(binding, groupings)
        sizes, arrays = binding.sizes, binding.arrays
        results = [
            allocate((sizes[node.space], *node.shape) if node.space else node.shape, node.dtype)
            for node in self._results
        ]
        table = layout.in_workspace * workspace.reserve(layout.bytes)
        table += layout.table
        for port, slot in self._inputs:
            arrays[port] = on_host(arrays[port])
            table[slot] = pool.address(arrays[port] if arrays[port].size else self._spare_row)
        for slot, result in zip(self._result_slots, results):
            table[slot] = pool.address(result if result.size else self._spare_row)
        table[self._structure_slots] = [a for grouping in groupings for a in grouping.addresses]
        for slot, grouping in zip(self._join_slots, groupings):
            table[slot] = grouping.addresses[-1] + 8 * len(TASK_FIELDS) * grouping.num_tasks
        return table, results, layout.threads

    def _layout(self, binding: Binding, groupings: list[Grouping]) -> _Layout:
        threads = thread_count()
        counts = ((g.num_tasks, g.num_joins, g.num_pieces) for g in groupings)
        key = (threads, *binding.sizes.values(), *counts)
        if (layout := self._layouts.get(key)) is None:
            if len(self._layouts) >= _REMEMBERED_LAYOUTS:
                self._layouts.clear()
            layout = self._layouts[key] = self._lay_out(binding, groupings, threads)
        return layout

    def _lay_out(self, binding: Binding, groupings: list[Grouping], threads: int) -> _Layout:
        sizes, by_relation = binding.sizes, dict(zip(self._indices, groupings))
        starts, arena_bytes = self._arena.place(sizes)
        offsets: dict[Hashable, int] = dict(zip(self._arena.buffers, starts))
        numbers: dict[Hashable, int] = {n: pool.address(a) for n, a in self._constants.items()}
        total, work = arena_bytes, 0
        for step in self.steps:
            kernel = step.kernel
            rows = sizes[kernel.space] if kernel.space else 1
            chunk = numbers["chunk", step] = step.chunk(rows)
            tasks, joins, pieces = -(-rows // chunk), 0, 0
            if kernel.index and kernel.index.space:
                grouping = by_relation[_relation(kernel)]
                tasks, joins, pieces = grouping.num_tasks, grouping.num_joins, grouping.num_pieces
                rows += sizes[kernel.index.space]
            numbers |= {("count", step): tasks, ("join_count", step): joins}
            numbers["parts", step] = tasks + joins
            work += rows * step.row_work if tasks > 1 else 0
            end = arena_bytes  # what only this step uses lies behind the arena
            for key, size in _temporaries(step, tasks + joins, pieces, threads if tasks > 1 else 1):
                offsets[key] = end
                end += aligned(size)
            total = max(total, end)
        table, in_workspace = np.zeros((2, len(self._slots)), dtype=np.int64)
        for key, slot in self._slots.items():
            if key in offsets:
                table[slot], in_workspace[slot] = offsets[key], 1
            elif key in numbers:
                table[slot] = numbers[key]
            elif isinstance(key, tuple) and key[0] == "size":
                table[slot] = sizes[key[1]] if key[1] else 1
            elif isinstance(key, tuple) and key[0] in ("number", "gemm"):
                table[slot] = key[1] if key[0] == "number" else blas.gemm_address(key[1])
        return _Layout(table, in_workspace, total, threads if work >= _LEAST_SHARED_WORK else 1)


def _relation(kernel: Kernel) -> Any:
    assert kernel.index is not None
    return kernel.index.attrs["port"], kernel.space


def _slot_key(step: Step, printed: Printed, what: Parameter, tasks: str) -> Hashable:
    """Parameters with equal keys share a slot of the table."""
    role, of = what
    if role in ("buffer", "second_buffer"):
        return of
    if role in _STRUCTURE:
        return tasks if role == "tasks" else role, _relation(step.kernel)
    if role == "number":
        return role, of[1]
    if role == "scratch_stride":
        return "number", printed.scratch[of] // of.itemsize
    if role == "scratch":
        return role, printed.source, of
    return role, step if of is None and role != "size" else of


def _temporaries(step: Step, parts: int, pieces: int, workers: int) -> list[tuple[Hashable, int]]:
    nest = step.nest
    sizes: list[tuple[Hashable, int]] = []
    for role, accumulator, count in (
        ("pieces", nest.reductions, pieces),
        ("partials", nest.totals, parts),
    ):
        sizes += [((role, s.current), count * row_bytes(s.current)) for s in accumulator.states]
    for printed, copies in ((step.main, workers), (step.totals, 1)):
        for dtype, size in printed.scratch.items() if printed else ():
            sizes.append((("scratch", printed and printed.source, dtype), copies * size))
    return sizes
