"""`gdsl predict`."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gdsl.cli.options import Balance, Data, Device, Edges, on_device
from gdsl.cli.reading import with_event_options
from gdsl.errors import DataError

if TYPE_CHECKING:
    from gdsl.training.run import Run


def _file(help: str) -> Any:
    return typer.Option(metavar="FILE", help=help, show_default=False)


@with_event_options
def predict(
    reading: dict[str, Any],
    run: Annotated[str, typer.Argument(metavar="RUN", help="A folder from gdsl train --out.")],
    out: Annotated[str | None, _file("The CSV file of predictions to write.")] = None,
    embeddings: Annotated[str | None, _file("A CSV file for the last hidden layer.")] = None,
    data: Data = None,
    edges: Edges = None,
    pairs: Annotated[
        str | None, _file("The sources and targets to score, with times for events.")
    ] = None,
    top: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            min=1,
            help="For links: new ones for each vertex.",
            show_default="as in training, or 10",
        ),
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(metavar="FILE.py:CLASS", help="Where a model of your own is now."),
    ] = None,
    device: Device = None,
    balance: Balance = "auto",
) -> None:
    """Write a run's predictions, for the graph that it was trained on or for a new one."""
    if out is None and embeddings is None:
        raise typer.BadParameter("Name a file to write: --out FILE.csv, --embeddings FILE.csv")
    if pairs is not None and top is not None:
        raise typer.BadParameter("Pass --pairs or --top, not both.")

    from gdsl.cli import sources
    from gdsl.io.csv_writer import write_csv
    from gdsl.training import choice, predicting
    from gdsl.training.run import Run

    checkpoint = (folder := Run(run)).checkpoint()
    settings, given = checkpoint.settings, sources.given_files(data, edges, reading)
    task = str(settings.task)
    if task == "temporal":
        if pairs is None or embeddings is not None:
            raise DataError(
                "A temporal run scores rows of a source, a target and a time, and has no "
                "embeddings. Pass --pairs FILE --out FILE.csv"
            )
    elif "bipartite" in reading:
        raise DataError(f"--bipartite is for events, but the run's task is {task!r}.")
    elif task != "link" and (pairs is not None or top is not None):
        raise DataError(f"--pairs and --top are for links, but the run's task is {task!r}.")
    read = [pairs, *sources.paths_in(settings.data, settings.reading)]
    read += sources.paths_in(given.get("data"), given.get("reading", {}))
    targets = _targets(folder, read, out=out, embeddings=embeddings)
    given["model"] = choice.saved_model(str(settings.model), model and choice.whole_model(model))
    with on_device(device, balance), choice.errors_reported(given["model"]):
        if task == "temporal":
            from gdsl.temporal import recipe

            tables = {"out": recipe.predictions(checkpoint, given, str(pairs))}
        else:
            tables = predicting.tables(checkpoint, given, targets, pairs, top)
    for option, columns in tables.items():
        write_csv(targets[option], columns)
        print(f"Wrote {len(columns[0][1]):,} rows to {targets[option]}.", file=sys.stderr)


def _targets(run: Run, read: list[str | None], **given: str | None) -> dict[str, Path]:
    """The files to write, by option. None may be an input, or a part of the run."""
    taken = {Path(path).expanduser().resolve() for path in read if path is not None}
    targets = {name: Path(path).expanduser() for name, path in given.items() if path is not None}
    for name, path in targets.items():
        if path.resolve() in taken or run.holds(path):
            raise DataError(f"--{name} would replace {path}, which is in use. Name another file.")
        if path.is_dir() or not path.parent.is_dir():
            raise DataError(f"--{name} is {path}, which is a folder or lies in none that exists.")
        taken.add(path.resolve())
    return targets
