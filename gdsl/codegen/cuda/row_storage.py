"""Where a row lives: in the registers of a lane group, or in memory. Any element can be read."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from gdsl.codegen.cuda.lanes import Lanes, Stripe
from gdsl.codegen.cuda.positions import Position
from gdsl.codegen.cuda.scopes import Scope, Value, deepest
from gdsl.ir.core import BOOL, Node
from gdsl.ir.printer import label

_MOST_SHUFFLES = 4  # for one element; beyond that, a copy in memory is cheaper


class Registers(NamedTuple):
    like: Node
    lanes: Lanes
    values: dict[Position, Value]  # in the order of the layout
    scope: Scope
    in_memory: Callable[[Registers], RowInMemory]

    def read(self, at: Position) -> Value:
        """From this lane if it holds the element, and else by a shuffle from the one that does."""
        if at in self.values:
            return Value(self.values[at].name, deepest(self.scope, *at.scopes))
        lanes, name = self.lanes, label(self.like)
        layout, scope = lanes.layout(self.like.size), deepest(self.scope, *at.scopes)
        vector, part = at * layout.repeat // layout.vector, at * layout.repeat % layout.vector
        lane, number = vector % lanes.count, vector // lanes.count
        stripes = lanes.stripes(self.like.size)
        slot = number * len(stripes[0].positions) + part
        numbers = range(max(number.lowest, 0), min(number.highest + 1, len(stripes)))
        candidates = [(n, p) for n in numbers for p in range(part.lowest, part.highest + 1)]
        if len(candidates) > _MOST_SHUFFLES:
            return self.in_memory(self).read(at)
        found = None
        for n, p in candidates:
            value = self.values[stripes[n].positions[p]]
            if lanes.count > 1:
                moved = lanes.shuffled("shuffle", value, lane, self.like.dtype.kind == "b")
                value = scope.let(name, moved)
            chosen = f"{slot} == {n * len(stripes[0].positions) + p}"
            found = scope.let(name, f"gpu.where({chosen}, {value}, {found})") if found else value
        assert found is not None
        return Value(found.name, scope)


class RowInMemory(NamedTuple):
    """The row that starts at `pointer[base]`.

    One that is `exclusive` is either only read or only written in a launch, and lies in global
    memory, so it can move in vectors and through the read-only cache.
    """

    like: Node
    pointer: str
    base: str
    scope: Scope
    exclusive: bool = True
    name: str = ""  # for what is read, if not that of `like`

    def read(self, at: Position) -> Value:
        scope, name = deepest(self.scope, *at.scopes), self.name or label(self.like)
        if not self.exclusive:
            return scope.let(name, plain_load(self.like, self.pointer, at.after(self.base)))
        count = self._vector(at.alignment)
        part = at.offset % count
        address = (at + -part).after(self.base)
        load = f"gpu.load{count if count > 1 else ''}({self.pointer}, {address})"
        return scope.unpack([name] * count, load, self.like.line if self.like.args else None)[part]

    def write(self, scope: Scope, stripe: Stripe, values: Sequence[Value]) -> None:
        addresses = [at.after(self.base) for at in stripe.positions]
        if self.exclusive and self._vector(len(values)) == len(values):
            store = f"gpu.store{len(values) if values[1:] else ''}"
            lines = [f"{store}({self.pointer}, {addresses[0]}, {', '.join(map(str, values))})"]
        elif self.exclusive:
            lines = [f"gpu.store({self.pointer}, {at}, {x})" for at, x in zip(addresses, values)]
        else:
            lines = [
                plain_store(self.like, self.pointer, at, x) for at, x in zip(addresses, values)
            ]
        guard = scope.block(f"if {' and '.join(stripe.owns)}")
        with guard if stripe.owns else contextlib.nullcontext(scope) as owner:
            for line in lines:
                owner.line(line)

    def _vector(self, alignment: int) -> int:
        return math.gcd(4, alignment, self.like.size) if self.like.dtype.itemsize >= 4 else 1


def plain_load(like: Node, pointer: str, at: str) -> str:
    return f"gpu.load_flag({pointer}, {at})" if like.dtype == BOOL else f"{pointer}[{at}]"


def plain_store(like: Node, pointer: str, at: str, value: object) -> str:
    if like.dtype == BOOL:
        return f"gpu.store_flag({pointer}, {at}, {value})"
    return f"{pointer}[{at}] = {value}"


Home = Registers | RowInMemory
