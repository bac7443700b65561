"""Writing a file or a folder so that readers see the old content or the new, never a part."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from gdsl.native.drafts import abandoned, new_draft


def write_atomically(path: Path, content: bytes) -> None:
    """A link is followed, and a file that is replaced passes on its permissions."""
    if path.exists() and not path.is_file():
        path.write_bytes(content)  # a pipe or a device must not be replaced, and a folder raises
        return
    path = Path(os.path.realpath(path))
    clear_drafts(path)
    draft, file = new_draft(path)
    try:
        with file:
            file.write(content)
            _flush(file)
            with contextlib.suppress(OSError):
                shutil.copymode(path, draft)
            if sys.platform == "win32":  # it cannot rename an open file
                file.close()
            os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


@contextlib.contextmanager
def replacing_folder(folder: Path) -> Iterator[Path]:
    """An empty folder to fill with files, which takes the place of `folder` if all goes well."""
    draft, lock = new_draft(folder, is_folder=True)
    with lock:
        try:
            (new := draft / "new").mkdir()
            yield new
            for path in filter(Path.is_file, new.rglob("*")):
                with path.open("r+b") as file:
                    _flush(file)
            if folder.exists():
                (draft / "old").mkdir()
                folder.rename(draft / "old" / folder.name)
            new.rename(folder)
        finally:
            if sys.platform == "win32":  # it cannot remove an open file
                lock.close()
            _remove_folder(draft)


def clear_drafts(path: Path) -> None:
    """Remove what killed writers of `path` left. A live writer's draft is left alone."""
    for draft in abandoned(path):
        with contextlib.suppress(OSError):
            _remove_folder(draft) if draft.is_dir() else draft.unlink()


def _remove_folder(draft: Path) -> None:
    """Delete a draft. If the old folder was moved into it but never replaced, restore that."""
    if (draft / "new").exists():
        for old in draft.glob("old/*"):
            if not (home := draft.with_name(old.name)).exists():
                old.rename(home)
    shutil.rmtree(draft, ignore_errors=True)


def _flush(file: BinaryIO) -> None:
    """Write through to the disk.

    Some file systems report that they are full only at this point, and until then a crash may leave
    the file empty.
    """
    file.flush()
    try:
        os.fsync(file.fileno())
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # it has no such call
            raise
