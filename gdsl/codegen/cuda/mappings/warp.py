"""A lane group for each vertex, with its lanes across the features."""

from __future__ import annotations

import numpy as np

from gdsl.codegen.cuda.effect_printer import printer_for
from gdsl.codegen.cuda.frame import Printed
from gdsl.codegen.cuda.lanes import WARP
from gdsl.codegen.cuda.mappings.schedule import Launch, Mapping, Schedule
from gdsl.codegen.loops import LoopNest


def print_kernel(nest: LoopNest, name: str, most_lanes: int = WARP) -> Printed:
    printer = printer_for(nest, most_lanes)
    frame = printer.frame
    count = printer.vertices()
    with frame.top.loop("v", frame.worker, count, "workers") as v:
        vertex = printer.prologue(v)
        printer.edges(vertex, *printer.slots(v))
        printer.epilogue(vertex, v.scope)
    return printer.finish(name)


def plan(start: np.ndarray, lanes: int, cut: int | None) -> Schedule:
    degree = start[1:] - start[:-1]
    return Schedule([Launch(degree, degree + 1, {})])


MAPPING = Mapping(print_kernel, plan, depends_on_lanes=False)
