"""A sparse matrix as a graph with a value on each edge."""

from __future__ import annotations

from typing import Any

import numpy as np
import scipy.sparse

from gdsl.errors import DataError, DataTypeError
from gdsl.frontend.arrays.context import active_trace
from gdsl.frontend.arrays.trace import GIVEN
from gdsl.frontend.arrays.tracer import Tracer, described
from gdsl.frontend.interpreter.python_api import takes_traced_values
from gdsl.frontend.interpreter.run import running
from gdsl.frontend.program import adapters, inputs
from gdsl.graph.graph import Graph
from gdsl.graph.host_views import as_array
from gdsl.native.identity import IdentityCache
from gdsl.runtime import foreign
from gdsl.runtime.binding import same_contents


class Matrix:
    """A copy of a `scipy.sparse` matrix that keeps its schedule and its transpose between calls.

    Duplicate entries are summed and explicit zeros are kept. `values` are in CSR order.
    """

    def __init__(self, matrix: Any) -> None:
        if not inputs.is_sparse(matrix):
            raise DataTypeError(f"`A` is {described(matrix)}, not a scipy.sparse matrix.")
        entries, values = inputs.sparse_parts(matrix, "A")  # which checks the indices
        ends = entries.dst, entries.src
        canonical = scipy.sparse.coo_array((values, ends), shape=matrix.shape).tocsr().tocoo()
        self.shape: tuple[int, int] = matrix.shape
        self.values: np.ndarray = inputs.constant(canonical.data.copy())
        self._entries = Graph(canonical.col, canonical.row, self.shape[::-1])

    @property
    def nnz(self) -> int:
        return self._entries.num_edges

    def to_scipy(self, values: Any = None) -> Any:
        """A CSR array with this pattern, and these or other `values`."""
        data = np.array(as_array(self.values if values is None else values, "values"))
        if data.shape != (self.nnz,):
            raise DataError(f"`values` has shape {data.shape}, but there are {self.nnz} entries.")
        return scipy.sparse.csr_array((data, (self._entries.dst, self._entries.src)), self.shape)

    def __repr__(self) -> str:
        return f"Matrix(shape={self.shape}, nnz={self.nnz})"


_prepared = IdentityCache[tuple[Graph, np.ndarray, Matrix]]()  # what it held, and its `Matrix`


def _matrix_of(matrix: Any) -> Matrix:
    """Prepared again whenever the pattern or a value has changed."""
    if not inputs.is_sparse(matrix):
        return Matrix(matrix)  # which raises
    (entries, values), known = inputs.sparse_parts(matrix, "A"), _prepared.get(id(matrix))
    if known is None or known[0] is not entries or not same_contents(known[1], values):
        known = _prepared.keep(matrix, (entries, values.copy(), Matrix(matrix)))
    return known[2]


@takes_traced_values
def as_matrix(matrix: Any) -> Matrix:
    if isinstance(matrix, Matrix):
        return matrix
    trace = active_trace.get()
    if trace is None and foreign.is_tensor(matrix):
        return adapters.tensors.entries_of(matrix, "A")
    if trace is None:
        return _matrix_of(matrix)
    captures = running().captures
    matrix = captures.adopt(matrix)
    if not isinstance(matrix, Tracer) or not hasattr(matrix.python_type, "tocsr"):
        raise DataTypeError(
            "`A` must be a scipy.sparse matrix or a `Matrix`, just as it was given."
        )
    return captures.admit(trace.recorder.call(_matrix_of, matrix.source), "A", GIVEN)
