"""Running a recording: each call finds the addresses, and hands all the commands to the driver."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np

from gdsl.errors import DataError
from gdsl.graph.gpu_arrays import GpuArray, is_cupy_array
from gdsl.ir.core import Node
from gdsl.ir.leaves import Port, constant_array, input_of
from gdsl.passes.memory import row_bytes
from gdsl.runtime import residency
from gdsl.runtime.binding import Binding
from gdsl.runtime.cuda import arrays
from gdsl.runtime.cuda.arrays import DeviceArray
from gdsl.runtime.cuda.driver import Commands, Driver, Launch, OutOfMemory
from gdsl.runtime.cuda.recording import Empty, Recording, Shaped, Shapes, Sorted, Unloaded
from gdsl.runtime.cuda.steps import loaded, sorted_on
from gdsl.runtime.foreign import ForeignArray, Library
from gdsl.runtime.launch_plan import Constant, Given, Output

_NUMBER_BYTES = 16  # that each single number takes in the arena, to be aligned like any buffer


class Call:
    """A block in which work goes to the stream of the library whose arrays it reads in place."""

    def __init__(self, driver: Driver, binding: Binding) -> None:
        self.driver, self.binding = driver, binding
        self.given: dict[Hashable, Any] = {}  # held until the work is handed over
        libraries: dict[Library, None] = {}
        has_any = driver.gpu is not None and ForeignArray in map(type, binding.arrays.values())
        for array in binding.arrays.values() if has_any else ():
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
        try:
            self._turn.__exit__(*error)
        finally:  # only now is the default stream, which may reuse this memory, behind our work
            self.given.clear()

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


class Loaded:
    """A recording on a driver."""

    def __init__(self, driver: Driver, recording: Recording) -> None:
        items = [
            Launch(loaded(x.printed, driver), x.blocks, x.printed.block, x.first)
            if isinstance(x, Unloaded)
            else x
            for x in recording.commands
        ]
        self.driver, self.recording = driver, recording
        self.words, self.slots = np.array([recording.words, recording.slots], np.int64)
        self.commands = Commands(items, self.words.copy())
        self.by_kind: dict[type, list[tuple[int, Any]]] = collections.defaultdict(list)
        for slot, filling in recording.sources.items():
            self.by_kind[type(filling)].append((slot, filling))
        # Each input, and whether it is one number. Those are uploaded together.
        self.inputs = [(slot, x.port, _is_number(x.port)) for slot, x in self.by_kind[Given]]


def _is_number(port: Port) -> bool:
    return port.type.space is None and not port.type.shape and port.kind in ("data", "scalar")


class Replay:
    """A recording with all filled in that depends only on the sizes and the graphs."""

    def __init__(self, code: Loaded, shapes: Shapes) -> None:
        driver, self._code, self._layout = code.driver, code, code.recording.layout(shapes.sizes)
        self._table = [0] * code.recording.slot_count
        self._held: dict[int, DeviceArray | GpuArray] = {}
        for slot, shaped in code.by_kind[Shaped]:
            if isinstance(value := shaped.of(shapes), np.ndarray):
                self._held[slot] = arrays.resident(driver, value)
            elif is_cupy_array(value):
                self._held[slot] = GpuArray(value)
            else:
                self._table[slot] = value
        for slot, constant in code.by_kind[Constant]:
            upload = functools.partial(arrays.uploaded, driver, constant_array(constant.node))
            self._held[slot] = arrays.kept_with(constant.node, driver, upload)
        self._held |= {slot: _spare_row(driver, x.node) for slot, x in code.by_kind[Empty]}
        for slot, memory in self._held.items():
            self._table[slot] = memory.address

    def prepare(
        self, call: Call, outputs: Mapping[Node, DeviceArray], arena: Callable[[int], DeviceArray]
    ) -> Commands:
        """The commands for this call. They hold until the recording's next."""
        code, driver, held, addresses = self._code, call.driver, call.given, self._table.copy()
        given, loans, numbers = call.binding.arrays, residency.loans, dict[int, bytes]()
        for slot, port, is_number in code.inputs:
            array = given[port]
            loan = loans.get(id(array))
            if loan and loan.copy.driver is driver and array.size:
                memory = loan.copy
            elif is_number and not loan and type(array) is np.ndarray:
                numbers[slot] = array.tobytes().ljust(_NUMBER_BYTES, b"\0")
                continue
            else:
                memory = _given(driver, port, array)
            held[port], addresses[slot] = memory, memory.address
        for slot, output in code.by_kind[Output]:
            addresses[slot] = outputs[output.node].address
        for slot, x in code.by_kind[Sorted]:
            held[slot] = _in_order(call, x)
            addresses[slot] = held[slot].address
        table, (used, slots, offsets, sizes) = np.array(addresses, np.int64), self._layout
        if size := used + _NUMBER_BYTES * len(numbers):
            held["arena"] = arena(size)
            base = held["arena"].address
            table[slots] = driver.carve(base, offsets, sizes)
        if numbers:
            driver.copy_in(base + used, np.frombuffer(b"".join(numbers.values()), np.uint8))
            table[list(numbers)] = range(base + used, base + size, _NUMBER_BYTES)
        np.add(table.take(code.slots), code.words, out=code.commands.words)
        return code.commands


def _in_order(call: Call, constant: Sorted) -> DeviceArray | GpuArray:
    """A constant edge array, in the order in which a kernel reads it."""
    driver, binding = call.driver, call.binding
    grouping: Any = constant.kernel.grouping(binding)
    array: Any = binding.arrays[constant.node.attrs["port"]]
    if sorted_on(driver.gpu, grouping, binding):
        return grouping.sorted_on_gpu(array)
    array = array.on_host if type(array) is GpuArray else array
    return arrays.resident(driver, grouping.sorted.of(array))


def _spare_row(driver: Driver, like: Node) -> DeviceArray:
    """A clamped index into an empty array still reads one row."""
    return arrays.zeros(driver, row_bytes(like))


def _given(driver: Driver, port: Port, array: Any) -> Any:
    """An input, as something with an address on the device."""
    if not array.size:
        return _spare_row(driver, input_of(port))
    if type(array) is ForeignArray and driver.gpu is not None:
        return array
    if type(array) is GpuArray:
        return array if array.gpu == driver.gpu else arrays.resident(driver, array.on_host)
    if type(array) is residency.Placed:
        return array.copy if array.evicted is None else arrays.resident(driver, array.evicted)
    if port.kind == "fixed":
        return arrays.resident(driver, array)
    copy = arrays.uploaded(driver, residency.on_host(array))
    if port.kind == "state":
        residency.lend([array], [copy], is_newer=False)
    return copy
