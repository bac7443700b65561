"""The global random state: the counter for dropout keys, and the generator of initial weights."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

from gdsl.errors import DataError, DataTypeError


class _Randomness:
    """Each dropout that runs takes the next key, whether it is compiled or not."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.restart(int.from_bytes(os.urandom(8), "little"))

    def restart(self, seed: int) -> None:
        self.generator = np.random.default_rng(seed)  # for initial weights
        self._origin, self._counter = _scrambled(seed), 0

    def take(self, count: int) -> list[int]:
        with self.lock:
            first = self._counter
            self._counter += count
        return [_scrambled(self._origin + first + i) - 2**63 for i in range(count)]

    @contextlib.contextmanager
    def rewound(self) -> Iterator[None]:
        """The keys that the block takes are taken again after it."""
        counter = self._counter
        try:
            yield
        finally:
            self._counter = counter

    def state(self) -> dict[str, Any]:
        """As JSON, for a checkpoint."""
        weights = self.generator.bit_generator.state
        return {"origin": self._origin, "counter": self._counter, "weights": weights}

    def restore(self, state: dict[str, Any]) -> None:
        self._origin, self._counter = state["origin"], state["counter"]
        self.generator.bit_generator.state = state["weights"]

    def give_back(self, count: int) -> None:
        with self.lock:
            self._counter -= count


def _scrambled(x: int) -> int:
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        x = (x ^ (x >> shift)) * factor % 2**64
    return x


randomness = _Randomness()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: setattr(randomness, "lock", threading.Lock()))


def seed(n: int) -> None:
    """Make the initial weights and the dropout masks that follow repeatable."""
    randomness.restart(checked_seed(n))


def checked_seed(n: Any) -> int:
    if isinstance(n, bool) or not isinstance(n, int | np.integer):
        raise DataTypeError(f"The seed must be a whole number, but it is {n!r}.")
    if n < 0:
        raise DataError(f"The seed is {n}, but it cannot be negative.")
    return int(n)
