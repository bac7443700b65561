"""Several types of vertex, from tables of edges and a table for each type."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from gdsl.errors import DataError
from gdsl.graph.graph import Graph
from gdsl.io import ids as id_sets
from gdsl.io import sources, splits, typed, vertex_types
from gdsl.io.dataset import SPLITS, Dataset, Relation
from gdsl.io.faults import Faults
from gdsl.io.formats.edge_tables import EdgeTable, combined
from gdsl.io.ids import Keyed
from gdsl.io.joining import Join
from gdsl.io.options import Options
from gdsl.io.reshaping import make_undirected, with_edges
from gdsl.io.sources import Source
from gdsl.io.tables.table import read_table
from gdsl.io.vertex_types import Types


def read(
    tables: Sequence[EdgeTable],
    types: Sequence[Types],
    options: Options,
    features: Source | None = None,
    labels: Source | None = None,
) -> Dataset:
    kinds = [kind for pair in types for kind in pair]
    names = list(dict.fromkeys(kinds))
    options.table_names.update(names)
    described = _by_type("features", features, names, tables, options)
    labelled = _by_type("labels", labels, names, tables, options)
    target = _target(described, labelled, options)
    ends = vertex_types.numbered(tables, types, options)
    vertices: dict[str, Dataset] = {}
    with Faults() as faults:
        for name in names:
            own = [end for end, kind in zip(ends, kinds) if kind == name]
            with faults.noted():
                files = described.get(name), labelled.get(name)
                vertices[name] = _vertices(name, own, files, name == target, names, options)
        for each in tables if faults.messages else ():
            with faults.noted():
                each.features()
    codes = [id_sets.positions(vertices[k].ids, end.ids)[end.codes] for end, k in zip(ends, kinds)]
    relations: dict[Relation, Dataset] = {}
    notes = []
    for name in dict.fromkeys(each.name for each in tables):
        places = [k for k, each in enumerate(tables) if each.name == name]
        first, (source, destination) = tables[places[0]], types[places[0]]
        counts = len(vertices[source].ids), len(vertices[destination].ids)
        src, dst = (np.concatenate([codes[2 * k + side] for k in places]) for side in (0, 1))
        graph = Graph(src, dst, counts[0] if source == destination else counts)
        edges = combined([tables[k] for k in places], graph, first.before.get("relations"))
        first.schema |= {"types": [source, destination], "relations": list(edges.relation_names)}
        notes += edges.notes
        for kind, part in _by_relation(edges, name).items():
            if (source, kind, destination) in relations:
                raise DataError(f"{first.table.label} gives the relation {kind!r} a second time.")
            relations[source, kind, destination] = part
    symmetric = [key for key in relations if options.undirected and key[0] == key[2]]
    for key in symmetric:
        make_undirected(relations[key])
    data = typed.joined(vertices, relations, [key for key in relations if key not in symmetric])
    data.name, data.format = tables[0].name, "typed tables"
    data.schema["edges"] = {
        each.name: each.schema for each in tables if each.part in (None, "train")
    }
    data.schema["target_type"] = target or options.schema.get("target_type")
    counted = ", ".join(f"{name} ({len(vertices[name].ids):,})" for name in names)
    listed = ", ".join(f"{a} -{name}-> {b}" for a, name, b in relations)
    made = f"Made the vertex types {counted}, and the relations {listed}, with their reverses."
    if not options.names_types and not options.schema and not tables[0].is_known_pair:
        made += " If both ends are one kind of thing: --src-type NAME --dst-type NAME"
    data.notes = [made, *notes, *(note for name in names for note in vertices[name].notes)]
    return data


def _by_type(
    role: str, found: Source | None, names: list[str], tables: Sequence[EdgeTable], options: Options
) -> dict[str, Source]:
    given = getattr(options, role)
    if isinstance(given, Mapping):
        for name in (name for name in given if name not in names):
            table = tables[0].table
            raise DataError(
                f"{given[name]} is given for the type {name!r}, which has no edges. The types are "
                f"{', '.join(names)}, as in {table.label}, line {table.header_line}. Correct the "
                "name, add its edges, or name the types with --src-type and --dst-type."
            )
        return {name: sources.open_single(path, options.max_bytes) for name, path in given.items()}
    source = found if given is None else sources.open_single(given, options.max_bytes)
    if source is None:
        return {}
    name = names[0] if len(names) == 1 else vertex_types.of_table(source, names, options)
    if name is None:
        raise DataError(
            f"{source.label} may describe {' or '.join(names)}. "
            f"Say which: --{role} {names[0]}={source.name}"
        )
    return {name: source}


def _target(
    described: dict[str, Source], labelled: dict[str, Source], options: Options
) -> str | None:
    """The type with the labels, which may be a column among its features."""
    found = list(labelled)
    if not found and options.label_column:
        is_only = len(described) == 1
        found = [name for name in described if is_only or _has_label(name, described, options)]
        if not found:
            raise DataError(
                f"No table has the column {options.label_column[0]!r} that --label-column names."
            )
    if len(found) > 1:
        raise DataError(
            f"There are labels for {' and '.join(found)}, but a model predicts those of one type. "
            f"Name it: --labels {found[0]}=FILE"
        )
    if found and (before := options.schema.get("target_type")) not in (None, found[0]):
        raise DataError(f"The first data set had labels for {before}, not for {found[0]}.")
    return found[0] if found else None


def _has_label(name: str, described: dict[str, Source], options: Options) -> bool:
    try:
        table = read_table(described[name], options.narrowed(name).text("features"))
    except DataError:  # it may be an array, and otherwise it is reported later
        return False
    return table.find(options.label_column[0]) is not None


def _vertices(
    name: str,
    ends: list[Keyed],
    files: tuple[Source | None, Source | None],
    is_target: bool,
    names: list[str],
    options: Options,
) -> Dataset:
    """One type's ids, features and labels, as a data set without edges."""
    own, ids = options.narrowed(name), ends[0].ids
    before = options.schema.get("types", {}).get(name, {})
    own.schema = before | {"version": options.schema["version"]} if options.schema else {}
    own.label_column = own.label_column if is_target else ()
    if options.schema and bool(before.get("features")) and files[0] is None:
        raise DataError(f"The first data set had features for {name}. Pass --features {name}=FILE")
    if options.schema and "features" not in before and files[0] is not None:
        raise DataError(f"The first data set had no features for {name}, so it cannot use these.")
    data = Dataset(Graph([], [], len(ids)), name=name, ids=ids, notes=id_sets.warnings(ids))
    Join(data, own, ends, vertex_type=name, all_types=names).run(*files)
    splits.settle(data, own)
    return data


def _by_relation(edges: Dataset, name: str) -> dict[str, Dataset]:
    """A column of relations makes several of one table."""
    if edges.edge_type is None:
        return {name: edges}
    parts = {}
    for k, kind in enumerate(edges.relation_names):
        rows = np.flatnonzero(edges.edge_type == k)
        part = with_edges(edges, rows)
        part.edge_type, part.relation_names, part.notes = None, (), []
        for field in SPLITS if edges.level == "edge" else ():
            setattr(part, field, np.flatnonzero(np.isin(rows, getattr(edges, field))))
        parts[kind] = part
    return parts
