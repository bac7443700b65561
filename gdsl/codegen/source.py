"""A builder for kernel source, and the finished source."""

from __future__ import annotations

import contextlib
import functools
import os
import re
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

from gdsl.codegen.parameters import Parameter
from gdsl.errors import SourceLine
from gdsl.ir.printer import Names


class Source:
    def __init__(self, name: str, text: str, parameters: list[Parameter], own: set[str]) -> None:
        self.name, self.text, self.parameters, self._own = name, text, parameters, own

    @functools.cached_property
    def structure(self) -> str:
        """The text without comments or the user's names, so that like layers share their code."""
        numbers: dict[str, str] = {}

        def renumber(match: re.Match[str]) -> str:
            word = match[0]
            return numbers.setdefault(word, f"_{len(numbers)}") if word in self._own else word

        code = re.sub(r",\n +", ", ", re.sub(r"\s*#.*", "", self.text))
        return re.sub(r"(?<![\w\".])[A-Za-z_]\w*\b(?![=\"])", renumber, code)


class Writer:
    def __init__(self, reserved: Iterable[str]) -> None:
        self.names = Names(reserved)
        self.quoted: dict[SourceLine, None] = {}
        self._last_quoted: SourceLine | None = None
        self._parameters: dict[Hashable, tuple[str, str]] = {}
        self._helpers: dict[str, str] = {}
        self._preamble: list[str] = []
        self._lines: list[str] = []
        self._depth = 1

    def line(self, text: str) -> None:
        self._lines.append("    " * self._depth + text)

    def at_top(self, text: str) -> None:
        self._preamble.append(f"    {text}")

    def assign(self, wanted: str, expression: str) -> str:
        name = self.names.new(wanted)
        self.line(f"{name} = {expression}")
        return name

    @contextlib.contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.line(f"{header}:")
        self._depth += 1
        length = len(self._lines)
        yield
        if all(line.lstrip().startswith("#") for line in self._lines[length:]):
            self.line("pass")
        self._depth -= 1

    def quote(self, line: SourceLine | None) -> None:
        """Show the user's line above the code that comes from it."""
        if line is not None and line != self._last_quoted:
            self.quoted[line], self._last_quoted = None, line
            comment = f"# {os.path.basename(line.file)}:{line.number}  {line.text}"
            self.line(" ".join(comment.splitlines()).rstrip())

    def parameter(self, what: Parameter, wanted: str, annotation: str) -> str:
        if what not in self._parameters:
            self._parameters[what] = self.names.new(wanted), annotation
        return self._parameters[what][0]

    def helper(self, wanted: str, definition: str) -> str:
        """A name defined above the kernel."""
        if definition not in self._helpers:
            self._helpers[definition] = self.names.new(wanted)
        return self._helpers[definition]

    def finish(self, wanted: str, leading: str, imports: str = "", result: str = "") -> Source:
        """`leading` are the parameters that the launcher passes itself."""
        name = self.names.new(wanted)
        declared = [leading, *(f"{n}: {annotation}" for n, annotation in self._parameters.values())]
        header, indent = [f"def {name}({declared[0]}"], " " * len(f"def {name}(")
        for declaration in filter(None, declared[1:]):
            if len(header[-1]) + len(declaration) < 96:
                header[-1] += f", {declaration}"
            else:
                header[-1:] = [f"{header[-1]},", indent + declaration]
        helpers = [f"{helper} = {definition}" for definition, helper in self._helpers.items()]
        ending = f") -> {result}:" if result else "):"
        above = [*filter(None, [imports]), *helpers]
        lines = [*above, *[""] * bool(above), "\n".join(header) + ending, *self._preamble]
        text = "\n".join([*lines, *(self._lines or ["    pass"])]) + "\n"
        parameters: list[Any] = list(self._parameters)
        return Source(name, text, parameters, self.names.issued)
