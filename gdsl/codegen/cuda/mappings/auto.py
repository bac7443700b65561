"""Whole vertices where the degrees allow it, as in `warp`, and `merge_path`'s cuts for the rest.

The choice is all in the table of tasks, so a new graph never needs a new kernel.
"""

from __future__ import annotations

import numpy as np

from gdsl.codegen.cuda.mappings import merge_path
from gdsl.codegen.cuda.mappings.schedule import Mapping, Schedule


def plan(start: np.ndarray, lanes: int, cut: int | None) -> Schedule:
    work = np.diff(start) + 1
    length = merge_path.share_length(start, lanes)
    # When degrees are even, shares that are long enough to cut nothing save the joins' launch.
    if len(work) and work.max() <= min(4 * work.mean(), merge_path.LONGEST // 2):
        length = max(length, 2 * int(work.max()) + 2)
    return merge_path.shares(start, cut or length, spare_short=True)


MAPPING = Mapping(merge_path.print_kernel, plan)
