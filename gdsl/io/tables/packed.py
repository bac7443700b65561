"""Features without a column each: lists within a cell, and long format (a row for each value)."""

from __future__ import annotations

import re
from typing import Any

import numpy as np
import scipy.sparse

from gdsl.errors import DataError
from gdsl.io.ids import Keyed
from gdsl.io.options import Options
from gdsl.io.tables import words
from gdsl.io.tables.arrow import pa, pc
from gdsl.io.tables.features import as_float32, categories, check_one_hot, places
from gdsl.io.tables.numbers import read_numbers
from gdsl.io.tables.table import Table

_NUMBER = r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?"
_LIST = rf"[\[(]? *{_NUMBER}([,;| ]+{_NUMBER})* *[\])]?"
_ONE_NUMBER = r"[-+]?(\d+|[1-9]\d{0,2}([,. ]\d{3})+)([.,]\d+)?([eE][-+]?\d+)?"
_FEATURES = frozenset("feature feat attribute attr variable key word term token dim".split())
_VALUES = frozenset("value val weight count freq frequency score tfidf".split())


def spread_lists(table: Table, options: Options, keep: list[int | None]) -> None:
    """A cell such as `1,0,0,1` or `[0.5, 2]` becomes a column for each number."""
    named = [table.find(name) for name in (*options.ignore, *options.categorical)]
    named += [table.find(name) for name in options.label_column] + table.called(words.LABELS)
    for j in range(len(table.names)):
        if j in keep or j in named or not _holds_lists(table, j):
            continue
        bare = pc.utf8_trim(table.text(j), "[]() ").combine_chunks()
        lists = pc.split_pattern_regex(bare, "[,;| ]+")
        lengths, name = pc.list_value_length(lists).to_numpy(), table.names[j]
        if count := re.search(r"\(feature_amount:(\d{1,6})\)", name):  # Geom-GCN lists ids so
            name, columns = name[: count.start()], _flags(table, j, lists, int(count[1]) + 1)
        elif (uneven := lengths != np.bincount(lengths).argmax()).any():
            usual = f"but most of its lists have {np.bincount(lengths).argmax()} numbers."
            advice = f"Correct it, or pass --ignore {table.handle(j)}."
            raise table.fault(int(uneven.argmax()), j, f"{usual} {advice}")
        else:
            columns = [pc.list_element(lists, k) for k in range(lengths[0])]
        # The other columns keep their numbers, by which options may name them.
        table.names += [f"{name} {k}" for k in range(len(columns))]
        table.columns += [pa.chunked_array([column]) for column in columns]
        table.names[j], table.columns[j] = f"Unnamed: {j}", pa.chunked_array([pa.nulls(len(table))])


def _holds_lists(table: Table, column: int) -> bool:
    cells = table.columns[column][:100].to_pylist()
    if not all(isinstance(cell, str) and re.fullmatch(_LIST, cell.strip()) for cell in cells):
        return False
    several = [cell for cell in cells if not re.fullmatch(_ONE_NUMBER, cell.strip())]
    # With spaces alone it may be a telephone number or a postcode.
    is_named = re.search("feat|vec|emb|attr", table.names[column].lower())
    return 2 * len(several) > len(cells) and bool(is_named or re.search(r"[,;|\[]", several[0]))


def _flags(table: Table, column: int, lists: Any, width: int) -> list[Any]:
    check_one_hot(table, column, width)
    items, rows = pc.list_flatten(lists), pc.list_parent_indices(lists).to_numpy()
    place = pc.index_in(items, pa.array(map(str, range(width)))).fill_null(-1).to_numpy()
    if (place < 0).any():
        raise table.fault(rows[place.argmin()], column, f"but its ids are below {width}.")
    flags = np.zeros((width, len(table)), np.int8)
    flags[place, rows] = 1
    return list(map(pa.array, flags))


def long_columns(table: Table, key: int, rows: Keyed) -> tuple[int, int | None] | None:
    """In `node_id,feature_id,value`, the columns of the feature and of its value."""
    free = table.unused([key])
    names = [j for j in table.called(_FEATURES) if j in free]
    values = [j for j in table.called(_VALUES) if j in free]
    if len(names) != 1 or len(values) > 1 or len(free) != 1 + len(values):
        return None
    is_id, repeats = words.is_id_name(table.names[names[0]]), len(rows.ids) < len(table)
    is_plain = words.plain(table.names[names[0]]) == "featureid"
    if not is_plain and is_id + repeats + len(values) < 2:
        return None
    return names[0], values[0] if values else None


def read_long(
    table: Table, rows: Keyed, columns: tuple[int, int | None], options: Options
) -> tuple[Keyed, tuple[Any, ...]]:
    """A row for each id, and the matrix, the names, the schema and the notes."""
    feature, value = columns
    found, codes, _ = categories(table, feature, "keep")
    if "" in found:
        raise table.fault(int((codes == found.index("")).argmax()), feature, "but needs a name.")
    before = (options.schema.get("features") or [{}])[0]
    if before and before["kind"] != "long":
        raise DataError(f"{table.label} has a row for each value, unlike the first data set's.")
    names = before.get("names", found)
    if not before and all(re.fullmatch(r"0|[1-9]\d{0,4}", name) for name in found):
        names = list(map(str, range(int(found[-1]) + 1)))  # they keep their numbers
    place = places(names, found, False)[codes]
    if (place < 0).any() and not options.fill:
        problem = "which the first data set never had. To leave such out: --fill zero"
        raise table.fault(int(place.argmin()), feature, problem)
    values = np.ones(len(table), np.float32)
    if value is not None:
        numbers, _ = read_numbers(table, value)
        if np.isnan(numbers).any():
            raise table.fault(int(np.isnan(numbers).argmax()), value, "but a number is needed.")
        values = as_float32(table, value, numbers)
    firsts = np.unique(rows.codes.astype(np.int64) * len(found) + codes, return_index=True)[1]
    if len(firsts) < len(table):
        row = int(np.setdiff1d(np.arange(len(table)), firsts)[0])
        raise table.fault(row, feature, "which an earlier row already gives for this id.")
    known = place >= 0
    entries = values[known], (rows.codes[known], place[known])
    matrix = scipy.sparse.csr_matrix(entries, (len(rows.ids), len(names)))
    if before.get("dense", 10 * matrix.nnz >= matrix.shape[0] * matrix.shape[1]):
        matrix = matrix.toarray()
    spec = {"name": table.names[feature], "kind": "long", "names": names}
    spec["dense"] = isinstance(matrix, np.ndarray)
    starts = np.unique(rows.codes, return_index=True)[1]
    once = Keyed(rows.ids, np.arange(len(rows.ids)), lambda row: table.where(starts[row]))
    note = f"Each row gives one of {len(names):,} features of an id. Those not given are 0."
    return once, (matrix, tuple(names), [spec], [table.note, note])
