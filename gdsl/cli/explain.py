"""`gdsl explain`."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import gdsl
from gdsl.cli.options import Balance, Device, on_device
from gdsl.errors import DataError, reporting_os_errors
from gdsl.native.files import write_atomically

if TYPE_CHECKING:
    from gdsl.frontend.inspect.explanation import Explanation

_ARG = (
    "An array argument, by its shape: x=V,64 has a row for each vertex, w=E a value for each edge, "
    "and W=64,16 is used whole. Add :float64, :bool, or a range of integers as in kind=E:0..2."
)


def explain(
    target: Annotated[str, typer.Argument(metavar="FILE.py:FUNCTION", show_default=False)],
    arrays: Annotated[
        list[str] | None, typer.Option("--arg", metavar="NAME=SHAPE", help=_ARG)
    ] = None,
    values: Annotated[
        list[str] | None,
        typer.Option(
            "--set", metavar="NAME=VALUE", help="A plain argument: heads=4, p=0.5 or mode=sum."
        ),
    ] = None,
    grad: Annotated[
        bool, typer.Option("--grad", help="Add the backward pass, for every float array.")
    ] = False,
    wrt: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="As --grad, for this argument only.")
    ] = None,
    assembly: Annotated[
        bool, typer.Option("--assembly", "--asm", help="Also print each kernel's assembly.")
    ] = False,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a page instead of printing.")
    ] = None,
    vertices: Annotated[
        int, typer.Option(metavar="N", min=1, help="V, for planned memory.")
    ] = 10_000,
    edges: Annotated[
        int | None,
        typer.Option(metavar="N", min=0, help="E, for planned memory.", show_default="10 V"),
    ] = None,
    device: Device = None,
    balance: Balance = "auto",
) -> None:
    """Show what a function compiles to, and why."""
    from gdsl.cli import stand_ins
    from gdsl.training import user_code

    path, name = user_code.split_target(target, "function")
    function = user_code.load(path, name)
    graph = stand_ins.graph_of(vertices, 10 * vertices if edges is None else edges)
    call = stand_ins.call_of(function, name, graph, arrays or [], values or [])
    if grad or wrt:
        function = stand_ins.gradient_of(function, name, call, wrt or [])
    with on_device(device, balance), user_code.reported(path):
        explanation = gdsl.explain(function, *call.args, **call.kwargs)

    if html is None:
        print(explanation)
    else:
        _write_page(explanation, html)
    for number, kernel in enumerate(explanation.kernels if assembly else [], 1):
        print(f"\nAssembly of kernel {number}: {kernel.name}\n{kernel.assembly}")


def _write_page(explanation: Explanation, path: Path) -> None:
    if path.suffix == ".py" or path.is_dir():
        raise DataError(f"--html {path} is not the name for a page. Give one such as page.html.")
    with reporting_os_errors(f"write {path}"):
        write_atomically(path, explanation.html().encode())
    print(f"Wrote {path}", file=sys.stderr)
