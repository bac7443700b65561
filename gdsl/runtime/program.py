"""A traced program on a device: optimised, cut into stages, planned and run."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np

from gdsl.graph.grouping import Grouping
from gdsl.ir.core import Node, rewrite
from gdsl.ir.leaves import Port
from gdsl.passes import stages, statistics
from gdsl.passes.contractions import by_type
from gdsl.passes.fuse import fuse
from gdsl.passes.kernels import Plan
from gdsl.runtime import tuning
from gdsl.runtime.binding import Binding, Formulas, Memo
from gdsl.runtime.cpu import CpuExecutable
from gdsl.runtime.foreign import off_the_gpu
from gdsl.runtime.residency import Placed, lasting, on_host


class Runnable(Protocol):
    def run(self, binding: Binding) -> list[Any]:
        """The outputs that are not new values of states."""


class Executable(Protocol):
    """What a device makes of a kernel plan."""

    plan: Plan
    steps: list[Any]

    def run(self, binding: Binding, left: int = 0) -> list[Any]:
        """The first `left` results stay in the device's memory."""

    def time_steps(self, binding: Binding) -> list[float]: ...

    def peak_bytes(self, binding: Binding) -> int: ...


def executable_for(plan: Plan, states: Sequence[Port], device: str) -> Executable:
    if device == "cpu":
        return CpuExecutable(plan, states)
    from gdsl.runtime.cuda.drivers import driver_for
    from gdsl.runtime.cuda.executable import CudaExecutable

    return CudaExecutable(
        plan,
        states,
        functools.partial(driver_for, device),
        functools.partial(tuning.winners, device),
    )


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
    def __init__(
        self, outputs: Sequence[Node], states: Sequence[Port], device: str, once: bool = False
    ) -> None:
        self.outputs, self.states, self.device, self.once = outputs, states, device, once
        self._earlier: list[Stage] = []
        # These need all of a space's rows, so `self.outputs`, which may be streamed, lack them.
        outputs = rewrite(outputs, *statistics.RULES, *[by_type] * (device == "cpu"))
        for cut in (stages.cut_indices,) if once else (stages.cut_fixed, stages.cut_indices):
            earlier, outputs = cut(outputs)
            # Each index is a stage of its own, so that a new one leaves the others sorted.
            groups = [earlier] if cut is stages.cut_fixed else [dict([x]) for x in earlier.items()]
            self._earlier += [Stage(x, device, cut is stages.cut_fixed) for x in groups if x]
        self.executable = executable_for(fuse(outputs, device), states, device)

    def run(self, binding: Binding) -> list[np.ndarray]:
        for stage in self._earlier:
            stage.run(binding)
        return self.executable.run(binding)

    def run_leaving(self, binding: Binding) -> list[Any]:
        """As `run`, with the results left in the device's memory. A GPU is not waited for."""
        for stage in self._earlier:
            stage.run(binding)
        return self.executable.run(binding, len(self.outputs))

    def prepare(self, binding: Binding) -> None:
        """Add what all earlier stages give to `binding`, for inspection. It needs no GPU."""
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
        """What the earlier stages hold for a prepared binding."""
        return sum(binding.arrays[port].nbytes for stage in self._earlier for port in stage.ports)


class Stage:
    def __init__(self, values: dict[Port, Node], device: str, stays: bool = False) -> None:
        """What `stays` is read only by kernels, so it is left in the device's memory."""
        self.ports, nodes = list(values), list(values.values())
        self._values, self._device, self._stays = values, device, stays
        formulas, fixed = Formulas(nodes), all(node.fixed for node in nodes)
        self._memo: Memo[Any] | None = Memo(formulas) if fixed or formulas.integers_only else None
        self.program: Program | Evaluated
        if formulas.integers_only and not any(node.is_float for node in nodes):
            self.program = Evaluated(nodes)  # ids, for which a kernel is not worth compiling
        else:
            self.program = Program(nodes, (), device, once=fixed)

    def on_cpu(self) -> Stage:
        return self if self._device == "cpu" else Stage(self._values, "cpu")

    def run(self, binding: Binding) -> None:
        made = self._memo.get(binding, self._compute) if self._memo else self._compute(binding)
        for port, (array, grouping) in zip(self.ports, made):
            binding.arrays[port], binding.groupings[port] = array, grouping

    def _compute(self, binding: Binding) -> list[tuple[np.ndarray, Callable[[int], Grouping]]]:
        if self._stays and isinstance(self.program, Program):
            arrays = self.program.run_leaving(binding)
            lasting.update(array for array in arrays if isinstance(array, Placed))
        else:
            arrays = list(map(off_the_gpu, self.program.run(binding)))
        return [(array, functools.cache(functools.partial(Grouping, array))) for array in arrays]
