"""The argument table of a plan's launches: its slots, and the routine that fills them for a call.

The routine is compiled, since with mini-batches every call has new sizes.
"""

from __future__ import annotations

import functools
import itertools
import struct
import typing
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from gdsl.codegen.parameters import Parameter, Role
from gdsl.graph.segments import Segments
from gdsl.ir.leaves import constant_array
from gdsl.native import pool
from gdsl.passes.memory import Arena
from gdsl.runtime import blas
from gdsl.runtime.cpu.groups import Count, Group, SegmentsWord, Temporary
from gdsl.runtime.cpu.steps import EdgePass
from gdsl.runtime.launch_plan import Constant, Immediate, Intermediate, Size

_TASKS = 256
_LEAST_SHARED_WORK = 1 << 20  # below this, waking a thread takes longer than the work
_ROWS = typing.get_args(typing.get_type_hints(Temporary)["rows"])
_THREADS, _UNUSED = ("threads",), ("unused",)

# `plan` is read front to back, as `Slots._plan` writes it. The result is the workspace's size.
_LAY_OUT = f"""
def lay_out(address: Int, workspace: Int, plan: Int64s) -> Int:
    table, arrays, threads, placed, slots = words_at(address), plan[0], plan[1], plan[2], plan[3]
    groups, regions, at, size, work = plan[4], plan[5], shifted(plan, 6 + slots), 0, 0
    for slot in range(arrays):
        table[slot] = words_at(table[slot])[{pool.DATA_FIELD // 8}]
    for slot in range(placed, slots):
        table[slot] = plan[6 + slot]
    for group in range(groups):
        rows, counts, copies, row_work = table[at[0]], at[1], at[2], at[3]
        least_rows, outer_rows, cached_rows, most_tasks = at[4], at[5], at[6], at[7]
        chunk, joins, pieces, edges = 0, 0, 0, 0
        if counts >= 0:
            tasks, joins = table[counts], table[counts + 1]
            pieces, edges = table[counts + 2], table[counts + 3]
        else:
            even = smaller(-(-rows // {_TASKS}), cached_rows if cached_rows else rows)
            chunk = larger(larger(least_rows, even), smaller(outer_rows, -(-rows // 4)))
            chunk = larger(larger(smaller(chunk, rows), -(-rows // most_tasks)), 1)
            chunk = chunk if chunk < 16 else (chunk + 15) & -16  # so tasks start on cache lines
            tasks = -(-rows // chunk)
        table[at[8]], table[at[9]] = chunk, tasks * copies
        table[at[10]], table[at[11]] = joins * copies, tasks + joins
        workers = table[threads] if tasks * copies > 1 else 1
        work += (rows + edges) * row_work if workers > 1 else 0
        temporaries, at, end = at[12], shifted(at, 13), 0
        for temporary in range(temporaries):
            kind, row_bytes = at[1], at[2]
            count = pieces if kind == {_ROWS.index("pieces")} else tasks + joins
            count = workers if kind == {_ROWS.index("workers")} else count
            count = workers * chunk if kind == {_ROWS.index("tile")} else count
            table[at[0]], table[at[3]] = workspace + end, chunk * row_bytes
            at, end = shifted(at, 4), end + ((count * row_bytes + 63) & -64)
        size = larger(size, end)
    for region in range(regions):
        # At least one row, which is what a clamped index into an empty array reads.
        rows = (larger(table[at[0]], 1) + 63) & -64 if at[0] >= 0 else 1
        for buffer in range(at[2]):
            table[at[3 + 2 * buffer]] = workspace + size + rows * at[4 + 2 * buffer]
        at, size = shifted(at, 3 + 2 * at[2]), size + rows * at[1]
    table[threads] = table[threads] if work >= {_LEAST_SHARED_WORK} else 1
    return size
"""


class Slots:
    """Gives each key a slot. A call fills the first ones: arrays, passes, sizes and threads."""

    def __init__(
        self,
        arrays: Sequence[Hashable],
        others: Sequence[Hashable],
        groups: Sequence[Group],
        arena: Arena,
    ) -> None:
        self._arrays, self._groups, self._arena = len(arrays), groups, arena
        self.passes: list[EdgePass] = _distinct(group.edge_pass for group in groups)
        counted = (key.space for key in others if isinstance(key, Size))
        self.spaces = _distinct([*(group.space for group in groups), *arena.widths, *counted])
        words = itertools.product(self.passes, Segments.WORDS)
        segments = (SegmentsWord(word, edge_pass) for edge_pass, word in words)
        given = [*arrays, *segments, *map(Size, self.spaces), _THREADS]
        temporaries = (x.key for group in groups for x in group.temporaries)
        placed = [*map(Intermediate, arena.starts), *temporaries]
        keys = dict.fromkeys([*given, *placed, *others, Size(None), _UNUSED])
        self.of = {key: slot for slot, key in enumerate(keys)}
        self._threads, self._placed = len(given) - 1, len(given) + len(placed)
        self._pack: Any = struct.Struct(f"{len(given)}q").pack_into
        constants = (key for key in keys if isinstance(key, Constant))
        self._constants = {x: constant_array(x.node).copy() for x in constants}

    def fill(self, table: np.ndarray, given: list[int], workspace: int) -> tuple[int, int]:
        """Returns the workspace's size, and the threads to use. Arrays are given by `id`."""
        self._pack(table, 0, *given)
        return self._lay_out(pool.address(table), workspace), table.item(self._threads)

    def _fixed(self) -> np.ndarray:
        table = np.zeros(len(self.of), dtype=np.int64)
        for key, slot in self.of.items():
            match key:
                case Constant():
                    table[slot] = pool.address(self._constants[key])
                case Immediate(value):
                    table[slot] = value
                case Size():
                    table[slot] = 1
                case Parameter(Role.GEMM, dtype):
                    table[slot] = blas.gemm_address(dtype)
        return table

    @functools.cached_property
    def _lay_out(self) -> pool.Routine:
        return pool.Routine(_LAY_OUT, "lay_out", np.array(self._plan(), np.int64))

    def _plan(self) -> list[int]:
        def slot(key: Hashable) -> int:
            return self.of.get(key, self.of[_UNUSED])

        arena = self._arena
        plan = [self._arrays, self._threads, self._placed, len(self.of)]
        plan += [len(self._groups), len(arena.widths), *self._fixed().tolist()]
        for group in self._groups:
            counts = slot(SegmentsWord("num_tasks", group.edge_pass)) if group.edge_pass else -1
            plan += [slot(Size(group.space)), counts, group.steps[0].feature_tiles, group.row_work]
            plan += [group.least_rows, group.outer_rows, group.cached_rows, group.most_tasks]
            plan += [slot(Parameter(Role.CHUNK, group)), slot(Count(group, "tasks"))]
            plan += [slot(Count(group, "joins")), slot(Parameter(Role.PARTS, group))]
            plan.append(len(group.temporaries))
            for key, rows, row_bytes in group.temporaries:
                plan += [self.of[key], _ROWS.index(rows), row_bytes, slot(Count(key, "tile_bytes"))]
        for space, width in arena.widths.items():
            starts = arena.starts.items()
            own = [(slot(Intermediate(x)), at) for x, at in starts if x.space is space]
            plan += [slot(Size(space)) if space else -1, width, len(own), *itertools.chain(*own)]
        return plan


def _distinct(values: Any) -> list[Any]:
    return [value for value in dict.fromkeys(values) if value]
