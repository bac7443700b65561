"""Run-time checks on the data. A kernel cannot raise, so a failed check is an output value."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from gdsl.errors import Error
from gdsl.ir import rows
from gdsl.ir.core import INT64, Node, Space, walk

NO_FAULT = rows.lowest(INT64)
ErrorFor = Callable[[int, dict[Space, int]], Error]  # from the fault and the call's sizes


class Check(NamedTuple):
    fault: Node  # the worst offending value, or `NO_FAULT`
    error: ErrorFor
    is_of_overflow: bool = False

    @property
    def needs_kernels(self) -> bool:
        """NumPy would build every edge's row for it, which is cheap only for counts of a graph."""
        wide = (node.size > 1 for node in walk([self.fault]))
        return self.is_of_overflow and (not self.fault.fixed or any(wide))

    def raise_for(self, fault: Any, sizes: dict[Space, int]) -> None:
        if fault != NO_FAULT:
            raise self.error(int(fault), sizes)
