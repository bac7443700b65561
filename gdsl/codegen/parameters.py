"""The parameters that a generated kernel needs from its launcher."""

from __future__ import annotations

import enum
from typing import Any, NamedTuple


class Role(enum.StrEnum):
    """Each comment says what a parameter in that role is `of`."""

    BUFFER = enum.auto()  # a value
    SECOND_BUFFER = enum.auto()  # a value, which may be the first one again
    SORTED = enum.auto()  # a constant edge array, in the order of the pass
    SIZE = enum.auto()  # a space
    NUMBER = enum.auto()  # a name and an integer, which is kept out of the source
    GEMM = enum.auto()  # a dtype: the address of BLAS's product
    SCRATCH = enum.auto()  # a dtype: memory for each worker
    SCRATCH_STRIDE = enum.auto()

    # Arrays that hold one field of many states of a reduction. They are of that field.
    PARTIALS = enum.auto()  # each task's share of a total
    MERGED = enum.auto()  # those, after a round of merging
    PIECES = enum.auto()  # of the vertices that are cut
    EARLIER = enum.auto()  # the pieces that the launch before left

    # The edges of a pass, grouped by vertex.
    START = enum.auto()
    ORDER = enum.auto()
    NEIGHBOURS = enum.auto()
    SEGMENTS = enum.auto()

    # How the work is shared out.
    TASKS = enum.auto()
    TASK_COUNT = enum.auto()
    CHUNK = enum.auto()  # rows in a task
    PARTS = enum.auto()  # partial totals
    FIRST_PART = enum.auto()
    RUN = enum.auto()  # partial totals for one worker
    NAMED = enum.auto()  # a name, under which a CUDA mapping's plan or a product gives it


class Parameter(NamedTuple):
    role: Role
    of: Any = None
