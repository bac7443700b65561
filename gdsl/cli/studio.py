"""`gdsl studio`."""

from __future__ import annotations

from typing import Annotated

import typer

from gdsl.errors import import_extra


def studio(
    port: Annotated[
        int | None,
        typer.Option(metavar="N", min=0, max=65_535, show_default="8642, or any free one"),
    ] = None,
    browser: Annotated[bool, typer.Option(help="Open the page in your browser.")] = True,
) -> None:
    """Build, train and inspect a model in the browser."""
    import_extra("nicegui", "studio", "The studio")
    from gdsl.studio.server import serve

    serve(port, browser)
