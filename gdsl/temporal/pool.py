"""A pool of pre-sampled neighbours, and the background thread that refills it.

Every unused slot is an independent draw from its vertex's events before the pool's clock. A slot
is used once, and a row is emptied when its vertex gains or loses an event. What a refill does is
settled before it starts, and the next batch waits for it, so timing changes nothing.
"""

from __future__ import annotations

import functools
import math
import threading

import numpy as np

from gdsl.graph.subsets import distinct
from gdsl.temporal.buckets import Buckets
from gdsl.temporal.gather import Matrix
from gdsl.temporal.hashing import mixed
from gdsl.temporal.log import EventLog, Events, Mark
from gdsl.temporal.targets import Target, current_target

_MOST_SLOTS = 1 << 26  # 512 MiB. Rows get shorter beyond that.
_LONGEST_ROW = 256
_REFILL = -1  # in place of a step's number, to name the stream of random numbers


class NeighbourPool:
    def __init__(self, alpha: float, kind: np.dtype) -> None:
        self._buckets, self._seen = Buckets(alpha, kind), Mark()  # the events before the clock
        # The events from the clock on, by time. The first `_ahead` are in the buckets already.
        self._waiting, self._waiting_times = np.zeros(0, np.int64), np.zeros(0, kind)
        self._ahead = 0
        self._matrix = Matrix(current_target(), 0, 0)
        self._left = np.zeros(0, np.int64)  # a row's unused slots are its last ones
        self._batches = self._wanted = 0
        self._latest: np.generic | None = None  # of the last batch's queries
        self._refill: threading.Thread | None = None
        self._whole = True

    def wait(self) -> bool:
        """Wait for the refill. False says that it failed, or was lost to a fork."""
        if self._refill:
            self._refill.join()
        return self._whole

    def walk(
        self,
        log: EventLog,
        origins: np.ndarray,
        limits: np.ndarray,
        count: int,
        length: int,
        key: int,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Nodes and events, from before the least of `limits`. Call `wait` first."""
        target, clock, latest = current_target(), limits.min(), limits.max()
        self._fit(target, log.vertices, math.ceil(count * math.sqrt(length)))
        self._matrix.commit()
        self._advance(log, clock)
        self._batches += 1
        stream = mixed(key, self._batches)

        walkers, shape = len(origins) * count, (len(origins), count)
        at = target.upload(np.where(origins < log.vertices, origins, -1).repeat(count))
        buffers = [target.empty(walkers * places, np.int32) for places in (length + 1, length)]
        used = [self._step(walkers, length, k, stream, at, *buffers) for k in range(length)]
        nodes = target.download(buffers[0], (*shape, length + 1), np.int32)
        events = target.download(buffers[1], (*shape, length), np.int32)

        # In a stream the next batch starts where this one ends, so the refill looks that far.
        if self._latest is None or clock >= self._latest:
            self._ahead = int(self._waiting_times.searchsorted(latest))
        coming = self._waiting[: self._ahead]
        arguments = log.events(coming[log.alive[coming]]), used, mixed(stream, _REFILL)
        self._latest, self._whole = latest, False
        self._refill = threading.Thread(target=self._replace, args=arguments, name="gdsl refill")
        self._refill.start()
        return nodes, events

    def _fit(self, target: Target, vertices: int, wanted: int) -> None:
        matrix, wanted = self._matrix, min(wanted, _LONGEST_ROW)
        if target is matrix.target and vertices <= matrix.vertices and wanted <= self._wanted:
            return
        rows = max(vertices * 9 // 8 if vertices > matrix.vertices else matrix.vertices, 1)
        self._wanted = max(wanted, self._wanted)
        self._matrix = Matrix(target, rows, max(1, min(self._wanted, _MOST_SLOTS // rows)))
        self._left = np.zeros(rows, np.int64)

    def _advance(self, log: EventLog, clock: np.generic) -> None:
        """Leave in the buckets exactly the living events before `clock`."""
        self._buckets.reserve(log)
        due = int(self._waiting_times.searchsorted(clock))
        if due < self._ahead:
            self._withdraw(log.events(self._waiting[due : self._ahead]))
        elif due > self._ahead:
            ids = self._waiting[self._ahead : due]
            self._admit(log.events(ids[log.alive[ids]]))
        self._waiting, self._waiting_times = self._waiting[due:], self._waiting_times[due:]
        self._ahead = 0
        if self._seen == log.mark:
            return
        self._withdraw(log.deleted_since(self._seen))
        new = log.inserted_since(self._seen)
        order = np.argsort(new.time, kind="stable")
        ids, times = new.ids[order], new.time[order]
        due = int(times.searchsorted(clock))
        self._admit(log.events(ids[:due]))
        if due < len(ids):
            places = self._waiting_times.searchsorted(times[due:], "right")
            self._waiting = np.insert(self._waiting, places, ids[due:])
            self._waiting_times = np.insert(self._waiting_times, places, times[due:])
        self._seen = log.mark

    def _admit(self, events: Events) -> None:
        self._buckets.add(events)
        self._left[events.src] = self._left[events.dst] = 0

    def _withdraw(self, events: Events) -> None:
        self._buckets.remove(events.ids)
        self._left[events.src] = self._left[events.dst] = 0

    def _step(
        self, walkers: int, length: int, step: int, stream: np.ndarray, *buffers: object
    ) -> np.ndarray:
        """Move every walker. Returns the rows that ran low."""
        matrix = self._matrix
        ranking = matrix.rank(buffers[0], walkers)
        rows = ranking.vertices
        left = self._left[rows]
        # Walkers beyond the end of a row get new draws. Reusing slots would tie them together.
        lacking = np.maximum(ranking.sizes - left, 0)
        places, short = lacking.cumsum() - lacking, np.flatnonzero(lacking)
        extra = np.empty(lacking.sum(), np.int64)
        streams = mixed(mixed(stream, step), rows[short])
        self._buckets.draw(rows[short], streams, lacking[short], places[short], extra, True)
        cursors = (rows.astype(np.int64) + 1) * matrix.capacity - left
        plan = np.stack([cursors, left, places], axis=1)
        matrix.gather(walkers, length, step, ranking, plan, extra, *buffers)
        self._left[rows] = left = left + lacking - ranking.sizes
        return rows[2 * left <= matrix.capacity]

    def _replace(self, coming: Events, used: list[np.ndarray], stream: np.ndarray) -> None:
        """In the background. It reads nothing of the log, which may change meanwhile."""
        self._admit(coming)
        rows = distinct(np.concatenate([*used, coming.src, coming.dst]))
        counts = self._matrix.capacity - self._left[rows]
        draw = functools.partial(self._buckets.draw, rows, mixed(stream, rows), counts)
        self._matrix.stage(rows, counts, draw)
        self._left[rows] = self._matrix.capacity
        self._whole = True
