"""Running a recording: each call finds the addresses, and hands all the commands to the driver."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from gdsl.errors import DataError
from gdsl.ir.core import Node
from gdsl.ir.leaves import CONSTANT, constant_array
from gdsl.passes.memory import row_bytes
from gdsl.runtime import residency
from gdsl.runtime.binding import Binding
from gdsl.runtime.cuda import arrays
from gdsl.runtime.cuda.arrays import DeviceArray
from gdsl.runtime.cuda.driver import Commands, Driver, Launch, OutOfMemory
from gdsl.runtime.cuda.recording import Recording, Unloaded
from gdsl.runtime.cuda.steps import loaded
from gdsl.runtime.foreign import ForeignArray, Library

_NUMBER_BYTES = 16  # that each single number takes in the arena, to be aligned like any buffer


class Call:
    """A block in which work goes to the stream of the library whose arrays it reads in place."""

    def __init__(self, driver: Driver, binding: Binding) -> None:
        self.driver, self.binding = driver, binding
        self.given: dict[
            Node | None, Any
        ] = {}  # what has an address, until the work is handed over
        libraries: dict[Library, None] = {}
        for array in binding.arrays.values() if driver.gpu is not None else ():
            if type(array) is ForeignArray:
                if array.library.gpu != driver.gpu:
                    raise DataError(
                        f"`{array.name}` is on GPU {array.library.gpu}, but this process has begun "
                        f"to use GPU {driver.gpu}. Choose one with CUDA_VISIBLE_DEVICES."
                    )
                libraries[array.library] = None
        self.library = next(iter(libraries), None)
        self._turn = driver.turn([library.stream() for library in libraries])

    def __enter__(self) -> Call:
        self._turn.__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        self.given.clear()
        self._turn.__exit__(*error)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> DeviceArray:
        """From the library's allocator. Its own array is the `owner`."""
        assert self.library is not None
        try:
            array, address = self.library.empty(shape, dtype)
        except MemoryError as error:
            raise OutOfMemory(f"Out of device memory: {error}") from None
        return DeviceArray(self.driver, address, array)

    def workspace(self, size: int) -> DeviceArray:
        if self.library is None:
            return arrays.empty(self.driver, size)
        return self.empty((size,), np.dtype(np.uint8))


class Replay:
    def __init__(self, driver: Driver, recording: Recording) -> None:
        items = [
            Launch(loaded(x.printed, driver), x.blocks, x.printed.block, x.first)
            if isinstance(x, Unloaded)
            else x
            for x in recording.commands
        ]
        self._words, self._slots = np.array([recording.words, recording.slots], np.int64)
        self.commands = Commands(items, self._words.copy())
        self._sources, self._arena_bytes = recording.sources, recording.arena_bytes
        self._count = 1 + len(recording.sources) + len(recording.spans)
        spans = [(slot, *span) for slot, span in recording.spans.items()]
        self._carved, self._offsets, self._sizes = np.array(spans, np.int64).reshape(-1, 3).T

    def prepare(
        self, call: Call, outputs: Mapping[Node, DeviceArray], arena: Callable[[int], DeviceArray]
    ) -> Commands:
        """The commands for this call. They hold until the next."""
        driver, held, addresses = call.driver, call.given, [0] * self._count
        numbers: dict[int, bytes] = {}
        for slot, (kind, of) in self._sources.items():
            if kind == "given":
                memory = held[of] = _given(driver, call.binding, of)
                if type(memory) is bytes:
                    numbers[slot] = memory.ljust(_NUMBER_BYTES, b"\0")
                    continue
            elif kind == "output":
                memory = outputs[of]
            elif kind == "structure":
                memory = arrays.resident(driver, of)
            elif kind == "sorted":
                node, step = of
                array = call.binding.arrays[node.attrs["port"]]
                memory = arrays.resident(driver, step.grouping(call.binding).sorted(array))
            else:
                memory = held[of] = _spare_row(driver, of)
            addresses[slot] = memory.address
        table = np.array(addresses, np.int64)
        if size := self._arena_bytes + _NUMBER_BYTES * len(numbers):
            held[None] = arena(size)
            base = held[None].address
            table[self._carved] = driver.carve(base, self._offsets, self._sizes)
        if numbers:
            first = base + self._arena_bytes
            driver.copy_in(first, np.frombuffer(b"".join(numbers.values()), np.uint8))
            table[list(numbers)] = range(first, base + size, _NUMBER_BYTES)
        np.add(table.take(self._slots), self._words, out=self.commands.words)
        return self.commands


def _spare_row(driver: Driver, like: Node) -> DeviceArray:
    """A clamped index into an empty array still reads one row."""
    return arrays.zeros(driver, row_bytes(like))


def _given(driver: Driver, binding: Binding, node: Node) -> Any:
    """An input or a constant on the device, or the bytes of a number that is yet to be sent."""
    if node.op is CONSTANT:
        return arrays.kept_with(node, driver, lambda: arrays.uploaded(driver, constant_array(node)))
    port = node.attrs["port"]
    array: Any = binding.arrays[port]
    if not array.size:
        return _spare_row(driver, node)
    if (loan := residency.loans.get(id(array))) and loan.copy.driver is driver:
        return loan.copy
    if type(array) is ForeignArray and driver.gpu is not None:
        return array
    if type(array) is residency.Placed:
        return array.copy
    if port.kind == "fixed":
        return arrays.resident(driver, array)
    if port.kind != "state" and node.space is None and not array.shape:
        return residency.on_host(array).tobytes()
    copy = arrays.uploaded(driver, residency.on_host(array))
    if port.kind == "state":
        residency.lend(array, copy, is_newer=False)
    return copy
