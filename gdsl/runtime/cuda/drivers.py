"""The driver of each CUDA device. A real GPU has to pass a self-test first."""

from __future__ import annotations

import ctypes
import functools
import os
import sys
import threading

from gdsl.codegen.cuda import toolchain
from gdsl.errors import DeviceError, Error, how_to_install
from gdsl.runtime.cuda.cupy_driver import CupyDriver
from gdsl.runtime.cuda.driver import Driver
from gdsl.runtime.cuda.emulator import EmulatedDriver

_drivers: dict[str, Driver] = {}
_inherited: list[Driver] = []  # kept, since even releasing a parent's GPU memory calls CUDA
_lock = threading.Lock()


def _after_fork() -> None:
    global _lock
    _lock = threading.Lock()
    if "cuda" in _drivers:
        _inherited.append(_drivers.pop("cuda"))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def driver_for(device: str) -> Driver:
    if device not in _drivers:
        with _lock:
            if device not in _drivers:
                _drivers[device] = _tested_gpu() if device == "cuda" else EmulatedDriver()
    return _drivers[device]


def _tested_gpu() -> Driver:
    from gdsl.runtime.cuda.self_test import require_pass

    if _inherited:
        raise DeviceError(
            "This process was forked from one that had used the GPU, so CUDA cannot run in it. "
            "Start processes with the 'spawn' method."
        )
    try:
        driver = CupyDriver()
        # NVIDIA's driver runs GPUs that its compiler dropped.
        if driver.capability < toolchain.OLDEST:
            message = "The GPU ({}) has compute capability {}.{}, but CUDA 13 needs {}.{} or later."
            facts = driver.identity, *driver.capability, *toolchain.OLDEST
            raise DeviceError(message.format(*facts))
        require_pass(driver)
    except Error:
        raise
    except Exception as error:  # the libraries that CUDA needs can be broken in any way
        raise DeviceError(
            f"CUDA does not start ({type(error).__name__}: {error}). The packages may not fit "
            f"together. {how_to_install('cuda')}"
        ) from error
    return driver


@functools.cache
def has_nvidia_driver() -> bool:
    """A test that spares a machine with no GPU from importing CuPy."""
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    return True
