"""Decides whether a call runs whole or by blocks, and caches its partitioning."""

from __future__ import annotations

import os
import zlib
from collections.abc import Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from gdsl.errors import CompileError
from gdsl.ir.core import walk
from gdsl.ir.host import HostOp
from gdsl.ir.leaves import ROW_ID, input_of
from gdsl.native.library import log_compile
from gdsl.passes.partition.relations import lookup_tables
from gdsl.runtime.binding import Binding, Formulas, Memo
from gdsl.runtime.cuda import arrays
from gdsl.runtime.cuda.driver import OutOfMemory
from gdsl.runtime.cuda.drivers import driver_for
from gdsl.runtime.foreign import ForeignArray
from gdsl.runtime.program import Program
from gdsl.runtime.ranks import ALONE, Ranks
from gdsl.runtime.residency import on_host
from gdsl.streaming.plan import LimitTooSmall, Plan, needed_bytes, usable_share
from gdsl.streaming.session import Session
from gdsl.streaming.sweeps import Sweeps

_SMALL_TABLE = 1 << 20  # bytes. Every block gets the whole of a table this small
_REMEMBERED_LIMITS = 4


class Streamer:
    def __init__(self, program: Program) -> None:
        self._program, self._device = program, program.device
        ports = Formulas(program.outputs).ports
        self._ports = list(dict.fromkeys([*ports, *(p.opposite for p in ports if p.opposite)]))
        self._plans: dict[Hashable, Plan] = {}
        self._sessions: dict[Hashable, Memo[Session | None]] = {}
        # For sizes that did not fit: the limit that they got, and what they would need whole.
        self._overflowed: dict[tuple[int, ...], tuple[int, int]] = {}

    def run(self, binding: Binding) -> list[np.ndarray]:
        if session := self.session(binding):
            return self._run_by_blocks(session, binding)
        try:
            return Program.run(self._program, binding)
        except OutOfMemory as error:
            overflow = error.with_traceback(None)  # whose frames hold device memory
        return self._run_in_what_is_free(binding, overflow)

    def session(self, binding: Binding) -> Session | None:
        """How the call is cut up, or None if it runs whole."""
        limit, ranks = binding.options.memory_limit, binding.options.ranks
        if limit is None and self._overflowed:
            limit = self._limit_while_crowded(tuple(binding.sizes.values()))
        return None if limit is None and ranks is ALONE else self._session(binding, limit, ranks)

    def _limit_while_crowded(self, sizes: tuple[int, ...]) -> int | None:
        if sizes not in self._overflowed:
            return None
        limit, needed = self._overflowed[sizes]
        if driver_for(self._device).free_bytes() <= max(limit, needed):
            return limit
        del self._overflowed[sizes]
        self._sessions.clear()
        return None

    def _session(self, binding: Binding, limit: int | None, ranks: Ranks) -> Session | None:
        # A child must not write to its parent's files.
        key = limit, ranks, binding.options.balance, os.getpid()
        if key not in self._sessions:
            fixed = [input_of(port) for port in self._ports if port.kind == "fixed"]
            sizes = [ROW_ID(space=space) for space in binding.sizes]
            self._sessions = dict(list(self._sessions.items())[1 - _REMEMBERED_LIMITS :])
            self._sessions[key] = Memo(Formulas([*fixed, *sizes]))
        return self._sessions[key].get(binding, lambda _: self._started(binding, limit, ranks))

    def _run_by_blocks(self, session: Session, binding: Binding) -> list[np.ndarray]:
        if session.ranks.size > 1:
            session.ranks.require_same(self._facts(session, binding))
            session.require_same_edges()
        with ThreadPoolExecutor(1, "gdsl-reader") as reader:
            results = Sweeps(session, binding, reader).results()
        for port in reversed(self._program.states):
            on_host(binding.arrays[port])[...] = results.pop()
        for given in binding.arrays.values() if self._device == "cuda" else ():
            if isinstance(given, ForeignArray):
                return list(map(given.library.adopted, results))
        return results

    def _run_in_what_is_free(self, binding: Binding, overflow: OutOfMemory) -> list[np.ndarray]:
        driver = driver_for(self._device)
        arrays.forget_copies(driver)
        limit = min(driver.free_bytes(), binding.options.memory_limit or driver.free_bytes())
        try:
            session = self._session(binding, limit, ALONE)
        except LimitTooSmall as error:
            raise OutOfMemory(f"{overflow} In chunks it needs {error.minimum:,}.") from None
        if session is None:
            return Program.run(self._program, binding)
        log_compile(f"streaming in {limit:,} bytes: the whole call does not fit on the device")
        self._overflowed[tuple(binding.sizes.values())] = limit, overflow.needed
        return self._run_by_blocks(session, binding)

    def _started(self, binding: Binding, limit: int | None, ranks: Ranks) -> Session | None:
        share, sizes, options = usable_share(self._device), binding.sizes, binding.options
        if ranks.size == 1 and (
            limit is None
            or needed_bytes(self._program, sizes, options, limit * share) <= limit * share
        ):
            return None
        for node in walk(self._program.outputs):
            if isinstance(node.op, HostOp):
                raise CompileError(
                    "A sort or a draw from `np.random` needs all its rows at once, so this call "
                    "cannot be streamed or shared among ranks.",
                    "Raise the memory limit, or compute that part outside and pass it in.",
                    node.line,
                )
        whole = frozenset(
            space
            for space, width in lookup_tables(self._program.outputs).items()
            if space.fixed is not None or sizes[space] * width <= _SMALL_TABLE
        )
        if (key := (whole, options.balance)) not in self._plans:
            self._plans[key] = Plan(self._program.outputs, whole, options)
        try:
            return Session(self._plans[key], binding, limit, ranks)
        except LimitTooSmall as error:
            least = error.minimum
            if ranks.size == 1:
                uncut = needed_bytes(self._program, sizes, options, least)
                least = min(least, int(uncut / share) + 1)
            raise LimitTooSmall(error.limit, least) from None

    def _facts(self, session: Session, binding: Binding) -> list[tuple[str, Any]]:
        """Ranks that differ in these would add up unrelated gradients, or wait for ever."""
        partition = session.plan.partition
        facts = [
            ("the function", len(partition.nodes)),
            ("the size of an argument", list(session.sizes.values())),
            ("the memory limit", session.limit),
            ("the graph", session.checksum),
        ]
        for port in self._ports:
            if not partition.is_cut(input_of(port)):
                name = "the random state" if port.name == "key" else f"`{port.name}`"
                facts.append((name, zlib.crc32(on_host(binding.arrays[port]).tobytes())))
        return facts
