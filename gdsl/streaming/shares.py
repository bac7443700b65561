"""Sharding: which part of the shared files each rank reads."""

from __future__ import annotations

import functools
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from gdsl.graph.indexed import Edges, UnreadEnd
from gdsl.graph.mapped import is_read_only_file, rows_of, slabs
from gdsl.ir.core import INT32
from gdsl.runtime.ranks import ALONE, current_ranks

T = TypeVar("T")
Slab = tuple[np.ndarray, list[np.ndarray]]  # the ids of some edges, and their two ends

_VERTEX_COST = 4  # in ends of edges
_CRC_POLYNOMIAL = 0xEDB88320
_MIXERS = np.array([0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F], np.uint64)  # odd


def scanned(array: np.ndarray, work: Callable[[int, np.ndarray], T]) -> list[T]:
    """`work(first row, slab)` for each slab, in order. The ranks share out a file's rows."""
    ranks = current_ranks.get() if is_read_only_file(array) else ALONE
    low, high = (len(array) * rank // ranks.size for rank in (ranks.rank, ranks.rank + 1))
    own = [work(low + start, slab) for start, slab in slabs(array[low:high])]
    return [result for theirs in ranks.gathered(own) for result in theirs]


def checksum(array: np.ndarray, total: int) -> int:
    """`zlib.crc32(array, total)`, for which the ranks share the reading."""
    for crc, size in scanned(array, lambda _, slab: (zlib.crc32(slab.data), slab.nbytes)):
        total = _product(total, _shift(size)) ^ crc
    return total


@functools.lru_cache(64)
def _shift(size: int) -> int:
    """What a CRC is multiplied by when `size` more bytes follow: x to the power of their bits."""
    if size < 2:
        return 1 << (31 - 8 * size)
    half = _shift(size // 2)
    return _product(_product(half, half), _shift(size % 2))


def _product(first: int, second: int) -> int:
    """Of two polynomials modulo CRC-32's. The highest bit is the constant term."""
    product = 0
    for bit in reversed(range(32)):
        product ^= second if first >> bit & 1 else 0
        second = (second >> 1) ^ (_CRC_POLYNOMIAL if second & 1 else 0)
    return product


def balanced_shares(count: int, ends: Sequence[Any], ranks: int, slab: int) -> np.ndarray:
    """Bounds that give each rank as many of the `ends` of edges as any other."""
    if ranks == 1 or not ends:
        return np.arange(ranks + 1) * count // ranks
    work, slab = np.full(count, _VERTEX_COST), max(slab, count)
    for ids in ends:
        if isinstance(ids, UnreadEnd):
            work += ids.files.degree(ids.end)
            continue
        for start in range(0, len(ids), slab):
            work += np.bincount(rows_of(ids, slice(start, start + slab)), minlength=count)
    middles = np.cumsum(work) - work / 2
    return np.searchsorted(middles, np.arange(ranks + 1) * int(work.sum()) / ranks)


class AllEdges:
    """All the edges, ordered by id. A first end of None stands for each edge's own id."""

    is_ordered, imbalance = True, None

    def __init__(self, first: np.ndarray | None, second: np.ndarray, slab: int) -> None:
        self._ends, self._slab, self.count = (first, second), slab, len(second)

    def __iter__(self) -> Iterator[Slab]:
        for start in range(0, self.count, self._slab):
            span = slice(start, min(start + self._slab, self.count))
            ids = np.arange(span.start, span.stop, dtype=INT32)
            yield ids, [ids if end is None else rows_of(end, span) for end in self._ends]


class OwnEdges:
    """The edges that have an end in this rank's vertex range for that end, each once.

    Every edge is listed by both ends. If the lists agree, the ranks' `imbalance` adds up to 0.
    """

    is_ordered = False

    def __init__(self, ends: Sequence[UnreadEnd], own: Sequence[range], slab: int) -> None:
        self._files, self._names = ends[0].files, [end.end for end in ends]
        self._own, self._slab, self.count, self.imbalance = own, slab, ends[0].size, 0

    def __iter__(self) -> Iterator[Slab]:
        (first, second), own, imbalance = self._names, self._own[0], 0
        for ids, ends in self._files.at(first, own, self._slab):
            imbalance += _digest((ids, ends))
            yield ids, [ends[first], ends[second]]
        for ids, ends in self._files.at(second, self._own[1], self._slab):
            imbalance -= _digest((ids, ends))
            if (is_new := (ends[first] < own.start) | (ends[first] >= own.stop)).any():
                yield ids[is_new], [ends[first][is_new], ends[second][is_new]]
        self.imbalance = imbalance


def _digest(edges: Edges) -> int:
    """A sum that depends on each edge's id and ends, and not on their order."""
    ids, ends = edges
    mixed = ids.astype(np.uint64) * _MIXERS[0]
    for end in (ends["src"], ends["dst"]):
        mixed = (mixed ^ (mixed >> np.uint64(29)) ^ end.astype(np.uint64)) * _MIXERS[1]
    return int((mixed >> np.uint64(32)).sum())
