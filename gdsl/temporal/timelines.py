"""Each vertex's events in order of time, and the exact walks that search them.

Entry i holds `mass`, the log of the sum over j <= i of exp(alpha * (time[j] - time[i])). It is
made of differences, so it cannot overflow, and of no later entry, so the future cannot move a walk.
"""

from __future__ import annotations

import functools

import numpy as np

from gdsl.graph.routines import run_over
from gdsl.native import pool
from gdsl.native.host import thread_count
from gdsl.temporal import growing
from gdsl.temporal.hashing import mix, uniform
from gdsl.temporal.log import EventLog, Events, Mark
from gdsl.temporal.ranking import ranked
from gdsl.temporal.times import FLOATS

_BLOCK = 128  # walkers that search in step, so that their waits overlap and no branch is guessed
_ROUNDS = 4  # of a search, between two looks at who has finished
_SCRATCH = 9 * _BLOCK  # words for each thread
_START, _SIZE = 0, 1

# An entry is three words: time, mass, and (neighbour << 32) + event. The kernels see the entries
# through one pointer of each type.
_UPDATE = """
def update(task: Int, worker: Int, touched: Int, added: Int, removed: Int, alpha: Float64s,
           spans: Int64s, time: Times, mass: Float64s, words: Int64s, alive: Bools,
           vertices: Int32s, starts: Int64s, sizes: Int64s, group: Int32s, new_time: Times,
           new_link: Int64s, kept: Int64s, hole: Int64s):
    for g in range(touched):
        start, size = spans[2 * vertices[g]], spans[2 * vertices[g] + 1]
        if starts[g] != start:
            copy_bytes(shifted(words, 3 * starts[g]), shifted(words, 3 * start), 24 * size)
        kept[g], hole[g] = starts[g] + size, starts[g] + sizes[g]

    # Merge from the back, so only entries later than a new one move.
    for i in range(added - 1, -1, -1):
        g = group[i]
        if g < 0:
            continue
        old, to = kept[g], hole[g] - 1
        while old > starts[g] and time[3 * old - 3] > new_time[i]:
            old -= 1
            time[3 * to], words[3 * to + 2] = time[3 * old], words[3 * old + 2]
            to -= 1
        time[3 * to], words[3 * to + 2] = new_time[i], new_link[i]
        kept[g], hole[g] = old, to
    for i in range(added, added + removed):
        g = group[i]
        while g >= 0 and kept[g] > starts[g] and time[3 * kept[g] - 3] >= new_time[i]:
            kept[g] -= 1

    for g in range(touched):
        to = kept[g]
        for entry in range(kept[g], starts[g] + sizes[g]):
            if removed and not alive[words[3 * entry + 2] & 0xFFFFFFFF]:
                continue
            time[3 * to], words[3 * to + 2] = time[3 * entry], words[3 * entry + 2]
            mass[3 * to + 1] = 0.0
            if to > starts[g]:
                earlier = mass[3 * to - 2] - alpha[0] * (time[3 * to] - time[3 * to - 3])
                store(mass, 3 * to + 1, log1p(exp(float64(earlier))))
            to += 1
        spans[2 * vertices[g]], spans[2 * vertices[g] + 1] = starts[g], to - starts[g]
"""

_DROP_FINISHED = """left = 0
                for i in range(active):
                    k = searching[left] = searching[i]
                    left += size[k] > 1
                active = left"""

_WALK = f"""
fetch = prefetcher(8)

def walk(task: Int, worker: Int, blocks: Int, chunk: Int, walkers: Int, count: Int, length: Int,
         vertices: Int, alphas: Float64s, spans: Int64s, time: Times, mass: Float64s, words: Int64s,
         scratch: Int64s, scratch_times: Times, scratch_floats: Float64s, origins: Int32s,
         limits: Times, streams: Int64s, all_nodes: Int32s, all_times: Times, all_events: Int32s):
    alpha, width, own = alphas[0], length + 1, worker * {_SCRATCH}
    start, place, size = shifted(scratch, own), shifted(scratch, own + 1), shifted(scratch, own + 2)
    stream, leader = shifted(scratch, own + 3), shifted(scratch, own + 4)
    when, goal = shifted(scratch_times, own + 5), shifted(scratch_floats, own + 6)
    excess, excess_bits = shifted(scratch_floats, own + 7), shifted(scratch, own + 7)
    searching = shifted(scratch, own + {8 * _BLOCK})  # a walker's fields are 8 words apart
    for block in range(task * chunk, smaller(blocks, task * chunk + chunk)):
        first = block * {_BLOCK}
        here, query, number = smaller(walkers - first, {_BLOCK}), first // count, first % count
        nodes, times = shifted(all_nodes, first * width), shifted(all_times, first * width)
        events = shifted(all_events, first * length)
        for w in range(here):
            nodes[w * width], times[w * width] = origins[query], limits[query]
            stream[8 * w] = streams[query] ^ number * 0x2545F4914F6CDD1D
            number += 1
            if number == count:
                query, number = query + 1, 0

        for step in range(length):
            # Find where each walker's past ends. One that stands with the last shares its search.
            active, last, last_vertex, last_time = 0, 0, -2, times[0]
            for w in range(here):
                v, now, k = nodes[w * width + step], times[w * width + step], 8 * w
                if (v != last_vertex) | (now != last_time):
                    last, last_vertex, last_time = k, v, now
                    start[k], size[k], when[k] = 0, 0, now
                    if 0 <= v < vertices:
                        start[k], size[k] = spans[2 * v], spans[2 * v + 1]
                    place[k], searching[active] = start[k] - 1, k
                    size[k] += 1
                    active += 1
                leader[k] = last
            while active:
                for _ in range({_ROUNDS}):
                    for i in range(active):
                        k = searching[i]
                        half = size[k] >> 1
                        probe = place[k] + half
                        place[k] = probe if time[3 * larger(probe, 0)] < when[k] else place[k]
                        size[k] -= half
                {_DROP_FINISHED}

            # Find the first entry whose running sum reaches a random share of the whole.
            for k in range(8 * here - 8, -1, -8):  # backwards, since leaders come first
                end = place[leader[k]] + 1
                before = end - start[leader[k]]
                {mix("bits", "stream[k]", "step")}
                share = {uniform("bits")}
                place[k] = end - 1 if before else -1
                if alpha == 0:
                    place[k] -= index(float64(share * before))
                elif before > 1:
                    size[k], when[k], searching[active] = before, time[3 * end - 3], k
                    goal[k] = mass[3 * end - 2] + reference(log(float64(1 - share)))[0]
                    active += 1
            reach = 8  # recent entries weigh most, so the first probes stay near the end
            while active:
                for _ in range({_ROUNDS}):
                    for i in range(active):
                        k = searching[i]
                        half = smaller(size[k] >> 1, reach)
                        probe = 3 * (place[k] - half)
                        excess[k] = mass[probe + 1] - alpha * (when[k] - time[probe]) - goal[k]
                        reached = ~excess_bits[k] >> 63  # a mask, since a comparison would branch
                        place[k] -= half & reached
                        size[k] = larger(half + (size[k] - 2 * half & reached), 1)
                    reach = smaller(8 * reach, {2**32})
                {_DROP_FINISHED}

            for w in range(here):
                at, chosen = w * width + step, place[8 * w]
                if chosen < 0:
                    nodes[at + 1], times[at + 1], events[at - w] = -1, times[at], -1
                else:
                    link = words[3 * chosen + 2]
                    nodes[at + 1], times[at + 1] = link >> 32, time[3 * chosen]
                    events[at - w] = link & 0xFFFFFFFF
                    fetch(spans, 2 * (link >> 32))
"""


@functools.cache
def _for_kind(source: str, kind: np.dtype) -> str:
    return f"Times = {'Float64s' if kind == FLOATS else 'Int64s'}\n{source}"


def _both_ends(events: Events) -> np.ndarray:
    """Source, target, source, target... A loop's second end is -1, since it is one way to go."""
    ends = np.empty(2 * len(events.ids), np.int32)
    ends[::2], ends[1::2] = events.src, np.where(events.src == events.dst, -1, events.dst)
    return ends


class Timelines:
    def __init__(self, alpha: float) -> None:
        self._alpha, self._seen, self._used = np.array([alpha]), Mark(), 0
        self._entries, self._spans = growing.zeros(np.int64, 3), growing.zeros(np.int64, 2)
        self._room, self._marks = growing.zeros(np.int64), growing.zeros(np.int32)

    def catch_up(self, log: EventLog) -> None:
        if self._seen == log.mark:
            return
        new, gone = log.inserted_since(self._seen), log.deleted_since(self._seen)
        if (new.time[1:] < new.time[:-1]).any():
            new = log.events(new.ids[np.argsort(new.time, kind="stable")])
        spans, _, marks = (x.reserve(log.vertices) for x in (self._spans, self._room, self._marks))
        ends, added = np.concatenate([_both_ends(new), _both_ends(gone)]), 2 * len(new.ids)
        vertices, _, group, _ = ranked(ends, marks)
        gains = np.bincount(group[:added] + 1, minlength=len(vertices) + 1)[1:]
        sizes = spans[vertices, _SIZE] + gains
        starts = self._starts(vertices, sizes)
        links = np.empty(added, np.int64)
        links[::2], links[1::2] = (
            end.astype(np.int64) << 32 | new.ids for end in (new.dst, new.src)
        )
        pool.call(
            _for_kind(_UPDATE, log.time.dtype), "update", len(vertices), added, len(ends) - added,
            self._alpha, spans, *[self._entries.array] * 3, log.alive, vertices, starts, sizes,
            group, np.concatenate([new.time, gone.time]).repeat(2), links,
            *np.empty((2, len(vertices)), np.int64),
        )  # fmt: skip
        self._seen = log.mark

    def _starts(self, vertices: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """Where each vertex has room for its size. One that outgrows its place moves to the end."""
        starts, room = self._spans.array[vertices, _START], self._room.array[vertices]
        moving = np.flatnonzero(sizes > room)
        room = np.maximum(sizes[moving], 2 * room[moving])
        starts[moving] = self._used + room.cumsum() - room
        self._room.array[vertices[moving]] = room
        self._used += int(room.sum())
        self._entries.reserve(self._used)
        return starts

    def walk(
        self, origins: np.ndarray, limits: np.ndarray, streams: np.ndarray, count: int, length: int
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Nodes, times and events. `limits` has the dtype of the log's times."""
        shape, walkers = (len(origins), count), len(origins) * count
        nodes = np.empty((*shape, length + 1), np.int32)
        times, events = np.empty(nodes.shape, limits.dtype), np.empty((*shape, length), np.int32)
        spans, scratch = self._spans.array, np.empty(thread_count() * _SCRATCH, np.int64)
        run_over(
            _for_kind(_WALK, limits.dtype), "walk", -(-walkers // _BLOCK), 8 * nodes.size, walkers,
            count, length, len(spans), self._alpha, spans, *[self._entries.array] * 3,
            *[scratch] * 3, origins, limits, streams, nodes, times, events,
        )  # fmt: skip
        return nodes, times, events
