import gc
import os
import signal
import sys
from pathlib import Path

import numpy as np
import pytest

# Kernels are cached between runs, but never in the user's own cache.
os.environ.setdefault("GDSL_CACHE", str(Path(__file__).parent.parent / ".kernel_cache"))
# A shell starts a background job with Ctrl-C ignored, and some tests press it.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True, scope="module")
def short_collections():
    """Numba, PyTorch and old traces are millions of objects, which each collection would visit."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True, scope="session")
def no_compiling_processes():
    """Parallel workers already fill the cores, so more processes would only add their start-up."""
    if "PYTEST_XDIST_WORKER" in os.environ:
        from gdsl.native import compile_all

        compile_all.LINES_FOR_A_PROCESS = sys.maxsize


@pytest.fixture(autouse=True)
def gpu_if_marked(request, monkeypatch):
    if request.node.get_closest_marker("gpu"):
        import gpus

        gpus.require_gpu(monkeypatch)


@pytest.fixture(autouse=True)
def compiler_if_emulated(request):
    given = request.node.callspec.params.values() if hasattr(request.node, "callspec") else ()
    if any(isinstance(value, str) and value == "cuda-emulated" for value in given):
        import gpus

        gpus.require_compiler()


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def pytest_collection_modifyitems(config, items):
    def is_left_out(item):
        return item.get_closest_marker("thorough") and not item.get_closest_marker("gpu")

    if not os.environ.get("GDSL_TEST_FULL"):
        config.hook.pytest_deselected(items=list(filter(is_left_out, items)))
        items[:] = [item for item in items if not is_left_out(item)]


def pytest_make_parametrize_id(val, argname):
    """Compressed bytes hold a time, and parallel workers must agree on the tests' names."""
    return argname if isinstance(val, bytes) else None
