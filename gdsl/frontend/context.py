"""The trace in progress on this thread, if there is one."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Iterator
from typing import TYPE_CHECKING, TypeVar

from gdsl.errors import CompileError

if TYPE_CHECKING:
    from gdsl.frontend.trace import Trace

T = TypeVar("T")

active_trace: contextvars.ContextVar[Trace | None] = contextvars.ContextVar("trace", default=None)


def current() -> Trace:
    trace = active_trace.get()
    if trace is None:
        raise CompileError(
            "A value from inside a compiled function is used after that function has returned.",
            "Return the value instead of keeping it.",
        )
    return trace


@contextlib.contextmanager
def setting(variable: contextvars.ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
