"""Finding a function's syntax tree, and making sure that it is the code that is running."""

from __future__ import annotations

import ast
import dis
import functools
import inspect
import linecache
import os
import sys
import sysconfig
import types
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

from gdsl.errors import SourceLine

FunctionNode = ast.FunctionDef | ast.Lambda

_LIBRARIES = {"numpy", "scipy", "torch", "cupy", "numba", "pandas", "gdsl"}
_WRITTEN_IN_THE_LANGUAGE = (
    "gdsl.nn",
    "gdsl.sparse",
    "gdsl.temporal.model",
    "gdsl.training",
    "gdsl.cli",
    "gdsl.bench",
    "gdsl.torch.fused",
    "gdsl.torch.spellings",
    "gdsl.frontend.inspect.gradient_check",
)
_HEAP_TYPE = 1 << 9
_PATTERNS = (ast.MatchSequence, ast.MatchMapping, ast.MatchClass)
_NOT_INTERPRETED = (ast.Await, ast.ClassDef, ast.TryStar, *_PATTERNS)


class File(NamedTuple):
    name: str
    lines: list[str]

    def line(self, number: int, function: str) -> SourceLine:
        return SourceLine(self.name, number, function, self.lines[number - 1].strip())


class Definition(NamedTuple):
    node: FunctionNode
    file: File


def is_library(thing: Any) -> bool:
    """Whether a function, class or module is one that does not change and is simply called."""
    if isinstance(thing, type) and thing.__flags__ & _HEAP_TYPE and thing.__module__ == "builtins":
        return False  # made by `exec`
    name = thing.__name__ if isinstance(thing, types.ModuleType) else None
    if isinstance(thing, types.FunctionType):
        name = thing.__globals__.get("__name__")
    return _is_library_module(name or getattr(thing, "__module__", None) or "")


@functools.cache
def _is_library_module(name: str) -> bool:
    package = name.partition(".")[0]
    if package in sys.stdlib_module_names and package != "__main__":
        file = getattr(sys.modules.get(package), "__file__", None)
        return file is None or file.startswith(sysconfig.get_path("stdlib"))
    return package in _LIBRARIES


def is_interpreted(function: types.FunctionType) -> bool:
    """The user's functions, and our own layers, which are written in the language."""
    module = function.__globals__.get("__name__") or ""
    return not is_library(function) or module.startswith(_WRITTEN_IN_THE_LANGUAGE)


_known: dict[tuple[str, types.CodeType], Definition | None] = {}


def definition_of(function: types.FunctionType) -> Definition | None:
    """None where there is no source, or where it needs Python itself to run it."""
    code = function.__code__
    key = code.co_filename, code
    if key not in _known:
        found = _find(code, _text(code.co_filename, function.__globals__))
        if found is None:
            linecache.checkcache(code.co_filename)
            found = _find(code, _text(code.co_filename, function.__globals__))
        _known[key] = found
    return _known[key]


def remember_file(function: Any) -> None:
    """Read the source now, since the file may be edited before the first call."""
    if isinstance(function, types.FunctionType) and not is_library(function):
        name = function.__code__.co_filename
        linecache.checkcache(name)
        _first_read.setdefault(name, {})[_text(name, function.__globals__)[-1]] = None


_first_read: dict[str, dict[str, None]] = {}


def _text(name: str, namespace: dict[str, Any]) -> list[str]:
    """The versions of a file that we have seen, the newest last."""
    text = "".join(linecache.getlines(name, namespace))
    if not text and name == "<string>" and sys.argv[:1] == ["-c"]:
        text = sys.orig_argv[-len(sys.argv)]
    return [*_first_read.get(name, ()), text]


def _find(code: types.CodeType, texts: list[str]) -> Definition | None:
    for text in reversed(texts):
        for node, compiled in _functions(code.co_filename, text).get(code.co_firstlineno, ()):
            # pytest rewrites assertions, so then the name and the line have to do.
            rewritten = "@pytest_ar" in code.co_names and compiled.co_name == code.co_name
            if rewritten or _fingerprint(compiled) == _fingerprint(code):
                if any(isinstance(part, _NOT_INTERPRETED) for part in ast.walk(node)):
                    return None
                return Definition(node, File(code.co_filename, text.split("\n")))
    return None


@functools.lru_cache(maxsize=64)
def _functions(name: str, text: str) -> dict[int, list[tuple[FunctionNode, types.CodeType]]]:
    """Each function of a file with its code, by its first line."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(text)
            flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
            module = compile(tree, os.fspath(name), "exec", flags, dont_inherit=True)
    except (SyntaxError, ValueError):
        return {}
    nodes: dict[tuple[int, str], list[Any]] = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Lambda):
            nodes.setdefault((node.lineno, "<lambda>"), []).append(node)
        elif isinstance(node, ast.FunctionDef):
            first = min([node.lineno, *(part.lineno for part in node.decorator_list)])
            nodes[first, node.name] = [node]
    found: dict[int, list[tuple[FunctionNode, types.CodeType]]] = {}
    for code in nested_code(module):
        candidates = nodes.get((code.co_firstlineno, code.co_name), [])
        if len(candidates) > 1:  # several lambdas on one line: take the smallest around the code
            candidates = [node for node in candidates if _surrounds(node.body, code)][-1:]
        found.setdefault(code.co_firstlineno, []).extend((node, code) for node in candidates)
    return found


def _surrounds(body: Any, code: types.CodeType) -> bool:
    start, end = (body.lineno, body.col_offset), (body.end_lineno, body.end_col_offset)
    spans = [((a, c), (b, d)) for a, b, c, d in code.co_positions() if d]
    return bool(spans) and all(start <= first and last <= end for first, last in spans)


def nested_code(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from nested_code(constant)


def _fingerprint(code: types.CodeType) -> list[Any]:
    """What the code does, less the details that depend on the rest of its module."""
    steps: list[Any] = [code.co_varnames[: code.co_argcount]]
    for step in dis.get_instructions(code):
        if step.opname in ("PUSH_NULL", "EXTENDED_ARG", "NOP"):
            continue
        name = step.opname.replace("METHOD", "ATTR")
        if isinstance(step.argval, types.CodeType):
            steps.append(_fingerprint(step.argval))
        elif isinstance(step.argval, frozenset):
            steps.append(step.argval)
        else:
            jumps = step.opcode in dis.hasjrel
            steps.append(
                (name, step.positions and step.positions.lineno if jumps else repr(step.argval))
            )
    return steps


@functools.lru_cache(maxsize=1024)
def is_generator(node: FunctionNode) -> bool:
    pending = list(ast.iter_child_nodes(node))
    while pending:
        part = pending.pop()
        if isinstance(part, ast.Yield | ast.YieldFrom):
            return True
        pending += [] if isinstance(part, FunctionNode) else ast.iter_child_nodes(part)
    return False


@functools.lru_cache(maxsize=1024)
def signature_of(arguments: ast.arguments) -> inspect.Signature:
    """Without the defaults' values: a parameter that has one has `...`."""
    kind = inspect.Parameter
    positional = [
        *((arg, kind.POSITIONAL_ONLY) for arg in arguments.posonlyargs),
        *((arg, kind.POSITIONAL_OR_KEYWORD) for arg in arguments.args),
    ]
    required = len(positional) - len(arguments.defaults)
    parameters = [
        kind(arg.arg, how, default=... if i >= required else kind.empty)
        for i, (arg, how) in enumerate(positional)
    ]
    if arguments.vararg:
        parameters.append(kind(arguments.vararg.arg, kind.VAR_POSITIONAL))
    for arg, default in zip(arguments.kwonlyargs, arguments.kw_defaults):
        parameters.append(kind(arg.arg, kind.KEYWORD_ONLY, default=... if default else kind.empty))
    if arguments.kwarg:
        parameters.append(kind(arguments.kwarg.arg, kind.VAR_KEYWORD))
    return inspect.Signature(parameters)
