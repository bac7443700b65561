"""A call's kernel launches, recorded as a list that later calls replay. It needs no GPU.

An argument is a number or a `Slot`, which is filled in later. Counts of workers are rounded up, so
one recording serves all graphs of about the same size.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gdsl.codegen.cuda.frame import Printed
from gdsl.codegen.cuda.mappings.schedule import Schedule
from gdsl.codegen.loops import State
from gdsl.codegen.parameters import Role
from gdsl.ir.core import Node, Space
from gdsl.ir.products import LINEAR, dimensions
from gdsl.passes.kernels import dense_operands
from gdsl.passes.memory import row_bytes
from gdsl.runtime.cuda.driver import Command, Product, Zero
from gdsl.runtime.cuda.steps import CudaKernel, Pass
from gdsl.runtime.launch_plan import (
    Argument,
    Constant,
    Given,
    Immediate,
    Intermediate,
    LaunchPlan,
    Output,
    Size,
)

_MOST_ROWS = 1 << 30  # of one product: cuBLAS counts them in 32 bits
CHUNK_BYTES = 1 << 28  # of a chain's tiles. Less would leave a GPU waiting for its launches
_ALIGNMENT = 16  # of a vector load
_MERGED_BYTES = 1 << 20  # of partial totals that one block merges alone


class Shapes(NamedTuple):
    """What a call's launches depend on, besides the addresses of its arrays."""

    sizes: Mapping[Space, int]
    passes: Mapping[CudaKernel, Pass]

    def outline(self) -> Hashable:
        """All that a recording for these holds for."""
        sizes = [(space, _rounded(size)) for space, size in self.sizes.items()]
        return *sizes, *((x.printed.source, _counts(x.schedule)) for x in self.passes.values())


class Slot(NamedTuple):
    number: int
    offset: int = 0


@dataclasses.dataclass(frozen=True)
class Empty:
    """A buffer with no rows."""

    node: Node


@dataclasses.dataclass(frozen=True)
class Sorted:
    node: Node
    kernel: CudaKernel


@dataclasses.dataclass(frozen=True)
class Shaped:
    """A number, or an array of a graph's."""

    of: Callable[[Shapes], Any]


Filling = Given | Constant | Output | Empty | Sorted | Shaped  # of a slot outside the arena


class Unloaded(NamedTuple):
    """A launch of a kernel that no driver has loaded yet."""

    printed: Printed
    blocks: int
    first: int


class Layout(NamedTuple):
    """Where in an arena of `size` bytes the slots lie that are part of it."""

    size: int
    slots: np.ndarray
    offsets: np.ndarray
    sizes: np.ndarray


class Chain(NamedTuple):
    """Steps that take turns on a chunk of rows, and the buffers that exist only for that chunk."""

    steps: list[CudaKernel]
    tiles: list[Node]


Fields = dict[Node, Slot]  # many states, with a buffer for each field


def _rounded(count: int) -> int:
    """Up, by at most an eighth. A multiple of a power of two stays one."""
    step = 1 << max(count.bit_length() - 4, 0)
    return -(-count // step) * step


def _counts(schedule: Schedule) -> tuple[int, ...]:
    return _rounded(schedule.pieces), *[_rounded(len(x.work)) for x in schedule.launches]


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


class Recording:
    """The arguments of all `commands` lie end to end in `words`, each added to one of `slots`.

    Slot 0 holds 0. `turns` holds each step as it ran, and how many commands there were then.
    """

    def __init__(self, shapes: Shapes, chains: Sequence[Chain], plan: LaunchPlan) -> None:
        self.commands: list[Command | Unloaded] = []
        self.words: list[int] = []
        self.slots: list[int] = []
        self.sources: dict[int, Filling] = {}
        self.slot_count, self.turns = 1, list[tuple[CudaKernel, int]]()
        self._plan, self._widths = plan, dict(plan.arena.widths)
        self._sizes = {space: _rounded(size) for space, size in shapes.sizes.items()}
        self._known: dict[Hashable, Slot] = {}
        # A slot, its region, and its start and width in bytes for each of that region's rows.
        self._spans: list[tuple[int, int, int, int]] = []
        self._temporary_bytes = self._next_temporary = 0  # region 0, which every step uses anew
        self._tiles: dict[Node, Slot] = {}  # where row 0 would lie
        for chain in chains:
            if planned := shapes.passes.get(step := chain.steps[0]):
                self._finish(step, *self._advance(step, planned))
            else:
                self._chain(chain)
            self._next_temporary = 0

    def layout(self, sizes: Mapping[Space, int]) -> Layout:
        regions, size = [(0, 1, 1)], self._temporary_bytes
        for space, width in self._widths.items():
            stride, rows = (_aligned(sizes[space]), sizes[space]) if space else (1, 1)
            regions.append((size, stride, rows))
            size += width * stride
        slots, region, start, width = self._span_columns
        base, strides, counts = np.array(regions, np.int64)[region].T
        return Layout(size, slots, base + start * strides, width * counts)

    @functools.cached_property
    def _span_columns(self) -> tuple[Any, ...]:
        return tuple(np.array(self._spans, np.int64).reshape(-1, 4).T.copy())

    def launch(self, printed: Printed, workers: int, given: Mapping[str, Any]) -> None:
        """`given` holds the arguments that share out the work, by their role or their name."""
        if not workers:
            return
        arguments: list[Slot | int] = [workers]
        for parameter in printed.source.parameters:
            role, of = parameter
            if argument := self._plan.argument(parameter):
                value: Any = self._slot_of(argument)
            elif role is Role.SCRATCH:
                value = self._temporary(workers * printed.scratch[of] * of.itemsize)
            elif role is Role.SORTED:
                value = self._slot(filling := Sorted(of, given[role]), filling)
            elif isinstance(value := given[of if role is Role.NAMED else role], dict):
                value = value[of]
            elif callable(value):
                value = self._slot(value, Shaped(value))
            arguments.append(value)
        blocks = -(-workers // printed.groups)
        self.commands.append(Unloaded(printed, blocks, self._packed(arguments)))

    def _chain(self, chain: Chain) -> None:
        space, tiles = chain.steps[0].kernel.space, [x for x in chain.tiles if x.space]
        size = self._sizes[space] if space else 1
        fitting = _aligned(max(CHUNK_BYTES // max(sum(map(row_bytes, tiles)), 1), 1))
        length = max(min(size, fitting) if tiles else size, 1)
        chunks = [range(x, min(x + length, size)) for x in range(0, max(size, 1), length)]
        memory = {x: self._temporary(length * row_bytes(x)) for x in tiles}
        counts = {x: x.row_workers(len(chunks[0])) for x in chain.steps if not x.kernel.product}
        parts = {step: workers // step.main().groups for step, workers in counts.items()}
        partials = {
            x: self._fields(x.nest.totals.states, n * len(chunks)) for x, n in parts.items()
        }
        lasting = self._next_temporary
        for number, rows in enumerate(chunks):
            self._tiles = {
                x: Slot(at.number, -rows.start * row_bytes(x)) for x, at in memory.items()
            }
            for step in chain.steps:
                self._next_temporary = lasting
                if step.kernel.product:
                    self._multiply(step, step.kernel.product, rows)
                else:
                    given: dict[str, Any] = {Role.FIRST_PART: number * parts[step]}
                    given |= {"first": rows.start, "last": self._size(space, most=rows.stop)}
                    self.launch(step.main(), counts[step], {**given, Role.PARTIALS: partials[step]})
                self.turns.append((step, len(self.commands)))
        for step, fields in partials.items():
            self._finish(step, fields, parts[step] * len(chunks))

    def _finish(self, step: CudaKernel, partials: Fields, parts: int) -> None:
        if step.after:
            self._merge(step.after, step.nest.totals.states, partials, parts)
        self.turns.append((step, len(self.commands)))

    def _advance(self, step: CudaKernel, planned: Pass) -> tuple[Fields, int]:
        """Returns the partial totals, and how many there are."""
        printed, nest, (most_pieces, *tasks) = planned.printed, step.nest, _counts(planned.schedule)
        counts = [step.workers(printed, count) for count in tasks]
        parts = sum(counts) // printed.groups
        partials = self._fields(nest.totals.states, parts)
        pieces = [self._fields(nest.reductions.states, most_pieces) for _ in range(2)]
        given: dict[str, Any] = {Role.PARTIALS: partials, Role.FIRST_PART: 0, Role.SORTED: step}
        for role in (Role.START, Role.ORDER, Role.NEIGHBOURS):
            given[role] = functools.partial(_of_grouping, step, role)
        for number, (launch, workers) in enumerate(zip(planned.schedule.launches, counts)):
            for name in (Role.TASKS, *launch.arguments):
                given[name] = functools.partial(_of_launch, step, number, name)
            self.launch(printed, workers, given | {Role.PIECES: pieces[0], Role.EARLIER: pieces[1]})
            given[Role.FIRST_PART] += workers // printed.groups
            pieces.reverse()
        return partials, parts

    def _merge(self, kernel: Printed, of: Sequence[State], partials: Fields, parts: int) -> None:
        size, blocks = sum(row_bytes(state.current) for state in of), 0
        while blocks != 1:
            is_little = parts * size <= _MERGED_BYTES
            blocks = 1 if is_little else -(-parts // (4 * kernel.groups))
            workers, merged = blocks * kernel.groups, self._fields(of, blocks * (blocks > 1))
            given: dict[str, Any] = {Role.PARTIALS: partials, Role.MERGED: merged}
            given |= {Role.PARTS: parts, Role.RUN: -(-parts // workers)}
            self.launch(kernel, workers, given)
            partials, parts = merged, blocks

    def _multiply(self, step: CudaKernel, node: Node, rows: range) -> None:
        (first, second, transposed), space = dense_operands(node, "cuda"), step.kernel.space
        k, n = dimensions(node)
        if self._is_empty(node):
            return
        each = node.args[0].size // k if k else 0  # rows of the product for one of the space
        start, most = each * rows.start, each * len(rows)
        x, other, out = (self._slot_of(self._plan.buffer(x)) for x in (first, second, node))
        if not most:
            size = self._size(node.space, row_bytes(node))
            self.commands.append(Zero(self._packed([out, size])))
            return

        def at_row(slot: Slot, row: int, width: int) -> Slot:
            return Slot(slot.number, slot.offset + row * width * node.dtype.itemsize)

        part = self._temporary(row_bytes(node)) if start and step.after else out
        for row in range(start, start + most, _MOST_ROWS):
            count = self._size(space, each, row, min(_MOST_ROWS, start + most - row))
            if node.op is LINEAR:
                at = self._packed([at_row(out, row, n), at_row(x, row, k), other, count, k, n])
                self.commands.append(Product(False, transposed, node.dtype, False, at))
            else:
                at = self._packed([part, at_row(x, row, k), at_row(other, row, n), k, count, n])
                self.commands.append(Product(True, False, node.dtype, row > start, at))
        if step.after:
            given = {"x": at_row(x, start, k), "other": at_row(other, start, n), "part": part}
            numbers = {"k": k, "n": n, "adds": int(start > 0)}
            count = self._size(space, each, start, most)
            self.launch(step.after, k * n, {**given, **numbers, "out": out, "count": count})

    def _packed(self, arguments: Sequence[Slot | int]) -> int:
        first = len(self.words)
        for argument in arguments:
            slot, word = argument if isinstance(argument, Slot) else (0, argument)
            self.slots.append(slot)
            self.words.append(word)
        return first

    def _size(self, space: Space | None, times: int = 1, less: int = 0, most: int = 2**62) -> Slot:
        def size(shapes: Shapes) -> int:
            return min(max(times * (shapes.sizes[space] if space else 1) - less, 0), most)

        return self._slot((space, times, less, most), Shaped(size))

    def _is_empty(self, node: Node) -> bool:
        return not node.size or (node.space is not None and not self._sizes[node.space])

    def _slot_of(self, argument: Argument) -> Slot:
        match argument:
            case Output(node) if node in self._tiles:
                return self._tiles[node]
            case Immediate(value):
                return Slot(0, value)
            case Size(space):
                return self._size(space)
            case Output(node) | Intermediate(node) if self._is_empty(node):
                return self._slot(argument, Empty(node))
            case Intermediate(node):
                if argument not in self._known:
                    region = 1 + list(self._widths).index(node.space)
                    start = self._plan.arena.starts[node]
                    self._known[argument] = self._span(region, start, row_bytes(node))
                return self._known[argument]
        return self._slot(argument, argument)

    def _slot(self, key: Hashable, source: Filling) -> Slot:
        if key not in self._known:
            self._known[key], self.sources[self.slot_count] = Slot(self.slot_count), source
            self.slot_count += 1
        return self._known[key]

    def _span(self, region: int, start: int, width: int) -> Slot:
        self._spans.append((self.slot_count, region, start, width))
        self.slot_count += 1
        return Slot(self.slot_count - 1)

    def _temporary(self, size: int) -> Slot:
        start = self._next_temporary
        self._next_temporary += _aligned(size)
        self._temporary_bytes = max(self._temporary_bytes, self._next_temporary)
        return self._span(0, start, size) if size else Slot(0)

    def _fields(self, states: Sequence[State], count: int) -> Fields:
        return {x.current: self._temporary(count * row_bytes(x.current)) for x in states}


def _of_grouping(step: CudaKernel, role: str, shapes: Shapes) -> np.ndarray:
    return getattr(shapes.passes[step].grouping, role)


def _of_launch(step: CudaKernel, number: int, role: str, shapes: Shapes) -> np.ndarray | int:
    launch = shapes.passes[step].schedule.launches[number]
    return len(launch.work) if role is Role.TASKS else launch.arguments[role]
