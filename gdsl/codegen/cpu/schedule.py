"""The tunable settings of a CPU kernel. They affect only its speed and its rounding."""

from __future__ import annotations

from typing import NamedTuple

from gdsl.graph.segments import Sharing


class Schedule(NamedTuple):
    """Zero means the default for that setting. `gdsl.tune` searches over other values."""

    register_block: int = 0  # vector registers that a row in memory passes through at a time
    feature_tile: int = 0  # columns in each pass over the graph
    prefetch: int = 0  # how many edges ahead; -1 is not at all
    source_block: int = 0  # the rest are as in `Sharing`
    grain: int = 0
    by_degree: bool = False

    def sharing(self, whole: bool) -> Sharing:
        return Sharing(self.grain, self.source_block, self.by_degree, whole)


DEFAULT = Schedule()
