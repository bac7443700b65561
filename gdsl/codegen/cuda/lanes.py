"""How a row's elements are divided among a lane group, the threads that work on it together.

Neighbouring lanes hold neighbouring vectors, so loads coalesce. A lane past the end repeats the
last vector instead of branching, which keeps the group together for shuffles, but stores nothing.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gdsl.codegen.cuda.positions import Position
from gdsl.codegen.cuda.scopes import Scope, Value
from gdsl.codegen.loops import LoopNest
from gdsl.ir import elementwise as ew
from gdsl.ir import rows
from gdsl.ir.core import Node
from gdsl.ir.relations import GATHER, VIEW

WARP = 32
BLOCK = 128
FULL_MASK = "0xFFFFFFFF"
_VECTOR = 4
_ROW_REGISTERS = 16  # of each lane. A wider row is looped over, and lives in scratch memory


class Stripe(NamedTuple):
    """The elements that one lane handles at once, and when it is the lane that stores them."""

    positions: list[Position]
    owns: tuple[str, ...]


class Layout(NamedTuple):
    """With `repeat`, each element sits in the lanes that hold its part of a wider row.

    So an attention head's score is already where that head's features are.
    """

    size: int
    vector: int
    repeat: int = 1

    @property
    def vectors(self) -> int:
        return self.size * self.repeat // self.vector


class Lanes:
    def __init__(self, top: Scope, nest: LoopNest, most: int = WARP) -> None:
        kernel, self._top = nest.kernel, top
        states = [s.current for s in (*nest.reductions.states, *nest.totals.states)]
        nodes = [*nest.prologue, *nest.edges] if kernel.index else nest.epilogue
        held = [x for x in nodes if x in kernel.reads or x in kernel.writes or x.op is GATHER]
        held += [] if kernel.space else [x for x in nodes if x.op is VIEW]
        folds = [x for x in nodes if isinstance(x.op, rows.Fold)]
        width = max([1, *(x.size for x in (*held, *folds, *states))])
        vector = math.gcd(width, _VECTOR) if kernel.space else 1
        self.count = min(most, 1 << (width // vector - 1).bit_length())
        # The one row of a global kernel is shared among all groups, so it is looped over.
        self._registers = _ROW_REGISTERS if kernel.space else 1
        self._layouts: dict[int, Layout] = {}
        self._is_whole_warp = self.count == WARP
        if self.count > 1:
            self._align_heads([*nest.edges, *nest.epilogue], width)

    @property
    def lane(self) -> Value:
        return self._top.let("lane", f"gpu.thread_id() & {self.count - 1}")

    @property
    def mask(self) -> Value | str:
        """A mask that is not a constant costs every shuffle a test for divergence."""
        if self._is_whole_warp:
            return FULL_MASK
        return self._top.let("mask", f"gpu.group_mask({self.count})")

    @contextlib.contextmanager
    def in_lockstep(self) -> Iterator[None]:
        """For code that all the groups of a warp run together."""
        before, self._is_whole_warp = self._is_whole_warp, True
        yield
        self._is_whole_warp = before

    def is_wide(self, size: int) -> bool:
        return size > self._registers * self.count

    def layout(self, size: int) -> Layout:
        if size not in self._layouts:
            vector = 1 if self.is_wide(size) else math.gcd(size, _VECTOR)
            while vector > 1 and size // vector <= self.count // 2:
                vector //= 2
            self._layouts[size] = Layout(size, vector)
        return self._layouts[size]

    def stripes(self, size: int) -> list[Stripe]:
        """Those of a row that fits in registers."""
        layout = self.layout(size)
        return [self.stripe(layout, Position(n)) for n in range(self.passes(layout))]

    def passes(self, layout: Layout) -> int:
        return -(-layout.vectors // self.count)

    def stripe(self, layout: Layout, number: Position) -> Stripe:
        first, lane = number * self.count, Position.of(self.lane, self.count - 1)
        owns, vector = [], first + lane
        if vector.highest >= layout.vectors and number.terms:
            owns, vector = [f"{vector} < {layout.vectors}"], vector.clamped(layout.vectors)
        elif vector.highest >= layout.vectors:
            rest = layout.vectors - first.offset
            owns, vector = [f"{lane} < {rest}"], first + lane.clamped(rest)
        if layout.repeat == 1:
            positions = [vector * layout.vector + n for n in range(layout.vector)]
            return Stripe(positions, tuple(owns))
        sharers = layout.repeat // layout.vector
        if (place := vector % sharers) != Position():
            owns.append(f"{place} == 0")
        return Stripe([vector // sharers], tuple(owns))

    def sync(self, scope: Scope) -> None:
        if self.count > 1:
            scope.line(f"gpu.sync_warp({self.mask})")

    def shuffled(self, function: str, value: Value, lane: object, is_bool: bool) -> str:
        moved = f"gpu.int32({value})" if is_bool else value
        code = f"gpu.{function}({self.mask}, {moved}, {lane}, {self.count})"
        return f"{code} != 0" if is_bool else code

    def _align_heads(self, nodes: Sequence[Node], width: int) -> None:
        """Lay out (heads, 1) after (heads, n), wherever one is folded or spread to the other."""
        pairs = [(x, x.args[0]) for x in nodes if isinstance(x.op, rows.Fold)]
        spreading = (x for x in nodes if isinstance(x.op, ew.Elementwise) or x.op is rows.BROADCAST)
        pairs += [(arg, x) for x in spreading for arg in x.args]
        for heads, row in pairs:
            if not 1 < heads.size < row.size <= width or self.is_wide(row.size):
                continue
            repeat = row.shape[-1]
            if heads.shape[-1] != 1 or heads.size * repeat != row.size:
                continue
            if heads.size not in self._layouts and row.size not in self._layouts:
                vector = math.gcd(self.layout(row.size).vector, repeat)
                self._layouts[row.size] = Layout(row.size, vector)
                self._layouts[heads.size] = Layout(heads.size, vector, repeat)
