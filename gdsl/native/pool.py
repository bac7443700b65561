"""The launcher, and the threads that help it.

A job is a list of launches. Every thread that joins it takes tasks from the first launch until none
is left, waits for the others to finish theirs, and goes on to the next, so a whole training step is
one native call. No thread is needed: a late one finds the work done, and one lost to `fork` is not
missed. Callers share nothing but the queue, so any number of Python threads may run jobs at once.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import queue
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gdsl.native import library

_LAUNCHER = """
def launcher(count: Int, worker: Int, launches: Int64s, table: Int64s, counters: Int64s):
    for launch in range(count):
        entry, slots = launches[3 * launch], shifted(launches, launches[3 * launch + 1])
        tasks = table[launches[3 * launch + 2]]
        taken, done = 16 * launch, 16 * launch + 8
        # A launch of one task stays on the calling thread, whose cache holds its inputs.
        if tasks > 1 or worker == 0:
            task = atomic_add(counters, taken, 1)
            while task < tasks:
                call_address(entry, task, worker if tasks > 1 else 0, slots, table)
                atomic_add(counters, done, 1)
                task = atomic_add(counters, taken, 1)
        spins = 0
        while atomic_load(counters, done) < tasks:
            spins += 1
            if spins > 2000:
                give_way()
"""
_COUNTERS = 16  # two for each launch, on cache lines of their own
_ENTRY = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)
_IN_ORDER = np.arange(64, dtype=np.int64)


class Launch(NamedTuple):
    entry: int
    slots: Sequence[int]  # where the table holds each argument
    tasks: int  # where the table holds the number of tasks


def address(array: np.ndarray) -> int:
    try:
        return ctypes.addressof(ctypes.c_char.from_buffer(array.data))
    except (TypeError, ValueError):  # read-only or empty
        return array.ctypes.data


_IN_ORDER_ADDRESS = address(_IN_ORDER)


class Job:
    """Launches that run in order, on a table of addresses and sizes."""

    def __init__(self, launches: Sequence[Launch]) -> None:
        heads: list[int] = []
        tails: list[int] = []
        for launch in launches:
            heads += [launch.entry, 3 * len(launches) + len(tails), launch.tasks]
            tails += launch.slots
        self._launches = np.array([*heads, *tails, 0], dtype=np.int64)
        self._address, self._count = address(self._launches), len(launches)
        self._launcher = _routine(_LAUNCHER, "launcher")

    def run(self, slots: np.ndarray, threads: int) -> None:
        # The launcher's own arguments and counters lie behind a private copy of the slots.
        end = len(slots)
        table = np.zeros(end + 3 + _COUNTERS * self._count, dtype=np.int64)
        first = address(table)
        table[:end], table[end : end + 3] = slots, (self._address, first, first + 8 * (end + 3))
        join = functools.partial(self._join, table, first + 8 * end)
        try:
            if threads > 1:
                _helpers.ask(join, threads - 1)
        finally:  # even on Ctrl-C: helpers wait for this thread, and write to its memory
            join(0)

    def _join(self, table: np.ndarray, arguments: int, worker: int) -> None:
        # Holding `self` and `table` keeps all that a late helper reads alive.
        self._launcher(self._count, worker, _IN_ORDER_ADDRESS, arguments)


@functools.cache
def _routine(source: str, name: str) -> Any:
    return _ENTRY(library.load(source, name))


def call(source: str, name: str, *arguments: np.ndarray | int) -> None:
    """Run a kernel once, on this thread."""
    words = [address(a) if isinstance(a, np.ndarray) else a for a in arguments]
    table = np.array(words, dtype=np.int64)
    _routine(source, name)(0, 0, _IN_ORDER_ADDRESS, address(table))


class _Helpers:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._requests: queue.SimpleQueue[tuple[Callable[[int], None], int]] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._started = 0

    def ask(self, join: Callable[[int], None], count: int) -> None:
        if self._started < count:
            # Where the system allows no more threads, those that exist do the work.
            with self._lock, contextlib.suppress(RuntimeError):
                while self._started < count:
                    threading.Thread(target=self._serve, name="gdsl", daemon=True).start()
                    self._started += 1
        for worker in range(1, min(count, self._started) + 1):
            self._requests.put((join, worker))

    def _serve(self) -> None:
        while True:
            join, worker = self._requests.get()
            join(worker)
            del join


_helpers = _Helpers()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_helpers.reset)
