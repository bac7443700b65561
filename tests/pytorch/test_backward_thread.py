"""For CUDA tensors, PyTorch runs the backward pass on a thread of its own."""

from concurrent.futures import ThreadPoolExecutor

import pytest

torch = pytest.importorskip("torch", reason="needs the `torch` extra")

import gdsl  # noqa: E402
from gdsl.streaming.divisible import Divisible  # noqa: E402


def test_another_thread_gets_the_settings_of_the_forward_call(monkeypatch):
    limits, run = [], Divisible.run
    monkeypatch.setattr(
        Divisible, "run", lambda *args: limits.append(args[1].options.memory_limit) or run(*args)
    )
    x = torch.ones(3, 2, requires_grad=True)
    with gdsl.device("cpu", memory_limit=10**8):
        out = gdsl.jit(lambda x: x * x)(x)
    with ThreadPoolExecutor(1) as other:
        other.submit(out.sum().backward).result()
    assert limits == [10**8] * 2 and (x.grad == 2).all()


def test_settings_keep_the_backward_pass_on_their_own_thread():
    """That also serves the forward calls that a checkpoint repeats there."""
    with gdsl.device("cuda", "warp"):
        assert not torch.autograd.is_multithreading_enabled()
    assert torch.autograd.is_multithreading_enabled()
