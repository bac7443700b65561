"""Loading `FILE.py:NAME`, and reporting what goes wrong in it at the user's line."""

from __future__ import annotations

import contextlib
import difflib
import importlib.machinery
import importlib.util
import os
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from gdsl.errors import DataError, Error, SourceLine


def split_target(target: str, kind: str) -> tuple[Path, str]:
    file, _, name = target.rpartition(":")
    if not file or not all(part.isidentifier() for part in name.split(".")):
        raise DataError(f"{target!r} does not name a {kind}. Write FILE.py:{kind.upper()}.")
    if not os.path.isfile(path := Path(os.path.expanduser(file))):
        raise DataError(f"There is no file {file!r}.")
    return path.absolute(), name


def load(path: Path, name: str) -> Any:
    """Run the file as a module, and take `name` from it."""
    with reported(path):
        found = _imported(path)
    for part in name.split("."):
        if not hasattr(found, part):
            public = [x for x in dir(found) if not x.startswith("_")]
            hint = "".join(
                f" Did you mean `{x}`?" for x in difflib.get_close_matches(part, public, 1)
            )
            raise DataError(f"{path.name} defines no `{name}`.{hint}")
        found = getattr(found, part)
    return found


def _imported(path: Path) -> ModuleType:
    # Under a name of its own, so that a file called `random.py` or `gdsl.py` replaces nothing.
    loader = importlib.machinery.SourceFileLoader(f"_user_{path.stem.replace('.', '_')}", str(path))
    spec = importlib.machinery.ModuleSpec(loader.name, loader, origin=str(path))
    spec.has_location = True
    module = sys.modules[loader.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))  # it may import the files beside it
    exec(loader.source_to_code(path.read_bytes(), str(path)), vars(module))
    return module


@contextlib.contextmanager
def reported(path: Path) -> Iterator[None]:
    """An exception that passes through the file becomes a message with its last line there."""
    try:
        yield
    except Error:
        raise
    except SyntaxError as error:
        details = "".join(traceback.format_exception_only(error)).rstrip()
        raise DataError(f"{path.name} cannot be loaded.\n{details}") from error
    except Exception as error:
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename == str(path)]
        if isinstance(error, OSError) and not frames:
            raise DataError(str(error)) from error
        if not frames:
            raise
        last = frames[-1]
        line = SourceLine(last.filename, last.lineno or 0, last.name, last.line or "")
        raise DataError(f"{type(error).__name__}: {error}\n{line}") from error
