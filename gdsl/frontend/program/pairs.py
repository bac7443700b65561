"""Pairs of edges as inputs of a program. They are derived once from each graph that it is given."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from gdsl.errors import CompileError
from gdsl.frontend.program.builder import ProgramBuilder
from gdsl.frontend.program.graphs import GraphInput, bind_ends
from gdsl.frontend.program.recorder import Source
from gdsl.graph import pairs
from gdsl.ir import elementwise as ew
from gdsl.ir import reducers
from gdsl.ir.core import Node, Space
from gdsl.ir.leaves import ROW_ID, Relation
from gdsl.ir.relations import gather, reduce
from gdsl.runtime.binding import Binding, Formulas, Memo


def pairs_of(builder: ProgramBuilder, end: Node, anchor: Node) -> Relation:
    """A row for each row of `anchor` with each edge whose `end` it names. Its ends are those two.

    No call lists the pairs, unless `builder.require_rows` is asked for them.
    """
    assert end.space and anchor.space
    if (end, anchor) not in builder.derived:
        relation = Relation(Space("pairs"), {"outer": anchor.space, "inner": end.space})

        def bind() -> None:
            source = _derived(builder, pairs.edge_pairs, [end, anchor])
            builder.add_space(relation.space, f"{source}.num_edges", "pairs of edges")
            bind_ends(builder, relation, source)

        builder.derived[end, anchor], builder.deferred[relation.space] = relation, bind
    return builder.derived[end, anchor]


def follows_from_integers(builder: ProgramBuilder, nodes: Sequence[Node]) -> bool:
    """Whether they are known before a call's kernels run, and change only with ids."""
    formulas = Formulas(nodes)
    known = all(port.relation or port in builder.sources for port in formulas.ports)
    return known and formulas.integers_only and all(x.kind != "state" for x in formulas.ports)


def sum_but_one(builder: ProgramBuilder, value: Node, ids: tuple[Node, Node, Node, Node]) -> Node:
    """For each row of `anchor`, `value` summed over its edges whose `key` is not `left_out`."""
    end, _key, anchor, _left_out = ids
    assert end.space and anchor.space
    if ids not in builder.derived:
        source = _derived(builder, pairs.all_but_one, ids)
        builder.derived[ids] = _bound_levels(builder, source, end.space, anchor.space)
    merge, levels = builder.derived[ids]

    def others(terms: Node, depth: int) -> Node:
        near, *higher = levels[depth]
        if not higher:
            return _summed(near, terms)
        up, down = higher
        return ew.add(_summed(near, terms), _summed(down, others(_summed(up, terms), depth + 1)))

    return others(_summed(merge, value) if merge else value, 0)


def _summed(graph: GraphInput, x: Node) -> Node:
    return reduce(
        reducers.SUM, gather(x, graph.ends["src"]), graph.ends["dst"], graph.vertices["dst"]
    )


def _bound_levels(
    builder: ProgramBuilder, source: Source, terms: Space, rows: Space
) -> tuple[GraphInput | None, list[list[GraphInput]]]:
    def graph(path: str, src: Space, dst: Space | None = None) -> GraphInput:
        found = builder.recorder.let(f"{source}.{path}")
        dst = dst or builder.new_space("blocks", f"{found}.num_dst", "blocks of edges")
        return GraphInput(builder, found, "pairs of edges", {"src": src, "dst": dst})

    merges, depth = builder.recorder.pin(f"{source}.form", "the largest degree, or parallel edges")
    merge = graph("merge", terms) if merges else None
    terms, levels = merge.vertices["dst"] if merge else terms, []
    for level in range(depth):
        levels.append([graph(f"levels[{level}].near", terms, rows)])
        if level + 1 < depth:
            up = graph(f"levels[{level}].up", terms)
            levels[-1] += [up, graph(f"levels[{level}].down", up.vertices["dst"], rows)]
            terms = rows = up.vertices["dst"]
    return merge, levels


def _derived(builder: ProgramBuilder, make: Callable[..., Any], ids: Sequence[Node]) -> Source:
    """A source for `make(vertices, *ids)`, of which the first is an end of a graph."""
    if not follows_from_integers(builder, ids):
        raise CompileError(
            "An inner edge loop depends on the outer loop's edge, and runs over the edges of a "
            "vertex that the data picks. Pairs of edges must follow from the graph alone.",
            "Use only the inner edge and values of that vertex in the loop.",
        )
    vertices = ids[0].attrs["port"].target
    formulas = Formulas(ids)
    spaces = list(dict.fromkeys([vertices, *formulas.spaces]))
    for space in spaces:
        builder.require_rows(space)
    memo = Memo[Any](Formulas([*ids, ROW_ID(space=vertices)]))
    arrays = [builder.sources[port] for port in formulas.ports]
    sizes = [builder.sizes[space].source for space in spaces]
    remembered = functools.partial(_remembered, make, formulas, memo, spaces)
    return builder.recorder.call(remembered, *arrays, *sizes)


def _remembered(
    make: Callable[..., Any], formulas: Formulas, memo: Memo[Any], spaces: list[Space], *given: Any
) -> Any:
    counts = given[len(formulas.ports) :]
    # A space may have been merged into another since, and is then known by both names.
    sizes = {name: n for space, n in zip(spaces, counts) for name in (space, space.root)}
    binding = Binding(dict(zip(formulas.ports, given)), sizes, {})
    return memo.get(binding, lambda _: make(counts[0], *formulas(binding)))
