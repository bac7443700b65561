"""Evaluates the row sets for one call: which are small enough to prune to, and their ids."""

from __future__ import annotations

import abc
import functools
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import numpy as np

from gdsl.graph import gpu_subsets, subsets
from gdsl.graph.gpu_arrays import GpuArray
from gdsl.graph.gpu_grouping import grouping_of
from gdsl.graph.grouping import LOOKAHEAD, Grouping
from gdsl.ir.core import Node
from gdsl.ir.leaves import INPUT, Port
from gdsl.passes.pruning.rewrite import Column, Pruned
from gdsl.passes.pruning.row_sets import Image, Preimage, Rows
from gdsl.runtime.binding import Binding, Formulas
from gdsl.runtime.residency import on_host

_MOST_KEPT = 0.75  # of a space. Above it, renumbering costs about as much as it saves
_MOST_COPIES = 4  # of a graph's edges, over all the layers. Deeper ones then run whole

Ids = Any  # a NumPy array, or a `GpuArray`


class Selection(abc.ABC):
    """It depends on the call's ids and sizes alone, so the same call always sums in one order."""

    _subsets: ModuleType  # the routines for its kind of arrays

    def __init__(self, sets: Sequence[Rows], binding: Binding) -> None:
        """Each of `sets` comes after those that it is made from."""
        self._binding = binding
        self.members: dict[Rows, Ids] = {}  # of the sets that are kept
        self._followed: dict[tuple[Rows | None, tuple[Node, ...]], Ids] = {}
        copies = 0.0
        for rows in sets:
            count = binding.sizes[rows.space]
            if not all(inner is None or inner in self.members for _, inner in rows.terms):
                continue
            if edges := rows.preimage:
                self.members[rows] = self._preimage(edges)
                copies += len(self.members[rows]) / max(count, 1)
            elif count and copies < _MOST_COPIES:
                members = self._subsets.distinct_ids(list(map(self._named, rows.terms)), count)
                if 0 < len(members) < _MOST_KEPT * count:
                    self.members[rows] = members

    def binding_for(self, pruned: Pruned) -> Binding:
        """Only what is new. It holds none of the call's arrays, which may therefore be freed."""
        arrays = {port: self._array(column) for port, column in pruned.columns.items()}
        sizes = {space: len(self.members[rows]) for rows, space in pruned.spaces.items()}
        groupings: dict[Port, Callable[[int], Grouping]] = {}
        for port, column in pruned.columns.items():
            others = arrays[port.opposite] if port.opposite else None
            groupings[port] = functools.cache(self._grouper(column, arrays[port], others))
        return Binding(arrays, sizes, groupings)

    @abc.abstractmethod
    def _whole(self, node: Node) -> Ids:
        """All the rows of an index, or of a constant on the edges."""

    @abc.abstractmethod
    def _all_ids(self, count: int) -> Ids: ...

    @abc.abstractmethod
    def _preimage(self, term: Preimage) -> Ids:
        """Its rows, one target after another."""

    def _grouper(self, column: Column, ids: Ids, others: Ids) -> Callable[[int], Grouping]:
        return functools.partial(grouping_of, ids, others=others)

    def _named(self, term: Image | Preimage) -> Ids:
        if isinstance(term, Preimage):
            return self._preimage(term)
        return self._follow(term.at, (term.ids,))

    def _follow(self, at: Rows | None, path: tuple[Node, ...]) -> Ids:
        if at and not path:
            return self.members[at]
        if (at, path) not in self._followed:
            if at or path[1:]:
                table, ids = self._follow(None, path[-1:]), self._follow(at, path[:-1])
                self._followed[at, path] = self._subsets.take(table, ids)
            else:
                self._followed[at, path] = self._whole(path[0])
        return self._followed[at, path]

    def _array(self, column: Column) -> Ids:
        (space, at, path, among, is_test), sizes = column, self._binding.sizes
        ids = self._follow(at, path) if at or path else self._all_ids(sizes[space])
        if among is None:
            return ids
        look_up = self._subsets.are_members if is_test else self._subsets.positions
        return look_up(ids, self.members[among], sizes[among.space])


class HostSelection(Selection):
    """It finds the edges into some vertices from the graph's grouping, and so needs no sort."""

    _subsets = subsets

    def __init__(self, sets: Sequence[Rows], binding: Binding) -> None:
        self._starts: dict[Preimage, np.ndarray] = {}  # of each target's run
        super().__init__(sets, binding)

    def _whole(self, node: Node) -> np.ndarray:
        if node.op is INPUT:
            return np.ascontiguousarray(on_host(self._binding.arrays[node.attrs["port"]]))
        return np.ascontiguousarray(Formulas([node])(self._binding)[0])

    def _all_ids(self, count: int) -> np.ndarray:
        return np.arange(count, dtype=np.int32)

    def _preimage(self, term: Preimage) -> np.ndarray:
        index, count = term.ids, self._binding.sizes[term.targets.space]
        group = self._binding.groupings.get(index.attrs["port"]) if index.op is INPUT else None
        grouping = group(count) if group else Grouping(self._follow(None, (index,)), count)
        members, self._starts[term] = subsets.members_of(grouping, self.members[term.targets])
        return members

    def _array(self, column: Column) -> np.ndarray:
        if (start := self._start_of(column)) is None or column.is_test:
            return super()._array(column)
        return np.repeat(self._all_ids(len(start) - 1), np.diff(start))

    def _grouper(self, column: Column, ids: Ids, others: Ids) -> Callable[[int], Grouping]:
        if (start := self._start_of(column)) is None:
            return super()._grouper(column, ids, others)
        return functools.partial(_in_order, start, ids, others)

    def _start_of(self, column: Column) -> np.ndarray | None:
        """Where each run starts, if the column is the index by which its rows are in order."""
        edges = column.at.preimage if column.at else None
        is_grouped = edges and (column.path, column.among) == ((edges.ids,), edges.targets)
        return self._starts[edges] if edges and is_grouped else None


class GpuSelection(Selection):
    """The same sets by CuPy's routines. Only their sizes come to the host."""

    _subsets = gpu_subsets

    def __init__(
        self,
        sets: Sequence[Rows],
        binding: Binding,
        gpu: int,
        by_kernels: Callable[[Node, Binding], GpuArray],
    ) -> None:
        """No space may be empty. `by_kernels` computes a value on that GPU."""
        self._gpu, self._by_kernels = gpu, by_kernels
        super().__init__(sets, binding)

    def _whole(self, node: Node) -> GpuArray:
        given: Any = self._binding.arrays[node.attrs["port"]] if node.op is INPUT else None
        if type(given) is GpuArray and given.gpu == self._gpu:
            return given
        return self._by_kernels(node, self._binding)

    def _all_ids(self, count: int) -> GpuArray:
        return gpu_subsets.all_ids(count, self._gpu)

    def _preimage(self, term: Preimage) -> GpuArray:
        index, count = self._follow(None, (term.ids,)), self._binding.sizes[term.targets.space]
        return gpu_subsets.preimage(index, self.members[term.targets], count)


def _in_order(start: np.ndarray, ids: np.ndarray, others: np.ndarray | None, _: int) -> Grouping:
    padding = np.zeros(LOOKAHEAD, np.int32)
    return Grouping.in_order(start, np.concatenate([ids if others is None else others, padding]))
