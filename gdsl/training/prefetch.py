"""Preparing the next batch while this one trains."""

from __future__ import annotations

import contextvars
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def one_ahead(make: Callable[[T], R], items: Sequence[T]) -> Iterator[tuple[T, Future[R]]]:
    """Each item with `make(item)`, which another thread begins when the item before is given.

    `make` must depend on its item alone. Then the timing changes no result.
    """
    context = contextvars.copy_context()  # for the device
    with ThreadPoolExecutor(1, "gdsl-batches") as thread:
        futures = (thread.submit(context.run, make, item) for item in items)
        present = next(futures, None)
        for item in items:
            following = next(futures, None)
            assert present is not None
            yield item, present
            present = following
