"""The merge-path mapping: every worker gets the same number of edges plus vertices.

A vertex whose edges are split between workers gets a partial result, or *piece*, from each. Later
launches of the same kernel merge the pieces in order, as a tree, with no more work for a worker.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from gdsl.codegen.cuda.effect_printer import printer_for
from gdsl.codegen.cuda.frame import Printed
from gdsl.codegen.cuda.mappings.schedule import Launch, Mapping, Schedule
from gdsl.codegen.loops import LoopNest
from gdsl.codegen.parameters import Parameter, Role
from gdsl.graph.gpu_arrays import array_module
from gdsl.ir.core import INT64

# A task runs the vertices `first` to `last` over their edges in the slots `begin` to `end`, and
# then merges the pieces `merge_first` to `merge_last`. Its first vertex goes to the piece `head`
# and its last to `tail`, instead of being finished, unless these are -1.
_FIELDS = ("first", "last", "begin", "end", "head", "tail", "merge_first", "merge_last")
_THREADS = 1 << 18  # about as many as a large GPU holds at once
_SHORTEST, _LONGEST = 16, 256


def print_kernel(nest: LoopNest, name: str) -> Printed:
    printer = printer_for(nest)
    frame = printer.frame
    tasks = frame.number(Parameter(Role.TASKS), "tasks")
    table = frame.pointer(Parameter(Role.NAMED, "table"), "table", INT64)
    with frame.top.loop("task", frame.worker, tasks, "workers") as task:
        first, last, begin, end, head, tail, merge_first, merge_last = (
            task.scope.let(field, f"gpu.load({table}, {len(_FIELDS)} * {task} + {n})")
            for n, field in enumerate(_FIELDS)
        )
        with task.scope.loop("v", first, last) as v:
            body, (low, high), vertex = v.scope, printer.slots(v), printer.prologue(v)
            printer.edges(vertex, f"gpu.maximum({low}, {begin})", f"gpu.minimum({high}, {end})")
            printer.join_pieces(vertex, merge_first, merge_last)
            as_first = f"gpu.where({v} == {first}, {head}, -1)"
            as_last = f"gpu.where({v} == {last} - 1, {tail}, -1)"
            piece = body.let("piece", f"gpu.maximum({as_first}, {as_last})")
            printer.leave_piece(vertex, piece)
            with body.block(f"if {piece} < 0") as whole:
                printer.epilogue(vertex, whole)
    return printer.finish(name)


def plan(start: np.ndarray, lanes: int, cut: int | None) -> Schedule:
    # Long enough to make the cuts cheap, if that leaves enough workers to fill a GPU.
    length = cut or min(max((int(start[-1]) + len(start)) * lanes // _THREADS, _SHORTEST), _LONGEST)
    xp = array_module(start)
    path = start + xp.arange(len(start))  # where each vertex begins
    total = int(path[-1])
    count = -(-total // length)
    steps = xp.arange(count + 1)
    bounds = steps * (total // max(count, 1)) + xp.minimum(steps, total % max(count, 1))
    vertex = xp.searchsorted(path, bounds, side="right") - 1
    taken = bounds - path[vertex]  # edges of that vertex before the boundary
    is_cut, slot = taken > 0, start[vertex] + taken
    first, last = vertex[:-1], vertex[1:] + is_cut[1:]
    has_piece = xp.stack([is_cut[:-1], is_cut[1:] & ~(is_cut[:-1] & (last - first == 1))], axis=1)
    piece = xp.where(has_piece, has_piece.cumsum().reshape(-1, 2) - 1, -1)
    launches = [_launch(first, last, slot[:-1], slot[1:], piece[:, 0], piece[:, 1], 0, 0)]
    owners = xp.stack([first, last - 1], axis=1).reshape(-1)[xp.flatnonzero(has_piece)]
    pieces = len(owners)
    while len(owners):
        launch, owners = _joins(owners, max(2, total // count))
        launches.append(launch)
    return Schedule(launches, pieces)


def _joins(owners: np.ndarray, fan_in: int) -> tuple[Launch, np.ndarray]:
    """Merge runs of the pieces, given the vertex of each. Also gives those of the new pieces."""
    xp = array_module(owners)
    # They are sorted, so these are the bounds of each piece's run.
    low, high = (xp.searchsorted(owners, owners, side=side) for side in ("left", "right"))
    begins = xp.flatnonzero((xp.arange(len(owners)) - low) % fan_in == 0)
    vertex, is_cut = owners[begins], (high - low)[begins] > fan_in
    piece = xp.where(is_cut, is_cut.cumsum() - 1, -1)
    ends = xp.minimum(begins + fan_in, high[begins])
    launch = _launch(vertex, vertex + 1, 0, 0, piece, -1, begins, ends)
    return launch, vertex[xp.flatnonzero(is_cut)]


def _launch(*columns: Any) -> Launch:
    table = array_module(columns[0]).zeros((len(columns[0]), len(columns)), np.int64)
    for number, column in enumerate(columns):
        table[:, number] = column
    first, last, begin, end, _, _, merge_first, merge_last = table.T
    work = (end - begin) + (last - first) + (merge_last - merge_first)
    return Launch(end - begin, work, {"table": table})


MAPPING = Mapping(print_kernel, plan)
