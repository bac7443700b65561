"""What the jobs leave for the page to show."""

from __future__ import annotations

import contextlib
import dataclasses
from typing import Any, NamedTuple

from gdsl.studio.project import KINDS, Data, Layer, Project
from gdsl.studio.review import Failure, Problem, function_of


@dataclasses.dataclass(eq=False)
class Run:
    number: int
    project: Project
    state: str = "running"  # then "finished", "stopped" or "failed"
    error: str = ""
    classes: list[str] = dataclasses.field(default_factory=list)
    losses: list[float] = dataclasses.field(default_factory=list)
    accuracies: list[float] = dataclasses.field(default_factory=list)
    result: dict[str, Any] | None = None  # of `jobs.training.train`
    versus: dict[str, Any] | None = None  # of `jobs.versus`

    @property
    def title(self) -> str:
        return " → ".join(layer_title(x) for x in self.project.layers if x.has_weights)


class Verdict(NamedTuple):
    """It holds while the layer stays as it was. With no problem, the layer passed."""

    layer: Layer
    problem: Problem | None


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
