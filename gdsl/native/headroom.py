"""Python's recursion limit and garbage collection threshold, raised while gdsl compiles."""

from __future__ import annotations

import contextlib
import gc
import sys
import threading
from collections.abc import Iterator

_DEPTH = 4000  # a call that is interpreted takes some twenty of Python's own
_ALLOCATIONS = 50_000  # between collections: compiling makes many objects, and little garbage
_lock = threading.RLock()
_found: list[tuple[int, int]] = []  # by each block that is open


@contextlib.contextmanager
def headroom() -> Iterator[None]:
    """Allow deep recursion, and collect garbage rarely. The last thread to leave restores both."""
    with _lock:
        depth, allocations = sys.getrecursionlimit(), gc.get_threshold()[0]
        _found.append((depth, allocations))
        sys.setrecursionlimit(max(depth, _DEPTH))
        gc.set_threshold(allocations and max(allocations, _ALLOCATIONS))
    try:
        yield
    finally:
        with _lock:
            depth, allocations = _found.pop()
            if not _found and sys.getrecursionlimit() == _DEPTH:
                sys.setrecursionlimit(depth)
            if not _found and gc.get_threshold()[0] == _ALLOCATIONS:
                gc.set_threshold(allocations)
