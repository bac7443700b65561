"""Writing a file so that readers see the old content or the new, never a part."""

from __future__ import annotations

import contextlib
import errno
import os
import secrets
import shutil
from pathlib import Path

_LONGEST_NAME = 58  # characters of a name that its draft repeats; they may take four bytes each


def write_atomically(path: Path, content: bytes) -> None:
    """A link is followed, and a file that is replaced passes on its permissions."""
    if path.exists() and not path.is_file():
        path.write_bytes(content)  # a pipe or a device must not be replaced, and a folder raises
        return
    path = Path(os.path.realpath(path))
    draft = path.with_name(f".{path.name[:_LONGEST_NAME]}.{secrets.token_hex(6)}.tmp")
    try:
        draft.write_bytes(content)
        flush(draft)
        with contextlib.suppress(OSError):
            shutil.copymode(path, draft)
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def flush(path: Path) -> None:
    """Some file systems say only now that they are full, and a crash may empty a file till then."""
    with path.open("r+b") as file:
        try:
            os.fsync(file.fileno())
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # it has no such call
                raise
