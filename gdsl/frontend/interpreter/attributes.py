"""Attribute access on traced values and on parameters.

`is_optional` is set where the user's code continues after an `AttributeError`. The error must then
be the one that Python would raise, and attributes that only the traced object has must stay hidden.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from gdsl.errors import CompileError
from gdsl.frontend.arrays import integers
from gdsl.frontend.arrays.context import current
from gdsl.frontend.arrays.numbers import Number
from gdsl.frontend.arrays.state import OWN_ATTRIBUTES, State
from gdsl.frontend.arrays.tracer import Tracer, as_tracer, described
from gdsl.frontend.interpreter import python_types
from gdsl.frontend.interpreter.run import running


def of_stand_in(owner: Any, name: str, is_optional: bool) -> Any:
    if name == "__class__":
        return running().call_with(type, owner)
    if is_optional and not python_types.has_attribute(owner, name):
        raise _absent(python_types.possible_types(owner)[0], name)
    if isinstance(owner, Number):
        is_pythons = hasattr(owner.example, name) and not hasattr(np.ndarray, name)
        owner = owner.pinned() if is_pythons or name in ("real", "imag") else as_tracer(owner)
    if name == "dtype" and isinstance(owner, Tracer) and python_types.in_users_code():
        return integers.dtype_seen(owner)
    try:
        return getattr(owner, name)
    except AttributeError:
        if not is_optional:
            raise
    raise CompileError(
        f"gdsl does not compile `{name}` of {described(owner)}.",
        "Write it with the operations in the language reference.",
    )


def is_set_on(state: State, name: str) -> bool:
    """Whether it belongs to the object, as a tag of the user's does, and not to its array."""
    if name in OWN_ATTRIBUTES or hasattr(np.ndarray, name):
        return False
    return name in vars(state) or hasattr(type(state), name)


def of_state(state: State, name: str, is_optional: bool) -> Any:
    """What it has as an array."""
    if name in (*OWN_ATTRIBUTES, "__class__"):
        return getattr(state, name)
    if is_optional and not hasattr(np.ndarray, name):
        trace = current()
        source = running().captures.source_of(state)
        trace.recorder.require(f"{name!r} not in vars({source})", name)
        raise _absent(type(state), name)
    return getattr(as_tracer(state), name)


def _absent(kind: type, name: str) -> AttributeError:
    error = AttributeError(f"{kind.__name__!r} object has no attribute {name!r}")
    running().raised_on_purpose.append(error)
    return error
