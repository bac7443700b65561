"""The model's input for (source, target, time) queries: backward walks from both vertices."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterator

import numpy as np

from gdsl.errors import DataError
from gdsl.graph.graph import Graph
from gdsl.graph.validation import checked_count
from gdsl.io.formats.events import Events, Pairs
from gdsl.temporal import DynamicGraph, position_counts
from gdsl.temporal.model import Step, Walked

METHODS = ("exact", "pooled")
_WALKS_AT_ONCE = 1 << 15  # in a batch that is only scored


@dataclasses.dataclass(frozen=True)
class Walking:
    """How walks are drawn. Times are in the file's unit, or in seconds for dates."""

    count: int
    length: int
    method: str
    alpha: float
    mean_gap: float  # the model's unit of age

    def __post_init__(self) -> None:
        if self.method not in METHODS:
            raise DataError(f"--walk-method is {self.method!r}, not {' or '.join(METHODS)}.")
        sizes = checked_count("--walks", self.count), checked_count("--walk-length", self.length)
        if min(sizes) < 1:
            raise DataError("--walks and --walk-length must be at least 1.")
        if not 0 <= self.alpha < math.inf:
            raise DataError(f"--alpha is {self.alpha}, but it must be finite, and 0 or more.")


def mean_gap(events: Events) -> float:
    """The mean time from one event of a vertex to its next, or 1 if none passes."""
    src, dst, times = events.pairs
    vertices, times = np.stack([src, dst], 1).ravel(), np.repeat(times, 2)
    order = np.argsort(vertices, kind="stable")
    gaps = _elapsed(times[order][:-1], times[order][1:])[np.diff(vertices[order]) == 0]
    return float(gaps.mean(dtype=np.float64)) / events.ticks if gaps.any() else 1.0


def _elapsed(earlier: np.ndarray, later: np.ndarray) -> np.ndarray:
    """Whole numbers are subtracted before they are rounded, and unsigned, which cannot overflow."""
    difference = later - earlier
    return difference.view(np.uint64) if difference.dtype == np.int64 else difference


class History:
    """Events to walk on. A query sees only those strictly before its time."""

    def __init__(self, events: Events, walking: Walking) -> None:
        self.events, self.walking = events, walking
        self._graph = DynamicGraph(alpha=walking.alpha / events.ticks)
        self._graph.insert(*events.pairs)

    def rewind(self) -> None:
        """Pooled queries come in order of time. After this they may start again."""
        if self.walking.method == "pooled":
            self._graph.reset_pool()

    def walked(self, queries: Pairs, seed: int) -> Walked:
        count, length, method, _, gap = dataclasses.astuple(self.walking)
        size = len(queries.time)
        # With one key for all, a query's exact walks do not depend on its batch-mates.
        walks = self._graph.walks(
            np.stack([queries.src, queries.dst], 1).ravel(), np.repeat(queries.time, 2),
            count=count, length=length, seed=seed, method=method, keys=0,
        )  # fmt: skip
        counts = position_counts(walks.nodes[0::2], walks.nodes[1::2])
        start, *vertices = _by_position(counts.index)
        times, events = walks.times.reshape(-1, length + 1), _by_position(walks.events)
        features, rows = self._features(events)
        steps = []
        for k, event in enumerate(events):
            age = _elapsed(times[:, k + 1], times[:, 0]) / (gap * self.events.ticks)
            sent = self.events.pairs.src[event] == walks.nodes[:, :, k].ravel()
            direction = (sent * np.float32(2) - 1) * (event >= 0)
            steps.append(Step(vertices[k], age.astype(np.float32), direction, rows[k]))
        visits = counts.counts.astype(np.float32)
        return Walked(visits, start, tuple(steps), features, _ends(size, count))

    def _features(self, events: np.ndarray) -> tuple[np.ndarray | None, list[np.ndarray | None]]:
        """Each walked event's features once, since they may be wide, and each step's row."""
        if self.events.features is None:
            return None, [None] * len(events)
        # After a dead end any row will do, as the model drops that step.
        distinct, rows = np.unique(np.maximum(events, 0), return_inverse=True)
        return self.events.features[distinct], list(rows.reshape(events.shape).astype(np.int32))

    def batches(self, times: np.ndarray, period: int) -> Iterator[np.ndarray]:
        """The rows of queries, in order of time.

        A batch's pooled walks end before its first query, so none spans over `period` events.
        """
        order = np.argsort(times, kind="stable")
        groups = [order]
        if self.walking.method == "pooled":
            passed = np.searchsorted(self.events.pairs.time, times[order]) // period
            groups = np.split(order, np.flatnonzero(np.diff(passed)) + 1)
        most = max(1, _WALKS_AT_ONCE // (2 * self.walking.count))
        for group in groups:
            yield from np.split(group, range(most, len(group), most))


def _by_position(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array.reshape(-1, array.shape[-1]).T)


@functools.lru_cache(maxsize=8)
def _ends(size: int, count: int) -> tuple[Graph, Graph]:
    walks = np.arange(size * 2 * count).reshape(size, 2, count)
    queries, sizes = np.repeat(np.arange(size), count), (walks.size, size)
    return Graph(walks[:, 0].ravel(), queries, sizes), Graph(walks[:, 1].ravel(), queries, sizes)
