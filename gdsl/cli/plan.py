"""What a task's data and settings come to, before `gdsl train` trains."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from gdsl.errors import DataError
from gdsl.training.checkpoint import Checkpoint, Meaning
from gdsl.training.encoding import Encoding
from gdsl.training.loop import Trainer
from gdsl.training.settings import Settings


class Plan(NamedTuple):
    settings: Settings  # with every choice filled in
    trainer: Trainer
    encoding: Encoding
    meaning: Meaning
    notes: list[str]
    # Called after training, for more to report: as facts for JSON, and as text.
    findings: Callable[[], tuple[dict[str, Any], str]] = lambda: ({}, "")


def require_same_data(saved: Checkpoint | None, checksum: str, settings: Settings) -> None:
    if saved and checksum != saved.meaning.fingerprint:
        raise DataError(
            f"The data in {settings.data} is not what the run began with: a file or a reading "
            "option has changed. Restore it, or start another run."
        )
