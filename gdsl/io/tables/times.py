"""Columns of times: whole numbers, decimals or dates, with their order kept exactly."""

from __future__ import annotations

import re
from collections.abc import Sequence
from datetime import datetime
from typing import Any, NamedTuple

import numpy as np

from gdsl.errors import DataError
from gdsl.io.tables.arrow import pa, pc
from gdsl.io.tables.numbers import read_numbers
from gdsl.io.tables.table import Table, matches

_NANOSECONDS = 10**9
_YEAR_FIRST = r"^(\d{4})[-/.](\d\d?)[-/.](\d\d?)"
_YEAR_LAST = r"^(\d\d?)[-/.](\d\d?)[-/.](\d{4})"
_MONTHS = "jan feb mar apr may jun jul aug sep oct nov dec".split()
_MONTH = rf"(?:{'|'.join(_MONTHS)})[a-z]*\.?"
DATE = re.compile(
    r"(?i)\d{4}[-/.]\d\d?[-/.]\d\d?\b|\d{4}-\d\d-\d\dT|\d\d?[-/.]\d\d?[-/.]\d{2,4}\b|"
    rf"(\d\d?[- ]{_MONTH}[- ]|{_MONTH} \d\d?,? )\d{{4}}\b"
)
_CLOCK = re.compile(r"\d\d?:\d\d")
_ZONE = r":\d\d(\.\d+)?(Z|[-+]\d\d(:?\d\d)?)$"
_FORMAT = "Give its form with --time-format, as in '%d/%m/%Y %H:%M'."


class Times(NamedTuple):
    values: list[np.ndarray]  # for each column, all int64 or all float64
    ticks: int  # how many of those make one of the file's units, or a second of a date
    are_dates: bool


def holds_dates(table: Table, column: int) -> bool:
    return len(table) > 0 and bool(DATE.match(_first(table, column)))


def holds_clock_times(table: Table, column: int) -> bool:
    return len(table) > 0 and bool(_CLOCK.match(_first(table, column)))


def join_dates_and_clocks(table: Table) -> None:
    """`2024-03-07` beside `09:05` is one time, which a space or a spreadsheet cut in two."""
    for j in range(len(table.names) - 1):
        if holds_dates(table, j) and holds_clock_times(table, j + 1):
            table.columns[j] = pc.binary_join_element_wise(table.text(j), table.text(j + 1), " ")
            table.columns[j + 1] = pc.utf8_slice_codeunits(table.text(j + 1), 0, 0)
            table.names[j + 1] = f"column {j + 2}"  # nameless and empty, so it is passed over


def _first(table: Table, column: int) -> str:
    return str(table.columns[column][0].as_py()).strip()


def read_times(columns: Sequence[tuple[Table, int]], forms: Sequence[str | None]) -> Times:
    """Several columns on one scale. Each may have a form, as `strptime` takes it."""
    dated = [form is not None or holds_dates(*column) for column, form in zip(columns, forms)]
    if any(dated):
        if not all(dated):
            table, column = columns[dated.index(not dated[0])]
            raise table.fault(0, column, f"but the other times are {_kind(dated[0])}.")
        return Times(_dates(columns, forms), _NANOSECONDS, True)
    texts = [table.text(column) for table, column in columns]
    if whole := _fixed_point(texts, 0):
        return Times(whole, 1, False)
    floats = [_floats(*column) for column in columns]
    # Seconds with nine decimals have more digits than a float64.
    if exact := _fixed_point(texts, 9):
        distinct = [len(np.unique(np.concatenate(each))) for each in (floats, exact)]
        if distinct[0] < distinct[1]:
            return Times(exact, _NANOSECONDS, False)
    for (table, column), values in zip(columns, floats):
        if (rounded := np.abs(values) > 2**53).any():
            problem = "which is exact only if every time is written as a whole number within int64."
            raise table.fault(int(rounded.argmax()), column, problem)
    return Times(floats, 1, False)


def read_seconds(table: Table, column: int, form: str | None) -> np.ndarray:
    """Dates as seconds since 1970, and numbers as they are: int64 if all are whole."""
    (values,), ticks, _ = read_times([(table, column)], [form])
    if ticks == 1:
        return values
    return values / ticks if (values % ticks).any() else values // ticks


def _kind(dated: bool) -> str:
    return "dates" if dated else "numbers"


def _fixed_point(texts: list[Any], decimals: int) -> list[np.ndarray] | None:
    """The numbers times 10 ** `decimals`, if each of those is an int64."""
    fraction = rf"(\.\d{{0,{decimals}}}0*)?" if decimals else r"(\.0)?"
    if not all(matches(each, rf"^-?\d{{1,19}}{fraction}$").all() for each in texts):
        return None
    scale = pa.scalar(10**decimals, pa.decimal128(10, 0))
    try:
        exact = (pc.multiply(each.cast(pa.decimal256(38, decimals)), scale) for each in texts)
        return [each.cast(pa.int64()).to_numpy() for each in exact]
    except pa.ArrowInvalid:
        return None


def _floats(table: Table, column: int) -> np.ndarray:
    values, is_text = read_numbers(table, column)
    if (wrong := ~np.isfinite(values)).any():
        row = int(wrong.argmax())
        advice = f" If it is a date: {_FORMAT}" if is_text.all() else ""
        raise table.fault(row, column, f"which is not a time.{advice}")
    return values


def _dates(columns: Sequence[tuple[Table, int]], forms: Sequence[str | None]) -> list[np.ndarray]:
    """Nanoseconds since 1970. Dates with no zone are taken to share one that never shifts."""
    ends = np.cumsum([len(table) for table, _ in columns])
    parts = [_in_form(*c, form) if form else c[0].text(c[1]) for c, form in zip(columns, forms)]
    cells = pa.chunked_array([chunk for part in parts for chunk in part.chunks], pa.string())
    encoded = pc.dictionary_encode(cells).combine_chunks()
    texts, codes = encoded.dictionary, encoded.indices.to_numpy()

    def fault(text: int, problem: str) -> DataError:
        row = int((codes == text).argmax())
        part = int(np.searchsorted(ends, row, "right"))
        table, column = columns[part]
        return table.fault(row - ends[part] + len(table), column, problem)

    if (last := matches(texts, _YEAR_LAST)).any():
        month_first = _month_comes_first(texts.filter(last))
        if month_first is None:
            raise fault(int(last.argmax()), f"whose day and month may be in any order. {_FORMAT}")
        order = r"\3-\1-\2" if month_first else r"\3-\2-\1"
        texts = pc.replace_substring_regex(texts, _YEAR_LAST, order)
    texts = _as_iso(_with_numbered_months(texts))
    zoned = matches(texts, _ZONE)
    stamp = pa.timestamp("ns", "UTC" if zoned[0] else None)
    try:
        return np.split(texts.cast(stamp).cast(pa.int64()).to_numpy()[codes], ends[:-1])
    except pa.ArrowInvalid:
        wrong = next(k for k, text in enumerate(texts) if not _is_date(text, stamp))
    if _is_date(texts[wrong], pa.timestamp("ns", None if zoned[0] else "UTC")):
        raise fault(wrong, "but a time zone must be given for every time, or for none.")
    raise fault(wrong, f"which is not a date from 1678 to 2261 in a known form. {_FORMAT}")


def _in_form(table: Table, column: int, form: str) -> Any:
    texts, codes = table.distinct(column)
    for k, text in enumerate(texts):
        try:
            texts[k] = datetime.strptime(text, form).isoformat()
        except (ValueError, re.error):
            row = int((codes == k).argmax())
            raise table.fault(row, column, f"which does not have the form {form!r}.") from None
    return pa.chunked_array([pa.array(texts, pa.string()).take(codes)])


def _month_comes_first(texts: Any) -> bool | None:
    """A number above 12 is a day."""
    above_12 = r"(1[3-9]|[23]\d)[-/.]"
    day_first, day_second = (matches(texts, at + above_12).any() for at in ("^", r"^\d+[-/.]"))
    return None if day_first == day_second else bool(day_second)


def _with_numbered_months(texts: Any) -> Any:
    """`7 Mar 2024` and `March 7, 2024` are `2024-3-7`."""
    for number, month in enumerate(_MONTHS if matches(texts, f"(?i){_MONTH}").any() else (), 1):
        for form in (rf"(\d\d?)[- ]{month}[a-z]*\.?[- ]", rf"{month}[a-z]*\.? (\d\d?),? "):
            texts = pc.replace_substring_regex(texts, rf"(?i)^{form}(\d{{4}})", rf"\2-{number}-\1")
    return texts


def _as_iso(texts: Any) -> Any:
    """`2024/3/7 9:05 UTC` is `2024-03-07 09:05Z`."""
    for pattern, replacement in (
        (_YEAR_FIRST, r"\1-\2-\3"),
        (r"^(\d{4})-(\d)-", r"\1-0\2-"),
        (r"^(\d{4}-\d\d)-(\d)\b", r"\1-0\2"),
        (r",? +(\d):", r" 0\1:"),
        (r"(:\d\d),(\d)", r"\1.\2"),
        (r" ?(UTC|GMT)$", "Z"),
        (r" ([-+]\d\d(:?\d\d)?)$", r"\1"),
    ):
        texts = pc.replace_substring_regex(texts, pattern, replacement)
    return texts


def _is_date(text: Any, stamp: Any) -> bool:
    try:
        text.cast(stamp)
    except pa.ArrowInvalid:
        return False
    return True
