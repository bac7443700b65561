"""Which format a file, a folder or an archive is in."""

from __future__ import annotations

import dataclasses
import itertools
import re
from pathlib import Path

import numpy as np
import scipy.sparse

from gdsl.errors import DataError
from gdsl.io import sources
from gdsl.io.dataset import Dataset
from gdsl.io.formats import feature_lists, matrix_market, npz
from gdsl.io.joining import Join
from gdsl.io.options import Options
from gdsl.io.reshaping import make_undirected
from gdsl.io.sources import Folder, Source

_TABLE = r"\.(csv|tsv|txt|tab|parquet|dat)"
_TU, _OGB, _LINQS = r"[^/]+_a\.txt", r"num-node-list\.csv", r"[^/]+\.cites"
_EDGES = rf"[^/]*(edge|link)(?![^/]*(feat|attr|label))[^/]*{_TABLE}|[^/]+\.(edges|edgelist)"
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
    if match := re.fullmatch(r"(?i)(.+)(_A\.txt|\.cites|\.content)", source.name):
        tail = "_" if match[2].startswith("_") else "."
        near = [file for file in path.parent.iterdir() if file.name.startswith(match[1] + tail)]
        files = [sources.open_file(file, options.max_bytes) for file in near if file.is_file()]
        folder = Folder(str(path.parent), {file.name.lower(): file for file in files})
        if folder.matching(r"[^/]+(_graph_indicator\.txt|\.content)"):
            return _read_folder(folder, match[1], options)
    return _read_file(source, options)


def join_tables(
    join: Join, features: Source | None = None, labels: Source | None = None
) -> Dataset:
    """The tables that the options name take the place of those that were found."""
    options = join.options
    if options.features is not None:
        features = sources.open_single(options.features, options.max_bytes)
    if options.labels is not None:
        labels = sources.open_single(options.labels, options.max_bytes)
    join.run(features, labels)
    return join.data


def _read_file(source: Source, options: Options, *tables: Source | None) -> Dataset:
    if (archive := sources.open_archive(source)) is not None:
        if archive.files and all(name.endswith(".npy") for name in archive.files):
            return join_tables(Join(npz.read(archive, source, options), options), *tables)
        return _read_folder(archive, source.stem, options)
    if matrix_market.is_matrix_market(source):
        return join_tables(Join(matrix_market.read(source, options), options), *tables)
    if feature_lists.is_json(source):
        raise DataError(
            f"{source.label} is JSON, which gives features beside an edge list: --features"
        )
    from gdsl.io.formats import edge_lists

    edges = edge_lists.read(source, options)
    data = join_tables(Join(edges.data, options, edges.ends, edges.graphs), *tables)
    if edges.symmetric and not options.undirected:
        make_undirected(data)
    return data


def _read_folder(folder: Folder, name: str, options: Options) -> Dataset:
    if folder.matching(_OGB) or folder.matching(r"[^/]+_graph_indicator\.txt"):
        from gdsl.io.formats import collections

        if folder.find(_OGB):
            data = collections.read_ogb(folder, name, options)
        else:
            data = collections.read_tu(folder, folder.need(_TU, "NAME_A.txt"), options)
        return join_tables(Join(data, options))
    if cites := folder.find(_LINQS):
        return _read_linqs(cites, folder.need(r"[^/]+\.content", "NAME.content"), options)
    if folder.matching(f"train{_TABLE}") and not folder.matching(_EDGES):
        from gdsl.io.formats import edge_lists

        found = {part: folder.find(f"({names}){_TABLE}") for part, names in _PARTS.items()}
        edges = edge_lists.read_split({k: v for k, v in found.items() if v}, name, options)
        return join_tables(Join(edges.data, options, edges.ends))

    aside = folder.matching(_ASIDE)
    files = [file for file in folder.files.values() if file not in aside]
    main = files[0] if len(files) == 1 else folder.find(_EDGES)
    # KONECT's other files are named like `ent.NAME`.
    if main is None and all(re.match(r"(out|ent|rel)\.", file.name) for file in files):
        main = folder.find(r"out\.[^/]+")
    if main is None and len(matrix_files := folder.matching(r"[^/]+\.mtx")) == 1:
        main = matrix_files[0]
    if main is None:
        held = ", ".join(sorted(file.name for file in files)[:8]) + ", ..." * (len(files) > 8)
        raise DataError(
            f"{folder.label} holds {held or 'no files'}, which is not one data set in a format "
            "that gdsl knows. Name the file of edges."
        )
    features = None if options.features else folder.find(_FEATURES) or folder.find(_NODES)
    labels = None if options.labels else folder.find(_LABELS)
    tables = [None if table is main else table for table in (features, labels)]
    data = _read_file(main, options, *tables)
    data.name = data.name if len(files) == 1 else name
    if rest := [file.name for file in files if file not in (main, features, labels)]:
        data.notes.append(f"{folder.label}: left out {', '.join(sorted(rest)[:20])}.")
    return data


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
    edges = edge_lists.read(cites, own, header=False)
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
