"""From columns of ids to numbers from 0, in the order of the sorted ids."""

from __future__ import annotations

import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from gdsl.graph.validation import checked_count
from gdsl.io.ids import Keyed
from gdsl.io.tables import words
from gdsl.io.tables.arrow import pa, pc
from gdsl.io.tables.numbers import EXPONENT_FORM, without_float_form
from gdsl.io.tables.table import Table, matches, offsets_of, unescaped

Column = tuple[Table, int]

# Integer ids index a table directly, unless it would have this many slots for each cell.
_SLOTS_PER_CELL = 2
_NO_IDS = ("total", "totals", "sum", "grand total", "inf", "-inf")
_DAMAGED = re.compile(rf"[-−+(]?\d+[^\w].*|[−+(]\d.*|.* \d+|\d+|{words.SPREADSHEET_ERROR}")


def number_ids(
    columns: Sequence[Column], as_text: bool = False, within: int | None = None
) -> list[Keyed]:
    """Number the ids of several columns together. `within` is a column that qualifies each id."""
    declared = [
        (Table(table.label, [table.names[j]], [table.declared[j]], False, []), 0)
        for table, j in columns
        if j in table.declared
    ]
    given, columns = len(columns), [*columns, *declared]
    cells = [table.columns[j] for table, j in columns]
    if within is not None:
        for column in columns:
            number_ids([column], as_text)  # for its checks
        parts = [(t.text(within), t.text(j)) for t, j in columns]
        cells = [pc.binary_join_element_wise(*pair, ":") for pair in parts]
    with ThreadPoolExecutor(pa.cpu_count()) as threads:
        numbered = None if as_text else _integer_ids(cells, threads)
    ids, codes = numbered or _text_ids(columns, cells, as_text)
    return [Keyed(ids, each, table.where) for each, (table, _) in zip(codes[:given], columns)]


def _plain_integers(chunk: Any) -> np.ndarray | None:
    """The values, if each is written the one way that an integer prints."""
    is_text = pa.types.is_string(chunk.type)
    if chunk.null_count or not (is_text or pa.types.is_integer(chunk.type)):
        return None
    try:
        values = chunk.cast(pa.int64()).to_numpy()
    except pa.ArrowInvalid:
        return None
    if is_text:
        offsets, text = offsets_of(chunk), np.frombuffer(chunk.buffers()[2], np.uint8)
        # Only a cell that starts with 0 or a sign can be another spelling: 007, 0x1F, +7, -0.
        odd = np.flatnonzero(text.take(offsets[:-1]) < ord("1"))
        if len(odd) and not chunk.take(odd).equals(pa.array(values[odd]).cast(pa.string())):
            return None
    return values


def _integer_ids(
    cells: list[Any], threads: ThreadPoolExecutor
) -> tuple[np.ndarray, list[np.ndarray]] | None:
    """Works on the reader's own chunks, which fit the cache, and without the GIL."""
    chunks = [chunk for column in cells for chunk in column.chunks if len(chunk)]
    if not chunks or _plain_integers(chunks[0][:64]) is None:
        return None

    def parse(chunk: Any) -> tuple[np.ndarray, int, int] | None:
        values = _plain_integers(chunk)
        return None if values is None else (values, int(values.min()), int(values.max()))

    parsed = [each for each in threads.map(parse, chunks) if each is not None]
    if len(parsed) < len(chunks):
        return None
    pieces, lows, highs = zip(*parsed)
    ends = np.cumsum([len(piece) for piece in pieces])
    codes = np.empty(ends[-1], np.int32)
    places = np.split(codes, ends[:-1])
    slots = _SLOTS_PER_CELL * len(codes) + 2**16
    base = 0 if min(lows) >= 0 and max(highs) < slots else min(lows)
    if max(highs) - base < slots:
        keys = list(threads.map(lambda piece: piece - base, pieces)) if base else pieces
        seen = np.zeros(max(highs) - base + 1, bool)
        list(threads.map(lambda piece: seen.__setitem__(piece, True), keys))
        ids = np.flatnonzero(seen) + base
        rank = np.cumsum(seen, dtype=np.int32) - 1
    else:
        encoded = pc.dictionary_encode(pa.chunked_array(pieces))
        keys = [chunk.indices.to_numpy() for chunk in encoded.chunks]
        found = encoded.chunks[-1].dictionary.to_numpy()
        order = np.argsort(found)
        ids, rank = found[order], _inverse(order)
    checked_count("the number of ids", len(ids))
    if keys is pieces and ids[-1] - ids[0] == len(ids) - 1:  # no gaps, so nothing to look up
        list(
            threads.map(lambda k, out: np.subtract(k, ids[0], out, casting="unsafe"), keys, places)
        )
    else:
        list(threads.map(lambda k, out: rank.take(k, out=out, mode="clip"), keys, places))
    return ids, _by_column(codes, cells)


def _inverse(order: np.ndarray) -> np.ndarray:
    rank = np.empty(len(order), np.int32)
    rank[order] = np.arange(len(order))
    return rank


def _by_column(codes: np.ndarray, cells: list[Any]) -> list[np.ndarray]:
    return np.split(codes, np.cumsum([len(column) for column in cells])[:-1])


def _text_ids(
    columns: Sequence[Column], cells: list[Any], as_text: bool
) -> tuple[np.ndarray, list[np.ndarray]]:
    cells = [
        each if each.type == pa.string() and not each.null_count else table.text(j)
        for each, (table, j) in zip(cells, columns)
    ]
    together = pa.chunked_array([c for column in cells for c in column.chunks], pa.string())
    encoded = pc.dictionary_encode(together).combine_chunks()
    codes = _by_column(encoded.indices.to_numpy(), cells)
    # Only the distinct cells are cleaned, which can make one of two.
    cleaned = pc.dictionary_encode(unescaped(pc.utf8_trim_whitespace(encoded.dictionary)))
    if len(texts := cleaned.dictionary) < len(cleaned):
        codes = [cleaned.indices.to_numpy()[each] for each in codes]

    def refuse(wrong: Any, problem: str) -> None:
        wrong = np.asarray(wrong, bool)
        rows = [
            (int(hits.argmax()), k)
            for k, each in enumerate(codes if wrong.any() else [])
            if (hits := wrong[each]).any()
        ]
        if rows:
            row, k = min(rows)
            raise columns[k][0].fault(row, columns[k][1], problem)

    refuse(pc.equal(texts, ""), "but every row needs an id there.")
    for (table, j), each in zip(columns, codes):
        table.refuse_line_breaks(j, texts, each)
    if not as_text:
        advice = "If it is an id, pass --text-ids."
        bare = without_float_form(texts)
        rounded = matches(bare, EXPONENT_FORM)
        refuse(rounded, f"which looks like a long id that was rounded to a float. {advice}")
        values = _plain_integers(bare) if len(bare) else np.zeros(0, np.int64)
        if values is not None:
            ids, rank = np.unique(values, return_inverse=True)
            return ids, [rank.astype(np.int32)[each] for each in codes]
        digits = matches(bare, r"^-?\d+$")
        names = {table.names[j].casefold() for table, j in columns}
        if digits.any() and 2 * digits.sum() >= len(digits):
            others = texts.filter(~digits).to_pylist()
            if all(_is_no_id(text, names) for text in others):
                refuse(~digits, f"but the other ids are whole numbers. {advice}")
        _refuse_second_header(columns, texts, codes)
    order = pc.sort_indices(texts).to_numpy()
    rank = _inverse(order)
    return texts.take(order).to_numpy(zero_copy_only=False), [rank[each] for each in codes]


def _is_no_id(text: str, names: set[str]) -> bool:
    word = text.casefold()
    return word in words.MISSING or word in (*_NO_IDS, *names) or bool(_DAMAGED.fullmatch(text))


def _refuse_second_header(columns: Sequence[Column], texts: Any, codes: list[np.ndarray]) -> None:
    table = columns[0][0]
    if table.has_header and all(other is table for other, _ in columns):
        same = [c == pc.index(texts, table.names[j]).as_py() for c, (_, j) in zip(codes, columns)]
        if (rows := np.logical_and.reduce(same)).any():
            problem = "as in the header. Remove the line, or if it is a row, pass --text-ids."
            raise table.fault(int(rows.argmax()), columns[0][1], problem)
