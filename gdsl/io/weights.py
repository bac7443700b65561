"""Named arrays as a safetensors file, whose metadata names the format and its version."""

from __future__ import annotations

import json
import os
import zlib
from pathlib import Path

import numpy as np

from gdsl.errors import DataError, reporting_os_errors
from gdsl.native.files import write_atomically

_VERSIONS = {"weights": ("1",), "checkpoint": ("1", "2")}  # the last is written


def checksum(arrays: dict[str, np.ndarray]) -> str:
    total = 0
    for name in sorted(arrays):
        total = zlib.crc32(np.ascontiguousarray(arrays[name]).data, total)
    return f"{total:08x}"


def _layout_checksum(arrays: dict[str, np.ndarray]) -> str:
    """Of what gives the bytes their meaning."""
    layout = [[name, array.dtype.name, array.shape] for name, array in sorted(arrays.items())]
    return f"{zlib.crc32(json.dumps(layout).encode()):08x}"


def save(
    path: str | os.PathLike[str], arrays: dict[str, np.ndarray], kind: str = "weights"
) -> None:
    from safetensors.numpy import save as serialised

    metadata = {
        "gdsl_format": kind,
        "gdsl_version": _VERSIONS[kind][-1],
        "gdsl_crc32": checksum(arrays),
        "gdsl_layout_crc32": _layout_checksum(arrays),
    }
    content = serialised(arrays, metadata)
    with reporting_os_errors(f"write {path}"):
        write_atomically(Path(path), content)


def load(path: str | os.PathLike[str], kind: str = "weights") -> dict[str, np.ndarray]:
    """A safetensors file from elsewhere has no version, and is read as it is."""
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(os.fspath(path), "numpy") as file:
            metadata = file.metadata() or {}
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (OSError, SafetensorError, TypeError, ValueError, AttributeError) as error:
        raise DataError(f"Cannot read {path} as a safetensors file: {error}.") from None
    if (found := metadata.get("gdsl_format", "weights")) != kind:
        raise DataError(f"{path} is a {found} file, not a {kind} file.")
    if (version := metadata.get("gdsl_version", "1")) not in _VERSIONS[kind]:
        raise DataError(f"{path} has {kind} format {version}, which needs a newer gdsl.")
    if {"gdsl_format", "gdsl_version", "gdsl_crc32"} & metadata.keys():
        layout = _layout_checksum(arrays)  # which early files lack
        stored = metadata.get("gdsl_crc32"), metadata.get("gdsl_layout_crc32", layout)
        if stored != (checksum(arrays), layout):
            raise DataError(f"{path} is damaged: its weights do not match its checksum.")
    return arrays
