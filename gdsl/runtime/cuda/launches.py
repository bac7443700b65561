"""The buffers of one call, and the launches that fill them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from gdsl.codegen.cuda.frame import Printed
from gdsl.codegen.cuda.lanes import BLOCK
from gdsl.codegen.cuda.printer import FAN_IN
from gdsl.codegen.loops import State
from gdsl.codegen.source import Parameter
from gdsl.errors import DataError
from gdsl.ir.core import Node
from gdsl.ir.leaves import CONSTANT, INPUT, constant_array
from gdsl.ir.products import LINEAR
from gdsl.passes.memory import row_bytes
from gdsl.runtime import residency
from gdsl.runtime.binding import Binding
from gdsl.runtime.cuda import arrays
from gdsl.runtime.cuda.arrays import DeviceArray
from gdsl.runtime.cuda.driver import Driver, Kernel, Matrix
from gdsl.runtime.cuda.steps import Step, ptx_of
from gdsl.runtime.foreign import ForeignArray

Fields = dict[Node, DeviceArray]  # many states, with a buffer for each field

_MOST_ROWS = 1 << 30  # of one product: cuBLAS counts them in 32 bits


def buffer_bytes(node: Node, binding: Binding) -> int:
    return row_bytes(node) * (binding.sizes[node.space] if node.space else 1)


@contextlib.contextmanager
def started(driver: Driver, binding: Binding) -> Iterator[Run]:
    """A run, in order with the work of the libraries whose arrays it reads in place."""
    run, libraries = Run(driver, binding), dict[type, Any]()
    for array in binding.arrays.values() if driver.gpu is not None else ():
        if isinstance(array, ForeignArray):
            if array.library.gpu != driver.gpu:
                raise DataError(
                    f"`{array.name}` is on GPU {array.library.gpu}, but this process has begun to "
                    f"use GPU {driver.gpu}. Choose one with CUDA_VISIBLE_DEVICES."
                )
            libraries[type(array.library)] = array.library
    with contextlib.ExitStack() as stack:
        for library in libraries.values():
            stack.enter_context(library.in_order())
        stack.callback(run.buffers.clear)
        yield run


class Run:
    """Buffers come from the driver's pool, and go back to it after their last reader."""

    def __init__(self, driver: Driver, binding: Binding) -> None:
        self.driver, self.binding = driver, binding
        self.buffers: dict[Node, DeviceArray] = {}

    def buffer(self, node: Node) -> DeviceArray:
        if node not in self.buffers:
            self.buffers[node] = _given(self.driver, self.binding, node)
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
            self.launch_printed(printed, parts, {"partials": partials, "first_part": 0})
        while step.after:
            workers = max(1, -(-parts // FAN_IN))
            merged = self._fields(totals.states, workers)
            self.launch_printed(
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
        stored = (n, k) if transposed else (k, n)
        for done in range(0, max(count, 1), _MOST_ROWS):
            rows, skipped = min(count - done, _MOST_ROWS), done * node.dtype.itemsize
            left = Matrix(x.address + skipped * k, rows, k, node.op is not LINEAR)
            if node.op is LINEAR:
                right = Matrix(other.address, stored[0], stored[1], transposed)
                self.driver.matmul(out.address + skipped * n, left, right, node.dtype)
            else:
                right = Matrix(other.address + skipped * n, rows, n)
                self.driver.matmul(out.address, left, right, node.dtype, accumulate=done > 0)
        if step.after:
            given = {"count": count, "k": k, "n": n, "x": x, "other": other, "out": out}
            self.launch_printed(step.after, k * n, given)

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
            self.launch_printed(printed, workers, given | launch.arguments)
            given["first_part"] += workers
            pieces.reverse()
        return partials, sum(counts)

    def launch_printed(self, printed: Printed, workers: int, given: Mapping[str, Any]) -> None:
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


def _given(driver: Driver, binding: Binding, node: Node) -> DeviceArray:
    """An input or a constant, on the device."""
    if node.op is CONSTANT:
        return arrays.kept_with(node, driver, lambda: arrays.uploaded(driver, constant_array(node)))
    assert node.op is INPUT, node
    port = node.attrs["port"]
    array: Any = binding.arrays[port]
    if not array.size:  # a clamped index into an empty array still reads one row
        return arrays.zeros(driver, row_bytes(node))
    if isinstance(array, residency.Placed):
        return array.copy
    if isinstance(array, ForeignArray) and driver.gpu is not None:
        return DeviceArray(driver, array.address, owner=array)
    if port.kind == "fixed":
        return arrays.resident(driver, array)
    if (loan := residency.loans.get(id(array))) and loan.copy.driver is driver:
        return loan.copy
    copy = arrays.uploaded(driver, residency.on_host(array))
    if port.kind == "state":
        residency.lend(array, copy, is_newer=False)
    return copy
