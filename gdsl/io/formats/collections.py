"""Folders of headerless tables, in which line i is vertex, edge or graph i: TU and OGB."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from gdsl.errors import DataError
from gdsl.graph.graph import Graph
from gdsl.io.dataset import SPLITS, Dataset
from gdsl.io.options import Options
from gdsl.io.reshaping import group_by_graph, make_undirected
from gdsl.io.sources import Folder, Source
from gdsl.io.tables.features import read_features
from gdsl.io.tables.numbers import read_integers
from gdsl.io.tables.table import Table, read_table
from gdsl.io.tables.targets import read_labels


class _Parts:
    def __init__(self, folder: Folder, options: Options, pattern: Callable[[str], str]) -> None:
        self.folder, self.options, self.pattern = folder, options, pattern
        self.used: set[str] = set()

    def read(self, source: Source, keep_blank_rows: bool = False) -> Table:
        self.used.add(source.label)
        text = self.options.text("edges", header=False)
        return read_table(source, text, keep_blank_rows=keep_blank_rows)

    def integers(self, part: str, width: int) -> tuple[Table, list[np.ndarray]]:
        table = self.read(self.folder.need(self.pattern(part), f"its {part} file"))
        if len(columns := table.unused()) != width:
            raise DataError(f"{table.label} needs {width} columns, but has {len(columns)}.")
        return table, [read_integers(table, j) for j in columns]

    def rows(self, part: str, count: int, of: str, name: str) -> Table | None:
        """An optional file with a row for each of `count` things."""
        if (source := self.folder.find(self.pattern(part))) is None:
            return None
        # `,,` is a row of labels that are all unknown, unless there are rows enough without it.
        if len(table := self.read(source)) != count:
            table = self.read(source, keep_blank_rows=True)
        if len(table.names) > 1 and len(table.names) - 1 not in table.unused():
            del table.names[-1], table.columns[-1]
        if len(table) != count:
            raise DataError(f"{table.label} has {len(table):,} rows, but there are {count:,} {of}.")
        several = len(table.names) > 1
        table.names = [f"{name} {j + 1}" if several else name for j in range(len(table.names))]
        return table

    def add_features(self, data: Dataset, of_edges: bool, parts: dict[str, str]) -> None:
        """`parts` names the columns of each file. Those called labels are one-hot encoded."""
        count = data.graph.num_edges if of_edges else data.graph.num_nodes
        key = "edge_features" if of_edges else "features"
        found = []
        for part, name in parts.items():
            if (table := self.rows(part, count, "edges" if of_edges else "vertices", name)) is None:
                continue
            schema = self.options.schema.get(key)
            schema = schema and [spec for spec in schema if spec["name"].startswith(name)]
            self.options.found_in(table.find)
            columns = range(len(table.names))
            found.append(
                read_features(table, columns, self.options, schema, categorical="label" in name)
            )
        blocks = [each.matrix for each in found if each.matrix is not None]
        matrix = np.hstack(blocks) if blocks else None
        names = tuple(name for each in found for name in each.names)
        data.schema[key] = [spec for each in found for spec in each.schema]
        data.notes += [note for each in found for note in each.notes]
        if of_edges:
            data.edge_attr, data.edge_feature_names = matrix, names
        else:
            data.x, data.feature_names = matrix, names

    def add_labels(self, data: Dataset, part: str, usual: str | None) -> bool:
        count = len(data.graph_names) if data.level == "graph" else data.graph.num_nodes
        table = self.rows(part, count, "graphs" if data.level == "graph" else "vertices", "target")
        if table is not None:
            read_labels(table, range(len(table.names)), self.options, usual).give_to(data)
        return table is not None

    def note_unread(self, data: Dataset, pattern: str) -> None:
        unread = [file for file in self.folder.matching(pattern) if file.label not in self.used]
        if unread:
            data.notes.append(f"Left out {', '.join(file.name for file in unread)}.")


def _refuse_outside(table: Table, column: int, values: np.ndarray, low: int, high: Any) -> None:
    if (wrong := (values < low) | (values > high)).any():
        row = int(wrong.argmax())
        most = np.broadcast_to(np.asarray(high), values.shape)[row]
        raise table.fault(row, column, f"but it must be from {low} to {most}.")


def read_tu(folder: Folder, adjacency: Source, options: Options) -> Dataset:
    """Vertices and graphs count from 1, and vertices across all graphs."""
    name = adjacency.name[: -len("_A.txt")]
    parts = _Parts(folder, options, lambda part: re.escape(f"{name}_{part}.txt".lower()))
    indicator, (graph_of,) = parts.integers("graph_indicator", 1)
    edges, ends = parts.integers("A", 2)
    count = len(graph_of)
    for j, end in enumerate(ends):
        _refuse_outside(edges, j, end, 1, count)
    adjacency.limit.check(64 * int(graph_of.max()), f"{indicator.label} names a graph")
    _refuse_outside(indicator, 0, graph_of, 1, graph_of.max())
    data = Dataset(Graph(ends[0] - 1, ends[1] - 1, count), name=name, level="graph", format="TU")
    data.ids, data.graph_names = np.arange(1, count + 1), np.arange(1, graph_of.max() + 1)
    parts.add_features(data, False, {"node_attributes": "attribute", "node_labels": "label"})
    parts.add_features(
        data, True, {"edge_attributes": "edge attribute", "edge_labels": "edge label"}
    )
    if not parts.add_labels(data, "graph_labels", "classes"):
        parts.add_labels(data, "graph_attributes", "regression")
    group_by_graph(data, graph_of - 1, edges.where)
    parts.note_unread(data, re.escape(name.lower()) + r"_[^/]*\.txt")
    return data


def read_ogb(folder: Folder, name: str, options: Options) -> Dataset:
    """Vertices count from 0 within each graph."""
    parts = _Parts(folder, options, lambda part: re.escape(f"{part}.csv"))
    node_table, (sizes,) = parts.integers("num-node-list", 1)
    edge_table, (lengths,) = parts.integers("num-edge-list", 1)
    edges, ends = parts.integers("edge", 2)
    limit = folder.need(parts.pattern("edge"), "its edge file").limit
    claimed = sum(map(abs, sizes.tolist()))
    limit.check_vertices(claimed, f"{node_table.label} claims {claimed:,} vertices,")
    _refuse_outside(node_table, 0, sizes, 0, sizes.max())
    _refuse_outside(edge_table, 0, lengths, 0, len(edges))
    if len(sizes) != len(lengths) or lengths.sum() != len(edges):
        raise DataError(
            f"{edge_table.label} counts {lengths.sum():,} edges in {len(lengths):,} graphs, but "
            f"there are {len(edges):,} in {len(sizes):,}."
        )
    for j, end in enumerate(ends):
        _refuse_outside(edges, j, end, 0, np.repeat(sizes, lengths) - 1)
    shifts = np.repeat(np.cumsum(sizes) - sizes, lengths)
    data = Dataset(Graph(ends[0] + shifts, ends[1] + shifts, sizes.sum()), name=name, format="OGB")
    parts.add_features(data, False, {"node-feat": "feature"})
    parts.add_features(data, True, {"edge-feat": "edge feature"})
    if len(sizes) > 1:
        data.graph_names = np.arange(len(sizes))
        data.level = "graph" if folder.find(parts.pattern("node-label")) is None else "node"
        group_by_graph(data, np.repeat(data.graph_names, sizes))
        make_undirected(data)  # OGB lists a molecule's bonds once
    elif not options.undirected:
        data.notes.append(
            "The files do not say whether edges have a direction. For a set that OGB calls "
            "undirected, such as ogbn-products or ogbn-proteins, pass --undirected."
        )
    if parts.add_labels(data, f"{data.level}-label", None):
        for part, file in zip(SPLITS, ("train", "valid", "test")):
            if source := folder.find(rf"split/[^/]+/{file}\.csv"):
                members = read_integers(table := parts.read(source), 0)
                _refuse_outside(table, 0, members, 0, len(data.y) - 1)
                setattr(data, part, np.sort(members))
    parts.note_unread(data, r"(raw|split)/.*")
    return data
