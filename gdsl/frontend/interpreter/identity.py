"""`is` and `id` during tracing. They follow the real Python objects, not the traced ones."""

from __future__ import annotations

from typing import Any

import numpy as np

from gdsl.errors import CompileError
from gdsl.frontend.arrays.context import current
from gdsl.frontend.arrays.numbers import PLAIN_NUMBERS, Number
from gdsl.frontend.arrays.tracer import Tracer, described
from gdsl.frontend.interpreter.frames import Choice
from gdsl.frontend.interpreter.python_types import alternatives, follows_python, possible_types
from gdsl.frontend.interpreter.run import running
from gdsl.frontend.language.handles import Handle, TracedGraph
from gdsl.frontend.language.sequences import Position
from gdsl.frontend.program.recorder import Source


def _source(value: Any) -> Source:
    """Where the real object is found at each call, if it comes from outside."""
    captures = running().captures
    if origin := captures.origins.get(id(value)) or captures.replaced.get(id(value)):
        return origin.source
    return value.source if isinstance(value, Tracer | Number | TracedGraph) else ""


def _is_one_number(value: Any) -> bool:
    return isinstance(value, Position) or (
        isinstance(value, Tracer) and not value.ndim and not value.source
    )


def _options(value: Any) -> list[Any]:
    return list(value.functions if isinstance(value, Choice) else alternatives(value))


def identical(left: Any, right: Any) -> bool:
    if isinstance(left, Handle) and isinstance(right, Handle):
        raise CompileError("Vertices and edges are not compared with `is`.", "Use `==`.")
    if left is right:
        return True
    answers = {_identical(a, b) for a in _options(left) for b in _options(right)}
    if len(answers) > 1:
        raise CompileError(
            "Whether these are one object depends on a branch on data.",
            "Test the branch's condition, or compare the values with `==`.",
        )
    return answers.pop()


def _identical(left: Any, right: Any) -> bool:
    if left is right or left is None or right is None:
        return left is right
    for data, other in ((left, right), (right, left)):
        if not _is_one_number(data):
            continue
        if isinstance(other, bool | np.bool_):
            raise CompileError("Data is compared with `is`.", "Test the value itself: `if a:`.")
        # NumPy makes each of its numbers anew, but for the two truth values.
        shared = follows_python([data]) or np.bool_ in possible_types(data)
        if shared and (_is_one_number(other) or isinstance(other, (Number, *PLAIN_NUMBERS))):
            raise CompileError("Data is compared with `is`.", "Use `==`.")
    if isinstance(left, Tracer) and isinstance(right, Tracer) and _read_one_state(left, right):
        raise CompileError(
            "A parameter's arrays are compared with `is`.", "Compare the parameters themselves."
        )
    recorder, sides = current().recorder, (left, right)
    sources = [
        recorder.hold(side) if isinstance(side, float | np.generic) else _source(side)
        for side in sides
    ]
    if all(sources):
        return recorder.pin(recorder.let(" is ".join(sources)), "which objects are the same")
    left, right = (side.pinned() if isinstance(side, Number) else side for side in sides)
    return left is right


def _read_one_state(left: Tracer, right: Tracer) -> bool:
    """Then each may be its array, or a view of all of it."""
    if type(left) is not Tracer or type(right) is not Tracer or left.node is not right.node:
        return False
    return bool(left.argument and right.argument) and left.node in current().state_values.values()


def address(value: Any) -> Any:
    """`id(value)`"""
    if _is_one_number(value) or isinstance(value, Handle | Number) or len(_options(value)) > 1:
        raise CompileError(
            f"Here {described(value)} has no `id` of its own, since it stands for many.",
            "Compare the values with `==`.",
        )
    source = _source(value)
    return Number(current().recorder.let(f"id({source})"), "an `id`") if source else id(value)
