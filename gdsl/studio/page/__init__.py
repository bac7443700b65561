"""The page. Whatever comes from the user goes into labels, editors or a canvas, never into HTML."""

from __future__ import annotations

from importlib import resources

from nicegui import ui

from gdsl.studio import review
from gdsl.studio.page.data import data_panel
from gdsl.studio.page.kernels import KernelPanel
from gdsl.studio.page.model import ModelPanel
from gdsl.studio.page.parts import ACCENT, Views, box, button, message, text
from gdsl.studio.page.results import ResultsPanel
from gdsl.studio.workspace import Workspace

ICON = (
    '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 32 32" fill="#4f46e5">'
    '<path d="M8 23 16 8 25 23Z" fill="none" stroke="#4f46e5" stroke-width="2.5"/>'
    '<circle cx="16" cy="8" r="5"/><circle cx="7" cy="24" r="5"/><circle cx="25" cy="24" r="5"/>'
    "</svg>"
)


def build(workspace: Workspace) -> None:
    ui.colors(primary=ACCENT, negative="#c62834")
    ui.add_css(resources.files(__name__).joinpath("style.css").read_text(encoding="utf-8"))
    views = Views()
    with box("bar", "header"):
        _header(workspace, views)
    with box("panels", "main"):
        data_panel(workspace, views)
        ModelPanel(workspace, views)
        ResultsPanel(workspace, views)
        KernelPanel(workspace, views)


def _header(workspace: Workspace, views: Views) -> None:
    def is_sound() -> bool:
        problem = next(review.problems(workspace.project, workspace.facts), None)
        workspace.error = problem.message if problem else ""
        return not problem

    def train() -> None:
        if not workspace.is_training and is_sound():
            workspace.train()

    def export() -> None:
        if is_sound():
            workspace.export(ui.context.client.download)

    def status(title: str | None) -> None:
        if title:
            ui.spinner(size="16px")
            text(f"{title}…")

    def enable(state: tuple[bool, bool]) -> None:
        stop.set_enabled(state[0])
        start.set_enabled(not state[1])

    def banner(error: str) -> None:
        if error:
            with message(error):
                button("Dismiss", lambda: setattr(workspace, "error", ""), "close", "icon")

    with box("brand"):
        ui.icon("hub")
        text("gdsl studio", "name", "h1")
        text("Write a layer in Python. See its kernel. Watch it train.", "motto")
    with box("status").props("role=status"):
        views.redrawn(lambda: next(iter(workspace.tasks.values()), None), status)
    with box("actions"):
        button("Export", export, "download").tooltip("Download a script that trains this model")
        stop = button("Stop", workspace.stop, "stop")
        start = button("Train", train, "play_arrow", "main")
    views.watch(lambda: (bool(workspace.tasks), workspace.is_training), enable)
    with box("banner"):
        views.redrawn(lambda: workspace.error, banner)
