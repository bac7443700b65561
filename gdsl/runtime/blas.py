"""SciPy's BLAS: the address of its matrix product, and keeping it to one thread while we run."""

from __future__ import annotations

import ctypes
import functools
import itertools
import os
import threading
import timeit
from collections.abc import Callable
from typing import Any

import numpy as np

_MEASURED = 1024  # rows and columns


@functools.cache
def gemm_address(dtype: np.dtype) -> int:
    from scipy.linalg import cython_blas

    capsule = cython_blas.__pyx_capi__["sgemm" if dtype == np.float32 else "dgemm"]
    api: Any = ctypes.pythonapi
    name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", api))
    pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    return int(pointer(("PyCapsule_GetPointer", api))(capsule, name(capsule)))


@functools.cache
def _controls() -> list[tuple[Callable[[], int], Callable[[int], None]]]:
    """For each library, how to get and to set its number of threads."""
    import threadpoolctl

    loaded = threadpoolctl.ThreadpoolController().select(user_api="blas").lib_controllers
    # A SciPy wheel has a copy of its own, and then NumPy's need not be touched.
    own = [lib for lib in loaded if "scipy" in os.path.dirname(lib.filepath)[-20:]]
    return list(map(_control, own or loaded))


def _control(library: Any) -> Any:
    # threadpoolctl obeys only the first thread that sets OpenBLAS, but any of ours may be the last.
    for prefix, suffix in itertools.product(("scipy_", ""), ("", "64_")):
        names = [f"{prefix}openblas_{verb}_num_threads{suffix}" for verb in ("get", "set")]
        if hasattr(library.dynlib, names[0]):
            return tuple(getattr(library.dynlib, name) for name in names)
    return library.get_num_threads, library.set_num_threads


class _OneThread:
    """Limits BLAS to one thread, since its own would compete with ours for the cores.

    The last caller to leave restores the setting.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._callers = 0
        self._settings: list[tuple[Any, int]] = []

    def __enter__(self) -> None:
        with self._lock:
            self._callers += 1
            if self._callers == 1:
                for get, set_ in _controls():
                    if (threads := get()) != 1:
                        self._settings.append((set_, threads))
                        set_(1)

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._callers -= 1
            if self._callers == 0:
                self._restore()

    def _restore(self) -> None:
        while self._settings:
            set_, threads = self._settings.pop()
            set_(threads)

    def after_fork(self) -> None:
        self._lock, self._callers = threading.Lock(), 0
        self._restore()


one_thread = _OneThread()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=one_thread.after_fork)


@functools.cache
def gemm_rate(threads: int) -> float:
    """The float32 operations a second of NumPy's product of large matrices, at its best."""
    import threadpoolctl

    a, out = np.ones((2, _MEASURED, _MEASURED), np.float32)
    with threadpoolctl.threadpool_limits(threads, "blas"):
        seconds = min(timeit.repeat(lambda: np.matmul(a, a, out=out), number=1, repeat=5))
    return 2 * _MEASURED**3 / seconds
