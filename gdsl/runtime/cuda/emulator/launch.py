"""Runs a kernel over a grid.

Threads at the same place form a group that carries its own live registers. A branch splits a
group and a join concatenates groups, so an instruction costs only as much as the threads in it.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from gdsl.runtime.cuda.emulator import flow
from gdsl.runtime.cuda.emulator.faults import Fault, KernelFault
from gdsl.runtime.cuda.emulator.instructions import Registers
from gdsl.runtime.cuda.emulator.memory import VARIABLE_BITS, EmulatedMemory, Region, window_middle
from gdsl.runtime.cuda.emulator.parser import parse
from gdsl.runtime.cuda.emulator.races import History
from gdsl.runtime.cuda.emulator.warps import Array, Warps, spread

# Bounds on the blocks that run side by side, which keep the emulator's own memory small.
_WAVE_THREADS, _WAVE_BYTES = 1 << 17, 1 << 26


class _Group(NamedTuple):
    threads: Array
    registers: Registers


class Executable:
    """A decoded kernel."""

    def __init__(self, ptx: str, name: str) -> None:
        try:
            self._decode(ptx, name)
        except (Fault, LookupError, ValueError, TypeError, OverflowError, StopIteration) as error:
            raise KernelFault(f"The PTX of kernel `{name}` cannot be read: {error!r}") from error

    def _decode(self, ptx: str, name: str) -> None:
        program = parse(ptx, name)
        addresses = {
            v: window_middle(k + 1, VARIABLE_BITS) for k, v in enumerate(program.variables)
        }
        self._name, self._parameters = name, program.parameters
        self._variables = {addresses[v]: variable for v, variable in program.variables.items()}
        self._entry = flow.build(program, addresses)

    def run(
        self,
        allocations: Mapping[int, Region],
        blocks: int,
        block_size: int,
        arguments: Sequence[np.generic],
    ) -> int:
        """Run every block, and return how many instructions the threads ran in all."""
        shared = {name: _undefined(dtype) for name, dtype in self._entry.live}
        for (name, dtype), argument in zip(self._parameters, arguments):
            shared[name] = np.array([argument]).view(dtype)
        shared["%ntid.x"] = np.array([block_size], np.uint32)
        shared["%nctaid.x"] = np.array([blocks], np.uint32)

        copies = {"shared": 1, "local": max(32, block_size)}
        block_bytes = sum(v.size * copies.get(v.space, 0) for v in self._variables.values())
        wave = max(1, min(_WAVE_THREADS // max(32, block_size), _WAVE_BYTES // (block_bytes + 1)))
        histories: dict[Region, History] = {}
        executed = 0
        with np.errstate(all="ignore"):
            for first in range(0, blocks, wave):
                warps = Warps(first, min(wave, blocks - first), block_size)
                block, thread = np.divmod(warps.threads.astype(np.uint32), warps.stride)
                own = {"%ctaid.x": block + first, "%tid.x": thread, "%laneid": thread & 31}
                memory = EmulatedMemory(allocations, self._variables, histories, warps)
                executed += self._run_wave(_Group(warps.threads, shared | own), memory)
        for region in histories:
            region.note_writes()
        return executed

    def _run_wave(self, everyone: _Group, memory: EmulatedMemory) -> int:
        waiting = {-1: (self._entry, [everyone])}
        executed = 0
        while waiting:
            block, groups = waiting.pop(min(waiting))
            threads, registers = _join(groups, block)
            try:
                for step in block.steps:
                    step.run(registers, threads, memory)
            except Fault as fault:
                raise fault.at(self._name, step.source.line, step.source.text) from None
            executed += len(threads) * len(block.steps)
            for edge, part in _branch(block, registers):
                if edge is None:
                    memory.warps.exit(threads if part is None else threads[part])
                    continue
                if part is None:
                    group = _Group(threads, {r.name: registers[r.name] for r in edge.block.live})
                else:
                    values = ((r.name, registers[r.name]) for r in edge.block.live)
                    kept = {name: v if len(v) == 1 else v[part] for name, v in values}
                    group = _Group(threads[part], kept)
                waiting.setdefault(edge.rank, (edge.block, []))[1].append(group)
        return executed


def _undefined(dtype: np.dtype) -> Array:
    """LLVM reads unwritten registers where the value cannot matter. All ones shows if it does."""
    return np.ones(1, bool) if dtype.kind == "b" else np.full(dtype.itemsize, 255, "u1").view(dtype)


def _branch(block: flow.Block, registers: Registers) -> list[tuple[flow.Edge | None, Array | None]]:
    """The edges taken, each with the positions of its threads, or None for all of them."""
    if block.condition is None:
        return [(block.edges[0], None)]
    condition = registers[block.condition.name]
    taken = np.count_nonzero(condition)
    if taken in (0, len(condition)):
        return [(block.edges[0 if taken else 1], None)]
    return list(zip(block.edges, map(np.flatnonzero, (condition, ~condition))))


def _join(groups: list[_Group], block: flow.Block) -> _Group:
    if len(groups) == 1:
        return groups[0]
    registers = {}
    for name, _ in block.live:
        first = groups[0].registers[name]
        if len(first) == 1 and all(group.registers[name] is first for group in groups):
            registers[name] = first
        else:
            registers[name] = np.concatenate([spread(g.registers[name], g.threads) for g in groups])
    return _Group(np.concatenate([group.threads for group in groups]), registers)
