"""What is derived from a tensor of ids, kept for as long as it lives and holds the same ids."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

from gdsl.native.identity import IdentityCache

T = TypeVar("T")

_MOST_DERIVED = 8  # from one tensor


class _Entry(NamedTuple):
    copies: list[Any]
    derived: dict[Hashable, Any]


_entries = IdentityCache[_Entry]()


def remembered(owner: Any, parts: Sequence[Any], key: Hashable, build: Callable[[], T]) -> T:
    """`build()`, which reads only `parts`, the tensors of `owner`, and must not refer to them.

    Contents are compared, since a tensor's version misses edits through `.data` and `.numpy()`.
    """
    entry = _entries.get(id(owner))
    if entry is None or not all(map(_same, entry.copies, parts)):
        entry = _entries.keep(owner, _Entry([x.detach().clone() for x in parts], {}))
    found = entry.derived.get(key)
    if found is None:
        if len(entry.derived) >= _MOST_DERIVED:
            entry.derived.clear()
        found = entry.derived[key] = build()
    return found


def _same(copy: Any, part: Any) -> bool:
    return copy.dtype == part.dtype and copy.device == part.device and copy.equal(part)
