"""Reading pickled arrays, sparse matrices and lists without running code from the file."""

from __future__ import annotations

import collections
import io
import pickle
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse

from gdsl.errors import DataError


class _MatrixParts:
    """Takes the place of a CSR matrix, which is built only once its parts have been checked."""

    def checked(self) -> scipy.sparse.csr_matrix:
        parts = vars(self)
        arrays = parts["data"], parts["indices"], parts["indptr"]
        matrix = scipy.sparse.csr_matrix(arrays, shape=parts["_shape"])
        matrix.check_format(full_check=True)
        return matrix


def _latin1_bytes(text: str, encoding: str) -> bytes:
    """How Python 3 spells bytes in Python 2's protocol."""
    return text.encode("latin1")


_empty_array = np.empty(0).__reduce__()[0]

# Under the names that Python 2 wrote, and those written today.
_ALLOWED: dict[str, Any] = {
    "numpy.core.multiarray._reconstruct": _empty_array,
    "numpy._core.multiarray._reconstruct": _empty_array,
    "numpy.ndarray": np.ndarray,
    "numpy.dtype": np.dtype,
    "scipy.sparse.csr.csr_matrix": _MatrixParts,
    "scipy.sparse._csr.csr_matrix": _MatrixParts,
    "collections.defaultdict": collections.defaultdict,
    "__builtin__.list": list,
    "builtins.list": list,
    "_codecs.encode": _latin1_bytes,
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}" not in _ALLOWED:
            raise DataError(f"it asks for `{module}.{name}`, and only plain arrays are loaded")
        return _ALLOWED[f"{module}.{name}"]


def read_pickle(path: Path) -> Any:
    try:
        value = _Unpickler(io.BytesIO(path.read_bytes()), encoding="latin1").load()
        return value.checked() if isinstance(value, _MatrixParts) else value
    except (DataError, OSError) as error:
        raise DataError(f"Cannot read {path}: {error}.") from None
    except Exception as error:  # a damaged pickle can raise anything
        raise DataError(
            f"{path} is damaged ({type(error).__name__}: {error}). Replace it with a fresh copy."
        ) from None
