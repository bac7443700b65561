"""Compiling many kernels on all cores.

Numba holds the GIL, so the work is shared with child processes. They only write to the disk cache,
starting from the longest kernel, while this process loads kernels starting from the shortest. If a
child fails or is slow, this process compiles what is missing.
"""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping

from gdsl.native import library, progress
from gdsl.native.host import thread_count

LINES_FOR_A_PROCESS = 500  # of source, which take longer to compile than a process to start
_MOST_PROCESSES = 15


def load_all(names: Mapping[str, str]) -> None:
    """Compile and load the kernels in `names`, which maps each one's source to its name."""
    missing = sorted((source for source in names if not library.is_compiled(source)), key=len)
    lines = sum(source.count("\n") for source in missing)
    count = min(thread_count() - 1, lines // LINES_FOR_A_PROCESS, _MOST_PROCESSES)
    if not sys.executable or getattr(sys, "frozen", False):  # it would not start Python
        count = 0
    with contextlib.ExitStack() as others, progress.shown("compiling kernels") as say:
        for first in range(count):
            with contextlib.suppress(OSError):  # where no process can start, this one does it all
                others.enter_context(_helping([(x, names[x]) for x in missing[::-1][first::count]]))
        for done, source in enumerate(missing, 1):
            say(f"compiling kernel {done} of {len(missing)}")
            library.load(source, names[source])


@contextlib.contextmanager
def _helping(kernels: list[tuple[str, str]]) -> Iterator[None]:
    script = f"import sys; sys.path[:] = {sys.path!r}; from {__name__} import _help; _help()"
    with tempfile.TemporaryFile("w+") as work:
        json.dump([os.getpid(), kernels], work)
        work.seek(0)
        process = subprocess.Popen(
            [sys.executable, "-c", script], stdin=work, stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )  # fmt: skip
    try:
        yield
    finally:
        process.kill()
        process.wait()


def _help() -> None:
    parent, kernels = json.load(sys.stdin)
    for source, name in kernels:
        if os.name != "posix" or os.getppid() == parent:
            library.object_code(source, name)
