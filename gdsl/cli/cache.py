"""`gdsl cache`."""

from __future__ import annotations

from pathlib import Path

import typer

from gdsl.cli.command import Command, Group
from gdsl.errors import reporting_os_errors

cache = typer.Typer(cls=Group, help="Manage the folder of compiled kernels.", no_args_is_help=True)


@cache.command(cls=Command)
def clear() -> None:
    """Delete compiled kernels, tuned schedules and downloads. Each is made again when needed."""
    from gdsl.native.cache import PARTS, files, folder

    found = [file for part in PARTS for file in files(part)]
    for path, _ in found:
        with reporting_os_errors(f"delete {path}"):
            Path(path).unlink(missing_ok=True)
    size = sum(status.st_size for _, status in found)
    print(f"Deleted {len(found):,} files, {size / 1e6:.1f} MB, from {folder()}")
