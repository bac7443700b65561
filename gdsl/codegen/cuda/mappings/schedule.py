"""The interface of a mapping, and the schedule of launches that it plans for one graph."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gdsl.codegen.cuda.frame import Printed
from gdsl.codegen.loops import LoopNest


class Launch(NamedTuple):
    """Tasks that may run together. Worker w of n takes the tasks w, w + n, and so on."""

    edges: np.ndarray  # that each task steps over
    work: np.ndarray  # those, plus the vertices that it finishes and the pieces that it merges
    arguments: dict[str, np.ndarray | int]  # for the parameters in the role `NAMED`


class Schedule(NamedTuple):
    launches: list[Launch]
    pieces: int = 0  # states that are handed from one launch to the next


class Mapping(NamedTuple):
    """The kernel never depends on the graph. `plan(start, lanes, cut)` does.

    `start` holds the offsets of the vertices' edges. It is a NumPy or a CuPy array, and the plan's
    arrays are of the same kind. `cut`, unless it is None, replaces the mapping's own choice of how
    many edges a worker takes before a vertex is split.
    """

    print: Callable[[LoopNest, str], Printed]
    plan: Callable[[np.ndarray, int, int | None], Schedule]
    depends_on_lanes: bool = True  # if not, all kernels share one plan
