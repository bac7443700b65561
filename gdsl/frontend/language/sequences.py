"""Lists whose length depends on the data.

Such a list is an ordinary Python list in which one item, an `Each`, stands for many. So `+`,
`append` and passing it around need nothing special, and `[x[v]] + [x[e.src] for e in ...]` works.
"""

from __future__ import annotations

import contextlib
import dataclasses
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from gdsl.errors import CompileError
from gdsl.frontend.arrays import text
from gdsl.frontend.arrays.context import current
from gdsl.frontend.arrays.scopes import Scope, paired_again
from gdsl.frontend.arrays.tracer import Tracer
from gdsl.frontend.program import trees

_MOST_ITEMS = 100_000


@dataclasses.dataclass(eq=False)
class Each:
    """`value` for each edge of `loop`, or just once without one, where all `conditions` hold."""

    loop: Scope | None
    conditions: tuple[Tracer, ...]
    value: Any

    described = "a list with an item for each edge"
    advice = "Reduce it with `sum`, `gdsl.mean` or `gdsl.max`, or loop over it."

    def __repr__(self) -> str:
        return text.placeholder("item for each edge")

    def __eq__(self, other: object) -> bool:
        if self is other:
            return True
        raise CompileError(f"Python cannot compare {self.described}.", self.advice)

    def __hash__(self) -> int:
        raise CompileError(f"Python cannot make a key or a set of {self.described}.", self.advice)

    def runs_like(self, other: Each) -> bool:
        mine, theirs = ([c.node for c in each.conditions] for each in (self, other))
        if self.loop is None or other.loop is None:
            return self.loop is other.loop and mine == theirs
        return self.loop.runs_like(other.loop) and mine == theirs

    def in_loop(self, loop: Scope | None) -> Each:
        """The same items, as another run over the same edges sees them."""
        return moved(self, {self.loop: loop})

    def seen_from(self, here: Scope | None) -> Each:
        """If it holds pairs of edges and is used in a deeper loop, its pairs with that loop's."""
        old = self.loop
        if not (old and old.pairs and old.outer and here) or here is old.outer:
            return self
        if not old.outer.encloses(here.widest):
            return self
        new = dataclasses.replace(old, outer=here, pairs=None, open=True)
        try:
            new.order = tuple(
                key if old.holding(key) is old else paired_again(key, old.widest, new.widest)
                for key in old.order
            )
            return moved(self, {old: new, old.widest: new.widest})
        except CompileError:  # it can still be used, though not together with that loop's edge
            return self
        finally:
            new.open = False

    @contextlib.contextmanager
    def entered(self) -> Iterator[Each]:
        """Open a new run of its loop, with its conditions in force, and give its copy in that."""
        each = self.seen_from(current().scope)
        if loop := each.loop:
            # What it holds for pairs of edges ties it to the loop that it was built in.
            outer = loop.outer if loop.pairs else current().scope
            loop = dataclasses.replace(loop, open=True, outer=outer)
        each = each.in_loop(loop)
        with current().inside(*each.control):
            yield each

    @property
    def control(self) -> list[Scope | Tracer]:
        """What it adds to `Trace.control`."""
        return [*filter(None, [self.loop]), *self.conditions]


@dataclasses.dataclass(eq=False)
class Position:
    """The counter of `enumerate` over edges. It can only index a list over the same edges."""

    scope: Scope
    of: Each

    described = "an edge's position in its loop, which depends on the order of the edges"
    advice = "Use it only to index a list over the same edges, or use `zip`."
    __array_ufunc__ = None

    def __repr__(self) -> str:
        return text.placeholder("position")

    def __eq__(self, other: object) -> bool:
        raise CompileError(f"Python cannot compare {self.described}.", self.advice)

    def __hash__(self) -> int:
        raise CompileError(f"Python cannot make a key of {self.described}.", self.advice)


class Edges(list[Any]):
    """`v.in_edges`. The interpreter takes it as a list; other code goes through `__iter__`."""

    described = "a list with an item for each edge"
    members = "Loop over it: `x[e.src] for e in v.in_edges`."
    python_type: type = list

    def __iter__(self) -> Iterator[Any]:
        return iterate_natively(self[:])


class EdgeTuple(Edges):
    """What `tuple` makes of a list over edges."""

    python_type = tuple


def moved(value: Any, scopes: dict[Any, Any]) -> Any:
    """`value` with the loops that it belongs to replaced."""
    if isinstance(value, Tracer):
        if (scope := _moved_scope(value.scope, scopes)) is value.scope:
            return value
        old, node = value.scope, value.node
        assert old is not None
        is_same = scope.space.root is old.space.root
        twin = value.sharing(node if is_same else paired_again(node, old, scope), scope)
        twin.scalar_types, twin.chosen_from = value.scalar_types, value.chosen_from
        return twin
    if isinstance(value, Each):
        loop = value.loop
        if loop and loop not in scopes:
            parent, outer = (_moved_scope(scope, scopes) for scope in (loop.parent, loop.outer))
            if loop.pairs and outer.widest.space.root is not loop.pairs.targets[0]:
                raise _not_aligned()
            if (parent, outer) != (loop.parent, loop.outer):
                scopes = scopes | {loop: dataclasses.replace(loop, parent=parent, outer=outer)}
        parts = moved((value.conditions, value.value), scopes)
        return Each(scopes.get(loop, loop), *parts)
    own = getattr(value, "scope", None) if dataclasses.is_dataclass(value) else None
    if isinstance(own, Scope) and (scope := _moved_scope(own, scopes)) is not own:
        if scope.space.root is not own.space.root:
            raise _not_aligned()
        return dataclasses.replace(value, scope=scope)
    if current().host.name_outside(value) is not None:
        return value
    if isinstance(value, list | tuple | dict):
        return trees.like(value, [moved(item, scopes) for item in trees.parts(value)])
    return value


def _moved_scope(scope: Scope | None, scopes: dict[Any, Any]) -> Any:
    if scope is None or scope in scopes or scope.inner is None or scope.inner not in scopes:
        return scopes.get(scope, scope)
    loop = scopes[scope.inner]
    if loop.outer is not _moved_scope(scope.inner.outer, scopes):
        raise _not_aligned()
    loop.pairs = scope.inner.pairs
    return loop.widest


def guarded(value: Any, control: Sequence[Scope | Tracer]) -> Any:
    """The item that `append` adds to a list from outside those loops and conditions."""
    conditions: tuple[Tracer, ...] = ()
    for entry in reversed(control):
        if isinstance(entry, Tracer):
            conditions = (entry, *conditions)
        else:
            value, conditions = Each(entry, conditions, value), ()
    return Each(None, conditions, value) if conditions else value


def varies(value: Any) -> bool:
    """Whether `value` is a list whose length depends on the data."""
    return isinstance(value, list | tuple) and any(isinstance(item, Each) for item in value[:])


def is_one_loop(items: Sequence[Any]) -> bool:
    """Whether the list is one loop over edges, with nothing nested in it."""
    only = items[0] if len(items) == 1 else None
    return isinstance(only, Each) and only.loop is not None and not isinstance(only.value, Each)


def zipped(columns: Sequence[list[Any]]) -> list[Any]:
    if len(set(map(len, columns))) > 1:
        raise _not_aligned()
    return list(map(_zipped_items, zip(*columns)))


def _zipped_items(items: Sequence[Any]) -> Any:
    first = items[0]
    if not varies(items):
        return tuple(items)
    if not all(isinstance(item, Each) for item in items):
        raise _not_aligned()
    first, *_ = items = [item.seen_from(current().scope) for item in items]
    if not all(first.runs_like(item) for item in items):
        raise _not_aligned()
    first = next((item for item in items if item.loop and item.loop.pairs), first)
    values = [item.in_loop(first.loop).value for item in items]
    return Each(first.loop, first.conditions, _zipped_items(values))


def unzipped(rows: list[Any]) -> list[Edges]:
    """`zip(*rows)`"""

    def columns(row: Any) -> list[Any]:
        if isinstance(row, Each):
            return [dataclasses.replace(row, value=value) for value in columns(row.value)]
        return current().host.fixed_items(row, "`zip(*...)`")

    return [EdgeTuple(column) for column in zip(*map(columns, rows))]


def positions(items: list[Any]) -> list[Any]:
    if not is_one_loop(items):
        raise CompileError(
            "Positions in this list depend on the data.", "Loop over the list itself, or use `zip`."
        )
    return [dataclasses.replace(items[0], value=Position(items[0].loop, items[0]))]


def at_position(items: list[Any], position: Any) -> Any:
    fixed = next((i for i, item in enumerate(items) if isinstance(item, Each)), len(items))
    if type(position) is int and 0 <= position < fixed:
        return items[position]
    if isinstance(position, slice) and position.step is None:
        bounds = [bound for bound in (position.start, position.stop) if bound is not None]
        if all(type(bound) is int and 0 <= bound <= fixed for bound in bounds):
            return Edges(items[position]) if varies(items[position]) else items[position]
    if not isinstance(position, Position):
        raise CompileError(
            "A list with an item for each edge is indexed, but its length and order depend on the "
            "graph.",
            Each.advice,
        )
    if len(items) != 1 or not varies(items):
        raise _not_aligned()
    item, of = (x.seen_from(position.scope.outer) for x in (items[0], position.of))
    if not item.runs_like(of):
        raise _not_aligned()
    return item.in_loop(position.scope).value


def _not_aligned() -> CompileError:
    return CompileError(
        "These sequences do not run over the same edges, so their items do not pair up.",
        "Build them from one loop with one filter: `near = [e for e in v.in_edges if ...]`.",
    )


def drain(iterable: Iterable[Any]) -> list[Any]:
    control = current().control
    depth, items = len(control), []
    for value in iterable:
        items.append(guarded(value, control[depth:]))
        if len(items) > _MOST_ITEMS:
            raise CompileError(
                f"This loop has over {_MOST_ITEMS:,} turns, and a compiled function unrolls them.",
                "Loop outside the function, or work on whole arrays.",
            )
    return items


def iterate_natively(items: list[Any]) -> Iterator[Any]:
    frame: Any = sys._getframe(1)
    while frame.f_code.co_name == "<genexpr>":
        frame = frame.f_back
    if frame.f_code is not drain.__code__:
        raise CompileError(
            "gdsl cannot read the source of this loop over edges.",
            "Define the function in a file or a notebook cell, or write the loop as a generator "
            "expression: `sum(x[e.src] for e in v.in_edges)`.",
        )
    yield from _unfolded(items)


def _unfolded(items: list[Any]) -> Iterator[Any]:
    for item in items:
        if isinstance(item, Each):
            with item.entered() as each:
                yield from _unfolded([each.value])
        else:
            yield item
