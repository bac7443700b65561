"""Each vertex's events in order of time, and the exact walks that search them.

Entry i holds `mass`, the log of the sum over j <= i of exp(alpha * (time[j] - time[i])). It is
made of differences, so it cannot overflow, and of no later entry, so the future cannot move a walk.
"""

from __future__ import annotations

import functools

import numpy as np

from gdsl.graph.routines import run_over
from gdsl.native import pool
from gdsl.temporal.hashing import mix, uniform
from gdsl.temporal.log import EventLog, Events, Mark, grown
from gdsl.temporal.ranking import ranked
from gdsl.temporal.times import FLOATS

_BLOCK = 128  # walkers that take each step together, so that their cache misses overlap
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

_WALK = f"""
fetch = prefetcher(8)

def walk(task: Int, worker: Int, blocks: Int, chunk: Int, walkers: Int, count: Int, length: Int,
         vertices: Int, alphas: Float64s, spans: Int64s, time: Times, mass: Float64s, words: Int64s,
         origins: Int32s, limits: Times, streams: Int64s, nodes: Int32s, times: Times,
         events: Int32s):
    alpha, width = alphas[0], length + 1
    for block in range(task * chunk, smaller(blocks, task * chunk + chunk)):
        first, end = block * {_BLOCK}, smaller(walkers, block * {_BLOCK} + {_BLOCK})
        query, number = first // count, first % count
        for w in range(first, end):
            nodes[w * width], times[w * width] = origins[query], limits[query]
            number += 1
            if number == count:
                query, number = query + 1, 0

        for step in range(length):
            previous = -1
            for w in range(first, end):
                v = nodes[w * width + step]
                if v != previous and 0 <= v < vertices:
                    start, size = spans[2 * v], spans[2 * v + 1]
                    for quarter in range(5):
                        fetch(words, 3 * start + (3 * size * quarter >> 2))
                previous = v

            query, number = first // count, first % count
            previous, previous_time, start, before = -1, limits[0], 0, 0
            for w in range(first, end):
                at = w * width + step
                v, now = nodes[at], times[at]
                if v != previous or now != previous_time:
                    previous, previous_time, before = v, now, 0
                    if 0 <= v < vertices and spans[2 * v + 1]:
                        start, size = spans[2 * v], spans[2 * v + 1]
                        while size > 1:
                            half = size >> 1
                            before += half & -(time[3 * (start + before + half)] < now)
                            size -= half
                        before += time[3 * (start + before)] < now
                if before == 0:
                    nodes[at + 1], times[at + 1], events[at - w] = -1, now, -1
                else:
                    chosen = start + before - 1
                    if before > 1:
                        {mix("bits", "streams[query]", "number * 4294967296 + step")}
                        share = {uniform("bits")}
                        if alpha == 0:
                            chosen = start + index(float64(share * before))
                        else:
                            # The first entry whose running sum reaches this share of the whole.
                            latest = time[3 * chosen]
                            goal = mass[3 * chosen + 1] + reference(log(float64(1 - share)))[0]
                            size = 16
                            while size < before:
                                i = 3 * (chosen - size)
                                if mass[i + 1] - alpha * (latest - time[i]) < goal:
                                    break
                                size *= 8
                            size = smaller(size, before)
                            while size > 1:
                                half = size >> 1
                                i = 3 * (chosen - half)
                                chosen -= half & -(mass[i + 1] - alpha * (latest - time[i]) >= goal)
                                size -= half
                    link = words[3 * chosen + 2]
                    nodes[at + 1], times[at + 1] = link >> 32, time[3 * chosen]
                    events[at - w] = link & 0xFFFFFFFF
                    fetch(spans, 2 * (link >> 32))
                number += 1
                if number == count:
                    query, number = query + 1, 0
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
        self._entries = np.zeros((1, 3), np.int64)
        self._spans = np.zeros((1, 2), np.int64)
        self._room, self._marks = np.zeros(1, np.int64), np.zeros(1, np.int32)

    def catch_up(self, log: EventLog) -> None:
        if self._seen == log.mark:
            return
        new, gone = log.inserted_since(self._seen), log.deleted_since(self._seen)
        if (new.time[1:] < new.time[:-1]).any():
            new = log.events(new.ids[np.argsort(new.time, kind="stable")])
        self._spans, self._room, self._marks = (
            grown(array, log.vertices) for array in (self._spans, self._room, self._marks)
        )
        ends, added = np.concatenate([_both_ends(new), _both_ends(gone)]), 2 * len(new.ids)
        vertices, _, group, _ = ranked(ends, self._marks)
        gains = np.bincount(group[:added] + 1, minlength=len(vertices) + 1)[1:]
        sizes = self._spans[vertices, _SIZE] + gains
        starts = self._starts(vertices, sizes)
        links = np.empty(added, np.int64)
        links[::2], links[1::2] = (
            end.astype(np.int64) << 32 | new.ids for end in (new.dst, new.src)
        )
        pool.call(
            _for_kind(_UPDATE, log.time.dtype), "update", len(vertices), added, len(ends) - added,
            self._alpha, self._spans, *[self._entries] * 3, log.alive, vertices, starts, sizes,
            group, np.concatenate([new.time, gone.time]).repeat(2), links,
            *np.empty((2, len(vertices)), np.int64),
        )  # fmt: skip
        self._seen = log.mark

    def _starts(self, vertices: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """Where each vertex has room for its size. One that outgrows its place moves to the end."""
        starts, room = self._spans[vertices, _START], self._room[vertices]
        moving = np.flatnonzero(sizes > room)
        room = np.maximum(sizes[moving], 2 * room[moving])
        starts[moving] = self._used + room.cumsum() - room
        self._room[vertices[moving]] = room
        self._used += int(room.sum())
        self._entries = grown(self._entries, self._used)
        return starts

    def walk(
        self, origins: np.ndarray, limits: np.ndarray, streams: np.ndarray, count: int, length: int
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Nodes, times and events. `limits` has the dtype of the log's times."""
        shape, walkers = (len(origins), count), len(origins) * count
        nodes = np.empty((*shape, length + 1), np.int32)
        times, events = np.empty(nodes.shape, limits.dtype), np.empty((*shape, length), np.int32)
        run_over(
            _for_kind(_WALK, limits.dtype), "walk", -(-walkers // _BLOCK), 8 * nodes.size, walkers,
            count, length, len(self._spans), self._alpha, self._spans, *[self._entries] * 3,
            origins, limits, streams, nodes, times, events,
        )  # fmt: skip
        return nodes, times, events
