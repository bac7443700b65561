"""The schedules that `gdsl.tune` found fastest, kept by machine, kernel and graph shape.

Each machine has one JSON file: `{"format": 1, "winners": {kernel: {shape: settings}}}`.
"""

from __future__ import annotations

import contextlib
import contextvars
import json
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gdsl.contexts import setting
from gdsl.graph.grouping import LOOKAHEAD
from gdsl.native import cache, host
from gdsl.native.files import write_atomically
from gdsl.runtime.devices import BALANCES
from gdsl.runtime.tuned import Settings, Winners

FORMAT = 1

Choices = Mapping[tuple[str, str], Settings]  # by kernel and shape; empty settings are the default

# A kernel trusts these, so a file may hold nothing else.
_ALLOWED: dict[str, dict[str, Any]] = {
    "cpu": {
        "register_block": range(1, 17),
        "feature_tile": range(2, 257),
        "prefetch": range(-1, LOOKAHEAD + 1),
        "source_block": range(1, 2**31),
        "grain": range(16, 2**31),
        "by_degree": (True,),
    },
    "cuda": {"balance": BALANCES},
}
_loaded: dict[str, Winners] = {}
_trial: contextvars.ContextVar[Winners | None] = contextvars.ContextVar("trial", default=None)


def winners(device: str) -> Winners:
    """The file is read once in a process."""
    if (trial := _trial.get()) is not None:
        return trial
    if device not in _loaded:
        _loaded[device] = _read(device)
    return _loaded[device]


def trying(choices: Choices) -> contextlib.AbstractContextManager[None]:
    """Run with these, and with none that are stored."""
    return setting(_trial, _with({}, choices))


def store(device: str, choices: Choices) -> None:
    """Add to the file, which another process may have changed since it was read."""
    known = _loaded[device] = _with(_read(device), choices)
    file = path(device)
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(file, json.dumps({"format": FORMAT, "winners": known}, indent=1).encode())
    except OSError as error:
        warnings.warn(f"The tuning holds for this process only: {error}", stacklevel=2)


def _with(known: Winners, choices: Choices) -> Winners:
    for (kernel, shape), settings in choices.items():
        shapes = known.pop(kernel, {}) | {shape: settings}
        if shapes := {shape: own for shape, own in shapes.items() if own}:
            known[kernel] = shapes
    return known


def path(device: str) -> Path:
    machine: Any = host.processor(), host.cache_sizes()
    if device == "cuda":
        from gdsl.runtime.cuda.drivers import driver_for

        machine = driver_for(device).identity
    return cache.folder() / "tuning" / f"{device}-{cache.key(repr(machine))[:16]}.json"


def _read(device: str) -> Winners:
    file = path(device)
    try:
        return _checked(json.loads(file.read_bytes()), _ALLOWED[device.partition("-")[0]])
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        warnings.warn(
            f"The tuning file {file} is damaged or from another version ({error!r}), so it is "
            "ignored. Delete it, or tune again.",
            stacklevel=2,
        )
        return {}


def _checked(stored: Any, allowed: Mapping[str, Any]) -> Winners:
    if stored["format"] != FORMAT:
        raise ValueError(f"its format is {stored['format']}, not {FORMAT}")
    for shapes in stored["winners"].values():
        for name, value in (item for settings in shapes.values() for item in settings.items()):
            if type(value) is not type(allowed[name][0]) or value not in allowed[name]:
                raise ValueError(f"`{name}` is {value!r}")
    return stored["winners"]
