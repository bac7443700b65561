"""Guards: everything that a trace read from outside, written down as a Python function.

That function runs before each later call. It fetches the program's inputs by the paths on which the
trace found them (`args[0].first.weight`), and gives up if anything that steered the trace differs.
So a changed global is never stale, and another model of the same form reuses the trace.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

Source = str  # a variable of that function


def _raises(compute: Callable[[], Any], kind: type) -> bool:
    try:
        compute()
    except Exception as error:
        return type(error) is kind
    return False


class Recorder:
    def __init__(self, **arguments: Any) -> None:
        self._parameters = list(arguments)
        self._held: dict[str, Any] = {}
        self._values: dict[str, Any] = dict(arguments)
        self._sources: dict[str, Source] = {}
        self._lines: dict[str, None] = {}
        self._effects: list[str] = []

    def hold(self, value: Any) -> Source:
        """A source that is always this very object."""
        if value is None or type(value) in (bool, int, str):
            return f"({value!r})"
        name = self._sources.setdefault(f"held {id(value)}", f"held{len(self._held)}")
        self._held[name] = self._values[name] = value
        return name

    def let(self, expression: str) -> Source:
        if expression not in self._sources:
            name = f"s{len(self._sources)}"
            try:
                self._values[name] = self.value(expression)
            except Exception as error:  # a handler may go on, on a path that needs this failure
                fails = f"{self.hold(_raises)}(lambda: {expression}, {self.hold(type(error))})"
                self.require(fails, "what raises an error")
                raise
            self._sources[expression] = name
            self._lines[f"{name} = {expression}"] = None
        return self._sources[expression]

    def call(self, function: Callable[..., Any], *sources: Source) -> Source:
        return self.let(f"{self.hold(function)}({', '.join(sources)})")

    def value(self, expression: str) -> Any:
        """What `expression` is for the call that is being traced."""
        if expression in self._values:
            return self._values[expression]
        return eval(expression, self._values)

    def require(self, condition: str, subject: str) -> None:
        self._lines[f"if not ({condition}): return {subject!r}"] = None

    def pin(self, source: Source, subject: str) -> Any:
        """The trace holds only while `source` has the value that it has now."""
        value = self.value(source)
        same = f"{source} == {self.hold(value)}" if value == value else f"{source} != {source}"
        self.require(same, subject)
        return value

    def repeat(self, statement: str) -> None:
        """A side effect of the function, to be had again at each call."""
        self._effects.append(statement)

    def finish(self, results: str) -> Callable[..., Any]:
        """A function that gives `results` and the effects, or the name of what has changed."""
        lines = [
            f"def bind({', '.join(self._parameters)}):",
            "    try:",
            *(f"        {line}" for line in self._lines),
            f"        results = {results}",
            "    except Exception as error:",
            "        return repr(error)",
            *(["    def effects():"] if self._effects else ["    effects = None"]),
            *(f"        {effect}" for effect in self._effects),
            "    return *results, effects",
        ]
        namespace = dict(self._held)
        exec("\n".join(lines), namespace)
        return namespace["bind"]
