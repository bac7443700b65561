"""Calling a functor: as reductions where no order matters, and else as a kernel with effects."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from gdsl.graph.grouping import Grouping
from gdsl.ir import reducers, rows
from gdsl.ir.checks import NO_FAULT, ErrorFor
from gdsl.ir.core import Node
from gdsl.ir.effects import CHECK, Application
from gdsl.ir.leaves import Port
from gdsl.ir.relations import TOTAL
from gdsl.passes import effect_kernels
from gdsl.passes.kernels import EffectKernel, Plan
from gdsl.passes.pipeline import optimise
from gdsl.runtime.binding import Binding
from gdsl.runtime.buffers import allocate
from gdsl.runtime.foreign import ForeignArray, off_the_gpu
from gdsl.runtime.program import Program, Stage, executable_for

_DENSE = 8  # with an edge for every so many vertices, a flag for each costs less than a sort


def functor_program(outputs: Sequence[Node], device: str) -> FunctorProgram:
    """The outputs are an `APPLY`, a result for each row, and the faults of other checks."""
    call, results = Application.of(outputs[0]), [node for node in outputs[1:] if node.space]
    kind = _AsReductions if effect_kernels.is_better_pure(call, results) else _WithEffects
    # The "python" device asks only where a literal run cannot serve.
    return kind(call, results, outputs[1 + len(results) :], "cpu" if device == "python" else device)


class FunctorProgram(Program):
    changed: set[Port]  # the inputs that a run changes in place
    _checks: list[ErrorFor]

    def _raise_fault(self, faults: Any, binding: Binding) -> None:
        for error, fault in zip(self._checks, faults):
            if fault != NO_FAULT:
                raise error(int(fault), binding.sizes)


class _AsReductions(FunctorProgram):
    def __init__(
        self, call: Application, results: list[Node], others: Sequence[Node], device: str
    ) -> None:
        checks = [node for node in call.statements if node.op is CHECK]
        values = effect_kernels.as_reductions(call.statements)
        self._checks = [check.attrs["rule"] for check in checks]
        self._ports = [table.attrs["port"] for table in values]
        self.changed, self._results, self._others = set(self._ports), len(results), len(others)
        self._keeps = call.operator != "for_each" and rows.uniform_value(call.keep) != 0
        faults = (rows.broadcast(check.args[0], (), call.space) for check in checks)
        outputs = [*others, *(TOTAL(x, reducer=reducers.MAX) for x in faults), *values.values()]
        outputs += [effect_kernels.kept_rows(call)] if self._keeps else results
        super().__init__(optimise(outputs), (), device)

    def run(self, binding: Binding) -> list[Any]:
        values = super().run(binding)
        others, values = values[: self._others], values[self._others :]
        if any(fault != NO_FAULT for fault in others):  # the caller raises
            return [_no_ids()] * (1 + self._results) + others
        self._raise_fault(values, binding)
        values = values[len(self._checks) :]
        for port, value in zip(self._ports, values):
            target = binding.arrays[port]
            if isinstance(target, ForeignArray):
                target.array[...] = target.library.adopted(value)
            else:
                target[...] = off_the_gpu(value)
        if self._keeps:
            return [np.flatnonzero(off_the_gpu(values[-1])), *others]
        return [_no_ids(), *values[len(self._ports) :], *others]


class _WithEffects(FunctorProgram):
    """The plan has only the functor's kernel. Whole-array values come from an earlier stage."""

    def __init__(
        self, call: Application, results: list[Node], others: Sequence[Node], device: str
    ) -> None:
        self._call, self._results = call, len(results)
        self._plan = plan = effect_kernels.plan(call, results)
        self._checks, self._others = plan.checks, [Port("fault", x.type) for x in others]
        self._no_faults = np.full(len(plan.checks), NO_FAULT, np.int64)
        self.changed = {table.attrs["port"] for table in plan.kernel.writes}
        ahead = optimise([*others, *plan.ahead.values()])
        self.outputs, self.states, self.once = [*ahead, *plan.kernel.members], (), False
        stage = dict(zip([*self._others, *plan.ahead], ahead))
        self.device, self._earlier = device, [Stage(stage, device)] if stage else []
        self.executable = executable_for(Plan([plan.kernel], []), (), device)

    def run(self, binding: Binding) -> list[Any]:
        plan, arrays = self._plan, binding.arrays
        for stage in self._earlier:
            stage.run(binding)
        others = [arrays[port] for port in self._others]
        if any(fault != NO_FAULT for fault in others):  # the caller raises
            return [_no_ids()] * (1 + self._results) + others
        if self._bind(binding):
            self.executable.run(binding)
        self._raise_fault(arrays[plan.faults], binding)
        results = [arrays[port] for port in plan.results]
        if plan.marks:
            return [_marked(arrays[plan.marks], bool(arrays[plan.is_dense])), *others]
        if self._call.operator == "filter":
            kept, frontier = np.flatnonzero(results[0]), self._call.frontier
            return [arrays[frontier.attrs["port"]].take(kept) if frontier else kept, *others]
        given: Any = [x for x in arrays.values() if isinstance(x, ForeignArray)]
        if given and self.device == "cuda":
            results = list(map(given[0].library.adopted, results))
        return [_no_ids(), *results, *others]

    def prepare(self, binding: Binding) -> None:
        super().prepare(binding)
        self._bind(binding)
        for port in self._own_ports:
            assert port.type.space is not None
            binding.sizes[port.type.space] = len(binding.arrays[port])

    def kept_bytes(self, binding: Binding) -> int:
        return super().kept_bytes(binding) + sum(binding.arrays[x].nbytes for x in self._own_ports)

    @property
    def _own_ports(self) -> list[Port]:
        return [self._plan.faults, *self._plan.results, *filter(None, [self._plan.marks])]

    def _bind(self, binding: Binding) -> int:
        """Add the kernel's own arrays, none much longer than the number of rows that it visits."""
        plan, arrays, kernel = self._plan, binding.arrays, self._plan.kernel
        assert kernel.task_space is not None
        if kernel.leaving:
            _bind_leaving(kernel, binding)
        total, arrays[plan.faults] = binding.sizes[kernel.task_space], self._no_faults.copy()
        for port in plan.results:
            arrays[port] = allocate((total, *port.type.shape), port.type.dtype)
        if plan.marks:
            vertices = binding.sizes[self._call.ends[1].attrs["port"].target]
            is_dense = _DENSE * total >= vertices
            arrays[plan.is_dense] = np.array(is_dense)
            arrays[plan.marks] = np.zeros(vertices if is_dense else total, np.int32)
        return total


def _bind_leaving(kernel: EffectKernel, binding: Binding) -> None:
    assert kernel.index and kernel.frontier and kernel.leaving
    end, frontier = kernel.index.attrs["port"], binding.arrays[kernel.frontier.attrs["port"]]
    graph = binding.groupings[end](binding.sizes[end.target])
    starts, offsets = graph.start.take(frontier), np.zeros(len(frontier) + 1, np.int64)
    np.add.accumulate(graph.start[1:].take(frontier) - starts, out=offsets[1:])
    arrays: list[np.ndarray] = [starts, offsets, graph.order, graph.neighbours]
    for node, array in zip(kernel.leaving[1:], arrays):
        binding.arrays[node.attrs["port"]] = array
    binding.sizes[kernel.leaving.positions] = offsets.item(-1)
    visited = Grouping.of(offsets, graph.order, graph.neighbours)
    binding.groupings[kernel.grouped_by] = lambda _: visited


def _no_ids() -> np.ndarray:
    return np.zeros(0, np.int64)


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
