"""Evaluates the row sets for one call: which are small enough to prune to, and their ids."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np

from gdsl.graph import subsets
from gdsl.graph.grouping import LOOKAHEAD, Grouping
from gdsl.ir.core import Node
from gdsl.ir.leaves import INPUT, Port
from gdsl.passes.pruning.rewrite import Column, Pruned
from gdsl.passes.pruning.row_sets import Image, Preimage, Rows
from gdsl.runtime.binding import Binding, Formulas
from gdsl.runtime.residency import on_host

_MOST_KEPT = 0.75  # of a space. Above it, renumbering costs about as much as it saves
_MOST_COPIES = 4  # of a graph's edges, over all the layers. Deeper ones then run whole


class Selection:
    """It depends on the call's ids and sizes alone, so the same call always sums in one order."""

    def __init__(self, sets: Sequence[Rows], binding: Binding) -> None:
        """Each of `sets` comes after those that it is made from."""
        self._binding = binding
        self.members: dict[Rows, np.ndarray] = {}  # of the sets that are kept
        self._starts: dict[Rows, np.ndarray] = {}  # of each target's run, in a preimage
        self._followed: dict[tuple[Rows | None, tuple[Node, ...]], np.ndarray] = {}
        copies = 0.0
        for rows in sets:
            count = binding.sizes[rows.space]
            if not all(inner is None or inner in self.members for _, inner in rows.terms):
                continue
            if edges := rows.preimage:
                self.members[rows], self._starts[rows] = self._preimage(edges)
                copies += len(self.members[rows]) / max(count, 1)
            elif count and copies < _MOST_COPIES:
                members = subsets.distinct_ids(list(map(self._named, rows.terms)), count)
                if 0 < len(members) < _MOST_KEPT * count:
                    self.members[rows] = members

    def binding_for(self, pruned: Pruned) -> Binding:
        """Only what is new. It holds none of the call's arrays, which may therefore be freed."""
        arrays = {port: self._array(column) for port, column in pruned.columns.items()}
        sizes = {space: len(self.members[rows]) for rows, space in pruned.spaces.items()}
        groupings: dict[Port, Callable[[int], Grouping]] = {}
        for port, (_, at, path, among, _) in pruned.columns.items():
            others = arrays[port.opposite] if port.opposite else None
            group = functools.partial(Grouping, arrays[port], others=others)
            if at and self._is_grouped(at, path, among):
                group = functools.partial(_in_order, self._starts[at], arrays[port], others)
            groupings[port] = functools.cache(group)
        return Binding(arrays, sizes, groupings)

    def _is_grouped(self, at: Rows, path: tuple[Node, ...], among: Rows | None) -> bool:
        return (edges := at.preimage) is not None and (path, among) == ((edges.ids,), edges.targets)

    def _named(self, term: Image | Preimage) -> np.ndarray:
        if isinstance(term, Preimage):
            return self._preimage(term)[0]
        return self._follow(term.at, (term.ids,))

    def _preimage(self, term: Preimage) -> tuple[np.ndarray, np.ndarray]:
        index, count = term.ids, self._binding.sizes[term.targets.space]
        group = self._binding.groupings.get(index.attrs["port"]) if index.op is INPUT else None
        grouping = group(count) if group else Grouping(self._follow(None, (index,)), count)
        return subsets.members_of(grouping, self.members[term.targets])

    def _follow(self, at: Rows | None, path: tuple[Node, ...]) -> np.ndarray:
        if at and not path:
            return self.members[at]
        if (at, path) not in self._followed:
            if at or path[1:]:
                found = subsets.take(self._follow(None, path[-1:]), self._follow(at, path[:-1]))
            elif path[0].op is INPUT:
                found = on_host(self._binding.arrays[path[0].attrs["port"]])
            else:
                found = Formulas(path)(self._binding)[0]
            self._followed[at, path] = np.ascontiguousarray(found)
        return self._followed[at, path]

    def _array(self, column: Column) -> np.ndarray:
        space, at, path, among, is_test = column
        if at and among and self._is_grouped(at, path, among) and not is_test:
            degrees = np.diff(self._starts[at])
            return np.repeat(np.arange(len(degrees), dtype=np.int32), degrees)
        sizes = self._binding.sizes
        ids = self._follow(at, path) if at or path else np.arange(sizes[space], dtype=np.int32)
        if among is None:
            return ids
        members = self.members[among]
        places = subsets.positions(ids, members, sizes[among.space])
        if not is_test:
            return places
        return subsets.take(members, places) == ids if len(members) else np.zeros(len(ids), bool)


def _in_order(start: np.ndarray, ids: np.ndarray, others: np.ndarray | None, _: int) -> Grouping:
    padding = np.zeros(LOOKAHEAD, np.int32)
    return Grouping.in_order(start, np.concatenate([ids if others is None else others, padding]))
