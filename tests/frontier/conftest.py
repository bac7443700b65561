import pytest

import gdsl
from gdsl.codegen.cuda import toolchain


def _skip_without_cuda():
    if not toolchain.is_installed():
        pytest.skip("the `cuda` extra is not installed")


@pytest.fixture(params=["cpu", "python", "cuda-emulated"])
def device(request):
    if request.param == "cuda-emulated":
        _skip_without_cuda()
    with gdsl.device(request.param):
        yield request.param


@pytest.fixture(params=["auto", "thread", "warp", "block", "merge_path"])
def mapping(request):
    """The cut is short, so that even a small graph has hubs."""
    _skip_without_cuda()
    with gdsl.device("cuda-emulated", balance=request.param, cut=5):
        yield request.param
