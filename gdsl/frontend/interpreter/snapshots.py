"""Pickled snapshots of library objects, for guards. Only pickling can see state held in C."""

from __future__ import annotations

import contextvars
import io
import logging
import mmap
import pickle
import threading
import types
import weakref
from collections.abc import Mapping, MappingView
from typing import Any

import numpy as np

_LOCKS = type(threading.Lock()), type(threading.RLock())
_BY_IDENTITY = (types.FunctionType, types.ModuleType, types.CodeType, type, np.ufunc, *_LOCKS)
_NEVER_CHANGE = ("SuperLU", "Struct", "Match")


class _Snapshot(pickle.Pickler):
    """It is never unpickled, so it can record code by identity, and unpicklable objects."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.functions: list[types.FunctionType] = []

    def reducer_override(self, value: Any) -> Any:
        if value is tuple:
            return NotImplemented
        if isinstance(value, types.FunctionType):
            self.functions.append(value)
        if isinstance(value, _BY_IDENTITY) or type(value).__name__ in _NEVER_CHANGE:
            return tuple, ((id(value),),)
        parts = _hidden_parts(value)
        return NotImplemented if parts is None else (tuple, ((),), parts)


def _hidden_parts(value: Any) -> list[Any] | None:
    if isinstance(value, np.vectorize):  # less what it caches
        return [value.pyfunc, value.otypes, value.excluded, value.signature]
    if isinstance(value, contextvars.ContextVar):
        return [value.get(NotImplemented)]
    if isinstance(value, weakref.ref):
        return [value()]
    if isinstance(value, threading.local):
        return [dict(vars(value))]
    if isinstance(value, logging.Logger):
        return [value.name, value.getEffectiveLevel(), value.disabled, value.manager.disable]
    if isinstance(value, memoryview | mmap.mmap):
        return [bytes(value)]
    if isinstance(value, MappingView):
        return [list(value)]  # type: ignore[call-overload]
    if isinstance(value, types.MappingProxyType):
        return [dict(value)]
    if type(value).__module__ == "multiprocessing.sharedctypes":
        return [bytes(value.get_obj() if hasattr(value, "get_obj") else value)]
    return None


def snapshot(value: Any, functions: list[types.FunctionType] | None = None) -> bytes | None:
    """None if its state cannot be seen. The functions that it holds are added to `functions`."""
    pickler = _Snapshot(file := io.BytesIO())
    try:
        if isinstance(value, Mapping):
            pickler.dump((dict(value), getattr(value, "default_factory", None)))
        else:
            pickler.dump(value)
    except Exception:
        return None
    if functions is not None:
        functions += pickler.functions
    return file.getvalue()
