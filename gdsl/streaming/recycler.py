"""A host memory pool reused across steps, since page faults cost more than the kernels' writes."""

from __future__ import annotations

import bisect
import collections
import threading
import weakref
from collections.abc import Callable

import numpy as np

from gdsl.passes.memory import ALIGNMENT

Span = tuple[int, int]


class Recycler:
    """Lends the first free range of one block, until the last view of that range dies.

    A range past the block's end is new memory instead. `grow` then makes room for it, up to `most`
    bytes, so a call that repeats the one before allocates nothing.
    """

    def __init__(self, allocate: Callable[[int], np.ndarray], most: float) -> None:
        self._allocate, self._most, self._lock = allocate, most, threading.Lock()
        self._block, self._reach = np.empty(0, np.uint8), 0
        self._lent: list[Span] = []
        self._returned: collections.deque[Span] = collections.deque()  # by any thread, at any time

    def take(self, size: int) -> np.ndarray:
        with self._lock:
            while self._returned:
                self._lent.remove(self._returned.pop())
            start = 0
            for low, high in self._lent:
                if low - start >= size:
                    break
                start = high
            end = start + -(-size // ALIGNMENT) * ALIGNMENT
            fits = end <= len(self._block)
            memory = self._block[start : start + size] if fits else self._allocate(size)
            # Through a memoryview, so that NumPy makes this the base of every later view.
            loan = np.frombuffer(memory.data, np.uint8)
            bisect.insort(self._lent, (start, end))
            weakref.finalize(loan, self._returned.append, (start, end)).atexit = False
            self._reach = max(self._reach, end if end <= self._most else 0)
        return loan

    def grow(self, least: int = 0) -> None:
        with self._lock:
            self._reach = max(self._reach, least)
            if self._reach > len(self._block):
                self._block = np.empty(0, np.uint8)
                self._lent, self._returned = [], collections.deque()
                self._block = self._allocate(self._reach)


_in_use: weakref.WeakValueDictionary[object, Recycler] = weakref.WeakValueDictionary()


def recycler_for(allocate: Callable[[int], np.ndarray], most: float) -> Recycler:
    """Programs take turns, as training and evaluation do, so they share one."""
    return _in_use.setdefault((allocate, most), Recycler(allocate, most))
