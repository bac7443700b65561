"""What people call their columns, and how they write that a value is missing."""

from __future__ import annotations

import re
import unicodedata


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


SOURCES = _words("src source from head subject u citing start sender origin follower user parent")
DESTINATIONS = _words(
    "dst dest destination target tgt to tail object v cited end receiver recipient followee item "
    "child"
)
VAGUE = _words("u v start end user item parent child subject object")
RELATIONS = _words("relation rel predicate type edgetype relationtype etype")
MEASURES = _words("weight rating time timestamp date value score count amount")
IDS = _words("id node vertex")
LABELS = _words("label labels class classes target y classlabel")
PARTS = _words("split subset partition")
KNOWN = (
    SOURCES | DESTINATIONS | RELATIONS | MEASURES | IDS | LABELS | PARTS
    | _words("name feature feat graph category")
) - _words("u v y")  # fmt: skip

MISSING = _words("na n/a nan null none nil ? - -- . #n/a <na> \\n missing") | {""}
SPREADSHEET_ERROR = r"#(N/A|REF!|DIV/0!|VALUE!|NAME\?|NUM!|NULL!)"
TRUTHS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}

_AFFIX = "(?:node|vertex|n?id|name|index|idx)"


def plain(name: str) -> str:
    """A column's name without its case, spaces and punctuation."""
    return re.sub(r"[\W_]+", "", name.casefold())


def loose(value: str) -> str:
    """What is left of a value without the differences that are likely to be slips."""
    return unicodedata.normalize("NFKC", value).casefold().removesuffix(".") or value


def are_truths(cells: list[str]) -> bool:
    filled = {cell.casefold() for cell in cells} - MISSING
    return bool(filled) and filled <= TRUTHS.keys()


def core(name: str) -> str:
    """`FromNodeId` is "from", and `node_id` is "id"."""
    word = plain(name)
    if re.fullmatch(f"{_AFFIX}+", word):
        return "id" if re.search("node|vertex|id(?!x)", word) else word
    return re.sub(f"^{_AFFIX}+|{_AFFIX}+$", "", word)


def is_known(name: str) -> bool:
    """Whether it reads like a column's name."""
    return core(name.rstrip("0123456789")) in KNOWN or is_id_name(name)


def is_id_name(name: str) -> bool:
    return core(name) in IDS or bool(re.search(r"(?i:[ _]id)$|[a-z]I[dD]$", name))
