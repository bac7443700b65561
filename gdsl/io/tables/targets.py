"""Columns to labels: classes, lists of labels, or numbers to predict."""

from __future__ import annotations

import re
from collections.abc import Sequence

import numpy as np

from gdsl.errors import DataError
from gdsl.io import labels
from gdsl.io.dataset import UNLABELLED
from gdsl.io.labels import Labels
from gdsl.io.options import Options
from gdsl.io.tables import words
from gdsl.io.tables.arrow import pa, pc
from gdsl.io.tables.features import as_float32, categories, check_one_hot, places
from gdsl.io.tables.numbers import looks_numeric, read_numbers
from gdsl.io.tables.table import Table

# `none` and `missing` are too likely to be classes.
_NO_CLASS = words.MISSING - {"none", "nil", "missing", "-"}
_DELIMITERS = ";|,"


def label_columns(
    table: Table, free: list[int], shared: bool, options: Options, notes: list[str]
) -> list[int]:
    """Those of `free` to predict. In a `shared` table, the others are features."""
    if options.label_column:
        return [table.column(name, "--label-column") for name in options.label_column]
    free = [j for j in free if j not in {table.find(name) for name in options.ignore}]
    before = [table.find(name) for name in options.schema.get("labels", {}).get("names", ())]
    if len(before) > 1 and set(before) <= set(free) and table.has_header:
        return [j for j in before if j is not None]
    if len(named := [j for j in table.called(words.LABELS) if j in free]) == 1:
        texts = [text for text in table.distinct(named[0])[0] if re.search(r"[^\W\de]", text)]
        is_open = len(free) > 1 and not options.schema and options.label_type is None
        if is_open and labels.are_names(len(set(map(words.loose, texts))), len(table)):
            raise DataError(
                f"{table.label}, line {table.header_line}: {table.title(named[0])} holds names "
                f"such as {texts[0][:40]!r}, not classes. Of {table.listed(free)}, name the "
                "one to predict: --label-column NAME"
            )
        return named
    if not free:
        raise DataError(f"{table.label} has ids, but no labels. Does it need --separator?")
    if not shared:
        if len(free) == 1 or options.label_type in ("multilabel", "regression"):
            return free
        parsed = (read_numbers(table, j) for j in free)
        if all(np.isin(np.nan_to_num(x), (0, 1)).all() and not text.any() for x, text in parsed):
            return free
        for j in (j for j in free if words.are_truths(table.text(j).unique()[:9].to_pylist())):
            notes.append(
                f"Warning: no column of {table.label} is named like a label, so it is the "
                f"first of yes and no, {table.title(j)}. For another, pass --label-column."
            )
            return [j]
    raise DataError(
        f"{table.label} has the columns {table.listed(free)}. "
        f"Name the one to predict: --label-column NAME"
    )


def read_labels(
    table: Table, columns: Sequence[int], options: Options, usual: str | None = None
) -> Labels:
    """`usual` is the type that a format's labels have."""
    kind = labels.wanted_type(options) or usual
    known = options.schema.get("labels", {}).get("names")
    if options.unlabelled:
        for j in columns:
            text = table.text(j)
            table.columns[j] = pc.if_else(pc.is_in(text, pa.array(options.unlabelled)), "", text)
    if len(columns) > 1:
        return _several(table, columns, kind)
    (j,) = columns
    if kind == "regression":
        return _several(table, columns, kind)
    texts, codes = table.distinct(j)
    pairs = [re.fullmatch(r"(\d\d?), ?([1-9]\d?)", text) for text in texts if "," in text]
    if kind is None and pairs and all(p and int(p[1]) < int(p[2]) for p in pairs):
        row = int(np.array(["," in text for text in texts])[codes].argmax())
        problem = "a number or two labels? Pass --label-type regression or --label-type multilabel."
        raise table.fault(row, j, problem)
    if kind == "multilabel":
        return _lists(table, j, known, options)
    values, is_text = read_numbers(table, j)
    plain = [text for text in texts if text.casefold() not in words.MISSING | words.TRUTHS.keys()]
    # `01` and `1.10` are codes, whose spelling matters.
    spelled = any(re.match(r"0\d|\d{16,}$", text) for text in plain)
    if plain and not is_text.any() and not spelled:
        what = f"{table.title(j)} of {table.label}"
        if (kind or labels.inferred_type(values[:, None], what)) == "regression":
            return _several(table, columns, "regression")
        as_float32(table, j, values)
        found, places_ = np.unique(values, return_inverse=True)
        names = ["" if np.isnan(value) else labels.class_name(value) for value in found]
        return _classes(table, j, names, places_, known, True)
    if kind is None:
        numbered = all(piece.isdecimal() for text in plain for piece in _pieces(text))
        numeric = [text for text in plain if looks_numeric(text) and not numbered]
        if is_text.any() and 2 * len(numeric) > len(plain):
            raise table.fault(
                int(is_text.argmax()),
                j,
                "which is not a plain number, though the labels look like numbers. Correct it, "
                "or pass --unlabelled for it, or --label-type classes or multilabel.",
            )
        if _holds_lists(plain):
            return _lists(table, j, known, options)
    names, codes, fold = categories(table, j, "keep" if known else options.letter_case)
    names = _without_missing(table, j, names, codes, options, known)
    return _classes(table, j, names, codes, known, fold or options.letter_case != "keep")


def _without_missing(
    table: Table,
    j: int,
    names: list[str],
    codes: np.ndarray,
    options: Options,
    known: list[str] | None,
) -> list[str]:
    if options.unlabelled is not None:
        return names
    absent = {name for name in names if name.casefold() in _NO_CLASS} - set(known or ())
    for k, name in enumerate(names):
        is_code = name == "NA" and any(re.fullmatch("(?!NA)[A-Z]{2}", other) for other in names)
        if (is_code and not known) or (
            re.fullmatch(words.SPREADSHEET_ERROR, name) and name not in absent
        ):
            raise table.fault(
                int((codes == k).argmax()),
                j,
                f"which may mean no label. If so, pass --unlabelled '{name}', and if it is a "
                "class, --unlabelled ''.",
            )
    if marks := sorted(absent - {""}):
        table.facts.append(f"{' and '.join(marks)} taken for no label")
    return ["" if name in absent else name for name in names]


def _classes(
    table: Table, j: int, names: list[str], codes: np.ndarray, known: list[str] | None, fold: bool
) -> Labels:
    classes = known or [name for name in names if name]
    exact = places(classes, names, False)
    y = np.where(exact < 0, places(classes, names, fold), exact)[codes]
    if (new := (y == UNLABELLED) & np.array(list(map(bool, names)), bool)[codes]).any():
        raise table.fault(int(new.argmax()), j, "which is not a class of the first data set.")
    return Labels(y, "classes", tuple(classes))


def _pieces(text: str, delimiters: str = _DELIMITERS) -> list[str]:
    inner = text[1:-1] if text[:1] + text[-1:] == "[]" else text  # as Python prints a list
    return [word for piece in re.split(f"[{delimiters}]", inner) if (word := piece.strip(" '\""))]


def _holds_lists(texts: list[str]) -> bool:
    """`a;b` is two labels if `a` or `b` also occurs apart. `Paris, France` is one."""
    alone = set(texts)
    seen: set[str] = set()
    for text in texts:
        if len(pieces := _pieces(text)) > 1:
            if alone.intersection(pieces) or (", " not in text and seen.intersection(pieces)):
                return True
            seen.update(pieces)
    return bool(texts) and all(text[:1] + text[-1:] == "[]" for text in texts)


def _lists(table: Table, j: int, known: list[str] | None, options: Options) -> Labels:
    texts, codes = table.distinct(j)
    spaced = not any(re.search(f"[{_DELIMITERS}]", text) for text in texts)
    lists = [
        None if text.casefold() in _NO_CLASS else _pieces(text, " " if spaced else _DELIMITERS)
        for text in texts
    ]
    fold = options.letter_case == "fold"
    found = sorted({piece for pieces in lists for piece in pieces or ()})
    names = known or list({name.casefold() if fold else name: name for name in found}.values())
    place = dict(zip(found, places(names, found, fold)))
    check_one_hot(table, j, len(names))
    rows = np.zeros((len(texts), len(names)), np.float32)
    for k, pieces in enumerate(lists):
        if min(columns := [place[piece] for piece in pieces or ()], default=0) < 0:
            problem = "which holds a label that the first data set never had."
            raise table.fault(int((codes == k).argmax()), j, problem)
        rows[k, slice(None) if pieces is None else columns] = np.nan if pieces is None else 1
    return Labels(rows[codes], "multilabel", tuple(names))


def _several(table: Table, columns: Sequence[int], kind: str | None) -> Labels:
    y = np.empty((len(table), len(columns)), np.float32)
    for k, j in enumerate(columns):
        values, is_text = read_numbers(table, j)
        if is_text.any():
            raise table.fault(int(is_text.argmax()), j, "but a number is needed there.")
        y[:, k] = as_float32(table, j, values)
    kind = kind or labels.inferred_type(y, table.label)
    names = tuple(table.names[j] for j in columns)
    if kind != "regression" and (wrong := ~np.isin(y, (0, 1)) & ~np.isnan(y)).any():
        row, k = np.argwhere(wrong)[0]
        raise table.fault(row, columns[k], "but one of several label columns holds 0 or 1.")
    if kind != "classes":
        return Labels(y, kind, names)
    if (several := np.nansum(y, 1) > 1).any():
        raise DataError(f"{table.where(int(several.argmax()))} is in more than one class.")
    return Labels(np.where((y == 1).any(1), (y == 1).argmax(1), UNLABELLED), kind, names)
