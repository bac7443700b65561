"""One table of edges: the role of each column, and what its rows carry."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from gdsl.errors import DataError
from gdsl.graph.graph import Graph
from gdsl.io.dataset import SPLITS, Dataset
from gdsl.io.options import Options
from gdsl.io.tables import times, words
from gdsl.io.tables.arrow import pc
from gdsl.io.tables.ends import end_columns, is_known_pair, is_unique
from gdsl.io.tables.features import Features, categories, places, read_features
from gdsl.io.tables.table import Table

_DIRECTIONS = {"directed": 0, "undirected": 1, "mutual": 1, "": 0}  # in Gephi's column `Type`


class EdgeTable:
    """`name` is the relation's. `part` is set where the whole file is one part of a split."""

    def __init__(
        self,
        name: str,
        table: Table,
        options: Options,
        part: str | None = None,
        is_first: bool = True,
    ) -> None:
        self.name, self.table, self.part = name, table, part
        self.options = options = options.narrowed(name)
        self.before: dict[str, Any] = options.schema.get("edges", {}).get(name, {})
        self.notes: list[str] = []
        if not len(table) and (options.features is None or options.names_types) and part is None:
            raise DataError(f"{table.label} holds no edges.")
        if len(table) and len(table.names) > 2 and str(table.columns[2][0]).startswith("{'"):
            raise DataError(
                f"{table.where(0)} holds a Python dict, as NetworkX's `write_edgelist` writes. Use "
                "`write_weighted_edgelist` or `data=False`, or pass the graph to `load_dataset`."
            )
        banner = re.match(r"%\s*(asym|sym|bip)\b", table.comments[0]) if table.comments else None
        self.konect = banner[1] if banner else None
        if banner and not table.has_header:
            table.names[2:4] = ["weight", "time"][: len(table.names) - 2]
        options.found_in(table.find)
        self.within = None if options.graph_column is None else table.find(options.graph_column)
        self.time, self.times = self._time(is_first or part is not None)
        self.split, self.parts = self._coded(words.PARTS, words.PART_NUMBERS)
        self.direction, self.mirrored = self._coded(frozenset({"type"}), _DIRECTIONS)
        self.src, self.dst, self.relation = self._ends()
        self.schema: dict[str, Any] = {
            role: table.names[j] if table.has_header and j is not None else None
            for role, j in (("src", self.src), ("dst", self.dst), ("relation", self.relation))
        }
        self.schema["time"] = None if self.time is None else table.names[self.time]
        self.schema["time_given"] = self.before.get("time_given", options.time_column is not None)
        self.schema["time_format"] = options.time_format

    @property
    def is_known_pair(self) -> bool:
        return is_known_pair(self.table, self.src, self.dst)

    def _ends(self) -> tuple[int, int, int | None]:
        table, options = self.table, self.options.narrowed(self.name)
        for role in ("src", "dst", "relation"):
            name = self.before.get(role)
            if getattr(options, f"{role}_column") is None and name in table.names:
                setattr(options, f"{role}_column", name)
        taken = [self.within, self.time, self.split, self.direction]
        src, dst, relation = end_columns(table, options, taken, triples=self.part is not None)
        if self.time in (src, dst):
            raise DataError(f"{table.title(self.time)} cannot be both the time and a vertex.")
        if options.src_column is None and options.dst_column is None and self._is_turned(src, dst):
            src, dst = dst, src
        return src, dst, relation

    def _is_turned(self, src: int, dst: int) -> bool:
        """Whether --src-type and --dst-type mean the two ends the other way round."""
        given = [words.plain(kind or "") for kind in (self.options.src_type, self.options.dst_type)]
        first, second = (words.plain(self.table.thing(j) or "?") or None for j in (src, dst))
        is_turned = given[0] == second or given[1] == first
        return is_turned and given[0] != first and given[1] != second

    def _time(self, is_needed: bool) -> tuple[int | None, np.ndarray | None]:
        table, options = self.table, self.options
        named = options.time_column or self.before.get("time")
        if named is None and (not options.auto or self.before):
            return None, None
        times.join_dates_and_clocks(table)
        if named is None:
            dated = [j for j in table.unused()[2:] if times.holds_dates(table, j)]
            ignored = {table.find(name) for name in (*options.ignore, *options.categorical)}
            column = next((j for j in table.called(words.TIMES) + dated if j not in ignored), None)
        elif is_needed or self.before.get("time"):
            column = table.column(named, "--time-column")
        else:  # the other relations need not have times
            column = table.find(named)
        if column is None:
            return None, None
        try:
            return column, times.read_seconds(table, column, options.time_format)
        except DataError as error:
            if named is not None:
                raise
            self.notes.append(f"Warning: the edges have no times, since {error}")
            return None, None

    def _coded(self, names: frozenset[str], codes: dict[str, int]) -> tuple[int | None, Any]:
        """A column with one of those names that holds only those words, and each row's code."""
        table, options = self.table, self.options
        spoken_for = (*options.ignore, *options.categorical, options.relation_column or "")
        for j in () if options.has_old_schema else table.called(names):
            if j not in [table.find(name) for name in spoken_for if name]:
                texts, rows = table.distinct(j)
                known = [text.casefold() in codes for text in texts]
                if any(texts) and all(known):
                    return j, np.array([codes[text.casefold()] for text in texts])[rows]
                fits = np.array([bool(text) and ok for text, ok in zip(texts, known)], bool)[rows]
                if 2 * fits.sum() > len(table):
                    raise table.fault(
                        int(np.array(known)[rows].argmin()),
                        j,
                        f"but most rows hold words such as {texts[rows[fits.argmax()]]!r}. Correct "
                        f"it, or pass --categorical {table.handle(j)} to make it a feature.",
                    )
        return None, None

    def features(self) -> Features:
        table, options = self.table, self.options
        roles = [self.src, self.dst, self.relation, self.within, self.time, self.split]
        rest = table.unused([*roles, self.direction])
        schema = self.before.get("features", options.schema.get("edge_features"))
        if self.part is not None:  # each file would encode its columns in its own way
            schema = []
        elif not rest and not options.auto:
            schema = None
        numbering = [] if schema is not None else [j for j in rest if self._numbers_rows(j)]
        columns = [j for j in rest if j not in numbering]
        found = read_features(table, columns, options, schema, optional=True, gaps="zero")
        if numbering:
            found.notes.append(f"{table.label}: left out the ids in {table.listed(numbering)}.")
        self.schema["features"] = found.schema
        return found

    def _numbers_rows(self, column: int) -> bool:
        table, name = self.table, self.table.names[column]
        if not words.is_id_name(name) or column in map(table.find, self.options.categorical):
            return False
        if pc.any(pc.match_substring_regex(table.text(column)[:100], r"\.\d*[1-9]")).as_py():
            return False
        return words.names_a_row(name) or is_unique(table, column)

    def described(self) -> list[str]:
        table = self.table
        ends = f"Edges run from {table.title(self.src)} to {table.title(self.dst)}"
        ends += "." if self.time is None else f", at the time in {table.title(self.time)}."
        notes = [table.note, ends, *self.notes]
        if self.split is not None:
            notes.append(f"The split of the edges comes from {table.title(self.split)}.")
        for comment in table.comments[:10]:  # a header's count of edges is only ever compared
            match = re.search(r"^%\s*(\d+) \d+ \d+$" if self.konect else r"Edges: *(\d+)", comment)
            if match and len(table) not in (int(match[1][:30]), 2 * int(match[1][:30])):
                says = f"but says {comment[:80]!r}."
                return [*notes, f"Warning: {table.label} has {len(table):,} edges, {says}"]
        return notes


def combined(tables: Sequence[EdgeTable], graph: Graph, relations: list[str] | None) -> Dataset:
    """`graph` has the tables' rows as its edges, in order. `relations` are a schema's names."""
    data, found = Dataset(graph), [each.features() for each in tables]
    for each, features in zip(tables, found):
        data.notes += each.described() + features.notes
    data.edge_attr, data.edge_feature_names = found[0].matrix, found[0].names
    starts = np.cumsum([0, *(len(each.table) for each in tables)])
    names = list(dict.fromkeys(name for features in found for name in features.names))
    if len(tables) > 1 and names:  # a column that a table lacks is 0 there
        data.edge_attr = np.zeros((graph.num_edges, len(names)), np.float32)
        data.edge_feature_names = tuple(names)
        for features, start, end in zip(found, starts, starts[1:]):
            if features.names:
                data.edge_attr[start:end, places(names, features.names, False)] = features.matrix
    if len(timed := [each.times for each in tables if each.times is not None]) == len(tables):
        data.edge_time = np.concatenate(timed)
    elif timed:
        lacking = next(each.table.label for each in tables if each.times is None)
        if tables[0].schema["time_given"]:
            raise DataError(f"{lacking} lacks the --time-column, which all edges of a graph need.")
        data.notes.append(f"Warning: the edges have no times, since {lacking} has none.")
    if len({each.name for each in tables}) > 1 or any(e.relation is not None for e in tables):
        _add_relations(data, tables, relations)
    if any(each.part or each.parts is not None for each in tables):
        parts = np.concatenate([_parts(each) for each in tables])
        data.level = "edge"
        data.train, data.val, data.test = (np.flatnonzero(parts == k) for k in range(3))
    return data


def _parts(edges: EdgeTable) -> np.ndarray:
    if edges.part is None and edges.parts is not None:
        return edges.parts
    return np.full(len(edges.table), SPLITS.index(edges.part or "train"))


def _add_relations(data: Dataset, tables: Sequence[EdgeTable], known: list[str] | None) -> None:
    found = [
        ([each.name], np.zeros(len(each.table), int), False)
        if each.relation is None
        else categories(each.table, each.relation, each.options.letter_case or "keep")
        for each in tables
    ]
    every = dict.fromkeys(name for names, _, _ in found for name in names if name)
    names, types = known or list(every), []
    for each, (own, codes, fold) in zip(tables, found):
        types.append(places(names, own, fold)[codes])
        if (types[-1] < 0).any():
            if each.relation is None:
                raise DataError(f"{each.table.label} lacks a column of relations.")
            row = int(types[-1].argmin())
            raise each.table.fault(row, each.relation, "which is not a known relation.")
    data.edge_type, data.relation_names = np.concatenate(types), tuple(names)
