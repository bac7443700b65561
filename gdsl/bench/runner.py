"""Starts each system in a process of its own, and collects the rows that it measures."""

from __future__ import annotations

import importlib.util
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gdsl.bench import problems
from gdsl.bench.harness import Row, run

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
        self._files: dict[str, Path] = {}

    def problem(self, name: str) -> Path:
        if name not in self._files:
            path = self._files[name] = self.folder / f"problem-{len(self._files)}.npz"
            np.savez(path, allow_pickle=False, **problems.arrays_of(name, self.options.scale))
        return self._files[name]

    def has(self, system: str) -> bool:
        family = system.partition(":")[0]
        left_out = {system, family}.intersection(self.options.without)
        return not left_out and importlib.util.find_spec(_NEEDS[family]) is not None

    def measure(
        self,
        work: str,
        graph: str | tuple[int, float],
        system: str,
        cases: Sequence[str],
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
        job["problem"] = str(self.problem(graph)) if isinstance(graph, str) else graph
        command = "-m", "gdsl.bench.worker", json.dumps(job)
        found, problem = run(
            command, {"GDSL_DEVICE": "cpu"}, threads, measure != "memory", self.options.timeout
        )
        found += [{"failed": problem}] * (len(cases) - len(found))
        return [
            {"graph": name, "case": case, "system": system, **result}
            for case, result in zip(cases, found)
        ]
