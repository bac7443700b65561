"""The left panel: the presets, and the data."""

from __future__ import annotations

import functools
from typing import Any

from nicegui import events, ui

from gdsl.studio.page.parts import Views, box, button, choice, heading, message, number, text
from gdsl.studio.project import NAMED, PRESETS, ROLES, Data, Upload, from_preset
from gdsl.studio.workspace import UPLOAD_LIMIT, Workspace

_SOURCES = {"generated": "Generated", "named": "Named", "files": "Files"}
_LIMIT = f"{UPLOAD_LIMIT // 10**6} MB"
_PAUSE = "debounce=500"  # before a typed change loads the data again


def data_panel(workspace: Workspace, views: Views) -> None:
    def typed(**changes: Any) -> None:
        with fields.typing():
            workspace.set_data(**changes)

    def presets(chosen: str | None) -> None:
        for name in PRESETS:
            choice(name, name == chosen, functools.partial(take_preset, name))

    def take_preset(name: str) -> None:
        workspace.take(from_preset(name, workspace.project.data))

    def settings(data: Data) -> None:
        with box("segments"):
            for source, label in _SOURCES.items():
                pick = functools.partial(workspace.set_data, source=source)
                choice(label, source == data.source, pick)
        if data.source == "generated":
            with box("fields"):
                for name in ("vertices", "classes", "features"):
                    number(name, getattr(data, name), typed).props(_PAUSE)
            ui.switch("Add hubs", value=data.hubs, on_change=lambda e: typed(hubs=e.value))
        elif data.source == "named":
            ui.radio(NAMED, value=data.name, on_change=lambda e: typed(name=e.value)).props("dense")
            text("Read from GDSL_DATA if it is there, and else downloaded once.", "faint")
        else:
            for role, upload in zip(ROLES, data.files):
                _file(workspace, role, upload)
            text(f"CSV, Parquet, .npz, an archive and more, up to {_LIMIT} each.", "faint")
            both = data.undirected
            ui.switch("Undirected", value=both, on_change=lambda e: typed(undirected=e.value))
            ui.input(
                "options, as for gdsl info",
                placeholder="--label-column kind",
                value=data.options,
                on_change=lambda event: typed(options=event.value),
            ).props(f"dense outlined stack-label {_PAUSE}")

    def loaded() -> tuple[Any, ...]:
        return workspace.facts, workspace.data_error, not (workspace.facts or workspace.tasks)

    with box("card left", "section"):
        with box("stack"):
            heading("Presets")
            with box("presets"):
                views.redrawn(lambda: workspace.project.preset, presets)
        with box("stack"):
            heading("Data")
            with box("stack"):
                fields = views.redrawn(lambda: workspace.project.data, settings)
            with box("stack"):
                views.redrawn(loaded, lambda state: _facts(workspace, is_idle=state[-1]))


def _file(workspace: Workspace, role: str, upload: Upload | None) -> None:
    async def keep(event: events.UploadEventArguments) -> None:
        workspace.keep_upload(role, event.file.name, await event.file.read())

    def refuse() -> None:
        workspace.error = f"A file may have {_LIMIT} at most. `gdsl train` reads larger ones."

    with box(f"file {role}"):
        text(role, "faint")
        if upload:
            text(upload.name, "grow clipped")
            button(f"Remove the {role}", lambda: workspace.set_upload(role, None), "close", "icon")
        else:
            ui.upload(
                label="Choose a file",
                max_file_size=UPLOAD_LIMIT,
                on_upload=keep,
                on_rejected=refuse,
                auto_upload=True,
            ).props("flat color=white text-color=primary").classes("grow")


def _facts(workspace: Workspace, is_idle: bool) -> None:
    if not (facts := workspace.facts):
        data = workspace.project.data
        if data.source == "files" and "edges" not in data.uploads:
            text("Start with the edges: a source and a target in each row.", "faint")
        elif workspace.data_error or is_idle:
            message(workspace.data_error or "Loading was stopped.")
            button("Load again", workspace.load, "refresh", "link")
        return
    rows = {
        "vertices": f"{facts.vertices:,}",
        "edges": f"{facts.edges:,}",
        "largest degree": f"{facts.most_edges:,}",
        "features": f"{facts.features:,}",
        "classes": f"{len(facts.classes):,}",
        **{name: f"{size:,}" for name, size in zip(("train", "validation", "test"), facts.split)},
    }
    with box("facts"):
        for name, value in rows.items():
            text(name, "faint")
            text(value)
    for warning in facts.warnings:
        message(warning)
    for note in facts.notes:
        text(note, "faint")
