import subprocess
import sys

import pytest

from gdsl.codegen.cuda import toolchain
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
    monkeypatch.delattr("gdsl.codegen.cuda.intrinsics.compile_kernel")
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
import gdsl.codegen.cuda.intrinsics
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "pip install 'gdsl[cuda]'" in result.stderr.splitlines()[-1]
