import re
import subprocess
import sys

import numpy as np
import pytest

from gdsl.codegen.cuda import toolchain
from gdsl.codegen.cuda.positions import Position
from gdsl.codegen.cuda.scopes import Scope, Value
from gdsl.codegen.source import Writer
from gdsl.errors import DeviceError

COPY = """
def kernel(x: pointer(T), y: pointer(T)):
    gpu.store(y, 0, gpu.load(x, 0))
"""


def test_ptx_is_cached_and_repeatable(ptx_of, tmp_path, monkeypatch):
    monkeypatch.setenv("GDSL_CACHE", str(tmp_path / "first"))
    ptx = ptx_of(COPY)
    assert ".entry kernel(" in ptx
    monkeypatch.setenv("GDSL_CACHE", str(tmp_path / "second"))
    assert ptx_of(COPY) == ptx
    assert ".target sm_90" in ptx_of(COPY, capability=(9, 0))
    monkeypatch.delattr("gdsl.codegen.cuda.language.compiler.compile_kernel")
    assert ptx_of(COPY) == ptx


def test_spills_are_reported(ptx_of):
    names = [f"a{k}" for k in range(80)]
    lines = [
        "def kernel(n: int64, x: pointer(T)):",
        f"{' = '.join(names)} = T(1)",
        "for i in range(gpu.thread_id(), n):",
        *(f"    {name} *= x[i + {k}]" for k, name in enumerate(names)),
        f"x[0] = {' + '.join(names)}",
    ]
    ptx = ptx_of("\n    ".join(lines), max_threads=1024)
    crowded = toolchain.assemble(ptx, (8, 0))
    roomy = toolchain.assemble(ptx.replace(".maxntid 1024", ".maxntid 128"), (8, 0))
    assert crowded.registers <= 64 < roomy.registers
    assert crowded.stack_bytes > 0
    assert crowded.spill_bytes > roomy.spill_bytes == 0


def test_the_assembler_explains_its_refusal(ptx_of):
    with pytest.raises(DeviceError, match=r"(?s)sm_80.*nonsense"):
        toolchain.assemble(ptx_of(COPY).replace("ret;", "nonsense;"), (8, 0))


def test_global_loads_refuse_a_shared_array(ptx_of):
    with pytest.raises(Exception, match=r"load\(scratch\(float32\)"):
        ptx_of(COPY.replace("load(x", "load(gpu.shared_array(4, T)"))


def test_the_extra_is_imported_late_and_named():
    script = """
import sys
import gdsl.runtime.cuda
assert not {"cupy", "numba_cuda", "cuda.bindings"} & set(sys.modules)
sys.modules["numba_cuda"] = None
import gdsl.codegen.cuda.language
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "pip install '.[cuda-compiler]'" in result.stderr.splitlines()[-1]


def test_the_assembler_fuses_nothing_that_the_ptx_keeps_apart(ptx_of):
    fused = ptx_of(COPY.replace("gpu.load(x, 0)", "x[0] * x[1] + x[2]"))
    fma = r"fma\.rn\.f32\s+(\S+), (\S+), (\S+), (\S+);"
    assert re.search(fma, fused)

    def cubin(rounding):
        apart = rf"mul{rounding}.f32 \1, \2, \3; add{rounding}.f32 \1, \1, \4;"
        return toolchain.assemble(re.sub(fma, apart, fused), (8, 0)).cubin

    assert cubin("") == cubin(".rn")  # with a rounding mode, PTX forbids fusing


def test_numbas_settings_do_not_reach_the_ptx(ptx_of, tmp_path, monkeypatch):
    from numba.cuda.core import config

    ptx = ptx_of(COPY)
    monkeypatch.setenv("GDSL_CACHE", str(tmp_path))
    monkeypatch.setattr(config, "OPT", 0)
    monkeypatch.setattr(config, "CUDA_DEBUGINFO_DEFAULT", 1)
    assert ptx_of(COPY) == ptx


def test_positions_in_a_huge_row_are_divided_in_64_bits(driver, ptx_of, launch):
    out = Writer(())
    scope = Scope(out)
    at = Position.of(Value("i", scope), 2**33)
    scope.line(f"gpu.store2(y, 0, {at // 100}, {at % 100})")
    scope.write()
    source = out.finish("kernel", "i: int64, y: pointer(int64)", "").text
    (y,) = launch(driver, ptx_of(source), 1, 1, 2**32 + 5, np.zeros(2, np.int64))
    assert tuple(y) == divmod(2**32 + 5, 100)
