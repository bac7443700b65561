"""Adjacency matrices in Matrix Market and `.npz` files. In a file, the row is the source."""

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
from gdsl.io.formats.arrays import add_split, checked_features
from gdsl.io.ids import as_ids
from gdsl.io.options import Options
from gdsl.io.sources import Folder, Source
from gdsl.io.tables.decoding import as_utf8, line_at

_BYTES_PER_VERTEX = 16
_REAL = rb"[-+]?(?:\d++\.?\d*+|\.\d++)(?:[eE][-+]?\d++)?"
_VALUES = {"pattern": b"", "integer": rb"[-+]?\d++(?:\.0*+)?", "real": _REAL, "double": _REAL}


def is_matrix_market(source: Source) -> bool:
    head = source.content[:256].replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe \t\r\n").lower()
    return bool(re.match(rb"%+ ?matrixmarket", head)) or source.name.lower().endswith(".mtx")


def read_matrix_market(source: Source, options: Options) -> Dataset:
    label, content = source.label, as_utf8(source, options.text("edges").encoding)[0]
    banner = rb"(?i)\s*%+ ?matrixmarket\s+matrix\s+(coordinate|array)\s+(\w+)\s+([\w-]+)[^\n]*\n"
    if not (head := re.match(banner, content)):
        raise DataError(f"{label} must start like `%%MatrixMarket matrix coordinate real general`.")
    form, field, symmetry = (word.decode().lower() for word in head.groups())
    if field not in _VALUES:
        raise DataError(f"{label} holds {field} numbers, which cannot be the weights of edges.")
    sparse = form == "coordinate"
    above = re.compile(rb"(?:[ \t\r]*+(?:%[^\n]*+)?\n)*+").match(content, head.end())
    at = above.end() if above else head.end()
    sizes = re.compile(rb"[ \t]*(\d{1,30})" * (2 + sparse) + rb"\s*?(\n|\Z)").match(content, at)
    if not sizes or len(sizes[0].split()) != 2 + sparse:
        raise DataError(f"{label}, line {line_at(content, at)} does not give the matrix's size.")
    rows, columns, *stored = map(int, sizes[0].split())
    claim = f"{label}, line {line_at(content, at)} claims"
    source.limit.check(_BYTES_PER_VERTEX * max(rows, columns), f"{claim} {rows:,} by {columns:,},")
    if (entries := stored[0] if sparse else rows * columns // 2 - rows) > len(content):
        raise DataError(f"{claim} {entries:,} entries, more than {len(content):,} bytes can hold.")
    if symmetry != "general" and rows != columns:
        raise DataError(f"{claim} a {symmetry} matrix that is not square.")

    # SciPy ignores the rest of a line after a number, so that it would read `2,5` as 2.
    cells = [rb"\d++"] * (2 * sparse) + [_VALUES[field]] * (field != "pattern")
    lines = rb"(?:[ \t]*+(?:%b[ \t]*+|%%[^\n]*+)?\r?(?:\n|\Z))*+" % rb"[ \t]++".join(cells)
    sound = re.compile(lines).match(content, sizes.end())
    if sound and sound.end() < len(content):
        text = content[sound.end() :][:60].partition(b"\n")[0].decode(errors="replace").strip()
        raise DataError(
            f"{label}, line {line_at(content, sound.end())}: {text!r} is not an entry of a "
            f"{field} matrix, which has {len(cells)} plain numbers."
        )
    body = content[sizes.end() :].replace(b"+", b"")
    body = re.sub(rb"%[^\n]*", b"", body) if b"%" in body else body
    top = f"%%MatrixMarket matrix {form} {field} {symmetry}\n"
    top += "%\n" * (line_at(content, at) - 2) + " ".join(map(str, (rows, columns, *stored))) + "\n"
    from scipy.io import mmread  # which takes a while to load

    try:
        matrix = mmread(io.BytesIO(top.encode() + body + b"\n"))
    except (ValueError, OverflowError) as error:
        raise DataError(f"{label}, {str(error)[:1].lower()}{str(error)[1:]}") from None
    data = _from_matrix(scipy.sparse.coo_matrix(matrix), label, weighted=field != "pattern")
    data.name, data.format = source.stem, "Matrix Market"
    data.ids = np.arange(1, rows + 1) if rows == columns else None
    data.notes.append(f"{label}: {form} {field} {symmetry}. An edge runs from a row to a column.")
    return data


def _from_matrix(matrix: Any, what: str, weighted: bool = True) -> Dataset:
    graph, weights = Graph.from_scipy(matrix, rows="src")
    data = Dataset(graph)
    if weighted:
        data.edge_attr = checked_features(weights, f"the weights in {what}", len(weights), "edges")
        data.edge_feature_names = ("weight",)
    return data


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
        return key in self.files and not self._header(str(key))[1].hasobject

    def _header(self, key: str) -> tuple[tuple[int, ...], np.dtype[Any]]:
        source = self.files[key]
        stream = io.BytesIO(source.content)
        try:
            first = np.lib.format.read_magic(stream) == (1, 0)
            read = (
                np.lib.format.read_array_header_1_0
                if first
                else np.lib.format.read_array_header_2_0
            )
            shape, _, dtype = read(stream)
        except Exception as error:  # a damaged header can raise anything
            raise DataError(f"{source.label} is not a NumPy array: {error}") from None
        size = math.prod(shape) * max(dtype.itemsize, 1)
        if not dtype.hasobject and not 0 <= size <= len(source.content) - stream.tell():
            raise DataError(
                f"{source.label} claims the shape {shape}, which its bytes cannot hold."
            )
        return shape, dtype

    def __getitem__(self, key: str) -> np.ndarray:
        if self._header(key)[1].hasobject:
            raise DataError(
                f"{self.files[key].label} is pickled, and only plain arrays are loaded."
            )
        self.used.add(key)
        return np.load(io.BytesIO(self.files[key].content), allow_pickle=False)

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
        return None if key is None else [x.strip() for x in self[key].astype(str).ravel().tolist()]

    def _sparse(self, prefix: str) -> Any:
        source = self.files.get(f"{prefix}indptr") or self.files[f"{prefix}row"]
        try:
            shape = tuple(map(int, self[f"{prefix}shape"]))
            source.limit.check(_BYTES_PER_VERTEX * max(shape), f"{source.label} has shape {shape},")
            form = (self.texts(f"{prefix}format") or ["csr"])[0]
            values = self[f"{prefix}data"]
            if f"{prefix}row" in self.files:
                places = self[f"{prefix}row"], self[f"{prefix}col"]
                return scipy.sparse.coo_matrix((values, places), shape)
            make = {"csr": scipy.sparse.csr_matrix, "csc": scipy.sparse.csc_matrix}[form]
            matrix = make((values, self[f"{prefix}indices"], self[f"{prefix}indptr"]), shape)
            matrix.check_format(full_check=True)
            return matrix
        except DataError:
            raise
        except (KeyError, ValueError, TypeError, OverflowError) as error:
            raise DataError(
                f"{source.label} is not part of a CSR, CSC or COO matrix: {error}"
            ) from None


def read_npz(folder: Folder, source: Source, options: Options) -> Dataset:
    arrays, label = _Arrays(folder), source.label
    x = arrays.first("x", "attr", "attr_matrix", "features", "node_features", "feat", "node_feat")
    y = arrays.first("y", "labels", "label", "node_labels", "node_label", "target")
    y = y.toarray() if scipy.sparse.issparse(y) else y
    adjacency = arrays.first("adj", "adj_matrix", "adjacency", "a", "")
    if adjacency is not None:
        if adjacency.ndim != 2 or adjacency.dtype.kind not in "fiub":
            raise DataError(f"The adjacency in {label} is not a matrix of numbers.")
        data = _from_matrix(scipy.sparse.coo_matrix(adjacency), label)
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
        if pairs.ndim != 2 or 2 not in pairs.shape:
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
    count = arrays["num_nodes"].reshape(-1)[0] if "num_nodes" in arrays else None
    try:
        graph = Graph(
            ends[0], ends[1], rows.shape[0] if count is None and rows is not None else count
        )
    except (DataError, TypeError) as error:
        raise DataError(f"{source.label}: {error}") from None
    claim = f"{source.label} has {graph.num_nodes:,} vertices,"
    source.limit.check(_BYTES_PER_VERTEX * graph.num_nodes, claim)
    data = Dataset(graph)
    if (values := arrays.first("edge_attr", "edge_weight", "edge_feat", "weight")) is not None:
        what = f"the edge features in {source.label}"
        data.edge_attr = checked_features(values, what, graph.num_edges, "edges")
    return data
