"""Detecting the format of a file, a folder or an archive, and calling its reader."""

from __future__ import annotations

import dataclasses
import itertools
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import scipy.sparse

from gdsl.errors import DataError
from gdsl.io import sources
from gdsl.io.dataset import Dataset
from gdsl.io.formats import feature_lists, graph_files, matrix_market, npz
from gdsl.io.joining import Join
from gdsl.io.options import Options
from gdsl.io.sources import Folder, Source
from gdsl.io.tables import words

if TYPE_CHECKING:
    from gdsl.io.tables.table import Table

_TABLE = r"\.(csv|tsv|txt|tab|parquet|dat)"
_TU, _OGB, _LINQS = r"[^/]+_a\.txt", r"num-node-list\.csv", r"[^/]+\.cites"
_EDGES = rf"[^/]*(edge|link)(?![^/]*(feat|attr|label))[^/]*{_TABLE}|[^/]+\.(edges|edgelist)"
_GRAPHS = r"[^/]+\.(mtx|graphml|gexf|gml|net|mat|adjlist)"
_FEATURES = rf"(?![^/]*edge)[^/]*(feat|attr)[^/]*({_TABLE}|\.json)"
_LABELS = rf"(?![^/]*edge)[^/]*(label|target|class)[^/]*{_TABLE}"
_NODES = rf"[^/]*(nodes|vertices){_TABLE}|(?![^/]*(meta|package|config))[^/]+\.json"
_ASIDE = r"(readme|licen[cs]e|meta\.|citation)[^/]*|[^/]*\.(md|pdf|html?|py|ipynb|bib)"
_PARTS = {"train": "train", "val": "valid|val|dev", "test": "test"}


def read_path(path: Path, options: Options) -> Dataset:
    if path.is_dir():
        whole = path.resolve()
        # OGB keeps its split beside `raw`.
        is_raw = whole.name == "raw" and any(path.glob("num-node-list.csv*"))
        path, whole = (whole.parent, whole.parent) if is_raw else (path, whole)
        return _read_folder(sources.open_folder(path, options.max_bytes), whole.name, options)
    source = sources.open_file(path, options.max_bytes)
    # One file of a format that has several stands for them all.
    if path.exists() and (
        match := re.fullmatch(r"(?i)(.+)(_A\.txt|\.cites|\.content)", source.name)
    ):
        tail = "_" if match[2].startswith("_") else "."
        near = [file for file in path.parent.iterdir() if file.name.startswith(match[1] + tail)]
        files = [sources.open_file(file, options.max_bytes) for file in near if file.is_file()]
        folder = Folder(str(path.parent), {file.name.lower(): file for file in files})
        if folder.matching(r"[^/]+(_graph_indicator\.txt|\.content)"):
            return _read_folder(folder, match[1], options)
    return _read_file(source, options)


def read_relations(given: Mapping[str, Any] | list[Any], options: Options) -> Dataset:
    """A file of edges for each relation. In a list, each is named after its file."""
    from gdsl.io.formats import edge_lists

    paths = list(given.values()) if isinstance(given, Mapping) else given
    files = [sources.open_file(path, options.max_bytes) for path in paths]
    names = list(given) if isinstance(given, Mapping) else [file.stem for file in files]
    for name in (name for k, name in enumerate(names) if name in names[:k]):
        raise DataError(f"Two files of edges are called {name}. Name each: --edges RELATION=FILE")
    names = edge_lists.relation_names(names, options)
    tables = {name: _edge_table(file, name, options) for name, file in zip(names, files)}
    return edge_lists.read(tables, options)


def _edge_table(source: Source, name: str, options: Options) -> Table:
    from gdsl.io.formats import edge_lists

    options = options.narrowed(name)
    archive = sources.open_archive(source)
    if archive is not None and not _holds_arrays(archive):
        return _edge_table(_main_file(archive, options), name, options)
    options.adjacency_list |= graph_files.format_of(source) == "adjacency lists"
    if (data := _whole_graph(source, archive, options)) is not None:
        return edge_lists.table_of(data, source.label)
    return edge_lists.table_in(source, name, options)


def _holds_arrays(archive: Folder) -> bool:
    return bool(archive.files) and all(name.endswith(".npy") for name in archive.files)


def _whole_graph(source: Source, arrays: Folder | None, options: Options) -> Dataset | None:
    """None for an edge list."""
    if arrays is not None:
        return npz.read(arrays, source, options)
    if re.search(r"(?i)\.(ext)?xyz$", source.name):
        raise DataError(
            f"{source.label} is an XYZ file, which holds atoms and no edges. "
            "examples/potential.py reads such files, and links the atoms that lie close together."
        )
    if matrix_market.is_matrix_market(source):
        return matrix_market.read(source, options)
    if not options.adjacency_list and (form := graph_files.format_of(source)):
        return graph_files.read(source, form, options)
    if feature_lists.is_json(source):
        raise DataError(
            f"{source.label} is JSON, which gives features beside an edge list: --features"
        )
    return None


def _read_file(source: Source, options: Options, *tables: Source | None) -> Dataset:
    if (archive := sources.open_archive(source)) is not None and not _holds_arrays(archive):
        return _read_folder(archive, source.stem, options)
    wants_types = options.names_types or "types" in options.schema
    if not wants_types and (data := _whole_graph(source, archive, options)) is not None:
        return Join(data, options).with_tables(*tables)
    from gdsl.io.formats import edge_lists

    (name,) = edge_lists.relation_names([source.stem], options)
    read = _edge_table if wants_types else edge_lists.table_in
    data = edge_lists.read({name: read(source, name, options)}, options, *tables)
    data.name = source.stem
    return data


def _read_folder(folder: Folder, name: str, options: Options) -> Dataset:
    if folder.matching(_OGB) or folder.matching(r"[^/]+_graph_indicator\.txt"):
        from gdsl.io.formats import collections

        if folder.find(_OGB):
            data = collections.read_ogb(folder, name, options)
        else:
            data = collections.read_tu(folder, folder.need(_TU, "NAME_A.txt"), options)
        return Join(data, options).with_tables()
    if cites := folder.find(_LINQS):
        return _read_linqs(cites, folder.need(r"[^/]+\.content", "NAME.content"), options)
    if folder.matching(f"train{_TABLE}") and not folder.matching(_EDGES):
        from gdsl.io.formats import edge_lists

        found = {part: folder.find(f"({names}){_TABLE}") for part, names in _PARTS.items()}
        (name,) = edge_lists.relation_names([name], options)
        parts = {part: edge_lists.table_in(v, name, options) for part, v in found.items() if v}
        return edge_lists.read(parts, options, name=name)

    files, main = _data_files(folder), _main_file(folder, options)
    features = None if options.features else folder.find(_FEATURES) or folder.find(_NODES)
    labels = None if options.labels else folder.find(_LABELS)
    tables = [None if table is main else table for table in (features, labels)]
    data = _read_file(main, options, *tables)
    data.name = data.name if len(files) == 1 and not main.is_sheet else name
    if rest := [file.name for file in files if file not in (main, features, labels)]:
        data.notes.append(f"{folder.label}: left out {', '.join(sorted(rest)[:20])}.")
    return data


def _data_files(folder: Folder) -> list[Source]:
    aside = folder.matching(_ASIDE)
    return [file for file in folder.files.values() if file not in aside]


def _main_file(folder: Folder, options: Options) -> Source:
    """The one with the edges."""
    files = _data_files(folder)
    main = files[0] if len(files) == 1 else folder.find(_EDGES)
    # KONECT's other files are named like `ent.NAME`.
    if main is None and all(re.match(r"(out|ent|rel)\.", file.name) for file in files):
        main = folder.find(r"out\.[^/]+")
    if main is None and len(graphs := folder.matching(_GRAPHS)) == 1:
        main = graphs[0]
    claimed = [main, *folder.matching(f"{_FEATURES}|{_LABELS}|{_NODES}")]
    others = [
        file for file in folder.matching(f"[^/]+{_TABLE}") if file in files and file not in claimed
    ]
    found: list[Source] = []
    # MovieLens keeps its edges in ratings.csv, and the ids that other sites use in links.csv.
    is_doubtful = main is None or ("link" in main.name.lower() and not options.has_old_schema)
    if is_doubtful and others and not (main and _names_ends(main, options, if_bare=True)):
        found = [file for file in others if _names_ends(file, options)]
        if main is not None and not found and _is_one_to_one(main, options):
            main = None
        main = found[0] if len(found) == 1 else None if found else main
    if main is None:
        held = ", ".join(sorted(file.name for file in files)[:8]) + ", ..." * (len(files) > 8)
        example = "".join(f", as in {file.label}" for file in (found or others or files)[:1])
        raise DataError(
            f"{folder.label} holds {held or 'no files'}, which is not one data set in a format "
            f"that gdsl knows. Name the file of edges{example}."
        )
    return main


def _top_of(source: Source, options: Options) -> Table | None:
    from gdsl.io.tables.table import read_table

    top = source.content
    if top[:4] != b"PAR1":
        top = b"\n".join(top.split(b"\n", 200)[:200])
    try:
        return read_table(dataclasses.replace(source, _stored=lambda: top), options.text("edges"))
    except DataError:  # it may be no table at all
        return None


def _names_ends(source: Source, options: Options, if_bare: bool = False) -> bool:
    """Whether its header names the two ends of an edge. `if_bare` stands where it has none."""
    if (table := _top_of(source, options)) is None or not table.has_header:
        return if_bare
    things = [
        table.thing(j) for j in range(len(table.names)) if words.names_a_thing(table.names[j])
    ]
    is_pair = any(words.chooses(first, second) for first in things for second in things)
    return is_pair or bool(table.called(words.SOURCES) and table.called(words.DESTINATIONS))


def _is_one_to_one(source: Source, options: Options) -> bool:
    """Whether it only gives each thing's ids in other systems."""
    table = _top_of(source, options)
    if table is None or len(table.names) < 2 or words.are_roles(*table.names[:2]):
        return False
    return all(len(column.unique()) == len(table) for column in table.columns[:2])


def _read_linqs(cites: Source, content: Source, options: Options) -> Dataset:
    """`.cites` has the cited paper first. `.content` has an id, the words, and last a class."""
    from gdsl.io.formats import edge_lists
    from gdsl.io.tables.layout import find_layout

    text = options.text("features", header=False)
    layout = find_layout(content, text)
    ends_empty = not any(row.cells[-1] for row in itertools.islice(layout.rows(), 100))
    last = str(layout.width - ends_empty)
    own = dataclasses.replace(
        options,
        src_column=2,
        dst_column=1,
        label_column=() if options.labels else last,
        label_type=options.label_type or (None if options.labels else "classes"),
        ignore=(*options.ignore, last) if options.labels else options.ignore,
    )
    own.auto = False  # its columns have no names
    table = edge_lists.table_in(cites, cites.stem, own, header=False)
    edges = edge_lists.one_graph([edge_lists.EdgeTable(cites.stem, table, own)], own)
    data = edges.data
    labels = options.labels and sources.open_single(options.labels, options.max_bytes)
    Join(data, own, edges.ends).run(content, labels or None, header=False)
    options.found |= own.found
    data.format = "LINQS"
    data.notes.append("An edge runs from the citing paper to the cited one.")
    if data.x is not None and 10 * np.count_nonzero(data.x) < data.x.size:
        data.x = scipy.sparse.csr_matrix(data.x)
    if options.features is not None:
        Join(data, options).run(sources.open_single(options.features, options.max_bytes), None)
    return data
