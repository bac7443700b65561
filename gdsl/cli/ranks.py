"""`--workers` and `--distributed`: every rank runs the same command, and only rank 0 prints."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

import typer

from gdsl.errors import DataError, Error


class StartWorkers(Exception):
    """`main`, which has the arguments, runs them again on `count` ranks."""

    def __init__(self, count: int) -> None:
        self.count = count


@contextlib.contextmanager
def on_ring(workers: int | None) -> Iterator[None]:
    from gdsl.distributed import ring

    rank = 0
    try:
        with ring() as ranks, contextlib.ExitStack() as stack:
            rank = ranks.rank
            if workers not in (None, ranks.size):
                raise DataError(
                    f"--workers is {workers}, but the MPI job has {ranks.size}. Under mpiexec, "
                    "leave out --workers, and use the mpiexec of the library that mpi4py loads."
                )
            if rank:
                nowhere = stack.enter_context(open(os.devnull, "w"))
                stack.enter_context(contextlib.redirect_stdout(nowhere))
                stack.enter_context(contextlib.redirect_stderr(nowhere))
            yield
    except Error:
        if rank:  # every rank has raised
            raise typer.Exit(1) from None
        raise
