"""The results of jobs that the page shows: training runs, verdicts and compiled kernels."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
from typing import Any, NamedTuple

from gdsl.studio.editors import Failure, Problem, function_of
from gdsl.studio.project import KINDS, Data, Facts, Layer, Project
from gdsl.studio.review import LIMITS


@dataclasses.dataclass(eq=False)
class Run:
    number: int
    project: Project
    state: str = "running"  # then "finished", "stopped" or "failed"
    error: str = ""
    facts: Facts | None = None
    losses: list[float] = dataclasses.field(default_factory=list)
    accuracies: list[float] = dataclasses.field(default_factory=list)
    result: dict[str, Any] | None = None  # of `jobs.training.train`
    versus: dict[str, Any] | None = None  # of `jobs.versus`

    @property
    def title(self) -> str:
        return " → ".join(layer_title(x) for x in self.project.layers if x.has_weights)

    def differences(self, runs: list[Run]) -> str:
        """Its settings that some other run had otherwise."""
        codes = list(dict.fromkeys(_code(run.project) for run in runs if any(_code(run.project))))
        files = list(dict.fromkeys(x.project.data.files for x in runs if x.project.data.uploads))
        own, *others = (_settings(run.project, codes, files) for run in (self, *runs))
        differing = (x for x in own if any(other.get(x, own[x]) != own[x] for other in others))
        return " · ".join(f"{name} {own[name]}" for name in differing)


def _code(project: Project) -> tuple[str, ...]:
    return tuple(x.forward + x.backward for x in project.layers if x.kind == "custom")


def _settings(project: Project, codes: list[Any], files: list[Any]) -> dict[str, str]:
    """Code and uploads are too long to show, so they are numbered."""
    data, values = project.data, collections.defaultdict[str, list[Any]](list)
    for layer in project.layers:
        values["also"] += [] if layer.has_weights else [KINDS[layer.kind].title]
        for name in KINDS[layer.kind].settings:
            values[name].append("classes" if (x := getattr(layer, name)) is None else x)
    of_data = {"generated": "vertices classes features hubs", "files": "undirected options"}
    own = {name: getattr(data, name) for name in of_data.get(data.source, "").split()}
    for name, value in (vars(project.training) | own).items():
        values[LIMITS[name][0] if name in LIMITS else name].append(value)
    if _code(project) in codes:
        values["code version"].append(codes.index(_code(project)) + 1)
    if data.uploads:
        values["upload"].append(files.index(data.files) + 1)
    return {name: ", ".join(map(_shown, each)) or "none" for name, each in values.items()}


def _shown(value: Any) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    return f"{value:.10g}" if isinstance(value, float) else str(value)


class Verdict(NamedTuple):
    """It holds while the data and the layers up to its own stay as they were."""

    of: Project
    problem: Problem | None  # with none, the layer passed


@dataclasses.dataclass(eq=False)
class Compiled:
    """One layer's kernels."""

    layer: Layer
    data: Data
    widths: dict[str, int]  # its "inputs" and "outputs"
    plans: dict[str, Any]  # of `jobs.kernels.kernels`
    # By pass and position.
    ptx: dict[tuple[str, int], str] = dataclasses.field(default_factory=dict)


def layer_title(layer: Layer) -> str:
    with contextlib.suppress(Failure):
        return function_of(layer).name
    return KINDS[layer.kind].title
