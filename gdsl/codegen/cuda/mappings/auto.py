"""A task for each vertex, or for each piece of a long one, in order of their lengths.

The groups of a warp then have about as many edges each, and step over them together. Later launches
of the same kernel merge the pieces in order, as a tree.
"""

from __future__ import annotations

import numpy as np

from gdsl.codegen.cuda import lockstep
from gdsl.codegen.cuda.frame import Printed
from gdsl.codegen.cuda.lanes import BLOCK
from gdsl.codegen.cuda.mappings.schedule import Launch, Mapping, Schedule
from gdsl.codegen.cuda.printer import Printer
from gdsl.codegen.loops import LoopNest
from gdsl.codegen.source import Parameter
from gdsl.ir.core import INT32

# A task takes `length` slots of a vertex from `begin`, or in a join that many pieces. It leaves its
# states as the `piece` of that number, or else:
_FINISH, _IDLE = -1, -2
_SHARES = 1 << 14  # no task is much longer than this part of all the work
_SHORTEST, _LONGEST = 32, 256
_FAN_IN = 32
_WINDOW = 1 << 12  # short tasks are sorted among so many vertices, whose neighbours may be alike


def print_kernel(nest: LoopNest, name: str) -> Printed:
    printer = Printer(nest)
    frame, states = printer.frame, nest.reductions.states
    tasks = frame.number(Parameter("tasks"), "tasks")
    is_join = frame.number(Parameter("is_join"), "is_join")
    table = frame.pointer(Parameter("table"), "table", INT32)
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
        with body.loop("p", begin, f"{begin} + {length} - {edges}") as p:
            level = vertex.inside(p.scope)
            printer.merge(level, states, lambda like: frame.state_row(like, "earlier", p))
        with body.block(f"if {piece} >= 0") as cut:
            level = vertex.inside(cut)
            printer.save(level, states, lambda like: frame.state_row(like, "pieces", piece))
        with body.block(f"if {piece} == {_FINISH}") as whole:
            printer.epilogue(vertex, whole)
    return printer.finish(name)


def plan(start: np.ndarray, lanes: int, cut: int | None) -> Schedule:
    begin, length = start[:-1], np.diff(start)
    most, fan_in = cut or _longest_task(length), max(2, min(cut or _FAN_IN, _FAN_IN))
    vertex, launches, pieces = np.arange(len(length)), list[Launch](), 0
    while True:
        is_long = length > most
        tasks = np.stack([vertex, begin, length, np.full(len(vertex), _FINISH)], axis=1)
        if not is_long.any():
            return Schedule([*launches, _launch(tasks, bool(launches))], pieces)
        vertex, begin, length = vertex[is_long], begin[is_long], length[is_long]
        counts = -(-length // most)
        firsts, of = counts.cumsum() - counts, np.arange(len(counts)).repeat(counts)
        piece = np.arange(len(of))
        low, high = ((piece - firsts[of] + n) * length[of] // counts[of] for n in (0, 1))
        parts = np.stack([vertex[of], begin[of] + low, high - low, piece], axis=1)
        launches.append(_launch(np.concatenate([parts, tasks[~is_long]]), bool(launches)))
        # Room for any graph with as many edges cut, so that what is planned for one hub holds.
        pieces = max(pieces, 2 * int(length.sum()) // most)
        begin, length, most = firsts, counts, fan_in


def _longest_task(degree: np.ndarray) -> int:
    edges, largest = int(degree.sum()), int(degree.max(initial=0))
    most = min(max((edges + len(degree)) // _SHARES, _SHORTEST), _LONGEST)
    # When degrees are even, cutting none saves the joins' launch.
    return max(most, largest) if largest <= min(4 * edges / max(len(degree), 1), _LONGEST) else most


def _launch(tasks: np.ndarray, is_join: bool) -> Launch:
    vertex, length = tasks[:, 0], tasks[:, 2]
    # The long ones go first, or they would still be running when all the others are done.
    key = np.where(length > _SHORTEST, 0, (vertex // _WINDOW + 1) * (_SHORTEST + 1)) - length
    table = np.zeros((-(-len(tasks) // BLOCK) * BLOCK, 4), np.int32)  # whole blocks, however wide
    table[: len(tasks)], table[len(tasks) :, 3] = tasks[key.argsort(kind="stable")], _IDLE
    length, work = table[:, 2], table[:, 2] + (table[:, 3] != _IDLE)
    return Launch(length * (not is_join), work, {"table": table, "is_join": int(is_join)})


MAPPING = Mapping(print_kernel, plan, depends_on_lanes=False)
