"""The append-only log of events and deletions, from which all the indexes are built."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from gdsl.errors import DataError
from gdsl.native import pool
from gdsl.temporal import growing
from gdsl.temporal import times as clock
from gdsl.temporal.hashing import mix, table_size

MOST_EVENTS = 2**28  # so that a place in the buckets fits in 32 bits

# A slot of the table holds 1 + the newest event with some (src, dst, time), and `older` leads on
# through its living repeats. The last of them stays in the slot when it dies, to keep the key.
_FIND = f"""
def find(task: Int, worker: Int, entered: Int, count: Int, wanted: Int, mask: Int, table: Int32s,
         older: Int32s, src: Int32s, dst: Int32s, time: Int64s, alive: Bools, wanted_src: Int32s,
         wanted_dst: Int32s, wanted_time: Int64s, found: Int64s, slots: Int64s):
    for event in range(entered, count + wanted):
        i = event - count
        if i >= 0:
            u, v, t = wanted_src[i], wanted_dst[i], wanted_time[i]
        elif alive[event]:
            u, v, t = src[event], dst[event], time[event]
        else:
            continue
        {mix("ends", "0", "u * 4294967296 + v")}
        {mix("slot", "ends", "t")}
        slot &= mask
        held = table[slot] - 1
        while held >= 0 and (src[held] != u or dst[held] != v or time[held] != t):
            slot = slot + 1 & mask
            held = table[slot] - 1
        living = held >= 0 and alive[held] != 0
        if i < 0:
            older[event] = held + 1 if living else 0
            table[slot] = event + 1
        elif living:
            found[i], slots[i], alive[held] = held, slot, 0
            if older[held]:
                table[slot] = older[held]
        else:
            for j in range(i - 1, -1, -1):  # undo the rest of the batch
                table[slots[j]], alive[found[j]] = found[j] + 1, 1
            return
"""


class Events(NamedTuple):
    ids: np.ndarray
    src: np.ndarray
    dst: np.ndarray
    time: np.ndarray


class Mark(NamedTuple):
    """How much of the log a reader has seen."""

    events: int = 0
    deletions: int = 0


class EventLog:
    _table: np.ndarray
    _older: growing.Growing

    def __init__(self) -> None:
        self.count = self.deletions = self.vertices = 0
        self._src, self._dst = growing.zeros(np.int32), growing.zeros(np.int32)
        self._time, self._alive = growing.zeros(clock.INTEGERS), growing.zeros(bool)
        self._deleted = growing.zeros(np.int64)
        self._span: tuple[float, ...] = ()
        self._forget_table()

    @property
    def mark(self) -> Mark:
        return Mark(self.count, self.deletions)

    @property
    def time(self) -> np.ndarray:
        return self._time.array

    @property
    def alive(self) -> np.ndarray:
        return self._alive.array

    def events(self, ids: np.ndarray) -> Events:
        return Events(ids, self._src.array[ids], self._dst.array[ids], self.time[ids])

    def inserted_since(self, mark: Mark) -> Events:
        """Less those that were deleted again."""
        new = slice(mark.events, self.count)
        ids = np.arange(mark.events, self.count)
        if mark.deletions < self.deletions:
            return self.events(ids[self.alive[new]])
        return Events(ids, self._src.array[new], self._dst.array[new], self.time[new])

    def deleted_since(self, mark: Mark) -> Events:
        """Of those that were there at the mark."""
        ids = self._deleted.array[mark.deletions : self.deletions]
        return self.events(ids[ids < mark.events])

    def kind_with(self, time: np.ndarray) -> np.dtype:
        """The dtype that holds both `time` and the times here exactly."""
        kind = self.time.dtype
        if not self.count or time.dtype == kind:
            return time.dtype
        clock.require_comparable("time", time, kind)
        unfit = clock.inexact(time, kind)
        if not unfit.any():
            return kind
        if kind == clock.FLOATS or clock.inexact(self.time[: self.count], clock.FLOATS).any():
            reason = f"this graph's times are {kind}, and no dtype holds them all exactly"
            clock.refuse("time", time, unfit, reason)
        return clock.FLOATS

    def append(self, src: np.ndarray, dst: np.ndarray, time: np.ndarray) -> None:
        """`time` has the dtype that `kind_with` gave, which all times then take."""
        first, end, values = self.count, self.count + len(src), clock.numbers(time)
        if end > MOST_EVENTS:
            raise DataError(f"A graph takes {MOST_EVENTS:,} events, and this would make {end:,}.")
        ends = (*self._span, values.min().item(), values.max().item())
        span = min(ends), max(ends)
        if span[1] - span[0] >= (np.inf if time.dtype == clock.FLOATS else 2**63):
            raise DataError(f"The times {span[0]} and {span[1]} are too far apart to subtract.")
        if time.dtype != self.time.dtype:
            self._forget_table()
            self._time = growing.Growing(self.time.astype(time.dtype))
        columns = self._src, self._dst, self._time, self._alive
        for column, new in zip(columns, (src, dst, time, True)):
            column.reserve(end)[first:end] = new
        self.vertices = max(self.vertices, int(src.max()) + 1, int(dst.max()) + 1)
        self.count, self._span = end, span

    def delete(self, src: np.ndarray, dst: np.ndarray, time: np.ndarray) -> np.ndarray:
        """The ids of the events, of which either all or none are deleted."""
        if self.count:
            clock.require_comparable("time", time, self.time.dtype)
            absent = clock.inexact(time, self.time.dtype)
        else:
            absent = np.ones(len(time), bool)
        found = np.zeros(0, np.int64)
        if not absent.any():
            found = self._take(src, dst, clock.rounded_up(time, self.time.dtype))
            absent = found < 0
        if absent.any():
            i = int(absent.argmax())
            rest = f" It is number {i} of the batch, and none was deleted." * (len(src) > 1)
            raise DataError(
                f"There is no event from {src[i]} to {dst[i]} at time {time[i]} to delete.{rest}"
            )
        return found

    def _take(self, src: np.ndarray, dst: np.ndarray, time: np.ndarray) -> np.ndarray:
        # The table is brought up to date here, so a stream with no deletions never pays for it.
        if 2 * self.count > len(self._table):
            self._table, self._entered = np.zeros(table_size(self.count), np.int32), 0
        older, deleted = self._older.reserve(self.count), self._deleted
        deleted.reserve(self.deletions + len(src))
        found, slots = np.full((2, len(src)), -1, np.int64)
        try:
            pool.call(
                _FIND, "find", self._entered, self.count, len(src), len(self._table) - 1,
                self._table, older, self._src.array, self._dst.array, self.time, self.alive,
                src, dst, time, found, slots,
            )  # fmt: skip
            self._entered = self.count
            if found.min(initial=0) >= 0:
                deleted.array[self.deletions : self.deletions + len(src)] = found
                self.deletions += len(src)
        except BaseException:  # such as Ctrl-C
            self.alive[found[found >= 0]] = True
            self._forget_table()
            raise
        return found

    def _forget_table(self) -> None:
        self._table, self._older, self._entered = np.zeros(1, np.int32), growing.zeros(np.int32), 0
