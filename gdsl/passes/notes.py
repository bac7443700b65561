"""What the passes did and why, collected for `gdsl.explain`."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Literal, NamedTuple

from gdsl.errors import SourceLine
from gdsl.ir.core import Node

Action = Literal["hoisted", "swapped", "fused", "recomputed", "stored", "skipped", "computed once"]


class Note(NamedTuple):
    action: Action
    text: str
    line: SourceLine | None


_notes: contextvars.ContextVar[dict[Note, None] | None] = contextvars.ContextVar(
    "notes", default=None
)


@contextlib.contextmanager
def collecting(notes: dict[Note, None]) -> Iterator[None]:
    token = _notes.set(notes)
    try:
        yield
    finally:
        _notes.reset(token)


def note(action: Action, node: Node, text: str) -> None:
    if (notes := _notes.get()) is not None:
        notes[Note(action, text, node.line)] = None
