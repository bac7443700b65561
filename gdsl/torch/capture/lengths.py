"""Decides which sizes of a captured graph may change between calls without a new program."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from gdsl.torch.aten.indexed import INDEXED
from gdsl.torch.capture.lowering import AtenCall, Slot
from gdsl.torch.capture.operations import Operation

SYMBOLIC = torch.SymInt, torch.SymFloat, torch.SymBool
_GATHERS = "index index_select gather embedding".split()
_LONGEST_SHORT_AXIS = 128  # such as a leading batch axis, or the columns of a table of neighbours


class Lengths:
    """Which of a graph's sizes count rows. The others are widths, which a program is built for."""

    def __init__(self, operations: Sequence[Operation], same: dict[Any, Any]) -> None:
        self._same = same
        calls = [call for x in operations if x.lowered for call in x.lowered.calls]
        self.indexed = {self.of(n) for call in calls for n in _indexed_lengths(call)}
        tables = [shape for call in calls if (shape := self._table_made_by(call))]
        self.tables = dict.fromkeys((self.of(n), self.of(k)) for n, k in tables)
        # These count vertices, graphs or edges, however few there are now.
        counts = {
            self.of(n)
            for call in calls
            for n in _indexed_lengths(call)[: 1 if call.name in _GATHERS else 2]
        }
        others = [k for _, k in tables] + [n for call in calls for n in self._other_axes(call)]
        short = [n for n in others if self.of(n) not in counts]
        self.widths: dict[Any, None] = dict.fromkeys(
            self.of(n) for n in short if _is_short(n) and getattr(self.of(n), "is_Symbol", False)
        )
        rows = {symbol for n in self.indexed for symbol in getattr(n, "free_symbols", ())}
        rows -= set(self.widths)
        for x in (x.example for x in operations if torch.is_tensor(x.example)):
            if not x.is_floating_point():  # an `edge_index` has its rows along its second axis
                continue
            symbols: list[set[Any]] = [getattr(self.of(n), "free_symbols", set()) for n in x.shape]
            has_rows = any(own & rows for own in symbols)
            for own in symbols[not has_rows :]:
                self.widths |= dict.fromkeys(own - rows)

    def _table_made_by(self, call: AtenCall) -> Sequence[Any]:
        """(N, k), for `x[ids]` with ids of that shape, or for `x[ids.flatten()].view(N, k, -1)`."""
        shape: Sequence[Any] = call.results[0].shape[:2] if call.results else ()
        if len(shape) < 2 or not _is_short(shape[1]) or self.of(shape[1]) == 1:
            return ()
        if _present_value(shape[0]) == 2:  # as in `x[edge_index]`, whose second axis counts edges
            return ()
        if call.name in ("index", "embedding"):
            ids = call.args[1][0] if call.name == "index" else call.args[1]
            is_table = isinstance(ids, Slot) and len(ids.shape) == 2 and ids.dtype is not torch.bool
            return shape if is_table else ()
        if call.name in ("view", "reshape") and call.args[0].shape:
            length = self.of(call.args[0].shape[0])
            is_table = length in self.indexed and length == self.of(shape[0]) * self.of(shape[1])
            return shape if is_table and call.results[0].dtype.is_floating_point else ()
        return ()

    def _other_axes(self, call: AtenCall) -> list[Any]:
        """The lengths of what is gathered or scattered, but for those that the index spans."""
        own = list(map(self.of, _indexed_lengths(call)))
        if not own or not call.args[0].dtype.is_floating_point:
            return []
        return [n for n in call.args[0].shape if self.of(n) not in own]

    def of(self, length: Any, widths: dict[Any, Any] | None = None) -> Any:
        """An integer, or else an expression."""
        if not isinstance(length, SYMBOLIC):
            return length
        return with_widths(length.node.expr.xreplace(self._same), widths)


def with_widths(length: Any, widths: dict[Any, Any] | None) -> Any:
    if widths and not widths.keys().isdisjoint(getattr(length, "free_symbols", ())):
        length = length.subs(widths)
    return int(length) if getattr(length, "is_Integer", False) else length


def _present_value(length: Any) -> int | None:
    """None for one that depends on the data."""
    return length.node.hint if isinstance(length, torch.SymInt) else length


def _is_short(length: Any) -> bool:
    now = _present_value(length)
    return now is not None and now <= _LONGEST_SHORT_AXIS


def _indexed_lengths(call: AtenCall) -> list[Any]:
    if call.name not in INDEXED or len(call.args) <= INDEXED[call.name][2]:
        return []
    table, dim, ids = (None if at is None else call.args[at] for at in INDEXED[call.name])
    if isinstance(ids, list | tuple):
        dim, ids = next(((i, x) for i, x in enumerate(ids) if x is not None), (0, None))
    if not all(isinstance(x, Slot) and x.shape for x in (table, ids)):
        return []
    assert table is not None and ids is not None
    return [table.shape[dim or 0], ids.shape[dim or 0 if len(ids.shape) == len(table.shape) else 0]]
