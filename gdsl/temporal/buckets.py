"""Each vertex's events in buckets, within which weights differ by at most a factor of two.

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
from gdsl.temporal import growing
from gdsl.temporal import times as clock
from gdsl.temporal.hashing import mix, table_size, uniform
from gdsl.temporal.log import EventLog, Events, Mark

_FULL_WEIGHT = 1 << 30
_NEGLIGIBLE = 2.0**-40  # the share of a vertex's weight that its oldest buckets may lose
_MOST_READ = 160  # buckets: two windows halve the weight, so the rest of 2**28 events is negligible
_LEAST_BATCH = 256  # changes that repay running the kernels

# Records of int32 fields. A bucket starts with two int64 fields. Bucket 0 stands for none. An event
# has two `halves`, one for each of its ends.
_FIELDS = """
ROOT, NEWEST, DEGREE = 0, 1, 2
LEVEL, TOTAL = 0, 1
VERTEX, START, SIZE, ROOM, CHILD, SIBLING = 4, 5, 6, 7, 8, 9
NEIGHBOUR, WEIGHT, BUCKET, PLACE = 0, 1, 2, 3
DONE, BUCKETS, MEMBERS, HASHED, WANTED = 0, 1, 2, 3, 4
UNLINKED = -1  # as a sibling
fetch = prefetcher(8)
"""
_DONE, _BUCKETS, _MEMBERS, _HASHED, _WANTED = range(5)

# It stops early when it needs a larger table or more room for members, and is then run again.
_ADD = f"""{_FIELDS}
def add(task: Int, worker: Int, count: Int, member_room: Int, mask: Int, state: Int64s,
        heads: Int32s, buckets: Int32s, wide: Int64s, members: Int32s, halves: Int32s,
        table: Int32s, ids: Int64s, src: Int32s, dst: Int32s, levels: Int64s, weights: Int32s):
    for i in range(state[DONE], 2 * count):
        state[DONE], e = i, i >> 1
        v, other = (dst[e], src[e]) if i & 1 else (src[e], dst[e])
        if e + 16 < count:
            ends = dst if i & 1 else src
            fetch(heads, 3 * ends[e + 16])
            fetch(wide, 5 * heads[3 * ends[e + 8] + NEWEST])
        if i & 1 and v == other:
            continue
        head, level = shifted(heads, 3 * v), levels[e]
        b = head[NEWEST]
        newest = b == 0 or level > wide[5 * b + LEVEL]
        if newest:
            b = 0
        elif level < wide[5 * b + LEVEL]:
            # Only a late event needs the table, so that is when buckets are entered in it.
            if 2 * state[BUCKETS] > mask:
                state[WANTED] = 0
                return
            for entered in range(state[HASHED], state[BUCKETS]):
                {mix("slot", "buckets[10 * entered + VERTEX] << 32", "wide[5 * entered + LEVEL]")}
                while table[slot & mask]:
                    slot = (slot & mask) + 1
                table[slot & mask] = entered
            state[HASHED] = state[BUCKETS]
            {mix("slot", "v << 32", "level")}
            b = table[slot & mask]
            while b and (buckets[10 * b + VERTEX] != v or wide[5 * b + LEVEL] != level):
                slot = (slot & mask) + 1
                b = table[slot & mask]
        if b == 0:
            b = state[BUCKETS]
            state[BUCKETS] += 1
            wide[5 * b + LEVEL], buckets[10 * b + VERTEX] = level, v
            buckets[10 * b + SIBLING] = UNLINKED
            if newest:
                head[NEWEST] = b

        bucket = shifted(buckets, 10 * b)
        size = bucket[SIZE]
        if size == bucket[ROOM]:
            room = larger(1, 2 * size)
            if state[MEMBERS] + room > member_room:
                state[WANTED] = state[MEMBERS] + room
                return
            copy_bytes(shifted(members, state[MEMBERS]), shifted(members, bucket[START]), 4 * size)
            bucket[START], bucket[ROOM] = state[MEMBERS], room
            state[MEMBERS] += room
        if bucket[SIBLING] == UNLINKED:
            root = head[ROOT]
            if root == 0 or level > wide[5 * root + LEVEL]:
                head[ROOT], bucket[CHILD], bucket[SIBLING] = b, root, 0
            else:
                bucket[CHILD], bucket[SIBLING] = 0, buckets[10 * root + CHILD]
                buckets[10 * root + CHILD] = b
        h = 2 * ids[e] + (i & 1)
        half = shifted(halves, 4 * h)
        half[NEIGHBOUR], half[WEIGHT], half[BUCKET], half[PLACE] = other, weights[e], b, size
        members[bucket[START] + size] = h
        bucket[SIZE] += 1
        wide[5 * b + TOTAL] += weights[e]
        head[DEGREE] += 1
    state[DONE] = 2 * count
"""

_REMOVE = f"""{_FIELDS}
def remove(task: Int, worker: Int, count: Int, heads: Int32s, buckets: Int32s, wide: Int64s,
           members: Int32s, halves: Int32s, ids: Int64s):
    for i in range(2 * count):
        half = shifted(halves, 4 * (2 * ids[i >> 1] + (i & 1)))
        b = half[BUCKET]
        if b:
            bucket = shifted(buckets, 10 * b)
            bucket[SIZE] -= 1
            last = members[bucket[START] + bucket[SIZE]]
            members[bucket[START] + half[PLACE]] = last
            halves[4 * last + PLACE] = half[PLACE]
            wide[5 * b + TOTAL] -= half[WEIGHT]
            heads[3 * bucket[VERTEX] + DEGREE] -= 1
            half[BUCKET] = 0
"""

_MELD = (
    "first, second = (second, first) if wide[5 * second] > wide[5 * first] else (first, second); "
    "buckets[10 * second + SIBLING] = buckets[10 * first + CHILD]; "
    "buckets[10 * first + CHILD] = second"
)

_DRAW = f"""{_FIELDS}
def draw(task: Int, worker: Int, items: Int, chunk: Int, decay: Float64s, heads: Int32s,
         buckets: Int32s, wide: Int64s, members: Int32s, halves: Int32s, all_read: Int64s,
         all_sums: Float64s, vertices: Int32s, streams: Int64s, counts: Int64s, places: Int64s,
         out: Int64s):
    read, sums = shifted(all_read, worker * {_MOST_READ}), shifted(all_sums, worker * {_MOST_READ})
    for item in range(task * chunk, smaller(items, task * chunk + chunk)):
        if item + 4 < items:
            fetch(heads, 3 * vertices[item + 4])
        head = shifted(heads, 3 * vertices[item])
        link, found, top, total = shifted(head, ROOT), 0, 0, 0.0
        while link[0] and found < {_MOST_READ}:
            b = link[0]
            bucket = shifted(buckets, 10 * b)
            first = bucket[CHILD]
            if buckets[10 * first + SIBLING]:  # meld the children, so the next bucket is known
                pairs = 0
                while first:
                    second = buckets[10 * first + SIBLING]
                    rest = buckets[10 * second + SIBLING]
                    if second:
                        {_MELD}
                    buckets[10 * first + SIBLING] = pairs
                    pairs, first = first, rest
                first, rest = pairs, buckets[10 * pairs + SIBLING]
                while rest:
                    second, rest = rest, buckets[10 * rest + SIBLING]
                    {_MELD}
                bucket[CHILD], buckets[10 * first + SIBLING] = first, 0
            if bucket[SIZE] == 0:
                link[0], bucket[SIBLING] = first, UNLINKED
                continue
            if found == 0:
                top = wide[5 * b + LEVEL]
            scale = reference(exp(float64(decay[0] * (wide[5 * b + LEVEL] - top))))[0]
            if scale * head[DEGREE] * {_FULL_WEIGHT} < total * {_NEGLIGIBLE}:
                break
            fetch(members, bucket[START])
            total += scale * wide[5 * b + TOTAL]
            read[found], sums[found] = b, total
            found += 1
            link = shifted(bucket, CHILD)

        counter = 0
        for place in range(places[item], places[item] + counts[item]):
            if found == 0:
                out[place] = -1
                continue
            {mix("bits", "streams[item]", "counter")}
            counter += 1
            goal, chosen, size = {uniform("bits")} * total, 0, found
            while size > 1:
                step = size >> 1
                chosen += step & -(sums[chosen + step - 1] <= goal)
                size -= step
            bucket = shifted(buckets, 10 * read[chosen])
            h = members[bucket[START]]
            while bucket[SIZE] > 1:  # at least half of the tries are accepted
                {mix("bits", "streams[item]", "counter")}
                counter += 1
                h = members[bucket[START] + ((bits >> 30 & {2**34 - 1}) * bucket[SIZE] >> 34)]
                if bits & {_FULL_WEIGHT - 1} < halves[4 * h + WEIGHT]:
                    break
            out[place] = halves[4 * h + NEIGHBOUR] * 4294967296 + (h >> 1)
"""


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
        self._members, self._halves = growing.zeros(np.int32), growing.zeros(np.int32, 8)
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
        self._buckets.reserve(state[_BUCKETS] + 2 * count)
        state[_DONE] = 0
        while True:
            pool.call(
                _ADD, "add", count, len(self._members.array), len(self._table) - 1, state,
                *self._arrays, self._table, events.ids, events.src, events.dst, levels, weights,
            )  # fmt: skip
            if state[_DONE] == 2 * count:
                return
            if state[_WANTED]:
                self._members.reserve(state[_WANTED])
            else:
                self._table = np.zeros(table_size(int(state[_BUCKETS])), np.int32)
                state[_HASHED] = 1

    def remove(self, ids: np.ndarray) -> None:
        """Events that are not here are passed over."""
        if len(ids):
            pool.call(_REMOVE, "remove", len(ids), *self._arrays, ids)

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
        scratch = np.empty((2, thread_count() * _MOST_READ), np.int64)
        run_over(
            _DRAW, "draw", items, work, self._decay, *self._arrays, *scratch,
            vertices, streams, counts, places, out,
        )  # fmt: skip

    @property
    def _arrays(self) -> list[np.ndarray]:
        held = self._heads, self._buckets, self._buckets, self._members, self._halves
        return [each.array for each in held]

    def _windows(self, time: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each time's window, and its weight relative to the end of that window."""
        if not self._decay[0]:
            return np.zeros(len(time), np.int64), np.full(len(time), _FULL_WEIGHT, np.int32)
        if time.dtype == clock.FLOATS:
            levels, part = np.divmod(np.ldexp(time, -self._bits), 1)
        else:
            levels, part = time >> self._bits, (time & (1 << self._bits) - 1) * 2.0**-self._bits
        # A window of one whole unit may decay by more than half, but it holds a single time.
        weights = np.exp(min(self._decay[0], math.log(2)) * (part - 1)) * _FULL_WEIGHT
        return levels.astype(np.int64, copy=False), weights.astype(np.int32)
