"""The jobs that describe the data, and that train on it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

import gdsl
from gdsl import nn

_PICTURED = 1500  # vertices


def describe(script: Any, data: Any) -> dict[str, Any]:
    """The fields of `Facts`. Data that the script cannot train on is refused."""
    if data.y is None:
        raise gdsl.Error("There are no labels. Upload a table of ids and their classes.")
    if (data.level, data.label_type) != ("node", "classes"):
        raise gdsl.Error(
            f"The studio classifies vertices, but these labels are {data.label_type} for each "
            f"{data.level}. `gdsl train` can train on them."
        )
    if isinstance(data.graph.num_nodes, tuple):
        raise gdsl.Error("The graph is bipartite, but training needs one set of vertices.")
    split = [0 if part is None else len(part) for part in (data.train, data.val, data.test)]
    if not all(split):
        raise gdsl.Error(
            "There are {} vertices to train on, {} to validate on and {} to test on. "
            "Each part needs some.".format(*split)
        )
    parts = {"training": data.train, "validation": data.val, "test": data.test}
    uniform = [name for name, part in parts.items() if np.ptp(data.y[part]) == 0]
    warning = f"The {' and '.join(uniform)} labels have only one class, so accuracy says little."
    commonest = np.bincount(data.y[data.train]).argmax()
    return {
        "vertices": data.graph.num_nodes,
        "edges": data.graph.num_edges,
        "features": data.num_features,
        "classes": list(map(str, data.class_names or range(data.num_classes))),
        "most_edges": int(np.bincount(data.graph.dst, minlength=1).max()),
        "split": split,
        "notes": data.notes,
        "warnings": [warning] if uniform else [],
        "baseline": [float(np.mean(data.y[part] == commonest)) for part in (data.val, data.test)],
    }


def step_arguments(model: Any, optimizer: Any, data: Any) -> tuple[Any, ...]:
    rows, labels = gdsl.constant(data.train), gdsl.constant(data.y[data.train])
    return model.train(), optimizer, data.graph, data.x, rows, labels


def train(script: Any, data: Any, emit: Callable[..., None], hidden: int) -> dict[str, Any]:
    """The embeddings are what the first `hidden` layers give."""
    model, optimizer = script.prepare(data)
    for loss, accuracy in script.train(model, optimizer, data):
        emit(loss=loss, accuracy=accuracy)
    validation, test = script.accuracies(model, data)
    embeddings = nn.Sequential(*list(model)[:hidden]).eval()(data.graph, data.x)
    arguments = step_arguments(model, optimizer, data)
    profile = gdsl.profile(script.step, *arguments)
    return {
        "validation": validation,
        "test": test,
        "graph_ms": profile.graph_seconds * 1e3,
        "dense_ms": profile.dense_seconds * 1e3,
        "kernels": len(profile.kernels),
        "peak_bytes": gdsl.explain(script.step, *arguments).peak_bytes,
        "points": picture(embeddings, data.y),
    }


def picture(embeddings: np.ndarray, labels: np.ndarray) -> list[list[float]]:
    """`[x, y, class]` for a sample of the labelled vertices, on the two principal components."""
    known = np.flatnonzero((labels >= 0) & np.isfinite(embeddings).all(1))
    chosen = np.random.default_rng(0).permutation(known)[:_PICTURED]
    if not len(chosen):
        return []
    rows = embeddings[chosen].astype(np.float64)
    # A hub's row can be far longer than the rest, which would then share one spot.
    lengths = np.linalg.norm(rows, axis=1, keepdims=True)
    longest = np.quantile(lengths, 0.98) or 1
    rows *= longest / np.maximum(lengths, longest)
    rows -= rows.mean(0)
    points = np.zeros((len(rows), 2))
    axes = np.linalg.svd(rows, full_matrices=False).Vh[:2]
    points[:, : len(axes)] = rows @ axes.T
    points /= np.abs(points).max() or 1
    return [
        [*point, label] for point, label in zip(points.round(3).tolist(), labels[chosen].tolist())
    ]
