import textwrap

import numpy as np
import pytest

from gdsl.codegen.cuda import toolchain
from gdsl.errors import DeviceError
from gdsl.runtime.cuda import CupyDriver, EmulatedDriver

PRELUDE = """\
import gdsl.codegen.cuda.intrinsics as gpu
from gdsl.codegen.cuda.intrinsics import FULL_MASK, float32, float64, int32, int64, pointer, uint32
"""


@pytest.fixture
def emulator():
    return EmulatedDriver()


@pytest.fixture(params=["cuda-emulated", "cuda"])
def driver(request, emulator):
    if request.param == "cuda-emulated":
        return emulator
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
