"""The communicator of a distributed call: point-to-point and collective operations."""

from __future__ import annotations

import contextvars
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np


class Ranks:
    """The communicator of a single process. `distributed.mpi.MpiRanks` implements it over MPI."""

    rank, size = 0, 1
    takes_device_memory = False  # in `exchange`

    def exchange(
        self, shift: int, sent: Sequence[Any], received: Sequence[Any]
    ) -> Callable[[], None]:
        """Start to send to the rank `shift` before this one, and to hear from the one as far after.

        The result waits for both.
        """
        for source, target in zip(sent, received, strict=True):
            target[...] = source
        return lambda: None

    def summed(self, arrays: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        return arrays

    def gathered(self, value: Any, is_large: bool = False) -> list[Any]:
        """Every rank's value, in order. A value that may reach 2 GB `is_large`, on all ranks."""
        return [value]

    def require_same(self, facts: Sequence[tuple[str, Any]]) -> None:
        """Raise on every rank, and name the first of these in which they differ."""


ALONE = Ranks()
current_ranks = contextvars.ContextVar("ranks", default=ALONE)
