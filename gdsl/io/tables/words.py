"""Vocabularies of common column names, and of spellings for a missing value."""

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

TIMES = _words("time timestamp ts t date datetime unixtime createdat when")
AMOUNTS = _words("quantity qty price total cost duration stars distance length size revenue")
PART_NUMBERS = {
    "train": 0, "training": 0, "val": 1, "valid": 1, "validation": 1, "dev": 1, "test": 2,
    "testing": 2, "": -1,
}  # fmt: skip
FREE_TEXT = _words(
    "name fullname firstname lastname label title description note notes comment comments text "
    "summary review email address url"
)

# One of each is a known pair: two different things, though both may be numbered from 1.
_CHOOSERS = _words(
    "user customer client buyer shopper member visitor viewer listener reader reviewer student "
    "learner player patient subscriber guest author actor session basket cust"
)
_CHOSEN = _words(
    "item product movie film book song track artist album business game video page article sku "
    "asin isbn course venue restaurant hotel shop store merchant job recipe anime show app ad news "
    "post paper drug poi place location playlist listing prod stock goods question"
)
# What one row of a log is.
_ROWS = _words(
    "order transaction txn tx trans invoice receipt purchase sale payment transfer event record "
    "row line edge link rating review interaction click visit view message call trip booking log "
    "entry"
)
_DIRECTED = (SOURCES | DESTINATIONS) - _words("user item") | _words("left right first second a b")
# Parts that things of one kind play for each other.
_ROLES = _DIRECTED | _words(
    "payer payee buyer seller caller callee friend followed following manager boss supervisor "
    "winner loser home away lender borrower neighbor neighbour coauthor reference ref citation "
    "cites other peer partner contact referrer referred next previous prev related similar reply "
    "debtor creditor predecessor successor departure arrival mentor mentee orig rater ratee"
)
_ID_WORDS = _words("id ids nid uid uuid idx index key code no nr num number name node vertex")
NEO4J = re.compile(r"(.*):((?i:START[_ ]ID|END[_ ]ID)|ID|IGNORE|TYPE|LABEL)(?: ?[(（](.+)[)）])?")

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
    return (
        core(name.rstrip("0123456789")) in KNOWN or is_id_name(name) or bool(NEO4J.fullmatch(name))
    )


def _split(name: str) -> list[str]:
    """`fromUserID2` is from, user, id and 2."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=\D)(?=\d)", " ", name).casefold()
    found = re.findall(r"[^\W_]+", spaced)
    known = _CHOOSERS | _CHOSEN | _ROWS | _ROLES
    return [w[:-2] if w.endswith("id") and w[:-2] in known else w for w in found]


def thing(name: str) -> str | None:
    """What a column of ids holds: `customer_id` and `fromCustomer` give "customer"."""
    kept = [w for w in _split(name) if w not in _ID_WORDS | _DIRECTED and not w.isdecimal()]
    word = "_".join(kept)
    return word if len(word) > 1 and word not in ("column", "col", "unnamed") else None


def chooses(who: str | None, what: str | None) -> bool:
    who, what = (str(word).rpartition("_")[2] for word in (who, what))
    return bool({who, who[:-1]} & _CHOOSERS and {what, what[:-1]} & _CHOSEN)


def is_known_pair(first: str | None, second: str | None) -> bool:
    return chooses(first, second) or chooses(second, first)


def are_roles(first: str, second: str) -> bool:
    """Whether two columns are likely to hold one kind of thing, as payers and payees are."""
    one, other = (set(_split(name)) - _ID_WORDS for name in (first, second))
    if thing(first) == thing(second) or one & other:
        return True
    stems = {re.sub("(er|or|ee|ed|ing)$", "", str(thing(name))) for name in (first, second)}
    return len(stems) == 1 or bool((one | other) & (_ROLES - _DIRECTED))


def names_a_row(name: str) -> bool:
    return thing(name) in _ROWS or (thing(name) is None and plain(name) in _ID_WORDS)


def names_a_thing(name: str) -> bool:
    return is_id_name(name) or not (_CHOOSERS | _CHOSEN | _ROLES).isdisjoint(_split(name)[:1])


def is_id_name(name: str) -> bool:
    return core(name) in IDS or bool(re.search(r"(?i:[ _]id)$|[a-z]I[dD]$", name))
