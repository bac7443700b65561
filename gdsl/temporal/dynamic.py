"""`DynamicGraph`: timestamped events, with insertion, deletion and temporal walks."""

from __future__ import annotations

import contextlib
import copy
import math
import numbers
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from gdsl.errors import DataError, DataTypeError
from gdsl.graph.validation import MOST_IDS, checked_count, checked_ids
from gdsl.temporal import times as clock
from gdsl.temporal.buckets import Buckets, require_windows
from gdsl.temporal.hashing import key_of, mixed
from gdsl.temporal.log import EventLog
from gdsl.temporal.pool import NeighbourPool
from gdsl.temporal.timelines import Timelines

_METHODS = ("exact", "pooled")


class Walks(NamedTuple):
    """Position 0 is the query. After a dead end, nodes and events are -1 and the time repeats."""

    nodes: np.ndarray  # (queries, count, length + 1)
    times: np.ndarray  # (queries, count, length + 1)
    events: np.ndarray  # (queries, count, length): the id of each step's event


class Neighbors(NamedTuple):
    """For a vertex with no events, nodes and events are -1 and times are 0."""

    nodes: np.ndarray
    times: np.ndarray
    events: np.ndarray


class DynamicGraph:
    """Events (src, dst, time), each of which can be walked in either direction.

    An event is chosen in proportion to exp(alpha × time). `alpha` is per unit of the times, or per
    second if they are dates. A call that raises an error about its arguments changes nothing.
    """

    _pool: NeighbourPool | None

    def __init__(self, *, alpha: float = 0.0) -> None:
        if isinstance(alpha, bool) or not isinstance(alpha, numbers.Real):
            raise DataTypeError(f"`alpha` must be a number, but it is {alpha!r}.")
        if not 0 <= alpha < math.inf:
            raise DataError(f"`alpha` is {alpha}, but it must be finite and not negative.")
        self.__setstate__((float(alpha), EventLog(), None))

    def __getstate__(self) -> tuple[float, EventLog, np.ndarray | None]:
        return self._alpha, self._log, self._clock

    def __setstate__(self, state: tuple[float, EventLog, np.ndarray | None]) -> None:
        self._alpha, self._log, self._clock = state
        self._lock = threading.Lock()
        self._forget_indexes()

    def __copy__(self) -> DynamicGraph:
        return copy.deepcopy(self)  # two graphs cannot share a log

    @property
    def alpha(self) -> float:
        return self._alpha

    @property
    def num_vertices(self) -> int:
        """One more than the largest id ever inserted."""
        return self._log.vertices

    @property
    def num_events(self) -> int:
        """Not counting those that were deleted."""
        return self._log.count - self._log.deletions

    def __len__(self) -> int:
        return self.num_events

    def __repr__(self) -> str:
        sizes = f"{self.num_vertices:,} vertices, {self.num_events:,} events"
        return f"DynamicGraph({sizes}, alpha={self._alpha})"

    def insert(self, src: Any, dst: Any, time: Any) -> Any:
        """Add one event or a batch, in any order of time. Returns ids, which count up from 0."""
        one, (src, dst, time) = _checked_events(src, dst, time)
        clock.refuse("time", time, np.isinf(time), "an event's time must be finite")
        with self._lock:
            log, before, first = self._log, self._log.time.dtype, self._log.count
            if len(time):
                time = clock.rounded_up(time, log.kind_with(time))
                require_windows(time, self._alpha)
                if time.dtype != before:
                    require_windows(log.time[:first].astype(time.dtype), self._alpha)
                log.append(src, dst, time)
                with self._indexes():
                    self._buckets.keep_up(log)
        return first if one else np.arange(first, first + len(time))

    def delete(self, src: Any, dst: Any, time: Any) -> Any:
        """Remove one event or a batch, and return the ids. Of equal events, the newest goes."""
        one, events = _checked_events(src, dst, time)
        with self._lock:
            ids = self._log.delete(*events) if len(events[0]) else np.zeros(0, np.int64)
            with self._indexes():
                self._buckets.keep_up(self._log)
        return int(ids[0]) if one else ids

    def sample_neighbors(self, nodes: Any, count: int, *, seed: Any = None) -> Neighbors:
        """`count` independent draws from all the events of each vertex, in the last axis."""
        origins, count, key = _ids("nodes", nodes), checked_count("count", count), key_of(seed)
        drawn = np.full((len(origins), count), -1, np.int64)
        with self._lock, self._indexes():
            self._buckets.catch_up(self._log)
            known = np.flatnonzero(origins < self._log.vertices)
            counts = np.full(len(known), count)
            self._buckets.draw(origins[known], mixed(key, known), counts, known * count, drawn)
            events = drawn.astype(np.int32)
            times = self._log.time[events]
        times.view(np.int64)[events < 0] = 0
        arrays = (drawn >> 32).astype(np.int32), times, events
        return Neighbors(*(array[0] if np.ndim(nodes) == 0 else array for array in arrays))

    def walks(
        self,
        nodes: Any,
        times: Any,
        *,
        count: int = 32,
        length: int = 2,
        seed: Any = None,
        method: str = "exact",
        keys: Any = None,
    ) -> Walks:
        """`count` walks of `length` steps from each vertex, along events strictly before its time.

        An "exact" walk goes back in time at every step. Its draws depend on the seed and on the
        query's vertex, time and key. By default `keys` numbers the repeats of a query in the batch.

        A "pooled" walk takes every step from before the batch's earliest time. That time becomes
        the pool's clock, and no later batch may start before it until `reset_pool`.
        """
        if method not in _METHODS:
            raise DataError(f"`method` is {method!r}, but the choices are {', '.join(_METHODS)}.")
        count, length = checked_count("count", count), checked_count("length", length)
        given = {"nodes": _ids("nodes", nodes), "times": clock.checked_times("times", times)}
        single = {"nodes": np.ndim(nodes) == 0, "times": np.ndim(times) == 0}
        if keys is not None:
            given["keys"], single["keys"] = _ids("keys", keys), np.ndim(keys) == 0
        origins, times, *keys = _same_length(given, single)
        if len(origins) * count > MOST_IDS:
            raise DataError(
                f"{len(origins):,} × {count:,} walks are too many at once. Use batches."
            )
        with self._lock:
            kind = self._log.time.dtype
            if self._log.count:
                clock.require_comparable("times", times, kind)
            if method == "pooled" and len(times):
                self._require_after_clock(times)
            key, limits = key_of(seed), clock.rounded_up(times, kind) if self._log.count else times
            with self._indexes():
                if method == "pooled" and self._log.count and len(origins) * count * length:
                    walks = self._pooled(origins, limits, count, length, key)
                else:
                    self._timelines.catch_up(self._log)
                    streams = _streams(key, origins, times, *keys)
                    walks = Walks(*self._timelines.walk(origins, limits, streams, count, length))
            if method == "pooled" and len(times):
                self._clock = times.min(keepdims=True)
        return _starting_at(times, walks)

    def reset_pool(self) -> None:
        """Empty the neighbour pool and unset its clock, as an epoch or an evaluation starts."""
        with self._lock:
            self._pool, self._clock = None, None

    def _require_after_clock(self, times: np.ndarray) -> None:
        are_dates = times.dtype == clock.DATES
        if self._clock is None or (self._clock.dtype == clock.DATES) != are_dates:
            return
        earliest = times.min(keepdims=True)
        if clock.numbers(earliest).item() < clock.numbers(self._clock).item():
            raise DataError(
                f"A pooled query at time {earliest[0]} is earlier than the pool's clock, "
                f"{self._clock[0]}, so the pool may hold its future. Give batches in order of "
                'time, call `reset_pool()` to start again, or use method="exact".'
            )

    def _pooled(
        self, origins: np.ndarray, limits: np.ndarray, count: int, length: int, key: int
    ) -> Walks:
        if self._pool is None or not self._pool.wait():
            self._pool = NeighbourPool(self._rate, self._kind)
        nodes, events = self._pool.walk(self._log, origins, limits, count, length, key)
        nodes[:, :, 0] = origins[:, None]
        times = np.empty(nodes.shape, limits.dtype)
        times[:, :, 0], times[:, :, 1:] = limits[:, None], self._log.time.take(events)
        stuck = events[:, 0, 0] < 0  # a pooled walk can always go back the way it came
        times[stuck] = limits[stuck, None, None]
        return Walks(nodes, times, events)

    @property
    def _rate(self) -> float:
        return self._alpha / 1e9 if self._kind == clock.DATES else self._alpha

    def _forget_indexes(self) -> None:
        """Each is made again from the log when it is next used."""
        self._kind = self._log.time.dtype
        self._buckets, self._timelines = Buckets(self._rate, self._kind), Timelines(self._rate)
        self._pool = None

    @contextlib.contextmanager
    def _indexes(self) -> Iterator[None]:
        if self._kind != self._log.time.dtype:
            self._forget_indexes()
        try:
            yield
        except BaseException:  # Ctrl-C or lack of memory may have left one half changed
            self._forget_indexes()
            raise


def _ids(name: str, values: Any) -> np.ndarray:
    if type(values) is int and 0 <= values < MOST_IDS:
        return np.array([values], np.int32)
    one = np.isscalar(values) or getattr(values, "ndim", 1) == 0
    return checked_ids(name, np.reshape(values, 1) if one else values, None)


def _same_length(arrays: dict[str, np.ndarray], single: dict[str, bool]) -> list[np.ndarray]:
    """A single value stands for as many as the others have."""
    lengths = {name: len(array) for name, array in arrays.items() if not single[name]}
    if len(set(lengths.values())) > 1:
        found = ", ".join(f"`{name}` has {length}" for name, length in lengths.items())
        raise DataError(f"The arrays need one length, but {found}.")
    length = max(lengths.values(), default=1)
    return [array if len(array) == length else array.repeat(length) for array in arrays.values()]


def _checked_events(src: Any, dst: Any, time: Any) -> tuple[bool, list[np.ndarray]]:
    """Whether this is one event, and its three arrays."""
    arrays = {"src": _ids("src", src), "dst": _ids("dst", dst)}
    arrays["time"] = clock.checked_times("time", time)
    single = {name: np.ndim(value) == 0 for name, value in zip(arrays, (src, dst, time))}
    return all(single.values()), _same_length(arrays, single)


def _streams(
    key: int, origins: np.ndarray, times: np.ndarray, keys: np.ndarray | None = None
) -> np.ndarray:
    streams = mixed(mixed(key, origins), clock.fingerprints(times))
    if keys is None:
        order = np.argsort(streams, kind="stable")
        in_order, keys = streams[order], np.empty(len(streams), np.int64)
        keys[order] = np.arange(len(streams)) - in_order.searchsorted(in_order)
    return mixed(streams, keys)


def _starting_at(times: np.ndarray, walks: Walks) -> Walks:
    """Put back query times that were rounded up, unless that would round an event's time."""
    if not clock.inexact(times, walks.times.dtype).any():
        return walks
    stepped = np.logical_or.accumulate(walks.events >= 0, axis=2)
    taken = walks.times[:, :, 1:][stepped]
    if clock.inexact(taken, clock.FLOATS).any():
        return walks
    restored = np.empty(walks.times.shape, clock.FLOATS)
    restored[:] = times[:, None, None]
    restored[:, :, 1:][stepped] = taken
    return walks._replace(times=restored)
