"""Detecting a `forward` that calls `.detach()`, which traced arrays have and NumPy arrays lack."""

from __future__ import annotations

import inspect
import types
import weakref

from gdsl.frontend.language.definitions import is_library, nested_code

_known: weakref.WeakKeyDictionary[type, bool] = weakref.WeakKeyDictionary()


def forward_detaches(kind: type) -> bool:
    """Whether `forward` names it, or a method or a global function that `forward` names does."""
    if kind not in _known:
        _known[kind] = _names_detach(kind)
    return _known[kind]


def _names_detach(kind: type) -> bool:
    pending, seen = [getattr(kind, "forward", None)], set()
    while pending:
        function = pending.pop()
        function = function.__func__ if isinstance(function, staticmethod) else function
        if not isinstance(function, types.FunctionType) or function in seen or is_library(function):
            continue
        seen.add(function)
        names = {name for code in nested_code(function.__code__) for name in code.co_names}
        if "detach" in names:
            return True
        pending += [function.__globals__.get(name) for name in names]
        pending += [vars(base).get(name) for base in inspect.getmro(kind) for name in names]
    return False
