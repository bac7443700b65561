"""A block for each hub, and a lane group for each other vertex.

The groups of a hub's block take equal runs of its edges, and merge their states as a tree.
"""

from __future__ import annotations

import numpy as np

from gdsl.codegen.cpu.strided import type_name
from gdsl.codegen.cuda.frame import Printed
from gdsl.codegen.cuda.functors import printer_for
from gdsl.codegen.cuda.homes import Memory
from gdsl.codegen.cuda.lanes import BLOCK
from gdsl.codegen.cuda.level import Level
from gdsl.codegen.cuda.mappings.schedule import Launch, Mapping, Schedule
from gdsl.codegen.cuda.printer import Printer
from gdsl.codegen.cuda.scopes import Value
from gdsl.codegen.loops import LoopNest
from gdsl.codegen.source import Parameter
from gdsl.ir.core import INT32, Node
from gdsl.ir.printer import label
from gdsl.passes.memory import row_bytes

_HUB = 128  # edges
_SHARED_BYTES = 32 << 10


def print_kernel(nest: LoopNest, name: str) -> Printed:
    printer = printer_for(nest)
    frame, groups = printer.frame, printer.frame.groups
    tasks = frame.number(Parameter("tasks"), "tasks")
    hub_tasks = frame.number(Parameter("hub_tasks"), "hub_tasks")
    vertices = frame.pointer(Parameter("vertices"), "vertices", INT32)
    group = frame.top.let("group", f"{frame.worker} & {groups - 1}")
    with frame.top.loop("task", frame.worker, tasks, "workers") as task:
        body = task.scope
        # The tasks of a block are all for one hub, or all for other vertices.
        is_hub = body.let("is_hub", f"{task} < {hub_tasks}")
        v = body.let("v", f"gpu.load({vertices}, {task})")
        with body.block(f"if {v} >= 0") as busy:
            v = Value(v.name, busy)
            low, high = printer.slots(v)
            run = busy.let("run", f"({high} - {low} + {groups - 1}) >> {groups.bit_length() - 1}")
            first = busy.let("first", f"gpu.where({is_hub}, {low} + {group} * {run}, {low})")
            end = f"gpu.where({is_hub}, gpu.minimum({first} + {run}, {high}), {high})"
            vertex = printer.prologue(v)
            printer.edges(vertex, first, busy.let("last", end))
            if nest.reductions.states:
                _merge_groups(printer, vertex, group, is_hub)
            with busy.block(f"if {group} == 0 or not {is_hub}") as finisher:
                printer.epilogue(vertex, finisher)
    return printer.finish(name)


def _merge_groups(printer: Printer, vertex: Level, group: Value, is_hub: Value) -> None:
    frame, states = printer.frame, printer.nest.reductions.states
    fits = frame.groups * sum(row_bytes(state.current) for state in states) <= _SHARED_BYTES
    rows: dict[Node, Memory] = {}
    for like in (state.current for state in states):
        if fits:
            array = f"gpu.shared_array({frame.groups * like.size}, gpu.{type_name(like.dtype)})"
            shared = frame.top.variable(f"{label(like)}_shared", array)
            rows[like] = frame.row_at(like, shared.name, group)._replace(exclusive=False)
        else:
            rows[like] = frame.scratch(like)

    distance = vertex.scope.variable("distance", f"gpu.where({is_hub}, 1, {frame.groups})")
    with vertex.scope.block(f"while {distance} < {frame.groups}") as step:
        printer.save(vertex.inside(step), states, rows.__getitem__)
        step.line("gpu.sync_block()")
        with step.block(f"if {group} & (2 * {distance} - 1) == 0") as taker:
            others = {
                like: row._replace(base=f"{row.base} + {distance} * {like.size}", scope=taker)
                for like, row in rows.items()
            }
            printer.merge(vertex.inside(taker), states, others.__getitem__)
        step.line("gpu.sync_block()")
        step.line(f"{distance} *= 2")


def plan(start: np.ndarray, lanes: int, cut: int | None) -> Schedule:
    degree, groups = np.diff(start), BLOCK // lanes
    is_hub = degree > (cut or _HUB)
    hubs, others = np.flatnonzero(is_hub), np.flatnonzero(~is_hub)
    idle = np.full(-len(others) % groups, -1)
    vertices = np.concatenate([hubs.repeat(groups), others, idle]).astype(np.int32)
    run = -(-degree[hubs, None] // groups)
    shares = np.clip(degree[hubs, None] - run * np.arange(groups), 0, run)
    edges = np.concatenate([shares.ravel(), degree[others], np.zeros_like(idle)])
    launch = Launch(
        edges, edges + (vertices >= 0), {"vertices": vertices, "hub_tasks": shares.size}
    )
    return Schedule([launch])


MAPPING = Mapping(print_kernel, plan)
