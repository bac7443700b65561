"""Nested blocks of a kernel's source. A value goes in the outermost one that has its operands."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gdsl.codegen.source import Writer
from gdsl.errors import SourceLine


class Value(NamedTuple):
    """A variable, and the block in which it is known."""

    name: str
    scope: Scope

    def __str__(self) -> str:
        return self.name


class Scope:
    """A block joins its parent when it closes, so what is hoisted out of it comes before it."""

    def __init__(self, out: Writer, depth: int = 0) -> None:
        self.out, self.depth = out, depth
        self._entries: list[tuple[str, SourceLine | Scope | None]] = []
        self._known: dict[str, tuple[Value, ...]] = {}

    def line(self, text: str, origin: SourceLine | None = None) -> None:
        self._entries.append((text, origin))

    def variable(self, wanted: str, expression: str) -> Value:
        """A new variable, which may be assigned again."""
        value = Value(self.out.names.new(wanted), self)
        self.line(f"{value} = {expression}")
        return value

    def let(self, wanted: str, expression: str, origin: SourceLine | None = None) -> Value:
        """An expression that has one value throughout the block. It is computed once."""
        return self.unpack([wanted], expression, origin)[0]

    def unpack(
        self, wanted: Sequence[str], expression: str, origin: SourceLine | None = None
    ) -> tuple[Value, ...]:
        if expression not in self._known:
            values = tuple(Value(self.out.names.new(name), self) for name in wanted)
            self._known[expression] = values
            self.line(f"{', '.join(map(str, values))} = {expression}", origin)
        return self._known[expression]

    @contextlib.contextmanager
    def block(self, header: str) -> Iterator[Scope]:
        inner = Scope(self.out, self.depth + 1)
        yield inner
        self._entries.append((header, inner))

    @contextlib.contextmanager
    def loop(self, wanted: str, *bounds: object) -> Iterator[Value]:
        """A loop over `range(*bounds)`. Yields its counter, whose scope is the body."""
        name = self.out.names.new(wanted)
        if len(bounds) < 3:
            with self.block(f"for {name} in range({', '.join(map(str, bounds))})") as body:
                yield Value(name, body)
            return
        # With a step, Numba's `range` would spend a 64-bit division on counting the iterations.
        first, last, step = bounds
        self.line(f"{name} = {first}")
        with self.block(f"while {name} < {last}") as body:
            yield Value(name, body)
            body.line(f"{name} += {step}")

    def write(self) -> None:
        for text, detail in self._entries:
            if isinstance(detail, Scope):
                with self.out.block(text):
                    detail.write()
            else:
                self.out.quote(detail)
                self.out.line(text)


def deepest(*scopes: Scope) -> Scope:
    return max(scopes, key=lambda scope: scope.depth)
