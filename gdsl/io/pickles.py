"""Reading pickled arrays, sparse matrices and lists without running code from the file.

NumPy and SciPy trust the state that a pickle gives them, so none of it reaches them. Stand-ins
collect it, and the array is then made from plain bytes.
"""

from __future__ import annotations

import io
import pickle
import pickletools
import re
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from gdsl.errors import DataError
from gdsl.io.sparse_parts import matrix_from

_MOST_TUPLES = 500  # a sparse matrix takes about thirty


class _StandIn:
    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Dtype(_StandIn):
    def made(self) -> np.dtype[Any]:
        if not re.fullmatch(r"[<>|=][fiub][1248]", name := self.state[1] + self.arguments[0]):
            raise DataError(f"it holds an array of {name[:20]!r}, and only numbers are loaded")
        return np.dtype(name)


class _Array(_StandIn):
    def made(self) -> np.ndarray:
        _, shape, dtype, is_fortran, content = self.state
        content = content.encode("latin1") if isinstance(content, str) else content
        flat = np.frombuffer(content, dtype.made())
        array = flat.reshape(shape, order="F" if is_fortran else "C")
        if max(array.shape, default=0) > len(content) and array.shape[0]:
            raise ValueError(f"an array without elements has the shape {array.shape}")
        return array.astype(array.dtype.newbyteorder("="))


class _Matrix(_StandIn):
    def made(self) -> Any:
        parts = (self.state[name].made() for name in ("data", "indices", "indptr"))
        return matrix_from("csr", self.state["_shape"], *parts)


def _text(text: str, encoding: str) -> str:
    """Python 3 spells bytes in Python 2's protocol as text to encode, which `_Array` does."""
    return text


# Under the names that Python 2 wrote, and those written today. None copies its arguments.
_ALLOWED: dict[str, Any] = {
    "numpy.core.multiarray._reconstruct": _Array,
    "numpy._core.multiarray._reconstruct": _Array,
    "numpy.ndarray": _StandIn,
    "numpy.dtype": _Dtype,
    "scipy.sparse.csr.csr_matrix": _Matrix,
    "scipy.sparse._csr.csr_matrix": _Matrix,
    "collections.defaultdict": lambda factory: {},
    "__builtin__.list": lambda: [],
    "builtins.list": lambda: [],
    "__builtin__.bytes": lambda: b"",
    "_codecs.encode": _text,
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}" not in _ALLOWED:
            raise DataError(f"it asks for `{module}.{name}`, and only plain arrays are loaded")
        return _ALLOWED[f"{module}.{name}"]


def _check_opcodes(content: bytes) -> None:
    """The unpickler allocates for any length or memo slot, and recurses through nested tuples."""
    tuples = 0
    for opcode, argument, _ in pickletools.genops(content):
        if opcode.name.endswith("PUT") and int(argument or 0) > len(content):
            raise ValueError(f"it numbers an object {argument}")
        tuples += opcode.name.startswith(("TUPLE", "FROZENSET"))
    if tuples > _MOST_TUPLES:
        raise DataError("it holds more than a matrix or lists of numbers")


def read_pickle(path: Path) -> Any:
    try:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # of escapes
            _check_opcodes(content := path.read_bytes())
            value = _Unpickler(io.BytesIO(content), encoding="latin1").load()
        return value.made() if isinstance(value, _Array | _Matrix) else value
    except (DataError, OSError) as error:
        raise DataError(f"Cannot read {path}: {error}.") from None
    except Exception as error:  # a damaged pickle can raise anything
        raise DataError(
            f"{path} is damaged ({type(error).__name__}: {error}). Replace it with a fresh copy."
        ) from None
