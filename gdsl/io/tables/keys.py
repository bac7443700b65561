"""Which column of a table of features or labels holds the ids."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gdsl.errors import DataError
from gdsl.io import ids as id_sets
from gdsl.io.ids import Keyed
from gdsl.io.options import Options
from gdsl.io.tables import words
from gdsl.io.tables.numbering import number_ids
from gdsl.io.tables.table import Table


@dataclass
class KeyFinder:
    options: Options
    prefixes: Sequence[str]  # that the graph's ids have, and the table's may lack
    vertex_type: str | None  # what the table describes, among `all_types`
    all_types: Sequence[str]

    def find(self, table: Table, role: str, ids: np.ndarray, per_graph: bool) -> tuple[int, Keyed]:
        """The column of ids: the one so named, else the first, unless only another one fits."""
        options = self.options
        grouped = None if options.graph_column is None else table.find(options.graph_column)
        within = grouped if per_graph and role == "features" else None

        def keyed(j: int) -> tuple[int, Keyed]:
            (rows,) = number_ids([(table, j)], options.text_ids, within)
            return j, self._with_prefix(table, j, rows, role) if self.prefixes else rows

        if role == "labels" and grouped is not None:
            return keyed(grouped)
        if (given := options.for_table("id_column", role)) is not None:
            return keyed(table.column(given, "--id-column"))
        if (column := self._column_of_type(table)) is not None:
            return keyed(column)
        free = [j for j in range(len(table.names)) if j != grouped]
        like_ids = [j for j in free if words.is_id_name(table.names[j])]
        free.sort(key=lambda j: words.core(table.names[j]) in words.LABELS)
        first = next(iter(table.called(words.IDS) + like_ids + free), 0)
        if table.has_header and not like_ids and first == 0 and len(free) > 2:
            # A nameless first column may be the row numbers that pandas writes, or the ids.
            like_ids = free[1:2] if 0 not in table.unused() else free[1:50]
        best = keyed(first)
        if _fits(best[1], ids, role) and words.core(table.names[first]) in words.IDS:
            return best
        fitting = [best] * _fits(best[1], ids, role)
        # A column that mostly fits is the right one, with a fault to report.
        foreign = 2 * np.count_nonzero(id_sets.positions(ids, best[1].ids) >= 0) < len(table)
        for j in like_ids if table.names[first] == "column 1" or (foreign and not fitting) else ():
            try:
                if j != first and _fits((other := keyed(j))[1], ids, role, exactly=True):
                    fitting.append(other)
            except DataError:  # it is not a column of ids
                continue
        if len({rows.ids[rows.codes].astype(str).tobytes() for _, rows in fitting}) > 1:
            raise DataError(
                f"In {table.label}, the ids may be in {table.listed([j for j, _ in fitting])}. "
                f"Name the column: --id-column {role}={table.handle(fitting[-1][0])}"
            )
        return fitting[-1] if fitting else best

    def _column_of_type(self, table: Table) -> int | None:
        """The column that is named after the vertices' type, as `customer_id` is."""
        wanted = [self.vertex_type] if self.vertex_type else self.prefixes
        things = [words.plain(table.thing(j) or "") for j in range(len(table.names))]
        found = [j for j, thing in enumerate(things) if thing in map(words.plain, wanted)]
        found.sort(key=lambda j: not words.is_id_name(table.names[j]))  # before `customer_name`
        is_surer = bool(found) and words.is_id_name(table.names[found[0]])
        if found and (is_surer or not table.called(words.IDS)):
            return found[0]
        first = next((j for j in table.unused() if words.is_id_name(table.names[j])), 0)
        others = {words.plain(kind) for kind in self.all_types if kind != self.vertex_type}
        if (
            things[first] in others
            and not found
            and (table.id_spaces or not table.called(words.IDS))
        ):
            raise DataError(
                f"{table.label}, line {table.header_line}: its ids are in {table.title(first)}, "
                f"but it is given for the type {self.vertex_type}. If that is meant, pass "
                f"--id-column {self.vertex_type}={table.handle(first)}"
            )
        return None

    def _with_prefix(self, table: Table, column: int, rows: Keyed, role: str) -> Keyed:
        if (kind := table.thing(column) or "") in self.prefixes:
            return rows.with_prefix(kind)
        if str(rows.ids[0]).partition(":")[0] not in self.prefixes:
            raise DataError(
                f"{rows.where(0)}: the id may be a {' or a '.join(self.prefixes)}. "
                f"Say which: --{role} {self.prefixes[0]}=FILE"
            )
        return rows


def _fits(rows: Keyed, ids: np.ndarray, role: str, exactly: bool = False) -> bool:
    if len(rows.ids) < len(rows.codes):
        return False
    shared = np.count_nonzero(id_sets.positions(ids, rows.ids) >= 0)
    if role == "features":
        return bool(shared == len(ids))
    return bool(shared == len(rows.ids)) and bool(not exactly or shared > 2)
