import sys
import textwrap

import gpus
import numpy as np
import pytest

import gdsl
from gdsl.codegen.cuda import toolchain
from gdsl.graph import gpu_arrays
from gdsl.runtime.cuda import CupyDriver, EmulatedDriver, drivers

PRELUDE = """\
import gdsl.codegen.cuda.language as gpu
from gdsl.codegen.cuda.language import float32, float64, int32, int64, pointer, uint32
from numba import cuda
FULL_MASK = 0xFFFFFFFF
"""


@pytest.fixture
def emulator():
    return EmulatedDriver()


@pytest.fixture
def machine(compiler, monkeypatch):
    return gpus.install_fake(monkeypatch)


@pytest.fixture(params=["cuda-emulated", gpus.GPU])
def driver(request, emulator, monkeypatch):
    if request.param == "fake":
        gpus.install_fake(monkeypatch)
    return emulator if request.param == "cuda-emulated" else CupyDriver()


@pytest.fixture(params=["fake", gpus.GPU])
def cupy(request, compiler, monkeypatch):
    if request.param == "fake":
        gpus.install_fake(monkeypatch)
    drivers.driver_for("cuda")
    assert gpu_arrays.cupy_works(0)
    return sys.modules["cupy"]


@pytest.fixture(scope="session")
def ptx_of():
    """Compile the function `kernel` in a text. In it, `T` is the type `dtype`."""
    gpus.require_compiler()

    def compile_text(text, dtype="float32", **options):
        source = f"{PRELUDE}T = gpu.{np.dtype(dtype).name}\n{textwrap.dedent(text)}"
        return toolchain.compile_ptx(source, "kernel", **options)

    return compile_text


@pytest.fixture
def launch():
    """Run PTX on copies of the arrays among its arguments, and return those copies."""

    def run(driver, ptx, blocks, threads, *arguments):
        arrays, values = {}, []
        for value in arguments:
            if isinstance(value, np.ndarray):
                address = driver.allocate(value.nbytes)
                driver.copy_in(address, value)
                arrays[address], value = value, address
            values.append(value)
        driver.launch(driver.load(ptx), blocks, threads, values)
        results = [driver.copy_out(address, a.shape, a.dtype) for address, a in arrays.items()]
        for address in arrays:
            driver.free(address)
        return results

    return run


@pytest.fixture
def compiler():
    gpus.require_compiler()


def usable(name):
    if name != "cpu":
        gpus.require_compiler()
    return name


@pytest.fixture(params=["cpu", "cuda-emulated", gpus.GPU])
def on_device(request):
    """Enters each device in turn. The CPU has no mappings, so there it ignores the options."""
    name = usable(request.param)
    return lambda *options: gdsl.device(name, *(() if name == "cpu" else options))


@pytest.fixture(params=["cuda-emulated", gpus.GPU])
def cuda(request):
    return usable(request.param)


@pytest.fixture
def emulated(compiler, emulator, monkeypatch):
    """A fresh emulator, as the current device."""
    monkeypatch.setitem(drivers._drivers, "cuda-emulated", emulator)
    with gdsl.device("cuda-emulated"):
        yield emulator


@pytest.fixture
def graph(rng):
    """Fourteen vertices, with a hub in each direction, duplicates, self-loops and empty rows."""
    src, dst = rng.integers(1, 10, (2, 56))
    dst[:22], src[22:38] = 5, 2
    order = rng.permutation(len(src))
    return gdsl.Graph(src[order], dst[order], 14)
