"""Checks on side effects: which mutations of Python objects tracing can reproduce.

An edge loop and both sides of a branch on data are traced once, so an object from outside them may
not be changed in them. Arrays are never really changed: the name is rebound, and the old value may
not be read again. A functor is the exception, and `gdsl.frontier` records what it changes.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from gdsl.errors import CompileError
from gdsl.frontend.arrays.scopes import Scope

if TYPE_CHECKING:
    from gdsl.frontend.arrays.trace import Trace

CHANGING_METHODS = frozenset(
    """append appendleft extend extendleft insert pop popleft popitem remove clear sort reverse
    rotate update subtract add discard setdefault move_to_end fill put resize send""".split()
)
_IMMUTABLE = (int, float, str, bytes, tuple, frozenset, range, type, np.generic, type(None))


class InPlace(Protocol):
    """The body of a functor, which may change arrays from outside."""

    def owns(self, array: Any) -> bool: ...

    def before_read(self, array: Any, keys: list[Any]) -> Any: ...

    def update(self, how: str, array: Any, key: Any, *operands: Any) -> Any: ...

    def returned(self, paths: list[Any]) -> list[Any]: ...


class Effects:
    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._births: dict[int, tuple[Any, tuple[Any, ...]]] = {}
        self._list_uses: dict[tuple[int, Scope], str] = {}
        # For the memory of each array that was changed in place: the error for reading it again,
        # and the variable that still holds it on the paths where nothing changed.
        self.overwritten: dict[int, tuple[Any, CompileError, Any]] = {}
        self.functor: InPlace | None = None  # whose body is running, and may change arrays
        self.generators = 0  # that are running to their end, where Python's might stop early

    def made(self, value: Any) -> Any:
        """Note the loops and branches within which a new object was made."""
        if not isinstance(value, _IMMUTABLE):
            self._births.setdefault(id(value), (value, tuple(self._trace.control)))
        return value

    def refuse_in_functor(self, what: str) -> None:
        if self.functor:
            raise CompileError(
                f"{what} cannot be compiled in a functor.",
                "Compute it first, in a vertex or edge function, and pass the result in.",
            )

    def control_since(self, value: Any) -> list[Any]:
        then, now = self._births.get(id(value), (value, ()))[1], self._trace.control
        shared = next((i for i, (a, b) in enumerate(zip(then, now)) if a is not b), len(then))
        return now[shared:]

    def before_change(self, target: Any) -> None:
        if isinstance(target, np.ndarray):
            raise CompileError("An array is changed in place.", "Build a new one instead.")
        if name := self._trace.host.name_outside(target):
            raise CompileError(
                f"`{name}` lies outside the compiled function, and is changed in it.",
                "Return the value instead.",
            )
        if not isinstance(target, _IMMUTABLE) and self.control_since(target):
            raise CompileError(
                f"A {type(target).__name__} is changed inside an edge loop or a branch on data, "
                "but was made outside it.",
                "Accumulate in a plain variable, or `append` to a list and reduce it afterwards.",
            )

    def use_list(self, target: list[Any], use: str) -> None:
        """One edge loop may "read" a list or "append" to it, but not both."""
        for entry in self.control_since(target) if id(target) in self._births else ():
            if (
                isinstance(entry, Scope)
                and self._list_uses.setdefault((id(target), entry), use) != use
            ):
                raise CompileError(
                    "A list is read in the edge loop that appends to it, so what it holds depends "
                    "on the order of the edges.",
                    "Finish the list first, and read it in a second loop.",
                )

    def overwrite(self, memory: tuple[Any, ...], variable: Any) -> None:
        error = CompileError(
            "An array is changed in place here, and read afterwards under another name.",
            "Write `a = a + b` instead of `a += b`, or copy the array first.",
            self._trace.user_line,
        )
        self.overwritten |= {id(part): (part, error, variable) for part in memory}

    def require_intact(self, memory: tuple[Any, ...]) -> None:
        for part in memory if self.overwritten else ():
            if id(part) in self.overwritten:
                raise self.overwritten[id(part)][1]
