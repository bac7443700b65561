"""Drafts: hidden temporary files and folders, in which a result is written before it is renamed.

A writer holds a lock on its draft, and the operating system releases it however the writer ends. So
the next writer can tell a killed process's draft from one that is still being written.
"""

from __future__ import annotations

import contextlib
import os
import re
import secrets
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

_LONGEST_NAME = 58  # characters of a name that its draft repeats; they may take four bytes each
_LOCK = "lock"  # in a folder, since network file systems lock only files
_IDLE_SECONDS = 24 * 3600  # without locks, a draft that is this old counts as abandoned


def new_draft(target: Path, is_folder: bool = False) -> tuple[Path, BinaryIO]:
    """A new draft, and an open file that keeps it locked: the draft itself, or a file inside it."""
    while True:
        draft = target.with_name(f".{target.name[:_LONGEST_NAME]}.{secrets.token_hex(6)}.tmp")
        if is_folder:
            draft.mkdir(parents=True)
        path = draft / _LOCK if is_folder else draft
        try:
            file = path.open("wb")
        except FileNotFoundError:
            if is_folder:
                continue
            raise
        with contextlib.suppress(OSError):
            _lock(file.fileno(), wait=True)
        if path.exists():  # another writer may have cleared it before it was locked
            return draft, file
        file.close()


def abandoned(target: Path) -> Iterator[Path]:
    """The drafts of `target` whose writers are gone. Each is locked until the next is yielded."""
    names = "|".join(map(re.escape, {target.name, target.name[:_LONGEST_NAME]}))
    pattern = re.compile(rf"\.({names})\.[0-9a-f]{{12}}\.tmp")
    try:
        found = list(filter(pattern.fullmatch, os.listdir(target.parent)))
    except OSError:
        return
    for draft in map(target.with_name, found):
        with contextlib.ExitStack() as held:
            if _claimed(draft, held):
                yield draft


def _claimed(draft: Path, held: contextlib.ExitStack) -> bool:
    try:
        path, flags = (draft / _LOCK, os.O_CREAT) if draft.is_dir() else (draft, 0)
        if draft.is_symlink() or path.is_symlink() or (path.exists() and not path.is_file()):
            return False
        is_idle = time.time() - draft.stat().st_mtime > _IDLE_SECONDS
        if sys.platform == "win32":  # where an open file could not be removed either
            return is_idle
        descriptor = os.open(path, os.O_WRONLY | flags, 0o666)
    except OSError:
        return False
    held.callback(os.close, descriptor)
    try:
        _lock(descriptor, wait=False)
    except BlockingIOError:
        return False
    except OSError:
        return is_idle
    return True


def _lock(descriptor: int, wait: bool) -> None:
    if sys.platform != "win32":
        import fcntl

        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
