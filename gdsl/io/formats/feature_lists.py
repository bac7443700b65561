"""JSON features, `{"id": [...]}`: the ids of the features that a vertex has, or their values."""

from __future__ import annotations

import itertools
import json
import re
from typing import Any

import numpy as np
import scipy.sparse

from gdsl.errors import DataError
from gdsl.io.ids import Keyed, as_ids
from gdsl.io.options import Options
from gdsl.io.sources import Source

_BYTES_PER_COLUMN = 256  # a column's name, and its weights in any model


class _Pairs(list[tuple[str, Any]]):
    """An object, with any repeated keys."""


def is_json(source: Source) -> bool:
    start = source.content[:256].replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe \t\r\n")
    return source.name.lower().endswith(".json") or bool(re.match(rb'\{\s*"', start))


def read(source: Source, options: Options) -> tuple[Keyed, tuple[Any, ...]]:
    """The rows' ids, and the matrix, the names, the schema and the notes."""
    text = source.as_utf8(options.text("features").encoding)[0].decode()
    try:
        pairs = json.loads(text, object_pairs_hook=_Pairs)
    except json.JSONDecodeError as error:
        raise DataError(f"{source.label}, line {error.lineno} is not JSON: {error.msg}.") from None
    except (RecursionError, ValueError) as error:
        raise DataError(f"Cannot read {source.label}: {error}.") from None
    if not isinstance(pairs, _Pairs) or not pairs:
        raise DataError(f'{source.label} must give each id a list, as in {{"7": [2, 40]}}.')

    def where(row: int) -> str:
        keys = (m for m in re.finditer(r'"(?:[^"\\]|\\.)*"(\s*:)?', text) if m[1])
        offset = next(itertools.islice(keys, row, None)).start()
        return f"{source.label}, line {text.count(chr(10), 0, offset) + 1}"

    def refuse(row: int, problem: str) -> DataError:
        return DataError(f"{where(row)}: the features of {pairs[row][0][:60]!r} {problem}")

    lists = [items for _, items in pairs]
    for row, items in enumerate(lists):
        if type(items) is not list or not set(map(type, items)) <= {int, float, str}:
            raise refuse(row, "are not a list of numbers or words.")
    before = (options.schema.get("features") or [{}])[0]
    if before and before["kind"] not in ("ids", "values"):
        raise DataError(f"{source.label} holds lists, but the first data set had a table.")
    if (before.get("kind") or options.lists or _kind(source, lists)) == "values":
        features = _vectors(source, lists, before, refuse)
    else:
        features = _sets(source, lists, before, options, refuse)
    keys = as_ids([key.strip() for key, _ in pairs], options.text_ids)
    ids, codes = np.unique(keys, return_inverse=True)
    return Keyed(ids, codes, where), features


def _kind(source: Source, lists: list[list[Any]]) -> str:
    items = set(itertools.chain(*lists))
    if any(isinstance(item, str) for item in items):
        return "ids"
    if any(item < 0 or not float(min(item, 2**53)).is_integer() for item in items):
        return "values"
    lengths = [len(each) for each in lists]
    if items <= {0, 1} and max(lengths) > 2:
        return "values"
    if len(set(lengths)) > 1 and max(np.bincount(lengths)) < 0.9 * len(lists):
        return "ids"
    if all(type(item) is float for item in itertools.chain(*lists)):
        return "values"
    raise DataError(
        f"The lists in {source.label} are of whole numbers and of like length, so they may name "
        "features or give their values. Pass --lists ids or --lists values."
    )


def _vectors(
    source: Source, lists: list[list[Any]], before: dict[str, Any], refuse: Any
) -> tuple[Any, ...]:
    width = before.get("width", len(lists[0]))
    for row, items in enumerate(lists):
        if len(items) != width:
            raise refuse(row, f"are {len(items)} values, where {width} are needed.")
        if not all(type(item) is not str and abs(item) < 3.4e38 for item in items):
            raise refuse(row, "are not all finite numbers.")
    schema = [{"name": "values", "kind": "values", "width": width}]
    note = f"{source.label}: {len(lists):,} lists of {width} values."
    return np.array(lists, np.float32), tuple(map(str, range(width))), schema, [note]


def _sets(
    source: Source, lists: list[list[Any]], before: dict[str, Any], options: Options, refuse: Any
) -> tuple[Any, ...]:
    items = list(itertools.chain(*lists))
    rows = np.repeat(np.arange(len(lists)), [len(each) for each in lists])
    texts = [str(int(x)) if type(x) is float and x.is_integer() else str(x) for x in items]
    if len({type(item) is str for item in items}) > 1 and options.lists is None:
        at = next(k for k, item in enumerate(items) if type(item) is str)
        raise refuse(rows[at], f"include {items[at]!r} among numbers. If so meant: --lists ids")
    if before:
        names = before["words"] or list(map(str, range(before["width"])))
    elif numbered := all(re.fullmatch(r"0|[1-9][0-9]{0,30}", text) for text in set(texts)):
        width = max(map(int, set(texts)), default=-1) + 1
        source.limit.check(_BYTES_PER_COLUMN * width, f"{source.label} names feature {width - 1},")
        names = list(map(str, range(width)))
    else:
        names = sorted(set(texts))
    place = dict(zip(names, itertools.count()))
    columns = np.array([place.get(text, -1) for text in texts], np.int64)
    known = columns >= 0
    if not known.all() and not options.fill:
        at = int(known.argmin())
        problem = f"include {items[at]!r}, which is new. To leave such out, pass --fill zero."
        raise refuse(rows[at], problem)
    entries = np.ones(known.sum(), np.float32), (rows[known], columns[known])
    matrix = scipy.sparse.csr_matrix(entries, (len(lists), len(names)))
    note = f"{source.label}: {len(lists):,} lists of feature ids, each id a column of 0s and 1s."
    if repeats := int(known.sum()) - matrix.nnz:
        note += f" The {repeats:,} repeats within a list count once."
    if not known.all():
        note += f" Left out {(~known).sum():,} new ids."
    matrix.data[:] = 1
    spec = before or {"name": "ids", "kind": "ids", "width": len(names)}
    spec = spec if before else spec | {"words": None if numbered else names}
    return matrix, tuple(names), [spec], [note]
