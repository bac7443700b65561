"""A data set checked for node classification, in private arrays that are marked constant."""

from __future__ import annotations

import inspect
import itertools
from typing import Any, NamedTuple

import numpy as np

from gdsl.errors import DataError, DataTypeError
from gdsl.frontend.functions import jit
from gdsl.frontend.inputs import array_from, constant, is_constant, is_sparse, stored_dtype
from gdsl.graph.graph import Graph
from gdsl.graph.validation import checked_ids
from gdsl.nn.module import Module

SPLITS = ("train", "val", "test")


class Split(NamedTuple):
    ids: np.ndarray
    labels: np.ndarray


class Task(NamedTuple):
    inputs: tuple[Any, ...]  # the model's arguments
    train: Split
    val: Split | None
    test: Split | None


def checked_task(model: Module, data: Any) -> Task:
    """Raises for whatever would spoil training, and runs no kernel. `model` is in eval mode."""
    graph = getattr(data, "graph", None)
    if not isinstance(graph, Graph):
        raise DataTypeError(
            f"`data` is a {type(data).__name__}, with no `gdsl.Graph` as its `graph`. "
            "Use `gdsl.load_dataset`, or make a `gdsl.io.dataset.Dataset`."
        )
    if isinstance(graph.num_nodes, tuple):
        raise DataError("`data.graph` is bipartite, but `fit` needs one set of vertices.")
    for field in ("x", "y", "train"):
        if getattr(data, field, None) is None:
            raise DataError(f"`data.{field}` is missing, and training needs it.")
    count = graph.num_nodes
    inputs = [graph, _features("data.x", data.x, count, "vertices")]
    if getattr(data, "edge_attr", None) is not None and _takes_edge_features(model):
        inputs.append(_features("data.edge_attr", data.edge_attr, graph.num_edges, "edges"))

    ids = {name: _members(f"data.{name}", getattr(data, name, None), count) for name in SPLITS}
    if not len(ids["train"]):
        raise DataError("`data.train` holds no vertices.")
    for first, second in itertools.combinations(SPLITS, 2):
        if len(shared := np.intersect1d(ids[first], ids[second])):
            raise DataError(f"Vertex {shared[0]} is in both `data.{first}` and `data.{second}`.")

    y = array_from(data.y, "data.y")
    if y.shape not in ((count,), (count, 1)):
        raise DataError(
            f"`data.y` has shape {y.shape}, not one class for each of {count} vertices."
        )
    if y.dtype.kind not in "fiub":
        raise DataTypeError(f"`data.y` must hold integer classes, but its dtype is {y.dtype}.")
    classes = _classes(model, inputs)
    train, val, test = (_labelled(name, ids[name], y.ravel(), classes) for name in SPLITS)
    return Task(
        tuple(inputs), train, val if len(val.ids) else None, test if len(test.ids) else None
    )


def _takes_edge_features(model: Module) -> bool:
    parameters = inspect.signature(model.forward).parameters.values()
    return sum(p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters) >= 3


def _features(name: str, given: Any, rows: int, of: str) -> Any:
    sparse = is_sparse(given)
    array = given.tocsr(copy=True) if sparse else array_from(given, name)
    values = array.data if sparse else array
    stored_dtype(name, values)
    if array.shape[:1] != (rows,):
        raise DataError(f"`{name}` has shape {array.shape}, but the graph has {rows} {of}.")
    if not np.isfinite(values).all():
        at = int(np.isfinite(values).argmin())
        row = np.searchsorted(array.indptr, at, "right") - 1 if sparse else at // array[0].size
        raise DataError(f"Row {row} of `{name}` holds {values.flat[at]}. Fill it in first.")
    if sparse or is_constant(array):
        return constant(array)
    # Python's numbers have no type of their own, and models are float32 unless converted.
    from_python = isinstance(given, list | tuple) and array.dtype.kind == "f"
    return constant(np.array(array, np.float32 if from_python else None, order="C"))


def _members(name: str, given: Any, count: int) -> np.ndarray:
    """Vertex ids, from ids or a mask."""
    array = array_from([] if given is None else given, name)
    if array.dtype == bool:
        if array.shape != (count,):
            raise DataError(f"The mask `{name}` has shape {array.shape}, not ({count},).")
        array = np.flatnonzero(array)
    ids = checked_ids(name, array, count)
    if len(repeated := np.flatnonzero(np.bincount(ids) > 1)):
        raise DataError(
            f"`{name}` lists vertex {repeated[0]} more than once. If it is a mask, make it boolean."
        )
    return ids


@jit
def _output_row(model: Module, *inputs: Any) -> Any:
    """Only traced: no array is returned, so nothing is computed."""
    scores = model(*inputs)
    return getattr(scores, "shape", ())[1:]


def _classes(model: Module, inputs: list[Any]) -> int:
    row = _output_row(model, *inputs)
    if len(row) != 1:
        raise DataError(
            f"`{type(model).__name__}` must return one array of shape (vertices, classes)."
        )
    return int(row[0])


def _labelled(name: str, ids: np.ndarray, y: np.ndarray, classes: int) -> Split:
    wrong = ~np.isin(y[ids], np.arange(classes))
    if wrong.any():
        vertex = ids[wrong.argmax()]
        raise DataError(
            f"`data.y[{vertex}]` is {y[vertex]}, but that vertex is in `data.{name}`, and the "
            f"model has {classes} classes, from 0 to {classes - 1}."
        )
    return Split(constant(ids), constant(y[ids].astype(np.int32)))
