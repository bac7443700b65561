"""`Dataset`: a graph with features, labels and a split."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import numpy as np

from gdsl.graph.graph import Graph
from gdsl.graph.host_views import as_array

UNLABELLED = -1
SPLITS = ("train", "val", "test")
LABEL_TYPES = ("classes", "multilabel", "regression")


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
    feature_names: tuple[str, ...] = ()
    edge_feature_names: tuple[str, ...] = ()
    edge_type: Any = None
    relation_names: tuple[str, ...] = ()
    node_offsets: Any = None
    edge_offsets: Any = None
    graph_names: Any = None  # as `ids`, for each graph
    # How columns became numbers, as plain JSON. `load_dataset(schema=...)` does the same again.
    schema: dict[str, Any] = field(default_factory=dict)
    format: str = ""
    notes: list[str] = field(default_factory=list)  # how the files were read

    @property
    def num_features(self) -> int:
        return 0 if self.x is None else int(np.prod(np.shape(self.x)[1:]))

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
        return (
            f"Dataset(name={self.name!r}, graph={self.graph}, num_features={self.num_features}, "
            f"num_classes={self.num_classes})"
        )
