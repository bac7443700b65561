from __future__ import annotations

import gc
import json
import os
import signal
import sys
from typing import Any


def _leave_watchman(lifeline: int) -> None:
    """Kill this process group when the server's end of the pipe closes, however the server died.

    A thread would not do: the user's code may hold the interpreter's lock for ever.
    """
    if os.fork() == 0:
        os.closerange(0, 3)
        os.read(lifeline, 1)
        os.killpg(0, signal.SIGKILL)
    os.close(lifeline)


def main() -> None:
    _leave_watchman(int(sys.argv[1]))
    requests, events = open(os.dup(0), "rb"), open(os.dup(1), "w", buffering=1)  # noqa: SIM115
    # The user's `input` and `print` must not touch the messages.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    gc.set_threshold(50_000)  # importing and tracing make many objects, and little garbage
    from gdsl.studio.jobs.running import answer

    def emit(**event: Any) -> None:
        events.write(json.dumps(event) + "\n")

    for request in requests:
        emit(**answer(json.loads(request), emit))


if __name__ == "__main__":
    main()
