"""The keywords of `load_dataset`, checked. Each is also an option of the command line."""

from __future__ import annotations

import codecs
import copy
import dataclasses
import difflib
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from gdsl.errors import DataError, DataTypeError
from gdsl.graph.validation import checked_count
from gdsl.io.dataset import LABEL_TYPES
from gdsl.io.splits import checked_shares, names_files

SCHEMA_VERSION = 2
_TABLES = ("edges", "features", "labels")
_BY_RELATION = (
    "src_type",
    "dst_type",
    "src_column",
    "dst_column",
    "relation_column",
    "time_column",
)
TEXT_LAYOUT = ("header", "separator", "decimal", "comment", "skip_rows", "encoding")
_BY_TABLE = ("id_column", *TEXT_LAYOUT)
_CHOICES = {
    "label_type": LABEL_TYPES,
    "fill": ("zero", "mean"),
    "letter_case": ("keep", "fold"),
    "lists": ("ids", "values"),
}
_SPELLINGS: dict[str, dict[Any, Any]] = {
    "header": {"yes": True, "true": True, "no": False, "false": False, True: True, False: False},
    "decimal": {".": ".", "point": ".", ",": ",", "comma": ","},
    "comment": {"#": "#", "%": "%", "//": "//", "none": "", "": ""},
}
_SEPARATORS = {"tab": "\t", "\\t": "\t", "space": " ", "comma": ",", "semicolon": ";"}


@dataclass(frozen=True)
class TextOptions:
    """How one text file is laid out. What is None is found from the file."""

    header: bool | None = None
    separator: str | None = None  # a space stands for any run of spaces and tabs
    decimal: str | None = None
    comment: str | None = None
    skip_rows: int | None = None
    encoding: str | None = None


@dataclass
class Options:
    features: Any = None  # a path, or one for each type
    labels: Any = None
    auto: bool = False  # use all that the tables have: types, times, dates, and columns with gaps
    adjacency_list: bool = False
    time_format: str | None = None
    undirected: bool = False
    split: Any = None
    split_seed: int = 0
    max_bytes: int | None = None
    schema: Any = None
    # Each of these six is one value, or a value for each relation.
    src_type: Any = None
    dst_type: Any = None
    time_column: Any = None
    src_column: Any = None
    dst_column: Any = None
    relation_column: Any = None
    graph_column: Any = None
    label_column: Any = ()
    label_type: str | None = None
    unlabelled: Any = None
    categorical: Any = ()
    ignore: Any = ()
    fill: str | None = None
    letter_case: str | None = None
    lists: str | None = None
    text_ids: bool = False
    # Each of these is one value, or one for "edges", "features", "labels", a type or a relation.
    id_column: Any = None
    header: Any = None
    separator: Any = None
    decimal: Any = None
    comment: Any = None
    skip_rows: Any = None
    encoding: Any = None

    def __post_init__(self) -> None:
        for name in ("features", "labels"):
            given = getattr(self, name)
            for path in given.values() if isinstance(given, Mapping) else [given]:
                if not isinstance(path, str | os.PathLike) and given is not None:
                    raise DataTypeError(f"`{name}` must be a path, not a {type(path).__name__}.")
        for name in ("src_type", "dst_type"):
            given = getattr(self, name)
            for kind in given.values() if isinstance(given, Mapping) else [given]:
                if given is not None and not (isinstance(kind, str) and kind):
                    raise DataError(f"{flag(name)} is {kind!r}, not the name of a type.")
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in (None, *choices):
                raise DataError(
                    f"{flag(name)} is {getattr(self, name)!r}, not {' or '.join(choices)}."
                )
        for name in ("label_column", "categorical", "ignore", "unlabelled"):
            if (value := getattr(self, name)) is not None:
                several = isinstance(value, list | tuple | set)
                setattr(self, name, tuple(map(str, value if several else [value])))
        checked_count("split_seed", self.split_seed)
        if self.max_bytes is not None and not isinstance(self.max_bytes, int):
            raise DataTypeError(f"`max_bytes` must be a whole number, not {self.max_bytes!r}.")
        if self.split is not None:
            self.split = names_files(self.split) or checked_shares(self.split)
        self.schema = self.schema or {}
        if not isinstance(self.schema, Mapping):
            raise DataTypeError("`schema` must be the `.schema` of another data set.")
        if (version := self.schema.get("version", SCHEMA_VERSION)) not in (1, SCHEMA_VERSION):
            raise DataError(f"`schema` has version {version}, which needs a newer gdsl.")
        for table in _TABLES:
            self.text(table)
        self.auto = bool(self.schema.get("auto") if self.schema else self.auto or self.names_types)
        self.found: set[str] = {"all"}
        self.table_names: set[str] = set(_TABLES)  # to which the types and relations are added

    @property
    def names_types(self) -> bool:
        by_type = isinstance(self.features, Mapping) or isinstance(self.labels, Mapping)
        return by_type or self.src_type is not None or self.dst_type is not None

    @property
    def has_old_schema(self) -> bool:
        """A stored run reads its files as it did, even where a new one would now do better."""
        return bool(self.schema) and self.schema.get("version") != SCHEMA_VERSION

    def narrowed(self, name: str) -> Options:
        """As they apply to one type or relation."""
        own = copy.copy(self)
        self.table_names.add(name)
        for option in (*_BY_RELATION, *_BY_TABLE):
            if isinstance(value := getattr(self, option), Mapping):
                usual = value.get("edges") if option in _BY_RELATION else value
                setattr(own, option, value.get(name, usual) if name not in _TABLES else usual)
        before = self.schema.get("edges", {}).values()
        own.time_format = self.time_format or next((e["time_format"] for e in before), None)
        return own

    def found_in(self, find: Callable[[str], Any]) -> None:
        """Record which of the named columns a table has."""
        named = (*self.ignore, *self.categorical, *self.label_column)
        self.found |= {name for name in named if find(name) is not None}

    def refuse_unfound(self) -> None:
        """A misspelt name must not pass. With a schema, the names were meant for other files."""
        for option in (*_BY_RELATION, *_BY_TABLE):
            value = getattr(self, option)
            for key in value.keys() - self.table_names if isinstance(value, Mapping) else ():
                known = " or ".join(sorted(self.table_names))
                raise DataError(f"{flag(option)} names the table {key!r}, not {known}.")
        for option in () if self.schema else ("ignore", "categorical", "label_column"):
            for name in set(getattr(self, option)) - self.found:
                raise DataError(f"No table has the column {name!r} that {flag(option)} names.")

    @classmethod
    def from_keywords(cls, keywords: dict[str, Any]) -> Options:
        names = [field.name for field in dataclasses.fields(cls)]
        for name in sorted(keywords.keys() - names):
            close = [each for each in names if each.startswith(name)]
            close += difflib.get_close_matches(name, names, 1)
            hint = f" Is it `{close[0]}`?" if close else ""
            raise DataTypeError(f"`load_dataset` has no option `{name}`.{hint}")
        return cls(**{name: value for name, value in keywords.items() if value is not None})

    def for_table(self, name: str, table: str) -> Any:
        value = getattr(self, name)
        return value.get(table) if isinstance(value, Mapping) else value

    def text(self, table: str, **defaults: Any) -> TextOptions:
        """`defaults` are what a format fixes about its files."""
        for name in TEXT_LAYOUT:
            if (value := self.for_table(name, table)) is not None:
                defaults[name] = _text_option(name, value)
        return TextOptions(**defaults)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _text_option(name: str, value: Any) -> Any:
    word = value if isinstance(value, bool) else str(value).lower()
    if name in _SPELLINGS:
        if word in _SPELLINGS[name]:
            return _SPELLINGS[name][word]
        wanted = " or ".join(repr(key) for key in _SPELLINGS[name] if isinstance(key, str) and key)
    elif name == "separator":
        separator = _SEPARATORS.get(str(word), str(value))
        if len(separator) == 1 and separator.isascii() and separator not in '"\r\n\0':
            return separator
        wanted = "one character, tab or space"
    elif name == "skip_rows":
        if str(value).isdecimal():
            return int(value)
        wanted = "a number of lines"
    else:
        try:
            "".encode(str(value))
            return codecs.lookup(str(value)).name
        except LookupError:
            wanted = "the name of a text encoding"
    raise DataError(f"{flag(name)} is {value!r}, not {wanted}.")
