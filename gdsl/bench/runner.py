"""Starts each system in a process of its own, and collects the rows that it measures."""

from __future__ import annotations

import importlib.metadata
import importlib.util
import json
import os
import platform
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from gdsl.bench import problems
from gdsl.native import host

Row = dict[str, Any]

# Without this, PyTorch spends much of an epoch on faulting in pages that it has just freed.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}
_NEEDS = {"gdsl": "gdsl", "scipy": "scipy", "torch": "torch", "pyg": "torch_geometric"}


class Options(NamedTuple):
    scale: float = 1.0  # of the generated graphs
    seconds: float = 0.5  # for which each case is repeated, at least
    data: Sequence[str] = ()  # real data sets
    without: Sequence[str] = ()  # systems
    timeout: float = 1200  # for each process


class Runner:
    def __init__(self, folder: Path, options: Options) -> None:
        self.folder, self.options = folder, options
        self._problems: dict[str, problems.Problem] = {}

    def problem(self, name: str) -> problems.Problem:
        if name not in self._problems:
            folder = self.folder / f"problem-{len(self._problems)}"
            self._problems[name] = problems.written(name, folder, self.options.scale)
        return self._problems[name]

    def has(self, system: str) -> bool:
        family = system.partition(":")[0]
        left_out = {system, family}.intersection(self.options.without)
        return not left_out and importlib.util.find_spec(_NEEDS[family]) is not None

    def measure(
        self,
        work: str,
        graph: str | tuple[int, float],
        system: str,
        cases: Sequence[Sequence[Any]],
        measure: str = "time",
        threads: int | None = None,
    ) -> list[Row]:
        """A row for each case. `graph` is a name, or the size and density of a uniform matrix."""
        if not self.has(system):
            return []
        name = Path(graph).name if isinstance(graph, str) else f"{graph[1]:.2%}"
        print(f"{work} on {name}: {system}", file=sys.stderr, flush=True)
        job: Row = {"work": work, "system": system, "cases": cases, "measure": measure}
        job |= {"seconds": self.options.seconds}
        job["problem"] = str(self.problem(graph).folder) if isinstance(graph, str) else graph
        count = str(threads or host.thread_count())
        settings = {"GDSL_NUM_THREADS": count, "OMP_NUM_THREADS": count, "GDSL_DEVICE": "cpu"}
        settings |= KEEP_FREED_MEMORY if measure != "memory" else {}
        output, problem = self.run(["-m", "gdsl.bench.worker", json.dumps(job)], settings)
        found = [json.loads(x)["result"] for x in output.splitlines() if x.startswith('{"result"')]
        found += [{"failed": problem}] * (len(cases) - len(found))
        return [
            {"graph": name, "case": " ".join(map(str, case)), "system": system, **result}
            for case, result in zip(cases, found)
        ]

    def run(self, arguments: Sequence[str], settings: Mapping[str, str]) -> tuple[str, str]:
        """What a Python process prints, and why it failed, if it did."""
        inherited = {name: value for name, value in os.environ.items() if "MALLOC_" not in name}
        with subprocess.Popen(
            [sys.executable, *arguments],
            env={**inherited, **settings},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        ) as process:
            try:
                output, errors = process.communicate(timeout=self.options.timeout)
            except BaseException as error:
                os.killpg(process.pid, signal.SIGKILL)  # with the compilers that it started
                if not isinstance(error, subprocess.TimeoutExpired):
                    raise
                return process.communicate()[0], f"not finished in {self.options.timeout:g} s"
        last = (errors.strip().splitlines() or [f"exit status {process.returncode}"])[-1]
        return output, last if process.returncode else ""


def machine() -> Row:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    packages = {d.name.replace("-", "_"): d.version for d in importlib.metadata.distributions()}
    wanted = ("numba", "scipy", "torch", "torch_geometric")
    return {
        "processor": f"{names[0] if names else platform.machine()}, {host.description()}",
        "threads": host.thread_count(),
        "versions": {name: packages[name] for name in wanted if name in packages},
    }
