"""Sparse matrix products, as thin functions in the language."""

from gdsl.sparse.matrix import Matrix
from gdsl.sparse.products import Semiring, fusedmm, sddmm, spmm

__all__ = ["Matrix", "Semiring", "fusedmm", "sddmm", "spmm"]
