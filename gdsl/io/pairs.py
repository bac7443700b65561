"""A table of pairs of a data set's vertices, such as candidate links."""

from __future__ import annotations

import os
from typing import Any

import numpy as np

from gdsl.io import ids as id_sets
from gdsl.io.dataset import Dataset
from gdsl.io.formats.edge_lists import end_columns
from gdsl.io.options import Options
from gdsl.io.sources import open_single
from gdsl.io.tables.numbering import number_ids
from gdsl.io.tables.table import read_table


def read_pairs(
    path: str | os.PathLike[str], data: Dataset, **keywords: Any
) -> tuple[np.ndarray, np.ndarray]:
    """The vertices at the two ends of each row. The keywords are those for a table of edges."""
    options = Options.from_keywords(keywords)
    ids = np.arange(data.graph.num_src) if data.ids is None else data.ids
    source = open_single(path, options.max_bytes)
    table = read_table(source, options.text("edges"), id_sets.membership(ids))
    src, dst, _ = end_columns(table, options)
    ends = number_ids([(table, src), (table, dst)], as_text=ids.dtype == object)
    return ends[0].located(ids, "a vertex"), ends[1].located(ids, "a vertex")
