"""The table that a plan's launches read: its slots, and their numbers for given sizes."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from gdsl.codegen.cpu.dense import TILE
from gdsl.codegen.cpu.printer import Printed
from gdsl.codegen.source import Parameter
from gdsl.graph.segments import Segments
from gdsl.ir.core import Node, Space
from gdsl.ir.leaves import CONSTANT, INPUT, constant_array
from gdsl.ir.products import OUTER
from gdsl.native import pool
from gdsl.passes.memory import Arena, aligned, row_bytes
from gdsl.runtime import blas
from gdsl.runtime.cpu.steps import EdgePass, Step

STRUCTURE = ("segments", "order", "neighbours", "tasks", "joins")  # as in `Segments.addresses`

_TASK_WORK = 1 << 16  # element operations that repay taking a task
_TASKS = 256
_CACHED_BYTES = 1 << 18  # of the rows that one task of a chain uses
_PARTIAL_BYTES = 1 << 22  # of all the tasks' totals, unless that leaves under `_LEAST_PARTS`
_LEAST_PARTS = 64
_LEAST_SHARED_WORK = 1 << 20  # below this, waking a thread takes longer than the work


class Group:
    """Steps that share their tasks: one pass over edges, or a chain."""

    def __init__(self, steps: list[Step], tiles: list[Node]) -> None:
        self.steps, self.tiles = steps, tiles
        self.space, self.edge_pass = steps[0].kernel.space, steps[0].edge_pass
        self.row_work = sum(step.row_work for step in steps)
        partials = [state.current for step in steps for state in step.nest.totals.states]
        pieces = [state.current for step in steps for state in step.nest.reductions.states]
        # What only this group uses: each buffer's key, what it has rows for, and a row's bytes.
        self.temporaries: list[tuple[Hashable, str, int]] = [
            *((("partials", x), "parts", row_bytes(x)) for x in partials),
            *((("pieces", x), "pieces", row_bytes(x)) for x in pieces),
            *((x, "tile_rows", row_bytes(x)) for x in tiles),
            *(
                (("scratch", printed.source, dtype), "workers", size)
                for step in steps
                for printed in step.printed
                for dtype, size in printed.scratch.items()
            ),
        ]
        products = [step.kernel.product for step in steps if step.kernel.product]
        self._least_rows = max(TILE if products else 1, _TASK_WORK // self.row_work)
        # Zeroing and merging a weight's partial gradient should cost little beside computing it.
        self._outer_rows = max((8 * min(x.shape) for x in products if x.op is OUTER), default=0)
        used = {x for step in steps for x in (*step.kernel.reads, *step.kernel.writes) if x.space}
        self._cached_rows = _CACHED_BYTES // max(sum(map(row_bytes, used)), 1) if steps[1:] else 0
        partial_bytes = sum(map(row_bytes, partials))
        self._most_tasks = max(_PARTIAL_BYTES // max(partial_bytes, 1), _LEAST_PARTS)

    def chunk(self, rows: int) -> int:
        """Rows for each task. It depends on no thread count, so neither does any total."""
        even = min(-(-rows // _TASKS), self._cached_rows or rows)
        chunk = max(self._least_rows, even, min(self._outer_rows, -(-rows // 4)))
        chunk = max(min(chunk, rows), -(-rows // self._most_tasks), 1)
        return chunk if chunk < 16 else -(-chunk // 16) * 16  # so a task starts on a cache line

    def key(self, step: Step, printed: Printed, what: Parameter, tasks: str) -> Hashable:
        """Parameters with equal keys share a slot of the table."""
        role, of = what
        if role in ("buffer", "second_buffer"):
            return key_of(of)
        if role in STRUCTURE:
            return tasks if role == "tasks" else role, self.edge_pass
        if role == "task_count":
            return f"num_{tasks}", self
        if role == "number":
            return role, of[1]
        if role == "scratch_stride":
            return "number", printed.scratch[of] // of.itemsize
        if role == "scratch":
            return role, printed.source, of
        return role, self if of is None and role != "size" else of


def key_of(buffer: Node) -> Hashable:
    return buffer.attrs["port"] if buffer.op is INPUT else buffer


class Layout(NamedTuple):
    """The table for some sizes, but for the addresses of the workspace and of the arguments."""

    table: np.ndarray
    bytes: int
    threads: int


class Slots:
    """Numbers the keys. Those that each call fills come first."""

    def __init__(
        self, per_call: Sequence[Hashable], others: Sequence[Hashable], groups: Sequence[Group],
        arena: Arena,
    ) -> None:  # fmt: skip
        temporaries = [key for group in groups for key, _, _ in group.temporaries]
        keys = dict.fromkeys([*per_call, *arena.buffers, *temporaries, *others])
        self.of = {key: slot for slot, key in enumerate(keys)}
        self._arena, self._groups = arena, groups
        self._arena_slots = slice(len(per_call), len(per_call) + len(arena.buffers))
        self.in_workspace = slice(len(per_call), self._arena_slots.stop + len(temporaries))
        tagged = [key for key in keys if isinstance(key, tuple)]
        self._sizes = [(self.of[key], key[1]) for key in tagged if key[0] == "size" and key[1]]
        self._constants = {
            key: constant_array(key).copy()
            for key in keys
            if isinstance(key, Node) and key.op is CONSTANT
        }

    @functools.cached_property
    def _fixed(self) -> Layout:
        """What no size changes, which includes the kernels that have no rows."""
        table = np.zeros(len(self.of) + 1, dtype=np.int64)  # the last slot takes unused numbers
        for key, slot in self.of.items():
            if key in self._constants:
                table[slot] = pool.address(self._constants[key])  # type: ignore[index]
            elif isinstance(key, tuple) and key[0] in ("number", "size"):
                table[slot] = key[1] if key[0] == "number" else 1
            elif isinstance(key, tuple) and key[0] == "gemm":
                table[slot] = blas.gemm_address(key[1])
        ends = [
            self._fill(table, group, 1, None, 1)[0] for group in self._groups if not group.space
        ]
        return Layout(table, max(ends, default=0), 1)

    def lay_out(
        self, sizes: Mapping[Space, int], segments: Mapping[EdgePass, Segments], threads: int
    ) -> Layout:
        table, temporary, work = self._fixed.table.copy(), self._fixed.bytes, 0
        for slot, space in self._sizes:
            table[slot] = sizes[space]
        for group in self._groups:
            if group.space:
                shared = group.edge_pass and segments[group.edge_pass]
                end, own_work = self._fill(table, group, sizes[group.space], shared, threads)
                temporary, work = max(temporary, end), work + own_work
        table[self._arena_slots], total = self._arena.place(sizes, temporary)
        return Layout(table, total, threads if work >= _LEAST_SHARED_WORK else 1)

    def _fill(
        self, table: np.ndarray, group: Group, rows: int, segments: Segments | None, threads: int
    ) -> tuple[int, int]:
        """Returns the bytes of the group's temporaries, and the work that threads can share."""
        slot = self.of.get
        if segments:
            tasks, joins, pieces, edges = segments.counts
            copies, chunk = group.steps[0].feature_tiles, 0
            table[slot(("join_count", group), -1)] = joins * copies
            if copies > 1:
                table[[slot(("num_tasks", group)), slot(("num_joins", group))]] = tasks, joins
        else:
            chunk = table[slot(("chunk", group), -1)] = group.chunk(rows)
            tasks, joins, pieces, edges, copies = -(-rows // chunk), 0, 0, 0, 1
        table[slot(("count", group), -1)] = tasks * copies
        end, workers = 0, threads if tasks * copies > 1 else 1
        if group.temporaries:
            table[slot(("parts", group), -1)] = tasks + joins
            counts = {"parts": tasks + joins, "pieces": pieces}
            counts |= {"workers": workers, "tile_rows": workers * chunk}
            for key, count, size in group.temporaries:
                table[self.of[key]] = end
                end += aligned(counts[count] * size)
            for tile in group.tiles:
                table[self.of["tile_bytes", tile]] = chunk * row_bytes(tile)
        return end, (rows + edges) * group.row_work if workers > 1 else 0


def tile_keys(group: Group) -> Iterator[tuple[Hashable, Hashable]]:
    return ((tile, ("tile_bytes", tile)) for tile in group.tiles)
