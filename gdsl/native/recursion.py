"""Room for deep recursion while a function is compiled, which is given back afterwards."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Iterator

_LIMIT = 4000  # a call that is interpreted takes some twenty of Python's own
_lock = threading.RLock()
_users: list[int] = []  # the limit that each found


@contextlib.contextmanager
def deep_recursion() -> Iterator[None]:
    """The limit belongs to the process, so the last thread to leave restores it."""
    with _lock:
        _users.append(sys.getrecursionlimit())
        sys.setrecursionlimit(max(_users[-1], _LIMIT))
    try:
        yield
    finally:
        with _lock:
            found = _users.pop()
            if not _users and sys.getrecursionlimit() == _LIMIT:
                sys.setrecursionlimit(found)
