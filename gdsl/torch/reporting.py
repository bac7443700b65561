"""`report`: what became of each module that has run compiled or patched."""

from __future__ import annotations

import collections
import contextvars
import sys
import types
from typing import Any

import torch

from gdsl.native.identity import IdentityCache

ACCELERATED = "accelerated"
_MOST_LINES = 1000


class Outcomes:
    """What one captured graph does with each module, by its path when the graph was captured."""

    def __init__(self, lines: list[tuple[str, str]], anchor_path: str) -> None:
        self.lines, self._anchor_path = lines, anchor_path

    def moved_to(self, anchor_path: str) -> list[tuple[str, str]]:
        """The lines for another module of the same form, whose first weight has that path."""
        old, new = self._anchor_path.split("."), anchor_path.split(".")
        while old and new and old[-1] == new[-1]:
            del old[-1], new[-1]
        if not anchor_path or not self._anchor_path:
            return self.lines
        parts = ((path.split("."), what) for path, what in self.lines)
        return [
            (".".join(filter(None, new + x[len(old) :] if x[: len(old)] == old else x)), what)
            for x, what in parts
        ]


class _Entry:
    """The lines of one model, layer or function."""

    def __init__(self, owner: Any) -> None:
        self.path = _path_in_callers(owner)
        self.counts: dict[str, collections.Counter[str]] = {}
        self.by_graphs: dict[Any, list[tuple[collections.Counter[str], str]]] = {}


class Log:
    """How often each module has met each outcome."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self.lines = collections.deque[tuple[str, collections.Counter[str]]](maxlen=_MOST_LINES)
        self._known = IdentityCache[_Entry]()

    def entry(self, owner: Any) -> _Entry:
        return self._known.get(id(owner)) or self._known.keep(owner, _Entry(owner))

    def counts(self, owner: Any, path: str = "") -> collections.Counter[str]:
        entry = self.entry(owner)
        if path not in entry.counts:
            inside = (
                dict(owner.named_modules()) if path and isinstance(owner, torch.nn.Module) else {}
            )
            full = ".".join(filter(None, [entry.path, path]))
            label = _label(inside.get(path, owner))
            entry.counts[path] = collections.Counter()
            self.lines.append((f"{full} = {label}" if full else label, entry.counts[path]))
        return entry.counts[path]

    @torch._disable_dynamo
    def add(self, owner: Any, outcome: str) -> None:
        self.counts(owner)[outcome] += 1


log = Log()


def _label(owner: Any) -> str:
    if isinstance(owner, types.FunctionType | types.MethodType | type):
        return owner.__name__
    text = repr(owner)
    return text if "\n" not in text and len(text) <= 60 else type(owner).__name__


def _path_in(model: Any, member: Any) -> str | None:
    if not isinstance(model, torch.nn.Module):
        return None
    named = model.named_parameters() if isinstance(member, torch.Tensor) else model.named_modules()
    return next((path for path, x in named if x is member), None)


def _path_in_callers(layer: Any) -> str:
    """In the outermost module that is running."""
    path, frame = "", sys._getframe()
    while frame.f_back and isinstance(layer, torch.nn.Module):
        frame = frame.f_back
        if frame.f_code.co_name == "_call_impl":
            path = _path_in(frame.f_locals.get("self"), layer) or path
    return path


class Call:
    """A block in which one model's captured graphs run."""

    def __init__(self, owner: Any, model: Any = None, by_module: bool = True) -> None:
        self._owner, self._by_module = owner, by_module
        self.model = owner if model is None else model
        self.graphs: list[tuple[Outcomes, Any]] = []

    def __enter__(self) -> None:
        self._token = _call.set(self)

    def __exit__(self, kind: Any, *_: Any) -> None:
        _call.reset(self._token)
        if kind is None:
            self.count()

    def count(self) -> None:
        known = log.entry(self._owner).by_graphs
        key = tuple([(outcomes, id(anchor)) for outcomes, anchor in self.graphs])
        if (found := known.get(key)) is None:
            lines = [
                x
                for graph, anchor in self.graphs
                for x in graph.moved_to(_path_in(self.model, anchor) or "")
            ]
            lines = lines or [("", "left to PyTorch: Dynamo captured no work on tensors")]
            lines = [(path if self._by_module else "", what) for path, what in lines]
            if len(known) > _MOST_LINES:
                known.clear()
            found = known[key] = [
                (log.counts(self._owner, path), what) for path, what in dict.fromkeys(lines)
            ]
        for counts, what in found:
            counts[what] += 1


_call: contextvars.ContextVar[Call | None] = contextvars.ContextVar("captured call", default=None)


def is_capturing() -> bool:
    return _call.get() is not None


def path_of(member: Any) -> str:
    """Of a module or a weight, in the model that is being called."""
    call = _call.get()
    return (call and _path_in(call.model, member)) or ""


def ran(outcomes: Outcomes, anchor: Any) -> None:
    call = _call.get() or Call(torch.compile)
    call.graphs.append((outcomes, anchor))
    if not is_capturing():
        call.count()


class _Report(str):
    __repr__ = str.__str__  # so that it reads well at a prompt


def report() -> str:
    """A line for each module that has run compiled or patched: "accelerated", or why not."""
    lines = [
        f"{label}: "
        + "; ".join(f"{what} ({n} call{'s' * (n > 1)})" for what, n in [*counts.items()])
        for label, counts in [*log.lines]
    ]
    return _Report("\n".join(lines) or "No layer has run compiled, or while PyG was patched.")
