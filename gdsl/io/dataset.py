"""`Dataset`: a graph with features, labels and a split."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from gdsl.graph.graph import Graph

UNLABELLED = -1


@dataclass(eq=False, repr=False)
class Dataset:
    """`x` and `y` have a row for each vertex, and `edge_attr` one for each edge.

    `y` holds classes from 0, and -1 where there is no label. `train`, `val` and `test` hold vertex
    ids; `gdsl.fit` takes boolean masks too.
    """

    graph: Graph
    x: Any = None
    y: Any = None
    edge_attr: Any = None
    train: Any = None
    val: Any = None
    test: Any = None
    name: str = ""

    @property
    def num_features(self) -> int:
        return 0 if self.x is None else int(np.prod(np.shape(self.x)[1:]))

    @property
    def num_classes(self) -> int:
        return 0 if self.y is None else int(np.max(self.y, initial=UNLABELLED)) + 1

    def __repr__(self) -> str:
        return (
            f"Dataset(name={self.name!r}, graph={self.graph}, num_features={self.num_features}, "
            f"num_classes={self.num_classes})"
        )
