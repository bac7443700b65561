"""The keywords of `load_dataset`, checked. Each is also an option of the command line."""

from __future__ import annotations

import codecs
import dataclasses
import difflib
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from gdsl.errors import DataError, DataTypeError
from gdsl.graph.validation import checked_count
from gdsl.io.dataset import LABEL_TYPES
from gdsl.io.splits import checked_shares

SCHEMA_VERSION = 1
_TABLES = ("edges", "features", "labels")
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
    features: Any = None
    labels: Any = None
    undirected: bool = False
    split: Any = None
    split_seed: int = 0
    max_bytes: int | None = None
    schema: Any = None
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
    # Each of these is one value, or a value for each of "edges", "features" and "labels".
    id_column: Any = None
    header: Any = None
    separator: Any = None
    decimal: Any = None
    comment: Any = None
    skip_rows: Any = None
    encoding: Any = None

    def __post_init__(self) -> None:
        for name in ("features", "labels"):
            if not isinstance(path := getattr(self, name), str | os.PathLike | None):
                raise DataTypeError(f"`{name}` must be a path, not a {type(path).__name__}.")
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
        self.split = None if self.split is None else checked_shares(self.split)
        self.schema = self.schema or {}
        if not isinstance(self.schema, Mapping):
            raise DataTypeError("`schema` must be the `.schema` of another data set.")
        if (version := self.schema.get("version", SCHEMA_VERSION)) != SCHEMA_VERSION:
            raise DataError(f"`schema` has version {version}, which needs a newer gdsl.")
        for table in _TABLES:
            self.text(table)
        self.found: set[str] = {"all"}

    def found_in(self, find: Callable[[str], Any]) -> None:
        """Record which of the named columns a table has."""
        named = (*self.ignore, *self.categorical, *self.label_column)
        self.found |= {name for name in named if find(name) is not None}

    def refuse_unfound(self) -> None:
        """A misspelt name must not pass. With a schema, the names were meant for other files."""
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
        if not isinstance(value, Mapping):
            return value
        for key in value.keys() - _TABLES:
            raise DataError(f"`{name}` names the table {key!r}, not {' or '.join(_TABLES)}.")
        return value.get(table)

    def text(self, table: str, **defaults: Any) -> TextOptions:
        """`defaults` are what a format fixes about its files."""
        for field in dataclasses.fields(TextOptions):
            if (value := self.for_table(field.name, table)) is not None:
                defaults[field.name] = _text_option(field.name, value)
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
