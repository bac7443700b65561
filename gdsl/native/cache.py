"""The disk cache of compiled code.

An entry is a file named by its key. It holds `FORMAT`, the SHA-256 of the key and the payload, and
the payload. Anything else is rebuilt, so that damaged machine code is never loaded.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
from collections.abc import Callable
from pathlib import Path

from gdsl.native.files import write_atomically

FORMAT = b"gdsl-cache-1\n"


def folder() -> Path:
    if chosen := os.environ.get("GDSL_CACHE"):
        return Path(chosen).expanduser()
    import platformdirs

    return platformdirs.user_cache_path("gdsl")


def key(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:40]


def fetch(key: str, suffix: str, build: Callable[[], bytes]) -> bytes:
    """The payload stored under `key`. It is built and stored when missing or damaged."""
    path = folder() / "kernels" / f"{key}.{suffix.lstrip('.')}"
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        payload = stored[len(_header(key, b"")) :]
        if stored.startswith(_header(key, payload)):
            return payload
    payload = build()
    with contextlib.suppress(OSError):  # a read-only or full cache only costs time
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, _header(key, payload) + payload)
    return payload


def _header(key: str, payload: bytes) -> bytes:
    return FORMAT + hashlib.sha256(key.encode() + payload).digest()
