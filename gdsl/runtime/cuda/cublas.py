"""Dense products, on a cuBLAS handle of our own. CuPy's knows only CuPy's current stream."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from ctypes import c_int, c_void_p
from typing import Any

import numpy as np

from gdsl.codegen.cuda import toolchain
from gdsl.errors import DeviceError
from gdsl.runtime.cuda.driver import OutOfMemory, Product

_ALLOCATION_FAILED = 3
_FACTORS = {dtype: np.array([0, 1], dtype) for dtype in map(np.dtype, ("f4", "f8"))}
_ZERO = {dtype: factors.ctypes.data for dtype, factors in _FACTORS.items()}


def library() -> Any:
    cublas = ctypes.CDLL(str(toolchain.library_path("cublas", "cuda")))
    cublas.cublasSetStream_v2.argtypes = c_void_p, c_void_p
    for gemm in (cublas.cublasSgemm_v2, cublas.cublasDgemm_v2):
        matrix = c_void_p, c_int
        gemm.argtypes = c_void_p, *[c_int] * 5, c_void_p, *matrix, *matrix, c_void_p, *matrix
    return cublas


class Cublas:
    """For the current GPU."""

    def __init__(self) -> None:
        self._library, self._handle = library(), c_void_p()
        self._stream: int | None = None
        _require(self._library.cublasCreate_v2(ctypes.byref(self._handle)))

    def multiply(self, product: Product, words: Sequence[int], stream: int) -> None:
        cublas, handle = self._library, self._handle
        if stream != self._stream:
            _require(cublas.cublasSetStream_v2(handle, stream))
            self._stream = stream
        flips_left, flips_right, dtype, accumulates, _ = product
        (out, left, right, rows, inner, columns), zero = words, _ZERO[dtype]
        if not (rows and inner and columns):
            return
        one = zero + dtype.itemsize
        gemm = cublas.cublasDgemm_v2 if dtype.itemsize == 8 else cublas.cublasSgemm_v2
        # cuBLAS reads a row-major matrix as its transpose, so it is given the product in reverse.
        status = gemm(
            handle, flips_right, flips_left, columns, rows, inner, one,
            right, inner if flips_right else columns, left, rows if flips_left else inner,
            one if accumulates else zero, out, columns,
        )  # fmt: skip
        _require(status)


def _require(status: int) -> None:
    if status == _ALLOCATION_FAILED:
        raise OutOfMemory("Out of device memory: cuBLAS could not allocate what it needs.")
    if status:
        raise DeviceError(f"cuBLAS failed with status {status}.")
