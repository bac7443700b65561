"""Starts each system in a process of its own, and collects the rows that it measures."""

from __future__ import annotations

import importlib.util
import json
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gdsl.bench import problems
from gdsl.bench.harness import Row, run

SETTINGS = {"GDSL_DEVICE": "cpu", "DGLBACKEND": "pytorch"}
_MODULES = {"pyg": "torch_geometric"}


class Options(NamedTuple):
    scale: float = 1.0  # of the generated graphs
    seconds: float = 0.5  # for which each case is repeated, at least
    data: Sequence[str] = ()  # real data sets
    without: Sequence[str] = ()  # systems
    cases: Sequence[str] = ()  # if any, only those that have all the words of one of these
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
        return not left_out and importlib.util.find_spec(_MODULES.get(family, family)) is not None

    def chosen(self, cases: Iterable[str]) -> list[str]:
        wanted = [set(words.split()) for words in self.options.cases or [""]]
        return [case for case in cases if any(words <= set(case.split()) for words in wanted)]

    def measure(
        self, work: str, graph: Any, system: str, cases: Sequence[str], *more: Any, **options: Any
    ) -> list[Row]:
        """`rows` of the chosen cases."""
        return self.rows(work, graph, system, self.chosen(cases), *more, **options)

    def rows(
        self,
        work: str,
        graph: str | tuple[int, float],
        system: str,
        cases: Sequence[str],
        measure: str = "time",
        threads: int | None = None,
    ) -> list[Row]:
        """A row for each case. `graph` is a name, or the size and density of a uniform matrix."""
        if not self.has(system) or not cases:
            return []
        name = Path(graph).name if isinstance(graph, str) else f"{graph[1]:.2%}"
        print(f"{work} on {name}: {system}", file=sys.stderr, flush=True)
        job: Row = {"work": work, "system": system, "cases": cases, "measure": measure}
        job |= {"seconds": self.options.seconds}
        job["problem"] = str(self.problem(graph)) if isinstance(graph, str) else graph
        command = "-m", "gdsl.bench.worker", json.dumps(job)
        found, problem = run(command, SETTINGS, threads, measure != "memory", self.options.timeout)
        found += [{"failed": problem}] * (len(cases) - len(found))
        return [
            {"graph": name, "case": case, "system": system, **result}
            for case, result in zip(cases, found)
        ]
