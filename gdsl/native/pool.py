"""The launcher and its thread pool.

A job is a list of kernel launches. Each thread that joins it takes tasks from the first launch
until none is left, waits for the other threads to finish theirs, and goes on to the next launch. So
a whole training step is one native call. The calling thread can finish a job alone, so it does no
harm if a helper thread starts late or is lost in a `fork`. Callers share only the queue, so any
number of Python threads may run jobs at once.

Python handles signals only between native calls. So during a long job the launcher returns to
Python now and then, between two tasks, and its next call resumes from the job's counters.
"""

from __future__ import annotations

import contextlib
import contextvars
import ctypes
import functools
import itertools
import os
import queue
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gdsl.native import library

_LAUNCHER = """
def launcher(address: Int, worker: Int, job: Int64s) -> Int:
    count, words, shared = job[0], job[1], words_at(address)
    counters = shifted(shared, words)
    stopped = 16 * count
    table = shifted(counters, stopped + 8 + worker * words)
    for slot in range(words):
        table[slot] = shared[slot]
    latest, ticket, first = words_at(job[2]), counters[stopped + 1], 0
    if ticket and worker == 0:
        latest[0] = ticket
    patience, started = counters[stopped + 2] if worker == 0 else 0, 0
    while first < count:
        head = shifted(job, 8 + 8 * first)
        tasks, last, tiles = table[head[4]], first + head[5], shifted(job, head[6])
        taken, done = 16 * first, 16 * first + 8
        # A launch of one task stays on the calling thread, whose cache holds its inputs.
        task = atomic_add(counters, taken, 1) if tasks > 1 or worker == 0 else tasks
        while task < tasks:
            for i in range(0, head[7], 2):
                table[tiles[i]] = shared[tiles[i]] + (worker - task) * table[tiles[i + 1]]
            for position in range(first, last):
                launch = shifted(job, 8 + 8 * position)
                if atomic_load(counters, stopped):
                    break
                if call_kernel(launch[0], task, worker, shifted(job, launch[1]), table):
                    if launch[2]:
                        call_kernel(launch[2], task, worker, shifted(job, launch[3]), table)
                    else:
                        counters[stopped] = position + 1
            atomic_add(counters, done, 1)
            # Never among launches of one task, so that states are written all or not at all.
            if patience and tasks > 1 and not atomic_load(counters, stopped):
                now = microseconds()
                started = started if started else now
                if not 0 <= now - started < patience:
                    return 1
            task = atomic_add(counters, taken, 1)
        spins = 0
        while atomic_load(counters, done) < tasks:
            spins += 1
            if spins > 2000:
                give_way()
        first = last
    # Waking takes longer than a small job, so a helper waits here for the next one to begin.
    for spins in range(job[3] if ticket and worker else 0):
        if atomic_load(latest, 0) > ticket:
            break
        give_way()
    return 0
"""
_COUNTERS = 16  # two for each launch, on cache lines of their own
_FIELDS = 8  # of the job's header, and of each launch
_EXACT_ENTRY = 2
_LINGERING_SPINS = 1000  # a fraction of a millisecond
_PATIENCE = 100_000  # microseconds before the caller looks for signals
_ABANDONED = -1
_tickets, _latest_ticket = itertools.count(1), np.zeros(1, np.int64)  # of the jobs that are shared
_ENTRY = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * 4)
_IN_ORDER = np.arange(64, dtype=np.int64)
_word_at = ctypes.c_int64.from_address
DATA_FIELD = object.__basicsize__  # NumPy's ABI fixes an array's data pointer as its first field

# Another library's threads, used in place of the helpers, since they spin on the same cores.
# `team(entry, first, slots, table, threads)` calls `entry(first, worker, slots, table)` once for
# worker 0 and at most once for each other worker below `threads`, and waits for them all.
team = contextvars.ContextVar[Callable[[int, int, int, int, int], None] | None](
    "team", default=None
)


class ExactForm(NamedTuple):
    """The kernel that redoes a task whose first kernel returned 1. It is compiled on demand."""

    load: Callable[[], int]
    slots: Sequence[int]


class Launch(NamedTuple):
    """One kernel's tasks.

    With `follows`, each task runs right after the same task of the previous launch, on the same
    thread.

    The first launch of such a chain may have `tiles`: pairs of slots, one for a buffer and one for
    the number of bytes that a task uses of it. Each worker then holds only one task's rows of that
    buffer, so they stay in its cache.
    """

    entry: int
    slots: Sequence[int]  # where the table holds each argument
    tasks: int  # where the table holds the number of tasks
    exact: ExactForm | None = None
    follows: bool = False
    tiles: Sequence[tuple[int, int]] = ()


class PythonKernel:
    """A function of `(task, worker, slots, table)` that a launch can call while this is alive."""

    def __init__(self, function: Callable[..., int]) -> None:
        self._callback = _ENTRY(function)
        self.entry: Any = ctypes.cast(self._callback, ctypes.c_void_p).value


def address(array: np.ndarray) -> int:
    if not isinstance(array, np.ndarray):
        raise TypeError(f"only an array has an address, not {array!r}")
    return _word_at(id(array) + DATA_FIELD).value  # `array.ctypes` takes ten times as long


_IN_ORDER_ADDRESS = address(_IN_ORDER)


class Routine:
    """A kernel bound to one array, which it keeps alive. A call passes two integers."""

    def __init__(self, source: str, name: str, array: np.ndarray) -> None:
        self.array, self._argument = array, np.array([address(array)])
        self.entry, self.function = library.load(source, name), _routine(source, name)
        self.arguments = _IN_ORDER_ADDRESS, address(self._argument)

    def __call__(self, first: int, second: int) -> int:
        return self.function(first, second, _IN_ORDER_ADDRESS, self.arguments[1])


class Job:
    """Launches that run in order, with their arguments in a table of addresses and sizes.

    Ctrl-C abandons an `interruptible` job. So only its last launches, which have one task each, may
    write to lasting state. Any other job is finished before Ctrl-C takes effect.
    """

    def __init__(self, launches: Sequence[Launch], interruptible: bool = False) -> None:
        self._interruptible = interruptible
        self._launches, self._count, self._words = launches, len(launches), 0
        lists: list[int] = []

        def listed(slots: Iterable[int]) -> int:
            start = len(lists)
            lists.extend(slots)
            return _FIELDS * (1 + len(launches)) + start

        heads: list[int] = []
        for position, launch in enumerate(launches):
            chain = 1 + len(list(itertools.takewhile(_follows, launches[position + 1 :])))
            heads += [launch.entry, listed(launch.slots)]
            heads += [0, listed(launch.exact.slots if launch.exact else ())]
            heads += [launch.tasks, chain]
            heads += [listed(itertools.chain(*launch.tiles)), 2 * len(launch.tiles)]
        header = [len(launches), 0, address(_latest_ticket), _LINGERING_SPINS, 0, 0, 0, 0]
        self._job = np.array([*header, *heads, *lists], dtype=np.int64)
        self._launcher = Routine(_LAUNCHER, "launcher", self._job)

    def run(self, slots: np.ndarray, threads: int) -> None:
        table = self.table(len(slots), threads)
        table[: len(slots)] = slots
        self.run_on(table, threads)

    def table(self, words: int, threads: int) -> np.ndarray:
        """Zeros for `words` argument slots, the counters, and each worker's copy of the slots."""
        if words != self._words:
            self._words = self._job[1] = words
        stopped = words + _COUNTERS * self._count
        return np.zeros(stopped + _FIELDS + (threads or 1) * words, np.int64)

    def run_on(self, table: np.ndarray, threads: int) -> None:
        """Each run needs a new table, since a late helper thread may still read the last one."""
        stopped = self._words + _COUNTERS * self._count
        if threads > 1 and (borrowed := team.get()):
            borrowed(self._launcher.entry, address(table), *self._launcher.arguments, threads)
        else:
            self._lead(table, stopped, threads)
        if position := table.item(stopped):
            # No later launch has run, so nothing is lost by starting again.
            exact = self._launches[position - 1].exact
            self._job[_FIELDS * position + _EXACT_ENTRY] = exact.load()
            self.run(table[: self._words], threads)

    def _lead(self, table: np.ndarray, stopped: int, threads: int) -> None:
        launch, at, (slots, job) = self._launcher.function, address(table), self._launcher.arguments
        if self._interruptible:
            table[stopped + 2] = _PATIENCE
        try:
            if threads > 1:
                table[stopped + 1] = next(_tickets)
                _helpers.ask(functools.partial(self._join, table), threads - 1)
            while launch(at, 0, slots, job):
                pass
        except BaseException:
            # Helpers wait for this thread, and write to its memory. No Python function is called
            # before they are done, since that is where a second Ctrl-C could strike.
            if self._interruptible:
                table[stopped] = _ABANDONED
            launch(at, 0, slots, job)
            raise

    def _join(self, table: np.ndarray, worker: int) -> None:
        # Holding `self` and `table` keeps all that a late helper reads alive.
        self._launcher(address(table), worker)


def _follows(launch: Launch) -> bool:
    return launch.follows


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
