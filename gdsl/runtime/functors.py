"""Running a functor: as a pure program where it is one, and else as one kernel with atomics."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from gdsl.codegen.cpu.functors import print_functor
from gdsl.codegen.functors import FunctorNest
from gdsl.ir import reducers, rows
from gdsl.ir.checks import NO_FAULT
from gdsl.ir.core import Node
from gdsl.ir.functors import CHECK, READ, UPDATE, Application
from gdsl.ir.leaves import CONSTANT, INPUT, Port, constant_array
from gdsl.ir.relations import GATHER, TOTAL
from gdsl.native import library, pool
from gdsl.native.host import thread_count
from gdsl.passes import functors
from gdsl.passes.functors import FunctorKernel
from gdsl.passes.kernels import kernel_name
from gdsl.passes.memory import row_bytes
from gdsl.passes.pipeline import optimise
from gdsl.runtime.binding import Binding
from gdsl.runtime.buffers import allocate
from gdsl.runtime.devices import RunOptions
from gdsl.runtime.foreign import ForeignArray
from gdsl.runtime.program import Program
from gdsl.runtime.residency import on_host

_DENSE = 8  # with an edge for every so many vertices, a flag for each costs less than a sort
_TASK_WORK = 1 << 16  # element operations that repay taking a task
_LEAST_SHARED_TASKS = 4


class Visit(NamedTuple):
    """The rows that one call visits. For an advance, those are the frontier's edges."""

    members: int  # of the frontier, or of the whole space
    total: int
    # Each member's first slot in the graph, and its first position, with the total at the end.
    starts: Any = None
    offsets: Any = None
    grouping: Any = None

    @staticmethod
    def of(kernel: FunctorKernel, binding: Binding) -> Visit:
        assert kernel.space is not None
        size = binding.sizes[kernel.space]
        if kernel.frontier is None:
            return Visit(size, size)
        frontier = binding.arrays[kernel.frontier.attrs["port"]]
        if kernel.index is None:
            return Visit(len(frontier), len(frontier))
        grouping = binding.groupings[kernel.index.attrs["port"]](size)
        starts, offsets = grouping.start.take(frontier), np.zeros(len(frontier) + 1, np.int64)
        np.add.accumulate(grouping.start[1:].take(frontier) - starts, out=offsets[1:])
        return Visit(len(frontier), int(offsets[-1]), starts, offsets, grouping)

    def bytes_moved(self, kernel: FunctorKernel) -> int:
        """At most, since an update may be in a branch that is not taken."""
        moved = (x for x in kernel.work if x.space and x.op in (INPUT, GATHER, READ, UPDATE))
        return self.total * sum(map(row_bytes, moved))


class CpuStep:
    def __init__(self, kernel: FunctorKernel) -> None:
        self.kernel, self.nest = kernel, FunctorNest(kernel)
        self._printed = print_functor(self.nest, kernel_name(kernel))
        self.sources = [self._printed.source]
        self._chunk = max(1, _TASK_WORK // (1 + sum(x.size for x in self.nest.work_of_row)))
        self._constants = {x: constant_array(x).copy() for x in kernel.reads if x.op is CONSTANT}
        # What a clamped index into an empty array reads.
        self._spare_row = np.zeros(max(map(row_bytes, kernel.reads), default=0) + 1, np.uint8)

    def under(self, options: RunOptions) -> Any:
        return self

    def assembly(self) -> str:
        return library.assembly(self.sources[0].text, self.sources[0].name)

    def details(self, binding: Binding) -> dict[str, Any]:
        return {}

    @functools.cached_property
    def _job(self) -> pool.Job:
        (source,), count = self.sources, len(self.sources[0].parameters)
        entry = library.load(source.structure, source.name)
        return pool.Job([pool.Launch(entry, range(count), count)])

    def run(self, binding: Binding, visit: Visit) -> None:
        tasks = -(-visit.total // self._chunk)
        threads = thread_count() if tasks >= _LEAST_SHARED_TASKS else 1
        given = [
            self._argument(*what, binding, visit, threads) for what in self.sources[0].parameters
        ]
        words = [
            x if type(x) is int else pool.address(x if x.size else self._spare_row) for x in given
        ]
        self._job.run(np.array([*words, tasks], np.int64), threads)

    def _argument(self, role: str, of: Any, binding: Binding, visit: Visit, threads: int) -> Any:
        match role:
            case "buffer" if of.op is CONSTANT:
                return self._constants[of]
            case "buffer":
                return on_host(binding.arrays[of.attrs["port"]])
            case "order" | "neighbours":
                return getattr(visit.grouping, role)
            case "size":
                return int(binding.sizes[of])
            case "chunk":
                return self._chunk
            case "count":
                return visit.members
            case "scratch":
                return allocate((threads * self._printed.scratch[of],), np.dtype(np.uint8))
            case "scratch_stride":
                return self._printed.scratch[of] // of.itemsize
        return getattr(visit, role)


class FunctorProgram:
    """The outputs are an `APPLY`, a result for each row, and the faults of other checks.

    It has what `explain` and `profile` ask of a `Program`, and is its own executable.
    """

    once = False

    def __init__(self, outputs: Sequence[Node], device: str) -> None:
        if device == "python":  # asked only where a literal run cannot serve
            device = "cpu"
        self._call = call = Application.of(outputs[0])
        results = [node for node in outputs[1:] if node.space]
        other_faults = outputs[1 + len(results) :]
        self._results, self._other_faults = len(results), len(other_faults)
        self._keeps = call.operator != "for_each" and rows.uniform_value(call.keep) != 0
        self._plan, self._step, self._device = None, None, device
        if functors.is_better_pure(call, results):
            checks = [node for node in call.statements if node.op is CHECK]
            changed = functors.as_reductions(call.statements)
            self._checks = [check.attrs["rule"] for check in checks]
            self._ports = [table.attrs["port"] for table in changed]
            faults = (rows.broadcast(check.args[0], (), call.space) for check in checks)
            pure = [
                *(TOTAL(fault, reducer=reducers.MAX) for fault in faults),
                *changed.values(),
                *([functors.kept_rows(call)] if self._keeps else results),
            ]
        else:
            self._plan = plan = functors.plan(call, results)
            self._checks, self._ports, pure = plan.checks, list(plan.ahead), [*plan.ahead.values()]
            self._step = _step(plan.kernel, device)
        written = self._plan.kernel.writes if self._plan else changed
        self.changed: set[Port] = {table.attrs["port"] for table in written}
        pure = [*other_faults, *pure]
        self._pure = Program(optimise(pure), (), device) if pure else None
        self.outputs = [*(self._pure.outputs if self._pure else ())]
        self.outputs += self._plan.kernel.members if self._plan else ()
        self.executable = self
        self.steps = [*(self._pure.executable.steps if self._pure else ())]
        self.steps += [self._step] if self._step else []

    def run(self, binding: Binding) -> list[Any]:
        values = self._pure.run(binding) if self._pure else []
        faults, values = values[: self._other_faults], values[self._other_faults :]
        if any(fault != NO_FAULT for fault in faults):  # the caller raises
            return [_NO_IDS] * (1 + self._results) + faults
        return [*(self._run_kernel if self._plan else self._commit)(binding, values), *faults]

    def _commit(self, binding: Binding, values: list[Any]) -> list[Any]:
        self._raise_fault(values, binding)
        values = values[len(self._checks) :]
        for port, value in zip(self._ports, values):
            target = binding.arrays[port]
            if isinstance(target, ForeignArray):
                target.array[...] = target.library.adopted(value)
            else:
                target[...] = on_host(_as_input(value))
        if self._keeps:
            return [np.flatnonzero(on_host(_as_input(values[-1])))]
        return [_NO_IDS.copy(), *values[len(self._ports) :]]

    def _run_kernel(self, binding: Binding, ahead: list[Any]) -> list[Any]:
        plan, arrays = self._plan, binding.arrays
        assert plan is not None and self._step is not None
        visit = self._bind(binding, ahead)
        if visit.total:
            self._step.run(binding, visit)
        self._raise_fault(arrays[plan.faults], binding)
        results = [arrays[port] for port in plan.results]
        if plan.marks:
            return [_marked(arrays[plan.marks], bool(arrays[plan.is_dense]))]
        if self._call.operator != "filter":
            given: Any = [x for x in arrays.values() if isinstance(x, ForeignArray)]
            if given and self._device == "cuda":
                results = list(map(given[0].library.adopted, results))
            return [_NO_IDS.copy(), *results]
        positions, frontier = np.flatnonzero(results[0]), self._call.frontier
        return [arrays[frontier.attrs["port"]].take(positions) if frontier else positions]

    def _bind(self, binding: Binding, ahead: list[Any]) -> Visit:
        """Add the kernel's own arrays to `binding`. None is much longer than the visit."""
        plan, arrays = self._plan, binding.arrays
        assert plan is not None
        for port, value in zip(self._ports, ahead):
            arrays[port] = _as_input(value)
        visit = Visit.of(plan.kernel, binding)
        arrays[plan.faults] = self._no_faults.copy()
        for port in plan.results:
            arrays[port] = allocate((visit.total, *port.type.shape), port.type.dtype)
        if plan.marks:
            vertices = binding.sizes[self._call.ends[1].attrs["port"].target]
            is_dense = _DENSE * visit.total >= vertices
            arrays[plan.is_dense] = np.array(is_dense)
            arrays[plan.marks] = np.zeros(vertices if is_dense else visit.total, np.int32)
        return visit

    @functools.cached_property
    def _no_faults(self) -> np.ndarray:
        return np.full(len(self._checks), NO_FAULT, np.int64)

    def _raise_fault(self, faults: Any, binding: Binding) -> None:
        for error, fault in zip(self._checks, faults):
            if fault != NO_FAULT:
                raise error(int(fault), binding.sizes)

    def prepare(self, binding: Binding) -> None:
        if self._pure:
            self._pure.prepare(binding)
        if self._plan:
            self._bind(binding, [])
            for port in self._own_ports:
                assert port.type.space is not None
                binding.sizes[port.type.space] = len(binding.arrays[port])

    def parts(self) -> Iterator[Any]:
        yield from list(self._pure.parts())[:-1] if self._pure else ()
        yield self

    def kept_bytes(self, binding: Binding) -> int:
        return self._pure.kept_bytes(binding) if self._pure else 0

    def peak_bytes(self, binding: Binding) -> int:
        own = sum(binding.arrays[port].nbytes for port in self._own_ports)
        return own + (self._pure.executable.peak_bytes(binding) if self._pure else 0)

    def time_steps(self, binding: Binding) -> list[float]:
        """Seconds for each step. The kernel changes copies of its arrays."""
        seconds = self._pure.executable.time_steps(binding) if self._pure else []
        if self._plan is None or self._step is None:
            return seconds
        ahead = self._pure.run(binding)[self._other_faults :] if self._pure else []
        ports = (node.attrs["port"] for node in self._plan.kernel.writes)
        copies = {port: np.array(binding.arrays[port]) for port in ports}
        binding = binding._replace(arrays=binding.arrays | copies)
        visit, started = self._bind(binding, ahead), time.perf_counter()
        self._step.run(binding, visit)
        return [*seconds, time.perf_counter() - started]

    @property
    def _own_ports(self) -> list[Port]:
        plan = self._plan
        return [plan.faults, *plan.results, *filter(None, [plan.marks])] if plan else []


_NO_IDS = np.zeros(0, np.int64)


def _step(kernel: FunctorKernel, device: str) -> Any:
    if device == "cpu":
        return CpuStep(kernel)
    from gdsl.runtime.cuda.drivers import driver_for
    from gdsl.runtime.cuda.functors import CudaStep

    driver: Callable[[], Any] = functools.partial(driver_for, device)
    return CudaStep(kernel, driver)


def _as_input(result: Any) -> Any:
    return result if isinstance(result, np.ndarray) else ForeignArray(result, "a result")


def _marked(marks: np.ndarray, is_dense: bool) -> np.ndarray:
    """The marked destinations, sorted and distinct."""
    places = (marks != 0).nonzero()[0]
    if is_dense:
        return places
    ids = marks.take(places)
    ids.sort()
    is_first = np.ones(len(ids), bool)
    np.not_equal(ids[1:], ids[:-1], out=is_first[1:])
    return np.subtract(ids[is_first], 1, dtype=np.int64)
