"""The trace in progress on this thread, if there is one."""

from __future__ import annotations

import contextvars
from typing import TYPE_CHECKING

import numpy as np

from gdsl.contexts import setting as setting
from gdsl.errors import CompileError
from gdsl.ir.core import FLOAT32

if TYPE_CHECKING:
    from gdsl.frontend.arrays.trace import Trace


active_trace: contextvars.ContextVar[Trace | None] = contextvars.ContextVar("trace", default=None)
# The float type of a call that has no float array. On "python", that of the call around it.
assumed_float = contextvars.ContextVar[np.dtype]("float", default=FLOAT32)


def current() -> Trace:
    trace = active_trace.get()
    if trace is None:
        raise CompileError(
            "A value from inside a compiled function is used after that function has returned.",
            "Return the value instead of keeping it.",
        )
    return trace
