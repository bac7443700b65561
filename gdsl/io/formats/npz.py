"""Graphs in `.npz` and MATLAB files. In an adjacency matrix, the row is the source."""

from __future__ import annotations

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
from gdsl.io.formats.arrays import add_split, checked_features, from_adjacency, npy_view, read_npy
from gdsl.io.ids import as_ids
from gdsl.io.options import Options
from gdsl.io.sources import Folder, Source, is_mat, open_archive
from gdsl.io.sparse_parts import matrix_from, storable

_FEATURES = ("x", "attr", "attr_matrix", "features", "node_features", "feat", "node_feat")
_LABELS = ("y", "labels", "label", "node_labels", "node_label", "target")
_ADJACENCY = ("adj", "adj_matrix", "adjacency", "a", "")
_IN_MATLAB = (
    ("attributes", "attrb", "feature", "fea"),
    ("group", "groups", "gnd", "class"),
    ("network", "net", "graph"),
)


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
        return key in self.files and npy_view(self.files[str(key)]) is not None

    def __getitem__(self, key: str) -> np.ndarray:
        self.used.add(key)
        return read_npy(self.files[key])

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


def is_array(source: Source) -> bool:
    return source.content.startswith(b"\x93NUMPY") or source.name.lower().endswith(".npz")


def read_array(source: Source) -> Any:
    """An `.npy` file, or an `.npz` file that holds one array or one sparse matrix."""
    if (folder := open_archive(source)) is None:
        array = read_npy(source)
    elif (array := (arrays := _Arrays(folder)).first("")) is None:
        if len(arrays) != 1:
            raise DataError(f"{source.label} holds {', '.join(arrays)}, where one array is needed.")
        array = arrays[next(iter(arrays))]
    if not array.ndim or not array.shape[0]:
        raise DataError(f"{source.label} has shape {array.shape}, but needs a row for each id.")
    return array


def _only_square(arrays: _Arrays, label: str) -> Any:
    """MATLAB's variables have any names, but the adjacency is the square one."""
    names = {re.sub("_(data|indices|indptr|shape|format)$", "", key) for key in arrays}
    used, found = set(arrays.used), {}
    for name in sorted(names - {key.rpartition("_")[0] or key for key in used} - used):
        matrix = arrays.first(name)
        if np.ndim(matrix) == 2 and matrix.shape[0] == matrix.shape[1]:
            found[name] = matrix
    arrays.used = used
    if len(found) > 1:
        raise DataError(
            f"In {label}, the graph may be {' or '.join(found)}. Save it under the name A."
        )
    return arrays.first(*found)


def read(folder: Folder, source: Source, options: Options) -> Dataset:
    arrays, label, is_matlab = _Arrays(folder), source.label, is_mat(source)
    names = [_FEATURES, _LABELS, _ADJACENCY]
    if is_matlab:
        names = [usual + more for usual, more in zip(names, _IN_MATLAB)]
    x, y = arrays.first(*names[0]), arrays.first(*names[1])
    if scipy.sparse.issparse(y):
        source.limit.check(8 * math.prod(y.shape), f"The labels in {label} have shape {y.shape},")
        y = y.toarray()
    adjacency = arrays.first(*names[2])
    if adjacency is None and is_matlab and not {"edges", "edge_index", "src"} & arrays.keys():
        adjacency = _only_square(arrays, label)
    if adjacency is not None:
        if adjacency.ndim != 2 or adjacency.dtype.kind not in "fiub":
            raise DataError(f"The adjacency in {label} is not a matrix of numbers.")
        source.limit.check_vertices(max(adjacency.shape), f"{label} has {adjacency.shape},")
        data = from_adjacency(scipy.sparse.coo_matrix(storable(adjacency)), label)
        if (data.edge_attr == 1).all():
            data.edge_attr, data.edge_feature_names = None, ()
    else:
        data = _from_edges(arrays, source, next((a for a in (x, y) if np.ndim(a)), None))
    data.name, data.format = source.stem, "MATLAB" if is_matlab else "npz"
    count = data.graph.num_src
    if x is not None:
        data.x = checked_features(x, f"the features in {label}", count, "vertices")
        columns = arrays.texts("attr_names", "feature_names") or ()
        data.feature_names = tuple(columns) if len(columns) == data.num_features else ()
    if y is not None:
        if y.shape[:1] != (count,):
            raise DataError(f"The labels in {label} have shape {y.shape}, for {count:,} vertices.")
        labels.from_array(y, label, options, arrays.texts("class_names")).give_to(data)
    if (ids := arrays.texts("node_names", "ids")) is not None:
        if len(set(ids)) == len(ids) == count:
            data.ids = as_ids(ids, options.text_ids)
        else:
            data.notes.append("The vertices' names are not one each, so their numbers are the ids.")
    add_split(data, arrays, label, options.has_old_schema)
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
