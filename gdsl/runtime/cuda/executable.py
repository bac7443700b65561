"""Running a kernel plan on a CUDA driver. Only the results come back to the host."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from gdsl.ir.core import Node
from gdsl.ir.leaves import INPUT, Port
from gdsl.passes.kernels import Plan, buffer_of, dense_operands, is_given
from gdsl.runtime import devices, residency, tuning
from gdsl.runtime.binding import Binding
from gdsl.runtime.cuda import arrays
from gdsl.runtime.cuda.driver import Driver, OutOfMemory
from gdsl.runtime.cuda.launches import Run, buffer_bytes, started
from gdsl.runtime.cuda.steps import Step
from gdsl.runtime.foreign import ForeignArray


class CudaExecutable:
    """A plan's last outputs are new values of `states`, which stay on the device.

    `driver` is called only to run, so that a plan can be built and explained with no GPU. With the
    name of its `device`, what was tuned for that is used.
    """

    def __init__(
        self, plan: Plan, states: Sequence[Port], driver: Callable[[], Driver], device: str = ""
    ) -> None:
        self.plan, self._device = plan, device
        self.steps = [Step(kernel) for kernel in plan.kernels]
        self._driver = driver
        self._results = plan.outputs[: len(plan.outputs) - len(states)]
        self._commits = list(zip(states, plan.outputs[len(self._results) :]))
        last_reader = {x: step for step in self.steps for x in step.kernel.reads}
        inputs = (x for x in last_reader if x.op is INPUT)
        self._changing_inputs = [x for x in inputs if x.attrs["port"].kind != "fixed"]
        for output in plan.outputs:
            last_reader.pop(buffer_of(output), None)
        self._dying = {
            s: [x for x in s.kernel.reads if last_reader.get(x) is s] for s in self.steps
        }

    def run(self, binding: Binding, left: int = 0) -> list[Any]:
        """The first `left` results are left on the device."""
        with self._started(binding) as run:
            for step in self.steps:
                self._run_step(run, step)
            results = [self._result(run, node, i < left) for i, node in enumerate(self._results)]
            for port, node in self._commits:
                residency.lend(binding.arrays[port], run.buffers[buffer_of(node)], is_newer=True)
        return results

    def time_steps(self, binding: Binding) -> list[float]:
        """Seconds for each step. No state is written."""
        with self._started(binding) as run:
            run.driver.synchronize()
            clock = [time.perf_counter()]
            for step in self.steps:
                self._run_step(run, step)
                run.driver.synchronize()
                clock.append(time.perf_counter())
        return np.diff(clock).tolist()

    def peak_bytes(self, binding: Binding) -> int:
        live = peak = 0
        for step in self.steps:
            live += sum(buffer_bytes(x, binding) for x in step.kernel.writes)
            peak = max(peak, live + step.temporary_bytes(binding))
            live -= sum(buffer_bytes(x, binding) for x in self._dying[step] if not is_given(x))
        return peak

    @contextlib.contextmanager
    def _started(self, binding: Binding) -> Iterator[Run]:
        try:
            with started(self._driver(), binding) as run:
                # A copy from the host waits for the device, so those of each call come first.
                for node in self._changing_inputs:
                    run.buffer(node)
                yield run
        except OutOfMemory as error:
            given = sum(x.size * x.dtype.itemsize for x in binding.arrays.values())
            raise OutOfMemory(
                f"{error} The whole call needs {self.peak_bytes(binding):,} bytes, besides "
                f"{given:,} for its arguments."
            ) from None

    def _run_step(self, run: Run, step: Step) -> None:
        if step.kernel.product:
            run.multiply(step, *dense_operands(step.kernel.product))
        elif balance := self._tuned_balance(step, run.binding):
            with devices.device(self._device, balance):
                run.launch(step)
        else:
            run.launch(step)
        for node in self._dying[step]:
            run.buffers.pop(node, None)

    def _tuned_balance(self, step: Step, binding: Binding) -> str | None:
        # A memory limit is planned for the default mapping.
        is_default = devices.current_balance() == devices.Balance() and not devices.current_limit()
        if not (self._device and is_default and step.kernel.kind == "advance"):
            return None
        known = tuning.winners(self._device)
        return tuning.chosen(known, step, binding).get("balance") if known else None

    def _result(self, run: Run, node: Node, is_left: bool) -> Any:
        """In the library of the arguments, if they are on this GPU."""
        array = run.buffers[buffer_of(node)]
        shape = (run.binding.sizes[node.space], *node.shape) if node.space else node.shape
        if is_left:
            return residency.Placed(array, shape, node.dtype)
        for given in run.binding.arrays.values():
            if isinstance(given, ForeignArray) and run.driver.gpu is not None:
                return given.library.adopted(arrays.Exported(array, shape, node.dtype))
        return array.read(shape, node.dtype)
