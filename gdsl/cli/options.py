"""The options that commands share."""

from __future__ import annotations

import contextlib
from typing import Annotated, Any

import typer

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


def on_device(name: str | None, balance: str) -> contextlib.AbstractContextManager[Any]:
    from gdsl.runtime import devices

    return devices.device(devices.best_device() if name is None else name, balance)
