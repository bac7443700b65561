"""The driver of each CUDA device. A real GPU has to pass a self-test first."""

from __future__ import annotations

import ctypes
import functools
import sys
import threading

from gdsl.runtime.cuda.cupy_driver import CupyDriver
from gdsl.runtime.cuda.driver import Driver
from gdsl.runtime.cuda.emulator import EmulatedDriver

_drivers: dict[str, Driver] = {}
_lock = threading.Lock()


def driver_for(device: str) -> Driver:
    if device not in _drivers:
        with _lock:
            if device not in _drivers:
                _drivers[device] = _tested_gpu() if device == "cuda" else EmulatedDriver()
    return _drivers[device]


def _tested_gpu() -> Driver:
    from gdsl.runtime.cuda.self_test import require_pass

    driver = CupyDriver()
    require_pass(driver)
    return driver


@functools.cache
def has_nvidia_driver() -> bool:
    """A test that spares a machine with no GPU from importing CuPy."""
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    return True
