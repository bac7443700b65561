"""The state of one interpreter run: its frames, its guards, and the source line for errors."""

from __future__ import annotations

import abc
import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from gdsl.errors import ArgumentError, CompileError, DeviceError, Error, SourceLine
from gdsl.frontend.arrays.context import current
from gdsl.frontend.arrays.host import Host
from gdsl.frontend.arrays.trace import Trace
from gdsl.frontend.arrays.tracer import Tracer, described
from gdsl.frontend.interpreter.captures import Captures
from gdsl.frontend.language.handles import Handle
from gdsl.frontend.language.sequences import Edges
from gdsl.frontend.program.recorder import Source
from gdsl.ir.core import at_line, current_line, live_nodes

if TYPE_CHECKING:
    from gdsl.frontend.interpreter.frames import Frame

MOST_OPERATIONS = 200_000
# Their lines say less than the line that called them.
_PLUMBING = ("gdsl.nn.functional", "gdsl.nn.module", "gdsl.nn.basic")


class Run(Host, abc.ABC):
    def __init__(self, trace: Trace) -> None:
        self.trace, self.captures = trace, Captures(trace)
        trace.host = self
        self._most_nodes = live_nodes() + MOST_OPERATIONS
        self.frames: list[Frame] = []
        self.raised_on_purpose: list[BaseException] = []
        self.catchers: list[Callable[[], Any]] = []  # each gives the classes of an open `except`
        self._blamed: dict[int, tuple[BaseException, SourceLine | None, list[Any]]] = {}
        self.made, self.before_change = trace.effects.made, trace.effects.before_change

    @contextlib.contextmanager
    def at(self, frame: Frame, number: int) -> Iterator[None]:
        trace, line = self.trace, frame.file.line(number, frame.name)
        outer, is_ours = trace.user_line, frame.is_library
        trace.user_line = outer if is_ours else line
        plumbing = is_ours and frame.function.__module__ in _PLUMBING
        try:
            if live_nodes() > self._most_nodes:
                raise CompileError(
                    f"This function has grown past {MOST_OPERATIONS:,} operations, since its "
                    "loops are unrolled.",
                    "Compile the loop's body and call it from Python, or work on whole arrays.",
                )
            if plumbing or line == current_line():
                yield
            else:
                with at_line(line):
                    yield
        except Exception as error:
            self._blamed.setdefault(id(error), (error, trace.user_line, trace.control[:]))
            raise
        finally:
            trace.user_line = outer

    @contextlib.contextmanager
    def catching(self, catchers: list[Callable[[], Any]]) -> Iterator[None]:
        outer, self.catchers = self.catchers, [*self.catchers, *catchers]
        try:
            yield
        finally:
            self.catchers = outer

    def origin_of(self, error: BaseException) -> tuple[SourceLine | None, list[Any]]:
        """The line that raised it, and the loops and branches around that."""
        return self._blamed.get(id(error), (error, None, []))[1:]

    def explained(self, error: Exception) -> Exception:
        """`error` as the user should see it."""
        line = self.origin_of(error)[0] or _line_in_traceback(error)
        if isinstance(error, CompileError):
            error.at = error.at or line
            return error
        if any(error is known for known in self.raised_on_purpose) and line:
            error.add_note(str(line))
            return error
        if isinstance(error, MemoryError):
            return DeviceError(f"Out of memory while compiling: {error}")
        if isinstance(error, Error) or any(error is known for known in self.raised_on_purpose):
            return error
        if isinstance(error, AttributeError) and (members := _members_of(error.obj)):
            problem = f"There is no `{error.name}` on {described(error.obj)}."
            return CompileError(problem, members, line)
        advice = (
            "Either plain Python fails here too, or this is outside the language. Run it under "
            "`gdsl.device('python')` to see which."
        )
        kind = ArgumentError if isinstance(error, TypeError) else CompileError
        explained = kind(f"{type(error).__name__}: {error}", advice, line)
        explained.__cause__ = error if "compile" in os.environ.get("GDSL_LOG", "") else None
        return explained

    def call_with(self, function: Any, /, *args: Any, **keywords: Any) -> Any:
        """A call that does not come from the syntax tree."""
        site, self.call_site = self.call_site, None
        try:
            return self.call(function, args, keywords)
        finally:
            self.call_site = site

    @abc.abstractmethod
    def call(self, function: Any, args: Sequence[Any], keywords: dict[str, Any]) -> Any: ...

    @abc.abstractmethod
    def attribute(self, owner: Any, name: str, is_optional: bool = False) -> Any: ...

    @abc.abstractmethod
    def truth(self, value: Any) -> Any: ...

    @property
    def is_catching(self) -> bool:  # type: ignore[override]
        return bool(self.catchers)

    def contents(self, value: Any) -> Any:
        return self.captures.contents(value)

    def name_outside(self, value: Any) -> str | None:
        origin = self.captures.origins.get(id(value))
        return origin.name if origin else None

    def source_of(self, value: Any) -> Source:
        return self.captures.source_of(value)

    def set_outside(self, owner: Any, name: str, value: Any) -> None:
        self.captures.write(owner, name, value)


def running() -> Run:
    run = current().host
    assert isinstance(run, Run)
    return run


def _members_of(value: Any) -> str:
    """What to write instead of an attribute that one of our stand-ins lacks."""
    return value.members if isinstance(value, Handle | Tracer | Edges) else ""


def _line_in_traceback(error: BaseException) -> SourceLine | None:
    line, entry = None, error.__traceback__
    while entry is not None:
        frame = entry.tb_frame
        if not (frame.f_globals.get("__name__") or "").startswith(("gdsl", "numpy", "contextlib")):
            line = SourceLine(frame.f_code.co_filename, entry.tb_lineno, frame.f_code.co_name, "")
        entry = entry.tb_next
    return line
