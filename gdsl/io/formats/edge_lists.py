"""Edge lists: CSV and its kin, Parquet, SNAP, KONECT, and triples of head, relation and tail."""

from __future__ import annotations

import re
from typing import NamedTuple

import numpy as np

from gdsl.errors import DataError
from gdsl.graph.graph import Graph
from gdsl.io import ids as id_sets
from gdsl.io.dataset import SPLITS, Dataset
from gdsl.io.ids import Keyed
from gdsl.io.options import Options
from gdsl.io.sources import Source
from gdsl.io.tables import words
from gdsl.io.tables.arrow import pc
from gdsl.io.tables.features import categories, places, read_features
from gdsl.io.tables.headers import is_number
from gdsl.io.tables.numbering import number_ids
from gdsl.io.tables.table import Table, read_table

_USED = ("item", "movie", "product", "book", "song", "artist")
_PICK = "Name the ends of the edges with --src-column and --dst-column."


class EdgeList(NamedTuple):
    data: Dataset
    ends: list[Keyed]  # where each vertex is named
    graphs: Keyed | None = None  # each edge's graph, where ids count within their graph
    symmetric: bool = False


def read(source: Source, options: Options, **layout: object) -> EdgeList:
    table = read_table(source, options.text("edges", **layout))
    if not len(table) and options.features is None:
        raise DataError(f"{table.label} holds no edges.")
    if len(table) and len(table.names) > 2 and str(table.columns[2][0]).startswith("{'"):
        raise DataError(
            f"{table.where(0)} holds a Python dict, as NetworkX's `write_edgelist` writes. Use "
            "`write_weighted_edgelist` or `data=False`, or pass the graph to `load_dataset`."
        )
    konect = re.match(r"%\s*(asym|sym|bip)\b", table.comments[0]) if table.comments else None
    if konect and not table.has_header:
        table.names[2:4] = ["weight", "time"][: len(table.names) - 2]
    within = None if options.graph_column is None else table.find(options.graph_column)
    src, dst, relation = end_columns(table, options, within)
    if konect and konect[1] == "bip":  # each side counts from 1
        for j, side in ((src, "left"), (dst, "right")):
            table.columns[j] = pc.binary_join_element_wise(side, table.text(j), ":")
    ends = number_ids([(table, src), (table, dst)], options.text_ids, within)
    data = _dataset(ends[0].ids, ends[0].codes, ends[1].codes, source.stem)
    data.format = "KONECT" if konect else "edge list" if relation is None else "triples"
    if relation is not None:
        _add_relations(data, [(table, relation)], options)
    rest = table.unused([src, dst, relation, within])
    schema = options.schema.get("edge_features") if rest else None
    features = read_features(table, rest, options, schema, optional=True)
    data.edge_attr, data.edge_feature_names, data.schema["edge_features"], notes = features
    data.notes += [table.note, f"Edges run from {table.title(src)} to {table.title(dst)}.", *notes]
    data.notes += _disagreements(table, konect is not None)
    kinds = [words.core(table.names[j]) for j in (src, dst)]
    if kinds[0] == "user" and kinds[1] in _USED and np.isin(ends[0].codes, ends[1].codes).any():
        data.notes.append(
            f"Warning: an id that is in both {table.title(src)} and {table.title(dst)} is one "
            "vertex. If they are different things, give their ids different prefixes."
        )
    graphs = None if within is None else number_ids([(table, within)], options.text_ids)[0]
    options.found_in(table.find)
    return EdgeList(data, ends, graphs, konect is not None and konect[1] == "sym")


def read_split(sources: dict[str, Source], name: str, options: Options) -> EdgeList:
    """A file of edges or triples for each part of a split."""
    tables = {part: read_table(file, options.text("edges")) for part, file in sources.items()}
    chosen = end_columns(tables["train"], options, triples=True)
    for table in tables.values():
        if len(table.names) != len(tables["train"].names):
            raise DataError(f"{table.label} has other columns than {tables['train'].label}.")
    columns = [(t, j) for j in chosen[:2] if j is not None for t in tables.values()]
    ends = number_ids(columns, options.text_ids)
    src, dst = np.split(np.concatenate([end.codes for end in ends]), 2)
    data = _dataset(ends[0].ids, src, dst, name)
    data.format, data.level = "edge list" if chosen[2] is None else "triples", "edge"
    if chosen[2] is not None:
        _add_relations(data, [(table, chosen[2]) for table in tables.values()], options)
    sizes = [len(tables.get(part, ())) for part in SPLITS]
    data.train, data.val, data.test = np.split(np.arange(len(src)), np.cumsum(sizes)[:-1])
    data.notes += [table.note for table in tables.values()]
    first = tables["train"]
    data.notes.append(f"Edges run from {first.title(chosen[0])} to {first.title(chosen[1])}.")
    if rest := first.unused(chosen):
        data.notes.append(f"Left out {first.listed(rest)}.")
    return EdgeList(data, ends)


def _dataset(ids: np.ndarray, src: np.ndarray, dst: np.ndarray, name: str) -> Dataset:
    return Dataset(Graph(src, dst, len(ids)), name=name, ids=ids, notes=id_sets.warnings(ids))


def _add_relations(data: Dataset, columns: list[tuple[Table, int]], options: Options) -> None:
    found = [categories(table, j, options.letter_case or "keep") for table, j in columns]
    every = dict.fromkeys(name for names, _, _ in found for name in names if name)
    names, types = options.schema.get("relations") or list(every), []
    for (table, j), (own, codes, fold) in zip(columns, found):
        types.append(places(names, own, fold)[codes])
        if (types[-1] < 0).any():
            raise table.fault(int(types[-1].argmin()), j, "which is not a known relation.")
    data.edge_type, data.relation_names = np.concatenate(types), tuple(names)
    data.schema["relations"] = list(names)


def end_columns(
    table: Table, options: Options, within: int | None = None, triples: bool = False
) -> tuple[int, int, int | None]:
    """The source, the destination and the relation."""
    src, dst, relation = (
        None if given is None else table.column(given, option)
        for given, option in (
            (options.src_column, "--src-column"),
            (options.dst_column, "--dst-column"),
            (options.relation_column, "--relation-column"),
        )
    )
    ignored = [table.find(name) for name in (*options.ignore, *options.categorical)]
    free = table.unused([src, dst, relation, within, *ignored])

    def named(names: frozenset[str]) -> int | None:
        found = [j for j in table.called(names) if j in free]
        if len(found) > 1 and names is not words.RELATIONS:
            # `source` is surer than `user`, and `source_id` than `source_name`.
            found = [j for j in found if words.core(table.names[j]) not in words.VAGUE] or found
            found = [j for j in found if "name" not in table.names[j].lower()] or found
            if len(found) > 1:
                raise DataError(f"{table.label} has the columns {table.listed(found)}. {_PICK}")
        return free.pop(free.index(found[0])) if found else None

    src = named(words.SOURCES) if src is None else src
    dst = named(words.DESTINATIONS) if dst is None else dst
    relation = named(words.RELATIONS) if relation is None else relation
    if src is None and dst is None:
        if pair := _numbered_pair(table, free):
            return (*pair, relation)
        if len(free) == len(table) > 4 and not table.has_header:
            raise DataError(f"{table.label} is square, like a matrix, not an edge list. {_PICK}")
        if relation is None and len(free) > 2 and _is_triple(table, free, triples):
            return free[0], free[2], free[1]
    guessable = [j for j in free if words.core(table.names[j]) not in words.MEASURES]
    if len(guessable) < (src is None) + (dst is None):
        first = str(table.columns[0][0].as_py())[:40] if len(table) else ""
        raise DataError(
            f"{table.label} is not an edge list, which has a column for each end of an edge. It "
            f"has {table.listed()}, starting with {first!r}. Does it need --separator? {_PICK}"
        )
    if (
        src is None
        and len(guessable) > 2
        and words.core(table.names[guessable[0]]) in ("id", "edge")
    ):
        raise DataError(f"{table.label} has the columns {table.listed()}. {_PICK}")
    src = guessable.pop(0) if src is None else src
    dst = guessable.pop(0) if dst is None else dst
    if src == dst:
        raise DataError(f"--src-column and --dst-column are both {table.title(src)}.")
    if relation is None and not table.has_header and len(guessable) == 1 == len(table.names) - 2:
        relation = guessable[0] if _is_words(table, guessable[0]) else None
    return src, dst, relation


def _numbered_pair(table: Table, free: list[int]) -> tuple[int, int] | None:
    """Columns such as `node1` and `node2`."""
    names = {words.plain(table.names[j]): j for j in free if table.names[j] != f"column {j + 1}"}
    for name, j in names.items():
        for first, second in ("12", "ab"):
            other = names.get(name[:-1] + second)
            is_end = j == free[0] or words.core(name[:-1]) in words.IDS
            if name.endswith(first) and other is not None and is_end:
                return j, other
    return None


def _is_words(table: Table, column: int) -> bool:
    cells = table.columns[column][:100].to_pylist()
    return bool(cells) and all(
        isinstance(cell, str) and re.search(r"[^\W\d]{2}|^\s*[^\W\d]", cell) and not is_number(cell)
        for cell in cells
    )


def _is_triple(table: Table, free: list[int], likely: bool) -> bool:
    """Whether the tail is the third column. It is the one that shares ids with the first."""
    head, middle, last = free[:3]
    if not _is_words(table, middle):
        return likely and len(free) == 3 and not table.has_header
    if _is_words(table, head) and not _is_words(table, last):
        return False
    heads = pc.unique(table.text(head))
    shared = [pc.any(pc.is_in(pc.unique(table.text(j)), heads)).as_py() for j in (middle, last)]
    if shared[0] != shared[1]:
        return bool(shared[1])
    if likely or table.has_header or not _is_words(table, last):
        return likely
    raise DataError(
        f"{table.label} may hold (head, relation, tail) or (source, destination, type). "
        "Name the relation: --relation-column 2 or --relation-column 3."
    )


def _disagreements(table: Table, konect: bool) -> list[str]:
    """A header's count of edges is only ever compared."""
    for comment in table.comments[:10]:
        match = re.search(r"^%\s*(\d+) \d+ \d+$" if konect else r"Edges: *(\d+)", comment)
        if match and len(table) not in (int(match[1][:30]), 2 * int(match[1][:30])):
            return [f"Warning: {table.label} has {len(table):,} edges, but says {comment[:80]!r}."]
    return []
