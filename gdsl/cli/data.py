"""`gdsl info` and `gdsl convert`."""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

import gdsl
from gdsl.cli import sources
from gdsl.cli.options import Edges
from gdsl.cli.reading import with_reading_options

Given = Annotated[
    str | None,
    typer.Argument(
        metavar="PATH", show_default=False, help="A file, a folder, an archive, or a set's name."
    ),
]


@with_reading_options
def info(
    reading: dict[str, Any],
    path: Given = None,
    edges: Edges = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Describe a data set, and say how it was read."""
    from gdsl.io import summary

    facts = summary.facts(_load(path, edges, reading))
    _say(json.dumps(facts) if as_json else summary.as_text(facts))


@with_reading_options
def convert(
    reading: dict[str, Any],
    path: Given = None,
    out: Annotated[
        Path | None,
        typer.Argument(metavar="FOLDER", help="The folder to write.", show_default=False),
    ] = None,
    edges: Edges = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace a converted data set that is there.")
    ] = False,
) -> None:
    """Write a data set as a folder that opens by memory map."""
    from gdsl.io import converted, summary

    if out is None and edges and path is not None:
        out, path = Path(path), None
    if out is None:
        raise typer.BadParameter("Name the data and the folder to write: PATH FOLDER")
    converted.refuse_to_replace(out, overwrite)
    data = _load(path, edges, reading)
    converted.write(data, out, overwrite)
    _say(f"{summary.as_text(summary.facts(data))}\nWrote {out}")


def _load(path: str | None, edges: list[str] | None, reading: dict[str, Any]) -> gdsl.Dataset:
    if (path is None) == (not edges):
        raise typer.BadParameter("Name the data: either PATH, or --edges for each file of edges.")
    source = sources.named_files("--edges", edges, "RELATION") if edges else path
    return gdsl.load_dataset(source, **reading)


def _say(text: str) -> None:
    """The user's names may not fit the terminal's encoding."""
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))
