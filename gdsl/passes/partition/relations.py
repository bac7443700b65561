"""Make every gather and reduction follow the edges of a graph, so that one grid serves them all."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

from gdsl.ir import elementwise as ew
from gdsl.ir import reducers
from gdsl.ir.core import BOOL, INT32, Node, Space, Type, at_line, walk
from gdsl.ir.leaves import INPUT, Port, input_of
from gdsl.ir.relations import GATHER, REDUCE, SCAN, gather, is_graph_end, reduce
from gdsl.passes.memory import row_bytes


class Relation(NamedTuple):
    """Edges between two spaces. Values on them are kept with the first end.

    With `ids` there is an edge from each of their rows to the row that it names. They are
    `computed` if a model's work decides them, and else they follow from integer inputs alone.
    """

    ends: tuple[Node, Node]
    ids: Node | None = None
    computed: bool = False

    @property
    def space(self) -> Space:
        return space_of(self.ends[0])

    @property
    def targets(self) -> tuple[Space, Space]:
        return target_of(self.ends[0]), target_of(self.ends[1])


def space_of(node: Node) -> Space:
    assert node.space is not None
    return node.space


def target_of(end: Node) -> Space:
    return end.attrs["port"].target.root


def _both_ends(end: Node) -> tuple[Node, Node]:
    other = input_of(end.attrs["port"].opposite)
    return (end, other) if end.attrs["port"].name == "dst" else (other, end)


def _crossing(node: Node) -> tuple[Node, Space] | None:
    """The index that `node` follows, and the space whose rows that names."""
    if node.op is GATHER:
        return node.args[1], space_of(node.args[0])
    if node.op in (REDUCE, SCAN):
        return node.args[0], node.attrs["space"].root
    return None


def lookup_tables(outputs: Sequence[Node]) -> dict[Space, int]:
    """The spaces that could be copied whole to every block, each with its widest row in bytes."""
    widths: dict[Space, int] = {}
    structural: set[Space | None] = set()
    for node in walk(outputs):
        if node.space:
            widths[node.space] = max(widths.get(node.space, 0), row_bytes(node))
        if is_graph_end(node):
            structural.update([node.space, *map(target_of, _both_ends(node))])
        if crossing := _crossing(node):
            structural.add(crossing[0].space)
            if node.attrs.get("reducer", reducers.SUM) is not reducers.SUM:
                structural.add(crossing[1])
    return {space: width for space, width in widths.items() if space not in structural}


def along_edges(
    outputs: Sequence[Node], whole: Collection[Space]
) -> tuple[dict[Node, Node], list[Relation]]:
    """Rewrite each step along a plain index as one along edges, unless it names `whole` rows.

    Gives each value's new form.

    Before:  t: N[8] = gather(x, ids)
    After:   t: N[8] = reduce(sum, gather(x, named), own)
    """
    order = walk(outputs)
    graphs = _graphs(order)
    followed = {(end, target_of(end)) for graph in graphs for end in graph.ends}
    made: dict[tuple[Node, Space], Relation] = {}
    new: dict[Node, Node] = {}
    for node in order:
        args, crossing = [new[arg] for arg in node.args], _crossing(node)
        with at_line(node.line):
            if crossing is None or crossing in followed or crossing[1] in whole:
                new[node] = node.with_args(*args)
            else:
                if crossing not in made:
                    made[crossing] = _relation_of(*crossing, new[crossing[0]])
                new[node] = _along(made[crossing], node, args)
        new[node].name = new[node].name or node.name
    return new, [*graphs, *made.values()]


def _graphs(order: Sequence[Node]) -> list[Relation]:
    """One graph for each space of edges, since their rows can be laid out by only one grid."""
    reduced = [node.args[0] for node in order if node.op is REDUCE]
    pairs = [_both_ends(node) for node in (*reduced, *order) if is_graph_end(node)]
    vertices = {target_of(end) for pair in pairs for end in pair}
    graphs: dict[Space, Relation] = {}
    for pair in pairs:
        if pair[0].space not in vertices:
            graphs.setdefault(space_of(pair[0]), Relation(pair))
    return list(graphs.values())


def _relation_of(index: Node, target: Space, rewritten: Node) -> Relation:
    inputs = [node for node in walk([index]) if node.op is INPUT]
    computed = any(node.is_float for node in inputs)
    fixed = not computed and all(node.attrs["port"].kind == "fixed" for node in inputs)
    kind = Type(Space(f"{index.space}→{target}", edges=True), (), INT32)
    own, named = (Port(name, kind, "fixed" if fixed else "data") for name in ("own", "named"))
    own.opposite, own.target, named.opposite, named.target = named, index.space, own, target
    return Relation((input_of(own), input_of(named)), rewritten if computed else index, computed)


def _along(relation: Relation, node: Node, args: Sequence[Node]) -> Node:
    own, named = relation.ends

    def brought_home(value: Node) -> Node:
        """Each row has one edge, so the sum is that edge's value."""
        number = ew.cast(value, INT32) if value.dtype == BOOL else value
        total = reduce(reducers.SUM, number, own, target_of(own))
        return ew.not_equal(total, 0) if value.dtype == BOOL else total

    if node.op is GATHER:
        return brought_home(gather(args[0], named))
    last = 2 + node.attrs["reducer"].arity
    moved = node.with_args(named, *(gather(x, own) for x in args[1:last]), *args[last:])
    return moved if node.op is REDUCE else brought_home(moved)
