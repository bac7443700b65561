"""A module's weights as a safetensors file, whose metadata names the format and its version."""

from __future__ import annotations

import os
import zlib
from pathlib import Path

import numpy as np

from gdsl.errors import DataError
from gdsl.native.files import write_atomically

_VERSION = "1"


def _checksum(arrays: dict[str, np.ndarray]) -> str:
    total = 0
    for name in sorted(arrays):
        total = zlib.crc32(arrays[name].tobytes(), total)
    return f"{total:08x}"


def save(path: str | os.PathLike[str], arrays: dict[str, np.ndarray]) -> None:
    from safetensors.numpy import save as serialised

    metadata = {"gdsl_format": "weights", "gdsl_version": _VERSION, "gdsl_crc32": _checksum(arrays)}
    content = serialised(arrays, metadata)
    try:
        write_atomically(Path(path), content)
    except OSError as error:
        raise DataError(f"Cannot write {path}: {error.strerror}.") from None


def load(path: str | os.PathLike[str]) -> dict[str, np.ndarray]:
    """A safetensors file from elsewhere has no version, and is read as it is."""
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(os.fspath(path), "numpy") as file:
            metadata = file.metadata() or {}
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (OSError, SafetensorError, TypeError) as error:
        raise DataError(f"Cannot read {path} as a safetensors file of weights: {error}.") from None
    if (version := metadata.get("gdsl_version", _VERSION)) != _VERSION:
        raise DataError(f"{path} has weights format {version}, which needs a newer gdsl.")
    if "gdsl_crc32" in metadata and metadata["gdsl_crc32"] != _checksum(arrays):
        raise DataError(f"{path} is damaged: its weights do not match its checksum.")
    return arrays
