"""Make every gather and reduction follow the edges of a graph, so that one grid serves them all."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from gdsl.ir import elementwise as ew
from gdsl.ir import reducers
from gdsl.ir.core import BOOL, INT32, Node, Space, at_line, walk
from gdsl.ir.leaves import INPUT, Relation, input_of
from gdsl.ir.relations import GATHER, REDUCE, SCAN, gather, is_graph_end, reduce
from gdsl.passes.memory import row_bytes


class IndexRelation(Relation):
    """An index array as a graph: an edge from each row of `ids` to the row of `target` that it
    names. Values on these edges are stored with the rows of `ids`.

    They are `computed` if a model's work decides them, and else follow from integer inputs alone.
    """

    def __init__(self, index: Node, target: Space, rewritten: Node) -> None:
        inputs = [node for node in walk([index]) if node.op is INPUT]
        self.computed = any(node.is_float for node in inputs)
        self.ids = rewritten if self.computed else index
        fixed = not self.computed and all(x.attrs["port"].kind == "fixed" for x in inputs)
        targets = {"own": space_of(index), "named": target}
        super().__init__(Space(f"{index.space}→{target}"), targets, "fixed" if fixed else "data")


def space_of(node: Node) -> Space:
    assert node.space is not None
    return node.space


def target_of(end: Node) -> Space:
    return end.attrs["port"].target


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
            structural.update([node.space, *node.attrs["port"].relation.targets])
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
    followed = {(input_of(end), end.target) for graph in graphs for end in graph.ends}
    made: dict[tuple[Node, Space], Relation] = {}
    new: dict[Node, Node] = {}
    for node in order:
        args, crossing = [new[arg] for arg in node.args], _crossing(node)
        with at_line(node.line):
            if crossing is None or crossing in followed or crossing[1] in whole:
                new[node] = node.with_args(*args)
            else:
                if crossing not in made:
                    made[crossing] = IndexRelation(*crossing, new[crossing[0]])
                new[node] = _along(made[crossing], node, args)
        new[node].name = new[node].name or node.name
    return new, [*graphs, *made.values()]


def _graphs(order: Sequence[Node]) -> list[Relation]:
    """One graph for each space of edges, since their rows can be laid out by only one grid."""
    reduced = [node.args[0] for node in order if node.op is REDUCE]
    used = [node.attrs["port"].relation for node in (*reduced, *order) if is_graph_end(node)]
    vertices = {target for relation in used for target in relation.targets}
    graphs: dict[Space, Relation] = {}
    for relation in used:
        if relation.space not in vertices:
            graphs.setdefault(relation.space, relation)
    return list(graphs.values())


def _along(relation: Relation, node: Node, args: Sequence[Node]) -> Node:
    own, named = relation.indices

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
