"""Several relations into one type of vertex: a dict of graphs, by (source type, name, target)."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeVar

from gdsl.errors import DataError

T = TypeVar("T")


def target_count(counts: Mapping[Any, int]) -> int:
    """How many targets the relations share, given how many each one has."""
    types = {key[2] for key in counts if isinstance(key, tuple) and len(key) == 3}
    if len(types) > 1:
        raise DataError(
            "A vertex function runs for one type of vertex, but these graphs lead to "
            f"{', '.join(sorted(map(repr, types)))}. Pass those of one target type: "
            "`{r: graph for r, graph in graphs.items() if r[2] == target}`."
        )
    first, *others = counts
    for relation in others:
        if counts[relation] != counts[first]:
            raise DataError(
                f"{first!r} has {counts[first]} targets, but {relation!r} has {counts[relation]}. "
                "Give each graph its `num_nodes`."
            )
    return counts[first]


def graph_of(graphs: Mapping[Any, T] | None, relation: Any) -> T:
    """`graphs` is None for a vertex that is not of their target type, or if there is no dict."""
    if graphs is None:
        raise DataError(
            "`in_edges_of` needs a function that is called on a dict of graphs, and a vertex of "
            "their target type. On one graph, use `in_edges`."
        )
    if relation not in graphs:
        raise DataError(f"There is no relation {relation!r} among {list(graphs)}.")
    return graphs[relation]


def which_relation(name: str) -> DataError:
    return DataError(
        f"On a dict of graphs a vertex has no `{name}`. Name the relation: "
        "`v.in_edges_of(relation)`, or `len` of that for its degree."
    )
