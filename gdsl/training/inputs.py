"""Builds a model's input from a data set: the features of each vertex type, and of the edges."""

from __future__ import annotations

import dataclasses
from typing import Any, Literal, NamedTuple

import numpy as np
import scipy.sparse

from gdsl.errors import DataError
from gdsl.frontend.program.inputs import is_sparse
from gdsl.graph.graph import Graph
from gdsl.io.dataset import Dataset
from gdsl.training import holding_out, structure
from gdsl.training.encoding import Encoding, training_vertices
from gdsl.training.joining import Joined


class Reads(NamedTuple):
    """What a model takes from the data. The defaults are those of the published models."""

    # Which vertices get a learned vector for their id: all, in place of their features; those of a
    # type with no features; those of data with no features at all; or none.
    ids: Literal["all", "featureless type", "featureless data", "none"] = "featureless type"
    edges: Literal["as given", "both ways", "with structure"] = "as given"
    by_type: bool = False  # typed data comes as dicts, and not as one graph

    def prepared(self, data: Dataset) -> Dataset:
        """The last step, which follows `encoded` and the holding out of edges."""
        if self.edges == "with structure":
            return structure.with_structure(data)
        return structure.with_reverses(data) if self.edges == "both ways" else data


def encoding_of(data: Dataset, reads: Reads, standardize: bool) -> Encoding:
    """Nothing is measured on a held-out vertex, graph or edge."""
    data, seen = _without_unread(data, reads), training_vertices(data)
    has_features = bool(data.x) if isinstance(data, Joined) else data.x is not None
    ids = reads.ids != "none" and not (reads.ids == "featureless data" and has_features)
    if not isinstance(data, Joined):
        encoding = Encoding.of(data, standardize, ids)
    else:
        types = {name: Encoding.of(_of_type(data, name), standardize, ids) for name in data.types}
        encoding = Encoding("typed", 0, types=types, relations=list(data.relation_names))
    if reads.edges != "with structure":
        return encoding
    if data.level == "edge":
        edges: Any = holding_out.seen_edges(data)
    else:
        edges = slice(None) if seen is None else seen[data.graph.src] | seen[data.graph.dst]
    time_unit = None
    if data.edge_time is not None:
        times = np.ma.masked_invalid(_elapsed(data)[edges])
        time_unit = float(np.ma.filled(times.std(), 0)) or 1.0
    return dataclasses.replace(
        encoding, edges=Encoding.of_columns(_edge_rows(data)[edges], standardize),
        time_unit=time_unit, relations=list(data.relation_names),
    )  # fmt: skip


def encoded(data: Dataset, encoding: Encoding, reads: Reads) -> Dataset:
    data = _without_unread(data, reads)
    if isinstance(data, Joined) != bool(encoding.types):
        raise DataError(f"The model was trained on {'un' * (not encoding.types)}typed data.")
    if encoding.relations is not None and list(data.relation_names) != encoding.relations:
        raise DataError(
            f"The model was trained on the relations {encoding.relations}, but this data has "
            f"{list(data.relation_names)}."
        )
    data = _by_type(data, encoding, reads) if isinstance(data, Joined) else encoding.applied(data)
    if encoding.edges is None:
        return data
    if encoding.time_unit and data.edge_time is None:
        raise DataError("The model reads the edges' times, but this data has none: --time-column")
    if (width := _edge_rows(data).shape[1]) != encoding.edges.width:
        raise DataError(f"The model takes {encoding.edges.width} edge features, not {width}.")
    return dataclasses.replace(
        data,
        edge_attr=encoding.edges.applied_to_rows(_edge_rows(data)),
        edge_time=_elapsed(data) / encoding.time_unit if encoding.time_unit else None,
    )


def _without_unread(data: Dataset, reads: Reads) -> Dataset:
    if reads.ids != "all":
        return data
    return dataclasses.replace(data, x={} if isinstance(data, Joined) else None)


def _edge_rows(data: Dataset) -> np.ndarray:
    if data.edge_attr is None:
        return np.zeros((data.graph.num_edges, 0), np.float32)
    return np.column_stack([data.edge_attr]).astype(np.float32, copy=False)


def _elapsed(data: Dataset) -> np.ndarray:
    """From the first, since a float64 cannot hold every nanosecond since 1970."""
    times = np.asarray(data.edge_time)
    return (times - np.nanmin(times)).astype(np.float64)


def _of_type(data: Joined, name: str) -> Dataset:
    """Its vertices alone."""
    alone = Dataset(Graph([], [], len(data.types[name])), data.x.get(name), ids=data.ids[name])
    if name == data.target_type and data.level == "node":
        alone.train, alone.val, alone.test = data.train, data.val, data.test
    return alone


def _by_type(data: Joined, encoding: Encoding, reads: Reads) -> Dataset:
    x, notes = {}, list(data.notes)
    for name in data.types:
        try:
            part = encoding.types[name].applied(_of_type(data, name))
        except DataError as error:
            raise DataError(f"For the type {name!r}: {error}") from None
        x[name] = part.x
        notes += [f"{name}: {note}" for note in part.notes]
    return dataclasses.replace(data, x=x if reads.by_type else _stacked(x, reads), notes=notes)


def _stacked(x: dict[str, Any], reads: Reads) -> Any:
    """One table, in which each type has columns of its own, and one more that marks it."""
    marks = 0 if reads.ids == "all" else 1
    blocks = [
        scipy.sparse.hstack([scipy.sparse.csr_matrix(rows), np.ones((rows.shape[0], marks))])
        for rows in x.values()
    ]
    table = scipy.sparse.block_diag(blocks, "csr", np.float32)
    table.eliminate_zeros()
    return table if any(map(is_sparse, x.values())) else table.toarray()
