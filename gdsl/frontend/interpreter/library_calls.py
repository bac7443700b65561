"""Whether a library call that runs while tracing would give the same result at later calls.

One that only computes does, since its arguments are guarded. A question about the process or the
files is asked again before each call. Any other is refused.
"""

from __future__ import annotations

import functools
import inspect
import pathlib
import random
import re
import sys
import types
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from gdsl.errors import CompileError
from gdsl.frontend.arrays.tracer import described
from gdsl.frontend.interpreter import uninterpreted
from gdsl.frontend.interpreter.python_types import STAND_INS
from gdsl.frontend.interpreter.snapshots import snapshot
from gdsl.frontend.language.definitions import is_library

if TYPE_CHECKING:
    from gdsl.frontend.interpreter.calls import Interpreter

_UNREPEATABLE = "random time secrets uuid io tempfile subprocess"
_UNREPEATABLE_NAMES = """rvs now today utcnow load loadtxt genfromtxt read_text read_bytes input
    fromfile memmap open_memmap loadmat load_npz mmread urandom"""
# Of the standard library, the modules that reach beyond their arguments.
_WORLDLY = """asyncio atexit concurrent dbm faulthandler filecmp fileinput ftplib gc genericpath
    getpass glob grp http imaplib importlib frozen_importlib linecache locale multiprocessing nt
    ntpath os pathlib pkgutil platform poplib posix posixpath pwd resource runpy sched select
    selectors shelve shutil signal site smtplib socket sqlite3 ssl sys sysconfig thread threading
    timeit tracemalloc urllib"""
_ONLY_QUESTIONS = "genericpath glob grp ntpath platform posixpath pwd sysconfig"
_QUESTION = re.compile(
    r"is|get(?!random|pass)|current|active|(l?exists|l?stat|listdir|access|which|cwd|home|resolve|"
    r"absolute|expanduser|samefile|cpu_count|uname|fspath|intern|import_module|find_spec|version|"
    r"main_thread|locked)$"
)
# Of the other libraries, the functions that read a setting.
_SETTINGS = """geterr get_printoptions getcontext getLogger getmodule get_option get_default_dtype
    get_default_device get_num_threads is_grad_enabled is_inference_mode_enabled initial_seed
    is_autocast_enabled is_available is_initialized device_count current_device get_rank
    get_world_size"""
_SHOWING = "debug info warning warn error exception critical log"
_LOOKING_INSIDE = "pickle marshal sys gc weakref"
_CACHED = type(functools.cache(len))


def _package(function: Any) -> str:
    owner = getattr(function, "__self__", None)
    module = getattr(function, "__module__", None) or type(owner).__module__
    if isinstance(owner, type) and not getattr(function, "__module__", None):
        module = owner.__module__
    if module in sys.modules and not is_library(sys.modules[module]):
        return ""
    return module if module.startswith("numpy.random") else module.partition(".")[0].lstrip("_")


def _name(function: Any) -> str:
    return getattr(function, "__name__", type(function).__name__)


def shows_text(function: Any) -> bool:
    """Whether it only joins its arguments into text, or shows them."""
    name = _name(function)
    if isinstance(function, type):
        return function is str or issubclass(function, BaseException)
    if isinstance(getattr(function, "__self__", None), str):
        return name in ("format", "join")
    logs = _package(function) in ("logging", "warnings") and name in _SHOWING.split()
    return logs or any(function is f for f in (repr, format, ascii))


def is_question(function: Any) -> bool:
    package, name = _package(function), _name(function)
    if isinstance(getattr(function, "__func__", function), _CACHED):
        return True  # its cache may be cleared, and what it gives is shared
    if package not in _WORLDLY.split():
        return name in _SETTINGS.split() and not inspect.ismethod(function)
    if hasattr(getattr(function, "__self__", None), "keys"):
        return False
    return package in _ONLY_QUESTIONS.split() or bool(_QUESTION.match(name))


def _only_computes(function: Any) -> bool:
    package, name = _package(function), _name(function)
    owner = getattr(function, "__self__", None)
    if package == "pathlib":
        return isinstance(function, type) or hasattr(pathlib.PurePath, name)
    if package in _WORLDLY.split():
        # `os.environ` is a mapping, which is guarded like any other.
        return hasattr(owner, "keys") or (package.startswith("thread") and name.endswith("Lock"))
    generators = (random.Random, np.random.Generator, np.random.RandomState)
    return not (
        isinstance(owner, generators)
        or package in _UNREPEATABLE.split()
        or package.startswith("numpy.random")
        or name in _UNREPEATABLE_NAMES.split()
        or (package == "pandas" and name.startswith("read_"))
    )


def refuse_unrepeatable(function: Any) -> None:
    if not is_question(function) and not _only_computes(function):
        raise _runs_once(function)


def _runs_once(function: Any) -> CompileError:
    return CompileError(
        f"`{_name(function)}` gives a new result at each call, but would run only once, "
        "while the function is compiled.",
        "Call it outside, and pass the result in. For random values, use `nn.dropout`, or draw a "
        "whole array with a function of `np.random` inside `gdsl.jit`.",
    )


def require_visible(run: Interpreter, function: Any, values: Sequence[Any]) -> None:
    """Native code must not read an object whose changes no guard sees, nor inside a stand-in."""
    for value in values:
        if id(value) in run.captures.unseen:
            raise CompileError(
                f"`{_name(function)}` reads `{run.captures.origins[id(value)].name}`, a "
                f"{type(value).__name__} that can change without gdsl seeing it.",
                "Call it outside, and pass the result in.",
            )
        is_array = isinstance(value, STAND_INS) and not callable(value)
        if is_array and (_package(function) in _LOOKING_INSIDE.split() or function is dir):
            raise CompileError(
                f"`{_name(function)}` would look at what stands for {described(value)} while "
                "compiling.",
                "Return the value, and call it outside.",
            )


def asked_again(
    run: Interpreter, function: Any, args: Sequence[Any], keywords: dict[str, Any]
) -> Any:
    """The answer, which must be the same before each later call."""
    captures, recorder = run.captures, run.trace.recorder
    if isinstance(function, types.MethodType):
        function, args = function.__func__, [function.__self__, *args]
    if run.is_traced([list(args), keywords], numbers=False):
        if isinstance(function, _CACHED):  # a cache of stand-ins would outlive the trace
            return run.call(run.attribute(function, "__wrapped__"), args, keywords)
        raise CompileError(
            f"`{_name(function)}` runs while compiling, but its argument depends on the data.",
            "Call it for each possible value, and index an array of the results.",
        )

    def source(value: Any) -> str:
        origin = captures.origins.get(id(value))
        return origin.source if origin else recorder.hold(run.for_native(value))

    named = ", ".join(f"{key!r}: {source(value)}" for key, value in keywords.items())
    given = "".join(f"{source(value)}, " for value in args)
    found = recorder.let(f"{source(function)}({given}**{{{named}}})")
    return uninterpreted.by_value(captures, found, f"{_name(function)}()")


def without_draws(function: Any, call: Callable[[], Any]) -> Any:
    """`call()`, unless it takes numbers from a generator that the process shares."""
    if _package(function) not in ("scipy", "torch", "pandas"):
        return call()
    before, result, between = _generators(), call(), _generators()
    # Another thread may have drawn, so a second call has to confirm it.
    if between != before and snapshot(call()) != snapshot(result):
        raise _runs_once(function)
    return result


def _generators() -> list[Any]:
    torch = sys.modules.get("torch")
    states = [random.getstate(), snapshot(np.random.get_state())]
    return [*states, torch and torch.get_rng_state().numpy().tobytes()]
