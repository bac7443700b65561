"""Ids in PyTorch's CUDA tensors stay on the GPU, and give the graphs that they give on the CPU."""

import gpus
import numpy as np
import pytest

torch = pytest.importorskip("torch", reason="needs the `torch` extra")

import gdsl  # noqa: E402
from gdsl.torch import structure  # noqa: E402
from gdsl.torch.capture.derived import Derived  # noqa: E402


@pytest.fixture(params=["fake", gpus.GPU])
def to_gpu(request, monkeypatch):
    if request.param != "fake" and not gpus.IS_FAKE:
        if not torch.cuda.is_available():
            pytest.skip("this PyTorch has no CUDA")
        return torch.Tensor.cuda
    machine = gpus.install_fake(monkeypatch)
    stream, held = machine.Stream(non_blocking=True), []
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: stream.ptr, raising=False)

    class OnGpu(torch.Tensor):
        """CuPy gets a copy that was written on PyTorch's stream, which it does not wait for."""

        is_cuda = True

        def get_device(self):
            return 0

        def _is_zerotensor(self):  # which is asked before the wait
            with stream:
                held.append(machine.asarray(self.as_subclass(torch.Tensor).numpy()))
            return False

        @property
        def __cuda_array_interface__(self):
            return held[-1].__cuda_array_interface__

    return lambda tensor: tensor.clone().as_subclass(OnGpu)


def assert_same(on_gpu, expected):
    np.testing.assert_array_equal(on_gpu.values.get(), expected, strict=True)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_an_edge_index(to_gpu, dtype, rng):
    edges = torch.tensor(rng.integers(0, 6, (40, 2)), dtype=dtype).T
    makers = [lambda x: gdsl.Graph.from_edge_index(x, 8), lambda x: gdsl.Graph(x[0], x[1])]
    for args in ((8, 8, False), (8, 8, True, 8), (6, 9, False, 6)):
        makers.append(lambda x, args=args: structure.of_edge_index(x, *args))
    for make in makers:
        found, expected = make(to_gpu(edges)), make(edges)
        assert found.num_nodes == expected.num_nodes
        for end in ("src", "dst"):
            assert_same(found._bound(end), expected._ids[end])
    edges[1, 7] = 8
    with pytest.raises(gdsl.Error, match=r"`dst\[7\]` is 8, but there are only 8"):
        makers[0](to_gpu(edges))


def test_the_ids_of_a_compiled_model(to_gpu, rng):
    ids, others = (torch.tensor(rng.integers(least, 9, 50)) for least in (-9, 0))
    ids[:2] = torch.tensor([-9, 8])
    assert not Derived(to_gpu(ids)).index(9, False) and not Derived(to_gpu(ids)).index(8, True)
    found, expected = (Derived(x).index(9, True) for x in (to_gpu(ids), ids))
    assert_same(found.ids, expected.ids)
    assert_same(found.degree, expected.degree)
    for opposite in (Derived(x).index(9, False) for x in (to_gpu(others), others)):
        neighbours = found.grouping(opposite, 9).on_gpu.neighbours.get()
        np.testing.assert_array_equal(neighbours, expected.grouping(opposite, 9).neighbours)
    weights = torch.tensor(rng.normal(size=(3, 50)))
    assert_same(Derived(to_gpu(weights)).array(1), weights.T.numpy())
    table = Derived(to_gpu(weights > 0)).array(0)  # as a mask on a table of neighbours is read
    assert_same(table.reshape(150), (weights > 0).flatten().numpy())
    assert not Derived(to_gpu(ids[:0])).index(0, False).ids.size
