"""SciPy's BLAS: the address of its matrix product, and keeping it to one thread while we run."""

from __future__ import annotations

import ctypes
import functools
import os
import threading
from typing import Any

import numpy as np


@functools.cache
def gemm_address(dtype: np.dtype) -> int:
    from scipy.linalg import cython_blas

    capsule = cython_blas.__pyx_capi__["sgemm" if dtype == np.float32 else "dgemm"]
    api: Any = ctypes.pythonapi
    name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", api))
    pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    return int(pointer(("PyCapsule_GetPointer", api))(capsule, name(capsule)))


@functools.cache
def _libraries() -> list[Any]:
    import threadpoolctl

    loaded = threadpoolctl.ThreadpoolController().select(user_api="blas").lib_controllers
    # A SciPy wheel has a copy of its own, and then NumPy's need not be touched.
    return [lib for lib in loaded if "scipy" in os.path.dirname(lib.filepath)[-20:]] or loaded


class _OneThread:
    """Threads inside BLAS would fight ours. The last caller to leave restores the setting."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._callers = 0
        self._settings: list[tuple[Any, int]] = []

    def __enter__(self) -> None:
        with self._lock:
            self._callers += 1
            if self._callers == 1:
                self._settings = [(lib, lib.get_num_threads()) for lib in _libraries()]
                for library, _ in self._settings:
                    library.set_num_threads(1)

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._callers -= 1
            if self._callers == 0:
                self._restore()

    def _restore(self) -> None:
        while self._settings:
            library, threads = self._settings.pop()
            library.set_num_threads(threads)

    def after_fork(self) -> None:
        self._lock, self._callers = threading.Lock(), 0
        self._restore()


one_thread = _OneThread()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=one_thread.after_fork)
