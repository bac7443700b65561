import gpus
import pytest

import gdsl
from gdsl.runtime.devices import BALANCES


@pytest.fixture(params=["cpu", "python", "cuda-emulated", gpus.GPU])
def device(request):
    if request.param == "cuda-emulated":
        gpus.require_compiler()
    with gdsl.device(request.param):
        yield request.param


@pytest.fixture(params=["cuda-emulated", gpus.GPU])
def cuda(request):
    gpus.require_compiler()
    return request.param


@pytest.fixture(params=BALANCES)
def mapping(request, cuda):
    """The cut is short, so that even a small graph has hubs."""
    with gdsl.device(cuda, balance=request.param, cut=5):
        yield request.param
