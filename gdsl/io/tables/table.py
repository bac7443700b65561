"""`Table`: columns that know their file and lines. Text stays as written until it is used."""

from __future__ import annotations

import contextlib
import csv
import itertools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from gdsl.errors import DataError
from gdsl.io.csv_writer import FORMULA
from gdsl.io.options import TextOptions
from gdsl.io.sources import Source, line_at
from gdsl.io.tables import words
from gdsl.io.tables.arrow import pa, pc, pcsv, pq
from gdsl.io.tables.headers import ragged
from gdsl.io.tables.layout import Layout, find_layout

_BLOCK = 2**20


@dataclass(eq=False)
class Table:
    label: str
    names: list[str]  # "column 3" where the file gives none
    columns: list[Any]  # Arrow chunked arrays
    has_header: bool
    facts: list[str]
    layout: Layout | None = None
    decimal: str | None = None
    kept: np.ndarray | None = None  # each row's place among all, if blank ones were removed
    memory: dict[str, Any] = field(default_factory=dict)
    id_spaces: dict[int, str] = field(default_factory=dict)  # as Neo4j's headers name them
    # For a column, ids that the file declares though no row has them.
    declared: dict[int, Any] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.columns[0])

    @property
    def note(self) -> str:
        return f"{self.label}: {len(self):,} rows, {', '.join(self.facts)}."

    @property
    def comments(self) -> list[str]:
        return self.layout.comments if self.layout else []

    @property
    def header_line(self) -> int:
        found = (re.fullmatch(r"header on line (\d+)", fact) for fact in self.facts)
        return next((int(match[1]) for match in found if match), 1)

    def thing(self, column: int) -> str | None:
        """What a column of ids holds, if its name says."""
        return self.id_spaces.get(column) or words.thing(self.names[column])

    def only(self, rows: np.ndarray) -> Table:
        """The rows that a mask picks, which still know their lines."""
        kept = np.flatnonzero(rows) if self.kept is None else self.kept[rows]
        return replace(self, columns=[column.filter(rows) for column in self.columns], kept=kept)

    def where(self, row: int) -> str:
        row = int(row if self.kept is None else self.kept[row])
        if self.layout is not None:
            with contextlib.suppress(csv.Error, StopIteration):
                found = next(itertools.islice(self.layout.rows(), row, None))
                return f"{self.label}, line {found.line}"
        return f"{self.label}, row {row + 1}"

    def title(self, column: int) -> str:
        name = self.names[column]
        return name if name == f"column {column + 1}" else f"column {name!r}"

    def handle(self, column: int) -> str:
        """What to call a column in an option."""
        name = self.names[column]
        return name if re.fullmatch(r"(?!\d+$)[\w.-]+", name) else repr(name)

    def fault(self, row: int, column: int, problem: str) -> DataError:
        value = self.columns[column][int(row)].as_py()
        shown = "is empty" if value in (None, "") else f"is {str(value)[:60]!r}"
        return DataError(f"{self.where(row)}: {self.title(column)} {shown}, {problem}")

    def find(self, wanted: Any) -> int | None:
        """A column by its name in any letter case, or by its number from 1."""
        wanted = str(wanted)
        for spelling in (str.strip, str.casefold, words.plain):
            found = [j for j, name in enumerate(self.names) if spelling(name) == spelling(wanted)]
            if len(found) == 1:
                return found[0]
        number = wanted.removeprefix("column ") if not self.has_header else wanted
        return (
            int(number) - 1 if number.isdecimal() and 0 < int(number) <= len(self.names) else None
        )

    def column(self, wanted: Any, option: str) -> int:
        if (found := self.find(wanted)) is None:
            raise DataError(
                f"{self.label} has no column {wanted!r} for {option}. It has {self.listed()}."
            )
        return found

    def called(self, names: frozenset[str]) -> list[int]:
        return [j for j, name in enumerate(self.names) if words.core(name) in names]

    def listed(self, columns: Sequence[int] | None = None) -> str:
        names = self.names if columns is None else [self.names[j] for j in columns]
        return ", ".join(names[:12]) + ", ..." * (len(names) > 12)

    def unused(self, taken: Sequence[int | None] = ()) -> list[int]:
        """The other columns, but for nameless ones that are empty or only count the rows."""
        others = [j for j in range(len(self.names)) if j not in taken]
        return [j for j in others if not self._is_filler(j)]

    def _is_filler(self, column: int) -> bool:
        name = self.names[column]
        if name == "__index_level_0__" or re.fullmatch(r"Unnamed: \d+", name):
            return True
        if name != f"column {column + 1}" or not len(self):
            return False
        first = str(self.columns[column][0].as_py()).strip()
        if first == "":
            return bool(pc.all(pc.equal(self.text(column), "")).as_py())
        if column or not self.has_header or len(self.names) < 3 or first not in ("0", "1"):
            return False
        counting = pa.array(np.arange(len(self)) + int(first)).cast(pa.string())
        return bool(pc.all(pc.equal(self.text(0), counting)).as_py())

    def text(self, column: int) -> Any:
        """The cells without the spaces around them, and "" for a null."""
        try:
            cells = self.columns[column].cast(pa.string())
        except pa.ArrowException:
            raise DataError(
                f"{self.label}: {self.title(column)} holds {self.columns[column].type}, which is "
                f"neither text nor a number. Leave it out: --ignore {self.handle(column)}"
            ) from None
        return pc.utf8_trim_whitespace(cells.fill_null(""))

    def distinct(self, column: int) -> tuple[list[str], np.ndarray]:
        """The different texts in a column, and which one each row holds."""
        encoded = pc.dictionary_encode(self.text(column)).combine_chunks()
        values, codes = encoded.dictionary, encoded.indices.to_numpy()
        self.refuse_line_breaks(column, values, codes)
        return unescaped(values).to_pylist(), codes

    def refuse_line_breaks(self, column: int, values: Any, codes: np.ndarray) -> None:
        if self.layout is not None:
            broken = pc.match_substring(values, "\n").to_numpy(zero_copy_only=False)
            if broken.any() and (rows := broken[codes]).any():
                problem = "which runs over several lines. Is a quote not closed?"
                raise self.fault(int(rows.argmax()), column, problem)


def matches(texts: Any, pattern: str) -> np.ndarray:
    return pc.match_substring_regex(texts, pattern).to_numpy(zero_copy_only=False)


def unescaped(texts: Any) -> Any:
    """Without the apostrophe that keeps a spreadsheet from taking text for a formula."""
    if not pc.any(pc.starts_with(texts, "'")).as_py():
        return texts
    return pc.replace_substring_regex(texts, f"^'({FORMULA})", r"\1", max_replacements=1)


def read_table(
    source: Source,
    options: TextOptions,
    is_id: Callable[[str], bool] | None = None,
    keep_blank_rows: bool = False,
) -> Table:
    """Read delimited text or Parquet."""
    if source.content[:4] == b"PAR1" and source.content[4:5] == b"\x15":
        return _read_parquet(source)
    if source.is_sheet:
        options = replace(options, separator=",", encoding="utf-8")
    layout = find_layout(source, options, is_id)
    columns = _parsed(source.label, layout)
    given = unescaped(pa.array(layout.names or [""] * layout.width)).to_pylist()
    names = [" ".join(name.split()) or f"column {j + 1}" for j, name in enumerate(given)]
    table = Table(
        source.label, names, columns, bool(layout.names), layout.facts, layout, options.decimal
    )
    if any(map(words.NEO4J.fullmatch, names)):
        _read_neo4j_header(table)
    if names[1:2] == names[:1] and words.is_id_name(names[0]):  # the two ends of an edge
        names[:2] = f"{names[0]} 1", f"{names[0]} 2"
    if len(set(names)) < len(names):
        twice = next(name for j, name in enumerate(names) if name in names[:j])
        raise DataError(
            f"{source.label} has two columns named {twice!r}. If it has no header: --header no"
        )
    if not keep_blank_rows and any(map(_has_empty_cell, columns[0].chunks)):
        filled = np.zeros(len(table), bool)
        for column in range(len(columns)):
            filled |= pc.not_equal(table.text(column), "").to_numpy()
        return table.only(filled)
    return table


def _read_neo4j_header(table: Table) -> None:
    """`:START_ID(Shop)` is the source, with the ids of shops, and `km:int` is km."""
    roles = {"startid": "source", "endid": "target", "id": "id", "type": "type", "label": "label"}
    for j, name in enumerate(table.names):
        if not (match := words.NEO4J.fullmatch(name)):
            table.names[j] = re.sub(r"(?<=.):\w+(\[\])?$", "", name)
            continue
        table.names[j] = roles.get(words.plain(match[2]), f"Unnamed: {j}")  # which is passed over
        if match[2] == "IGNORE":
            table.facts.append(f"{name} left out")
        elif match[3]:
            table.id_spaces[j] = match[3].casefold()


def offsets_of(strings: Any) -> np.ndarray:
    return np.frombuffer(strings.buffers()[1], np.int32, len(strings) + 1, 4 * strings.offset)


def _has_empty_cell(strings: Any) -> bool:
    offsets = offsets_of(strings)
    return bool((offsets[1:] == offsets[:-1]).any())


def _parsed(label: str, layout: Layout) -> list[Any]:
    if layout.start >= len(layout.content):
        return [pa.chunked_array([], pa.string())] * layout.width
    quoted = layout.content.find(b'"', layout.start) >= 0
    if quoted and layout.content.count(b'"', layout.start) % 2:
        _refuse_open_quote(label, layout)
    try:
        return _by_arrow(layout, quoted, max(_BLOCK, 1024 * layout.width))
    except pa.ArrowInvalid:
        pass
    # Lines of only spaces or separators are rare, so they are looked for only now.
    blank = rb"(?m)^[ \t%b]+(?=\r?$)" % re.escape(layout.separator.encode())
    head, body = layout.content[: layout.start], layout.content[layout.start :]
    layout.content = head + re.sub(blank, b"", body)
    try:
        return _by_arrow(layout, quoted, 64 * _BLOCK)
    except pa.ArrowInvalid as error:
        reason = str(error)
    try:
        for row in layout.rows():
            if len(row.cells) != layout.width:
                raise ragged(label, row, layout.width)
    except csv.Error as error:
        reason = str(error)
    raise DataError(f"Cannot read {label} as a table: {reason[:200]}.")


def _by_arrow(layout: Layout, quoted: bool, block: int) -> list[Any]:
    # All as text, since inferring types would make one id of `007` and `7`.
    names = [str(j) for j in range(layout.width)]
    return pcsv.read_csv(
        pa.BufferReader(pa.py_buffer(layout.content)[layout.start :]),
        pcsv.ReadOptions(column_names=names, block_size=block),
        pcsv.ParseOptions(delimiter=layout.separator, newlines_in_values=quoted),
        pcsv.ConvertOptions(check_utf8=False, column_types=dict.fromkeys(names, pa.string())),
    ).columns


def _refuse_open_quote(label: str, layout: Layout) -> None:
    opening = rb'(?<![^\n%b])"(?:[^"]|"")*+("?)' % re.escape(layout.separator.encode())
    for match in re.compile(opening).finditer(layout.content, layout.start):
        if not match[1]:
            line = line_at(layout.content, match.start())
            raise DataError(f"{label}, line {line}: a quote is not closed.")


def _read_parquet(source: Source) -> Table:
    try:
        file = pq.ParquetFile(pa.BufferReader(source.content))
        groups = [file.metadata.row_group(g) for g in range(file.metadata.num_row_groups)]
        # Not by column: PyArrow aborts the process if it is asked about a damaged one.
        size = sum(max(4 * g.num_rows * g.num_columns, g.total_byte_size) for g in groups)
        source.limit.spend(size, source.label)
        stored = file.read()
        stored.validate(full=True)
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise DataError(f"Cannot read {source.label} as Parquet: {error}") from None
    if not stored.num_columns:
        raise DataError(f"{source.label} holds no columns.")
    table = Table(source.label, [], [], True, ["Parquet"])
    for name, column in zip(stored.column_names, stored.columns):
        is_list = pa.types.is_list(column.type) or pa.types.is_fixed_size_list(column.type)
        is_list = is_list or pa.types.is_large_list(column.type)
        if is_list and not column.null_count and len(pc.unique(pc.list_value_length(column))) == 1:
            for k in range(len(column[0])):  # a vector in each row
                table.names.append(f"{name} {k}")
                table.columns.append(pc.list_element(column, k))
        else:
            table.names.append(name)
            table.columns.append(column)
    return table
