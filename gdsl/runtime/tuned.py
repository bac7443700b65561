"""Looking up the schedule that was tuned for a kernel and a graph of its shape."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from gdsl.graph.grouping import Grouping
from gdsl.runtime.binding import Binding
from gdsl.runtime.launch_plan import Step

Settings = Mapping[str, Any]
Winners = dict[str, dict[str, Settings]]


def chosen(known: Winners, step: Step, binding: Binding) -> Settings:
    if not (shapes := known.get(step.tuning_key)):
        return {}
    return shapes.get(shape_of(step.grouping(binding)), {})


def shape_of(grouping: Grouping) -> str:
    """Powers of two for the rows and the edges, and of four for the largest degree."""
    if shape_of not in grouping.derived:
        sizes = grouping.extent()
        rows, edges, degree = (round(math.log(n + 1, base)) for n, base in zip(sizes, (2, 2, 4)))
        grouping.derived[shape_of] = f"rows 2^{rows}, edges 2^{edges}, degree 4^{degree}"
    return grouping.derived[shape_of]
