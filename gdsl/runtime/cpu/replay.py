"""A CPU launch plan under one choice of schedules: a native job, and its argument table."""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import math
import time
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from gdsl.codegen.cpu.printer import Printed
from gdsl.codegen.parameters import Parameter, Role
from gdsl.codegen.source import Source
from gdsl.ir.leaves import Port
from gdsl.native import library, pool
from gdsl.native.compile_all import load_all
from gdsl.native.host import thread_count
from gdsl.passes.memory import row_bytes
from gdsl.runtime import blas, residency
from gdsl.runtime.binding import Binding
from gdsl.runtime.buffers import Workspace, allocate, idle
from gdsl.runtime.cpu.groups import Count, Group, SortedArray
from gdsl.runtime.cpu.layout import Slots
from gdsl.runtime.cpu.steps import CpuKernel
from gdsl.runtime.launch_plan import Given, Immediate, LaunchPlan

_COMMIT = Source(
    "commit",
    """
def commit(task: Int, worker: Int, target: Bools, source: Bools, size: Int):
    copy_bytes(target, source, size)
""",
    [],
    set(),
)
_ONE = Immediate(1)
_ARRAY = frozenset([np.ndarray])


class _Call(NamedTuple):
    """A launch, by the keys of its slots."""

    source: Source
    keys: Sequence[Hashable]
    tasks: Hashable
    exact: _Call | None = None
    follows: bool = False
    tiles: Sequence[tuple[Hashable, Hashable]] = ()

    def all_keys(self) -> list[Hashable]:
        more = self.exact.keys if self.exact else ()
        return [*self.keys, self.tasks, *more, *(key for pair in self.tiles for key in pair)]


def _calls_of(plan: LaunchPlan, group: Group) -> list[_Call]:
    def call(step: CpuKernel, printed: Printed, count: Hashable, joins: bool = False) -> _Call:
        keys = [group.argument(plan, printed, what, joins) for what in printed.source.parameters]
        is_speculative = printed is step.main and step.exact
        exact = call(step, step.exact, count, joins) if is_speculative and step.exact else None
        return _Call(printed.source, keys, count, exact)

    tiles = [x for x in group.temporaries if x.rows == "tile"]
    first, *rest = (call(step, step.main, Count(group, "tasks")) for step in group.steps)
    calls = [
        first._replace(tiles=[(x.key, Count(x.key, "tile_bytes")) for x in tiles]),
        *(x._replace(follows=True) for x in rest),
    ]
    if group.edge_pass:
        calls.append(call(group.steps[0], group.steps[0].main, Count(group, "joins"), True))
    return calls + [call(step, step.totals, _ONE) for step in group.steps if step.totals]


class Replay:
    def __init__(self, plan: LaunchPlan, groups: Sequence[Group]) -> None:
        self._groups, self._results = groups, (results := plan.results)
        self._is_interruptible = not plan.changed
        self._calls = [_calls_of(plan, group) for group in groups]
        self._commits = [
            _Call(_COMMIT, [Given(port), plan.buffer(node), Immediate(_bytes_of(port))], _ONE)
            for port, node in plan.commits
        ]
        self._all_calls = list(itertools.chain(*self._calls, self._commits))
        keys = list(dict.fromkeys(key for call in self._all_calls for key in call.all_keys()))
        self._inputs = [key.port for key in keys if isinstance(key, Given)]
        self._sorted = [key for key in keys if isinstance(key, SortedArray)]
        arrays = [*map(Given, self._inputs), *self._sorted, *map(plan.buffer, results)]
        self._slots = Slots(arrays, keys, groups, plan.arena)
        kernels = [step.kernel for group in groups for step in group.steps]
        gathered = [node for kernel in kernels for node in kernel.reads if node.space]
        # What a clamped index into an empty array reads.
        self._spare_row = np.zeros(max(map(row_bytes, gathered), default=0) + 1, np.uint8)
        self._uses_blas = any(isinstance(key, Parameter) and key.role is Role.GEMM for key in keys)
        self._types = [(node.space, node.shape, node.dtype) for node in results]

    def run(self, binding: Binding) -> list[np.ndarray]:
        job, threads = self._job, thread_count()
        table = job.table(len(self._slots.of), threads)
        spare = idle.workspaces
        workspace = spare.pop() if spare else Workspace()
        results, threads = self._bind(binding, table, threads, workspace)
        if self._uses_blas:
            with blas.one_thread:
                job.run_on(table, threads)
        else:
            job.run_on(table, threads)
        spare.append(workspace)
        return results

    def time_steps(self, binding: Binding) -> list[float]:
        jobs, seconds, table = self._group_jobs, [], np.zeros(len(self._slots.of), np.int64)
        workspace = idle.workspaces.pop() if idle.workspaces else Workspace()
        _results, threads = self._bind(binding, table, thread_count(), workspace)
        with blas.one_thread if self._uses_blas else contextlib.nullcontext():
            for group, calls, job in zip(self._groups, self._calls, jobs):
                started = time.perf_counter()
                job.run(table, threads)
                elapsed, shares = time.perf_counter() - started, [1.0]
                if group.steps[1:]:
                    shares = self._shares(calls[: len(group.steps)], table, threads)
                seconds += [elapsed * share for share in shares]
        idle.workspaces.append(workspace)
        return seconds

    def peak_bytes(self, binding: Binding) -> int:
        arrays = [self._spare_row] * (len(self._inputs) + len(self._sorted) + len(self._results))
        words = self._words(binding, arrays, thread_count())
        size, _ = self._slots.fill(np.zeros(len(self._slots.of), np.int64), words, 0)
        return size + sum(node.array_bytes(binding.sizes) for node in self._results)

    def _shares(self, chain: Sequence[_Call], table: np.ndarray, threads: int) -> list[float]:
        """The part of a chain's time that each kernel takes, from a run with clocks between."""
        spent = np.full((threads, 1 + len(chain)), 1e-12)
        last: dict[int, float] = collections.defaultdict(float)

        def clock(position: int, task: int, worker: int, *_: int) -> int:
            spent[worker, position] += time.perf_counter() - last[worker]
            last[worker] = time.perf_counter()
            return 0

        launches = list(map(self._launch, chain))
        clocks = [pool.PythonKernel(functools.partial(clock, i)) for i in range(1 + len(chain))]
        timed = [launches[0]._replace(entry=clocks[0].entry, exact=None)]
        for launch, after in zip(launches, clocks[1:]):
            timed.append(launch._replace(follows=True))
            timed.append(pool.Launch(after.entry, (), launch.tasks, follows=True))
        pool.Job(timed).run(table, threads)
        return (spent[:, 1:].sum(0) / spent[:, 1:].sum()).tolist()

    @functools.cached_property
    def _job(self) -> pool.Job:
        load_all({call.source.structure: call.source.name for call in self._all_calls})
        return pool.Job(list(map(self._launch, self._all_calls)), self._is_interruptible)

    @functools.cached_property
    def _group_jobs(self) -> list[pool.Job]:
        return [pool.Job(list(map(self._launch, calls))) for calls in self._calls]

    def _launch(self, call: _Call) -> pool.Launch:
        slot, exact = self._slots.of.__getitem__, None
        if call.exact:
            load = functools.partial(_load, call.exact.source)
            exact = pool.ExactForm(load, list(map(slot, call.exact.keys)))
        tiles = [(slot(buffer), slot(size)) for buffer, size in call.tiles]
        slots = list(map(slot, call.keys))
        return pool.Launch(_load(call.source), slots, slot(call.tasks), exact, call.follows, tiles)

    def _bind(
        self, binding: Binding, table: np.ndarray, threads: int, workspace: Workspace
    ) -> tuple[list[np.ndarray], int]:
        """Fills `table`. Returns the results, yet to be written, and the threads to use."""
        sizes, arrays = binding.sizes, binding.arrays
        results = [
            allocate((sizes[space], *shape) if space else shape, dtype)
            for space, shape, dtype in self._types
        ]
        given = list(map(arrays.__getitem__, self._inputs))
        if residency.loans or not _ARRAY.issuperset(map(type, given)):
            given = [np.asarray(residency.on_host(array)) for array in given]
            arrays.update(zip(self._inputs, given))
        for port, edge_pass in self._sorted:
            given.append(edge_pass.segments(binding).sorted.of(arrays[port]))
        given += results
        if 0 in sizes.values():
            given = [array if array.size else self._spare_row for array in given]
        words, base = self._words(binding, given, threads), workspace.address
        size, threads = self._slots.fill(table, words, base)
        if workspace.reserve(size) != base:
            self._slots.fill(table, words, workspace.address)
        return results, threads

    def _words(self, binding: Binding, arrays: list[np.ndarray], threads: int) -> list[int]:
        given = list(map(id, arrays))
        for edge_pass in self._slots.passes:
            given += edge_pass.segments(binding).words
        given += map(binding.sizes.__getitem__, self._slots.spaces)
        given.append(threads)
        return given


def _bytes_of(state: Port) -> int:
    """Not those of the new value's buffer, which may have the state's first axis as its rows."""
    return math.prod(state.type.shape) * state.type.dtype.itemsize


def _load(source: Source) -> int:
    return library.load(source.structure, source.name)
