"""Loading a job's script, and turning whatever it raises into a message and a line."""

from __future__ import annotations

import os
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
    "kernels": kernels.kernels,
    "ptx": kernels.ptx,
    "versus": versus.versus,
}
_loaded: dict[str, Any] = {}  # the last data set, by its key


def answer(job: dict[str, Any], emit: Callable[..., None]) -> dict[str, Any]:
    path, key = job["script"], job["data"]
    try:
        script = _imported(path)
        if key not in _loaded:
            _loaded.clear()
            _loaded[key] = script.load_data()
        progress = {"emit": emit} if job["name"] == "train" else {}
        return {"result": _JOBS[job["name"]](script, _loaded[key], **job["fields"], **progress)}
    except (Exception, SystemExit) as error:
        message = _message(error).replace(os.path.dirname(path) + os.sep, "")
        return {"error": message[:2000], "line": _line(error, path, job["own_lines"])}


def _imported(path: str) -> types.ModuleType:
    module = sys.modules["studio_model"] = types.ModuleType("studio_model")
    module.__file__ = path
    exec(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), vars(module))
    return module


def _message(error: BaseException) -> str:
    if isinstance(error, gdsl.CompileError):
        return f"{error.problem}\n{error.advice}".strip()
    if isinstance(error, gdsl.Error):
        return str(error)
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
        if lines := [line for file, line in places if file == path and line in own_lines]:
            return lines[-1]
        error = error.__cause__
    return None
