"""The disk cache of compiled code.

An entry is a file named by its key. It holds `FORMAT`, the SHA-256 of the key and the payload, and
the payload. Anything else is rebuilt, so that damaged machine code is never loaded. An entry's
time is that of its last use, and the oldest go when the cache passes its limit.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from gdsl.native.files import write_atomically
from gdsl.native.sizes import checked_bytes

FORMAT = b"gdsl-cache-1\n"

# What gdsl writes in each part. Nothing else is ever deleted: the folder may hold a user's files.
PARTS = {
    "kernels": r"[0-9a-f]{40}\.\w+",
    "tuning": r"[a-z-]+-[0-9a-f]{16}\.json",
    "datasets/planetoid": r"ind\.(cora|citeseer|pubmed)\.[a-z.]+",
    "models": r"[0-9a-f]{40}",
}
_room: dict[Path, int] = {}  # the bytes that this process may write before it looks at sizes again


def folder() -> Path:
    if chosen := os.environ.get("GDSL_CACHE"):
        return Path(chosen).expanduser()
    import platformdirs

    return platformdirs.user_cache_path("gdsl")


def limit() -> int:
    """The most bytes that kernels may take."""
    return checked_bytes(os.environ.get("GDSL_CACHE_LIMIT") or "256MB", "GDSL_CACHE_LIMIT")


def key(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:40]


def path_of(key: str, suffix: str) -> Path:
    return folder() / "kernels" / f"{key}.{suffix.lstrip('.')}"


def fetch(key: str, suffix: str, build: Callable[[], bytes]) -> bytes:
    """The payload stored under `key`. It is built and stored when missing or damaged."""
    path = path_of(key, suffix)
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        payload = stored[len(_header(key, b"")) :]
        if stored.startswith(_header(key, payload)):
            with contextlib.suppress(OSError):
                os.utime(path)
            return payload
    most = limit()
    payload = build()
    entry = _header(key, payload) + payload
    with contextlib.suppress(OSError):  # a read-only or full cache only costs time
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, entry)
        _room[path.parent] = _room.get(path.parent, 0) - len(entry)
        if _room[path.parent] < 0:
            _room[path.parent] = _trim(most)
    return payload


def files(part: str) -> Iterator[tuple[str, os.stat_result]]:
    """The paths of gdsl's own files in one part of the cache, with leftover temporary files."""
    own = re.compile(rf"{PARTS[part]}|\.{PARTS[part]}\.[0-9a-f]+\.tmp")
    with contextlib.suppress(OSError), os.scandir(folder() / part) as entries:
        for entry in entries:
            with contextlib.suppress(OSError):  # another process may be deleting too
                if own.fullmatch(entry.name) and entry.is_file():
                    yield entry.path, entry.stat()


def _trim(most: int) -> int:
    """Delete the kernels that were used longest ago, and return the room for new ones."""
    step = most // 16  # so that looking is rare, and several processes pass the limit by little
    kernels = sorted(files("kernels"), key=lambda file: file[1].st_mtime_ns)
    excess = sum(status.st_size for _, status in kernels) + step - most
    for path, status in kernels:
        if excess <= 0:
            break
        Path(path).unlink(missing_ok=True)
        excess -= status.st_size
    return step


def _header(key: str, payload: bytes) -> bytes:
    return FORMAT + hashlib.sha256(key.encode() + payload).digest()
