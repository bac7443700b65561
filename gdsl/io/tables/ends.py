"""Detecting an edge table's source and destination columns, and the vertex types that they hold."""

from __future__ import annotations

import re
from collections.abc import Sequence

from gdsl.errors import DataError
from gdsl.io.options import Options
from gdsl.io.tables import words
from gdsl.io.tables.arrow import pc
from gdsl.io.tables.headers import is_number
from gdsl.io.tables.table import Table
from gdsl.io.tables.times import holds_dates

_PICK = "Name the ends of the edges with --src-column and --dst-column."


def end_columns(
    table: Table, options: Options, taken: Sequence[int | None] = (), triples: bool = False
) -> tuple[int, int, int | None]:
    """The source, the destination and the relation. `taken` are columns with other roles."""
    src, dst, relation = (
        None if given is None else table.column(given, option)
        for given, option in (
            (options.src_column, "--src-column"),
            (options.dst_column, "--dst-column"),
            (options.relation_column, "--relation-column"),
        )
    )
    ignored = [table.find(name) for name in (*options.ignore, *options.categorical)]
    free = table.unused([src, dst, relation, *taken, *ignored])

    def named(names: frozenset[str]) -> int | None:
        found = [j for j in table.called(names) if j in free]
        if len(found) > 1 and names is not words.RELATIONS:
            # `source` is surer than `user`, and `source_id` than `source_name`.
            found = [j for j in found if words.core(table.names[j]) not in words.VAGUE] or found
            found = [j for j in found if "name" not in table.names[j].lower()] or found
            if len(found) > 1:
                raise DataError(f"{table.label} has the columns {table.listed(found)}. {_PICK}")
        return free.pop(free.index(found[0])) if found else None

    src = named(words.SOURCES) if src is None else src
    dst = named(words.DESTINATIONS) if dst is None else dst
    relation = named(words.RELATIONS) if relation is None else relation
    if src is None and dst is None:
        if pair := _numbered_pair(table, free):
            return (*pair, relation)
        if len(free) == len(table) > 4 and not table.has_header:
            raise DataError(f"{table.label} is square, like a matrix, not an edge list. {_PICK}")
        if relation is None and len(free) > 2 and _is_triple(table, free, triples):
            return free[0], free[2], free[1]
    guessable = [j for j in free if words.core(table.names[j]) not in words.MEASURES]
    if len(guessable) < (src is None) + (dst is None):
        first = str(table.columns[0][0].as_py())[:40] if len(table) else ""
        raise DataError(
            f"{table.label} is not an edge list, which has a column for each end of an edge. It "
            f"has {table.listed()}, starting with {first!r}. Does it need --separator? {_PICK}"
        )
    if None in (src, dst) and table.has_header and not options.has_old_schema:
        guessable = _likely_ends(
            table, guessable, [j for j in (src, dst) if j is not None], options
        )
    if (
        src is None
        and len(guessable) > 2
        and words.core(table.names[guessable[0]]) in ("id", "edge")
    ):
        raise DataError(f"{table.label} has the columns {table.listed()}. {_PICK}")
    src = guessable.pop(0) if src is None else src
    dst = guessable.pop(0) if dst is None else dst
    if src == dst:
        raise DataError(f"--src-column and --dst-column are both {table.title(src)}.")
    if relation is None and not table.has_header and len(guessable) == 1 == len(table.names) - 2:
        relation = guessable[0] if _is_words(table, guessable[0]) else None
    return src, dst, relation


def _numbered_pair(table: Table, free: list[int]) -> tuple[int, int] | None:
    """Columns such as `node1` and `node2`."""
    names = {words.plain(table.names[j]): j for j in free if table.names[j] != f"column {j + 1}"}
    for name, j in names.items():
        for first, second in ("12", "ab"):
            other = names.get(name[:-1] + second)
            is_end = j == free[0] or words.core(name[:-1]) in words.IDS
            if name.endswith(first) and other is not None and is_end:
                return j, other
    return None


def _is_words(table: Table, column: int) -> bool:
    cells = table.columns[column][:100].to_pylist()
    return bool(cells) and all(
        isinstance(cell, str) and re.search(r"[^\W\d]{2}|^\s*[^\W\d]", cell) and not is_number(cell)
        for cell in cells
    )


def _is_triple(table: Table, free: list[int], likely: bool) -> bool:
    """Whether the tail is the third column. It is the one that shares ids with the first."""
    head, middle, last = free[:3]
    if not _is_words(table, middle):
        return likely and len(free) == 3 and not table.has_header
    if _is_words(table, head) and not _is_words(table, last):
        return False
    heads = pc.unique(table.text(head))
    shared = [pc.any(pc.is_in(pc.unique(table.text(j)), heads)).as_py() for j in (middle, last)]
    if shared[0] != shared[1]:
        return bool(shared[1])
    if likely or table.has_header or not _is_words(table, last):
        return likely
    raise DataError(
        f"{table.label} may hold (head, relation, tail) or (source, destination, type). "
        "Name the relation: --relation-column 2 or --relation-column 3."
    )


def _likely_ends(table: Table, columns: list[int], known: list[int], options: Options) -> list[int]:
    """The columns that may be ends, likeliest first. `known` holds an end that is settled.

    In `order_id,customer_id,product_id`, the first names the row and is no end.
    """
    names, needed, first = table.names, 2 - len(known), columns[0]
    others = [j for j in columns if not words.names_a_row(names[j]) and not holds_dates(table, j)]
    others = [j for j in others if words.plain(names[j]) not in words.AMOUNTS]
    things = [j for j in others if words.names_a_thing(names[j])]
    things.sort(key=lambda j: not words.is_id_name(names[j]))  # before `customer_name`
    usual = [*known, *columns][:2]
    if set(usual) <= {*known, *others} and words.are_roles(*(names[j] for j in usual)):
        return columns
    every = known + things
    pairs = [[a, b] for a in every for b in every if words.chooses(table.thing(a), table.thing(b))]
    pairs = [pair for pair in pairs if set(known) <= set(pair)]
    # A customer's product comes before the store, unless the file starts with that pair.
    pairs.sort(
        key=lambda p: (
            set(p) != set(usual[:2]) or first not in others,
            table.thing(p[1]) not in ("product", "item"),
        )
    )
    if pairs:
        return [j for j in pairs[0] if j not in known]
    if len(things) >= needed and (first not in others or (options.auto and first not in things)):
        return things
    if words.names_a_row(names[first]):
        is_open = len(others) >= needed
    else:
        is_open = needed == 2 < len(things) and things[0] == first
    if is_open and is_unique(table, first):
        raise DataError(
            f"{table.label} has the columns {table.listed()}, of which {names[first]} may only "
            f"number the rows. {_PICK}"
        )
    return columns


def is_unique(table: Table, column: int) -> bool:
    return len(pc.unique(table.columns[column])) == len(table)


def is_known_pair(table: Table, src: int, dst: int) -> bool:
    """Whether the names leave no doubt that the two ends are different things."""
    if src in table.id_spaces and dst in table.id_spaces:
        return table.id_spaces[src] != table.id_spaces[dst]
    return words.is_known_pair(table.thing(src), table.thing(dst))
