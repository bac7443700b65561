"""How every benchmark takes times, runs a worker process and prints a table."""

from __future__ import annotations

import contextlib
import json
import os
import platform
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from gdsl.errors import Error
from gdsl.native import host

T = TypeVar("T")
Row = dict[str, Any]

# Without this, PyTorch spends much of an epoch on faulting in pages that it has just freed.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}
_SLOW_SECONDS = 4.0  # past this for each form, two rounds will do


def keep_freed_memory() -> None:
    """For a script that runs its peers in its own process: start again with those settings."""
    if not KEEP_FREED_MEMORY.items() <= os.environ.items():
        os.execve(sys.executable, sys.orig_argv, os.environ | KEEP_FREED_MEMORY)


def timed(call: Callable[..., T], *args: Any, **keywords: Any) -> tuple[float, T]:
    started, result = time.perf_counter(), call(*args, **keywords)
    return time.perf_counter() - started, result


def median_seconds(
    forms: Mapping[T, Callable[[], Any]], seconds: float = 0.5, *, rounds: int = 5
) -> dict[T, float]:
    """The forms take turns, so that a change in the machine's speed falls on all alike."""
    taken: list[list[float]] = []
    spent = 0.0
    while spent < seconds or len(taken) < (rounds if spent < _SLOW_SECONDS else min(rounds, 2)):
        taken.append([timed(call)[0] for call in forms.values()])
        spent += statistics.fmean(taken[-1])
    return dict(zip(forms, map(statistics.median, zip(*taken))))


def peak_bytes() -> int:
    """The most resident memory of this process, libraries included."""
    status = Path("/proc/self/status")
    if status.exists():  # on Linux, `ru_maxrss` starts from the parent's peak
        return 1024 * int(status.read_text().partition("VmHWM:")[2].split()[0])
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def send(result: Any) -> None:
    """From a worker to the process that runs it."""
    print(json.dumps({"result": result}), flush=True)


def run(
    arguments: Sequence[Any],
    settings: Mapping[str, str] | None = None,
    threads: int | None = None,
    keep_freed_memory: bool = True,
    timeout: float | None = None,
    launcher: Sequence[str] = (sys.executable,),
) -> tuple[list[Any], str]:
    """What a Python process sends, and why it failed, if it did."""
    env = {name: value for name, value in os.environ.items() if "MALLOC_" not in name}
    env |= {f"{x}_NUM_THREADS": str(threads or host.thread_count()) for x in ("GDSL", "OMP", "MKL")}
    env |= {**(KEEP_FREED_MEMORY if keep_freed_memory else {}), **(settings or {})}
    command, pipe = [*launcher, *map(str, arguments)], subprocess.PIPE
    with subprocess.Popen(
        command, env=env, stdout=pipe, stderr=pipe, text=True, start_new_session=True
    ) as process:
        try:
            output, errors = process.communicate(timeout=timeout)
        except BaseException as error:
            end(process)
            if not isinstance(error, subprocess.TimeoutExpired):
                raise
            output, errors = process.communicate()[0], f"not finished in {timeout:g} s"
    last = (errors.strip().splitlines() or [f"exit status {process.returncode}"])[-1]
    sent = [json.loads(x)["result"] for x in output.splitlines() if x.startswith('{"result"')]
    return sent, last if process.returncode else ""


def end(process: subprocess.Popen[Any]) -> None:
    """With the workers and compilers that it started, which would keep the machine busy."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL) if os.name == "posix" else process.kill()
    process.wait()


def result_of(arguments: Sequence[Any], **options: Any) -> Any:
    sent, failure = run(arguments, **options)
    if failure or not sent:
        raise Error(f"`{' '.join(map(str, arguments))}` failed: {failure or 'it sent nothing'}")
    return sent[-1]


def table(header: Sequence[str], lines: Iterable[Sequence[Any]]) -> str:
    def cell(x: Any) -> str:
        return format(x, ",.0f" if x >= 100 else ".3g") if isinstance(x, float) else str(x)

    return "\n".join(
        f"| {' | '.join(map(cell, x))} |" for x in (header, ["---"] * len(header), *lines)
    )


def machine() -> Row:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    wanted = ("numba", "scipy", "torch", "torch_geometric")
    return {
        "processor": f"{names[0] if names else platform.machine()}, {host.description()}",
        "threads": host.thread_count(),
        "versions": {name: x for name in wanted if (x := host.installed_version(name))},
    }
