"""The kernel view: a layer's lines beside the code that they became."""

from __future__ import annotations

import dataclasses
import functools
import re
from typing import Any, NamedTuple

from nicegui import ui
from pygments.lexers.python import PythonLexer
from pygments.token import Token

from gdsl.studio import review
from gdsl.studio.page.parts import Views, bar, box, button, choice, heading, text
from gdsl.studio.runs import Compiled, layer_title
from gdsl.studio.workspace import Workspace

_PASSES = {"forward": "Forward", "backward": "Backward"}
_TARGETS = {"cpu": "CPU source", "cuda": "CUDA source", "ptx": "PTX"}
_KINDS = {
    "advance": "edge loop",
    "scan": "edge scan",
    "edges": "each edge",
    "rows": "each row",
    "dense": "dense product",
    "global": "global",
}
_TOKENS = {
    Token.Keyword: "keyword",
    Token.Operator.Word: "keyword",
    Token.Name.Function: "function",
    Token.Name.Decorator: "function",
    Token.Literal: "literal",
    Token.Comment: "comment",
}
_QUOTED_LINE = re.compile(r"\s*(#|//) \S+\.py:\d+")


@dataclasses.dataclass(frozen=True)
class _Choice:
    part: str = "forward"
    target: str = "cpu"
    position: int | None = None  # None: the main one


class _Shown(NamedTuple):
    compiled: Compiled
    choice: _Choice
    ptx: dict[tuple[str, int], str]
    is_stale: bool


class KernelPanel:
    def __init__(self, workspace: Workspace, views: Views) -> None:
        self.workspace, self.choice = workspace, _Choice()
        self.chosen_in: Compiled | None = None
        with box("card kernels", "section"):
            views.redrawn(self._state, self._draw)

    def _state(self) -> _Shown | None:
        if not (compiled := self.workspace.compiled):
            return None
        if compiled is not self.chosen_in:
            self.chosen_in, self.choice = compiled, _Choice(self.choice.part, self.choice.target)
        project = self.workspace.project
        widths = review.widths(project, self.workspace.facts)
        is_stale = compiled.data != project.data or not any(
            (layer, inputs) == (compiled.layer, compiled.widths["inputs"])
            for layer, inputs in zip(project.layers, widths)
        )
        return _Shown(compiled, self.choice, dict(compiled.ptx), is_stale)

    def _chooser(self, **changes: Any) -> Any:
        def choose() -> None:
            self.choice = dataclasses.replace(self.choice, **changes)

        return choose

    def _draw(self, shown: _Shown | None) -> None:
        if not shown:
            heading("Kernels")
            with box("waiting faint"):
                text("Press Check on your function, or")
                ui.icon("memory")
                text("on any graph layer, to see the code that it becomes.")
            return
        compiled, chosen = shown.compiled, shown.choice
        about = "{}, {inputs} → {outputs}".format(layer_title(compiled.layer), **compiled.widths)
        with heading("Kernels", about + " (from before your last change)" * shown.is_stale):
            with box("segments"):
                for part, label in _PASSES.items():
                    choice(label, part == chosen.part, self._chooser(part=part, position=None))
            with box("segments"):
                for target, label in _TARGETS.items():
                    # CUDA source and PTX are of the same kernels, but the CPU has its own.
                    position = None if "cpu" in (target, chosen.target) else chosen.position
                    choose = self._chooser(target=target, position=position)
                    choice(label, target == chosen.target, choose)
        on_cpu, on_cuda = (compiled.plans[f"{chosen.part} {x}"] for x in ("cpu", "cuda"))
        plan = on_cpu if chosen.target == "cpu" else on_cuda
        if not (kernels := plan["kernels"]):
            text("This pass needs no kernel.", "waiting faint")
            return
        position = _main(kernels, chosen.part) if chosen.position is None else chosen.position
        kernel = kernels[position]
        with box("chips"):
            for n, each in enumerate(kernels):
                label = f"{n + 1} · {_KINDS.get(each['kind'], each['kind'])}"
                label += ", once" * each["once"]
                choice(label, n == position, self._chooser(position=n))
        with box("beside"):
            with box("stack"):
                with box("excerpts"):
                    for excerpt in kernel["excerpts"]:
                        _excerpt(**excerpt)
                cuda = on_cuda["kernels"]
                usual = cuda[_main(cuda, chosen.part)]["loads"] if cuda else {}
                _balance(kernel["loads"] or usual)
                if plan["notes"]:
                    text("What the compiler did", tag="h3")
                    for note in plan["notes"]:
                        text(note, "faint")
            with box("generated"):
                text(kernel["name"], "file-name")
                if chosen.target == "ptx":
                    self._ptx(compiled, chosen.part, position)
                else:
                    _source(kernel["source"], "Python")

    def _ptx(self, compiled: Compiled, part: str, position: int) -> None:
        fetch = functools.partial(self.workspace.fetch_ptx, compiled, part, position)
        if (part, position) not in compiled.ptx:
            fetch()
        if ptx := compiled.ptx[part, position]:
            _source(ptx, "Gas")
        else:
            with box("waiting faint"):
                text("The PTX appears here once it is compiled.")
                button("Compile it", fetch, style="link")


def _main(kernels: list[dict[str, Any]], part: str) -> int:
    """A pass over edges. A backward pass may begin by repeating the forward one."""
    order = range(len(kernels))[:: 1 if part == "forward" else -1]

    def rank(position: int) -> tuple[bool, ...]:
        kernel = kernels[position]
        is_own = any(excerpt["file"] == f"your {part}" for excerpt in kernel["excerpts"])
        return kernel["once"], not is_own, kernel["kind"] != "advance"

    return min(order, key=rank)


def _source(code: str, language: Any) -> None:
    lines = enumerate(code.split("\n"), 1)
    quoted = [n for n, line in lines if _QUOTED_LINE.match(line)]
    marks = [{"kind": "line", "line": n, "class": "marked"} for n in quoted]
    ui.codemirror(code, language=language, theme="githubLight", decorations=marks).disable()


def _excerpt(file: str, first: int, code: str, marked: list[int]) -> None:
    lines: list[list[tuple[Any, str]]] = [[]]
    for token, words in PythonLexer(ensurenl=False).get_tokens(code):
        head, *rest = words.split("\n")
        lines[-1].append((token, head))
        lines += [[(token, each)] for each in rest]
    with box("excerpt"):
        text(file, "file-name")
        with box("lines"):
            for line_number, tokens in enumerate(lines, first):
                with box("line" + " marked" * (line_number in marked)):
                    text(str(line_number), "number", "span")
                    for token, words in tokens:
                        text(words, next((_TOKENS[x] for x in _TOKENS if token in x), ""), "span")


def _balance(loads: dict[str, dict[str, float]]) -> None:
    if not (most := max((load["busiest"] for load in loads.values()), default=0)):
        return
    text("CUDA load balance on this graph", tag="h3")
    with box("bars balance"):
        for name, load in loads.items():
            text(name)
            with box("track"):
                bar(load["busiest"] / most, "graph" if name == "auto" else "dense")
            text(f"{load['busiest']:,} · {load['busiest'] / load['mean']:.1f}× the mean")
    text("Edges of the busiest worker under each mapping. The default is auto.", "faint")
