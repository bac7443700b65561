"""A generated data set, for trying gdsl with nothing to download."""

from __future__ import annotations

import numpy as np

from gdsl.errors import DataError
from gdsl.graph.generators import community_graph
from gdsl.graph.validation import checked_count
from gdsl.io.dataset import Dataset

_SIGNAL = 1.6  # the length of a class's mean feature vector, in standard deviations of the noise


def community_dataset(
    num_nodes: int = 3000, classes: int = 6, features: int = 32, seed: int = 0
) -> Dataset:
    """Classify vertices by community, from features too noisy to do so without the neighbours.

    The split is 10% for training, 20% for validation and 70% for testing.
    """
    if checked_count("features", features) < 1:
        raise DataError("`features` is 0, but it must be at least 1.")
    graph, y = community_graph(num_nodes, classes, seed=seed)
    rng = np.random.default_rng([seed, 1])
    centres = rng.normal(size=(classes, features))
    centres *= _SIGNAL / np.linalg.norm(centres, axis=1, keepdims=True)
    x = (centres[y] + rng.normal(size=(num_nodes, features))).astype(np.float32)
    parts = np.split(rng.permutation(num_nodes), [num_nodes // 10, num_nodes * 3 // 10])
    train, val, test = map(np.sort, parts)
    return Dataset(graph, x, y, None, train, val, test, "synthetic")
