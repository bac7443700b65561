"""Which exceptions the user's `except` may catch during tracing.

A kernel raises nothing, so a handler that waits for an error from the data is refused. And a trace
can fail where Python would not, so only an error that is surely Python's reaches a handler.
"""

from __future__ import annotations

import ast
import builtins
import contextlib
import dis
import inspect
import re
import traceback
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.exceptions import AxisError

from gdsl.errors import CompileError
from gdsl.frontend.interpreter.python_types import in_users_code
from gdsl.frontend.interpreter.run import running
from gdsl.frontend.language.definitions import definition_of, is_library, nested_code

_STAND_IN = re.compile(
    r"'(\w+\.)*(Tracer|Stack|EdgeArray|Number|Vertex|Edges?|Each|Position|TracedGraph|Closure|"
    r"Choice|Generator)'"
)
# These only pass on what Python raises.
_PASSING = """assignments builtin_api calls captures context expressions frames functions layers
    library_calls lookups numbers operators python_api recorder run sequences state statements
    tracer uninterpreted"""
_FROM_DATA = """BaseException Exception ArithmeticError ZeroDivisionError OverflowError
    FloatingPointError ValueError LinAlgError"""


def may_raise(what: str, advice: str, *errors: type[BaseException]) -> None:
    """For some data, plain Python would raise one of `errors` here."""
    catchers = running().catchers
    for caught in catchers if catchers and in_users_code() else ():
        if error := next((error for error in errors if issubclass(error, caught())), None):
            raise CompileError(
                f"{what} may raise `{error.__name__}` for some data, but a kernel never does, so "
                "the `except` around it would be passed over.",
                advice,
            )


def numpy_may_raise() -> None:
    """NumPy can be told to raise where its arithmetic gives NaN or infinity."""
    catchers, advice = running().catchers, "Test the result with `np.isfinite`."
    if catchers and "raise" in np.geterr().values():
        may_raise("NumPy", advice, FloatingPointError)
    if any(not issubclass(ValueError, caught()) for caught in catchers):
        may_raise("NumPy", advice, RuntimeWarning)


def require_catchable(error: BaseException, depth: int) -> None:
    """`error` has reached a handler that lies within `depth` loops and branches."""
    run = running()
    if isinstance(error, CompileError):
        raise error
    line, control = run.origin_of(error)
    if any(getattr(entry, "parent", True) is not None for entry in control[depth:]):
        raise CompileError(
            f"{error!r} is raised in an edge loop or a branch on data, and caught outside it.",
            "Test for the case instead.",
            line,
        )
    modules = (f.f_globals.get("__name__") or "" for f, _ in traceback.walk_tb(error.__traceback__))
    ours = [name.split(".")[-1] for name in modules if name.startswith(("gdsl.front", "gdsl.ir"))]
    if isinstance(error, AxisError) or any(error is known for known in run.raised_on_purpose):
        return
    if (isinstance(error, TypeError) and _STAND_IN.search(str(error))) or set(ours) - set(
        _PASSING.split()
    ):
        raise CompileError(
            f"gdsl cannot compile this line, and plain Python may not raise here: {error}",
            "Mend the line, or test for the case instead of catching it.",
            line,
        )


def of_manager(manager: Any) -> list[Callable[[], Any]]:
    """The errors that a context manager may swallow."""
    if isinstance(manager, contextlib.suppress):
        return [lambda: vars(manager)["_exceptions"]]
    if inspect.isgenerator(body := getattr(manager, "gen", None)):
        known = vars(builtins) | {"LinAlgError": np.linalg.LinAlgError}
        return [lambda: tuple(known[name] for name in _caught_names(body.gi_code) if name in known)]
    leave = getattr(type(manager), "__exit__", None)
    if inspect.isfunction(leave) and not is_library(leave) and (found := definition_of(leave)):
        results = (x.value for x in ast.walk(found.node) if isinstance(x, ast.Return) and x.value)
        if any(getattr(result, "value", True) for result in results):
            return [lambda: BaseException]
    return []


def refuse_native_handlers(code: types.CodeType) -> None:
    """For code that Python runs itself, whose `except` we cannot follow."""
    for part in nested_code(code):
        for name in _caught_names(part):
            if name in _FROM_DATA.split():
                raise CompileError(
                    f"`{code.co_name}` catches `{name}`, which may depend on the data, and gdsl "
                    "cannot follow that `except`.",
                    "Test for the case instead, or write the `try` in the compiled function "
                    "itself, in a file or a notebook cell.",
                )


def _caught_names(code: types.CodeType) -> Iterator[Any]:
    steps = list(dis.get_instructions(code))
    for at, step in enumerate(steps):
        if step.opname == "PUSH_EXC_INFO" and steps[at + 1].opname == "POP_TOP":
            yield "BaseException"
        while step.opname in ("CHECK_EXC_MATCH", "CHECK_EG_MATCH"):
            at -= 1
            if not steps[at].opname.startswith(("LOAD", "BUILD_TUPLE")):
                break
            yield steps[at].argval
