"""The launches of one call as data, for given sizes and graphs. It needs no GPU.

An argument is a number or a `Slot`, whose address each call fills in.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from gdsl.codegen.cuda.frame import Printed
from gdsl.codegen.loops import State
from gdsl.ir.core import Node
from gdsl.ir.products import LINEAR
from gdsl.passes.kernels import dense_operands, is_given
from gdsl.passes.memory import Arena, row_bytes
from gdsl.runtime.binding import Binding
from gdsl.runtime.cuda.driver import Command, Product, Zero
from gdsl.runtime.cuda.steps import Step

_MOST_ROWS = 1 << 30  # of one product: cuBLAS counts them in 32 bits
_ALIGNMENT = 16  # of a vector load
_MERGED_BYTES = 1 << 20  # of partial totals that one block merges alone


class Slot(NamedTuple):
    number: int
    offset: int = 0


class Source(NamedTuple):
    """Where the memory of a slot comes from, when it is not part of the arena."""

    kind: Literal["given", "output", "structure", "sorted", "empty"]
    of: Any


class Unloaded(NamedTuple):
    """A launch of a kernel that no driver has loaded yet."""

    printed: Printed
    blocks: int
    first: int


Fields = dict[Node, Slot]  # many states, with a buffer for each field


def buffer_bytes(node: Node, binding: Binding) -> int:
    return row_bytes(node) * (binding.sizes[node.space] if node.space else 1)


def aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


class Recording:
    """The arguments of all `commands` lie end to end in `words`, each added to one of `slots`.

    Slot 0 is the address 0. `spans` place others in an arena of `arena_bytes`.
    """

    def __init__(self, binding: Binding, arena: Arena | None = None) -> None:
        self._binding, self._arena = binding, arena
        self.commands: list[Command | Unloaded] = []
        self.words: list[int] = []
        self.slots: list[int] = []
        self.sources: dict[int, Source] = {}
        self.spans: dict[int, tuple[int, int]] = {}  # an offset and a size
        self._known: dict[Hashable, Slot] = {}
        self._regions, self.arena_bytes = {}, 0
        for space, width in arena.widths.items() if arena else ():
            rows = aligned(binding.sizes[space]) if space else 1
            self._regions[space] = self.arena_bytes, rows
            self.arena_bytes += width * rows
        # What only one step uses lies behind the buffers, and every step starts there again.
        self._temporaries = self._next_temporary = self.arena_bytes

    def add(self, step: Step, balance: str | None = None) -> None:
        self._next_temporary = self._temporaries
        if step.kernel.product:
            return self._multiply(step, step.kernel.product)
        if step.kernel.index:
            partials, parts = self._advance(step, balance)
        else:
            printed, workers = step.main(), step.row_workers(self._binding)
            parts = workers // printed.groups
            partials = self._fields(step.nest.totals.states, parts)
            self.launch(printed, workers, {"partials": partials, "first_part": 0})
        if step.after:
            self._merge(step.after, step.nest.totals.states, partials, parts)

    def launch(self, printed: Printed, workers: int, given: Mapping[str, Any]) -> None:
        """`given` holds the arguments that are no buffer or size, by their role."""
        if not workers:
            return
        arguments: list[Slot | int] = [workers]
        for role, of in printed.source.parameters:
            if role == "buffer":
                value: Any = self._buffer(of)
            elif role == "size":
                value = self._binding.sizes[of]
            elif role == "scratch":
                value = self._temporary(workers * printed.scratch[of] * of.itemsize)
            elif role == "sorted":
                value = self._slot((role, of, given[role]), Source(role, (of, given[role])))
            elif type(value := given[role]) is dict:
                value = value[of]
            elif isinstance(value, np.ndarray):
                value = self._slot(id(value), Source("structure", value))
            arguments.append(value)
        blocks = -(-workers // printed.groups)
        self.commands.append(Unloaded(printed, blocks, self._packed(arguments)))

    def _advance(self, step: Step, balance: str | None) -> tuple[Fields, int]:
        """Returns the partial totals, and how many there are."""
        printed, schedule = step.main(balance), step.schedule(self._binding, balance)
        grouping, nest = step.grouping(self._binding), step.nest
        counts = [step.workers(printed, len(launch.work)) for launch in schedule.launches]
        parts = sum(counts) // printed.groups
        partials = self._fields(nest.totals.states, parts)
        pieces = [self._fields(nest.reductions.states, schedule.pieces) for _ in range(2)]
        given: dict[str, Any] = {"partials": partials, "first_part": 0, "sorted": step}
        given |= {role: getattr(grouping, role) for role in ("start", "order", "neighbours")}
        for launch, workers in zip(schedule.launches, counts):
            given |= {"tasks": len(launch.work), "pieces": pieces[0], "earlier": pieces[1]}
            self.launch(printed, workers, given | launch.arguments)
            given["first_part"] += workers // printed.groups
            pieces.reverse()
        return partials, parts

    def _merge(
        self, kernel: Printed, states: Sequence[State], partials: Fields, parts: int
    ) -> None:
        size, blocks = sum(row_bytes(state.current) for state in states), 0
        while blocks != 1:
            blocks = 1 if parts * size <= _MERGED_BYTES else -(-parts // (4 * kernel.groups))
            workers, merged = blocks * kernel.groups, self._fields(states, blocks * (blocks > 1))
            given = {"partials": partials, "parts": parts, "merged": merged}
            self.launch(kernel, workers, given | {"run": -(-parts // workers)})
            partials, parts = merged, blocks

    def _multiply(self, step: Step, node: Node) -> None:
        (first, second, transposed), space = dense_operands(node), step.kernel.space
        k, n = node.args[1].shape if node.op is LINEAR else node.shape
        if not buffer_bytes(node, self._binding):
            return
        rows = self._binding.sizes[space] if space else 1
        count = rows * (node.args[0].size // k if k else 0)
        x, other, out = map(self._buffer, (first, second, node))
        if not count:
            self.commands.append(Zero(buffer_bytes(node, self._binding), self._packed([out])))
            return
        for done in range(0, count, _MOST_ROWS):
            rows, skipped = min(count - done, _MOST_ROWS), done * node.dtype.itemsize
            left = Slot(x.number, skipped * k)
            if node.op is LINEAR:
                at = self._packed([Slot(out.number, skipped * n), left, other])
                product = Product(rows, k, n, False, transposed, node.dtype, False, at)
            else:
                at = self._packed([out, left, Slot(other.number, skipped * n)])
                product = Product(k, rows, n, True, False, node.dtype, done > 0, at)
            self.commands.append(product)
        if step.after:
            given = {"count": count, "k": k, "n": n, "x": x, "other": other, "out": out}
            self.launch(step.after, k * n, given)

    def _packed(self, arguments: Sequence[Slot | int]) -> int:
        first = len(self.words)
        for argument in arguments:
            slot, word = argument if isinstance(argument, Slot) else (0, argument)
            self.slots.append(slot)
            self.words.append(word)
        return first

    def _buffer(self, node: Node) -> Slot:
        if node in self._known:
            return self._known[node]
        if is_given(node):
            return self._slot(node, Source("given", node))
        if not (size := buffer_bytes(node, self._binding)):
            return self._slot(node, Source("empty", node))
        if self._arena is None or node not in self._arena.starts:
            return self._slot(node, Source("output", node))
        offset, rows = self._regions[node.space]
        self._known[node] = slot = self._span(offset + self._arena.starts[node] * rows, size)
        return slot

    def _slot(self, key: Hashable, source: Source) -> Slot:
        if key not in self._known:
            self._known[key] = slot = Slot(1 + len(self.sources) + len(self.spans))
            self.sources[slot.number] = source
        return self._known[key]

    def _span(self, offset: int, size: int) -> Slot:
        slot = Slot(1 + len(self.sources) + len(self.spans))
        self.spans[slot.number] = offset, size
        return slot

    def _temporary(self, size: int) -> Slot:
        if not size:
            return Slot(0)
        offset = self._next_temporary
        self._next_temporary += aligned(size)
        self.arena_bytes = max(self.arena_bytes, self._next_temporary)
        return self._span(offset, size)

    def _fields(self, states: Sequence[State], count: int) -> Fields:
        return {x.current: self._temporary(count * row_bytes(x.current)) for x in states}
