"""`Dataset`: a graph with features, labels and a split."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import numpy as np

from gdsl.errors import DataError
from gdsl.graph.graph import Graph
from gdsl.graph.host_views import as_array

UNLABELLED = -1
SPLITS = ("train", "val", "test")
LABEL_TYPES = ("classes", "multilabel", "regression")

Relation = tuple[str, str, str]  # the source type, a name, and the target type


def reverse_name(relation: Relation) -> Relation:
    return relation[2], f"rev_{relation[1]}", relation[0]


@dataclass(eq=False, repr=False)
class Dataset:
    """`x` has a row for each vertex, and `edge_attr` one for each edge.

    `level` says what the rows of `y` and the members of `train`, `val` and `test` are: "node",
    "graph" or "edge". `gdsl.fit` takes boolean masks as splits too. By `label_type`, `y` holds

    - "classes": a class from 0, or -1 where there is no label;
    - "multilabel": a row of 0s and 1s, with NaN where a label is unknown;
    - "regression": a row of targets, with NaN where one is unknown.

    Many small graphs are held as their disjoint union: graph g owns the vertices
    `node_offsets[g]:node_offsets[g + 1]` and the edges `edge_offsets[g]:edge_offsets[g + 1]`.

    With several types of vertex, `graphs` has a graph for each relation. `ids`, `x` and
    `feature_names` are then dicts by type, and `edge_attr`, `edge_feature_names` and `edge_time`
    dicts by relation. `y` is about `target_type`, and `graph` is the first of `graphs`.
    """

    graph: Graph
    x: Any = None
    y: Any = None
    edge_attr: Any = None
    train: Any = None
    val: Any = None
    test: Any = None
    name: str = ""
    _: KW_ONLY
    level: str = "node"
    label_type: str = "classes"
    # The user's own id of each vertex: int64, or strings in an object array. None means 0, 1, ...
    ids: Any = None
    # A name for each class, or for each column of `y`.
    class_names: tuple[str, ...] = ()
    feature_names: Any = ()
    edge_feature_names: Any = ()
    edge_time: Any = None  # seconds since 1970 for dates, and else the file's own numbers
    is_target: Any = None  # for each vertex, where no source of an edge list is ever a target
    graphs: Any = None
    target_type: str | None = None
    edge_type: Any = None
    relation_names: tuple[str, ...] = ()
    node_offsets: Any = None
    edge_offsets: Any = None
    graph_names: Any = None  # as `ids`, for each graph
    # How columns became numbers, as plain JSON. `load_dataset(schema=...)` does the same again.
    schema: dict[str, Any] = field(default_factory=dict)
    format: str = ""
    notes: list[str] = field(default_factory=list)  # how the files were read

    @classmethod
    def typed(
        cls,
        graphs: Mapping[Relation, Graph],
        *,
        reverses: bool | Collection[Relation] = True,
        **fields: Any,
    ) -> Dataset:
        """A data set with several types. A reverse shares its relation's order and edge arrays."""
        by_relation = ("edge_attr", "edge_feature_names", "edge_time")
        for name in ("x", "ids", "feature_names", *by_relation):
            fields[name] = dict(fields.get(name) or {})
        every: dict[Relation, Graph] = {}
        for relation, graph in graphs.items():
            if not isinstance(relation, tuple) or len(relation) != 3:
                raise DataError(f"{relation!r} is not (source type, name, target type).")
            every[relation] = graph
            for kind, count in ((relation[0], graph.num_src), (relation[2], graph.num_dst)):
                if (known := len(fields["ids"].setdefault(kind, np.arange(count)))) != count:
                    raise DataError(f"{relation} has {count:,} of {kind}, but there are {known:,}.")
            if reverses if isinstance(reverses, bool) else relation in reverses:
                if (reverse := reverse_name(relation)) in graphs:
                    raise DataError(
                        f"{reverse[1]!r} names the reverse of {relation[1]!r}. Rename it."
                    )
                every[reverse] = graph.reversed()
                for name in (name for name in by_relation if relation in fields[name]):
                    fields[name][reverse] = fields[name][relation]
        if not every:
            raise DataError("A data set needs at least one relation.")
        for kind in (*fields["x"], *filter(None, [fields.get("target_type")])):
            if kind not in fields["ids"]:
                raise DataError(f"{kind!r} is not one of the types {', '.join(fields['ids'])}.")
        return cls(next(iter(every.values())), graphs=every, **fields)

    @property
    def _is_typed(self) -> bool:
        return self.graphs is not None

    @property
    def _target_relation(self) -> Any:
        """The first relation, whose links a model predicts. None without types."""
        return None if self.graphs is None else next(iter(self.graphs))

    @property
    def num_features(self) -> int:
        """With several types, those of `target_type`."""
        x = self.x.get(self.target_type) if isinstance(self.x, dict) else self.x
        return 0 if x is None else int(np.prod(np.shape(x)[1:]))

    @property
    def num_classes(self) -> int:
        """The classes, or the columns of `y`: the width of a model's output."""
        if self.y is None or self.class_names:
            return len(self.class_names)
        if self.label_type != "classes":
            return int(np.prod(np.shape(self.y)[1:]))
        return int(np.max(self.y, initial=UNLABELLED)) + 1

    @property
    def num_graphs(self) -> int:
        return 1 if self.node_offsets is None else len(self.node_offsets) - 1

    @property
    def labelled(self) -> np.ndarray:
        """Whether each row of `y` holds a label."""
        y = as_array(self.y, "y")
        known = y != UNLABELLED if self.label_type == "classes" else ~np.isnan(y)
        return np.asarray(known.any(tuple(range(1, y.ndim))))

    def __repr__(self) -> str:
        if self._is_typed:
            return f"Dataset(name={self.name!r}, graphs={self.graphs})"
        return (
            f"Dataset(name={self.name!r}, graph={self.graph}, num_features={self.num_features}, "
            f"num_classes={self.num_classes})"
        )
