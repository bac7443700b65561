"""`gdsl info` and `gdsl convert`."""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

import gdsl
from gdsl.cli.reading import with_reading_options

Given = Annotated[
    str, typer.Argument(metavar="PATH", help="A file, a folder, an archive, or a set's name.")
]


@with_reading_options
def info(
    path: Given,
    reading: dict[str, Any],
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Describe a data set, and say how it was read."""
    from gdsl.io import summary

    facts = summary.facts(gdsl.load_dataset(path, **reading))
    _say(json.dumps(facts) if as_json else summary.as_text(facts))


@with_reading_options
def convert(
    path: Given,
    out: Annotated[Path, typer.Argument(metavar="FOLDER", help="The folder to write.")],
    reading: dict[str, Any],
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace a converted data set that is there.")
    ] = False,
) -> None:
    """Write a data set as a folder that opens by memory map."""
    from gdsl.io import converted, summary

    converted.refuse_to_replace(out, overwrite)
    data = gdsl.load_dataset(path, **reading)
    converted.write(data, out, overwrite)
    _say(f"{summary.as_text(summary.facts(data))}\nWrote {out}")


def _say(text: str) -> None:
    """The user's names may not fit the terminal's encoding."""
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))
