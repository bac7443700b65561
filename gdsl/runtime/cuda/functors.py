"""A functor's kernel on a CUDA driver. Host arrays that it changes are copied back."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from gdsl.codegen.cuda.frame import Printed
from gdsl.codegen.cuda.functors import print_members
from gdsl.codegen.cuda.mappings import MAPPINGS
from gdsl.codegen.cuda.mappings.schedule import Schedule
from gdsl.codegen.functors import FunctorNest
from gdsl.passes.functors import FunctorKernel
from gdsl.passes.kernels import kernel_name
from gdsl.runtime.binding import Binding
from gdsl.runtime.cuda.driver import Driver
from gdsl.runtime.cuda.recording import Recording, Shapes
from gdsl.runtime.cuda.replay import Call, Loaded, Replay
from gdsl.runtime.cuda.steps import CudaKernel
from gdsl.runtime.functors import Visit


class CudaStep(CudaKernel):
    kernel: FunctorKernel
    nest: FunctorNest
    _needs_order = True  # positions follow the frontier

    def __init__(self, kernel: FunctorKernel, driver: Callable[[], Driver]) -> None:
        self.kernel, self.nest, self._name = kernel, FunctorNest(kernel), kernel_name(kernel)
        self._printed, self._driver = {}, driver

    def main(self, balance: str | None = None) -> Printed:
        return super().main(balance) if self.kernel.index else self._members

    @functools.cached_property
    def _members(self) -> Printed:
        return print_members(self.nest, self._name)

    def schedule(self, binding: Binding, balance: str | None = None) -> Schedule:
        return self._schedule(Visit.of(self.kernel, binding), binding, balance)

    def _schedule(self, visit: Visit, binding: Binding, balance: str | None = None) -> Schedule:
        """There is nothing to merge, so the first launch is the only one."""
        plan = MAPPINGS[self._mapping(balance or binding.options.balance.name)].plan
        return Schedule(plan(visit.offsets, 1, binding.options.balance.cut).launches[:1])

    def run(self, binding: Binding, visit: Visit) -> None:
        driver, printed, kernel = (
            self._driver(),
            self.main(binding.options.balance.name),
            self.kernel,
        )
        given: dict[str, Any] = {"count": visit.members, "sorted": self}
        tasks = visit.members
        if kernel.index and visit.total:
            (launch,) = self._schedule(visit, binding).launches
            tasks = len(launch.work)
            given |= {"start": visit.offsets, "starts": visit.starts, "tasks": tasks}
            given |= {role: getattr(visit.grouping, role) for role in ("order", "neighbours")}
            given |= launch.arguments
        elif kernel.index:
            return
        shapes = Shapes(binding.sizes, {})
        recording = Recording(shapes, ())
        given = {role: _always(x) if isinstance(x, np.ndarray) else x for role, x in given.items()}
        recording.launch(printed, self.workers(printed, tasks), given)
        with Call(driver, binding) as call:
            replay = Replay(Loaded(driver, recording), shapes)
            driver.run(replay.prepare(call, {}, call.workspace))
            for node in kernel.writes:
                array = binding.arrays[node.attrs["port"]]
                if isinstance(array, np.ndarray) and array.size:
                    array[...] = call.given[node].read(array.shape, array.dtype)
            driver.synchronize()


def _always(array: np.ndarray) -> Callable[[Shapes], np.ndarray]:
    return lambda shapes: array
