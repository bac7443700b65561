"""A cache keyed by object identity, for unhashable objects such as arrays.

An entry lasts as long as its object.
"""

import weakref
from typing import Any, TypeVar

T = TypeVar("T")


class IdentityCache(dict[int, T]):
    """Read it by `id(owner)`, at the cost of a plain dict. A value must not refer to its owner."""

    def __init__(self) -> None:
        self._watchers: dict[int, weakref.ref[Any]] = {}

    def keep(self, owner: object, value: T) -> T:
        key, me = id(owner), weakref.ref(self)  # weak, so that the values go with the cache

        def forget(_: object) -> None:
            if (cache := me()) is not None:
                cache._watchers.pop(key, None)
                cache.pop(key, None)

        self._watchers[key], self[key] = weakref.ref(owner, forget), value
        return value
