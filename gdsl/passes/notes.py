"""What the passes did and why, collected for `gdsl.explain`."""

from __future__ import annotations

import contextlib
import contextvars
from typing import Literal, NamedTuple

from gdsl.contexts import setting
from gdsl.errors import SourceLine
from gdsl.ir.core import Node

Action = Literal["hoisted", "swapped", "fused", "recomputed", "stored", "skipped", "computed once"]


class Note(NamedTuple):
    action: Action
    text: str
    line: SourceLine | None


_notes = contextvars.ContextVar[dict[Note, None] | None]("notes", default=None)


def collecting(notes: dict[Note, None]) -> contextlib.AbstractContextManager[None]:
    return setting(_notes, notes)


def note(action: Action, node: Node, text: str) -> None:
    if (notes := _notes.get()) is not None:
        notes[Note(action, text, node.line)] = None
