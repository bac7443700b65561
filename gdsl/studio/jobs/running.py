"""Loading a job's script, and turning whatever it raises into a message and a line."""

from __future__ import annotations

import os
import re
import sys
import traceback
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gdsl
from gdsl.studio.jobs import kernels, training, versus

# Each takes the script as a module, the data, and the job's fields.
_JOBS: dict[str, Callable[..., dict[str, Any]]] = {
    "describe": training.describe,
    "train": training.train,
    "check": kernels.check,
    "require_finite": kernels.require_finite,
    "kernels": kernels.kernels,
    "ptx": kernels.ptx,
    "versus": versus.versus,
}
_PLACE = re.compile(r'\n  File "(.*)", line (\d+), in .*(?:\n    .*)?')
_loaded: dict[str, Any] = {}  # the last data set, by its key


def answer(job: dict[str, Any], emit: Callable[..., None]) -> dict[str, Any]:
    path, key = job["script"], job["data"]
    try:
        script = _imported(path)
        if key not in _loaded:
            _loaded.clear()
            data = _loaded[key] = script.load_data()
            data.notes[:] = [_with_own_names(note, job) for note in data.notes]
        progress = {"emit": emit} if job["name"] == "train" else {}
        result = _JOBS[job["name"]](script, _loaded[key], **job["fields"], **progress)
        return {"result": result}
    except (Exception, SystemExit) as error:
        message = _with_own_names(_message(error), job)
        return {"error": message[:2000], "line": _line(error, path, job["own_lines"])}


def _with_own_names(text: str, job: dict[str, Any]) -> str:
    """The user knows uploads by the names that they had, and not by where they lie."""
    folder, names = re.escape(os.path.dirname(job["script"]) + os.sep), job["names"]
    files = [(f"(?:{folder})?" if "." in x else folder) + re.escape(x) for x in names]
    pattern = "|".join([*files, folder])
    return re.sub(pattern, lambda found: names.get(os.path.basename(found[0]), ""), text)


def _imported(path: str) -> types.ModuleType:
    module = sys.modules["studio_model"] = types.ModuleType("studio_model")
    module.__file__ = path
    exec(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), vars(module))
    return module


def _message(error: BaseException) -> str:
    if isinstance(error, gdsl.CompileError):
        return f"{error.problem}\n{error.advice}".strip()
    if isinstance(error, gdsl.Error):
        return _PLACE.sub("", str(error))
    return f"{type(error).__name__}: {error.msg if isinstance(error, SyntaxError) else error}"


def _line(error: BaseException | None, path: str, own_lines: list[int]) -> int | None:
    """The innermost of the user's lines that the error names or passed through."""
    while error:
        frames = traceback.extract_tb(error.__traceback__)
        places = [(frame.filename, frame.lineno) for frame in frames]
        if isinstance(error, SyntaxError):
            places.append((error.filename or "", error.lineno))
        elif isinstance(error, gdsl.CompileError) and error.at:
            places.append((error.at.file, error.at.number))
        else:
            places += [(file, int(line)) for file, line in _PLACE.findall(str(error))]
        if lines := [line for file, line in places if file == path and line in own_lines]:
            return lines[-1]
        error = error.__cause__
    return None
