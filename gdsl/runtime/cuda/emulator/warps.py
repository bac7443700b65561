"""The threads of a launch, and what they do together: shuffles and barriers.

A thread is a number: its block's index times `stride`, plus its index in the block. The stride is
a whole number of warps, so `thread >> 5` is its warp and `thread & 31` its lane.
"""

from __future__ import annotations

import numpy as np

from gdsl.runtime.cuda.emulator.faults import Fault

Array = np.ndarray


def spread(value: Array, threads: Array) -> Array:
    """One element for each thread. A value that all of them share is kept as a single element."""
    return value if len(value) == len(threads) else value.repeat(len(threads))


class Warps:
    """The blocks that run side by side: `count` of them, from block `first` on.

    Methods take threads counted from the first of those blocks, except where they say otherwise.
    """

    def __init__(self, first: int, count: int, block_size: int) -> None:
        self.stride = -(-block_size // 32) * 32
        self.origin = first * self.stride
        self.threads = (np.arange(count)[:, None] * self.stride + np.arange(block_size)).ravel()
        self.clock = 1  # counts barriers
        self._running = np.zeros(count * self.stride // 32, np.int64)  # a mask for each warp
        np.add.at(self._running, self.threads >> 5, 1 << (self.threads & 31))
        self._block_barrier = np.zeros(count, np.int64)
        self._lane_barrier: Array | None = None  # when each thread last met each lane of its warp
        self._position = np.zeros(count * self.stride, np.intp)
        self._checked: tuple[Array, Array, Array] | None = None

    def describe(self, thread: int) -> str:
        """Name a thread that is counted from the start of the grid."""
        return f"thread {thread % self.stride} of block {thread // self.stride}"

    def exit(self, threads: Array) -> None:
        np.subtract.at(self._running, threads >> 5, 1 << (threads & 31))

    def is_ordered(self, earlier: Array, time: Array, later: Array) -> Array:
        """Whether each pair of threads, counted from the grid's start, has met since `time`."""
        here = later - self.origin
        same_block = earlier // self.stride == later // self.stride
        met = same_block & (self._block_barrier[here // self.stride] > time)
        if self._lane_barrier is not None:
            met |= (earlier >> 5 == later >> 5) & (self._lane_barrier[here, earlier & 31] > time)
        return met

    def sync_block(self, threads: Array) -> None:
        blocks = len(self._block_barrier)
        arrived = np.bincount(threads // self.stride, minlength=blocks)
        running = np.bitwise_count(self._running).reshape(blocks, -1).sum(axis=1)
        short = (arrived > 0) & (arrived != running)
        if short.any():
            block = int(short.argmax())
            raise Fault(
                f"Divergent barrier: only {arrived[block]} of the {running[block]} running threads "
                f"of block {self.origin // self.stride + block} reach it."
            )
        self.clock += 1
        self._block_barrier[arrived > 0] = self.clock

    def sync_warp(self, threads: Array, mask: Array) -> None:
        self._meet(threads, mask)
        if self._lane_barrier is None:
            self._lane_barrier = np.zeros((len(self._position), 32), np.int32)
        self.clock += 1
        named = (mask[:, None] >> np.arange(32, dtype=np.uint32)) & 1
        self._lane_barrier[threads] = np.where(named, self.clock, self._lane_barrier[threads])

    def shuffle(
        self, mode: str, threads: Array, value: Array, step: Array, bounds: Array, mask: Array
    ) -> tuple[Array, Array]:
        """Each thread's new value, and whether its source lane was in range."""
        present = self._meet(threads, mask)
        lane, step, segment = threads & 31, step & 31, (bounds >> 8) & 31
        limit = (lane & segment) | (bounds & 31 & ~segment)
        source = (lane & segment) | (step & ~segment) if mode == "idx" else lane ^ step
        in_range = source <= limit
        source = np.where(in_range, source, lane)
        takes_part = (present >> source) & 1
        if not takes_part.all():
            k = takes_part.argmin()
            problem = f"reads lane {source[k]}, which is outside it or has exited"
            raise self._wrong_mask(threads, mask, k, problem)
        return spread(value, threads)[self._position[threads - lane + source]], in_range

    def _meet(self, threads: Array, mask: Array) -> Array:
        """Check that the running lanes of each mask are all here, and return those lanes."""
        # A reduction shuffles many times with the same threads and masks.
        if self._checked and self._checked[0] is threads and np.array_equal(self._checked[1], mask):
            return self._checked[2]
        warp, bit = threads >> 5, 1 << (threads & 31)
        named = mask & bit
        if not named.all():
            raise self._wrong_mask(threads, mask, named.argmin(), "is not in it")
        present = _union((warp << 32) | mask, bit)
        missing = mask & self._running[warp] & ~present
        if missing.any():
            k = np.flatnonzero(missing)[0]
            problem = f"waits for lanes {missing[k]:#010x}, which are not here with that mask"
            raise self._wrong_mask(threads, mask, k, problem)
        self._position[threads] = np.arange(len(threads))
        self._checked = threads, mask, present
        return present

    def _wrong_mask(self, threads: Array, mask: Array, k: np.integer, problem: str) -> Fault:
        who = self.describe(self.origin + threads[k])
        return Fault(f"Wrong mask {spread(mask, threads)[k]:#010x}: {who} {problem}.")


def _union(keys: Array, bits: Array) -> Array:
    """For each element, the union of the bits of all elements with its key."""
    order = np.argsort(keys, kind="stable")
    ordered = keys[order]
    first = np.concatenate(([True], ordered[1:] != ordered[:-1]))
    union = np.empty_like(bits)
    union[order] = np.bitwise_or.reduceat(bits[order], np.flatnonzero(first))[first.cumsum() - 1]
    return union
