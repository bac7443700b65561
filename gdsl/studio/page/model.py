"""The middle panel: the stack of layers, and the training settings."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

from nicegui import ui

from gdsl.studio import review
from gdsl.studio.editors import Problem, backward_template, has_own_gradient
from gdsl.studio.page.parts import Views, box, button, heading, message, number, text
from gdsl.studio.project import KINDS, Layer, Project, Training
from gdsl.studio.workspace import Workspace

_CONVENTION = (
    "v is one vertex, and x has a row for each. Further arguments are learned: "
    "a capital name is a matrix (inputs × width), and any other a vector (width)."
)


@dataclasses.dataclass
class _Row:
    """The parts of a layer's card that change while it is edited."""

    card: ui.element
    shape: ui.label
    verdict: ui.element
    editors: dict[str, ui.codemirror]
    shown: Any = None


class ModelPanel:
    def __init__(self, workspace: Workspace, views: Views) -> None:
        self.workspace, self.rows = workspace, dict[int, _Row]()
        self.with_backward: set[int] = set()  # layers whose second editor is open though empty
        self.drawings = 0
        with box("card model", "section"):
            with heading("Model"):
                with box("strip"):
                    views.redrawn(lambda: bool(workspace.replaced), self._undo)
                self._add_menu()
            with box("layers"):
                self.stack = views.redrawn(self._structure, self._layers)
            self.general = box("stack")
            with box("fields"):
                self.settings = views.redrawn(lambda: workspace.project.training, self._training)
        views.watch(self._findings, self._annotate)

    def _structure(self) -> Any:
        return [(x.id, x, x.id in self.with_backward) for x in self.workspace.project.layers]

    def _findings(self) -> Any:
        workspace = self.workspace
        return self.drawings, workspace.project, workspace.facts, dict(workspace.verdicts)

    def _editing(self, change: Callable[..., Project], *arguments: Any) -> Callable[[], None]:
        return lambda: self.workspace.edit(change(self.workspace.project, *arguments))

    def _undo(self, is_possible: bool) -> None:
        if is_possible:
            button("Undo", self.workspace.undo, "undo", "link")

    def _add_menu(self) -> None:
        with button("Add layer", None, "add", "link"), ui.menu().props("auto-close"):
            for name, kind in KINDS.items():
                with ui.item(on_click=self._editing(Project.with_new, name)).classes("kind"):
                    text(kind.title, "title")
                    text(kind.about, "faint")

    def _training(self, training: Training) -> None:
        def typed(**changes: Any) -> None:
            project = self.workspace.project
            changed = dataclasses.replace(project.training, **changes)
            with self.settings.typing():
                self.workspace.edit(dataclasses.replace(project, training=changed))

        for name, value in vars(training).items():
            number(name, value, typed)

    def _layers(self, _: Any) -> None:
        layers = self.workspace.project.layers
        self.rows = {x.id: self._layer(x, x is layers[0], x is layers[-1]) for x in layers}
        self.drawings += 1

    def _layer(self, layer: Layer, is_first: bool, is_last: bool) -> _Row:
        kind, id = KINDS[layer.kind], layer.id

        def typed(**changes: Any) -> None:
            with self.stack.typing():
                if changes.get("backward") == "":
                    self.with_backward.add(id)
                self.workspace.edit(self.workspace.project.with_changed(id, **changes))

        def inspect() -> None:
            if present := self.workspace.project.layer(id):
                self.workspace.inspect(present)

        def show_kernels() -> None:
            inspect()
            _scroll_to_kernels()

        def remove() -> None:
            self.workspace.take(self.workspace.project.without(id))

        with box("layer" + " graph" * kind.reads_graph) as card:
            with box("head"):
                with box("grow"):
                    text(kind.title, "title").props["title"] = kind.about
                    shape = text("", "shape")
                with box("strip"):
                    for name in kind.settings:
                        field = number(name, getattr(layer, name), typed)
                        field.props["placeholder"] = "classes" * (name == "width")
                with box("tools"):
                    if kind.reads_graph and layer.kind != "custom":
                        button("Show its kernels", show_kernels, "memory", "icon")
                    up, down = (self._editing(Project.with_moved, id, by) for by in (-1, 1))
                    button("Move up", up, "arrow_upward", "icon").set_enabled(not is_first)
                    button("Move down", down, "arrow_downward", "icon").set_enabled(not is_last)
                    button("Remove", remove, "close", "icon")
            editors = self._code(layer, typed, inspect) if layer.kind == "custom" else {}
            return _Row(card, shape, box("verdict"), editors)

    def _code(
        self, layer: Layer, typed: Callable[..., None], check: Callable[[], None]
    ) -> dict[str, ui.codemirror]:
        def editor(name: str) -> ui.codemirror:
            return ui.codemirror(
                getattr(layer, name),
                on_change=lambda event: typed(**{name: event.value}),
                keymap={"Mod-Enter": check},
                language="Python",
                theme="githubLight",
            ).classes(name)

        def set_backward(code: str) -> None:
            self.with_backward.discard(layer.id)
            change = self.workspace.edit if code else self.workspace.take
            change(self.workspace.project.with_changed(layer.id, backward=code))

        def add_backward() -> None:
            if present := self.workspace.project.layer(layer.id):
                set_backward(backward_template(present))

        editors = {"forward": editor("forward")}
        text(_CONVENTION, "faint")
        if has_backward := bool(layer.backward or layer.id in self.with_backward):
            editors["backward"] = editor("backward")
            text("The gradient for one argument, given that of the result.", "faint")
        with box("strip"):
            button("Check", check, "fact_check", "main").props("dense").classes("check")
            text("Compiles it and tests its gradient.", "faint grow")
            if has_backward:
                button("Remove backward", lambda: set_backward(""), style="link")
            else:
                button("Write a backward", add_backward, style="link")
        return editors

    def _annotate(self, _: Any) -> None:
        workspace, project = self.workspace, self.workspace.project
        widths = review.widths(project, workspace.facts)
        of_data = set(review.data_problems(project.data))  # the data's panel has those
        found = [x for x in review.problems(project, workspace.facts) if x not in of_data]
        for position, layer in enumerate(project.layers):
            row, verdict = self.rows[layer.id], workspace.verdict(layer)
            inputs, outputs = widths[position : position + 2]
            row.shape.text = f"{inputs} → {outputs}" if layer.has_weights else str(outputs)
            problem = next((x for x in found if x.layer == layer.id), verdict and verdict.problem)
            state = problem, bool(verdict and layer.kind == "custom")
            if state != row.shown:
                row.shown = state
                _show_verdict(row, layer, *state)
        with self.general.clear():
            for problem in (x for x in found if x.layer is None):
                message(problem.message)


def _show_verdict(row: _Row, layer: Layer, problem: Problem | None, is_checked: bool) -> None:
    row.card.classes(add="wrong") if problem else row.card.classes(remove="wrong")
    for name, editor in row.editors.items():
        is_here = problem is not None and problem.editor == name
        mark = {"kind": "line", "line": problem and problem.line, "class": "wrong-line"}
        editor.decorations = [mark] * is_here
    with row.verdict.clear():
        if problem:
            line = "Backward, line" if problem.editor == "backward" else "Line"
            message(f"{line} {problem.line}: " * bool(problem.line) + problem.message)
        elif is_checked:
            whose = "your" if has_own_gradient(layer) else "the derived"
            with message(
                f"It compiles, and {whose} gradient agrees with finite differences.", True
            ):
                button("See the kernel", _scroll_to_kernels, style="link")


def _scroll_to_kernels() -> None:
    ui.run_javascript('document.querySelector(".kernels").scrollIntoView({behavior: "smooth"})')
