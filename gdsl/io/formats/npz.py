"""Graphs in NumPy's `.npz` files. In an adjacency matrix, the row is the source."""

from __future__ import annotations

import io
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import scipy.sparse

from gdsl.errors import DataError
from gdsl.graph.graph import Graph
from gdsl.io import labels
from gdsl.io.dataset import Dataset
from gdsl.io.formats.arrays import add_split, checked_features, from_adjacency, npy_header
from gdsl.io.ids import as_ids
from gdsl.io.options import Options
from gdsl.io.sources import Folder, Source
from gdsl.io.sparse_parts import matrix_from, storable


class _Arrays(Mapping[str, Any]):
    """The members of an `.npz` file, read when asked for. `adj_matrix.data` is `adj_data`."""

    def __init__(self, folder: Folder) -> None:
        self.files = {
            re.sub(r"(_matrix)?\.(?!npy$)", "_", key).removesuffix(".npy"): source
            for key, source in folder.files.items()
        }
        self.used: set[str] = set()

    def __iter__(self) -> Iterator[str]:
        return iter(self.files)

    def __len__(self) -> int:
        return len(self.files)

    def __contains__(self, key: object) -> bool:
        return key in self.files and self._view(str(key)) is not None

    def _view(self, key: str) -> np.ndarray | None:
        """None for a pickled member."""
        source = self.files[key]
        shape, order, dtype = npy_header(stream := io.BytesIO(source.content), source.label)
        if dtype.hasobject:
            return None
        size, held = math.prod(shape) * dtype.itemsize, len(source.content) - stream.tell()
        if size != held or not dtype.itemsize or min(shape, default=0) < 0:
            raise DataError(
                f"{source.label} claims the shape {shape} of {dtype}, but holds {held:,} bytes."
            )
        # An array without elements may still claim any number of rows.
        source.limit.check(math.prod(max(n, 1) for n in shape), f"{source.label} has {shape},")
        return np.ndarray(shape, dtype, source.content, stream.tell(), order=order)

    def __getitem__(self, key: str) -> np.ndarray:
        if (view := self._view(key)) is None:
            raise DataError(
                f"{self.files[key].label} is pickled, and only plain arrays are loaded."
            )
        self.used.add(key)
        return view.copy("K")

    def first(self, *keys: str) -> Any:
        """The first of these that is there, as an array or as the parts of a sparse matrix."""
        for key in keys:
            prefix = key and f"{key}_"
            if f"{prefix}indptr" in self.files or f"{prefix}row" in self.files:
                return self._sparse(prefix)
            if key in self.files:
                return self[key]
        return None

    def texts(self, *keys: str) -> list[str] | None:
        key = next((key for key in keys if key in self), None)
        if key is None:
            return None
        return [x.strip() for x in labels.as_texts(self[key], self.files[key].label).flat]

    def _sparse(self, prefix: str) -> Any:
        source = self.files.get(f"{prefix}indptr") or self.files[f"{prefix}row"]
        is_coo = f"{prefix}row" in self.files
        form = (self.texts(f"{prefix}format") or ["csr"])[0]
        names = ("shape", "data", *(("row", "col") if is_coo else ("indices", "indptr")))
        try:
            matrix = matrix_from("coo" if is_coo else form, *(self[prefix + x] for x in names))
        except DataError:
            raise
        except (KeyError, ValueError) as error:
            reason = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise DataError(
                f"{source.label} is not part of a CSR, CSC or COO matrix: {reason}."
            ) from None
        source.limit.check_vertices(max(matrix.shape), f"{source.label} has shape {matrix.shape},")
        return matrix


def read(folder: Folder, source: Source, options: Options) -> Dataset:
    arrays, label = _Arrays(folder), source.label
    x = arrays.first("x", "attr", "attr_matrix", "features", "node_features", "feat", "node_feat")
    y = arrays.first("y", "labels", "label", "node_labels", "node_label", "target")
    if scipy.sparse.issparse(y):
        source.limit.check(8 * math.prod(y.shape), f"The labels in {label} have shape {y.shape},")
        y = y.toarray()
    adjacency = arrays.first("adj", "adj_matrix", "adjacency", "a", "")
    if adjacency is not None:
        if adjacency.ndim != 2 or adjacency.dtype.kind not in "fiub":
            raise DataError(f"The adjacency in {label} is not a matrix of numbers.")
        source.limit.check_vertices(max(adjacency.shape), f"{label} has {adjacency.shape},")
        data = from_adjacency(scipy.sparse.coo_matrix(storable(adjacency)), label)
        if (data.edge_attr == 1).all():
            data.edge_attr, data.edge_feature_names = None, ()
    else:
        data = _from_edges(arrays, source, next((a for a in (x, y) if np.ndim(a)), None))
    data.name, data.format, count = source.stem, "npz", data.graph.num_src
    if x is not None:
        data.x = checked_features(x, f"the features in {label}", count, "vertices")
        names = arrays.texts("attr_names", "feature_names") or ()
        data.feature_names = tuple(names) if len(names) == data.num_features else ()
    if y is not None:
        if y.shape[:1] != (count,):
            raise DataError(f"The labels in {label} have shape {y.shape}, for {count:,} vertices.")
        labels.from_array(y, label, options, arrays.texts("class_names")).give_to(data)
    if (ids := arrays.texts("node_names", "ids")) is not None:
        if len(set(ids)) == len(ids) == count:
            data.ids = as_ids(ids, options.text_ids)
        else:
            data.notes.append("The vertices' names are not one each, so their numbers are the ids.")
    add_split(data, arrays, label)
    if unused := sorted(arrays.files.keys() - arrays.used):
        data.notes.append(f"{label}: left out {', '.join(unused)}.")
    return data


def _from_edges(arrays: _Arrays, source: Source, rows: Any) -> Dataset:
    if "src" in arrays and "dst" in arrays:
        ends = [arrays["src"], arrays["dst"]]
    elif (pairs := arrays.first("edge_index", "edges")) is not None:
        if pairs.ndim != 2 or 2 not in pairs.shape or scipy.sparse.issparse(pairs):
            raise DataError(
                f"The edges in {source.label} have shape {pairs.shape}, not (2, edges)."
            )
        by_row = pairs.shape[1] == 2 and (len(pairs) != 2 or "edges" in arrays.used)
        ends = list(pairs.T if by_row else pairs)
    else:
        raise DataError(
            f"{source.label} holds {', '.join(arrays)}, but no graph: edge_index, or src and dst, "
            "or a sparse matrix such as adj_data, adj_indices, adj_indptr and adj_shape."
        )
    count: Any = arrays["num_nodes"].squeeze()[()] if "num_nodes" in arrays else None
    try:
        graph = Graph(
            ends[0], ends[1], rows.shape[0] if count is None and rows is not None else count
        )
    except (DataError, TypeError) as error:
        raise DataError(f"{source.label}: {error}") from None
    source.limit.check_vertices(graph.num_dst, f"{source.label} has {graph.num_dst:,} vertices,")
    data = Dataset(graph)
    if (values := arrays.first("edge_attr", "edge_weight", "edge_feat", "weight")) is not None:
        what = f"the edge features in {source.label}"
        data.edge_attr = checked_features(values, what, graph.num_edges, "edges")
    return data
