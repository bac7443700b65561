"""`gdsl tune`."""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

import gdsl
from gdsl.cli.options import Data, Device, on_device
from gdsl.errors import DataError, import_extra, reporting_os_errors
from gdsl.native.files import write_atomically


def tune(
    data: Data = None,
    width: Annotated[
        list[int] | None,
        typer.Option(metavar="N", min=1, max=65_536, show_default="16, 32, ..., 1024"),
    ] = None,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a chart: .png, .svg or .pdf.")
    ] = None,
    device: Device = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Tune the sum over a graph's edges at each width, and name the best hidden size."""
    from gdsl.bench import widths
    from gdsl.graph.generators import skewed_graph
    from gdsl.native import host

    if plot:
        if plot.suffix.lower() not in (".png", ".svg", ".pdf") or not plot.parent.is_dir():
            raise DataError(f"--plot {plot} must be a .png, .svg or .pdf in a folder that exists.")
        import_extra("matplotlib", "plot", "Drawing a chart")
    name = "a generated graph" if data is None else Path(data).name
    graph = skewed_graph(20_000, 200_000) if data is None else gdsl.load_dataset(data).graph
    log = sys.stderr if as_json else sys.stdout
    print(f"{host.description()}\n{name}: {graph}", file=log)
    print("width  plain ms  generated ms  tuned ms   gain  schedule", file=log)
    found = []
    with on_device(device, "auto"):
        for x in widths.timings(graph, sorted(set(width or widths.WIDTHS))):
            found.append(x)
            schedule = ", ".join(f"{key}={value}" for key, value in x.schedule.items())
            times = f"{x.plain_ms:8.3f}  {x.generated_ms:12.3f}  {x.tuned_ms:8.3f}"
            print(f"{x.width:5}  {times}  {x.gain:4.1f}×  {schedule or 'default'}", file=log)
    best = max(found, key=lambda timing: timing.gain)
    print(
        f"Best hidden size: {best.width}, where the gain over a plain loop is greatest.", file=log
    )
    if as_json:
        rows: list[Any] = [timing._asdict() for timing in found]
        print(json.dumps({"machine": host.description(), "best_width": best.width, "widths": rows}))
    if plot:
        with reporting_os_errors(f"write {plot}"):
            write_atomically(plot, widths.chart(found, name, plot.suffix[1:].lower()))
