"""The right panel: curves, the runs so far, and what the chosen run cost and learned."""

from __future__ import annotations

import functools
import importlib.util
from typing import Any

from nicegui import ui

from gdsl.studio.page import charts
from gdsl.studio.page.parts import (
    Views,
    bar,
    box,
    button,
    heading,
    message,
    ms_text,
    size_text,
    text,
)
from gdsl.studio.runs import Run
from gdsl.studio.workspace import Workspace

_CURVES = {"losses": "Training loss", "accuracies": "Validation accuracy"}
_MOST_CURVES, _MOST_NAMED_CLASSES = 8, 10
_STEPS = {
    "Write": "A layer is a plain Python function of one vertex. Edit the one in the model, "
    "or start from a preset.",
    "Check": "gdsl derives its gradient and fuses it into kernels for the CPU and for CUDA. "
    "They appear below, beside your lines.",
    "Train": "The whole step is compiled. Its curves appear here, with where the time went and "
    "what the model learned.",
}


class ResultsPanel:
    def __init__(self, workspace: Workspace, views: Views) -> None:
        self.workspace = workspace
        self.picked: tuple[Run, Run] | None = None  # a run, and the latest at that time
        with box("card results", "section"):
            with heading("Training"):
                self.progress = text("", "faint")
            self.welcome = _welcome()
            with box("pair") as self.pair:
                self.charts = {name: _chart(title) for name, title in _CURVES.items()}
            self.drawn: list[Run] = []
            views.watch(self._states, self._curves)
            views.watch(self._epochs, self._extend)
            with box("runs"):
                views.redrawn(self._states, self._table)
            with box("stack"):
                views.redrawn(self._outcome, self._details)
            with box("stack"):
                views.redrawn(lambda: workspace.worker.output, _output)

    @property
    def chosen(self) -> Run | None:
        runs = self.workspace.runs
        if self.picked and self.picked[0] in runs and self.picked[1].number >= runs[-1].number:
            return self.picked[0]
        return runs[-1] if runs else None

    def _epochs(self) -> Any:
        return self.chosen, [len(run.losses) for run in self.drawn]

    def _states(self) -> Any:
        return self.chosen, [(run, run.state) for run in self.workspace.runs]

    def _outcome(self) -> Any:
        return (run := self.chosen) and (run, run.state, run.versus, bool(run.losses))

    def _curves(self, _: Any) -> None:
        runs, chosen = self.workspace.runs, self.chosen
        self.welcome.set_visibility(not runs)
        self.pair.set_visibility(bool(runs))
        self.drawn = [run for run in runs if run is chosen or run in runs[-_MOST_CURVES:]]
        for name, chart in self.charts.items():
            chart.options.clear()
            chart.options.update(charts.curves(self.drawn, chosen, name) if chosen else {})

    def _extend(self, _: Any) -> None:
        self.progress.text = ""
        if (chosen := self.chosen) and chosen.losses:
            self.progress.text = (
                f"epoch {len(chosen.losses):,} of {chosen.project.training.epochs:,.0f} · "
                f"loss {chosen.losses[-1]:.6f}"
            )
        for run in self.drawn:
            if run.state == "running" and run.losses and ui.context.client.has_socket_connection:
                for name, chart in self.charts.items():
                    chart.run_chart_method("setOption", {"series": [charts.curve(run, name)]})

    def _table(self, _: Any) -> None:
        if not (runs := self.workspace.runs):
            return
        with box("run titles faint"):
            for title in ("run", "model", "validation", "test", "step", ""):
                text(title)
        for run in reversed(runs):
            with box("run" + " chosen" * (run is self.chosen) + f" {run.state}"):
                self._row(run)

    def _row(self, run: Run) -> None:
        def pick() -> None:
            self.picked = run, self.workspace.runs[-1]

        with box("strip"):
            _dot(run.number - 1)
            text(str(run.number))
        with box("pick clipped", "button").on("click", pick):
            text(run.title, tag="span")
            text(f" on {run.project.data.title}", "faint", "span")
        if result := run.result:
            text(f"{result['validation']:.1%}")
            text(f"{result['test']:.1%}", "test")
            text(ms_text(result["graph_ms"] + result["dense_ms"]))
        else:
            text(run.state, "state")
        with box("tools"):
            restore = functools.partial(self.workspace.take, run.project)
            button("Go back to this model", restore, "history", "icon")
            forget = functools.partial(self.workspace.forget, run)
            button("Forget this run", forget, "close", "icon").set_enabled(run.state != "running")
        text(run.differences(self.workspace.runs), "differences faint")
        if run.result and run.facts:
            for accuracy in run.facts.baseline:
                text(f"{accuracy:.1%}", "baseline faint")
            text("baseline", "faint").props["title"] = "Always the commonest training class"

    def _details(self, _: Any) -> None:
        if not (run := self.chosen):
            return
        if run.error:
            message(run.error)
        elif run.state == "stopped":
            text(
                "Stopped. A run that finishes also shows its time, memory and embeddings.", "faint"
            )
        elif not (run.result and run.facts):
            doing = "Training." if run.losses else "Tracing the step and compiling its kernels."
            text(f"{doing} Time, memory and embeddings follow at the end.", "waiting faint")
        else:
            with box("pair"):
                with box("stack"):
                    _costs(run.result)
                    self._versus(run)
                with box("stack"):
                    _embeddings(run.result["points"], run.facts.classes)

    def _versus(self, run: Run) -> None:
        if versus := run.versus:
            (ours, _), (theirs, _) = versus["times"].values()
            ratio = (
                f"{theirs / ours:.1f}× faster" if ours < theirs else f"{ours / theirs:.1f}× slower"
            )
            _subheading("Against PyG", ratio)
            with box("bars versus"):
                for (name, (ms, threads)), look in zip(versus["times"].items(), ("graph", "dense")):
                    text(name)
                    with box("track"):
                        bar(ms / max(ours, theirs), look)
                    text(f"{ms_text(ms)} on {threads} thread{'s' * (threads > 1)}")
            about = "Median steps, each at its best thread count. PyG was fastest with {form}."
            text(about.format(**versus), "faint")
        elif any(layer.kind == "custom" for layer in run.project.layers):
            text("Train a preset to time it against PyG, which cannot run your function.", "faint")
        elif importlib.util.find_spec("torch_geometric"):
            time = functools.partial(self.workspace.time_against_pyg, run)
            button("Time it in PyG", time, "timer")
        else:
            text("Install torch_geometric to time this model there too.", "faint")


def _welcome() -> ui.element:
    with box("welcome") as welcome:
        for position, (title, words) in enumerate(_STEPS.items(), 1):
            text(str(position), "badge")
            with box(""):
                text(title, "title")
                text(words, "faint")
    return welcome


def _subheading(title: str, figure: str = "") -> None:
    with box("strip"):
        text(title, "grow", "h3")
        text(figure, "figure")


def _chart(title: str) -> ui.echart:
    with box(""):
        _subheading(title)
        return ui.echart({}).classes("curve")


def _dot(position: int) -> None:
    box("dot").style(f"background: {charts.colour(position)}")


def _costs(result: dict[str, Any]) -> None:
    total = result["graph_ms"] + result["dense_ms"]
    _subheading(f"One step, in {result['kernels']} kernels", ms_text(total))
    with box("track"):
        for work in ("graph", "dense"):
            bar(result[f"{work}_ms"] / total, work)
    with box("legend"):
        for work in ("graph", "dense"):
            with box("strip"):
                box(f"dot {work}")
                text(f"{work} {ms_text(result[f'{work}_ms'])}")
    _subheading("Planned memory", size_text(result["peak_bytes"]))


def _embeddings(points: list[list[Any]], classes: list[str]) -> None:
    with box("strip"):
        text("Embeddings", "grow", "h3")
        text("two principal components", "faint")
    ui.echart(charts.scatter(points, classes)).classes("scatter")
    with box("legend"):
        for position, name in enumerate(classes if len(classes) <= _MOST_NAMED_CLASSES else []):
            with box("strip"):
                _dot(position)
                text(name, "clipped")


def _output(printed: str) -> None:
    if printed:
        _subheading("Printed by the last job")
        text(printed, "output", "pre")
