"""A relation's in-edges in CSC form for sampling, and the kernels that sample them.

Every draw is a hash of a key, the vertex and the draw's number. So a result does not depend on how
the work is shared among threads.
"""

from __future__ import annotations

import dataclasses
import textwrap
from typing import NamedTuple

import numpy as np

from gdsl.graph.batching import offsets
from gdsl.graph.routines import run_over
from gdsl.graph.times import count_earlier
from gdsl.graph.validation import checked_count

ALL = -1  # the fan-out that takes every edge

# A *member* of a sample is a vertex id, with the number of its seed in the bits above it where each
# seed has a sample of its own.
SEED_SHIFT, VERTEX_MASK = 32, 2**32 - 1

# SplitMix64's finaliser, on signed words. It leaves 63 random bits in `bits`.
_HASH = """\
bits = ({key} ^ (({owner} << 32) | {draw})) * -7046029254386353131
bits = (bits ^ ((bits >> 30) & 0x3FFFFFFFF)) * -4658895280553007687
bits = (bits ^ ((bits >> 27) & 0x1FFFFFFFFF)) * -7723592293110705685
bits = (bits ^ ((bits >> 31) & 0x1FFFFFFFF)) & 0x7FFFFFFFFFFFFFFF"""


def random_bits(key: str, owner: str, draw: str, depth: int) -> str:
    """Kernel source, for a place that is indented `depth` times."""
    lines = _HASH.format(key=key, owner=owner, draw=draw)
    return textwrap.indent(lines, "    " * depth).lstrip()


_PICK = f"""
def pick_slots(task: Int, worker: Int, items: Int, chunk: Int, key: Int, replace: Int,
               members: Int64s, lowest: Int64s, degrees: Int64s, first: Int64s, slots: Int64s):
    for i in range(task * chunk, smaller(items, (task + 1) * chunk)):
        v = members[i] & {VERTEX_MASK}
        own_key = key + (members[i] >> {SEED_SHIFT}) * -3335678366873096957
        degree, count, picks = degrees[i], first[i + 1] - first[i], shifted(slots, first[i])
        if replace:
            for k in range(count):
                {random_bits("own_key", "v", "k", 4)}
                picks[k] = bits % degree
        elif count == degree:
            for k in range(count):
                picks[k] = k
        elif count * count <= 16 * degree:  # Floyd's method, whose cost ignores the degree
            for k in range(count):
                {random_bits("own_key", "v", "k", 4)}
                last = degree - count + k
                pick = bits % (last + 1)
                for earlier in range(k):
                    pick = last if picks[earlier] == pick else pick
                picks[k] = pick
        else:  # keep each edge with the chance that is left to it
            taken = 0
            for k in range(degree):
                {random_bits("own_key", "v", "k", 4)}
                if bits % (degree - k) < count - taken:
                    picks[taken] = k
                    taken += 1
        for k in range(count):
            picks[k] += lowest[i]
"""

# Apart from the draws, so that many of its cache misses are under way at once.
_READ = f"""
def read_slots(task: Int, worker: Int, items: Int, chunk: Int, members: Int64s, first: Int64s,
               order: Int32s, neighbours: Int32s, slots: Int64s, sources: Int64s):
    for i in range(task * chunk, smaller(items, (task + 1) * chunk)):
        seed = members[i] & ~{VERTEX_MASK}
        for k in range(first[i], first[i + 1]):
            slot = slots[k]
            slots[k], sources[k] = order[slot], seed | neighbours[slot]
"""


class Rules(NamedTuple):
    """How edges are picked."""

    replace: bool = False
    inclusive: bool = False  # a seed also sees the edges of its own time
    latest: bool = False  # the most recent edges are taken, rather than a random choice


class Picked(NamedTuple):
    counts: np.ndarray  # for each member that was asked about
    edge_ids: np.ndarray
    sources: np.ndarray  # as members


@dataclasses.dataclass(frozen=True)
class InEdges:
    """Vertex v has the slots `start[v]` to `start[v + 1]` of `order`, its edges' ids."""

    start: np.ndarray
    order: np.ndarray
    neighbours: np.ndarray
    weights: np.ndarray | None = None  # for each slot. Each is positive
    times: np.ndarray | None = None  # the distinct ones, in order
    timeline: np.ndarray | None = None  # for each slot, vertex * len(times) + its time's rank

    def by_time(self, edge_time: np.ndarray) -> InEdges:
        """With each vertex's edges in the order of their times."""
        times, ranks = np.unique(edge_time, return_inverse=True)
        vertices = np.repeat(np.arange(len(self.start) - 1), np.diff(self.start))
        timeline = vertices * len(times) + ranks[self.order[: len(vertices)]]
        slots = np.argsort(timeline, kind="stable")
        weights = None if self.weights is None else self.weights[slots]
        ordered = self.order[slots], self.neighbours[slots], weights
        return InEdges(self.start, *ordered, times, timeline[slots])

    def by_weight(self, edge_weight: np.ndarray) -> InEdges:
        """Without the edges of weight zero. It comes before `by_time`."""
        weights = edge_weight[self.order[: self.start[-1]]].astype(np.float64)
        slots = np.flatnonzero(weights > 0)
        start = np.searchsorted(slots, self.start).astype(np.int64)
        return InEdges(start, self.order[slots], self.neighbours[slots], weights[slots])

    def pick(
        self, members: np.ndarray, fanout: int, key: int, rules: Rules, seed_time: np.ndarray | None
    ) -> Picked:
        vertices = members & VERTEX_MASK
        lowest, limit = self.start[vertices], self.start[vertices + 1]
        is_timed = False
        if self.times is not None and self.timeline is not None and seed_time is not None:
            seen = count_earlier(self.times, seed_time, rules.inclusive)
            horizon = vertices * len(self.times) + seen[members >> SEED_SHIFT]
            limit, is_timed = np.searchsorted(self.timeline, horizon).astype(np.int64), True
        if is_timed and rules.latest and fanout != ALL:
            lowest = np.maximum(lowest, limit - fanout)
        counts = degrees = limit - lowest
        replace = rules.replace and fanout != ALL
        if fanout != ALL:
            counts = np.where(degrees > 0, fanout, 0) if replace else np.minimum(degrees, fanout)
        first = offsets(counts)
        length = checked_count("the sample's edge count", first[-1])
        slots, sources = np.empty(length, np.int64), np.empty(length, np.int64)
        if self.weights is None or fanout == ALL:
            drawn = key, int(replace), members, lowest, degrees, first, slots
            run_over(_PICK, "pick_slots", len(members), 8 * length, *drawn)
        else:
            slots[:] = _weighted_slots(self.weights, lowest, degrees, counts, key, replace)
        given = members, first, self.order, self.neighbours, slots, sources
        run_over(_READ, "read_slots", len(members), 8 * length, *given)
        return Picked(counts, slots, sources)


def _weighted_slots(
    weights: np.ndarray,
    lowest: np.ndarray,
    degrees: np.ndarray,
    counts: np.ndarray,
    key: int,
    replace: bool,
) -> np.ndarray:
    """It reads every candidate, so its cost follows the degrees."""
    rng, first = np.random.default_rng(key % 2**64), offsets(degrees)
    owners = np.repeat(np.arange(len(degrees)), degrees)
    ranks = np.arange(first[-1]) - first[owners]
    slots = lowest[owners] + ranks
    shares = weights[slots] / np.bincount(owners, weights[slots], len(degrees))[owners]
    if replace:  # vertex i's shares fill the interval from `ends[first[i]]` to one more
        ends, drawn = np.append(0, np.cumsum(shares)), np.repeat(np.arange(len(counts)), counts)
        found = np.searchsorted(ends, ends[first[drawn]] + rng.random(len(drawn)), "right") - 1
        return slots[np.minimum(found, first[drawn + 1] - 1)]
    # Each edge's clock rings at a rate of its weight, and the first to ring are taken.
    rung = np.lexsort((rng.exponential(size=len(slots)) / shares, owners))
    return slots[rung[ranks < counts[owners]]]
