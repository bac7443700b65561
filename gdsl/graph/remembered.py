"""A cache of values derived from an index tensor, valid while it lives and holds the same ids."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

from gdsl.native.identity import IdentityCache

T = TypeVar("T")

_MOST_DERIVED = 8  # from one tensor


_entries = IdentityCache[tuple[list[Any], dict[Hashable, Any]]]()  # copies, and what is derived


def remembered(owner: Any, parts: Sequence[Any], key: Hashable, build: Callable[[], T]) -> T:
    """`build()`, which reads only `parts`, the tensors of `owner`, and must not refer to them.

    Contents are compared, since a tensor's version misses edits through `.data` and `.numpy()`.
    """
    copies, derived = _entries.get(id(owner), (None, {}))
    if copies is None or not all(map(_same, copies, parts)):
        _, derived = _entries.keep(owner, ([x.detach().clone() for x in parts], {}))
    if (found := derived.get(key)) is None:
        if len(derived) >= _MOST_DERIVED:
            derived.clear()
        found = derived[key] = build()
    return found


def _same(copy: Any, part: Any) -> bool:
    return copy.dtype == part.dtype and copy.device == part.device and copy.equal(part)
