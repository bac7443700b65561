"""A block for each hub, and a lane group for each other vertex.

The groups of a hub's block take equal runs of its edges, and merge their states as a tree.
"""

from __future__ import annotations

import numpy as np

from gdsl.codegen.cuda.effect_printer import printer_for
from gdsl.codegen.cuda.frame import Printed
from gdsl.codegen.cuda.lanes import BLOCK
from gdsl.codegen.cuda.mappings.schedule import Launch, Mapping, Schedule
from gdsl.codegen.cuda.scopes import Value
from gdsl.codegen.loops import LoopNest
from gdsl.codegen.parameters import Parameter, Role
from gdsl.graph.gpu_arrays import array_module
from gdsl.ir.core import INT32

_HUB = 128  # edges


def print_kernel(nest: LoopNest, name: str) -> Printed:
    printer = printer_for(nest)
    frame, groups = printer.frame, printer.frame.groups
    tasks = frame.number(Parameter(Role.TASKS), "tasks")
    hub_tasks = frame.number(Parameter(Role.NAMED, "hub_tasks"), "hub_tasks")
    vertices = frame.pointer(Parameter(Role.NAMED, "vertices"), "vertices", INT32)
    group = frame.group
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
                distance = f"gpu.where({is_hub}, 1, {groups})"
                printer.merge_groups(vertex, nest.reductions.states, distance)
            with busy.block(f"if {group} == 0 or not {is_hub}") as finisher:
                printer.epilogue(vertex, finisher)
    return printer.finish(name)


def plan(start: np.ndarray, lanes: int, cut: int | None) -> Schedule:
    xp, degree, groups = array_module(start), start[1:] - start[:-1], BLOCK // lanes
    is_hub = degree > (cut or _HUB)
    hubs, others = xp.flatnonzero(is_hub), xp.flatnonzero(~is_hub)
    tasks, idle = xp.arange(len(hubs) * groups), xp.zeros(-len(others) % groups, np.int64)
    hub = hubs[tasks // groups]
    vertices = xp.concatenate([hub, others, idle - 1]).astype(np.int32)
    run = -(-degree[hub] // groups)
    shares = xp.minimum(xp.maximum(degree[hub] - run * (tasks % groups), 0), run)
    edges = xp.concatenate([shares, degree[others], idle])
    arguments: dict[str, np.ndarray | int] = {"vertices": vertices, "hub_tasks": len(tasks)}
    return Schedule([Launch(edges, edges + (vertices >= 0), arguments)])


MAPPING = Mapping(print_kernel, plan)
