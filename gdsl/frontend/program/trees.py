"""Nested tuples, lists and dicts of values."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any


def parts(tree: Any) -> list[Any]:
    return list(tree.values() if isinstance(tree, dict) else tree[:])


def like(tree: Any, new: Iterable[Any]) -> Any:
    """A container of the kind of `tree` with other parts."""
    if isinstance(tree, dict):
        return dict(zip(tree, new))
    return tree._make(new) if hasattr(tree, "_make") else type(tree)(new)


def mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, tuple | list | dict):
        return like(tree, [mapped(function, part) for part in parts(tree)])
    return function(tree)


def leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    mapped(found.append, tree)
    return found
