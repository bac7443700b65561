"""A traced program on a device: optimised, cut into stages, planned and run."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np

from gdsl.graph.gpu_grouping import grouping_of
from gdsl.graph.grouping import Grouping
from gdsl.ir import rows
from gdsl.ir.core import Node, rewrite, substitute, walk
from gdsl.ir.host import HostOp
from gdsl.ir.leaves import Port
from gdsl.ir.relations import is_end
from gdsl.native.headroom import headroom
from gdsl.passes import stages, statistics
from gdsl.passes.contractions import by_type
from gdsl.passes.fuse import fuse
from gdsl.passes.kernels import GROUPED, Plan
from gdsl.passes.notes import Note
from gdsl.runtime import tuning
from gdsl.runtime.binding import Binding, Formulas, Memo
from gdsl.runtime.cpu import CpuExecutable
from gdsl.runtime.foreign import off_the_gpu
from gdsl.runtime.launch_plan import Step
from gdsl.runtime.pruning import Pruner
from gdsl.runtime.residency import Placed, lasting, on_host


class Runnable(Protocol):
    def run(self, binding: Binding) -> list[Any]:
        """The outputs that are not new values of states."""


class Executable(Protocol):
    """A kernel plan, compiled for one device."""

    plan: Plan

    @property
    def steps(self) -> Sequence[Step]: ...

    def run(self, binding: Binding, left: int = 0) -> list[Any]:
        """The first `left` results stay in the device's memory."""

    def time_steps(self, binding: Binding) -> list[float]: ...

    def peak_bytes(self, binding: Binding) -> int: ...


def executable_for(plan: Plan, states: Sequence[Port], device: str) -> Executable:
    if device == "cpu":
        return CpuExecutable(plan, states)
    from gdsl.runtime.cuda.drivers import driver_for
    from gdsl.runtime.cuda.executable import CudaExecutable

    return CudaExecutable(plan, states, lambda: driver_for(device), lambda: tuning.winners(device))


@headroom()
def _built(device: str, outputs: Sequence[Node], states: Sequence[Port]) -> Executable:
    return executable_for(fuse(outputs, device), states, device)


class Evaluated:
    """A program as it was traced, run by NumPy."""

    def __init__(self, outputs: Sequence[Node], states: Sequence[Port] = ()) -> None:
        self._formulas, self._states = Formulas(outputs), states

    def run(self, binding: Binding) -> list[np.ndarray]:
        values = self._formulas(binding)
        for port in reversed(self._states):
            on_host(binding.arrays[port])[...] = values.pop()
        return values


class Program:
    _pruner: Pruner | None = None

    def __init__(
        self, outputs: Sequence[Node], states: Sequence[Port], device: str, once: bool = False
    ) -> None:
        self.outputs, self.states, self.device, self.once = outputs, states, device, once
        on_the_way, outputs = stages.cut_host_work(outputs)
        self._earlier = [Stage(values, device) for values in on_the_way]
        # These need all of a space's rows, so `self.outputs`, which may be streamed, lack them.
        outputs = rewrite(outputs, *statistics.RULES, *[by_type] * (device == "cpu"))
        for cut in (stages.cut_indices,) if once else (stages.cut_fixed, stages.cut_indices):
            earlier, outputs = cut(outputs)
            # Each index is a stage of its own, so that a new one leaves the others sorted.
            groups = [earlier] if cut is stages.cut_fixed else [dict([x]) for x in earlier.items()]
            self._earlier += [Stage(x, device, cut is stages.cut_fixed, True) for x in groups if x]
        build = functools.partial(_built, device)
        self.executable = build(outputs, states)
        if not once:
            self._pruner = Pruner(outputs, states, device, build)
        self._rest = outputs
        self._lookups = [x for x in walk(outputs) if x.op in GROUPED and not is_end(x.args[0])]
        self._without: dict[frozenset[Node], Executable] = {}

    def run(self, binding: Binding) -> list[np.ndarray]:
        for stage in self._earlier:
            stage.run(binding)
        executable, pruner = self._executable(binding), self._pruner
        if choice := executable is self.executable and pruner and pruner.choose(binding):
            return choice.run(binding)
        return executable.run(binding)

    def as_run(self, binding: Binding) -> tuple[Program, Binding, Iterable[Note]]:
        """For inspection: the variant that a prepared call would run, its binding and its notes."""
        if not (choice := self._pruner and self._pruner.choose(binding, uses_gpu=False)):
            return self, binding, ()
        program, form = copy.copy(self), choice.form
        program.outputs, program.executable = form.pruned.outputs, form.executable
        return program, choice.binding(binding), form.notes

    def run_leaving(self, binding: Binding) -> list[Any]:
        """As `run`, with the results left in the device's memory. A GPU is not waited for."""
        for stage in self._earlier:
            stage.run(binding)
        return self._executable(binding).run(binding, len(self.outputs))

    def _executable(self, binding: Binding) -> Executable:
        """The executable for this call's sizes.

        A reduction into an empty table is replaced by zeros.

        Its kernel would visit no rows, and so would skip any other work that was fused into it. An
        index can point into an empty table only in a branch that is not taken.
        """
        if not self._lookups or 0 not in (sizes := binding.sizes).values():
            return self.executable
        empty = (x for x in self._lookups if not sizes[x.attrs["space"].root])
        if not (void := frozenset(x for x in empty if (at := x.args[0].space) and sizes[at.root])):
            return self.executable
        if void not in self._without:
            zeros = {x: rows.filled(0, x.type) for x in void}
            self._without[void] = _built(self.device, substitute(self._rest, zeros), self.states)
        return self._without[void]

    def prepare(self, binding: Binding) -> None:
        """Add the results of all earlier stages to `binding`, for inspection. It needs no GPU."""
        for stage in self._earlier:
            if isinstance(stage.program, Program):
                stage.program.prepare(binding)
            stage.on_cpu().run(binding)

    def parts(self) -> Iterator[Program]:
        """The programs with kernels that a first call runs, in order."""
        for stage in self._earlier:
            if isinstance(stage.program, Program):
                yield from stage.program.parts()
        yield self

    def kept_bytes(self, binding: Binding) -> int:
        """The size of the earlier stages' results, for a prepared binding."""
        return sum(binding.arrays[port].nbytes for stage in self._earlier for port in stage.ports)


class Stage:
    def __init__(
        self, values: dict[Port, Node], device: str, stays: bool = False, follows_ids: bool = False
    ) -> None:
        """Work that runs before the main program.

        With `stays`, only kernels read its results, so they are left in the device's memory.

        With `follows_ids`, integers that are derived from ids on the GPU are computed and kept
        there.
        """
        self.ports, nodes = list(values), list(values.values())
        self._values, self._device, self._stays = values, device, stays
        formulas, fixed = Formulas(nodes), all(node.fixed for node in nodes)
        self._memo: Memo[Any] | None = Memo(formulas) if fixed or formulas.integers_only else None
        self._formulas, self._follows_ids = formulas, False
        self.program: Program | Evaluated
        if isinstance(nodes[0].op, HostOp):
            self.program = Evaluated(nodes)
        elif formulas.integers_only and not any(node.is_float for node in nodes):
            self.program = Evaluated(nodes)  # ids, for which a kernel is not worth compiling
            self._follows_ids = follows_ids and device == "cuda"
        else:
            self.program = Program(nodes, (), device, once=fixed)

    def on_cpu(self) -> Stage:
        return self if self._device == "cpu" else Stage(self._values, "cpu")

    def run(self, binding: Binding) -> None:
        made = self._memo.get(binding, self._compute) if self._memo else self._compute(binding)
        for port, (array, grouping) in zip(self.ports, made):
            binding.arrays[port], binding.groupings[port] = array, grouping

    def _compute(self, binding: Binding) -> list[tuple[np.ndarray, Callable[[int], Grouping]]]:
        if self._follows_ids and self._formulas.reads_the_gpu(binding):
            arrays = [x.for_cupy() for x in self._by_kernels.run_leaving(binding)]
        elif self._stays and isinstance(self.program, Program):
            arrays = self.program.run_leaving(binding)
            lasting.update(array for array in arrays if isinstance(array, Placed))
        else:
            arrays = list(map(off_the_gpu, self.program.run(binding)))
        return [(array, functools.cache(functools.partial(grouping_of, array))) for array in arrays]

    @functools.cached_property
    def _by_kernels(self) -> Program:
        return Program(list(self._values.values()), (), self._device, once=True)
