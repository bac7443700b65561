"""A table of pairs of a data set's vertices, such as candidate links."""

from __future__ import annotations

import os
from typing import Any

import numpy as np

from gdsl.io import ids as id_sets
from gdsl.io.dataset import Dataset
from gdsl.io.options import Options
from gdsl.io.sources import open_single
from gdsl.io.tables.ends import end_columns
from gdsl.io.tables.numbering import number_ids
from gdsl.io.tables.table import read_table


def read_pairs(
    path: str | os.PathLike[str], data: Dataset, **keywords: Any
) -> tuple[np.ndarray, np.ndarray]:
    """The vertices at the two ends of each row. The keywords are those for a table of edges."""
    options = Options.from_keywords({"schema": data.schema} | keywords)
    first: dict[str, Any] = next(iter(data.schema.get("edges", {}).values()), {})
    prefixes = data.schema.get("prefixes", ())
    kinds = (
        data._target_relation[::2] if data._is_typed else first["types"] if prefixes else [""] * 2
    )
    whole = np.arange(data.graph.num_src) if data.ids is None else data.ids
    known = [data.ids[kind] if data._is_typed else whole for kind in kinds]
    source = open_single(path, options.max_bytes)
    table = read_table(source, options.text("edges"), id_sets.membership(known[0], prefixes))
    columns = end_columns(table, options)[:2]
    is_free = options.src_column is None and options.dst_column is None
    if is_free and {first.get("src"), first.get("dst")} <= set(table.names):
        columns = table.names.index(first["src"]), table.names.index(first["dst"])
    elif is_free and kinds[0] != kinds[1] and list(map(table.thing, columns)) == list(kinds[::-1]):
        columns = columns[1], columns[0]
    found = []
    for column, kind, ids in zip(columns, kinds, known):
        (rows,) = number_ids([(table, column)], as_text=ids.dtype == object and not prefixes)
        rows = rows.with_prefix(kind) if prefixes else rows
        found.append(rows.located(ids, f"a {kind or 'vertex'}"))
    return found[0], found[1]
