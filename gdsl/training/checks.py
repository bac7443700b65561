"""Validates a data set's arrays, and makes private copies marked constant. No kernel runs."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from gdsl.errors import DataError, DataTypeError
from gdsl.frontend.program.inputs import array_from, constant, is_constant, is_sparse, stored_dtype
from gdsl.graph.graph import Graph
from gdsl.graph.mapped import is_read_only_file
from gdsl.graph.validation import checked_ids
from gdsl.io.dataset import LABEL_TYPES, SPLITS, Dataset
from gdsl.streaming.shares import scanned

Splits = dict[str, np.ndarray]  # those that are not empty

_PLURAL = {"vertex": "vertices", "graph": "graphs", "edge": "edges"}


def checked_dataset(data: Any) -> Dataset:
    """Anything with a `Dataset`'s fields will do."""
    graph = getattr(data, "graph", None)
    if not isinstance(graph, Graph):
        raise DataTypeError(
            f"`data` is a {type(data).__name__}, with no `gdsl.Graph` as its `graph`. "
            "Use `gdsl.load_dataset`, or make a `gdsl.Dataset`."
        )
    if isinstance(graph.num_nodes, tuple) and getattr(data, "graphs", None) is None:
        raise DataError(
            "`data.graph` is bipartite, but training needs one set of vertices, or types: see "
            "`gdsl.Dataset.typed`."
        )
    if isinstance(data, Dataset):
        return data
    fields = [name for name in Dataset.__dataclass_fields__ if hasattr(data, name)]
    return Dataset(**{name: getattr(data, name) for name in fields})


def required(data: Dataset, field: str) -> Any:
    if getattr(data, field) is None:
        raise DataError(f"`data.{field}` is missing, and training needs it.")
    return getattr(data, field)


def checked_features(name: str, given: Any, rows: int, of: str) -> Any:
    sparse = is_sparse(given)
    array = given.tocsr(copy=True) if sparse else array_from(given, name)
    values = array.data if sparse else array
    stored_dtype(name, values)
    if array.shape[:1] != (rows,):
        raise DataError(f"`{name}` has shape {array.shape}, but the graph has {rows} {of}.")
    for at in scanned(values, _first_not_finite):
        if at is None:
            continue
        row = np.searchsorted(array.indptr, at, "right") - 1 if sparse else at // array[0].size
        raise DataError(f"Row {row} of `{name}` holds {values.flat[at]}. Fill it in first.")
    if sparse or is_constant(array) or is_read_only_file(array):
        return constant(array)
    # Python's numbers have no type of their own, and models are float32 unless converted.
    from_python = isinstance(given, list | tuple) and array.dtype.kind == "f"
    return constant(np.array(array, np.float32 if from_python else None, order="C"))


def _first_not_finite(start: int, slab: np.ndarray) -> int | None:
    is_finite = np.isfinite(slab)
    return None if is_finite.all() else start * slab[0].size + int(is_finite.argmin())


def checked_splits(data: Dataset, count: int, member: str) -> Splits:
    """`member` is what the splits hold: "vertex", "graph" or "edge"."""
    required(data, "train")
    ids = {name: _members(f"data.{name}", getattr(data, name), count, member) for name in SPLITS}
    if not len(ids["train"]):
        raise DataError(f"`data.train` holds no {_PLURAL[member]}.")
    for first, second in itertools.combinations(SPLITS, 2):
        if len(shared := np.intersect1d(ids[first], ids[second], assume_unique=True)):
            raise DataError(
                f"{member.capitalize()} {shared[0]} is in both `data.{first}` and `data.{second}`."
            )
    return {name: constant(members) for name, members in ids.items() if len(members)}


def _members(name: str, given: Any, count: int, member: str) -> np.ndarray:
    """Ids, from ids or a mask."""
    array = array_from([] if given is None else given, name)
    if array.dtype == bool:
        if array.shape != (count,):
            raise DataError(f"The mask `{name}` has shape {array.shape}, not ({count},).")
        array = np.flatnonzero(array)
    ids = checked_ids(name, array, count if member == "vertex" else None)
    if (last := ids.max(initial=-1)) >= count:
        raise DataError(f"`{name}` holds {last}, but there are only {count} {_PLURAL[member]}.")
    if len(repeated := np.flatnonzero(np.bincount(ids) > 1)):
        raise DataError(
            f"`{name}` lists {member} {repeated[0]} more than once. If it is a mask, make it "
            "boolean."
        )
    return ids


def checked_targets(
    data: Dataset, splits: Splits, count: int, member: str, outputs: int
) -> np.ndarray:
    """`data.y` as int32 classes or as rows of floats, for a model with that many `outputs`."""
    if data.label_type not in LABEL_TYPES:
        raise DataError(
            f"`data.label_type` is {data.label_type!r}. Use one of {', '.join(LABEL_TYPES)}."
        )
    y, classes = array_from(required(data, "y"), "data.y"), data.label_type == "classes"
    width = 1 if classes else outputs
    if y.shape != (count, width) and (width, y.shape) != (1, (count,)):
        row = "one class" if classes else f"the model's {outputs} outputs"
        raise DataError(
            f"`data.y` has shape {y.shape}, not {row} for each of {count} {_PLURAL[member]}."
        )
    if y.dtype.kind not in "fiub":
        wanted = "integer classes" if classes else "numbers"
        raise DataTypeError(f"`data.y` must hold {wanted}, but its dtype is {y.dtype}.")
    y = y.reshape(count, width)
    for name, ids in splits.items():
        rows = y[ids]
        if classes:
            wrong = ~np.isin(rows, np.arange(outputs))
            rule = f"the model has {outputs} classes, from 0 to {outputs - 1}"
        elif data.label_type == "multilabel":
            wrong, rule = ~np.isin(rows, (0, 1)) & ~np.isnan(rows), "a label is 0, 1 or NaN"
        else:
            wrong, rule = np.isinf(rows), "a target is finite, or NaN if it is unknown"
        if wrong.any():
            at = ids[wrong.any(1).argmax()]
            raise DataError(
                f"`data.y[{at}]` is {y[at].squeeze()}, but that {member} is in `data.{name}`, "
                f"and {rule}."
            )
    with np.errstate(invalid="ignore"):  # rows in no split may hold anything
        return y.ravel().astype(np.int32) if classes else y.astype(np.float32)
