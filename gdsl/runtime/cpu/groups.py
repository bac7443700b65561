"""CPU kernels that run on the same tasks: one pass over edges, or a chain of row-wise kernels."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Literal, NamedTuple

from gdsl.codegen.cpu.dense import TILE
from gdsl.codegen.cpu.printer import Printed
from gdsl.codegen.parameters import Parameter, Role
from gdsl.ir.core import Node
from gdsl.ir.leaves import Port
from gdsl.ir.products import OUTER
from gdsl.passes.memory import row_bytes
from gdsl.runtime.cpu.steps import CpuKernel, EdgePass, most_tasks
from gdsl.runtime.launch_plan import Immediate, LaunchPlan

_TASK_WORK = 1 << 16  # element operations that repay taking a task
_CACHED_BYTES = 1 << 18  # of the rows that one task of a chain uses


class Temporary(NamedTuple):
    """A buffer that only one group uses."""

    key: Hashable
    rows: Literal["parts", "pieces", "workers", "tile"]
    row_bytes: int


class SortedArray(NamedTuple):
    """A constant edge array, in the order of one pass."""

    port: Port
    edge_pass: EdgePass


class SegmentsWord(NamedTuple):
    """One of `Segments.WORDS`, for a pass."""

    word: str
    edge_pass: EdgePass | None


class Count(NamedTuple):
    """A count that the layout routine computes at each call, for a group or for a tile."""

    of: Hashable
    what: Literal["tasks", "joins", "tile_bytes"]


class Group:
    """Kernels that share tasks. No task's size depends on the thread count, so no sum does."""

    def __init__(self, steps: list[CpuKernel], tiles: list[Node]) -> None:
        self.steps, self.tiles = steps, tiles
        self.space, self.edge_pass = steps[0].kernel.task_space, steps[0].edge_pass
        self.row_work = sum(step.row_work for step in steps)
        partials = [state.current for step in steps for state in step.nest.totals.states]
        pieces = [state.current for step in steps for state in step.nest.reductions.states]
        self.temporaries = [
            *(Temporary(Parameter(Role.PARTIALS, x), "parts", row_bytes(x)) for x in partials),
            *(Temporary(Parameter(Role.PIECES, x), "pieces", row_bytes(x)) for x in pieces),
            *(Temporary(Parameter(Role.BUFFER, x), "tile", row_bytes(x)) for x in tiles),
            *(
                Temporary(Parameter(Role.SCRATCH, (printed.source, dtype)), "workers", size)
                for step in steps
                for printed in step.printed
                for dtype, size in printed.scratch.items()
            ),
        ]
        products = [step.kernel.product for step in steps if step.kernel.product]
        tiled = [x for step in steps for x in step.nest.tiled_products]
        products += tiled
        self.least_rows = max(TILE if products else 1, _TASK_WORK // self.row_work)
        # Zeroing and merging a weight's partial gradient should cost little beside computing it.
        self.outer_rows = max((8 * min(x.shape) for x in products if x.op is OUTER), default=0)
        used = {x for step in steps for x in (*step.kernel.reads, *step.kernel.writes) if x.space}
        self.cached_rows = _CACHED_BYTES // max(sum(map(row_bytes, used)), 1) if steps[1:] else 0
        self.most_tasks = most_tasks(*(step.nest for step in steps))

    def argument(
        self, plan: LaunchPlan, printed: Printed, what: Parameter, joins: bool
    ) -> Hashable:
        """Equal ones share a slot of the table. `joins` is for the launch that merges pieces."""
        role, of = what
        if role in (Role.BUFFER, Role.SECOND_BUFFER) and of in self.tiles:
            return Parameter(Role.BUFFER, of)
        match role:
            case Role.SORTED if self.edge_pass:
                return SortedArray(of.attrs["port"], self.edge_pass)
            case Role.TASKS | Role.TASK_COUNT:
                word = "joins" if joins else "tasks"
                return SegmentsWord(word if role is Role.TASKS else f"num_{word}", self.edge_pass)
            case Role.SEGMENTS | Role.ORDER | Role.NEIGHBOURS:
                return SegmentsWord(role.value, self.edge_pass)
            case Role.SCRATCH_STRIDE:
                return Immediate(printed.scratch[of] // of.itemsize)
            case Role.SCRATCH:
                return Parameter(role, (printed.source, of))
            case Role.CHUNK | Role.PARTS:
                return Parameter(role, self)
        return plan.argument(what) or what
