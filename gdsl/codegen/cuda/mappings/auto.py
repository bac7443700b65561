"""The default mapping: a task for each vertex, or for each *piece* of a hub's edges.

Tasks are sorted by their number of edges, so the workers of a warp have about as many each and can
step over them together. Later launches of the same kernel merge a hub's pieces in order, as a tree.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from gdsl.codegen.cuda import lockstep
from gdsl.codegen.cuda.frame import Printed
from gdsl.codegen.cuda.lanes import BLOCK
from gdsl.codegen.cuda.mappings.schedule import Launch, Mapping, Schedule
from gdsl.codegen.cuda.printer import Printer
from gdsl.codegen.loops import LoopNest
from gdsl.codegen.parameters import Parameter, Role
from gdsl.graph.gpu_arrays import array_module
from gdsl.ir.core import INT32
from gdsl.native import pool

# A task takes `length` slots of a vertex from `begin`, or in a join that many pieces. It leaves its
# states as the `piece` of that number, or else:
_FINISH, _IDLE = -1, -2
_SHARES = 1 << 14  # no task is much longer than this part of all the work
_SHORTEST, _LONGEST = 32, 256
_FAN_IN = 32
_WINDOW = 1 << 12  # short tasks are sorted among so many vertices, whose neighbours may be alike

# The long ones go first, or they would still be running when all the others are done.
_SORT = f"""
def sort_tasks(task: Int, worker: Int, count: Int, pieces: Int, classes: Int, vertex: Int64s,
               begin: Int64s, length: Int64s, starts: Int64s, keys: Int64s, table: Int32s):
    for t in range(count):
        if length[t] > {_SHORTEST}:
            keys[t] = {_LONGEST} - smaller(length[t], {_LONGEST})
        else:
            keys[t] = {_LONGEST + _SHORTEST} + t // {_WINDOW} * {_SHORTEST + 1} - length[t]
        starts[keys[t] + 1] += 1
    for key in range(classes):
        starts[key + 1] += starts[key]
    for t in range(count):
        row = shifted(table, 4 * starts[keys[t]])
        starts[keys[t]] += 1
        row[0], row[1], row[2] = vertex[t], begin[t], length[t]
        row[3] = t if t < pieces else {_FINISH}
"""


def print_kernel(nest: LoopNest, name: str) -> Printed:
    printer = Printer(nest)
    frame = printer.frame
    tasks = frame.number(Parameter(Role.TASKS), "tasks")
    is_join = frame.number(Parameter(Role.NAMED, "is_join"), "is_join")
    table = frame.pointer(Parameter(Role.NAMED, "table"), "table", INT32)
    # Counted by blocks, so that the assembler can see that no warp diverges here.
    with frame.top.loop(
        "first", f"{frame.block_number} * {frame.groups}", tasks, "workers"
    ) as first:
        body = first.scope
        task = body.let("task", f"{first} + {frame.group}")
        fields = ("v", "begin", "length", "piece")
        v, begin, length, piece = body.unpack(fields, f"gpu.load4({table}, 4 * {task})")
        edges = body.let("edges", f"gpu.where({is_join} == 0, {length}, 0)")
        vertex = printer.prologue(v)
        lockstep.print_edges(printer, vertex, begin, edges)
        printer.join_pieces(vertex, begin, f"{begin} + {length} - {edges}")
        printer.leave_piece(vertex, piece)
        with body.block(f"if {piece} == {_FINISH}") as whole:
            printer.epilogue(vertex, whole)
    return printer.finish(name)


def plan(start: np.ndarray, lanes: int, cut: int | None) -> Schedule:
    xp = array_module(start)
    start = xp.ascontiguousarray(start, np.int64)
    begin, length = start[:-1], start[1:] - start[:-1]
    vertex, largest = xp.arange(len(length)), int(length.max()) if len(length) else 0
    most = cut or _longest_task(len(length), int(start[-1]), largest)
    fan_in, launches, pieces = max(2, min(cut or _FAN_IN, _FAN_IN)), list[Launch](), 0
    while largest > most:
        long, short = xp.flatnonzero(length > most), xp.flatnonzero(length <= most)
        whole = [column[short] for column in (vertex, begin, length)]
        vertex, begin, length = vertex[long], begin[long], length[long]
        counts = -(-length // most)
        ends = counts.cumsum()
        firsts, piece = ends - counts, xp.arange(int(ends[-1]))
        of = xp.searchsorted(ends, piece, side="right")
        low, high = ((piece - firsts[of] + n) * length[of] // counts[of] for n in (0, 1))
        parts = vertex[of], begin[of] + low, high - low
        columns = [xp.concatenate(pair) for pair in zip(parts, whole)]
        launches.append(_launch(columns, len(of), bool(launches)))
        # Room for any graph with as many edges cut, so that what is planned for one hub holds.
        pieces = max(pieces, 2 * int(length.sum()) // most)
        begin, length, most, largest = firsts, counts, fan_in, int(counts.max())
    return Schedule([*launches, _launch([vertex, begin, length], 0, bool(launches))], pieces)


def _longest_task(vertices: int, edges: int, largest: int) -> int:
    most = min(max((edges + vertices) // _SHARES, _SHORTEST), _LONGEST)
    # When degrees are even, cutting none saves the joins' launch.
    return max(most, largest) if largest <= min(4 * edges / max(vertices, 1), _LONGEST) else most


def _launch(columns: list[np.ndarray], pieces: int, is_join: bool) -> Launch:
    """`columns` are int64 vertices, beginnings and lengths. The first tasks are the `pieces`."""
    xp, count = array_module(columns[0]), len(columns[0])
    table = xp.zeros((-(-count // BLOCK) * BLOCK, 4), np.int32)  # whole blocks, however wide
    table[count:, 3] = _IDLE
    (_sort_on_host if xp is np else _sort_on_gpu)(columns, pieces, table)
    work = table[:, 2] + (table[:, 3] != _IDLE)
    return Launch(table[:, 2] * int(not is_join), work, {"table": table, "is_join": int(is_join)})


def _sort_on_host(columns: list[np.ndarray], pieces: int, table: np.ndarray) -> None:
    count, classes = len(columns[0]), _LONGEST + (_SHORTEST + 1) * (len(columns[0]) // _WINDOW + 1)
    scratch = np.zeros(classes + 1, np.int64), np.empty(count, np.int64)
    pool.call(_SORT, "sort_tasks", count, pieces, classes, *columns, *scratch, table)


def _sort_on_gpu(columns: list[Any], pieces: int, table: Any) -> None:
    """By the same keys as `_SORT`. CuPy's sort is stable too, so the table is the same."""
    cupy, length = array_module(table), columns[2]
    count = len(length)
    if_short = cupy.arange(count) // _WINDOW * (_SHORTEST + 1) + (_LONGEST + _SHORTEST) - length
    if_long = _LONGEST - cupy.minimum(length, _LONGEST)
    tasks = cupy.argsort(cupy.where(length > _SHORTEST, if_long, if_short))
    fields = [*(column[tasks] for column in columns), cupy.where(tasks < pieces, tasks, _FINISH)]
    for number, field in enumerate(fields):
        table[:count, number] = field.astype(np.int32)


MAPPING = Mapping(print_kernel, plan, depends_on_lanes=False)
