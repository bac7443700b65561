"""Sets of the user's ids: int64 where all are plain integers, and otherwise text."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gdsl.errors import DataError
from gdsl.io.tables import words

_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,18}")
_COMPARED = 20_000  # ids that are searched for a hint


class Keyed(NamedTuple):
    """Rows that each belong to an id."""

    ids: np.ndarray  # sorted, each once
    codes: np.ndarray  # for each row, the place of its id
    where: Callable[[int], str]  # a row's file and line

    def located(self, ids: np.ndarray, what: str, advice: str = "") -> np.ndarray:
        """For each row, the place of its id among `ids`, which are each `what`."""
        found = positions(ids, self.ids)[self.codes]
        if (absent := found < 0).any():
            row = int(absent.argmax())
            first = self.ids[self.codes[row]]
            raise DataError(
                f"{self.where(row)}: the id {shown(first)} is not {what} "
                f"({absent.sum():,} of {len(found):,} rows are like this)."
                f"{near_miss(ids, first)}{advice}"
            )
        return found

    def with_prefix(self, kind: str) -> Keyed:
        """7 becomes `customer:7`, unless it is written so already."""
        texts = (f"{kind}:{str(each).removeprefix(f'{kind}:')}" for each in self.ids.tolist())
        ids, moved = np.unique(np.fromiter(texts, object), return_inverse=True)
        return Keyed(ids, moved[self.codes], self.where)

    def refuse_repeats(self) -> None:
        if len(self.ids) < len(self.codes):
            firsts = np.unique(self.codes, return_index=True)[1][self.codes]
            row = int((firsts != np.arange(len(firsts))).argmax())
            earlier = self.where(firsts[row]).rpartition(", ")[2]
            raise DataError(
                f"{self.where(row)}: the id {shown(self.ids[self.codes[row]])} is a duplicate. "
                f"It is already on {earlier}."
            )


def shown(value: Any) -> str:
    return repr(value[:60]) if isinstance(value, str) else str(value)


def as_ids(values: list[Any], as_text: bool = False) -> np.ndarray:
    texts = list(map(str, values))
    if not as_text and all(_INTEGER.fullmatch(x) and abs(int(x)) < 2**63 for x in texts):
        return np.array(list(map(int, texts)), np.int64)
    return np.array(texts, object)


def _comparable(first: np.ndarray, second: np.ndarray) -> list[np.ndarray]:
    if first.dtype == second.dtype:
        return [first, second]
    return [
        ids if ids.dtype == object else ids.astype(str).astype(object) for ids in (first, second)
    ]


def positions(ids: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """The place in `ids` of each wanted one, or -1."""
    ids, wanted = _comparable(ids, wanted)
    if ids.dtype == object or not len(ids):
        place = dict(zip(ids.tolist(), range(len(ids))))
        return np.fromiter((place.get(each, -1) for each in wanted.tolist()), np.int64)
    order = np.argsort(ids, kind="stable")
    found = order[np.searchsorted(ids, wanted, sorter=order).clip(max=len(ids) - 1)]
    return np.where(ids[found] == wanted, found, -1)


def union(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    both = np.sort(np.concatenate(_comparable(first, second)), kind="stable")
    return both[np.concatenate([[True], both[1:] != both[:-1]])[: len(both)]]


def membership(ids: np.ndarray, prefixes: Sequence[str] = ()) -> Callable[[str], bool]:
    """A test of whether a cell is one of the ids, with or without its prefix."""
    members = functools.cache(lambda: set(ids.tolist()))

    def is_id(cell: str) -> bool:
        if ids.dtype == object:
            return cell in members() or any(f"{kind}:{cell}" in members() for kind in prefixes)
        return bool(_INTEGER.fullmatch(cell)) and bool((ids == int(cell)).any())

    return is_id


def _loose(value: Any) -> str:
    return words.loose(str(value)).removesuffix(".0").lstrip("0")


def near_miss(ids: np.ndarray, wanted: Any) -> str:
    """A hint, where an absent id is only spelled differently."""
    target = _loose(wanted)
    close = next((each for each in ids[:_COMPARED].tolist() if _loose(each) == target), None)
    return "" if close is None else f" There is {shown(close)}, but ids must match exactly."


def warnings(ids: np.ndarray) -> list[str]:
    """What may be a slip among text ids, which are compared exactly."""
    texts = ids[:_COMPARED].tolist() if ids.dtype == object else []
    first: dict[str, str] = {}
    for each in texts:
        if (other := first.setdefault(_loose(each), each)) is not each:
            return [f"Warning: ids are text, so {shown(other)} and {shown(each)} are two vertices."]
    # Sorted ids that are mostly numbers have one in the middle.
    mostly = bool(texts) and ids[len(ids) // 2].isdecimal()
    others = [each for each in ids.tolist() if not each.isdecimal()] if mostly else []
    if 0 < len(others) < len(ids) / 2:
        return [f"Warning: most ids are numbers, but {len(others):,} are like {shown(others[0])}."]
    return []
