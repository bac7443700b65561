"""Constant edge arrays in the order of a pass, so that its kernel reads them front to back."""

from __future__ import annotations

import weakref
from typing import Any

import numpy as np


class SortedCopies:
    """Each is made once, and kept for as long as its array lives."""

    def __init__(self, order: np.ndarray, edges: int) -> None:
        self._order = order[:edges]
        self._copies: dict[int, tuple[Any, np.ndarray | None]] = {}

    def of(self, array: np.ndarray) -> np.ndarray:
        if (key := id(array)) not in self._copies:
            me, order = weakref.ref(self), self._order
            watcher = weakref.ref(array, lambda _: (x := me()) and x._copies.pop(key, None))
            is_sorted = len(order) == len(array) and (order[1:] > order[:-1]).all()
            self._copies[key] = watcher, None if is_sorted else np.take(array, order, axis=0)
        copy = self._copies[key][1]
        return array if copy is None else copy
