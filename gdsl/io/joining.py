"""Joining features and labels to a graph, by id and never by the order of rows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import scipy.sparse

from gdsl.errors import DataError
from gdsl.graph.graph import Graph
from gdsl.io import ids as id_sets
from gdsl.io.dataset import SPLITS, Dataset
from gdsl.io.formats import feature_lists
from gdsl.io.ids import Keyed
from gdsl.io.options import Options
from gdsl.io.reshaping import group_by_graph
from gdsl.io.sources import Source
from gdsl.io.tables import words

if TYPE_CHECKING:
    from gdsl.io.tables.table import Table

_PART_NAMES = {
    "train": 0, "training": 0, "val": 1, "valid": 1, "validation": 1, "dev": 1, "test": 2,
    "testing": 2, "": -1,
}  # fmt: skip
_ID_ADVICE = " Correct it, or name the column of ids with --id-column."


class Join:
    """`ends` are the columns of an edge list, whose vertices a feature table may add to."""

    def __init__(
        self,
        data: Dataset,
        options: Options,
        ends: Sequence[Keyed] = (),
        graphs: Keyed | None = None,
    ) -> None:
        self.data, self.options, self.ends, self.edge_graphs = data, options, ends, graphs

    def run(self, features: Source | None, labels: Source | None, **layout: Any) -> None:
        data, options = self.data, self.options
        if features is None and labels is None and options.graph_column is None:
            return
        if isinstance(data.graph.num_nodes, tuple):
            raise DataError(f"{data.name} is bipartite, so a table of vertices has no one meaning.")
        if data.ids is None:
            data.ids = np.arange(data.graph.num_nodes)
        table = None
        if features is not None and not feature_lists.is_json(features):
            table = self._table(features, "features", data.ids, layout)
            key, rows = self._key(table, "features", data.ids)
        elif features is not None:
            rows, encoded = feature_lists.read(features, options)
        if features is not None:
            vertices = self._vertices_of(rows, features.label)
        graph_column = self._graph_column(table)
        graph_of = self._graph_of_vertices(table, graph_column, vertices if table else None)

        taken: set[str] = set()
        same = labels is not None and features is not None and labels.label == features.label
        if table is not None and (same or (labels is None and options.label_column)):
            taken = self._add_labels(table, shared=True)
        elif labels is not None:
            members = data.graph_names if data.level == "graph" else data.ids
            taken = self._add_labels(self._table(labels, "labels", members, layout))
        if table is not None:
            encoded = self._encoded(table, [key, graph_column], taken)
        if features is not None:
            matrix, data.feature_names, data.schema["features"], notes = encoded
            data.x = None if matrix is None else _placed(matrix, vertices, len(data.ids))
            data.notes += notes
        if graph_of is not None:
            group_by_graph(data, graph_of, self.ends[0].where if self.ends else "Edge {}".format)

    def _table(self, source: Source, role: str, ids: np.ndarray, layout: dict[str, Any]) -> Table:
        from gdsl.io.tables.table import read_table

        if source.content.startswith(b"\x93NUMPY") or feature_lists.is_json(source):
            raise DataError(f"{source.label} is not a table with a column of ids, as {role} need.")
        # Where ids count within their graph, a cell alone is not an id.
        is_id = None if self.edge_graphs and role == "features" else id_sets.membership(ids)
        table = read_table(source, self.options.text(role, **layout), is_id)
        if not len(table):
            raise DataError(f"{table.label} holds a header, but no rows.")
        self.options.found_in(table.find)
        return table

    def _key(self, table: Table, role: str, ids: np.ndarray) -> tuple[int, Keyed]:
        """The column of ids: the one so named, else the first, unless only another one fits."""
        from gdsl.io.tables.numbering import number_ids

        options = self.options
        grouped = None if options.graph_column is None else table.find(options.graph_column)
        within = grouped if self.edge_graphs and role == "features" else None

        def keyed(j: int) -> tuple[int, Keyed]:
            return j, number_ids([(table, j)], options.text_ids, within)[0]

        if role == "labels" and grouped is not None:
            return keyed(grouped)
        if (given := options.for_table("id_column", role)) is not None:
            return keyed(table.column(given, "--id-column"))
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

    def _vertices_of(self, rows: Keyed, label: str) -> np.ndarray:
        """The vertex of each row of features. An id with no edges becomes an isolated vertex."""
        data = self.data
        rows.refuse_repeats()
        lacking = id_sets.positions(rows.ids, data.ids) < 0
        if lacking.any() and (self.options.fill != "zero" or lacking.all()):
            place, vertex = data.name, lacking.argmax()
            if named := [end for end in self.ends if lacking[end.codes].any()]:
                row, k = min((int(lacking[end.codes].argmax()), k) for k, end in enumerate(named))
                place, vertex = named[k].where(row), named[k].codes[row]
            raise DataError(
                f"{place}: the id {id_sets.shown(data.ids[vertex])} has no row in {label} "
                f"({lacking.sum():,} of {len(lacking):,} ids have none)."
                f"{id_sets.near_miss(rows.ids, data.ids[vertex])} Add the row, name the column of "
                "ids with --id-column, or pass --fill zero."
            )
        if lacking.any():
            data.notes.append(f"{lacking.sum():,} vertices have no row in {label}, and get zeros.")
        if self.ends and (added := len(rows.ids) - np.count_nonzero(~lacking)):
            every = id_sets.union(data.ids, rows.ids)
            moved = id_sets.positions(every, data.ids)
            data.graph = Graph(moved[data.graph.src], moved[data.graph.dst], len(every))
            data.ids = every
            data.notes.append(f"{added:,} ids in {label} have no edges, and are isolated vertices.")
        return rows.located(data.ids, "a vertex of the graph", _ID_ADVICE)

    def _graph_column(self, table: Table | None) -> int | None:
        if (given := self.options.graph_column) is None:
            return None
        if table is None and self.edge_graphs is None:
            raise DataError(f"Neither the edges nor a table of features has the column {given!r}.")
        return None if table is None else table.column(given, "--graph-column")

    def _graph_of_vertices(
        self, table: Table | None, column: int | None, vertices: np.ndarray | None
    ) -> np.ndarray | None:
        data = self.data
        graph_of = np.full(len(data.ids), -1)
        if table is not None and column is not None:
            from gdsl.io.tables.numbering import number_ids

            (graphs,) = number_ids([(table, column)], self.options.text_ids)
            graph_of[vertices] = graphs.codes
        elif self.edge_graphs is not None:
            graphs = self.edge_graphs
            graph_of[data.graph.src] = graph_of[data.graph.dst] = graphs.codes
        else:
            return None
        if (graph_of < 0).any():
            raise DataError(
                f"The vertex {id_sets.shown(data.ids[graph_of.argmin()])} has no graph."
            )
        data.level, data.graph_names = "graph", graphs.ids
        data.y = data.train = data.val = data.test = None
        return graph_of

    def _add_labels(self, table: Table, shared: bool = False) -> set[str]:
        """Returns the names of the columns that it used, which must not be features too."""
        from gdsl.io.tables.targets import read_labels

        data = self.data
        of_graphs = data.level == "graph"
        if shared and of_graphs:
            raise DataError("Labels of graphs need a table of their own, with a row for each.")
        members = data.graph_names if of_graphs else data.ids
        key, rows = self._key(table, "features" if shared else "labels", members)
        rows.refuse_repeats()
        if of_graphs:
            places = rows.located(members, "one of the graphs", _ID_ADVICE)
        else:
            advice = f"{_ID_ADVICE} A vertex with no edges needs a row of features."
            places = rows.located(members, "in the edges or the features", advice)
        parts = next((j for j in table.called(words.PARTS) if j != key), None)
        columns = self._label_columns(table, table.unused([key, parts]), shared)
        read_labels(table, columns, self.options).give_to(data, places, len(members))
        if not data.labelled.any() and not self.options.schema:
            raise DataError(f"{table.label} holds no label in {table.listed(columns)}.")
        data.level = "graph" if of_graphs else "node"
        data.train = data.val = data.test = None
        data.notes += [table.note] * (not shared)
        data.notes.append(
            f"Labels come from {table.listed(columns)}, as {data.label_type}, "
            f"by the ids in {table.title(key)}."
        )
        if not shared and (rest := table.unused([key, parts, *columns])):
            data.notes.append(f"{table.label}: left out {table.listed(rest)}.")
        if parts is not None:
            self._add_split(table, parts, places)
        used = [table.names[j] for j in (*columns, parts) if j is not None]
        return {words.plain(name) for name in used if shared or table.has_header}

    def _label_columns(self, table: Table, free: list[int], shared: bool) -> list[int]:
        from gdsl.io.tables.numbers import read_numbers

        options = self.options
        if options.label_column:
            return [table.column(name, "--label-column") for name in options.label_column]
        free = [j for j in free if j not in {table.find(name) for name in options.ignore}]
        before = [table.find(name) for name in options.schema.get("labels", {}).get("names", ())]
        if len(before) > 1 and set(before) <= set(free) and table.has_header:
            return [j for j in before if j is not None]
        if len(named := [j for j in table.called(words.LABELS) if j in free]) == 1:
            return named
        if not free:
            raise DataError(f"{table.label} has ids, but no labels. Does it need --separator?")
        if not shared:
            if len(free) == 1 or options.label_type in ("multilabel", "regression"):
                return free
            parsed = (read_numbers(table, j) for j in free)
            if all(
                np.isin(np.nan_to_num(x), (0, 1)).all() and not text.any() for x, text in parsed
            ):
                return free
            for j in (j for j in free if words.are_truths(table.text(j).unique()[:9].to_pylist())):
                self.data.notes.append(
                    f"Warning: no column of {table.label} is named like a label, so it is the "
                    f"first of yes and no, {table.title(j)}. For another, pass --label-column."
                )
                return [j]
        raise DataError(
            f"{table.label} has the columns {table.listed(free)}. "
            f"Name the one to predict: --label-column NAME"
        )

    def _add_split(self, table: Table, column: int, places: np.ndarray) -> None:
        names, codes = table.distinct(column)
        parts = np.array([_PART_NAMES.get(name.casefold(), -2) for name in names])[codes]
        if (parts == -2).any():
            raise table.fault(int(parts.argmin()), column, "which is not train, val or test.")
        labelled = self.data.labelled[places]
        for k, name in enumerate(SPLITS):
            setattr(self.data, name, np.sort(places[(parts == k) & labelled]))
        self.data.notes.append(f"The split of the labelled rows comes from {table.title(column)}.")

    def _encoded(self, table: Table, keys: list[int | None], taken: set[str]) -> tuple[Any, ...]:
        from gdsl.io.tables.features import read_features

        free, schema = table.unused(keys), self.options.schema.get("features")
        if schema and schema[0]["kind"] in ("ids", "values"):
            raise DataError(f"{table.label} is a table, but the first data set had JSON lists.")
        leaks = [j for j in free if words.plain(table.names[j]) in taken]
        if not (columns := [j for j in free if j not in leaks]) and not leaks:
            raise DataError(f"{table.label} has ids, but no features. Does it need --separator?")
        *encoded, notes = read_features(table, columns, self.options, schema)
        note = f"Features are joined by the ids in {table.title(keys[0] or 0)}."
        if leaks:
            note += f" Not among them, since the labels use it: {table.listed(leaks)}."
        return (*encoded, [table.note, note, *notes])


def _fits(rows: Keyed, ids: np.ndarray, role: str, exactly: bool = False) -> bool:
    if len(rows.ids) < len(rows.codes):
        return False
    shared = np.count_nonzero(id_sets.positions(ids, rows.ids) >= 0)
    if role == "features":
        return bool(shared == len(ids))
    return bool(shared == len(rows.ids)) and bool(not exactly or shared > 2)


def _placed(matrix: Any, vertices: np.ndarray, count: int) -> Any:
    if scipy.sparse.issparse(matrix):
        entries = matrix.tocoo()
        places = vertices[entries.row], entries.col
        return scipy.sparse.csr_matrix((entries.data, places), (count, matrix.shape[1]))
    x = np.zeros((count, matrix.shape[1]), np.float32)
    x[vertices] = matrix
    return x
