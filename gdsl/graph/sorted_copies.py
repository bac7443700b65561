"""Copies of constant edge arrays in traversal order, so that kernels read them sequentially."""

from __future__ import annotations

import numpy as np

from gdsl.native.identity import IdentityCache


class SortedCopies:
    """Each is made once, and kept for as long as its array lives."""

    def __init__(self, order: np.ndarray, edges: int) -> None:
        self._order = order[:edges]
        self._copies: IdentityCache[np.ndarray | None] = IdentityCache()

    def of(self, array: np.ndarray) -> np.ndarray:
        if (key := id(array)) not in self._copies:
            order = self._order
            is_sorted = len(order) == len(array) and (order[1:] > order[:-1]).all()
            self._copies.keep(array, None if is_sorted else np.take(array, order, axis=0))
        copy = self._copies[key]
        return array if copy is None else copy
