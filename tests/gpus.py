"""Tests marked `gpu` run on a real one, and skip without. `python -m gdsl.gpu_check` runs them.

GDSL_TEST_FAKE_GPU=1 gives them the fake of CuPy instead. GDSL_TEST_POOL=0 gives every buffer an
allocation of its own, so that compute-sanitizer sees an access past its end.
"""

import functools
import os
import sys
from types import SimpleNamespace

import fake_cupy
import numpy as np
import pytest

from gdsl.codegen.cuda import toolchain
from gdsl.errors import DeviceError
from gdsl.runtime.cuda import CupyDriver, cublas, drivers, self_test

GPU = pytest.param("cuda", marks=pytest.mark.gpu)
IS_FAKE = bool(os.environ.get("GDSL_TEST_FAKE_GPU"))


def require_compiler():
    if not toolchain.is_installed():
        pytest.skip("the `cuda-compiler` extra is not installed")


def install_fake(monkeypatch):
    machine = fake_cupy.Machine()
    monkeypatch.setitem(sys.modules, "cupy", machine.cupy)
    monkeypatch.setattr(cublas, "library", lambda: machine.cublas)
    monkeypatch.setattr(toolchain, "assemble", machine.assemble)
    monkeypatch.setattr(drivers, "_drivers", {})
    monkeypatch.setattr(drivers, "has_nvidia_driver", lambda: True)
    monkeypatch.setattr(self_test, "require_pass", lambda driver: None)
    monkeypatch.delenv("GDSL_DEVICE", raising=False)
    return machine


def require_gpu(monkeypatch):
    require_compiler()
    if IS_FAKE:
        install_fake(monkeypatch)
    try:
        CupyDriver()
    except DeviceError as error:
        pytest.skip(str(error))
    if os.environ.get("GDSL_TEST_POOL") == "0":
        driver = drivers.driver_for("cuda")
        monkeypatch.setattr(driver, "carve", functools.partial(_carve_apart, driver, []))
        if not IS_FAKE:
            monkeypatch.setattr(driver, "_pool", SimpleNamespace(malloc=_unpooled))


def _unpooled(size):
    cuda = sys.modules["cupy"].cuda
    return cuda.MemoryPointer(cuda.Memory(size), 0)


def _carve_apart(driver, parts, address, offsets, sizes):
    while parts:
        driver.free(parts.pop())
    parts += [driver.allocate(size) for size in sizes.tolist()]
    return np.array(parts, np.int64)
