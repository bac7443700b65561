"""Running a fixed kernel's tasks on the pool's threads."""

from __future__ import annotations

import functools

import numpy as np

from gdsl.native import library, pool
from gdsl.native.host import thread_count

_TASK_WORK = 1 << 15  # elements that repay waking a thread


def chunk_of(items: int, work: int) -> int:
    """The items of one task."""
    return max(1, items * _TASK_WORK // max(work, 1))


def run_over(source: str, name: str, items: int, work: int, *arguments: np.ndarray | int) -> None:
    """Share `items` among tasks. `work` is how many elements they touch in all.

    The kernel's parameters are `task, worker, items, chunk` and then `arguments`. What it writes
    for an item must not depend on the task that holds it.
    """
    if not items:  # a job needs at least one thread
        return
    chunk = chunk_of(items, work)
    tasks = -(-items // chunk)
    if tasks == 1:
        pool.call(source, name, items, chunk, *arguments)
        return
    words = [pool.address(a) if isinstance(a, np.ndarray) else a for a in arguments]
    table = np.array([tasks, items, chunk, *words], dtype=np.int64)
    _job(source, name, len(table)).run(table, min(tasks, thread_count()))


@functools.cache
def _job(source: str, name: str, words: int) -> pool.Job:
    return pool.Job([pool.Launch(library.load(source, name), range(1, words), 0)])
