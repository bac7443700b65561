"""A module's weights as a safetensors file, whose metadata names the format and its version."""

from __future__ import annotations

import os
from pathlib import Path

import numpy as np

from gdsl.errors import DataError
from gdsl.native.files import write_atomically

_VERSION = "1"


def save(path: str | os.PathLike[str], arrays: dict[str, np.ndarray]) -> None:
    from safetensors.numpy import save as serialised

    content = serialised(arrays, {"gdsl_format": "weights", "gdsl_version": _VERSION})
    try:
        write_atomically(Path(path), content)
    except OSError as error:
        raise DataError(f"Cannot write {path}: {error.strerror}.") from None


def load(path: str | os.PathLike[str]) -> dict[str, np.ndarray]:
    """A safetensors file from elsewhere has no version, and is read as it is."""
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(os.fspath(path), "numpy") as file:
            version = (file.metadata() or {}).get("gdsl_version", _VERSION)
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (OSError, SafetensorError, TypeError) as error:
        raise DataError(f"Cannot read {path} as a safetensors file of weights: {error}.") from None
    if version != _VERSION:
        raise DataError(f"{path} has weights format {version}, which needs a newer gdsl.")
    return arrays
