"""The programs of each phase, and the largest block sizes that keep them within a memory limit."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gdsl.codegen.sorted_arrays import sorted_arrays
from gdsl.errors import DataError
from gdsl.graph.grouping import Grouping
from gdsl.ir.core import INT32, Node, Space, at_line
from gdsl.ir.leaves import Port
from gdsl.passes.memory import row_bytes
from gdsl.passes.partition.local import Local, Role
from gdsl.passes.partition.phases import Partition, Phase
from gdsl.runtime.binding import Binding, Formulas
from gdsl.runtime.devices import RunOptions
from gdsl.runtime.program import Program

_MOST_BLOCKS = 128  # of one space on one rank, since the cells grow as the square
_MOST_SLICES = 16  # of a block, for work on wide rows
_SLACK = 1.25  # of a chunk over the mean cell, so that few cells are cut
# A grouping with a device's table of tasks, and what building them takes.
_STRUCTURE_BYTES_A_ROW, _STRUCTURE_BYTES_AN_EDGE = 64, 32
# A CUDA launch's table is padded to a whole block of tasks. Merging a hub's pieces needs a second.
_CUDA_PADDING_BYTES = 2 * 2048


def usable_share(device: str) -> float:
    """The C library keeps some of what is freed, and a workspace outlasts the run that needs it."""
    return 0.5 if device == "cpu" else 0.9


class _StandInGroupings(dict[Port, Callable[[int], Grouping]]):
    """All the edges at one hub, which takes the most memory."""

    def __init__(self, sizes: Mapping[Space, int]) -> None:
        self._sizes = sizes

    def __missing__(self, port: Port) -> Callable[[int], Grouping]:
        assert port.type.space is not None
        keys = np.zeros(self._sizes[port.type.space.root], INT32)
        return self.setdefault(port, functools.cache(functools.partial(Grouping, keys)))


def stand_in(sizes: Mapping[Space, int], options: RunOptions) -> Binding:
    """What a program needs to say how much memory it takes."""
    return Binding({}, dict(sizes), _StandInGroupings(sizes), options)


def port_bytes(ports: Collection[Port], sizes: Mapping[Space, int]) -> int:
    kinds = (port.type for port in ports)
    return sum(
        (sizes[space.root] if space else 1) * math.prod(shape) * dtype.itemsize
        for space, shape, dtype in kinds
    )


def needed_bytes(
    program: Program, sizes: Mapping[Space, int], options: RunOptions, enough: float = math.inf
) -> int:
    """For a run, with its inputs and structure. Counting stops once it is more than `enough`."""
    parts = list(program.parts())
    kernels = (kernel for part in parts for kernel in part.executable.plan.kernels)
    indices = {(k.index.space, k.space, k.index) for k in kernels if k.index}
    total = port_bytes(Formulas(program.outputs).ports, sizes) + sum(
        _STRUCTURE_BYTES_AN_EDGE * sizes[edges] + _STRUCTURE_BYTES_A_ROW * sizes[rows]
        for edges, rows, _ in indices
        if edges and rows
    )
    total += _CUDA_PADDING_BYTES * len(indices) * (program.device != "cpu")
    nests = (step.nest for part in parts for step in part.executable.steps)
    copies = {(nest.kernel.index, x) for nest in nests for x in sorted_arrays(nest)}
    total += port_bytes([x.attrs["port"] for _, x in copies], sizes)
    binding = stand_in(sizes, options)
    return total if total > enough else total + sum(p.executable.peak_bytes(binding) for p in parts)


class Stage(NamedTuple):
    local: Local
    program: Program
    first: Program  # for a block's first chunk

    def sizes(self, whole: Mapping[Space, int], **counts: int) -> dict[Space, int]:
        return {**whole, **{space: counts[role] for role, space in self.local.spaces.items()}}

    def row_bytes(self, role: Role) -> int:
        return sum(map(row_bytes, self.local.loads[role]))


class Blocking(NamedTuple):
    most: dict[Space, int]  # rows in a block, or edges in a chunk
    slices: dict[Phase, int]  # rows that one run of a phase's row program takes
    peak_bytes: int


class Plan:
    def __init__(
        self, outputs: Sequence[Node], whole: Collection[Space], options: RunOptions
    ) -> None:
        self.options, self.device = options, options.device
        with at_line(None):
            self.partition = partition = Partition(outputs, whole)
            phases = [phase for phase in partition.phases if not phase.view]
            self.on_edges = {phase: self._stage(phase, True) for phase in phases if phase.index}
            self.on_rows = {phase: self._stage(phase, False) for phase in phases if phase.on_rows}
        spaces = [node.space for node in partition.nodes if partition.is_cut(node)]
        spaces += [space for relation in partition.relations.values() for space in relation.targets]
        # The spaces that are cut into intervals. Edges are laid out by their grids instead.
        self.spaces = [s for s in dict.fromkeys(spaces) if s and s not in partition.relations]

    def _stage(self, phase: Phase, on_edges: bool) -> Stage:
        local = Local(self.partition, phase, on_edges)
        program = Program(local.outputs, (), self.device, once=True)
        if not local.states:
            return Stage(local, program, program)
        return Stage(local, program, Program(local.first_outputs, (), self.device, once=True))

    def blocking(
        self, sizes: Mapping[Space, int], shares: Mapping[Space, int], ranks: int, limit: int | None
    ) -> Blocking:
        """`shares` are the most rows of each space that any rank has."""
        usable = math.inf if limit is None else limit * usable_share(self.device)
        for most in self._candidates(sizes, shares, ranks):
            if limit is None:  # no cell is cut
                most |= {space: max(sizes[space], 1) for space in self.partition.relations}
            found = self._blocking(sizes, most, usable, stop_early=limit is not None)
            if found.peak_bytes <= usable:
                return found
        least = self._blocking(sizes, most, 0, stop_early=False).peak_bytes
        raise LimitTooSmall(limit or 0, math.ceil(least / usable_share(self.device)) + 1)

    def _candidates(
        self, sizes: Mapping[Space, int], shares: Mapping[Space, int], ranks: int
    ) -> Iterator[dict[Space, int]]:
        """Ever smaller blocks."""
        largest, count = max([1, *shares.values()]), 1
        floors = {space: max(1, -(-share // _MOST_BLOCKS)) for space, share in shares.items()}
        while True:
            rows = -(-largest // count)
            most = {space: max(min(rows, shares[space]), floor) for space, floor in floors.items()}
            for space, relation in self.partition.relations.items():
                blocks = (-(-shares.get(end, sizes[end]) // most[end]) for end in relation.targets)
                mean = sizes[space] / max(math.prod(blocks) * ranks**2, 1)
                most[space] = max(1, min(sizes[space], max(rows, math.ceil(_SLACK * mean))))
            yield most
            if rows <= min(floors.values(), default=1):
                return
            count += 1 + count // 6

    def _blocking(
        self, sizes: Mapping[Space, int], most: dict[Space, int], usable: float, stop_early: bool
    ) -> Blocking:
        whole = {space: sizes[space] for space in self.partition.whole}
        enough, slices, peak = usable if stop_early else math.inf, {}, 0
        for phase in self.partition.phases:
            near, held = most[phase.space] if phase.space else 1, 0
            if stage := self.on_edges.get(phase):
                counts = stage.sizes(whole, **chunk_counts(phase, most))
                held = port_bytes(stage.local.states, counts)
                # The next far rows arrive meanwhile, and may be picked from a whole block.
                arriving = 2 * counts[stage.local.spaces["far"]] * stage.row_bytes("far")
                needed = needed_bytes(stage.program, counts, self.options, enough)
                peak = max(peak, needed + arriving)
            if stage := self.on_rows.get(phase):
                slices[phase], needed = _slice(
                    stage, self.options, whole, near, usable - held, enough
                )
                peak = max(peak, needed + held)
            if peak > enough:
                break
        return Blocking(most, slices, peak)


def chunk_counts(phase: Phase, most: Mapping[Space, int]) -> dict[str, int]:
    """The sizes of the largest chunk of a phase that has an index."""
    end: Any = phase.index and phase.index.attrs["port"]
    spaces = {"near": end.target, "far": end.opposite.target, "edges": end.type.space}
    return {role: most[space.root] for role, space in spaces.items()}


def _slice(
    stage: Stage,
    options: RunOptions,
    whole: Mapping[Space, int],
    rows: int,
    usable: float,
    enough: float,
) -> tuple[int, int]:
    """The rows for one run, and its bytes. Its workspace stays, so it leaves room for others."""
    least = needed_bytes(stage.program, stage.sizes(whole, near=0), options)
    for count in (2**i for i in itertools.count()):
        step = -(-rows // count)
        needed = needed_bytes(stage.program, stage.sizes(whole, near=step), options, enough)
        if count == _MOST_SLICES or (needed <= usable and needed - least <= usable / 2):
            break
    return step, needed


class LimitTooSmall(DataError):
    def __init__(self, limit: int, minimum: int) -> None:
        super().__init__(limit, minimum)
        self.limit, self.minimum = limit, minimum

    def __str__(self) -> str:
        return (
            f"A memory limit of {self.limit:,} bytes is too small for the weights and one chunk. "
            f"The minimum for this call is {self.minimum:,} bytes."
        )
