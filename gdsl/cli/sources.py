"""From a command's options to the files that they name."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any

from gdsl.errors import DataError


def split_name(value: str) -> tuple[str, str]:
    """`NAME=VALUE`, or no name and all of it."""
    match = re.fullmatch(r"(\w[\w -]*)=(.+)", value)
    return (match[1], match[2]) if match else ("", value)


def named_files(flag: str, values: list[str], what: str) -> str | dict[str, str]:
    """One file, or a file for each name. A relation that has no name takes its file's."""
    pairs = [("", value) if os.path.exists(value) else split_name(value) for value in values]
    if len(pairs) == 1 and not pairs[0][0]:
        return pairs[0][1]
    named: dict[str, str] = {}
    for name, path in pairs:
        if not name and what == "RELATION":
            name = os.path.basename(path).partition(".")[0]
        if not name or name in named:
            twice = f"twice for {name}" if name else "more than once"
            raise DataError(f"{flag} is given {twice}. Give each its own name: {flag} {what}=FILE")
        named[name] = path
    return named


def given_files(
    data: str | None, edges: list[str] | None, reading: dict[str, Any]
) -> dict[str, Any]:
    """As `Settings` holds them: with whole paths, so that a run works from any folder."""
    from gdsl.io import downloads, splits

    if data is not None and edges:
        raise DataError("Give --data or --edges, not both.")
    given: dict[str, Any] = {}
    if edges:
        given["data"] = _whole(named_files("--edges", edges, "RELATION"))
    elif data is not None:
        given["data"] = data if data.lower() in downloads.CHECKSUMS else _whole(data)
    if reading:
        tables: dict[str, Any] = {
            name: _whole(reading[name]) for name in ("features", "labels") if name in reading
        }
        if files := splits.names_files(reading.get("split")):
            tables["split"] = list(map(_whole, files))
        given["reading"] = reading | tables
    return given


def paths_in(data: Any, reading: dict[str, Any]) -> list[str]:
    """Every file that is read. For a member of an archive, that is the archive."""
    from gdsl.io import sources, splits

    paths = splits.names_files(reading.get("split")) or []
    for given in filter(None, (data, reading.get("features"), reading.get("labels"))):
        paths += given.values() if isinstance(given, dict) else [given]
    return [str(sources.archive_above(Path(path)) or path) for path in paths]


def _whole(path: Any) -> Any:
    if isinstance(path, dict):
        return {name: _whole(each) for name, each in path.items()}
    whole = os.path.abspath(os.path.expanduser(path))
    # What names no file is left as it was typed, for the message. `folder/cora` is not a file.
    return whole if os.path.exists(whole) or os.path.dirname(path) else path
