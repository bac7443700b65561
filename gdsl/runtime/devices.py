"""Which device the current thread or task uses."""

from __future__ import annotations

import contextlib
import contextvars
import os
from collections.abc import Iterator

from gdsl.errors import DataError

DEVICES = ("cpu", "python")

_chosen: contextvars.ContextVar[str | None] = contextvars.ContextVar("device", default=None)


def checked_device(name: str, setting: str = "The device") -> str:
    if name not in DEVICES:
        raise DataError(f"{setting} is {name!r}, but the devices are {', '.join(DEVICES)}.")
    return name


def current_device() -> str:
    return _chosen.get() or checked_device(os.environ.get("GDSL_DEVICE") or "cpu", "GDSL_DEVICE")


def device(name: str) -> contextlib.AbstractContextManager[None]:
    """Run the block on "cpu", or literally on "python". Local to the thread or task."""
    return _using(checked_device(name))


@contextlib.contextmanager
def _using(name: str) -> Iterator[None]:
    token = _chosen.set(name)
    try:
        yield
    finally:
        _chosen.reset(token)
