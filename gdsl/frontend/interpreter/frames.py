"""The variables of a function that the interpreter is running."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from gdsl.errors import CompileError
from gdsl.frontend.arrays.aliasing import memory_of, unshared
from gdsl.frontend.arrays.context import current
from gdsl.frontend.arrays.indexing import checked
from gdsl.frontend.arrays.tracer import Tracer
from gdsl.frontend.interpreter.run import running
from gdsl.frontend.language.accumulators import Carried
from gdsl.frontend.language.branches import Path, select, usable
from gdsl.frontend.language.definitions import (
    File,
    FunctionNode,
    is_library,
    nested_code,
    signature_of,
)
from gdsl.frontend.language.sequences import Edges, varies
from gdsl.ir import elementwise as ew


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

    @functools.cached_property
    def is_library(self) -> bool:
        return is_library(self.function)

    def mangled(self, attribute: str) -> str:
        """In a class, Python renames an attribute that starts with two underscores."""
        if not attribute.startswith("__") or attribute.endswith("__"):
            return attribute
        names = (name for code in nested_code(self.function.__code__) for name in code.co_names)
        return next((name for name in names if name.endswith(attribute)), attribute)

    def owner_of(self, name: str) -> Frame | None:
        frame: Frame | None = self
        while frame is not None and name not in frame.variables:
            frame = frame.parent
        return frame

    def read(self, name: str) -> Any:
        if owner := None if self.declared.get(name) == "global" else self.owner_of(name):
            value = owner.variables[name]
            value = value.read() if isinstance(value, Carried) else usable(value)
            changes = (current().effects.overwritten.get(id(part)) for part in memory_of(value))
            if any(change and change[2] == (owner, name) for change in changes):
                # Had it been changed on this path, the name would have been rebound.
                return unshared(value)
            return value
        captures, free = running().captures, self.function.__code__.co_freevars
        if name in free:
            cell = f"{captures.source_of(self.function)}.__closure__[{free.index(name)}]"
            return captures.admit(f"{cell}.cell_contents", name)
        return captures.global_(self.function, name)

    def write(self, name: str, value: Any) -> None:
        if isinstance(value, Tracer):
            value.call_it(name)
        trace, owner = current(), self
        if self.declared.get(name) == "global":
            running().captures.write(self.function.__globals__, name, value, is_item=True)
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
        return running().call(self, args, keywords)


class Choice:
    """`functions[kind[e]]`. Each is called, in a branch of its own."""

    def __init__(self, functions: Sequence[Any], key: Tracer) -> None:
        self.functions = functions
        self._key = key.like(checked(key, len(functions), "the list has {bound} functions"))

    def __eq__(self, other: object) -> bool:
        raise CompileError("A function that the data chooses is compared.", "Compare its index.")

    def __hash__(self) -> int:
        raise CompileError("A function that the data chooses is a key.", "Use its index.")

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        trace, result = current(), None
        for position, function in enumerate(self.functions):
            with trace.inside(taken := self._key == position):
                value = running().call(function, args, keywords)
            result = usable(select(taken, value, result)) if position else value
        return result


class Generator:
    """An iterator, which runs when it is first read and is empty afterwards.

    `reads` are the variables that it would see change if it ran step by step, as Python's does.
    """

    def __init__(
        self,
        run: Callable[[], list[Any]],
        reads: Iterable[str] = (),
        python_type: type = types.GeneratorType,
    ) -> None:
        self._run, self.reads, self.python_type = run, frozenset(reads), python_type
        self._left: list[Any] | None = None
        self._taken_under: list[list[Any]] = []  # the conditions on data of each reading
        current().effects.made(self)

    def take(self) -> list[Any]:
        control = current().effects.control_since(self)
        if self._left is not None and not control and not self._taken_under:
            items, self._left = self._left, []
            return items
        conditions = [entry.node for entry in control if isinstance(entry, Tracer)]
        opposites = {ew.not_(node) for node in conditions} | {
            node.args[0] for node in conditions if node.op is ew.not_
        }
        exclusive = all(opposites.intersection(earlier) for earlier in self._taken_under)
        if len(conditions) < len(control) or not exclusive:
            raise CompileError(
                "A generator is used up in an edge loop or in a branch on data, and read again.",
                "Make it a list, with `[...]`.",
            )
        effects = current().effects
        effects.generators += 1
        try:
            items = self._run() if self._left is None else self._left[:]
        finally:
            effects.generators -= 1
        if conditions:
            self._taken_under.append(conditions)
        else:
            self._left = []
        return items

    def __iter__(self) -> Iterator[Any]:
        return iter(Edges(items)) if varies(items := self.take()) else iter(items)

    def __next__(self) -> Any:
        current().effects.before_change(self)
        self._left = running().fixed_items(self.take(), "`next`")
        if not self._left:
            raise StopIteration
        return self._left.pop(0)
