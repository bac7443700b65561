"""A typed data set as its parts: one plain data set for each type, and one for each relation."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from gdsl.graph.graph import Graph
from gdsl.io.dataset import SPLITS, Dataset, Relation, reverse_name

_OF_VERTICES = ("x", "feature_names")
_OF_EDGES = ("edge_attr", "edge_feature_names", "edge_time")
_OF_LABELS = ("y", "label_type", "class_names", "level", *SPLITS)


def joined(
    vertices: Mapping[str, Dataset],
    relations: Mapping[Relation, Dataset],
    to_reverse: Collection[Relation],
) -> Dataset:
    """The types' data sets have no edges, and those of the relations nothing on their vertices."""
    fields = {field: _by_part(vertices, field) for field in (*_OF_VERTICES, "ids")}
    fields |= {field: _by_part(relations, field) for field in _OF_EDGES}
    target = next((name for name, part in vertices.items() if part.y is not None), None)
    scored = next(iter(relations.values())) if target is None else vertices[target]
    fields |= {field: getattr(scored, field) for field in _OF_LABELS}
    fields["schema"] = {"types": {name: part.schema for name, part in vertices.items()}}
    graphs = {relation: part.graph for relation, part in relations.items()}
    return Dataset.typed(graphs, target_type=target, reverses=to_reverse, **fields)


def _by_part(parts: Mapping[Any, Dataset], field: str) -> Any:
    """A dict of that field, without the parts in which it is None or an empty tuple of names."""
    values = {key: getattr(part, field) for key, part in parts.items()}
    return {key: x for key, x in values.items() if (x if isinstance(x, tuple) else x is not None)}


def parts(data: Dataset) -> tuple[dict[str, Dataset], dict[Relation, Dataset], list[Relation]]:
    """The arguments of `joined` that give `data` again."""
    vertices = {name: Dataset(Graph([], [], len(ids)), ids=ids) for name, ids in data.ids.items()}
    to_reverse = [relation for relation in data.graphs if reverse_name(relation) in data.graphs]
    added = set(map(reverse_name, to_reverse))
    relations = {key: Dataset(graph) for key, graph in data.graphs.items() if key not in added}
    groups: list[tuple[Mapping[Any, Dataset], tuple[str, ...]]]
    groups = [(vertices, _OF_VERTICES), (relations, _OF_EDGES)]
    for group, fields in groups:
        for field in fields:
            for key in group.keys() & getattr(data, field):
                setattr(group[key], field, getattr(data, field)[key])
    scored = vertices[data.target_type] if data.target_type else relations[data._target_relation]
    for field in _OF_LABELS:
        setattr(scored, field, getattr(data, field))
    return vertices, relations, to_reverse
