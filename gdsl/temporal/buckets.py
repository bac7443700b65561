"""Weighted sampling of each vertex's events, from buckets whose weights are within a factor of 2.

A bucket is a window of time whose length is a power of two, so an event's window (its `level`) and
its weight relative to that window are exact at any distance from time zero. Weights are integers,
so deletions leave no rounding in the totals. A vertex's buckets form a pairing heap: a new one
joins in constant time however late it is, and a draw puts in order only the few that it reads.
"""

from __future__ import annotations

import math

import numpy as np

from gdsl.graph.routines import run_over
from gdsl.native import pool
from gdsl.native.host import thread_count
from gdsl.temporal import bucket_kernels as kernels
from gdsl.temporal import growing
from gdsl.temporal import times as clock
from gdsl.temporal.hashing import table_size
from gdsl.temporal.log import EventLog, Events, Mark

_LEAST_BATCH = 256  # changes that repay running the kernels


def _window_bits(alpha: float, kind: np.dtype) -> int:
    """A window is 2**this long: as long as it can be while weights in it at most double."""
    bits = math.floor(math.log2(math.log(2)) - math.log2(alpha))
    return min(bits, 1000) if kind == clock.FLOATS else min(max(bits, 0), 62)


def require_windows(time: np.ndarray, alpha: float) -> None:
    """Every time must have a window whose number fits in an int64."""
    if alpha and time.dtype == clock.FLOATS:
        reason = f"alpha × time must stay below 1e18, and alpha is {alpha}"
        clock.refuse("time", time, np.abs(time) >= 1e18 / alpha, reason)


class Buckets:
    def __init__(self, alpha: float, kind: np.dtype) -> None:
        self._bits = _window_bits(alpha, kind) if alpha else 0
        self._decay = np.array([math.ldexp(alpha, self._bits)])  # of the log weight, per window
        self._seen = Mark()
        self._state = np.array([0, 1, 0, 1, 0], np.int64)
        self._heads, self._buckets = growing.zeros(np.int32, 3), growing.zeros(np.int64, 5)
        self._members, self._halves = growing.zeros(np.int32, 3), growing.zeros(np.int32, 4)
        self._table = np.zeros(1, np.int32)

    def keep_up(self, log: EventLog) -> None:
        """Catch up, unless so little has changed that it can wait for more."""
        if sum(log.mark) - sum(self._seen) >= _LEAST_BATCH:
            self.catch_up(log)

    def catch_up(self, log: EventLog) -> None:
        """Hold all the living events of the log."""
        self.reserve(log)
        if self._seen.deletions < log.deletions:
            self.remove(log.deleted_since(self._seen).ids)
        if self._seen.events < log.count:
            self.add(log.inserted_since(self._seen))
        self._seen = log.mark

    def reserve(self, log: EventLog) -> None:
        """Must come before any other call that names the log's new vertices or events."""
        self._heads.reserve(log.vertices)
        self._halves.reserve(log.count)

    def add(self, events: Events) -> None:
        count, state = len(events.ids), self._state
        levels, weights = self._windows(clock.numbers(events.time))
        self._buckets.reserve(state[kernels.BUCKETS] + 2 * count)
        state[kernels.DONE] = 0
        while True:
            pool.call(
                kernels.ADD, "add", count, len(self._members.array), len(self._table) - 1, state,
                *self._arrays, self._table, events.ids, events.src, events.dst, levels, weights,
            )  # fmt: skip
            if state[kernels.DONE] == 2 * count:
                return
            if state[kernels.WANTED]:
                self._members.reserve(state[kernels.WANTED])
            else:
                self._table = np.zeros(table_size(int(state[kernels.BUCKETS])), np.int32)
                state[kernels.HASHED] = 1

    def remove(self, ids: np.ndarray) -> None:
        """Events that are not here are passed over."""
        if len(ids):
            pool.call(kernels.REMOVE, "remove", len(ids), *self._arrays, ids)

    def draw(
        self,
        vertices: np.ndarray,
        streams: np.ndarray,
        counts: np.ndarray,
        places: np.ndarray,
        out: np.ndarray,
        parallel: bool = False,
    ) -> None:
        """Write `counts[i]` draws for `vertices[i]` from `out[places[i]]` on.

        A draw is (neighbour << 32) + event, or -1. To be `parallel`, no vertex may repeat.
        """
        items = len(vertices)
        work = 8 * int(counts.sum()) + 64 * items if parallel else 0
        scratch = np.empty((2, thread_count() * kernels.MOST_READ), np.int64)
        run_over(
            kernels.DRAW, "draw", items, work, self._decay, *self._arrays, *scratch,
            vertices, streams, counts, places, out,
        )  # fmt: skip

    @property
    def _arrays(self) -> list[np.ndarray]:
        held = self._heads, self._buckets, self._buckets, self._members, self._halves
        return [each.array for each in held]

    def _windows(self, time: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each time's window, and its weight relative to the end of that window."""
        if not self._decay[0]:
            return np.zeros(len(time), np.int64), np.full(len(time), kernels.FULL_WEIGHT, np.int32)
        if time.dtype == clock.FLOATS:
            levels, part = np.divmod(np.ldexp(time, -self._bits), 1)
        else:
            levels, part = time >> self._bits, (time & (1 << self._bits) - 1) * 2.0**-self._bits
        # A window of one whole unit may decay by more than half, but it holds a single time.
        weights = np.exp(min(self._decay[0], math.log(2)) * (part - 1)) * kernels.FULL_WEIGHT
        return levels.astype(np.int64, copy=False), weights.astype(np.int32)
