"""The options that say how to read a user's files, for every command that reads them."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Annotated, Any

import typer
import typer.core

from gdsl.cli.command import Command
from gdsl.cli.sources import named_files, split_name
from gdsl.errors import DataError

_TABLES = ("edges", "features", "labels")
_FILES, _COLUMNS, _TEXT = "Files", "Columns", "Text files (VALUE for all, or TABLE=VALUE for one)"

# For each keyword of `load_dataset`: its type, metavar, panel and help.
_OPTIONS: dict[str, tuple[Any, str | None, str, str]] = {
    "features": (list[str], "[TYPE=]FILE", _FILES, "A row of features for each vertex id."),
    "labels": (list[str], "[TYPE=]FILE", _FILES, "A label for some or all of the ids."),
    "src_type": (list[str], "[RELATION=]TYPE", _FILES, "What kind of vertex the sources are."),
    "dst_type": (list[str], "[RELATION=]TYPE", _FILES, "What kind the destinations are."),
    "auto": (bool, None, _FILES, "Read as --model auto does: with types, times, dates and gaps."),
    "adjacency_list": (bool, None, _FILES, "Each line is a source and then all its targets."),
    "undirected": (bool, None, _FILES, "Add the reverse of each edge that lacks one."),
    "split": (
        str,
        "T,V,T",
        _FILES,
        "Shares to train, validate and test on, or three files of ids.",
    ),
    "split_seed": (int, "N", _FILES, "The seed of that split."),
    "max_bytes": (int, "N", _FILES, "The most that compressed files may expand to."),
    "src_column": (list[str], "COLUMN", _COLUMNS, "The edges' sources, by name or number from 1."),
    "dst_column": (list[str], "COLUMN", _COLUMNS, "The edges' destinations."),
    "relation_column": (list[str], "COLUMN", _COLUMNS, "The edges' types."),
    "id_column": (list[str], "COLUMN", _COLUMNS, "The ids. For one table: labels=COLUMN."),
    "graph_column": (str, "COLUMN", _COLUMNS, "Which of many graphs a vertex belongs to."),
    "label_column": (list[str], "COLUMN", _COLUMNS, "What to predict. May be repeated."),
    "label_type": (str, "TYPE", _COLUMNS, "classes, multilabel or regression."),
    "unlabelled": (list[str], "TEXT", _COLUMNS, "A label that means none. May be repeated."),
    "categorical": (list[str], "COLUMN", _COLUMNS, "One-hot encode it. May be repeated."),
    "ignore": (list[str], "COLUMN", _COLUMNS, "Leave it out. May be repeated."),
    "fill": (str, "HOW", _COLUMNS, "Fill in missing features: zero or mean."),
    "letter_case": (str, "HOW", _COLUMNS, "keep or fold, where classes differ only in case."),
    "lists": (str, "HOW", _COLUMNS, "ids or values: what the lists of JSON features hold."),
    "text_ids": (bool, None, _COLUMNS, "Take every id as text, exactly as it is written."),
    "header": (list[str], "yes|no", _TEXT, "Whether the first row names the columns."),
    "separator": (list[str], "CHAR", _TEXT, "Between cells: a character, tab or space."),
    "decimal": (list[str], "CHAR", _TEXT, "The decimal mark: a point or a comma."),
    "comment": (list[str], "CHAR", _TEXT, "What starts a comment line, or none."),
    "skip_rows": (list[str], "N", _TEXT, "Lines to skip at the top."),
    "encoding": (list[str], "NAME", _TEXT, "The text encoding, such as cp1251."),
}
_TIME_OPTIONS: dict[str, tuple[Any, str | None, str, str]] = {
    "time_column": (list[str], "COLUMN", _COLUMNS, "The times of the edges or events."),
    "time_format": (str, "FORM", _COLUMNS, "How their dates are written: '%d/%m/%Y %H:%M'."),
}
EVENT_OPTIONS = _TIME_OPTIONS | {
    "bipartite": (bool, None, _COLUMNS, "Events' sources and targets are different vertices."),
}
_NEGATABLE = {"bipartite"}  # a file may imply it
_BY_TABLE = {"id_column", *(name for name, option in _OPTIONS.items() if option[2] == _TEXT)}
_BY_RELATION = {
    "src_type",
    "dst_type",
    "src_column",
    "dst_column",
    "relation_column",
    "time_column",
}


class CountingCommand(Command):
    """An option that is given twice never replaces the first in silence."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        order = self.make_parser(ctx).parse_args(list(args))[2]
        for option in {option for option in order if order.count(option) > 1}:
            if option.multiple or (getattr(option, "is_flag", False) and not option.secondary_opts):
                continue
            if option.name in ("data", "pairs", *_OPTIONS, *EVENT_OPTIONS):
                raise DataError(f"{option.opts[0]} is given twice, but it takes one value.")
            print(f"Warning: {option.opts[0]} is given twice. The last holds.", file=sys.stderr)
        return super().parse_args(ctx, args)


def with_event_options(command: Callable[..., None]) -> Callable[..., None]:
    """For a command that also reads files of events."""
    return with_reading_options(command, _OPTIONS | EVENT_OPTIONS)


def with_reading_options(
    command: Callable[..., None], options: dict[str, Any] = _OPTIONS | _TIME_OPTIONS
) -> Callable[..., None]:
    """Replace the command's parameter `reading` by the options above.

    It receives those that were given, as plain JSON and as keywords for `load_dataset`.
    """

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        given = {name: arguments.pop(name) for name in options}
        reading = {
            name: _gathered(name, value)
            for name, value in given.items()
            if value is not None and value != [] and (value is not False or name in _NEGATABLE)
        }
        command(**arguments, reading=reading)

    own = inspect.signature(command, eval_str=True).parameters
    parameters = [parameter for name, parameter in own.items() if name != "reading"]
    parameters += [_parameter(name, *option) for name, option in options.items()]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def _parameter(name: str, kind: Any, metavar: str | None, panel: str, help: str) -> Any:
    flag = "--" + name.replace("_", "-")
    if name in _NEGATABLE:
        flag += f"/--no-{flag[2:]}"
    is_switch = kind is bool and name not in _NEGATABLE
    option = typer.Option(flag, metavar=metavar, help=help, rich_help_panel=panel)
    annotation: Any = Annotated[kind if is_switch else kind | None, option]
    default = False if is_switch else None
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation
    )


def _gathered(name: str, value: Any) -> Any:
    if name in ("features", "labels"):
        return named_files(f"--{name}", value, "TYPE")
    return _by_table(name, value) if name in _BY_TABLE | _BY_RELATION else value


def _by_table(name: str, values: list[str]) -> str | dict[str, str]:
    flag = "--" + name.replace("_", "-")
    named: dict[str, str] = {}
    for value in values:
        table, rest = split_name(value)
        if named.setdefault(table, rest) != rest:
            advice = "" if table else f" Name each table: {flag} edges={values[0]}"
            raise DataError(f"{flag} has several values{f' for {table}' * bool(table)}.{advice}")
    if named.keys() == {""}:
        return named[""]
    tables = _TABLES if name in _BY_TABLE else _TABLES[:1]
    return (dict.fromkeys(tables, named.pop("")) if "" in named else {}) | named
