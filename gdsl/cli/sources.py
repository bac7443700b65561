"""From a command's options to the files that they name."""

from __future__ import annotations

import os
from typing import Any

from gdsl.errors import DataError
from gdsl.io import downloads


def given_files(data: str | None, edges: str | None, reading: dict[str, Any]) -> dict[str, Any]:
    """As `Settings` holds them: with whole paths, so that a run works from any folder."""
    if data is not None and edges is not None:
        raise DataError("Give --data or --edges, not both.")
    given: dict[str, Any] = {}
    if (source := edges if data is None else data) is not None:
        is_name = data is not None and data.lower() in downloads.CHECKSUMS
        given["data"] = source if is_name else _whole(source)
    if reading:
        tables = {name: _whole(reading[name]) for name in ("features", "labels") if name in reading}
        given["reading"] = reading | tables
    return given


def _whole(path: str) -> str:
    whole = os.path.abspath(os.path.expanduser(path))
    # What names no file is left as it was typed, for the message. `folder/cora` is not a file.
    return whole if os.path.exists(whole) or os.path.dirname(path) else path
