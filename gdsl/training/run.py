"""A run's folder, and training into it in a way that any interruption can resume from."""

from __future__ import annotations

import contextlib
import json
import math
import os
import shlex
import signal
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gdsl.errors import DataError, MissingExtraError, reporting_os_errors
from gdsl.frontend.program import trees
from gdsl.io.csv_writer import write_csv
from gdsl.native.files import write_atomically
from gdsl.runtime.ranks import current_ranks
from gdsl.training import choice, plot
from gdsl.training.checkpoint import Checkpoint
from gdsl.training.loop import Result, Trainer
from gdsl.training.plan import Plan
from gdsl.training.progress import say
from gdsl.training.settings import AUTO, Settings, without

CHECKPOINT, SETTINGS, METRICS = "checkpoint.safetensors", "settings.json", "metrics.csv"
PLOT, WEIGHTS, RESULT = "metrics.png", "weights.safetensors", "result.json"
_FILES = CHECKPOINT, SETTINGS, METRICS, PLOT, WEIGHTS, RESULT


class Interrupted(KeyboardInterrupt):
    """A signal stopped training, after a checkpoint was saved."""

    def __init__(self, number: int, folder: Path, epochs: int) -> None:
        command = f"gdsl train --resume {shlex.quote(str(folder))}"
        super().__init__(f"Stopped and saved, with {epochs} epochs done. To go on: {command}")
        self.number = number


class Run:
    """The checkpoint is written first and is all that is ever read. The rest is for people.

    On a ring every rank reads it, and only rank 0 writes.
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(os.path.expanduser(folder))
        self._ranks = current_ranks.get()
        self._writes = self._ranks.rank == 0
        if self.folder.exists() and not self.folder.is_dir():
            raise DataError(f"{self.folder} is a file, but a run is a folder.")

    @property
    def has_checkpoint(self) -> bool:
        return (self.folder / CHECKPOINT).exists()

    def checkpoint(self) -> Checkpoint:
        if not self.has_checkpoint:
            raise DataError(
                f"{self.folder} holds no run: it has no {CHECKPOINT}. "
                f"`gdsl train --out {self.folder}` makes one."
            )
        return Checkpoint.load(self.folder / CHECKPOINT)

    def holds(self, path: Path) -> bool:
        return path.name in _FILES and path.parent.resolve() == self.folder.resolve()

    def require_unused(self) -> None:
        if found := [name for name in _FILES if (self.folder / name).exists()]:
            resume = "--resume to continue it, " if CHECKPOINT in found else ""
            raise DataError(
                f"{self.folder} already holds a run's {found[0]}. Pass {resume}--overwrite to "
                "replace it, or choose another --out."
            )

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Make the folder, and keep other writers out. The lock goes when the process does."""
        with contextlib.ExitStack() as stack:
            try:
                self.folder.mkdir(parents=True, exist_ok=True)
                if sys.platform != "win32" and self._writes:
                    stack.callback(os.close, handle := os.open(self.folder, os.O_RDONLY))
                    _lock(handle)
            except BlockingIOError:
                raise DataError(f"Another process is training into {self.folder}.") from None
            except OSError as error:
                raise DataError(f"Cannot make {self.folder}: {error.strerror}.") from None
            yield

    def settled(
        self, given: dict[str, Any], resume: bool, overwrite: bool
    ) -> tuple[Settings, Checkpoint | None]:
        """The settings, of which the user has `given` some, and the checkpoint to go on from."""
        if resume and (self.has_checkpoint or not given):
            saved = self.checkpoint()
            if saved.settings.candidates and given.get("model") == AUTO:  # which has chosen
                given = without(given, ["model"])
            model = choice.saved_model(str(saved.settings.model), given.get("model"))
            return saved.settings.resumed_with(given | {"model": model}), saved
        if not overwrite:
            self.require_unused()
        if resume:  # it was killed before its first checkpoint
            say(f"{self.folder} has no checkpoint yet, so the run starts now.")
        return Settings(**given), None

    def train(self, plan: Plan, saved: Checkpoint | None, every: float) -> Result:
        """Save at the start, after `every` seconds, at the end, and on Ctrl-C or SIGTERM."""
        trainer = plan.trainer
        if saved:
            trainer.restore(saved.snapshot)
            say(f"Resuming after epoch {len(trainer.history)}.")
        due = 0.0

        def save() -> None:
            nonlocal due
            if not self._writes:
                return
            checkpoint = Checkpoint(plan.settings, plan.encoding, plan.meaning, trainer.snapshot())
            checkpoint.save(self.folder / CHECKPOINT)
            self._write_json(SETTINGS, checkpoint.settings.stored())
            self._write_metrics(trainer)
            due = time.monotonic() + every

        def after_step() -> None:
            # Read first, or a signal that came after the test would stop the run unsaved.
            stop = [number for own in self._ranks.gathered(signals[:1]) for number in own]
            if stop or trainer.finished or time.monotonic() >= due:
                save()
            if stop:
                self._draw(trainer)
                raise Interrupted(stop[0], self.folder, len(trainer.history))

        with _signals_deferred() as signals:
            self._ranks.gathered(None)  # every rank has seen the folder as it was
            if self._writes:
                self._clear()
            save()
            result = trainer.run(after_step=after_step)
            if self._writes:
                trainer.model.save(self.folder / WEIGHTS)
            self._draw(trainer)
        return result

    def finish(self, facts: dict[str, Any]) -> None:
        if self._writes:
            self._write_json(RESULT, facts)

    def _clear(self) -> None:
        """Remove what describes an earlier end, and the drafts of a writer that was killed."""
        drafts = [path for name in _FILES for path in self.folder.glob(f".{name}.*.tmp")]
        try:
            for path in (*(self.folder / name for name in (RESULT, WEIGHTS, PLOT)), *drafts):
                path.unlink(missing_ok=True)
        except OSError as error:
            raise DataError(f"Cannot replace {error.filename}: {error.strerror}.") from None

    def _write_metrics(self, trainer: Trainer) -> None:
        history = trainer.history
        columns = {"epoch": [e.number for e in history], "loss": [e.loss for e in history]}
        for name in ("loss", trainer.metric) if "val" in trainer.task.splits else ():
            columns[f"val_{name}"] = [epoch.val[name] for epoch in history]
        write_csv(self.folder / METRICS, columns)

    def _draw(self, trainer: Trainer) -> None:
        if trainer.history and self._writes:
            try:
                self._write(PLOT, plot.chart(trainer.history, trainer.metric, trainer.best_epoch))
            except MissingExtraError as error:
                say(f"{error} The figures are in {METRICS}.")

    def _write_json(self, name: str, facts: dict[str, Any]) -> None:
        self._write(name, (as_json(facts, indent=2) + "\n").encode())

    def _write(self, name: str, content: bytes) -> None:
        with reporting_os_errors(f"write {self.folder / name}"):
            write_atomically(self.folder / name, content)


def as_json(facts: dict[str, Any], indent: int | None = None) -> str:
    """With null for a score that is undefined, since JSON has no NaN."""
    plain = trees.mapped(lambda v: None if isinstance(v, float) and math.isnan(v) else v, facts)
    return json.dumps(plain, indent=indent)


def _lock(handle: int) -> None:
    import fcntl

    try:
        fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise
    except OSError:  # some network file systems cannot lock a folder
        return


@contextlib.contextmanager
def _signals_deferred() -> Iterator[list[int]]:
    """Gives the list of signals so far. A step is not cut short, unless a second one comes."""
    received: list[int] = []

    def note(number: int, frame: Any) -> None:
        if received:
            raise KeyboardInterrupt
        received.append(number)

    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                stack.callback(signal.signal, number, signal.signal(number, note))
        yield received
