"""A graph as inputs of a program: a relation, with its ends sorted, and the degrees."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from gdsl.frontend.program.builder import ProgramBuilder
from gdsl.frontend.program.recorder import Source
from gdsl.graph.graph import End, Graph
from gdsl.graph.grouping import Grouping
from gdsl.ir.core import INT32, Node, Space, Type
from gdsl.ir.leaves import Port, Relation
from gdsl.runtime.binding import same_contents

ENDS: tuple[End, End] = ("dst", "src")


class GraphInput:
    """`source` gives a `Graph`. Its `vertices` are new spaces, unless they are given."""

    def __init__(
        self,
        builder: ProgramBuilder,
        source: Source,
        name: str,
        vertices: dict[End, Space] | None = None,
    ) -> None:
        recorder, self.source, self.name = builder.recorder, source, name
        self.bipartite = recorder.pin(recorder.let(f"{source}._bipartite"), name)
        if vertices is None:
            vertices = dict.fromkeys(ENDS, builder.new_space("V", f"{source}._counts['dst']", name))
            if self.bipartite:
                vertices["src"] = builder.new_space("Vsrc", f"{source}._counts['src']", name)
        self.vertices, self.edges = vertices, builder.new_space("E", f"{source}.num_edges", name)
        relation = Relation(self.edges, {x: vertices[x] for x in ENDS})
        bind_ends(builder, relation, source)
        self.ends = dict(zip(ENDS, relation.indices))
        self.degrees: dict[End, Node] = {}
        for end, port in zip(ENDS, relation.ends):
            label = "in_degree" if end == "dst" else "out_degree"
            degree = Port(label, Type(vertices[end], (), INT32), "fixed", counts=port)
            self.degrees[end] = builder.add_input(degree, f"{source}._bound_degree({end!r})")
        is_funnel = recorder.pin(recorder.let(f"{source}._has_few_targets"), name)
        self.ends["dst"].attrs["port"].names_few_rows = is_funnel

    @staticmethod
    def of_ids(
        builder: ProgramBuilder, name: str, src: tuple[Source, Space], dst: tuple[Source, Space]
    ) -> GraphInput:
        """From any two arrays of ids, each with the space whose rows it names.

        They are checked and sorted again only when they change.
        """
        counts = (builder.sizes[space.root].source for _, space in (src, dst))
        source = builder.recorder.call(_LastGraph(), src[0], dst[0], *counts)
        return GraphInput(builder, source, name, {"src": src[1], "dst": dst[1]})


def bind_ends(builder: ProgramBuilder, relation: Relation, source: Source) -> None:
    """The relation's two ends are `dst` and `src` of the `Graph` that `source` gives."""
    hold = builder.recorder.hold
    for end, port in zip(ENDS, relation.ends):
        builder.add_input(port, f"{source}._bound({end!r})")
        builder.groupings[port] = f"{hold(functools.partial)}({hold(_grouping)}, {source}, {end!r})"


class _LastGraph:
    def __init__(self) -> None:
        self._last: tuple[list[np.ndarray], Graph] | None = None

    def __call__(self, src: Any, dst: Any, *counts: Any) -> Graph:
        ids, last = [np.asarray(src), np.asarray(dst)], self._last
        if not (last and last[1].num_nodes == counts and all(map(same_contents, last[0], ids))):
            last = self._last = [x.copy() for x in ids], Graph(src, dst, (counts[0], counts[1]))
        return last[1]


def _grouping(graph: Graph, end: End, groups: int) -> Grouping:
    return graph._grouping(end)
