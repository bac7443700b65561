"""Joining features and labels to a graph, by id and never by the order of rows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import scipy.sparse

from gdsl.errors import DataError
from gdsl.graph.graph import Graph
from gdsl.io import ids as id_sets
from gdsl.io import labels as label_arrays
from gdsl.io.dataset import SPLITS, Dataset
from gdsl.io.faults import Faults
from gdsl.io.formats import feature_lists, npz
from gdsl.io.formats.arrays import checked_features
from gdsl.io.ids import Keyed
from gdsl.io.options import Options
from gdsl.io.reshaping import group_by_graph
from gdsl.io.sources import Source, open_single
from gdsl.io.tables import words

if TYPE_CHECKING:
    from gdsl.io.tables.table import Table

_ROW_ADVICE = " Row i of an array belongs to the id i, from 0."
_ID_ADVICE = " Correct it, or name the column of ids with --id-column."


class Join:
    """`ends` are the columns of an edge list, whose vertices a feature table may add to.

    With a `vertex_type`, `data` holds only the vertices of that one among `all_types`.
    """

    def __init__(
        self,
        data: Dataset,
        options: Options,
        ends: Sequence[Keyed] = (),
        graphs: Keyed | None = None,
        vertex_type: str | None = None,
        all_types: Sequence[str] = (),
    ) -> None:
        self.data, self.options, self.ends, self.edge_graphs = data, options, ends, graphs
        self.vertex_type, self.all_types = vertex_type, all_types
        self.prefixes: Sequence[str] = data.schema.get("prefixes", ())
        self.taken = set(map(words.plain, options.label_column))  # by labels, so never features

    def with_tables(self, features: Source | None = None, labels: Source | None = None) -> Dataset:
        """The tables that the options name take the place of those that were found."""
        options = self.options
        if isinstance(options.features, Mapping) or isinstance(options.labels, Mapping):
            raise DataError(f"{self.data.name} has one set of ids, so its tables take no TYPE=.")
        if options.features is not None:
            features = open_single(options.features, options.max_bytes)
        if options.labels is not None:
            labels = open_single(options.labels, options.max_bytes)
        self.run(features, labels)
        return self.data

    def run(self, features: Source | None, labels: Source | None, **layout: Any) -> None:
        data, options = self.data, self.options
        if features is None and labels is None and options.graph_column is None:
            return
        if isinstance(data.graph.num_nodes, tuple):
            raise DataError(
                f"{data.name} is bipartite, so a table of vertices has no one meaning. Name its "
                "types with --src-type and --dst-type, and give the table as TYPE=FILE."
            )
        if data.ids is None:
            data.ids = np.arange(data.graph.num_nodes)
        table, key, is_sparse = None, 0, False
        if features is None:
            pass
        elif npz.is_array(features):
            rows, encoded = self._array_features(features)
        elif feature_lists.is_json(features):
            rows, encoded = feature_lists.read(features, options)
        else:
            from gdsl.io.tables import packed

            table = self._table(features, "features", data.ids, layout)
            key, rows = self._key(table, "features", data.ids)
            if not options.has_old_schema and (columns := packed.long_columns(table, key, rows)):
                rows, encoded = packed.read_long(table, rows, columns, options)
                table, is_sparse = None, True
        graph_column = self._graph_column(table)
        same = labels is not None and features is not None and labels.label == features.label
        shared = table is not None and (same or (labels is None and bool(options.label_column)))
        with Faults() as faults:
            vertices = None
            with faults.noted():
                if features is not None:
                    vertices = self._vertices_of(rows, features.label, is_sparse)
                graph_of = self._graph_of_vertices(table, graph_column, vertices)
            if not faults.messages:  # labels may belong to the vertices that features add
                with faults.noted():
                    self._join_labels(table if shared else None, labels, layout)
            if table is not None:
                encoded = self._encoded(table, [key, graph_column])
        if vertices is not None:
            matrix, data.feature_names, data.schema["features"], notes = encoded
            data.x = None if matrix is None else _placed(matrix, vertices, len(data.ids))
            data.notes += notes
        if graph_of is not None:
            group_by_graph(data, graph_of, self.ends[0].where if self.ends else "Edge {}".format)

    def _join_labels(
        self, shared: Table | None, labels: Source | None, layout: dict[str, Any]
    ) -> None:
        data = self.data
        members = data.graph_names if data.level == "graph" else data.ids
        if shared is not None:
            return self._add_labels(shared, shared=True)
        if labels is not None and not npz.is_array(labels):
            return self._add_labels(self._table(labels, "labels", members, layout))
        if labels is not None:
            y = npz.read_array(labels)
            rows = _numbered_rows(labels, y.shape[0])
            places = rows.located(members, "in the edges or the features", _ROW_ADVICE)
            found = label_arrays.from_array(y, labels.label, self.options)
            found.give_to(data, places, len(members))
            data.level = "graph" if data.level == "graph" else "node"
            data.train = data.val = data.test = None
            data.notes.append(f"Labels come from {labels.label}, as {found.type}.{_ROW_ADVICE}")

    def _array_features(self, source: Source) -> tuple[Keyed, tuple[Any, ...]]:
        given = npz.read_array(source)
        x = checked_features(given, source.label, given.shape[0], "ids")
        schema = [{"name": "values", "kind": "values", "width": x.shape[1]}]
        if x.ndim != 2 or self.options.schema.get("features", schema) != schema:
            raise DataError(
                f"{source.label} has shape {x.shape}, not a row of the features needed."
            )
        note = f"{source.label}: {x.shape[0]:,} rows of {x.shape[1]:,} features.{_ROW_ADVICE}"
        return _numbered_rows(source, x.shape[0]), (x, (), schema, [note])

    def _table(self, source: Source, role: str, ids: np.ndarray, layout: dict[str, Any]) -> Table:
        from gdsl.io.tables.table import read_table

        if feature_lists.is_json(source):
            raise DataError(f"{source.label} is not a table with a column of ids, as {role} need.")
        # Where ids count within their graph, a cell alone is not an id.
        is_within_graph = self.edge_graphs and role == "features"
        is_id = None if is_within_graph else id_sets.membership(ids, self.prefixes)
        table = read_table(source, self.options.text(role, **layout), is_id)
        if not len(table):
            raise DataError(f"{table.label} holds a header, but no rows.")
        self.options.found_in(table.find)
        return table

    def _key(self, table: Table, role: str, ids: np.ndarray) -> tuple[int, Keyed]:
        from gdsl.io.tables.keys import KeyFinder

        finder = KeyFinder(self.options, self.prefixes, self.vertex_type, self.all_types)
        return finder.find(table, role, ids, per_graph=self.edge_graphs is not None)

    def _vertices_of(self, rows: Keyed, label: str, may_lack: bool) -> np.ndarray:
        """The vertex of each row of features. An id with no edges becomes an isolated vertex."""
        data = self.data
        rows.refuse_repeats()
        lacking = id_sets.positions(rows.ids, data.ids) < 0
        needed = lacking
        if self.prefixes:  # a table of customers says nothing of the products
            kinds = tuple({each.partition(":")[0] + ":" for each in rows.ids})
            needed = lacking & [each.startswith(kinds) for each in data.ids]
        if needed.any() and (not (may_lack or self.options.fill == "zero") or lacking.all()):
            place, vertex = data.name, needed.argmax()
            if named := [end for end in self.ends if needed[end.codes].any()]:
                row, k = min((int(needed[end.codes].argmax()), k) for k, end in enumerate(named))
                place, vertex = named[k].where(row), named[k].codes[row]
            raise DataError(
                f"{place}: the id {id_sets.shown(data.ids[vertex])} has no row in {label} "
                f"({needed.sum():,} of {len(needed):,} ids have none)."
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

    def _add_labels(self, table: Table, shared: bool = False) -> None:
        from gdsl.io.tables.targets import label_columns, read_labels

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
        columns = label_columns(table, table.unused([key, parts]), shared, self.options, data.notes)
        used = [table.names[j] for j in (*columns, parts) if j is not None]
        self.taken = {words.plain(name) for name in used if shared or table.has_header}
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

    def _add_split(self, table: Table, column: int, places: np.ndarray) -> None:
        names, codes = table.distinct(column)
        parts = np.array([words.PART_NUMBERS.get(name.casefold(), -2) for name in names])[codes]
        if (parts == -2).any():
            raise table.fault(int(parts.argmin()), column, "which is not train, val or test.")
        labelled = self.data.labelled[places]
        for k, name in enumerate(SPLITS):
            setattr(self.data, name, np.sort(places[(parts == k) & labelled]))
        self.data.notes.append(f"The split of the labelled rows comes from {table.title(column)}.")

    def _encoded(self, table: Table, keys: list[int | None]) -> tuple[Any, ...]:
        from gdsl.io.tables.features import read_features
        from gdsl.io.tables.packed import spread_lists

        labelled = [j for j, name in enumerate(table.names) if words.plain(name) in self.taken]
        if not self.options.has_old_schema:
            spread_lists(table, self.options, keys + labelled)
        free, schema = table.unused(keys), self.options.schema.get("features")
        if schema and schema[0]["kind"] in ("ids", "values", "long"):
            raise DataError(
                f"{table.label} has a column for each feature, but the first data set had JSON "
                "lists, an array or a row for each value."
            )
        leaks = [j for j in free if j in labelled]
        if not (columns := [j for j in free if j not in leaks]) and not leaks:
            raise DataError(f"{table.label} has ids, but no features. Does it need --separator?")
        gaps = ("zero" if self.data.level == "graph" else "mean") if self.options.auto else None
        *encoded, notes = read_features(
            table, columns, self.options, schema, optional=True, gaps=gaps
        )
        note = f"Features are joined by the ids in {table.title(keys[0] or 0)}."
        if leaks:
            note += f" Not among them, since the labels use it: {table.listed(leaks)}."
        return (*encoded, [table.note, note, *notes])


def _numbered_rows(source: Source, count: int) -> Keyed:
    return Keyed(np.arange(count), np.arange(count), lambda row: f"{source.label}, row {row}")


def _placed(matrix: Any, vertices: np.ndarray, count: int) -> Any:
    if scipy.sparse.issparse(matrix):
        entries = matrix.tocoo()
        places = vertices[entries.row], entries.col
        return scipy.sparse.csr_matrix((entries.data, places), (count, matrix.shape[1]))
    x = np.zeros((count, matrix.shape[1]), np.float32)
    x[vertices] = matrix
    return x
