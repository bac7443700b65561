"""Moving blocks of rows between the kernels, the backing store and the other ranks."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from gdsl.contexts import setting
from gdsl.graph.mapped import file_of, slabs
from gdsl.ir.core import INT32, Space, Type, at_line
from gdsl.ir.leaves import Port, input_of
from gdsl.ir.relations import GATHER
from gdsl.runtime import buffers
from gdsl.runtime.binding import Binding
from gdsl.runtime.cuda import arrays
from gdsl.runtime.cuda.driver import Driver
from gdsl.runtime.cuda.drivers import driver_for
from gdsl.runtime.program import Program
from gdsl.runtime.ranks import Ranks
from gdsl.runtime.residency import Placed
from gdsl.streaming.plan import usable_share
from gdsl.streaming.recycler import Recycler, recycler_for
from gdsl.streaming.storage import Block, Disk

Shape = tuple[int, ...]
Arrays = dict[Port, Any]


class Arrival:
    """A transfer of rows in progress. `read` waits until the host has them, and returns them."""

    def __init__(self, read: Callable[[], Arrays]) -> None:
        self._read = read

    def hasten(self) -> None:
        """The kernels that come before these rows have been started."""

    def rows(self) -> Arrays:
        return self._read()


class Carrier:
    """Moves and stores blocks. This base class, for the CPU with no limit, moves none."""

    def __init__(self, device: str, limit: int | None) -> None:
        self.device, self.limit, self._reserved = device, limit, 0

    @functools.cached_property
    def _recycler(self) -> Recycler:
        most = math.inf if self.limit is None else self.limit * usable_share(self.device)
        return recycler_for(buffers.aligned_bytes, most)

    def recycling(self, is_on: bool = True) -> contextlib.AbstractContextManager[None]:
        """It is for arrays that die within the call."""
        if is_on:
            self._recycler.grow(self._reserved)
        return setting(buffers.source, self._recycler.take if is_on else None)

    def host_array(self, shape: Shape, dtype: np.dtype) -> np.ndarray:
        return buffers.allocate(shape, dtype)

    def empty(self, shape: Shape, dtype: np.dtype) -> Block:
        """A block that is written in parts."""
        return self.host_array(shape, dtype)

    def write(self, block: Block, part: slice, rows: Any) -> None:
        block[part] = rows

    def kept(self, rows: Any) -> Block:
        return rows

    def placed(self, rows: Any) -> Any:
        """For several runs."""
        return rows

    def read(self, array: np.ndarray) -> np.ndarray:
        """An argument's rows. Under a limit, a file's pages must not stay."""
        if self.limit is None or file_of(array) is None:
            return array
        copy = self.host_array(array.shape, array.dtype)
        for start, slab in slabs(array):
            copy[start : start + len(slab)] = slab
        return copy

    def picked(self, rows: Any, picks: np.ndarray) -> Any:
        out = self.host_array((len(picks), *rows.shape[1:]), rows.dtype)
        return rows.take(picks, 0, out, "clip")  # the default mode would copy twice

    def landing(self, ranks: Ranks, shape: Shape, dtype: np.dtype) -> Any:
        """Room for rows from another rank."""
        return self.host_array(shape, dtype)

    def exchange(self, ranks: Ranks, shift: int, sent: list, received: list) -> Callable[[], None]:
        return ranks.exchange(shift, sent, received)

    def arrival(self, read: Callable[[], Arrays], shapes: Mapping[Port, Shape]) -> Arrival:
        return Arrival(read)


class DiskCarrier(Carrier):
    """For the CPU under a memory limit: blocks are spilled to disk."""

    def __init__(self, limit: int, planned: int) -> None:
        super().__init__("cpu", limit)
        # Untouched pages cost nothing, but the C library would keep a first call's own arrays.
        self._disk, self._reserved = Disk(), planned

    def empty(self, shape: Shape, dtype: np.dtype) -> Block:
        return self._disk.empty(shape, dtype)

    def kept(self, rows: Any) -> Block:
        return self._disk.kept(rows)


class PinnedCarrier(Carrier):
    """On a GPU under a limit, blocks wait in pinned memory, from which a copy needs no CPU."""

    @functools.cached_property
    def _driver(self) -> Driver:
        return driver_for(self.device)  # not sooner, since `explain` needs no GPU

    @functools.cached_property
    def _recycler(self) -> Recycler:
        return recycler_for(self._driver.pinned, math.inf)

    def host_array(self, shape: Shape, dtype: np.dtype) -> np.ndarray:
        size = math.prod(shape) * dtype.itemsize
        take = buffers.source.get() or self._driver.pinned
        return np.ndarray(shape, dtype, take(size)) if size else np.empty(shape, dtype)

    def write(self, block: Block, part: slice, rows: Any) -> None:
        if isinstance(rows, Placed):
            self._driver.copy_all_out([(block[part], rows.copy.address)])
        else:
            block[part] = rows

    def kept(self, rows: Any) -> Block:
        return self._pinned(rows)

    def placed(self, rows: Any) -> Any:
        if isinstance(rows, Placed):
            return rows
        return Placed(arrays.uploaded(self._driver, rows), rows.shape, rows.dtype)

    def read(self, array: np.ndarray) -> np.ndarray:
        return self._pinned(array)

    def arrival(self, read: Callable[[], Arrays], shapes: Mapping[Port, Shape]) -> Arrival:
        rooms = {port: self._room(shape, port.type.dtype) for port, shape in shapes.items()}
        return _Upload(read, rooms, self._driver)

    def _pinned(self, rows: Any) -> np.ndarray:
        copy = self.host_array(rows.shape, rows.dtype)
        self.write(copy, slice(None), rows)
        return copy

    def _room(self, shape: Shape, dtype: np.dtype) -> Placed:
        return Placed(arrays.empty(self._driver, math.prod(shape) * dtype.itemsize), shape, dtype)


class DeviceCarrier(PinnedCarrier):
    """On a ring of GPUs with no limit, blocks stay on the device. Only messages may be pinned."""

    def kept(self, rows: Any) -> Block:
        return self.placed(rows)

    def read(self, array: np.ndarray) -> np.ndarray:
        return array

    def picked(self, rows: Any, picks: np.ndarray) -> Any:
        if not isinstance(rows, Placed):
            return super().picked(rows, picks)
        program, table, ids = _gather(self.device, rows.shape[1:], rows.dtype)
        sizes: Any = {table.type.space: rows.shape[0], ids.type.space: len(picks)}
        return program.run_leaving(Binding({table: rows, ids: picks}, sizes, {}))[0]  # type: ignore[dict-item]

    def landing(self, ranks: Ranks, shape: Shape, dtype: np.dtype) -> Any:
        return (self._room if ranks.takes_device_memory else self.host_array)(shape, dtype)

    def exchange(self, ranks: Ranks, shift: int, sent: list, received: list) -> Callable[[], None]:
        if not ranks.takes_device_memory:
            sent = [self._pinned(rows) if isinstance(rows, Placed) else rows for rows in sent]
            return ranks.exchange(shift, sent, received)

        def exposed(rows: Any, written: bool) -> Any:
            if not isinstance(rows, Placed):
                return rows
            size = rows.size * rows.dtype.itemsize
            return self._driver.exposed(rows.copy.address, size, rows, written)

        self._driver.synchronize()
        return ranks.exchange(
            shift, [exposed(x, False) for x in sent], [exposed(x, True) for x in received]
        )

    def arrival(self, read: Callable[[], Arrays], shapes: Mapping[Port, Shape]) -> Arrival:
        return Arrival(read)


@functools.cache
def _gather(device: str, shape: Shape, dtype: np.dtype) -> tuple[Program, Port, Port]:
    table = Port("rows", Type(Space("block"), shape, dtype))
    ids = Port("picks", Type(Space("picks"), (), INT32))
    with at_line(None):
        picked = GATHER(input_of(table), input_of(ids))
    return Program([picked], (), device, once=True), table, ids


class _Upload(Arrival):
    """The device's memory is taken before the kernels that the copy is to run beside."""

    def __init__(self, read: Callable[[], Arrays], rooms: Arrays, driver: Driver) -> None:
        super().__init__(read)
        self._copies: list[tuple[Callable[[], None], np.ndarray]] = []
        self._rooms, self._driver, self._mark = rooms, driver, driver.mark()
        self._is_started = False

    def hasten(self) -> None:
        if self._is_started:
            return
        self._is_started = True
        for port, rows in self._read().items():
            if rows.size:
                address = self._rooms[port].copy.address
                self._copies.append((self._driver.start_copy_in(address, rows, self._mark), rows))

    def rows(self) -> Arrays:
        self.hasten()
        self._wait()
        return self._rooms

    def _wait(self) -> None:
        while self._copies:
            self._copies[-1][0]()
            self._copies.pop()

    __del__ = _wait  # after an error too, neither end is freed under a copy


def carrier_for(device: str, limit: int | None, planned: int) -> Carrier:
    if device == "cpu":
        return Carrier(device, None) if limit is None else DiskCarrier(limit, planned)
    return (DeviceCarrier if limit is None else PinnedCarrier)(device, limit)
