"""A kernel plan on the CPU, under the schedules that suit each call's graphs."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from gdsl.codegen.cpu.schedule import DEFAULT, Schedule
from gdsl.codegen.sorted_arrays import stored_by_slot
from gdsl.ir.leaves import Port
from gdsl.passes.chains import in_chains, joined
from gdsl.passes.kernels import Plan
from gdsl.runtime import tuning
from gdsl.runtime.binding import Binding
from gdsl.runtime.cpu.groups import Group
from gdsl.runtime.cpu.replay import Replay
from gdsl.runtime.cpu.steps import CpuKernel
from gdsl.runtime.launch_plan import LaunchPlan
from gdsl.runtime.tuned import chosen


class CpuExecutable:
    """A plan's last outputs are new values of `states`, which are copied there when all is done."""

    def __init__(self, plan: Plan, states: Sequence[Port] = ()) -> None:
        plan = stored_by_slot(plan)
        self.plan, self._chains = plan, in_chains(plan)
        self.steps = [CpuKernel(k) for chain in self._chains for k in chain.kernels]
        self._launches = LaunchPlan(joined(self._chains, plan), states, copied=True)
        self._tunable = [step for step in self.steps if step.kernel.kind == "advance"]
        self._default = self._replay_of(self.steps)
        self._replays = {(DEFAULT,) * len(self._tunable): self._default}

    def run(self, binding: Binding, left: int = 0) -> list[np.ndarray]:
        return self._replay(binding).run(binding)

    def time_steps(self, binding: Binding) -> list[float]:
        """Seconds for each step. No state is written."""
        return self._replay(binding).time_steps(self._launches.harmless(binding))

    def peak_bytes(self, binding: Binding) -> int:
        return self._replay(binding).peak_bytes(binding)

    def _replay(self, binding: Binding) -> Replay:
        if not (known := tuning.winners("cpu")):
            return self._default
        choices = (chosen(known, step, binding) for step in self._tunable)
        schedules = tuple(Schedule(**settings) if settings else DEFAULT for settings in choices)
        if schedules not in self._replays:
            tuned = zip(self._tunable, schedules)
            new = {s: CpuKernel(s.kernel, x) for s, x in tuned if x != DEFAULT}
            self._replays[schedules] = self._replay_of([new.get(s, s) for s in self.steps])
        return self._replays[schedules]

    def _replay_of(self, steps: Sequence[CpuKernel]) -> Replay:
        of = {step.kernel: step for step in steps}
        groups = [Group([of[k] for k in chain.kernels], chain.tiles) for chain in self._chains]
        return Replay(self._launches, groups)
