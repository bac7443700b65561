"""Columns of numbers, with either decimal mark and with grouped thousands."""

from __future__ import annotations

import decimal
import re
from typing import Any

import numpy as np

from gdsl.io.tables import words
from gdsl.io.tables.arrow import pa, pc
from gdsl.io.tables.table import Table, matches

EXPONENT_FORM = r"^\d([.,]\d+)?[eE]\+\d\d$"
_SAMPLE_ROWS = 200


def _pattern(mark: str) -> str:
    groups = "|".join(
        rf"(?:[{each}]\d{{3}})+" for each in (",."[mark == ","], " \u00a0\u202f", "'’")
    )
    whole = rf"(?:\d+|[1-9]\d{{0,2}}(?:{groups}))"
    return rf"^[-+]?(?:{whole}(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][-+]?\d+)?$"


_NUMBER = {mark: _pattern(mark) for mark in ".,"}


def read_numbers(table: Table, column: int) -> tuple[np.ndarray, np.ndarray]:
    """float64 values, with NaN for none, and which cells hold text that is not a number."""
    cells = table.columns[column]
    typed = pa.types.is_integer(cells.type) or pa.types.is_floating(cells.type)
    if typed or (pa.types.is_string(cells.type) and _surely_points(table)):
        try:
            return cells.cast(pa.float64(), safe=False).to_numpy(), np.zeros(len(cells), bool)
        except pa.ArrowInvalid:
            pass
    encoded = pc.dictionary_encode(table.text(column)).combine_chunks()
    texts, codes = pc.replace_substring(encoded.dictionary, "−", "-"), encoded.indices.to_numpy()
    fits = {mark: matches(texts, pattern) for mark, pattern in _NUMBER.items()}
    mark = table.decimal or _decimal_mark(table, column, texts, fits, codes)
    bare = pc.replace_substring_regex(texts.filter(fits[mark]), rf"[^-\deE{mark}]", "")
    values = np.full(len(texts), np.nan)
    values[fits[mark]] = pc.replace_substring(bare, ",", ".").cast(pa.float64()).to_numpy()
    wrong = ~fits[mark]
    special = {"inf": np.inf, "infinity": np.inf, "-inf": -np.inf, "-infinity": -np.inf}
    special |= words.TRUTHS | dict.fromkeys(words.MISSING, np.nan)
    found = pc.index_in(pc.utf8_lower(texts), pa.array(special)).fill_null(-1).to_numpy()
    values[found >= 0] = np.array(list(special.values()))[found[found >= 0]]
    return values[codes], (wrong & (found < 0))[codes]


def read_integers(table: Table, column: int) -> np.ndarray:
    """Exact int64 values, where a format allows nothing else."""
    texts = without_float_form(table.text(column))
    if not (whole := matches(texts, r"^-?\d{1,18}$")).all():
        raise table.fault(int(whole.argmin()), column, "which is not a whole number.")
    return texts.cast(pa.int64()).to_numpy()


def without_float_form(texts: Any) -> Any:
    """7 for pandas's `7.0`, R's `1e+05` and NumPy's `7.000e+00`, where no digit can be lost."""
    texts = pc.replace_substring_regex(texts, r"^(-?\d{1,15})\.0+$", r"\1")
    if not (found := matches(texts, EXPONENT_FORM)).any():
        return texts

    def whole(text: str) -> str:
        value = decimal.Decimal(text.replace(",", "."))
        # Spreadsheets round from 12 digits on.
        complete = value < 10**11 or (
            value < 2**53 and len(value.as_tuple().digits) > value.adjusted()
        )
        return str(int(value)) if complete and value == int(value) else text

    texts = texts.combine_chunks() if isinstance(texts, pa.ChunkedArray) else texts
    plain = pa.array(map(whole, texts.filter(found).to_pylist()), pa.string())
    return pc.replace_with_mask(texts, pa.array(found), plain)


def _marks_seen(table: Table) -> set[str]:
    """The decimal marks that some cell near the top of the table surely has."""
    if "marks" not in table.memory:
        heads = [c[:_SAMPLE_ROWS] for c in table.columns if pa.types.is_string(c.type)]
        cells = pa.chunked_array([chunk for head in heads for chunk in head.chunks], pa.string())
        texts = pc.utf8_trim_whitespace(pc.unique(cells).drop_null())
        point, comma = (matches(texts, _NUMBER[mark]) for mark in ".,")
        seen = {".": (point & ~comma).any(), ",": (comma & ~point).any()}
        table.memory["marks"] = {mark for mark in seen if seen[mark]}
    return table.memory["marks"]


def _surely_points(table: Table) -> bool:
    if table.decimal:
        return table.decimal == "."
    # Semicolons come from the countries where `1.234` is a thousand.
    semicolons = table.layout is not None and table.layout.separator == ";"
    return _marks_seen(table) == {"."} or not (semicolons or _marks_seen(table))


def _decimal_mark(
    table: Table, column: int, texts: Any, fits: dict[str, np.ndarray], codes: np.ndarray
) -> str:
    points, commas = (fits["."] & ~fits[","]).sum(), (fits[","] & ~fits["."]).sum()
    either = fits["."] & fits[","] & matches(texts, "[.,]")
    if not either.any() or points + commas:
        mark = "," if commas > points else "."
    elif len(_marks_seen(table)) == 1:
        (mark,) = _marks_seen(table)
    elif _surely_points(table) and not matches(texts.filter(either), ",").any():
        mark = "."
    else:
        raise table.fault(
            int(either[codes].argmax()),
            column,
            "whose mark may be decimal, or may group thousands. "
            "Name the decimal mark: --decimal point or --decimal comma.",
        )
    if mark == "," and "decimal commas" not in table.facts:
        table.facts.append("decimal commas")
    return mark


def looks_numeric(text: str) -> bool:
    """Whether text is a number with something on it, as in `5 kg`, `$3`, `(2.5)` or `40%`."""
    return bool(re.fullmatch(r"[^\w\s]{0,2}\s?\d[\d.,' ]*(\s?[^\d\s]{1,5})?", text))
