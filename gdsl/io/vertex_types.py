"""Inferring whether edge tables have several vertex types, and the names of those types."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from gdsl.errors import DataError
from gdsl.io import sources
from gdsl.io.formats.edge_tables import EdgeTable
from gdsl.io.ids import Keyed
from gdsl.io.options import Options
from gdsl.io.sources import Source
from gdsl.io.tables import words
from gdsl.io.tables.arrow import pc
from gdsl.io.tables.numbering import number_ids
from gdsl.io.tables.table import Table, read_table

Types = tuple[str, str]  # of a table's sources, and of its targets


def chosen(
    tables: Sequence[EdgeTable], options: Options, *found: Source | None
) -> list[Types] | None:
    """The types at the ends of each table, or None where the data has one set of ids."""
    if options.schema:
        if options.names_types and "types" not in options.schema:
            raise DataError("The first data set had one set of ids, so this one can have no types.")
        is_typed = "types" in options.schema
    elif not (is_typed := options.names_types):
        is_typed = options.auto and options.graph_column is None and any(map(_differ, tables))
        if is_typed and not any(each.is_known_pair for each in tables):
            # A table that lists both ends says that they are one kind of thing.
            names = [name for e in tables for name in map(e.table.thing, (e.src, e.dst)) if name]
            given = [path for path in (options.features, options.labels) if path is not None]
            files = [sources.open_single(path, options.max_bytes) for path in given]
            is_typed = all(of_table(file, names, options) for file in (*files, *found) if file)
    if is_typed and options.graph_column is not None:
        raise DataError("--graph-column is for many graphs with one type of vertex.")
    return [of_ends(each, options) for each in tables] if is_typed else None


def _differ(edges: EdgeTable) -> bool:
    """Whether the two ends look like different things."""
    if edges.is_known_pair:
        return True
    table, ends = edges.table, (edges.src, edges.dst)
    first, second = map(table.thing, ends)
    if not first or not second or words.are_roles(*(table.names[j] for j in ends)):
        return False
    # Numbers collide by chance, and names do not.
    src, dst = (pc.unique(table.text(j)) for j in ends)
    return not pc.any(pc.match_substring_regex(src.filter(pc.is_in(src, dst)), r"\pL")).as_py()


def of_ends(edges: EdgeTable, options: Options) -> Types:
    table, own = edges.table, edges.options
    if before := edges.before.get("types"):
        return before[0], before[1]
    tables = [given for given in (options.features, options.labels) if isinstance(given, Mapping)]
    asked = {words.plain(name): name for given in tables for name in given}
    first, second = (table.thing(j) for j in (edges.src, edges.dst))
    is_named = second is not None and words.plain(second) in asked
    if not _differ(edges) and not is_named and own.src_type is None and own.dst_type is None:
        first = second = first if second else None  # `user_id,friend_id` joins users
    elif first and second and not is_named and words.are_roles(first, second):
        first = second = own.src_type or own.dst_type or first
    names: list[Any] = []
    for given, name in ((own.src_type, first), (own.dst_type, second)):
        if given is None and name is None:
            raise DataError(
                f"{table.where(0) if len(table) else table.label}: the names of "
                f"{table.title(edges.src)} and {table.title(edges.dst)} do not say what they hold. "
                f"Name the types: --src-type {edges.name}=TYPE --dst-type {edges.name}=TYPE"
            )
        names.append(given or asked.get(words.plain(str(name)), name))
    return names[0], names[1]


def of_table(source: Source, types: Sequence[str], options: Options) -> str | None:
    """The type that a table describes, by its first column of ids or else by its file's name."""
    known = {words.plain(name): name for name in types}
    try:
        table = read_table(source, options.text("features"))
        things = [table.thing(j) for j in table.unused()[:1] + list(range(len(table.names)))]
    except DataError:  # it is reported when the table is read in earnest
        things = []
    stem = words.plain(source.stem)
    names = [*(words.plain(thing or "") for thing in things[:1]), stem, stem.removesuffix("s")]
    names += [words.plain(thing) for thing in things if thing]
    return next((known[name] for name in names if name in known), None)


def numbered(tables: Sequence[EdgeTable], types: Sequence[Types], options: Options) -> list[Keyed]:
    """The two ends of each table, numbered within their type."""
    columns: list[tuple[Table, int]] = [(e.table, j) for e in tables for j in (e.src, e.dst)]
    kinds = [kind for pair in types for kind in pair]
    ends: dict[int, Keyed] = {}
    for kind in dict.fromkeys(kinds):
        places = [k for k, each in enumerate(kinds) if each == kind]
        ends |= zip(places, number_ids([columns[k] for k in places], options.text_ids))
    return [ends[k] for k in range(len(columns))]
