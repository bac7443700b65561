"""The options that commands share."""

from __future__ import annotations

import contextlib
from typing import Annotated, Any

import typer

from gdsl.native.sizes import checked_bytes

Data = Annotated[
    str | None,
    typer.Option(
        metavar="NAME_OR_PATH",
        help="cora, citeseer, pubmed, or a data set's file, folder or archive.",
        show_default=False,
    ),
]
Edges = Annotated[
    list[str] | None,
    typer.Option(
        metavar="[RELATION=]FILE", help="An edge list. May be repeated.", rich_help_panel="Files"
    ),
]
Device = Annotated[
    str | None,
    typer.Option(
        metavar="D",
        help="cpu, cuda, cuda-emulated or python.",
        show_default="GDSL_DEVICE, else cuda where it works",
    ),
]
Balance = Annotated[
    str,
    typer.Option(
        metavar="B",
        help="How CUDA kernels share edges among threads: auto, thread, warp, block or merge_path.",
    ),
]
MemoryLimit = Annotated[
    str | None,
    typer.Option(
        metavar="SIZE",
        help="Stream the graph in chunks to stay within this, such as 512MB.",
        rich_help_panel="Scale",
    ),
]


def on_device(
    name: str | None, balance: str, memory_limit: str | None = None
) -> contextlib.AbstractContextManager[Any]:
    from gdsl.runtime import devices
    from gdsl.runtime.best_device import best_device

    limit = None if memory_limit is None else checked_bytes(memory_limit, "--memory-limit")
    name = best_device() if name is None else name
    return devices.device(name, balance, memory_limit=limit)
