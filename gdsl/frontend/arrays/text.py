"""Strings formatted from traced data. They hold a placeholder, so they can only be displayed."""

from __future__ import annotations

import sys
from typing import Any

from gdsl.errors import CompileError

_MARK = "<traced "
# A global of each function that Python runs on stand-ins: whether it has a way to show text.
SHOWS_TEXT = "__gdsl_shows_text__"


def placeholder(what: str) -> str:
    """For a stand-in's `__repr__` and `__format__`."""
    if not sys._getframe(2).f_globals.get(SHOWS_TEXT, True):
        raise _refusal()
    return f"{_MARK}{what}>"


def formatted(result: Any, parts: Any, has_data: bool) -> Any:
    """A precision, as in `%.3s`, may have cut the placeholder out of `result`."""
    if isinstance(result, str) and _MARK not in result:
        texts = [part for part in parts if isinstance(part, str)]
        if any("." in x for x in texts) and (has_data or any(_MARK in x for x in texts)):
            return f"{_MARK}text>"
    return result


def require_known(value: Any) -> None:
    """Refuse text from data, also in a list, a tuple or a dict."""
    if isinstance(value, str) and _MARK in value:
        raise _refusal()
    if isinstance(value, list | tuple | dict):
        for item in value.items() if isinstance(value, dict) else value[:]:
            require_known(item)


def _refusal() -> CompileError:
    return CompileError(
        "This uses text that is made from the data, which is not known while compiling.",
        "Compare or look up the value itself, as in `z[v] == 6`, or return it and format it "
        "outside.",
    )
