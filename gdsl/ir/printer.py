"""A program as text, and names for its values."""

from __future__ import annotations

import keyword
import re
from collections.abc import Hashable, Iterable, Sequence

from gdsl.ir.core import Node, walk
from gdsl.ir.leaves import CONSTANT, INPUT, constant_array

_HIDDEN = "port token rule shape space columns derived private zero_wins dtype".split()


class Names:
    """Unique identifiers, as close as possible to the requested ones."""

    def __init__(self, reserved: Iterable[str] = ()) -> None:
        self._taken = {*keyword.kwlist, *reserved}
        self._last: dict[str, int] = {}
        self._known: dict[Hashable, str] = {}
        self.issued: set[str] = set()

    def new(self, wanted: str) -> str:
        stem = re.sub(r"\W+", "_", wanted, flags=re.ASCII).strip("_") or "value"
        name = stem = f"n{stem}" if stem[0].isdigit() else stem
        while name in self._taken:
            self._last[stem] = self._last.get(stem, 1) + 1
            name = f"{stem}_{self._last[stem]}"
        self._taken.add(name)
        self.issued.add(name)
        return name

    def of(self, node: Node) -> str:
        if node not in self._known:
            self._known[node] = self.new(label(node))
        return self._known[node]


def label(node: Node) -> str:
    return node.name or getattr(node.attrs.get("reducer"), "name", node.op.name)


def format_type(node: Node) -> str:
    """`V[8,8]` is a row of 8 × 8 for each vertex, `[8,8]` is a global."""
    dtype = "" if node.is_float else f" {node.dtype}"
    return f"{node.space or ''}[{','.join(map(str, node.shape))}]{dtype}"


def format_program(outputs: Sequence[Node]) -> str:
    names = Names()

    def spell(node: Node) -> str:
        if node.op is CONSTANT and node.size == 1:
            return str(constant_array(node).ravel()[0])
        return names.of(node)

    lines = []
    for node in walk(outputs):
        if node.op is CONSTANT and node.size == 1:
            continue
        attrs = [f"{key}={value}" for key, value in node.attrs.items() if key not in _HIDDEN]
        operands = ", ".join([*map(spell, node.args), *attrs])
        call = node.op.name if node.op in (INPUT, CONSTANT) else f"{node.op.name}({operands})"
        lines.append(f"{names.of(node)}: {format_type(node)} = {call}")
    return "\n".join([*lines, f"return {', '.join(map(spell, outputs))}"])
