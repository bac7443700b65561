"""Columns to a matrix of features, and the schema that does the same to another table."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gdsl.errors import DataError
from gdsl.io.faults import Faults
from gdsl.io.options import Options
from gdsl.io.tables import words
from gdsl.io.tables.numbers import looks_numeric, read_numbers
from gdsl.io.tables.table import Table
from gdsl.io.tables.times import DATE, read_seconds

# A text column is a category if it has few values, or more that each occur twice on average.
_FEW, _MOST_CATEGORIES, _MOST_CELLS = 20, 1000, 2**28
_SECONDS_IN_A_DAY = 86_400
_FLOAT32 = np.finfo(np.float32)


class Features(NamedTuple):
    matrix: Any  # None where there are no columns
    names: tuple[str, ...]
    schema: list[dict[str, Any]]
    notes: list[str]


def read_features(
    table: Table,
    columns: Sequence[int],
    options: Options,
    schema: list[dict[str, Any]] | None = None,
    *,
    categorical: bool = False,
    optional: bool = False,
    gaps: str | None = None,
) -> Features:
    """With `optional`, an empty column is left out, as free text always is.

    `gaps` is "zero" or "mean" where a missing number is no fault. It is then filled in so, and
    marked in a column of its own, unless `--fill` says what to do.
    """
    ignored = {table.find(name) for name in options.ignore}
    chosen = {table.find(name) for name in options.categorical}
    categorical = categorical or "all" in options.categorical
    reader = _Reader(table, options, gaps)
    plan: list[tuple[int, Any]] = [(j, None) for j in columns if j not in ignored]
    if schema is not None:
        plan = list(zip(_matched(table, columns, schema), schema))
    with Faults() as faults:
        for j, spec in plan:
            with faults.noted():
                if spec["kind"] == "category" if spec else categorical or j in chosen:
                    reader.add_category(j, spec)
                elif spec and spec["kind"] == "date":
                    reader.add_dates(j, spec)
                else:
                    reader.add_inferred(j, spec, optional)
    if left := sorted(set(columns) - {j for j, _ in plan}):
        reader.notes.append(f"{table.label}: left out {table.listed(left)}.")
    matrix = np.hstack(reader.blocks, dtype=np.float32) if reader.blocks else None
    return Features(matrix, tuple(reader.names), reader.schema, reader.notes)


def _matched(table: Table, columns: Sequence[int], schema: list[dict[str, Any]]) -> list[int]:
    found = [table.find(spec["name"]) for spec in schema]
    nameless = all(spec["name"].startswith("column ") for spec in schema) or not table.has_header
    if None in found and nameless and len(columns) == len(schema):
        return list(columns)
    if lacking := [repr(spec["name"]) for spec, j in zip(schema, found) if j not in columns]:
        raise DataError(
            f"{table.label} lacks the feature {', '.join(lacking[:12])}, which the first data set "
            f"had. It has {table.listed(columns) or 'none'}."
        )
    return [j for j in found if j is not None]


def categories(
    table: Table, column: int, letter_case: str | None
) -> tuple[list[str], np.ndarray, bool]:
    """A column's sorted values, each row's place among them, and whether case was folded."""
    values, codes = table.distinct(column)
    spellings: dict[str, list[int]] = {}
    for k in np.argsort(-np.bincount(codes, minlength=len(values)), kind="stable"):
        spellings.setdefault(words.loose(values[k]), []).append(k)
    fold = letter_case == "fold" or spellings.keys() <= words.TRUTHS.keys() | words.MISSING
    for usual, *others in spellings.values():
        if others and not fold and letter_case is None:
            raise table.fault(
                int((codes == others[0]).argmax()),
                column,
                f"and elsewhere {values[usual]!r}. If they are the same, pass --letter-case fold, "
                "and if not, --letter-case keep.",
            )
    if fold:
        values = [values[spellings[words.loose(value)][0]] for value in values]
    names = sorted(set(values), key=_natural)
    return names, places(names, values, False)[codes], fold


def places(names: Sequence[str], values: Sequence[str], fold: bool) -> np.ndarray:
    spelling = words.loose if fold else str
    place = {spelling(name): k for k, name in enumerate(names)}
    return np.array([place.get(spelling(value), -1) for value in values], np.int64)


def _natural(value: str) -> tuple[float, str, str]:
    number = float(value) if re.fullmatch(r"-?\d+(\.\d+)?", value) else np.inf
    return number, value.casefold(), value


def check_one_hot(table: Table, column: int, count: int) -> None:
    """Each of `count` values is about to get a dense column, so names would fill the memory."""
    if count > _MOST_CATEGORIES and count * len(table) > _MOST_CELLS:
        raise DataError(
            f"{table.label}: {table.title(column)} has {count:,} different values, too many to "
            f"give each a column in {len(table):,} rows."
        )


def as_float32(table: Table, column: int, values: np.ndarray) -> np.ndarray:
    if (large := np.abs(values) > _FLOAT32.max).any():
        raise table.fault(int(large.argmax()), column, "which is not a finite float32 number.")
    return values.astype(np.float32)


def _is_free_text(name: str, texts: list[str], cells: int) -> bool:
    """Whether the different `texts` in that many cells are names or prose, and no categories."""
    if len(texts) > min(_MOST_CATEGORIES, max(_FEW, cells // 2)) or any("\n" in t for t in texts):
        return True
    is_prose = sum(len(text.split()) for text in texts) >= 4 * len(texts)
    is_named = not words.FREE_TEXT.isdisjoint([words.plain(name), *re.split("[_ ]", name.lower())])
    return (is_prose and len(texts) > _FEW) or ((is_prose or is_named) and 2 * len(texts) > cells)


class _Reader:
    def __init__(self, table: Table, options: Options, gaps: str | None) -> None:
        self.table, self.options, self.gaps = table, options, gaps
        self.blocks: list[np.ndarray] = []
        self.names: list[str] = []
        self.schema: list[dict[str, Any]] = []
        self.notes: list[str] = []

    def add_inferred(self, j: int, spec: dict[str, Any] | None, optional: bool) -> None:
        table = self.table
        values, is_text = read_numbers(table, j)
        if optional and spec is None and self._says_nothing(j, values):
            return self.notes.append(f"{table.label}: left out {table.title(j)}, which is empty.")
        if not is_text.any():
            return self._add_numbers(j, values, spec)
        option = table.handle(j)
        advice = f"Pass --categorical {option} to one-hot encode it, or --ignore {option}."
        row = int(is_text.argmax())
        if spec is not None:
            raise table.fault(row, j, "but it was a column of numbers in the first data set.")
        numbers = np.count_nonzero(~np.isnan(values))
        counts = table.text(j).filter(is_text).value_counts()
        texts, filled = counts.field("values").to_pylist(), int(is_text.sum())
        if all(map(DATE.match, texts)) and not numbers:
            return self._add_dates_if_used(j)
        if not numbers and all(map(looks_numeric, texts)):
            raise table.fault(row, j, f"which is not a plain number. Correct it. Or: {advice}")
        if numbers <= filled and (
            _is_free_text(table.names[j], texts, filled) or any(map(DATE.match, texts))
        ):
            return self.notes.append(f"{table.label}: left out {table.title(j)}, which holds text.")
        if numbers and not self._only_truths(j, values):
            raise table.fault(row, j, f"but other rows hold numbers. Correct it. Or: {advice}")
        self.add_category(j, None)

    def _add_dates_if_used(self, j: int) -> None:
        left_out = f"{self.table.label}: left out {self.table.title(j)}"
        if not self.options.auto:
            return self.notes.append(f"{left_out}, which holds dates.")
        try:
            self.add_dates(j, None)
        except DataError as error:
            self.notes.append(f"Warning: {left_out}, since {error}")

    def add_dates(self, j: int, spec: dict[str, Any] | None) -> None:
        table = self.table
        texts, codes = table.distinct(j)
        given = np.array([text.casefold() not in words.MISSING for text in texts], bool)[codes]
        days = np.full(len(table), np.nan)
        if given.any():
            dated = table.only(given)
            try:
                days[given] = read_seconds(dated, j, None) / _SECONDS_IN_A_DAY
            except DataError:  # --time-format may be meant for another column
                if self.options.time_format is None:
                    raise
                days[given] = read_seconds(dated, j, self.options.time_format) / _SECONDS_IN_A_DAY
        self._add_numbers(j, days, spec, "date")
        self.notes.append(f"{table.label}: {table.title(j)} is in days since 1970.")

    def _says_nothing(self, j: int, values: np.ndarray) -> bool:
        """NetworkX writes `{}` for an edge with no attributes."""
        no_numbers = bool(np.isnan(values).all())
        return no_numbers and set(self.table.text(j).unique()[:3].to_pylist()) <= {"", "{}"}

    def _only_truths(self, j: int, values: np.ndarray) -> bool:
        """`yes` and `no` beside `maybe` are three categories."""
        texts = self.table.text(j).filter(~np.isnan(values)).unique().to_pylist()
        return all(text.casefold() in words.TRUTHS for text in texts)

    def _add_numbers(
        self, j: int, values: np.ndarray, spec: dict[str, Any] | None, kind: str = "number"
    ) -> None:
        table = self.table
        numbers, missing = as_float32(table, j, values), np.isnan(values)
        fill = spec["fill"] if spec else None
        if fill is None and self.options.fill:
            by_mean = self.options.fill == "mean" and not missing.all()
            fill = float(values[~missing].mean()) if by_mean else 0.0
        marks = spec.get("marks", False) if spec else fill is None and self.gaps and missing.any()
        if fill is None and self.gaps:
            # A mean over edges or graphs would hold a trace of those that are held out.
            by_mean = (self.gaps == "mean" or not missing.any()) and not missing.all()
            fill = float(values[~missing].mean()) if by_mean else 0.0
        if missing.any():
            self._allow_missing(j, missing, fill is not None)
            numbers[missing] = fill
        if (np.abs(values) > 2**24).any() and (numbers != values)[~missing].any():
            self.notes.append(f"{table.label}: {table.title(j)} is rounded to float32's 7 digits.")
        name = spec["name"] if spec else table.names[j]
        self._add(numbers[:, None], [name], {"name": name, "kind": kind, "fill": fill})
        if marks:
            self.schema[-1]["marks"] = True
            self.blocks.append(missing[:, None])
            self.names.append(f"{name} missing")
            self.notes.append(f"{table.label}: the feature '{name} missing' is 1 where it was.")

    def add_category(self, j: int, spec: dict[str, Any] | None) -> None:
        table = self.table
        found, codes, fold = categories(table, j, "keep" if spec else self.options.letter_case)
        if spec is None:
            values = [value for value in found if value]
            spec = {"name": table.names[j], "kind": "category", "values": values, "fold": fold}
            spec["fill"] = 0.0 if self.options.fill else None
        fills = spec["fill"] is not None or self.options.fill is not None or self.gaps is not None
        empty = np.array([not value for value in found], bool)[codes]
        codes = places(spec["values"], found, spec["fold"])[codes]
        if (unseen := (codes < 0) & ~empty).any() and not fills:
            problem = "which the first data set never had. To encode it as zeros: --fill zero"
            raise table.fault(int(unseen.argmax()), j, problem)
        if (codes < 0).any():
            self._allow_missing(j, codes < 0, fills)
        count = len(spec["values"])
        check_one_hot(table, j, count)
        self.notes.append(f"{table.label}: {table.title(j)} is one-hot, with {count} values.")
        names = [f"{spec['name']}={value}" for value in spec["values"]]
        self._add(codes[:, None] == np.arange(count), names, spec)

    def _allow_missing(self, j: int, missing: np.ndarray, allowed: bool) -> None:
        table, count = self.table, int(missing.sum())
        if not allowed:
            raise table.fault(
                int(missing.argmax()),
                j,
                f"so a feature is missing ({count:,} in this column). Fill it in, or pass "
                f"--fill zero, --fill mean or --ignore {table.handle(j)}.",
            )
        self.notes.append(f"{table.label}: filled in {count:,} values of {table.title(j)}.")

    def _add(self, block: np.ndarray, names: list[str], spec: dict[str, Any]) -> None:
        self.blocks.append(block)
        self.names += names
        self.schema.append(spec)
