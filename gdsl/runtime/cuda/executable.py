"""Running a kernel plan on a CUDA driver. Only the results come back to the host."""

from __future__ import annotations

import functools
import itertools
import time
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from gdsl.ir.core import Node
from gdsl.ir.leaves import Port
from gdsl.passes.kernels import Plan, buffer_of
from gdsl.passes.memory import Arena
from gdsl.passes.updates import with_joint_updates
from gdsl.runtime import devices, residency, tuning
from gdsl.runtime.binding import Binding
from gdsl.runtime.cuda import arrays
from gdsl.runtime.cuda.arrays import DeviceArray
from gdsl.runtime.cuda.driver import Commands, Driver, OutOfMemory
from gdsl.runtime.cuda.recording import Recording, buffer_bytes
from gdsl.runtime.cuda.replay import Call, Replay
from gdsl.runtime.cuda.steps import Step

_MOST_REPLAYS = 1024
_MOST_KEPT_BYTES = 1 << 26  # of an arena. A larger one goes back to the pool after each call


class CudaExecutable:
    """A plan's last outputs are new values of `states`, which stay on the device.

    `driver` is called only to run, so that a plan can be built and explained with no GPU. With the
    name of its `device`, what was tuned for that is used.
    """

    def __init__(
        self, plan: Plan, states: Sequence[Port], driver: Callable[[], Driver], device: str = ""
    ) -> None:
        self.plan = plan = with_joint_updates(plan)
        self.steps = [Step(kernel) for kernel in plan.kernels]
        self._driver, self._device, self._arena = driver, device, Arena(plan, plan.outputs)
        count = len(plan.outputs) - len(states)
        self._results = [(node, buffer_of(node)) for node in plan.outputs[:count]]
        self._commits = list(zip(states, map(buffer_of, plan.outputs[count:])))
        passes = {(s.kernel.index, s.kernel.space): s for s in self.steps if s.kernel.index}
        self._passes = list(passes.values())
        self._replays: dict[Hashable, tuple[Replay, list[Any]]] = {}

    def run(self, binding: Binding, left: int = 0) -> list[Any]:
        """The first `left` results are left on the device."""
        driver = self._driver()
        try:
            with Call(driver, binding) as call:
                replay = self._replay(driver, binding)
                outputs = self._outputs(call, left)
                arena = call.workspace if left else functools.partial(self._workspace, call)
                driver.run(replay.prepare(call, outputs, arena))
                results = self._returned(call, outputs, left)
                for port, buffer in self._commits:
                    residency.lend(binding.arrays[port], outputs[buffer], is_newer=True)
                return results
        except OutOfMemory as error:
            given = sum(x.size * x.dtype.itemsize for x in binding.arrays.values())
            needed = self.peak_bytes(binding)
            message = f"{error} The whole call needs {needed:,} bytes, besides {given:,} for its "
            raise OutOfMemory(message + "arguments.", needed + given) from None

    def time_steps(self, binding: Binding) -> list[float]:
        """Seconds for each step. No state is written."""
        driver, recording, ends = self._driver(), Recording(binding, self._arena), [0]
        for step, balance in zip(self.steps, self._tuned(binding) or itertools.repeat(None)):
            recording.add(step, balance)
            ends.append(len(recording.commands))
        with Call(driver, binding) as call:
            outputs = self._outputs(call, len(self._results))
            commands = Replay(driver, recording).prepare(call, outputs, call.workspace)
            driver.synchronize()
            clock = [time.perf_counter()]
            for first, last in itertools.pairwise(ends):
                driver.run(Commands(commands.items[first:last], commands.words))
                driver.synchronize()
                clock.append(time.perf_counter())
        return np.diff(clock).tolist()

    def peak_bytes(self, binding: Binding) -> int:
        outputs = sum(buffer_bytes(node, binding) for node in self.plan.outputs)
        return outputs + self._recorded(binding, ()).arena_bytes

    def _recorded(self, binding: Binding, balances: Sequence[str | None]) -> Recording:
        recording = Recording(binding, self._arena)
        for step, balance in zip(self.steps, balances or itertools.repeat(None)):
            recording.add(step, balance)
        return recording

    def _replay(self, driver: Driver, binding: Binding) -> Replay:
        """One is kept for as long as the groupings live that it was recorded for."""
        groupings, tuned = [step.grouping(binding) for step in self._passes], self._tuned(binding)
        settings = driver, devices.current_balance(), tuned
        key, replays = (*settings, *binding.sizes.items(), *map(id, groupings)), self._replays
        if known := replays.get(key):
            return known[0]
        if len(replays) >= _MOST_REPLAYS:
            replays.clear()
        replay = Replay(driver, self._recorded(binding, tuned))
        replays[key] = replay, [weakref.ref(x, lambda _: replays.pop(key, None)) for x in groupings]
        return replay

    def _tuned(self, binding: Binding) -> tuple[str | None, ...]:
        """The mapping of each step, or nothing if none was tuned."""
        known = tuning.winners(self._device) if self._device and self._passes else None
        # A memory limit is planned for the default mapping.
        if not known or devices.current_balance() != devices.Balance() or devices.current_limit():
            return ()
        return tuple(
            tuning.chosen(known, s, binding).get("balance") if s.kernel.kind == "advance" else None
            for s in self.steps
        )

    def _workspace(self, call: Call, size: int) -> DeviceArray:
        if call.library or size > _MOST_KEPT_BYTES or devices.current_limit():
            return call.workspace(size)
        return arrays.workspace_of(self, call.driver, size)

    def _outputs(self, call: Call, left: int) -> dict[Node, DeviceArray]:
        """Results are in the library of the arguments, if they are on this GPU."""
        driver, binding, outputs = call.driver, call.binding, {}
        for position, (node, buffer) in enumerate(self._results):
            if call.library and position >= left:
                outputs[buffer] = call.empty(_shape(node, binding), node.dtype)
            else:
                outputs[buffer] = arrays.empty(driver, buffer_bytes(node, binding))
        for port, buffer in self._commits:
            spare = residency.take_spare(binding.arrays[port], driver)
            outputs[buffer] = spare or arrays.empty(driver, buffer_bytes(buffer, binding))
        return outputs

    def _returned(self, call: Call, outputs: dict[Node, DeviceArray], left: int) -> list[Any]:
        results: list[Any] = []
        copies: list[tuple[np.ndarray, int]] = []
        for position, (node, buffer) in enumerate(self._results):
            memory = outputs[buffer]
            if position < left:
                results.append(residency.Placed(memory, _shape(node, call.binding), node.dtype))
            elif call.library:
                results.append(memory.owner)
            else:
                results.append(np.empty(_shape(node, call.binding), node.dtype))
                copies.append((results[-1], memory.address))
        if copies:
            call.driver.copy_all_out(copies)
        return results


def _shape(node: Node, binding: Binding) -> tuple[int, ...]:
    return (binding.sizes[node.space], *node.shape) if node.space else node.shape
