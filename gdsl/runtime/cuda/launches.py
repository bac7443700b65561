"""The buffers of one call, and the launches that fill them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from gdsl.codegen.cuda.frame import Printed
from gdsl.codegen.cuda.lanes import BLOCK
from gdsl.codegen.cuda.printer import FAN_IN
from gdsl.codegen.loops import State
from gdsl.codegen.source import Parameter
from gdsl.ir.core import Node
from gdsl.ir.products import LINEAR
from gdsl.passes.memory import row_bytes
from gdsl.runtime.binding import Binding
from gdsl.runtime.cuda import arrays
from gdsl.runtime.cuda.arrays import DeviceArray
from gdsl.runtime.cuda.driver import Driver, Kernel, Matrix
from gdsl.runtime.cuda.steps import Step, ptx_of

Fields = dict[Node, DeviceArray]  # many states, with a buffer for each field


def buffer_bytes(node: Node, binding: Binding) -> int:
    return row_bytes(node) * (binding.sizes[node.space] if node.space else 1)


class Run:
    """Buffers come from the driver's pool, and go back to it after their last reader."""

    def __init__(
        self, driver: Driver, binding: Binding, given: Callable[[Node], DeviceArray]
    ) -> None:
        self.driver, self.binding, self._given = driver, binding, given
        self.buffers: dict[Node, DeviceArray] = {}

    def buffer(self, node: Node) -> DeviceArray:
        if node not in self.buffers:
            self.buffers[node] = self._given(node)
        return self.buffers[node]

    def launch(self, step: Step) -> None:
        kernel, totals, printed = step.kernel, step.nest.totals, step.main()
        for node in kernel.writes:
            if node not in totals.results:
                self._allocate(node)
        if kernel.index:
            partials, parts = self._advance(step)
        else:
            parts = step.row_workers(self.binding)
            partials = self._fields(totals.states, parts)
            self._launch(printed, parts, {"partials": partials, "first_part": 0})
        while step.after:
            workers = max(1, -(-parts // FAN_IN))
            merged = self._fields(totals.states, workers)
            self._launch(
                step.after, workers, {"partials": partials, "parts": parts, "merged": merged}
            )
            partials, parts = merged, workers
            if parts == 1:
                self.buffers |= {x: merged[state.current] for x, state in totals.results.items()}
                break

    def multiply(self, step: Step, first: Node, second: Node, transposed: bool) -> None:
        node, space = step.kernel.product, step.kernel.space
        assert node is not None
        k, n = node.args[1].shape if node.op is LINEAR else node.shape
        count = (self.binding.sizes[space] if space else 1) * (node.args[0].size // k)
        x, other, out = self.buffer(first), self.buffer(second), self._allocate(node)
        if node.op is LINEAR:
            left = Matrix(x.address, count, k)
            right = Matrix(other.address, n, k, True) if transposed else Matrix(other.address, k, n)
        else:
            left, right = Matrix(x.address, count, k, True), Matrix(other.address, count, n)
        self.driver.matmul(out.address, left, right, node.dtype)
        if step.after:
            given = {"count": count, "k": k, "n": n, "x": x, "other": other, "out": out}
            self._launch(step.after, k * n, given)

    def _advance(self, step: Step) -> tuple[Fields, int]:
        """Returns the partial totals, and how many there are."""
        printed, schedule, nest = step.main(), step.schedule(self.binding), step.nest
        grouping = step.grouping(self.binding)
        counts = [step.workers(printed, len(launch.work)) for launch in schedule.launches]
        partials = self._fields(nest.totals.states, sum(counts))
        pieces = [self._fields(nest.reductions.states, schedule.pieces) for _ in range(2)]
        given: dict[str, Any] = {"partials": partials, "first_part": 0}
        given |= {role: getattr(grouping, role) for role in ("start", "order", "neighbours")}
        for launch, workers in zip(schedule.launches, counts):
            given |= {"tasks": len(launch.work), "pieces": pieces[0], "earlier": pieces[1]}
            self._launch(printed, workers, given | launch.arguments)
            given["first_part"] += workers
            pieces.reverse()
        return partials, sum(counts)

    def _launch(self, printed: Printed, workers: int, given: Mapping[str, Any]) -> None:
        scratch = {
            dtype: arrays.empty(self.driver, workers * count * dtype.itemsize)
            for dtype, count in printed.scratch.items()
        }
        given = {**given, "scratch": scratch}
        arguments = [self._argument(what, given) for what in printed.source.parameters]
        blocks = -(-workers * printed.lanes // BLOCK)
        self.driver.launch(self._loaded(printed), blocks, BLOCK, [workers, *arguments])

    def _argument(self, what: Parameter, given: Mapping[str, Any]) -> int:
        role, of = what
        if role == "size":
            return self.binding.sizes[of]
        value = self.buffer(of) if role == "buffer" else given[role]
        if isinstance(value, dict):
            value = value[of]
        if isinstance(value, np.ndarray):  # part of a graph's structure
            value = arrays.resident(self.driver, value)
        return value.address if isinstance(value, DeviceArray) else value

    def _loaded(self, printed: Printed) -> Kernel:
        driver, source = self.driver, printed.source
        if source.structure not in driver.loaded:
            driver.loaded[source.structure] = driver.load(ptx_of(source, driver.capability))
        return driver.loaded[source.structure]._replace(name=source.name)

    def _allocate(self, node: Node) -> DeviceArray:
        if size := buffer_bytes(node, self.binding):
            self.buffers[node] = arrays.empty(self.driver, size)
        else:  # a clamped index into an empty array still reads one row
            self.buffers[node] = arrays.zeros(self.driver, row_bytes(node))
        return self.buffers[node]

    def _fields(self, states: Sequence[State], count: int) -> Fields:
        likes = (state.current for state in states)
        return {like: arrays.empty(self.driver, count * row_bytes(like)) for like in likes}
