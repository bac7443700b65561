"""The exceptions that gdsl raises, and the source lines that they point at."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Iterator
from typing import Any, NamedTuple


class SourceLine(NamedTuple):
    """One line of the user's program."""

    file: str
    number: int
    function: str
    text: str

    def __str__(self) -> str:
        where = f'  File "{self.file}", line {self.number}, in {self.function}'
        return f"{where}\n    {self.text}" if self.text else where


class Error(Exception):
    """The base of every error that gdsl raises."""


class DataError(Error, ValueError):
    """An argument or a file holds a value that cannot be used."""


class DataTypeError(Error, TypeError):
    """An argument has a type or dtype that cannot be used."""


class DeviceError(Error, RuntimeError):
    """A device is missing, out of memory, or failed."""


class GradientError(Error, AssertionError):
    """A gradient disagrees with finite differences."""


class DebugError(Error, ArithmeticError):
    """Debug mode met a NaN, an infinity, or a result that differs from the literal run."""


class CompileError(Error):
    """A function cannot be compiled as it is written."""

    def __init__(self, problem: str, advice: str = "", at: SourceLine | None = None) -> None:
        super().__init__(problem, advice, at)
        self.problem, self.advice, self.at = problem, advice, at

    def __str__(self) -> str:
        return "\n".join(str(part) for part in (self.problem, self.at, self.advice) if part)


class ShapeError(CompileError, DataError):
    """Shapes do not fit. The fault may lie with the function or with its arguments."""


class ArgumentError(CompileError, TypeError):
    """A type does not fit. The fault may lie with the function or with its arguments."""


class MissingExtraError(Error, ImportError):
    """A feature needs a package that gdsl does not install by default."""


@contextlib.contextmanager
def reporting_os_errors(action: str) -> Iterator[None]:
    """Turn an `OSError` into a `DataError`. `action` follows "Cannot", as in "write a.csv"."""
    try:
        yield
    except OSError as error:
        raise DataError(f"Cannot {action}: {error.strerror or error}.") from None


def how_to_install(extra: str) -> str:
    return f"Install the extra `gdsl[{extra}]`: in a clone, `pip install '.[{extra}]'`."


def import_extra(module: str, extra: str, purpose: str) -> Any:
    """`purpose` starts the message, as in "Drawing a chart"."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"{purpose} needs `{module.partition('.')[0]}`, which cannot be imported ({error}). "
            + how_to_install(extra)
        ) from error
