"""The variables of a function that the interpreter is running."""

from __future__ import annotations

import dataclasses
import inspect
import types
from collections.abc import Callable
from typing import Any

from gdsl.errors import CompileError
from gdsl.frontend.accumulators import Carried
from gdsl.frontend.context import current
from gdsl.frontend.control import Path, usable
from gdsl.frontend.definitions import File, FunctionNode, signature_of
from gdsl.frontend.tracer import Tracer


@dataclasses.dataclass(eq=False)
class Frame:
    function: types.FunctionType  # the real one around it, which has the globals
    file: File
    name: str
    depth: int  # of the trace's loops and conditions on entry
    parent: Frame | None = None
    is_comprehension: bool = False
    variables: dict[str, Any] = dataclasses.field(default_factory=dict)
    declared: dict[str, str] = dataclasses.field(default_factory=dict)  # "global" or "nonlocal"
    yielded: list[Any] = dataclasses.field(default_factory=list)
    exits: list[Path] = dataclasses.field(default_factory=list)
    edge_loops: list[Any] = dataclasses.field(default_factory=list)  # None for an ordinary loop

    def owner_of(self, name: str) -> Frame | None:
        frame: Frame | None = self
        while frame is not None and name not in frame.variables:
            frame = frame.parent
        return frame

    def read(self, name: str) -> Any:
        if owner := None if self.declared.get(name) == "global" else self.owner_of(name):
            value = owner.variables[name]
            return value.read() if isinstance(value, Carried) else usable(value)
        outside, free = current().interpreter.outside, self.function.__code__.co_freevars
        if name in free:
            cell = f"{outside.source_of(self.function)}.__closure__[{free.index(name)}]"
            return outside.admit(f"{cell}.cell_contents", name)
        return outside.global_(self.function, name)

    def write(self, name: str, value: Any) -> None:
        if isinstance(value, Tracer) and value.node.args and not value.node.name:
            value.node.name = name
        trace, owner = current(), self
        if self.declared.get(name) == "global":
            trace.interpreter.outside.write(self.function.__globals__, name, value, is_item=True)
            return
        if name in self.declared:
            found = self.parent and self.parent.owner_of(name)
            if not found or len(trace.control) > found.depth:
                raise CompileError(
                    f"`{name}` belongs to another function, and is changed in an edge loop, in a "
                    "branch on data, or after that function has returned.",
                    "Return the new value instead.",
                )
            owner = found
        owner.variables[name] = value

    def path(self, kind: str, value: Any = None) -> Path:
        return Path(kind, tuple(current().control), dict(self.variables), value)


class Closure:
    """A function that was defined while tracing."""

    def __init__(self, node: FunctionNode, frame: Frame, defaults: dict[str, Any]) -> None:
        self.node, self.frame, self.defaults = node, frame, defaults
        self.__name__ = self.__qualname__ = getattr(node, "name", "<lambda>")
        self.__signature__: inspect.Signature = signature_of(node.args)

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        return current().interpreter.call(self, args, keywords)


class Generator:
    """A generator expression. As in Python it runs when it is first read, and only once."""

    def __init__(self, run: Callable[[], list[Any]]) -> None:
        self._run, self._items = run, None

    def _pending(self) -> list[Any]:
        if self._items is None:
            self._items = self._run()  # type: ignore[assignment]
        return self._items  # type: ignore[return-value]

    def take(self) -> list[Any]:
        items = self._pending()[:]
        self._pending().clear()
        return items

    def __iter__(self) -> Generator:
        return self

    def __next__(self) -> Any:
        items = current().interpreter.fixed_items(self._pending(), "`next`")
        if not items:
            raise StopIteration
        return self._pending().pop(0)
