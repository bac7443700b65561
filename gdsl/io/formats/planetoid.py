"""The Planetoid format of Yang, Cohen and Salakhutdinov (2016): eight files `ind.NAME.PART`.

`allx` and `ally` describe the first vertices, of which the first `len(y)` are for training and
the next 500 for validation. Row i of `tx` and `ty` is the vertex on line i of `test.index`.
"""

from __future__ import annotations

import itertools
import re
from pathlib import Path

import numpy as np
import scipy.sparse

from gdsl.errors import DataError
from gdsl.graph.graph import Graph
from gdsl.io.dataset import UNLABELLED, Dataset
from gdsl.io.pickles import read_pickle
from gdsl.io.sources import open_file
from gdsl.io.sparse_parts import storable

# The eighth part, `x`, repeats the first rows of `allx`.
PARTS = ("y", "tx", "ty", "allx", "ally", "graph", "test.index")
_VALIDATION_SIZE = 500


def names_in(folder: Path) -> list[str]:
    """The data sets of which `folder` holds at least one file."""
    return sorted({name for path in folder.glob("ind.*") if (name := name_of(path))})


def name_of(file: Path) -> str | None:
    match = re.fullmatch(rf"ind\.(.+)\.(x|{'|'.join(PARTS)})", file.name)
    return match[1] if match else None


def read(folder: Path, name: str) -> Dataset:
    paths = {part: folder / f"ind.{name}.{part}" for part in PARTS}
    if missing := [path.name for path in paths.values() if not path.is_file()]:
        raise DataError(f"{folder} holds a part of {name}, but lacks {', '.join(missing)}.")
    allx, tx = _features(paths["allx"]), _features(paths["tx"])
    y, ally, ty = _one_hot(paths["y"]), _one_hot(paths["ally"]), _one_hot(paths["ty"])
    graph = _graph(paths["graph"])
    known, count = allx.shape[0], graph.num_nodes

    def agree(what: str, first: str, size: int, second: str, other: int) -> None:
        if size != other:
            raise DataError(
                f"{paths[first]} has {size} {what}, but {paths[second].name} has {other}."
            )

    agree("columns", "tx", tx.shape[1], "allx", allx.shape[1])
    agree("columns", "ty", ty.shape[1], "ally", ally.shape[1])
    agree("rows", "ally", len(ally), "allx", known)
    agree("rows", "ty", len(ty), "tx", tx.shape[0])
    if not np.array_equal(y, ally[: len(y)]):
        raise DataError(f"{paths['y']} is not the first rows of {paths['ally'].name}.")
    if known > count:
        raise DataError(f"{paths['allx']} has {known} rows, but the graph has {count} vertices.")
    test = _test_ids(paths["test.index"], range(known, count))
    agree("rows", "test.index", len(test), "tx", tx.shape[0])

    # Citeseer skips some ids among its test vertices. They get no features and no label.
    vertex_of_row = np.concatenate([np.arange(known), test])
    entries, one_hot = scipy.sparse.vstack([allx, tx]).tocoo(), np.concatenate([ally, ty])
    x = scipy.sparse.csr_matrix(
        (entries.data, (vertex_of_row[entries.row], entries.col)), (count, allx.shape[1])
    )
    labels = np.full(count, UNLABELLED, dtype=np.int64)
    labels[vertex_of_row] = np.where(one_hot.any(1), one_hot.argmax(1), UNLABELLED)
    train, val = np.arange(len(y)), np.arange(len(y), min(len(y) + _VALIDATION_SIZE, known))
    data = Dataset(graph, _row_normalised(x), labels, None, train, val, np.sort(test), name)
    edges = "each pair of neighbours once in each direction, without self-loops"
    data.format, data.notes = "Planetoid", [f"Edges are {edges}. Rows of features sum to 1."]
    return data


def _row_normalised(x: scipy.sparse.csr_matrix) -> scipy.sparse.csr_matrix:
    x = x.astype(np.float64)
    x.eliminate_zeros()
    x.data /= np.repeat(np.asarray(abs(x).sum(1)).ravel(), np.diff(x.indptr))
    return x.astype(np.float32)


def _features(path: Path) -> scipy.sparse.csr_matrix:
    matrix = read_pickle(path)
    is_array = isinstance(matrix, np.ndarray) or scipy.sparse.issparse(matrix)
    if not is_array or matrix.ndim != 2 or matrix.dtype.kind not in "fiub":
        raise DataError(f"{path} does not hold a matrix of features.")
    matrix = scipy.sparse.csr_matrix(storable(matrix), dtype=np.float64)
    if not np.isfinite(matrix.data).all():
        raise DataError(f"{path} holds a feature that is NaN or infinite.")
    return matrix


def _one_hot(path: Path) -> np.ndarray:
    rows = read_pickle(path)
    if not isinstance(rows, np.ndarray) or rows.ndim != 2 or rows.dtype.kind not in "fiub":
        raise DataError(f"{path} does not hold a matrix of labels.")
    wrong = ~np.isin(rows, (0, 1)).all(1) | (rows.sum(1) > 1) | (rows.shape[1] == 0)
    if wrong.any():
        raise DataError(f"Row {wrong.argmax()} of {path} is not a one-hot label.")
    return rows


def _graph(path: Path) -> Graph:
    """Each pair of neighbours once in each direction, without self-loops, as the sets are cited."""
    lists = read_pickle(path)
    if not isinstance(lists, dict) or not all(isinstance(x, list) for x in lists.values()):
        raise DataError(f"{path} does not hold a list of neighbours for each vertex.")
    count = len(lists)
    if sum(map(len, lists.values())) > path.stat().st_size:
        raise DataError(f"{path} gives many vertices one and the same list of neighbours.")
    for vertex in itertools.chain(lists, *lists.values()):
        if type(vertex) is not int or not 0 <= vertex < count:
            shown = vertex if type(vertex) is int and abs(vertex) < 2**64 else "that is no id"
            raise DataError(f"{path} lists {count} vertices, from 0, but names vertex {shown}.")
    src = np.repeat(np.fromiter(lists, np.int64), [len(x) for x in lists.values()])
    dst = np.fromiter(itertools.chain(*lists.values()), np.int64)
    pairs = np.unique(np.concatenate([src * count + dst, dst * count + src]))
    src, dst = np.divmod(pairs, max(count, 1))
    return Graph(src[src != dst], dst[src != dst], count)


def _test_ids(path: Path, allowed: range) -> np.ndarray:
    text = open_file(path).as_utf8()[0].decode()
    line_of: dict[int, int] = {}
    for number, line in enumerate(map(str.strip, text.splitlines()), 1):
        if not line:
            continue
        where = f"{path}, line {number}"
        if not re.fullmatch(r"[0-9]{1,18}", line):
            raise DataError(f"{where}: {line[:40]!r} is not a vertex id. Write one id on a line.")
        if (vertex := int(line)) not in allowed:
            raise DataError(
                f"{where}: {vertex} is not among the test vertices, "
                f"{allowed.start} to {allowed.stop - 1}."
            )
        if line_of.setdefault(vertex, number) != number:
            raise DataError(f"{where}: vertex {vertex} is already on line {line_of[vertex]}.")
    return np.fromiter(line_of, np.int64)
