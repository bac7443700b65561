"""A heterogeneous data set as one homogeneous graph, which is split, sampled and encoded as usual.

A model that takes types gets them back from `TypedGraph`.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from gdsl.errors import DataError, DataTypeError
from gdsl.graph.graph import Graph
from gdsl.graph.host_views import as_array
from gdsl.io.dataset import Dataset, Relation
from gdsl.nn.module import Module
from gdsl.training.checks import checked_features
from gdsl.training.feeds import Arguments, OneGraph, takes_edge_features
from gdsl.training.sampling import sample_neighbors


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class Joined(Dataset):
    """The labelled type's vertices come first, and so do the edges of the predicted relation.

    So `y` and the splits need no change. `ids` is by type, and so is `x` until it is stacked.
    `edge_attr` and `edge_time` are NaN where a relation has no such column.
    """

    types: dict[str, range]
    relations: tuple[Relation, ...]  # by `edge_type`
    edge_columns: dict[Relation, slice]  # of `edge_attr`


def joined(data: Dataset, first: str | None = None) -> Dataset:
    """Untyped data is left as it is. `first` is the labelled type, if the data has no labels."""
    if data.graphs is None:
        return data
    first, types, count = first or data.target_type, {}, 0
    for name in sorted(data.ids, key=lambda name: (name != first, name)):
        types[name] = range(count, count := count + len(data.ids[name]))
    relations = tuple(sorted(data.graphs, key=lambda r: (r != data._target_relation, r)))
    graphs = [data.graphs[relation] for relation in relations]
    src = np.concatenate([g.src + types[r[0]].start for r, g in zip(relations, graphs)])
    dst = np.concatenate([g.dst + types[r[2]].start for r, g in zip(relations, graphs)])
    edge_type = np.repeat(np.arange(len(graphs), dtype=np.int32), [g.num_edges for g in graphs])
    edge_attr, columns = _edge_table(data, relations, edge_type)
    kept = ("y", "train", "val", "test", "name", "level", "label_type", "ids", "class_names")
    return Joined(
        graph=Graph(src, dst, count), x=dict(data.x or {}), edge_attr=edge_attr,
        edge_type=edge_type, edge_time=_edge_times(data, relations, edge_type),
        relation_names=tuple(" ".join(relation) for relation in relations), target_type=first,
        types=types, relations=relations, edge_columns=columns, schema=data.schema,
        notes=data.notes, **{name: getattr(data, name) for name in kept},
    )  # fmt: skip


def _edge_table(
    data: Dataset, relations: Sequence[Relation], edge_type: np.ndarray
) -> tuple[np.ndarray | None, dict[Relation, slice]]:
    """A relation and its reverse have columns of their own, since they mean different things."""
    arrays = {r: _of_edges(data, "edge_attr", r) for r in relations if r in (data.edge_attr or {})}
    if not arrays:
        return None, {}
    columns, width = {}, 0
    for relation, array in arrays.items():
        columns[relation] = slice(width, width := width + int(np.prod(array.shape[1:])))
    table = np.full((len(edge_type), width), np.nan, np.float32)
    for relation, array in arrays.items():
        rows = array[:, None] if array.ndim == 1 else array
        table[edge_type == relations.index(relation), columns[relation]] = rows
    return table, columns


def _edge_times(data: Dataset, relations: Sequence[Relation], edge_type: np.ndarray) -> Any:
    arrays = {r: _of_edges(data, "edge_time", r) for r in relations if r in (data.edge_time or {})}
    if not arrays:
        return None
    # From the first, since a float64 cannot hold every nanosecond since 1970.
    start = min((array.min() for array in arrays.values() if len(array)), default=0)
    times = np.full(len(edge_type), np.nan)
    for relation, array in arrays.items():
        times[edge_type == relations.index(relation)] = array - start
    return times


def _of_edges(data: Any, field: str, relation: Relation) -> np.ndarray:
    array, edges = as_array(getattr(data, field)[relation], field), data.graphs[relation].num_edges
    if array.shape[:1] != (edges,) or array.ndim > 2:
        raise DataError(
            f"`data.{field}[{relation!r}]` has shape {array.shape}, not a row for each of its "
            f"{edges} edges."
        )
    return array


def has_edge_types(data: Dataset) -> bool:
    """One relation and its reverse say no more than the vertices' types do."""
    return len(data.relations) > 2 if isinstance(data, Joined) else data.edge_type is not None


def labelled_vertices(data: Dataset) -> int:
    """How many of the first vertices `y` and the splits are about."""
    if not isinstance(data, Joined):
        return data.graph.num_dst
    if data.target_type not in data.types:
        raise DataError(f"`data.target_type` must name the labelled one of {list(data.types)}.")
    return len(data.types[data.target_type])


class TypedGraph:
    """As `OneGraph`, for `model(graphs, x)`, which takes dicts by relation and by type."""

    def __init__(self, model: Module, data: Joined) -> None:
        self.graph, self._data = data.graph, data
        self._reads_edges = bool(data.edge_columns) and takes_edge_features(model)
        for name in data.x.keys() - data.types.keys():
            raise DataError(f"`data.x` has rows for {name!r}, which is none of {list(data.types)}.")
        self._x = {
            name: checked_features(f"data.x[{name!r}]", x, len(data.types[name]), "such vertices")
            for name, x in data.x.items()
        }
        everything = np.arange(data.graph.num_dst), np.arange(data.graph.num_edges)
        graphs, _, *edge_attr = self._by_type(data.graph, *everything)
        for table in edge_attr:
            for relation, rows in table.items():
                name = f"data.edge_attr[{relation!r}]"
                table[relation] = checked_features(name, rows, len(rows), "edges")
        self.whole: Arguments = graphs, self._x, *edge_attr

    def around(self, seeds: np.ndarray, fanouts: Sequence[int], key: int) -> Arguments:
        """A sample in which each type's first vertices are its `seeds`."""
        sample = sample_neighbors(self.graph, seeds, fanouts, key)
        graphs, members, *edge_attr = self._by_type(sample.graph, sample.node_ids, sample.edge_ids)
        return graphs, {name: x[members[name]] for name, x in self._x.items()}, *edge_attr

    def _by_type(self, graph: Graph, vertices: np.ndarray, edges: np.ndarray) -> Arguments:
        data, place, members = self._data, np.empty(len(vertices), np.int64), {}
        for name, span in data.types.items():
            own = np.flatnonzero((vertices >= span.start) & (vertices < span.stop))
            place[own], members[name] = np.arange(len(own)), vertices[own] - span.start
        graphs, edge_attr, edge_type = {}, {}, data.edge_type[edges]
        for number, relation in enumerate(data.relations):
            own = edge_type == number
            counts = len(members[relation[0]]), len(members[relation[2]])
            size = counts[0] if relation[0] == relation[2] else counts
            graphs[relation] = Graph(place[graph.src[own]], place[graph.dst[own]], size)
            if self._reads_edges and relation in data.edge_columns:
                edge_attr[relation] = data.edge_attr[edges[own], data.edge_columns[relation]]
        return (graphs, members, edge_attr) if self._reads_edges else (graphs, members)


def is_by_type(data: Dataset) -> bool:
    """Whether the model takes dicts."""
    return isinstance(data, Joined) and isinstance(data.x, dict)


def feed_for(model: Module, data: Any) -> OneGraph | TypedGraph:
    return TypedGraph(model, data) if is_by_type(data) else OneGraph(model, data)


def of_type(outputs: Any, name: str | None) -> Any:
    """A model of typed data gives a dict by type, or the labelled type's rows alone."""
    if name is None or not isinstance(outputs, dict):
        return outputs
    if name not in outputs:
        raise DataTypeError(f"The model gives rows for {list(outputs)}, but none for {name!r}.")
    return outputs[name]
