"""The times of edges and seeds, for sampling: checking them, and sorting a graph by them once."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from gdsl.errors import DataError, DataTypeError
from gdsl.frontend.program.inputs import is_constant
from gdsl.graph.graph import Graph
from gdsl.graph.host_views import as_array
from gdsl.graph.in_edges import InEdges


def checked_times(
    name: str, given: Any, count: int, members: str, others: Sequence[np.ndarray] = ()
) -> np.ndarray:
    """A time for each of `count` members, which can be compared with `others`."""
    times = as_array(given, name)
    if times.shape != (count,):
        raise DataError(
            f"`{name}` has shape {times.shape}, but each of the {count} {members} needs a time."
        )
    missing = np.ma.getmask(given) | (times != times)  # NaN and NaT differ from themselves
    if times.dtype == object:
        missing |= np.equal(times, np.array(None))
    if missing.any():
        raise DataError(
            f"`{name}[{missing.argmax()}]` is missing, and {np.count_nonzero(missing)} of the "
            f"{count} {members} have no time. Give them one, or leave them out."
        )
    if times.dtype.kind not in "iufM":
        raise DataTypeError(f"`{name}` is {times.dtype}. Times are numbers or `np.datetime64`.")
    for other in others:
        if (other.dtype.kind == "M") != (times.dtype.kind == "M"):
            raise DataTypeError(f"`{name}` is {times.dtype}, but `edge_time` is {other.dtype}.")
    return times


def in_edges_by_time(graph: Graph, edges: InEdges, given: Any, name: str) -> InEdges:
    """The graph remembers it for the last times. Unless they are constant, they are compared."""
    is_fixed = isinstance(given, np.ndarray) and is_constant(given)
    fixed, copy, timed = graph._memory.get("by time", (None, None, None))
    if is_fixed and given is fixed:
        return timed
    times = checked_times(name, given, graph.num_edges, "edges")
    if copy is None or copy.dtype != times.dtype or not np.array_equal(copy, times):
        timed, copy = edges.by_time(times), times.copy()
    graph._memory["by time"] = (given, None, timed) if is_fixed else (None, copy, timed)
    return timed
