"""Finds two threads that touch the same bytes, one of them writing, with no barrier between.

The emulator runs threads in step, so a race would otherwise always come out the same way.
"""

from __future__ import annotations

import math

import numpy as np

from gdsl.runtime.cuda.emulator.faults import Fault
from gdsl.runtime.cuda.emulator.warps import Array, Warps

# A stamp is (time << 32) | atomic flag | thread. Zero means no access.
_ATOMIC = 1 << 31
_THREAD = _ATOMIC - 1
_MOST_DEFERRED = 1 << 21


class History:
    """The last write, and the last reads by two threads, of each cell of one array in one launch.

    Cells start as wide as the widest access, and are split when a narrower one comes.
    """

    def __init__(self, space: str, size: int) -> None:
        self._space, self._size = space, size
        self._cell_bytes = 16
        self._stamps: dict[str, Array] = {}
        # Most arrays are only read, so reads are noted and entered only when it matters.
        self._deferred: list[tuple[Array, int, Array, int]] = []
        self._deferred_count = 0

    def read(self, warps: Warps, threads: Array, index: Array, size: int, cached: bool) -> None:
        """Threads read the `index`-th runs of `size` bytes, through the read-only cache or not."""
        base = (warps.clock << 32) + warps.origin
        if "write" in self._stamps:
            cells, stamps = self._cells(index, size, threads + base)
            writes = self._stamps["write"][cells]
            self._check(warps, writes, "wrote", stamps, "reads")
            if cached and writes.any():
                who = warps.describe(stamps[np.flatnonzero(writes)[0]] & _THREAD)
                raise Fault(
                    f"Stale read: {who} uses ld.global.nc on memory that this launch wrote."
                )
        self._deferred.append((index, size, threads, base))
        self._deferred_count += len(index) + 64
        if self._deferred_count > _MOST_DEFERRED:
            self._enter_reads()

    def write(self, warps: Warps, threads: Array, index: Array, size: int, atomic: bool) -> None:
        self._enter_reads()
        base = (warps.clock << 32) + warps.origin + atomic * _ATOMIC
        cells, stamps = self._cells(index, size, threads + base)
        for kind in ("read", "other read"):
            if kind in self._stamps:
                self._check(warps, self._stamps[kind][cells], "read", stamps, "writes")
        writes = self._table("write")
        self._check(warps, writes[cells], "wrote", stamps, "writes")
        writes[cells] = stamps
        # Of several threads that write one cell together, only one leaves its stamp.
        self._check(warps, writes[cells], "also writes", stamps, "writes")

    def _enter_reads(self) -> None:
        for index, size, threads, base in self._deferred:
            cells, stamps = self._cells(index, size, threads + base)
            reads = self._table("read")
            before = reads[cells]
            reads[cells] = stamps
            kept = reads[cells]
            for displaced in (before, stamps):
                other = (displaced != 0) & ((displaced ^ kept) & _THREAD != 0)
                if other.any():
                    self._table("other read")[cells[other]] = displaced[other]
        self._deferred, self._deferred_count = [], 0

    def _table(self, kind: str) -> Array:
        if kind not in self._stamps:
            self._stamps[kind] = np.zeros(self._size // self._cell_bytes, np.int64)
        return self._stamps[kind]

    def _cells(self, index: Array, size: int, stamps: Array) -> tuple[Array, Array]:
        if size % self._cell_bytes:
            narrower = math.gcd(size, self._cell_bytes)
            parts, self._cell_bytes = self._cell_bytes // narrower, narrower
            self._stamps = {kind: table.repeat(parts) for kind, table in self._stamps.items()}
        count = size // self._cell_bytes
        if count == 1:
            return index, stamps
        return (index[:, None] * count + np.arange(count)).ravel(), stamps.repeat(count)

    def _check(self, warps: Warps, earlier: Array, did: str, later: Array, does: str) -> None:
        rivals = (earlier != 0) & ((earlier ^ later) & _THREAD != 0)
        if not rivals.any():
            return
        rivals &= earlier & later & _ATOMIC == 0
        first, second = earlier[rivals] & _THREAD, later[rivals] & _THREAD
        ordered = warps.is_ordered(first, earlier[rivals] >> 32, second)
        if not ordered.all():
            k = ordered.argmin()
            raise Fault(
                f"Race: {warps.describe(second[k])} {does} {self._space} memory that "
                f"{warps.describe(first[k])} {did}, with no barrier between them."
            )
