"""Edge lists: CSV and its kin, Parquet, SNAP, KONECT, and triples of head, relation and tail."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gdsl.errors import DataError
from gdsl.graph.graph import Graph
from gdsl.io import ids as id_sets
from gdsl.io import vertex_types
from gdsl.io.dataset import Dataset
from gdsl.io.faults import Faults
from gdsl.io.formats import graph_files
from gdsl.io.formats.edge_tables import EdgeTable, combined
from gdsl.io.ids import Keyed
from gdsl.io.joining import Join
from gdsl.io.options import Options
from gdsl.io.reshaping import make_undirected
from gdsl.io.sources import Source
from gdsl.io.tables.arrow import pa, pc
from gdsl.io.tables.numbering import number_ids
from gdsl.io.tables.table import Table, read_table


class EdgeList(NamedTuple):
    data: Dataset
    ends: list[Keyed]  # where each vertex is named
    graphs: Keyed | None = None  # each edge's graph, where ids count within their graph


def table_in(source: Source, name: str, options: Options, **layout: Any) -> Table:
    options = options.narrowed(name)
    if options.adjacency_list:
        src, dst, alone = graph_files.listed_pairs(source, options)
        return _made_table(source.label, "adjacency lists", {"source": src, "target": dst}, [alone])
    return read_table(source, options.text("edges", **layout))


def table_of(data: Dataset, label: str) -> Table:
    """The edges of a graph in another format, such as a matrix, to be one relation of several."""
    if data.x is not None or data.y is not None or data._is_typed or data.node_offsets is not None:
        raise DataError(f"{label} holds more than edges, so it cannot be one relation of a graph.")
    ends = (data.graph.src, data.graph.dst)
    ids = [end if data.ids is None else data.ids[end] for end in ends]
    columns = dict(zip(("source", "target"), ids))
    for k in range(0 if data.edge_attr is None else data.edge_attr.shape[1]):
        name = data.edge_feature_names[k] if data.edge_feature_names else f"feature {k}"
        columns[name] = data.edge_attr[:, k]
    counts = data.graph.num_src, data.graph.num_dst
    declared = [np.arange(count) if data.ids is None else data.ids for count in counts]
    return _made_table(label, data.format, columns, declared)


def _made_table(label: str, form: str, columns: dict[str, Any], declared: list[Any]) -> Table:
    def column(cells: Any) -> Any:
        return pa.chunked_array([pa.array(cells, None if len(cells) else pa.string())])

    table = Table(label, list(columns), list(map(column, columns.values())), True, [form])
    table.declared = {j: column(ids) for j, ids in enumerate(declared) if len(ids)}
    return table


def relation_names(stems: Sequence[str], options: Options) -> list[str]:
    """A relation is named after its file. A new file takes the place of a schema's only one."""
    before = list(options.schema.get("edges", ()))
    if len(stems) == 1 == len(before):
        return before
    if before and set(before) != set(stems):
        raise DataError(
            f"The first data set had the relations {', '.join(before)}, but these files give "
            f"{', '.join(stems)}. Name each one: --edges {before[0]}=FILE"
        )
    return list(stems)


def read(
    tables: Mapping[str, Table], options: Options, *found: Source | None, name: str | None = None
) -> Dataset:
    """A table for each relation or, with a `name`, for each part of that relation's split.

    `found` are the features and labels that lay beside them.
    """
    if name is None:
        order = list(options.schema.get("edges") or tables)
        edges = [EdgeTable(key, tables[key], options, None, key == order[0]) for key in order]
    else:
        edges = [EdgeTable(name, table, options, part) for part, table in tables.items()]
        for each in edges:
            if len(each.table.names) != len(edges[0].table.names):
                raise DataError(
                    f"{each.table.label} has other columns than {edges[0].table.label}."
                )
            each.src, each.dst, each.relation = edges[0].src, edges[0].dst, edges[0].relation
    if (types := vertex_types.chosen(edges, options, *found)) is not None:
        from gdsl.io.formats import typed_tables

        return typed_tables.read(edges, types, options, *found)
    listed = one_graph(edges, options)
    data = Join(listed.data, options, listed.ends, listed.graphs).with_tables(*found)
    if edges[0].konect == "sym" and not options.undirected:
        make_undirected(data)
    elif any(each.mirrored is not None and each.mirrored.any() for each in edges):
        if data.node_offsets is not None:
            raise DataError("With --graph-column, leave out the column Type and pass --undirected.")
        flags = [np.zeros(len(e.table)) if e.mirrored is None else e.mirrored for e in edges]
        make_undirected(data, np.concatenate(flags) > 0)
    elif data.level != "graph":
        data.is_target = _targets(data)
    return data


def one_graph(tables: Sequence[EdgeTable], options: Options) -> EdgeList:
    """With one set of ids."""
    first = tables[0]
    if first.within is not None and len(tables) > 1:
        raise DataError("--graph-column needs all the edges in one file.")
    for each in tables:
        if each.konect == "bip":  # each side counts from 1
            for j, side in ((each.src, "left"), (each.dst, "right")):
                each.table.columns[j] = pc.binary_join_element_wise(side, each.table.text(j), ":")
    with Faults() as faults:
        with faults.noted():
            ends, prefixes = _numbered(tables, options)
        if faults.messages:
            for each in tables:
                each.features()
    ids = ends[0].ids
    sides = ([end.codes for end in ends[k::2]] for k in (0, 1))
    src, dst = (part[0] if len(part) == 1 else np.concatenate(part) for part in sides)
    data = combined(tables, Graph(src, dst, len(ids)), options.schema.get("relations"))
    data.name, data.ids, data.notes = first.name, ids, id_sets.warnings(ids) + data.notes
    data.format = "KONECT" if first.konect else "edge list" if first.relation is None else "triples"
    data.schema["edges"] = {each.name: each.schema for each in tables}
    if data.relation_names:
        data.schema["relations"] = list(data.relation_names)
    if prefixes:
        data.schema["prefixes"] = prefixes
        data.notes.append(
            f"A {' and a '.join(prefixes)} may have the same id, so ids have a prefix, as in "
            f"{ids[0]}. For one set of ids: --src-type {prefixes[0]} --dst-type {prefixes[0]}"
        )
    graphs = None
    if first.within is not None:
        (graphs,) = number_ids([(first.table, first.within)], options.text_ids)
    return EdgeList(data, ends, graphs)


def _numbered(tables: Sequence[EdgeTable], options: Options) -> tuple[list[Keyed], list[str]]:
    """The two ends of each table, and the prefixes that keep colliding ids apart."""
    columns = [(each.table, j) for each in tables for j in (each.src, each.dst)]
    if not (prefixes := options.schema.get("prefixes", [])):
        ends = number_ids(columns, options.text_ids, tables[0].within)
        if options.schema or tables[0].within is not None:
            return ends, []
        pairs = [k for k, each in enumerate(tables) if each.is_known_pair and not each.konect]
        sources, targets = ([ends[2 * k + side].codes for k in pairs] for side in (0, 1))
        if not pairs or not np.isin(np.concatenate(sources), np.concatenate(targets)).any():
            return ends, []
    types = [vertex_types.of_ends(each, options) for each in tables]
    for each, pair in zip(tables, types):
        each.schema["types"] = list(pair)
    kinds = [kind for pair in types for kind in pair]
    ends = vertex_types.numbered(tables, types, options)
    ends = [end.with_prefix(kind) for end, kind in zip(ends, kinds)]
    ids = np.sort(np.concatenate(list({kind: end.ids for kind, end in zip(kinds, ends)}.values())))
    moved = [Keyed(ids, id_sets.positions(ids, end.ids)[end.codes], end.where) for end in ends]
    return moved, prefixes or list(dict.fromkeys(kinds))


def _targets(data: Dataset) -> np.ndarray | None:
    """Which vertices are targets, if none of them is also a source."""
    src, dst = data.graph._ids["src"], data.graph._ids["dst"]
    is_target = np.zeros(data.graph.num_dst, bool)
    for rows in (slice(2**14), slice(None)):  # most graphs show at once that they have one side
        is_target[dst[rows]] = True
        if not len(src) or is_target[src[rows]].any():
            return None
    return is_target
