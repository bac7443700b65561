"""Emulated memory, and the checks on each access to it.

Every allocation and variable sits in the middle of a vast window of addresses that is never
reused. An index that is far out of range, or a pointer that was freed, therefore cannot land in
another array.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping

import numpy as np

from gdsl.runtime.cuda.emulator.faults import Fault
from gdsl.runtime.cuda.emulator.parser import Variable
from gdsl.runtime.cuda.emulator.races import History
from gdsl.runtime.cuda.emulator.warps import Array, Warps, spread

# Shared addresses must fit in 32 bits, so a kernel's variables get narrower windows, all of them
# below the first allocation's.
ALLOCATION_BITS, VARIABLE_BITS = 38, 23


def window_middle(number: int, bits: int) -> int:
    return (number << bits) + (1 << (bits - 1))


def window_of(address: int) -> int:
    """The address of the region that `address` belongs to, if any region does."""
    bits = ALLOCATION_BITS if address >> ALLOCATION_BITS else VARIABLE_BITS
    return window_middle(address >> bits, bits)


class Region:
    """An allocation or a variable. A shared or local one has a copy for each block or thread."""

    def __init__(self, space: str, size: int, copies: int = 1) -> None:
        self.space, self.size = space, size
        self.stride = -(-size // 32) * 32
        # With room to spare, so that a part at its end can have a whole stride too.
        self.data = np.zeros(self.stride * copies + 32, np.uint8)
        self.written = np.zeros(self.stride * copies, bool)
        self.is_complete = False  # all written, so that reads need no check

    def note_writes(self) -> None:
        self.is_complete = self.is_complete or bool(self.written[: self.size].all())


class EmulatedMemory:
    """All that the blocks of `warps` can reach. `histories` lasts for the whole launch."""

    def __init__(
        self,
        allocations: Mapping[int, Region],
        variables: Mapping[int, Variable],
        histories: dict[Region, History],
        warps: Warps,
    ) -> None:
        self.warps = warps
        self._allocations, self._histories = allocations, histories
        self._shared_histories: dict[Region, History] = {}
        self._variables: dict[int, Region] = {}
        blocks = int(warps.threads[-1]) // warps.stride + 1
        for address, (space, size, initial) in variables.items():
            copies = {"shared": blocks, "local": blocks * warps.stride}.get(space, 1)
            region = self._variables[address] = Region(space, size, copies)
            if space in ("global", "const"):
                region.data[: len(initial)] = np.frombuffer(initial, np.uint8)
                region.is_complete = True

    def load(
        self, space: str, threads: Array, address: Array, dtype: np.dtype, count: int, cached: bool
    ) -> Array:
        """A row of `count` elements for each thread. An empty `space` means any."""
        size = dtype.itemsize * count
        rows = np.empty((len(threads), count), dtype)
        for region, part, index in self._locate(space, threads, address, size):
            if region.space != "local":
                self._history(region).read(self.warps, threads[part], index, size, cached)
            self._require_written(region, threads[part], index, size)
            rows[part] = region.data.view(dtype).reshape(-1, count).take(index, axis=0)
        return rows

    def store(self, space: str, threads: Array, address: Array, values: list[Array]) -> None:
        size = values[0].itemsize * len(values)
        for region, part, index in self._locate(space, threads, address, size):
            if region.space != "local":
                self._history(region).write(self.warps, threads[part], index, size, atomic=False)
            rows = region.data.view(values[0].dtype).reshape(-1, len(values))
            for column, value in enumerate(values):
                rows[index, column] = spread(value, threads)[part]
            if not region.is_complete:
                region.written.view(f"S{size}")[index] = b"\1" * size

    def update(
        self,
        space: str,
        threads: Array,
        address: Array,
        apply: Callable[..., Array],
        values: list[Array],
    ) -> Array:
        """Run `apply(elements, index, *values)`, an atomic that returns the old elements."""
        dtype = values[0].dtype
        old = np.empty(len(threads), dtype)
        for region, part, index in self._locate(space, threads, address, dtype.itemsize):
            self._history(region).write(self.warps, threads[part], index, dtype.itemsize, True)
            self._require_written(region, threads[part], index, dtype.itemsize)
            operands = (spread(value, threads)[part] for value in values)
            old[part] = apply(region.data.view(dtype), index, *operands)
        return old

    def _history(self, region: Region) -> History:
        histories = self._shared_histories if region.space == "shared" else self._histories
        if region not in histories:
            histories[region] = History(region.space, len(region.data))
        return histories[region]

    def _locate(
        self, space: str, threads: Array, address: Array, size: int
    ) -> Iterator[tuple[Region, slice | Array, Array]]:
        """Each region reached, the threads that reach it, and which run of `size` bytes."""
        address = spread(address, threads)
        if int(np.bitwise_or.reduce(address)) % size:
            k = np.flatnonzero(address % size)[0]
            raise Fault(
                f"Misaligned access: {self._who(threads[k])} uses {size} bytes at {address[k]:#x}."
            )
        # A loop, since a select between pointers sends one instruction to several arrays.
        part: slice | Array = slice(None)
        while True:
            remaining = address[part]
            lowest, highest = int(remaining.min()), int(remaining.max())
            base = window_of(lowest)
            region = self._allocations.get(base) or self._variables.get(base)
            if region is None or space not in ("", region.space):
                raise Fault(
                    f"Out of bounds: {self._who(threads[part][remaining.argmin()])} uses "
                    f"{lowest:#x}, which is in no live {space or 'device'} array."
                )
            last = base + region.size - size
            inside, rest = part, None
            if highest > last:
                beyond = int(remaining[remaining > max(last, 0)].min())
                if window_of(beyond) == base:
                    raise self._out_of_bounds(region, threads, address, beyond, size)
                positions = np.arange(len(threads))[part]
                inside, rest = positions[remaining <= last], positions[remaining > last]
            if lowest < base:
                raise self._out_of_bounds(region, threads, address, lowest, size)
            offset = address[inside].view(np.int64) - base
            if region.space == "shared":
                offset += threads[inside] // self.warps.stride * region.stride
            elif region.space == "local":
                offset += threads[inside] * region.stride
            yield region, inside, offset >> (size.bit_length() - 1)
            if rest is None:
                return
            part = rest

    def _out_of_bounds(
        self, region: Region, threads: Array, address: Array, bad: int, size: int
    ) -> Fault:
        return Fault(
            f"Out of bounds: {self._who(threads[(address == bad).argmax()])} uses {size} bytes at "
            f"offset {bad - window_of(bad)} of a {region.space} array of {region.size} bytes."
        )

    def _require_written(self, region: Region, threads: Array, index: Array, size: int) -> None:
        if region.is_complete:
            return
        written = region.written.reshape(-1, size).take(index, axis=0)
        if not written.all():
            k = written.all(axis=1).argmin()
            offset = index[k] * size % region.stride
            raise Fault(
                f"Unwritten memory: {self._who(threads[k])} reads offset {offset} "
                f"of a {region.space} array of {region.size} bytes."
            )

    def _who(self, thread: int) -> str:
        return self.warps.describe(self.warps.origin + thread)
