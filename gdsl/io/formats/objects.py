"""NetworkX graphs and PyG's `Data`. Neither library is imported."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.sparse

from gdsl.errors import DataError, DataTypeError
from gdsl.graph.batching import batch
from gdsl.graph.graph import Graph
from gdsl.graph.host_views import as_array
from gdsl.io import labels
from gdsl.io.dataset import Dataset
from gdsl.io.formats.arrays import SPLIT_KEYS, add_split, checked_features
from gdsl.io.ids import shown
from gdsl.io.options import Options
from gdsl.io.reshaping import group_by_graph
from gdsl.io.tables import words


def read(given: Any, options: Options) -> Dataset:
    if _is_from(given, "networkx", "Graph"):
        return from_networkx(given, options)
    if _is_from(given, "torch_geometric", "Batch"):
        given = given.to_data_list()
    elif _is_from(given, "torch_geometric", "Dataset"):
        given = list(given)
    graphs = given if isinstance(given, list | tuple) else [given]
    if not graphs or not all(_is_from(each, "torch_geometric", "Data") for each in graphs):
        raise DataTypeError(
            f"A data set is given by its name or path, not {repr(given)[:60]}. A NetworkX graph, "
            "a PyG `Data` or a list of `Data` also serves."
        )
    return _from_pyg(graphs, options)


def _is_from(value: Any, package: str, name: str) -> bool:
    return any(c.__name__ == name and c.__module__.startswith(package) for c in type(value).__mro__)


def _array(tensor: Any) -> Any:
    if not hasattr(tensor, "detach"):
        return np.asarray(tensor)
    tensor = tensor.detach().cpu()
    if "sparse" in str(tensor.layout):
        entries = tensor.to_sparse_coo().coalesce()
        parts = _array(entries.values()), tuple(_array(entries.indices()))
        return scipy.sparse.coo_matrix(parts, tuple(tensor.shape))
    return as_array(tensor.float() if "bfloat" in str(tensor.dtype) else tensor, "a tensor")


def _from_pyg(graphs: Sequence[Any], options: Options) -> Dataset:
    keys = set(graphs[0].keys())
    if any(set(each.keys()) != keys for each in graphs):
        raise DataError("The `Data` objects do not all have the same attributes.")
    used = {"edge_index", "num_nodes"}

    def joined(*names: str) -> Any:
        if (name := next((name for name in names if name in keys), None)) is None:
            return None
        used.add(name)
        parts = [_array(each[name]) for each in graphs]
        try:
            if scipy.sparse.issparse(parts[0]):
                return scipy.sparse.vstack(parts)
            return np.concatenate([np.atleast_1d(part) for part in parts])
        except ValueError as error:
            raise DataError(f"The graphs' `{name}` do not fit together: {error}") from None

    parts = [_pyg_graph(each) for each in graphs]
    union = batch(parts)
    data = Dataset(union.graph, name="Data", format="PyG")
    count, edges = data.graph.num_nodes, data.graph.num_edges
    if (x := joined("x")) is not None:
        data.x = checked_features(x, "`x`", count, "vertices")
    if (values := joined("edge_attr", "edge_weight")) is not None:
        data.edge_attr = checked_features(values, "`edge_attr`", edges, "edges")
    if (kinds := joined("edge_type")) is not None:
        if kinds.shape != (edges,) or kinds.dtype.kind not in "iu" or kinds.min(initial=0) < 0:
            raise DataError(f"`edge_type` must hold a number from 0 for each of {edges} edges.")
        data.edge_type = kinds.astype(np.int64)
        data.relation_names = tuple(map(str, range(kinds.max(initial=-1) + 1)))
    y = joined("y")
    if len(graphs) > 1 or (y is not None and len(y) == 1 != count):
        data.graph_names = np.arange(len(graphs))
        data.level = "graph" if y is None or len(y) == len(graphs) else "node"
        group_by_graph(data, union.graph_ids)
    if y is not None:
        if data.level == "node" and len(y) != count:
            raise DataError(f"`y` has {len(y)} rows, for {count} vertices in {len(graphs)} graphs.")
        labels.from_array(y, "`y`", options).give_to(data)
    if data.level == "node":
        names = {name for each in SPLIT_KEYS.values() for name in each} & keys
        masks = {name: joined(name) for name in names if len(graphs) == 1 or "mask" in name}
        add_split(data, masks, "the Data", options.has_old_schema)
    if unused := sorted(keys - used - {"adj_t"}):
        data.notes.append(f"Left out {', '.join(unused)}.")
    return data


def _pyg_graph(given: Any) -> Graph:
    if given.edge_index is None and "adj_t" in given:
        if not scipy.sparse.issparse(matrix := _array(given.adj_t)):
            raise DataTypeError("`adj_t` must be a sparse `torch.Tensor`.")
        if (matrix.data != 1).any():
            raise DataError("`adj_t` holds weights. Give `edge_index` and `edge_weight` instead.")
        return Graph.from_scipy(matrix, rows="dst")[0]
    if given.edge_index is None or (ends := _array(given.edge_index)).shape[:-1] != (2,):
        raise DataError("The `Data` needs an `edge_index` of shape (2, edges).")
    return Graph(ends[0], ends[1], given.num_nodes)


def from_networkx(graph: Any, options: Options) -> Dataset:
    """Vertices keep NetworkX's order. An undirected edge is listed in both directions."""
    nodes = list(graph)
    place = {node: k for k, node in enumerate(nodes)}
    edges = list(graph.edges(data=True))
    if not graph.is_directed():
        edges += [(dst, src, values) for src, dst, values in edges if src != dst]
    src, dst = ([place[edge[end]] for edge in edges] for end in (0, 1))
    data = Dataset(Graph(src, dst, len(nodes)), name=graph.name or "graph", format="NetworkX")
    whole = all(isinstance(node, numbers.Integral) and abs(int(node)) < 2**63 for node in nodes)
    data.ids = np.array(nodes, np.int64) if whole else np.array(list(map(str, nodes)), object)
    if len(set(data.ids.tolist())) < len(nodes):
        raise DataError("Two of the graph's nodes print the same, as 1 and '1' do. Relabel them.")
    rows = [graph.nodes[node] for node in nodes]
    keys = list(dict.fromkeys(key for row in rows for key in row))
    options.found_in(lambda name: name if name in keys else None)
    for name in options.label_column:
        if name not in keys:
            raise DataError(f"No node has the attribute {name!r}. They have {keys}.")
    named = [k for k in keys if words.plain(str(k)) in words.LABELS]
    if not options.has_old_schema:
        named = [k for k in named if not _is_no_label(k, rows)]
    targets = options.label_column or named[:1]
    if targets:
        _add_labels(data, rows, list(targets), options)
    features = [key for key in keys if key not in targets]
    data.x, data.feature_names = _attributes(data, rows, features, nodes, "features", options)
    rows = [edge[2] for edge in edges]
    keys = list(dict.fromkeys(key for row in rows for key in row))
    options.found_in(lambda name: name if name in keys else None)
    data.edge_attr, data.edge_feature_names = _attributes(
        data, rows, keys, [edge[:2] for edge in edges], "edge_features", options
    )
    return data


def _is_no_label(key: Any, rows: list[Any]) -> bool:
    """A `label` may be the name to display, and a `y` beside an `x` a position."""
    values = [row[key] for row in rows if key in row]
    if all(isinstance(value, str) for value in values):
        return labels.are_names(len(set(values)), len(values))
    is_place = (isinstance(row.get(axis), float) for row in rows for axis in "xy")
    return key == "y" and all(is_place) and any(value % 1 for value in values)


def _add_labels(data: Dataset, rows: list[Any], keys: list[str], options: Options) -> None:
    values = [[row.get(key) for key in keys] for row in rows]
    known = np.flatnonzero([all(x is not None for x in row) for row in values])
    try:
        y = np.array([np.concatenate([np.ravel(x) for x in values[k]]) for k in known])
    except ValueError:
        raise DataError(f"The attribute {keys[0]!r} differs in length between nodes.") from None
    y = y.ravel() if y.shape[1:] == (1,) else y
    names = keys if len(keys) > 1 else None
    labels.from_array(y, f"the attribute {keys[0]!r}", options, names).give_to(
        data, known, len(rows)
    )
    data.notes.append(f"Labels come from {', '.join(keys)}, as {data.label_type}.")


def _attributes(
    data: Dataset, rows: list[Any], keys: list[Any], owners: list[Any], role: str, options: Options
) -> tuple[Any, tuple[str, ...]]:
    """Numeric attributes as columns, in the order of their names."""
    blocks, names = [], []
    for key in sorted(keys, key=str):
        given = [row.get(key) for row in rows]
        sample = np.asarray(next((value for value in given if value is not None), ""))
        if sample.dtype.kind not in "fiub" or key in options.ignore:
            data.notes.append(f"Left out the attribute {key!r}.")
            continue
        block = np.zeros((len(rows), sample.size))
        # Most models read no edge features.
        fills = options.fill == "zero" or options.auto or role == "edge_features"
        if fills and (gaps := sum(value is None for value in given)):
            data.notes.append(f"Filled in {gaps:,} values of the attribute {key!r} with 0.")
        for k, value in enumerate(given):
            if value is None and fills:
                continue
            value = np.asarray(value)
            if value.dtype.kind not in "fiub" or value.size != sample.size:
                raise DataError(
                    f"{shown(owners[k])} lacks the {sample.size} numbers that others have as "
                    f"{key!r}. Add them, or pass --fill zero or --ignore {key}."
                )
            block[k] = value.ravel()
        blocks.append(checked_features(block, f"the attribute {key!r}", len(rows), "rows"))
        names += [f"{key} {k}" for k in range(sample.size)] if sample.ndim else [str(key)]
    data.schema[role] = [{"name": name, "kind": "number", "fill": None} for name in names]
    before = [spec["name"] for spec in options.schema.get(role) or ()]
    if before and before != names:
        raise DataError(f"The graph has the features {names}, but the first one had {before}.")
    return np.hstack(blocks) if blocks else None, tuple(names)
