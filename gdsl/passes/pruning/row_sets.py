"""Symbolic sets of rows, in terms of a program's indices. Their members are known at run time.

None stands for all the rows of a space. A formula may hold more rows than it has to, never fewer.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable
from typing import NamedTuple

from gdsl.ir.core import Node, Space
from gdsl.ir.relations import is_end


class Image(NamedTuple):
    """The rows that `index` names, at some of its own rows."""

    ids: Node
    at: Rows | None


class Preimage(NamedTuple):
    """The rows at which `index` names one of `targets`, such as the edges into some vertices."""

    ids: Node
    targets: Rows


Term = Image | Preimage


@dataclasses.dataclass(eq=False)
class Rows:
    """The union of its terms. Equal formulas are one object, and `number` rises with depth."""

    space: Space
    terms: tuple[Term, ...]
    number: int

    @property
    def preimage(self) -> Preimage | None:
        """Its term, if it is only that."""
        term = self.terms[0]
        return term if len(self.terms) == 1 and isinstance(term, Preimage) else None


class RowSets:
    """Makes the formulas of one program."""

    def __init__(self) -> None:
        self._known: dict[tuple[Space, tuple[Term, ...]], Rows] = {}
        self.covers = functools.cache(self._covers)

    def image(self, index: Node, at: Rows | None, space: Space) -> Rows | None:
        if at is None and is_end(index):
            return None
        terms: list[Term] = [Image(index, at)]
        if at and (edges := at.preimage) and edges.targets.space is space:
            if edges.ids is index:
                return edges.targets
            # Most layers read a vertex's own row beside its neighbours'. With one set for both,
            # each layer has one numbering of its rows.
            if is_end(index) and is_end(edges.ids):
                terms += edges.targets.terms
        return self._of(space, terms)

    def preimage(self, index: Node, targets: Rows | None) -> Rows | None:
        if targets is None or Image(index, None) in targets.terms:
            return None
        assert index.space is not None
        return self._of(index.space, [Preimage(index, targets)])

    def union(self, sets: Iterable[Rows | None]) -> Rows | None:
        sets = list(sets)
        parts = [rows for rows in sets if rows]
        if len(parts) < len(sets):
            return None
        return self._of(parts[0].space, [term for rows in parts for term in rows.terms])

    def _covers(self, outer: Rows | None, inner: Rows | None) -> bool:
        """Whether `outer` is sure to hold all of `inner`."""
        if outer is None or inner is None or outer is inner:
            return outer is None or outer is inner
        return all(any(self._holds(mine, term) for mine in outer.terms) for term in inner.terms)

    def _holds(self, outer: Term, inner: Term) -> bool:
        is_alike = type(outer) is type(inner) and outer.ids is inner.ids
        same_space = not (outer[1] and inner[1]) or outer[1].space is inner[1].space
        return is_alike and same_space and self.covers(outer[1], inner[1])

    def _of(self, space: Space, terms: Iterable[Term]) -> Rows:
        kept: list[Term] = []
        for term in terms:
            if not any(self._holds(other, term) for other in kept):
                kept = [*(other for other in kept if not self._holds(term, other)), term]
        kept.sort(key=lambda x: (x.ids.serial, x[1].number if x[1] else -1))
        key = space, tuple(kept)
        return self._known.setdefault(key, Rows(*key, len(self._known)))
