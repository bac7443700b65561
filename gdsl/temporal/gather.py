"""The neighbour pool's matrix, on the CPU or a GPU, and the gather that advances every walk."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from gdsl.temporal.ranking import Ranking, ranked
from gdsl.temporal.targets import Cpu, ItemKernel, Target

# For each group of walkers, `plan` has its row's cursor, the slots left, and its place in `extra`.
_GATHER = ItemKernel(
    "gather",
    "length: Int, step: Int, group: Int32s, rank: Int32s, plan: Int64s, slots: Int64s, "
    "extra: Int64s, at: Int32s, nodes: Int32s, events: Int32s",
    """
g, slot = group[item], -1
if g >= 0:
    beyond = rank[item] - plan[3 * g + 1]
    slot = slots[plan[3 * g] + rank[item]] if beyond < 0 else extra[plan[3 * g + 2] + beyond]
if step == 0:
    nodes[item * (length + 1)] = at[item]
at[item] = slot >> 32
nodes[item * (length + 1) + step + 1] = slot >> 32
events[item * length + step] = slot << 32 >> 32
""",
)

_COMMIT = ItemKernel(
    "commit",
    "places: Int64s, counts: Int64s, staged_at: Int64s, staged: Int64s, slots: Int64s",
    """
for k in range(counts[item]):
    slots[places[item] + k] = staged[staged_at[item] + k]
""",
)

# On CUDA, walkers are ranked by sorting. An atomic counter would rank them by their timing.
_KEYS = ItemKernel(
    "walker_keys", "at: Int32s, keys: Int64s", "keys[item] = at[item] * 4294967296 + item"
)
_COUNT_BELOW = """
while low < high:
    middle = low + high >> 1
    if keys[middle] < key:
        low = middle + 1
    else:
        high = middle
"""
_MERGE = ItemKernel(
    "merge_runs",
    "run: Int, keys: Int64s, merged: Int64s",
    f"""
key, other = keys[item], gpu.minimum(item & -run ^ run, items)
low, high = other, gpu.minimum(other + run, items)
{_COUNT_BELOW}
merged[(item & -2 * run) + (item & run - 1) + low - other] = key
""",
)
_GROUPS = ItemKernel(
    "number_groups",
    "keys: Int64s, found: Int32s, numbers: Int32s",
    """
if keys[item] >= 0 and (item == 0 or keys[item - 1] >> 32 != keys[item] >> 32):
    numbers[item] = gpu.atomic_add(found, 0, 1)
""",
)
_RANKS = ItemKernel(
    "rank_walkers",
    "keys: Int64s, numbers: Int32s, vertices: Int32s, sizes: Int32s, group: Int32s, rank: Int32s",
    f"""
vertex, walker = keys[item] >> 32, keys[item] & 0xFFFFFFFF
key, low, high = vertex << 32, 0, item
{_COUNT_BELOW}
g = numbers[low] if vertex >= 0 else -1
group[walker], rank[walker] = g, item - low
if g >= 0 and (item + 1 == items or keys[item + 1] >> 32 != vertex):
    vertices[g], sizes[g] = vertex, item - low + 1
""",
)


class Matrix:
    """`capacity` slots for each vertex. A slot is (neighbour << 32) + event, or -1."""

    def __init__(self, target: Target, vertices: int, capacity: int) -> None:
        self.target, self.vertices, self.capacity = target, vertices, capacity
        self._slots = target.empty(vertices * capacity, np.int64)
        self._marks = np.zeros(vertices, np.int32)
        self._staged: tuple[np.ndarray, ...] = ()

    def stage(
        self, rows: np.ndarray, counts: np.ndarray, draw: Callable[[np.ndarray, np.ndarray], None]
    ) -> None:
        """New contents for the first `counts` slots of `rows`, which `draw(places, out)` writes.

        Any thread may do this between two batches. It does not touch a CUDA device.
        """
        places = rows.astype(np.int64) * self.capacity
        if isinstance(self.target, Cpu):
            draw(places, self._slots)
        else:
            staged_at, staged = counts.cumsum() - counts, np.empty(counts.sum(), np.int64)
            self._staged = places, counts, staged_at, staged
            draw(staged_at, staged)

    def commit(self) -> None:
        if staged := self._staged:
            self.target.run(_COMMIT, len(staged[0]), *map(self.target.upload, staged), self._slots)
            self._staged = ()

    def rank(self, at: Any, walkers: int) -> Ranking:
        """The vertices and their numbers of walkers come to the host. The rest stays."""
        target = self.target
        if isinstance(target, Cpu):
            return ranked(at, self._marks)
        keys, merged = target.empty(walkers, np.int64), target.empty(walkers, np.int64)
        target.run(_KEYS, walkers, at, keys)
        for level in range((walkers - 1).bit_length()):
            target.run(_MERGE, walkers, 1 << level, keys, merged)
            keys, merged = merged, keys
        found = target.zeros(1, np.int32)
        numbers, vertices, sizes, group, rank = (target.empty(walkers, np.int32) for _ in range(5))
        target.run(_GROUPS, walkers, keys, found, numbers)
        target.run(_RANKS, walkers, keys, numbers, vertices, sizes, group, rank)
        shape = (target.download(found, (1,), np.int32).item(),)
        vertices, sizes = (target.download(x, shape, np.int32) for x in (vertices, sizes))
        return Ranking(vertices, sizes, group, rank)

    def gather(
        self,
        walkers: int,
        length: int,
        step: int,
        ranking: Ranking,
        plan: np.ndarray,
        extra: np.ndarray,
        *buffers: Any,
    ) -> None:
        """`buffers` are where the walkers stand, and the nodes and events of their walks."""
        target = self.target
        target.run(
            _GATHER, walkers, length, step, ranking.group, ranking.rank, target.upload(plan),
            self._slots, target.upload(extra), *buffers,
        )  # fmt: skip
