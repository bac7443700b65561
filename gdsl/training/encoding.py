"""How a data set's features become a model's input, alike in training and in prediction."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import numpy as np
import scipy.sparse

from gdsl.errors import DataError
from gdsl.frontend.program.inputs import constant, is_sparse
from gdsl.graph.mapped import is_read_only_file, slabs, spilled
from gdsl.io.dataset import Dataset
from gdsl.streaming.shares import scanned
from gdsl.training.checks import checked_splits
from gdsl.training.joining import labelled_vertices

_MOST_DEGREE = 63  # higher in-degrees share a column


@dataclasses.dataclass(frozen=True)
class Encoding:
    """`kind` is "given", or what stands in for missing features: a one-hot "id" or "degree", or
    "none". A "typed" one has an encoding for each of its `types`.
    """

    kind: str
    width: int
    ids: np.ndarray | None = None  # those of the training graph, where it has its own
    # A given feature becomes `(x - shift) * scale`.
    shift: np.ndarray | None = None
    scale: np.ndarray | None = None
    types: dict[str, Encoding] = dataclasses.field(default_factory=dict)
    relations: list[str] | None = None  # where the model tells them apart
    # For a model that reads the edges: their features, and the deviation of their times.
    edges: Encoding | None = None
    time_unit: float | None = None

    @classmethod
    def of(cls, data: Dataset, standardize: bool, by_id: bool = True) -> Encoding:
        seen = training_vertices(data)
        if data.x is None and data.level == "graph":
            degree = int(data.graph._degree("dst").max(initial=0, where=seen is None or seen))
            return cls("degree", min(degree, _MOST_DEGREE) + 1)
        if data.x is None:
            return cls("id", data.graph.num_dst, data.ids) if by_id else cls("none", 0)
        shift, scale = _statistics(data.x, seen) if standardize else (None, None)
        return cls("given", data.num_features, data.ids, shift, scale)

    @classmethod
    def of_columns(cls, x: np.ndarray, standardize: bool) -> Encoding:
        """For a table with NaN where a column does not apply."""
        shift, scale = np.zeros(x.shape[1], np.float32), np.ones(x.shape[1], np.float32)
        for i, column in enumerate(x.T if standardize else ()):
            found = _statistics(column[~np.isnan(column), None])
            if found[0] is not None:
                shift[i : i + 1], scale[i : i + 1] = found
        return cls("given", x.shape[1], None, shift, scale)

    @classmethod
    def of_rows(cls, x: np.ndarray | None, standardize: bool) -> Encoding:
        """For features that nothing stands in for where they are missing, such as events'."""
        shift, scale = _statistics(x) if standardize and x is not None else (None, None)
        return cls("given", 0 if x is None else x.shape[1], None, shift, scale)

    def applied_to_rows(self, x: np.ndarray | None) -> np.ndarray | None:
        return None if x is None and not self.width else self._scaled(x)[0]

    def applied(self, data: Dataset) -> Dataset:
        """`data` with the model's input as `x`, and a note of what was done."""
        if self.kind == "given":
            x, note = self._scaled(data.x)
        elif data.x is not None:
            raise DataError("The model was trained without features, but this data has some.")
        elif self.kind == "none":
            x, note = np.zeros((data.graph.num_dst, 0), np.float32), ""
        elif self.kind == "degree":
            degree = np.minimum(data.graph._degree("dst"), self.width - 1)
            x = np.eye(self.width, dtype=np.float32)[degree]
            note = "There are no features, so each vertex's degree stands in for them."
        else:
            x, note = self._one_hot_ids(data)
        return dataclasses.replace(data, x=x, notes=[*data.notes, *filter(None, [note])])

    def _scaled(self, x: Any) -> tuple[Any, str]:
        if (width := 0 if x is None else x.shape[1]) != self.width:
            raise DataError(f"The model takes {self.width} features, but this data has {width}.")
        if self.shift is None or self.scale is None:
            return x, ""
        if is_sparse(x) and not self.shift.any():
            x = x.tocsr().astype(np.float32)
            x.data *= self.scale[x.indices]
        elif is_read_only_file(x):  # it may not fit in memory
            parts = ((np.float32(slab) - self.shift) * self.scale for _, slab in slabs(x))
            x = spilled(parts, x.shape, np.float32)
        else:
            x = np.array(x.toarray() if is_sparse(x) else x, np.float32)
            x -= self.shift
            x *= self.scale
        changed = np.count_nonzero((self.shift != 0) | (self.scale != 1))
        return constant(x), f"Rescaled {changed:,} of {self.width:,} features that pass -1 or 1."

    def _one_hot_ids(self, data: Dataset) -> tuple[Any, str]:
        count = data.graph.num_dst
        known = {name: i for i, name in enumerate(map(str, names_or_numbers(self.ids, self.width)))}
        columns = np.array([known.get(str(v), -1) for v in names_or_numbers(data.ids, count)], int)
        rows = np.flatnonzero(columns >= 0)
        if not len(rows):
            raise DataError(
                "The model was trained without features, so it knows vertices by their ids, and "
                "this graph has none of them."
            )
        entries = np.ones(len(rows), np.float32), (rows, columns[rows])
        note = "In place of features, the model learns a vector for each id."
        if new := count - len(rows):
            note = f"{new:,} ids are new to the model, which knows only their neighbours."
        return scipy.sparse.csr_matrix(entries, (count, self.width)), note


def names_or_numbers(ids: Any, count: int) -> np.ndarray:
    return np.arange(count) if ids is None else np.asarray(ids)


def training_vertices(data: Dataset) -> np.ndarray | None:
    """A mask without the validation and test vertices, or those of such graphs. None for all."""
    if data.level == "edge" or data.train is None:
        return None
    if data.level == "graph":
        splits = checked_splits(data, data.num_graphs, "graph")
        seen = np.ones(data.num_graphs, bool)
    else:
        splits = checked_splits(data, labelled_vertices(data), "vertex")
        seen = np.ones(data.graph.num_dst, bool)
    for name in splits.keys() - {"train"}:
        seen[splits[name]] = False
    if data.level == "graph" and data.node_offsets is not None:
        return seen[
            np.searchsorted(data.node_offsets[1:-1], np.arange(data.graph.num_dst), "right")
        ]
    return seen


def _statistics(x: Any, rows: np.ndarray | None = None) -> tuple[Any, Any]:
    """Of the mask `rows`. Columns within -1 to 1 are left alone, and sparse ones not shifted."""

    def part(start: int, slab: np.ndarray) -> np.ndarray:
        return slab if rows is None else slab[rows[start : start + len(slab)]]

    if is_sparse(x):
        peak = abs(x if rows is None else x.tocsr()[rows]).max(0).toarray().ravel()
    else:
        peaks = scanned(x, lambda *slab: np.abs(np.float32(part(*slab))).max(0, initial=0))
        peak = functools.reduce(np.maximum, peaks, np.zeros(x.shape[1:]))
    # A column that is not finite is left for the checks to name.
    wide = (peak > 1) & np.isfinite(peak)
    if not wide.any():
        return None, None
    shift, spread = np.zeros_like(peak), peak
    if not is_sparse(x):
        count = len(x) if rows is None else np.count_nonzero(rows)
        with np.errstate(invalid="ignore"):
            shift = sum(part(*slab).sum(0, "f8") for slab in slabs(x)) / count
            spread = np.sqrt(sum(((part(*slab) - shift) ** 2).sum(0) for slab in slabs(x)) / count)
    scale = 1 / np.where(wide & (spread > 0), spread, 1)
    return np.where(wide, shift, 0).astype(np.float32), scale.astype(np.float32)
