"""A line on the terminal that says what a long compile is doing."""

from __future__ import annotations

import contextlib
import math
import sys
import threading
import time
from collections.abc import Callable, Iterator

QUIET_SECONDS = 2.0
_PAUSE_SECONDS = 0.5  # a step that begins this soon after the last is part of the same wait
_wait = threading.local()


@contextlib.contextmanager
def shown(text: str) -> Iterator[Callable[[str], None]]:
    """Yields a function that changes the text. The line is erased at the end."""
    stream, texts, ended = sys.stderr, [text], threading.Event()
    if getattr(_wait, "is_shown", False) or not (stream and stream.isatty()):
        yield texts.append
        return
    if time.monotonic() - getattr(_wait, "paused", -math.inf) > _PAUSE_SECONDS:
        _wait.began = time.monotonic()

    def show(began: float) -> None:
        width = 0
        while not ended.wait(max(began + QUIET_SECONDS - time.monotonic(), 0.1)):
            line = f"gdsl: {texts[-1]} ({time.monotonic() - began:.0f} s)"
            print(f"\r{line:{width}}", end="", file=stream, flush=True)
            width = max(width, len(line))
        if width:
            print(f"\r{'':{width}}\r", end="", file=stream, flush=True)

    thread = threading.Thread(target=show, args=(_wait.began,), daemon=True)
    try:
        _wait.is_shown = True
        thread.start()
        yield texts.append
    finally:
        ended.set()
        _wait.is_shown, _wait.paused = False, time.monotonic()
        if thread.is_alive():
            thread.join()
