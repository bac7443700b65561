"""CUDA starts on machines as people have them, or says why it cannot."""

import importlib.metadata
import json
import subprocess
import sys
from types import SimpleNamespace

import layers
import numpy as np
import pytest

import gdsl
from gdsl import cli, nn
from gdsl.codegen.cuda import toolchain
from gdsl.distributed import mpi
from gdsl.errors import DeviceError
from gdsl.io.synthetic import community_dataset
from gdsl.runtime import devices
from gdsl.runtime.best_device import best_device
from gdsl.runtime.cuda import self_test

COPY = """
import gdsl.codegen.cuda.language as gpu
def kernel(x: gpu.pointer(gpu.float32)):
    x[1] = x[0]
"""


def test_kernels_compile_with_a_numpy_that_has_no_row_stack(compiler, tmp_path, monkeypatch):
    monkeypatch.setenv("GDSL_CACHE", str(tmp_path))
    code = f"""
import numpy as np
vars(np).pop("row_stack", None)
from gdsl.codegen.cuda import toolchain
assert ".entry kernel" in toolchain.compile_ptx({COPY!r}, "kernel")
assert "row_stack" not in vars(np)
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_nvidias_libraries_need_not_come_from_wheels(compiler, monkeypatch):
    expected, version = toolchain.compiler_identity(), importlib.metadata.version

    def without_nvidias(name):
        return version("no such package" if name.startswith("nvidia") else name)

    monkeypatch.setattr(importlib.metadata, "version", without_nvidias)
    assert toolchain.compiler_identity.__wrapped__() == expected


def test_a_missing_library_is_named_with_the_ways_to_get_it(compiler, monkeypatch):
    from cuda import pathfinder

    def fail(name):
        raise pathfinder.DynamicLibNotFoundError(f"No such file: lib{name}.so")

    monkeypatch.setattr(pathfinder, "load_nvidia_dynamic_lib", fail)
    with pytest.raises(DeviceError, match=r"nvvm was not found.*CUDA_HOME.*gdsl\[cuda-compiler\]"):
        toolchain.library_path("nvvm")


def test_machine_code_is_assembled_once(compiler, tmp_path, monkeypatch):
    ptx = toolchain.compile_ptx(COPY, "kernel")
    monkeypatch.setenv("GDSL_CACHE", str(tmp_path))
    first, newer = toolchain.assemble(ptx, (8, 0)), toolchain.assemble(ptx, (9, 0))
    monkeypatch.setattr("cuda.bindings.nvjitlink.create", None)
    assert toolchain.assemble(ptx, (8, 0)) == first != newer
    assert first.cubin.startswith(b"\x7fELF") and first.registers


def test_a_stream_chosen_with_use_stays_current_and_gets_the_work(machine, graph, rng):
    x, w = rng.normal(size=(graph.num_nodes, 7)), rng.normal(size=graph.num_edges)
    expected, stream = layers.weighted_sum(graph, x, w), machine.Stream(non_blocking=True).use()
    result = layers.weighted_sum(graph, machine.asarray(x), w)
    assert machine.cupy.cuda.get_current_stream() is stream
    assert not machine.Stream.null.clock[0]
    np.testing.assert_allclose(result.get(), expected)


def test_a_call_on_a_stream_that_is_being_captured_is_refused(machine):
    with machine.Stream() as stream, pytest.raises(DeviceError, match="outside the capture"):
        stream.is_capturing = True
        gdsl.jit(lambda x: x + 1)(machine.asarray(np.ones(3)))


@pytest.fixture
def broken(machine, monkeypatch):
    def fail(driver):
        raise AttributeError("module 'numpy' has no attribute 'something'")

    monkeypatch.setattr(self_test, "require_pass", fail)
    return r"AttributeError: module 'numpy' has no.*gdsl\[cuda\]"


def test_fit_says_why_it_takes_the_cpu_unless_the_gpu_was_asked_for(broken):
    data = community_dataset()
    model = nn.GCNConv(data.x.shape[1], int(data.y.max()) + 1)
    with pytest.warns(UserWarning, match=f"runs on the CPU.*{broken}"):
        assert len(gdsl.fit(model, data, epochs=2).history) == 2
    with gdsl.device("cuda"), pytest.raises(DeviceError, match=broken):
        gdsl.fit(model, data, epochs=2)


def test_the_command_line_says_so_too(broken, capsys):
    with pytest.warns(UserWarning, match=broken), pytest.raises(SystemExit, match="0"):
        cli.main(["train", "--epochs", "1"])
    with pytest.raises(SystemExit, match="1"):
        cli.main(["train", "--epochs", "1", "--device", "cuda"])
    assert "gdsl: error: CUDA does not start" in capsys.readouterr().err
    with pytest.raises(SystemExit):
        cli.main(["doctor", "--json"])
    gpu = json.loads(capsys.readouterr().out)["gpu"]
    assert not gpu["usable"] and "gdsl[cuda]" in gpu["reason"]


@pytest.mark.filterwarnings("error")
def test_a_driver_with_its_gpus_hidden_is_no_cause_for_a_warning(machine):
    def count():
        raise machine.cupy.cuda.runtime.CUDARuntimeError("cudaErrorNoDevice")

    machine.cupy.cuda.runtime.getDeviceCount = count
    assert best_device() == "cpu"


def test_the_patch_tells_of_a_gpu_that_fails(broken, monkeypatch):
    torch = pytest.importorskip("torch", reason="needs the `torch` extra")
    pyg = pytest.importorskip("torch_geometric.nn", reason="needs the `peers` extra")
    import gdsl.torch

    layer, args = pyg.SAGEConv(3, 2), (torch.ones(2, 3), torch.tensor([[0] * 20, [1] * 20]))
    expected = layer(*args)
    with gdsl.torch.patched(), gdsl.device("cuda"), pytest.raises(DeviceError, match=broken):
        layer(*args)
    monkeypatch.setattr(devices, "any_cuda_array", lambda values: True)
    with gdsl.torch.patched(), pytest.warns(UserWarning, match=f"PyG's own code.*{broken}"):
        torch.testing.assert_close(layer(*args), expected)


@pytest.mark.parametrize("variable", ["OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID"])
def test_a_rank_chooses_its_gpu_before_mpi_starts(machine, monkeypatch, variable):
    def start_mpi(*_):
        raise InterruptedError(SimpleNamespace(gpu=machine.device))

    monkeypatch.setenv(variable, "3")
    monkeypatch.setattr(mpi, "import_extra", start_mpi)
    with pytest.raises(InterruptedError, match="gpu=1"):
        mpi.MpiRanks()
