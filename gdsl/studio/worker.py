"""The server's side of the child process, which runs all of the user's code."""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

_LONGEST_EVENT = 1 << 24
_KEPT_OUTPUT = 4000  # characters

Event = dict[str, Any]


class JobError(Exception):
    """`line` is the script's."""

    def __init__(self, message: str, line: int | None = None) -> None:
        super().__init__(message)
        self.message, self.line = message, line


class Worker:
    """One child, kept between jobs for its imports and its data. It runs one job at a time."""

    def __init__(self, folder: Path) -> None:
        """`folder` takes the child's temporary files, which it leaves behind when it is killed."""
        self._environment = os.environ | {"TMPDIR": str(folder)}
        self.output = ""  # the end of what the present job has printed
        self._process: asyncio.subprocess.Process | None = None
        self._lifeline = -1
        self._listeners: set[asyncio.Task[None]] = set()

    async def start(self) -> asyncio.subprocess.Process:
        if self._process and self._process.returncode is None:
            return self._process
        self.kill()
        theirs, self._lifeline = os.pipe()
        pipe = asyncio.subprocess.PIPE
        try:
            # -P: a `random.py` in the user's folder must not replace the library's.
            self._process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-u", "-m", "gdsl.studio.jobs", str(theirs)),
                stdin=pipe,
                stdout=pipe,
                stderr=pipe,
                limit=_LONGEST_EVENT,
                env=self._environment,
                pass_fds=[theirs],
                start_new_session=True,
            )
        finally:
            os.close(theirs)
        self._listeners.add(listener := asyncio.create_task(self._listen(self._process)))
        listener.add_done_callback(self._listeners.discard)
        return self._process

    def kill(self) -> None:
        """Ends the child and all that it started: its watchman does so once the lifeline closes."""
        if self._lifeline >= 0:
            os.close(self._lifeline)
        if self._process and self._process.returncode is None:
            with contextlib.suppress(OSError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process, self._lifeline = None, -1

    async def close(self) -> None:
        self.kill()
        if self._listeners:
            await asyncio.wait(self._listeners, timeout=2)

    async def run(self, job: dict[str, Any], heard: Callable[[Event], None]) -> Event:
        """Gives the job's result. Cancelling this kills the child."""
        self.output = ""
        try:
            process = await self.start()
            assert process.stdin and process.stdout
            process.stdin.write(json.dumps(job).encode() + b"\n")
            while (line := await process.stdout.readline()).endswith(b"\n"):
                event = json.loads(line)
                if "result" in event or "error" in event:
                    break
                heard(event)
            else:
                raise JobError(_cause_of_death(await process.wait()))
        except BaseException:
            self.kill()
            raise
        if "error" in event:
            raise JobError(event["error"], event["line"])
        return dict(event["result"])

    async def _listen(self, process: asyncio.subprocess.Process) -> None:
        assert process.stderr
        while printed := await process.stderr.read(2 * _LONGEST_EVENT):
            self.output = (self.output + printed.decode(errors="replace"))[-_KEPT_OUTPUT:]
            await asyncio.sleep(0.02)  # endless printing must not keep the server busy
        await process.wait()


def _cause_of_death(status: int) -> str:
    cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
    return f"The process that runs your code ended ({cause}). The next job starts a new one."
