"""`Plan`: a run's resolved settings, its feature encoding and its trainer, before training."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from gdsl.training.checkpoint import Meaning
from gdsl.training.encoding import Encoding
from gdsl.training.loop import Trainer
from gdsl.training.settings import Settings


class Plan(NamedTuple):
    settings: Settings  # with every choice filled in
    encoding: Encoding
    meaning: Meaning
    trainer: Trainer
    notes: Sequence[str] = ()
    # Called after training, for more to report: as facts for JSON, and as text.
    findings: Callable[[], tuple[dict[str, Any], str]] = lambda: ({}, "")
