"""The `gdsl` command. NumPy and the compiler are imported only once a command runs."""

from __future__ import annotations

import atexit
import gc
import sys
from collections.abc import Sequence

import typer

from gdsl.cli.bench import bench
from gdsl.cli.cache import cache
from gdsl.cli.command import Command, Group
from gdsl.cli.data import convert, info
from gdsl.cli.doctor import doctor
from gdsl.cli.explain import explain
from gdsl.cli.predict import predict
from gdsl.cli.ranks import StartWorkers
from gdsl.cli.reading import CountingCommand
from gdsl.cli.studio import studio
from gdsl.cli.train import train
from gdsl.cli.tune import tune
from gdsl.errors import Error

app = typer.Typer(
    help="A compiler for graph neural networks: plain Python layers, fused kernels.",
    cls=Group,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command(cls=CountingCommand)(train)
app.command(cls=CountingCommand)(predict)
app.command(cls=Command)(studio)
app.command(cls=CountingCommand)(info)
app.command(cls=CountingCommand)(convert)
app.command(cls=Command)(explain)
app.command(cls=Command)(tune)
app.command(cls=Command)(bench)
app.command(cls=Command)(doctor)
app.add_typer(cache, name="cache")


def main(arguments: Sequence[str] | None = None) -> None:
    if arguments is None:  # the process is ours
        gc.set_threshold(50_000)  # importing and tracing make many objects, and little garbage
        atexit.register(gc.freeze)  # or Python searches them all for cycles as it exits
    try:
        try:
            app(arguments, prog_name="gdsl")
        except StartWorkers as workers:
            from gdsl.distributed.launch import become_ring

            given = sys.argv[1:] if arguments is None else arguments
            become_ring(workers.count, ["-m", "gdsl", *given, "--distributed"])
    except Error as error:
        print(f"gdsl: error: {error}", file=sys.stderr)
        sys.exit(1)
