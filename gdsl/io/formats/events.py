"""Files of timed events: SNAP's and KONECT's, CSV and its kin, and JODIE's layout."""

from __future__ import annotations

import dataclasses
import os
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from gdsl.errors import DataError
from gdsl.io import ids as id_sets
from gdsl.io.options import SCHEMA_VERSION, TEXT_LAYOUT, Options, flag
from gdsl.io.sources import open_single
from gdsl.io.tables import words
from gdsl.io.tables.arrow import pc
from gdsl.io.tables.ends import end_columns, is_known_pair
from gdsl.io.tables.features import read_features
from gdsl.io.tables.numbering import number_ids
from gdsl.io.tables.numbers import read_numbers
from gdsl.io.tables.table import Table, read_table
from gdsl.io.tables.times import holds_dates, join_dates_and_clocks, read_times

LAYOUT = ("src_column", "dst_column", "time_column", "time_format", *TEXT_LAYOUT)
_OPTIONS = (
    *LAYOUT, "bipartite", "text_ids", "categorical", "ignore", "fill", "letter_case", "max_bytes",
    "schema",
)  # fmt: skip
# Its header has one name for all the features.
_JODIE = re.compile(
    rb"(?im)\W*(\w+)\W+(\w+)\W+(\w+)\W+(state_label)\W+(?:comma.separated|\w*feat(?:ure)?s\W*$)"
)
_PREPROCESSED = ["u", "i", "ts", "label", "idx"]  # what TGAT's and TGN's scripts make of JODIE's
_UNIX_TIMES_FROM = 1e8  # 1973


class Pairs(NamedTuple):
    """Two vertices and a time in each row."""

    src: np.ndarray
    dst: np.ndarray
    time: np.ndarray  # int64 or float64

    def take(self, rows: Any) -> Pairs:
        return Pairs(*(column[rows] for column in self))


@dataclasses.dataclass(frozen=True)
class Events:
    """In order of time. Vertices are numbered as they appear, so no event renumbers the past."""

    pairs: Pairs
    features: np.ndarray | None = None
    ticks: int = 1  # how many of `pairs.time` make one of the file's units, or a second of a date
    name: str = "events"
    schema: dict[str, Any] = dataclasses.field(default_factory=dict)  # reads another file alike
    notes: list[str] = dataclasses.field(default_factory=list)

    def __len__(self) -> int:
        return len(self.pairs.time)

    @property
    def num_vertices(self) -> int:
        return int(max(self.pairs.src.max(), self.pairs.dst.max())) + 1

    @property
    def num_features(self) -> int:
        return 0 if self.features is None else self.features.shape[1]

    def take(self, rows: Any) -> Events:
        features = None if self.features is None else self.features[rows]
        return dataclasses.replace(self, pairs=self.pairs.take(rows), features=features)


class EventFile:
    """A table, and which of its columns hold the source, the target and the time.

    The keywords are `load_dataset`'s for a table of edges, with `time_column`, `time_format` and
    `bipartite`.
    """

    def __init__(self, path: str | os.PathLike[str], **keywords: Any) -> None:
        for name in sorted(keywords.keys() - _OPTIONS):
            raise DataError(f"{flag(name)} does not apply to a file of events.")
        named, self.form = keywords.pop("time_column", None), keywords.pop("time_format", None)
        bipartite = keywords.pop("bipartite", None)
        self.options = options = Options.from_keywords(keywords)
        if isinstance(path, Mapping):
            raise DataError("Events come from one file. Give it as --edges FILE, with no name.")
        source = open_single(path, options.max_bytes)
        jodie = _JODIE.match(source.content)
        layout = {"skip_rows": 1, "header": False} if jodie else {}
        self.name = source.stem
        self.table = table = read_table(source, options.text("edges", **layout))
        if not len(table):
            raise DataError(f"{table.label} holds no rows.")
        if len(table.names) < 3:
            raise DataError(
                f"{table.label} has only {table.listed()}, but an event needs a source, a target "
                "and a time. Does it need --separator?"
            )
        konect = re.match(r"%\s*(asym|sym|bip)\b", table.comments[0]) if table.comments else None
        if jodie:
            table.names[:4] = [name.decode() for name in jodie.groups()[: len(table.names)]]
        elif konect and not table.has_header and len(table.names) == 4:
            table.names[2:] = "weight", "time"
        _name_an_index(table)
        join_dates_and_clocks(table)
        self.time = _time_column(table, named)
        others = dataclasses.replace(options, ignore=(*options.ignore, self.time + 1))
        self.src, self.dst, _ = end_columns(table, others)
        if self.time in (self.src, self.dst):
            raise DataError(f"{table.title(self.time)} cannot be both the time and a vertex.")
        two_kinds = is_known_pair(table, self.src, self.dst)
        if bipartite is None:
            bipartite = two_kinds or (konect is not None and konect[1] == "bip")
        self.bipartite = options.schema.get("bipartite", bool(bipartite))

    def written(self) -> list[np.ndarray]:
        """The sources, the targets and the times, as the file spells them."""
        found = (self.table.distinct(j) for j in (self.src, self.dst, self.time))
        return [np.array(values, object)[codes] for values, codes in found]

    def events(self) -> Events:
        return self.events_and(None)[0]

    def events_and(self, queries: EventFile | None) -> tuple[Events, list[Pairs]]:
        """With the rows of `queries` in their own order, under the same numbers and clock."""
        files = [self] if queries is None else [self, queries]
        forms = [file.form or self.form for file in files]
        times = read_times([(file.table, file.time) for file in files], forms)
        order = np.argsort(times.values[0], kind="stable")
        ends, notes = self._ends(files)
        ends[0], times.values[0] = ends[0][order], times.values[0][order]
        columns = zip((each.T.copy() for each in _as_they_appear(ends)), times.values)
        own, *asked = (Pairs(src, dst, time) for (src, dst), time in columns)
        table, options = self.table, self.options
        if options.schema.get("dates", times.are_dates) != times.are_dates:
            kind = "numbers" if times.are_dates else "dates"
            raise table.fault(0, self.time, f"but the first file's times were {kind}.")
        # JODIE's label says what became of the user, which is known only later.
        unread = ["label", "idx"] if table.names[-5:] == _PREPROCESSED else ["state_label"]
        rest = table.unused([self.src, self.dst, self.time, *map(table.find, unread)])
        found = read_features(table, rest, options, options.schema.get("features"), optional=True)
        options.found_in(table.find)
        options.refuse_unfound()
        src, dst, time = map(table.title, (self.src, self.dst, self.time))
        notes += [table.note, f"Events run from {src} to {dst}, at the time in {time}."]
        notes += ["Sources and targets are different vertices."] * self.bipartite
        notes += ["The rows were sorted by time."] * bool((np.diff(order) < 0).any())
        schema = {"features": found.schema, "bipartite": self.bipartite, "dates": times.are_dates}
        if not options.has_old_schema:
            schema["version"] = SCHEMA_VERSION
        features = None if found.matrix is None else found.matrix[order]
        return Events(own, features, times.ticks, self.name, schema, notes + found.notes), asked

    def _ends(self, files: list[EventFile]) -> tuple[list[np.ndarray], list[str]]:
        """For each file, a row of two codes for each event. And warnings about the ids."""
        sides = [(f.table, f.src) for f in files], [(f.table, f.dst) for f in files]
        codes: list[np.ndarray] = []
        notes, taken = [], 0
        for columns in sides if self.bipartite else [sides[0] + sides[1]]:
            found = number_ids(columns, self.options.text_ids)
            codes += [each.codes + taken for each in found]
            notes += id_sets.warnings(found[0].ids)
            taken += len(found[0].ids)
        return [np.stack(codes[k :: len(files)], 1) for k in range(len(files))], notes


def _as_they_appear(parts: list[np.ndarray]) -> list[np.ndarray]:
    firsts = np.unique(np.concatenate(parts), return_index=True)[1]
    number = np.argsort(np.argsort(firsts)).astype(np.int32)
    return [number[part] for part in parts]


def _name_an_index(table: Table) -> None:
    """pandas writes row numbers under no name. Once sorted or filtered, they do not count up."""
    if table.has_header and len(table.names) > 3 and table.names[0] == "column 1":
        cells = table.text(0)
        if pc.all(pc.utf8_is_decimal(cells)).as_py() and len(pc.unique(cells)) == len(table):
            table.names[0] = "Unnamed: 0"  # so it is passed over


def _time_column(table: Table, named: Any) -> int:
    """By its name, or else by the surest sign that just one column shows."""
    if named is not None:
        return table.column(named, "--time-column")
    columns = table.unused()
    found = table.called(words.TIMES) or [j for j in columns if holds_dates(table, j)]
    if not found and len(table.names) == 3:
        is_other = words.core(table.names[2]) in words.MEASURES or _may_start_with_time(table)
        found = [] if is_other else [2]
    elif not found:
        found = [j for j in columns[2:] if _is_unix(table, j)]
        found = found or [j for j in columns[2:] if _rises(table, j)]
    if len(found) != 1:
        raise DataError(
            f"{table.label} has {table.listed(found or columns)}. Say which is the time, by its "
            "name or its number: --time-column COLUMN"
        )
    return found[0]


def _may_start_with_time(table: Table) -> bool:
    """Whether the first of three columns looks more like times than the last, as in `t i j`."""
    if _is_unix(table, 0, unlike=2):
        return True
    if table.has_header or not _rises(table, 0) or _rises(table, 2):
        return False
    first, second, third = (np.unique(_numbers(table, j)) for j in range(3))
    return _overlap(second, third) > max(0.5, 2 * _overlap(first, second))


def _overlap(first: np.ndarray, second: np.ndarray) -> float:
    return len(np.intersect1d(first, second)) / max(1, len(np.union1d(first, second)))


def _numbers(table: Table, column: int) -> np.ndarray:
    values = read_numbers(table, column)[0]
    return values[~np.isnan(values)]


def _is_unix(table: Table, column: int, unlike: int | None = None) -> bool:
    values = _numbers(table, column)
    large = len(values) > 0 and bool(values.min() >= _UNIX_TIMES_FROM)
    return large and (unlike is None or not _is_unix(table, unlike))


def _rises(table: Table, column: int) -> bool:
    steps = np.diff(_numbers(table, column))
    return bool((steps >= 0).all() and steps.any())
