"""Steps that share their tasks: one pass over edges, or a chain."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Literal, NamedTuple

from gdsl.codegen.cpu.dense import TILE
from gdsl.codegen.cpu.printer import Printed
from gdsl.codegen.source import Parameter
from gdsl.graph.segments import Segments
from gdsl.ir.core import Node
from gdsl.ir.leaves import INPUT, Port
from gdsl.ir.products import OUTER
from gdsl.passes.memory import row_bytes
from gdsl.runtime.cpu.steps import CpuKernel, EdgePass

_TASK_WORK = 1 << 16  # element operations that repay taking a task
_CACHED_BYTES = 1 << 18  # of the rows that one task of a chain uses
_PARTIAL_BYTES = 1 << 22  # of all the tasks' totals, unless that leaves under `_LEAST_PARTS`
_LEAST_PARTS = 64


class Temporary(NamedTuple):
    """A buffer that only one group uses."""

    key: Hashable
    rows: Literal["parts", "pieces", "workers", "tile"]
    row_bytes: int


class SortedArray(NamedTuple):
    """A constant edge array, in the order of one pass."""

    port: Port
    edge_pass: EdgePass


class Group:
    """Its limits on a task's rows depend on no thread count, so neither does any total."""

    def __init__(self, steps: list[CpuKernel], tiles: list[Node]) -> None:
        self.steps, self.tiles = steps, tiles
        self.space, self.edge_pass = steps[0].kernel.space, steps[0].edge_pass
        self.row_work = sum(step.row_work for step in steps)
        partials = [state.current for step in steps for state in step.nest.totals.states]
        pieces = [state.current for step in steps for state in step.nest.reductions.states]
        self.temporaries = [
            *(Temporary(("partials", x), "parts", row_bytes(x)) for x in partials),
            *(Temporary(("pieces", x), "pieces", row_bytes(x)) for x in pieces),
            *(Temporary(x, "tile", row_bytes(x)) for x in tiles),
            *(
                Temporary(("scratch", printed.source, dtype), "workers", size)
                for step in steps
                for printed in step.printed
                for dtype, size in printed.scratch.items()
            ),
        ]
        products = [step.kernel.product for step in steps if step.kernel.product]
        self.least_rows = max(TILE if products else 1, _TASK_WORK // self.row_work)
        # Zeroing and merging a weight's partial gradient should cost little beside computing it.
        self.outer_rows = max((8 * min(x.shape) for x in products if x.op is OUTER), default=0)
        used = {x for step in steps for x in (*step.kernel.reads, *step.kernel.writes) if x.space}
        self.cached_rows = _CACHED_BYTES // max(sum(map(row_bytes, used)), 1) if steps[1:] else 0
        self.most_tasks = max(_PARTIAL_BYTES // max(sum(map(row_bytes, partials)), 1), _LEAST_PARTS)

    def key(self, printed: Printed, what: Parameter, tasks: str) -> Hashable:
        """Parameters with equal keys share a slot of the table. `tasks` may be "joins"."""
        role, of = what
        if role in ("buffer", "second_buffer"):
            return key_of(of)
        if role == "sorted" and self.edge_pass:
            return SortedArray(of.attrs["port"], self.edge_pass)
        role = {"tasks": tasks, "task_count": f"num_{tasks}"}.get(role, role)
        if role in Segments.WORDS:
            return role, self.edge_pass
        if role == "number":
            return role, of[1]
        if role == "scratch_stride":
            return "number", printed.scratch[of] // of.itemsize
        if role == "scratch":
            return role, printed.source, of
        return role, self if of is None and role != "size" else of


def key_of(buffer: Node) -> Hashable:
    return buffer.attrs["port"] if buffer.op is INPUT else buffer
