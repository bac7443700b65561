"""A training run's output on stderr: notes, and the progress bar."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator


def say(text: str) -> None:
    print(text, file=sys.stderr)


def announce(name: str, notes: Iterable[str], counts: dict[str, int]) -> None:
    sizes = ", ".join(f"{count:,} {what}" for what, count in counts.items() if count)
    say("\n  ".join([f"{name}: {sizes}", *notes]))


@contextlib.contextmanager
def progress_bar(epochs: int, shown: bool, done: int = 0) -> Iterator[Callable[[str], None]]:
    """Gives a function to call after each epoch, with a status. It draws on stderr."""
    if not shown:
        yield lambda status: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

    console = Console(stderr=True, force_jupyter=False)
    columns = "epoch", MofNCompleteColumn(), BarColumn(20), TimeElapsedColumn()
    with Progress(
        *columns, "{task.description}", console=console, refresh_per_second=5, redirect_stdout=False
    ) as bar:
        task = bar.add_task("compiling" if done < epochs else "", total=epochs, completed=done)
        yield lambda status: bar.update(task, advance=1, description=status)
