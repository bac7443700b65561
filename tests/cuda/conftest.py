import sys
import textwrap

import fake_cupy
import numpy as np
import pytest

import gdsl
from gdsl.codegen.cuda import toolchain
from gdsl.errors import DeviceError
from gdsl.runtime.cuda import CupyDriver, EmulatedDriver, drivers, self_test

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
def fake_gpu(monkeypatch):
    machine = fake_cupy.Machine()
    monkeypatch.setitem(sys.modules, "cupy", machine.cupy)
    monkeypatch.setitem(sys.modules, "cupy.cublas", machine.cublas)
    monkeypatch.setattr(toolchain, "assemble", machine.assemble)
    return machine


@pytest.fixture
def machine(compiler, fake_gpu, monkeypatch):
    monkeypatch.setattr(drivers, "_drivers", {})
    monkeypatch.setattr(drivers, "has_nvidia_driver", lambda: True)
    monkeypatch.setattr(self_test, "require_pass", lambda driver: None)
    monkeypatch.delenv("GDSL_DEVICE", raising=False)
    return fake_gpu


@pytest.fixture(params=["cuda-emulated", "cuda"])
def driver(request, emulator):
    if request.param == "cuda-emulated":
        return emulator
    if request.param == "fake":
        request.getfixturevalue("fake_gpu")
    try:
        return CupyDriver()
    except DeviceError as error:
        pytest.skip(str(error))


@pytest.fixture(scope="session")
def ptx_of():
    """Compile the function `kernel` in a text. In it, `T` is the type `dtype`."""
    if not toolchain.is_installed():
        pytest.skip("the `cuda` extra is not installed")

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
    if not toolchain.is_installed():
        pytest.skip("the `cuda` extra is not installed")


def usable(name):
    if name != "cpu" and not toolchain.is_installed():
        pytest.skip("the `cuda` extra is not installed")
    if name == "cuda":
        try:
            CupyDriver()
        except DeviceError as error:
            pytest.skip(str(error))
    return name


@pytest.fixture(params=["cpu", "cuda-emulated", "cuda"])
def on_device(request):
    """Enters each device in turn. The CPU has no mappings, so there it ignores the options."""
    name = usable(request.param)
    return lambda *options: gdsl.device(name, *(() if name == "cpu" else options))


@pytest.fixture(params=["cuda-emulated", "cuda"])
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
