"""Sums and maxima over a whole parameter, against NumPy."""

import numpy as np
import pytest

import gdsl
from gdsl import nn
from gdsl.runtime.cuda import recording


def folds(W):
    mixed = W * W[::-1] + W * 0.3
    return (
        W / np.sqrt((W * W).sum()),
        W.max(),
        (W > 3).any(),
        (W > 0).sum(),
        W.sum(axis=0),
        W - W.min(axis=-1, keepdims=True),
        (mixed == mixed.max()).sum(),
        np.abs(W).reshape(-1).argmax(),
    )


@pytest.mark.parametrize("shape", [(5,), (37, 41), (16_513,), (1433, 16), (3, 6001)], ids=str)
def test_folds_agree_with_numpy(cuda, shape, rng):
    weight = nn.Parameter(rng.normal(size=shape))
    with gdsl.device(cuda):
        found = gdsl.jit(lambda: folds(weight.value))()
    for mine, theirs in zip(found, folds(weight.value), strict=True):
        np.testing.assert_allclose(mine, theirs, rtol=1e-5, atol=1e-5)


def test_a_tied_maximum_gives_its_gradient_to_the_first_and_a_nan_spreads(cuda):
    weight = nn.Parameter(np.zeros(20_000, "f4"))
    both = gdsl.value_and_grad(lambda weight: (2 * weight.value).max())
    for top in (1, np.nan):
        weight.value[[19_990, 7000]] = top
        with gdsl.device(cuda):
            value, grad = both(weight)
        np.testing.assert_equal([value, np.flatnonzero(grad).tolist()], [2 * top, [7000]])


def test_clipping_uses_many_blocks_and_one_launch_updates_all_parameters(emulated, monkeypatch):
    blocks, launch = [], recording.Recording.launch

    def counted(self, printed, workers, given):
        blocks.append(-(-workers // printed.groups))
        launch(self, printed, workers, given)

    monkeypatch.setattr(recording.Recording, "launch", counted)
    model = nn.Sequential(nn.Linear(900, 100), nn.Linear(100, 70), nn.Linear(70, 3))
    optimizer, before = nn.SGD(model.parameters(), lr=1.0), model.state_dict()
    grads = {name: 3 * value for name, value in before.items()}

    @gdsl.jit
    def step():
        tripled = {name: 3 * weight.value for name, weight in model.named_parameters().items()}
        optimizer.update(nn.clip_by_norm(tripled, 0.5))

    step()
    assert len(blocks) == 3 and blocks[0] > 1 and blocks[1] == 1 and blocks[2] > 100
    norm = np.sqrt(sum((grad**2).sum() for grad in grads.values()))
    for name, value in model.state_dict().items():
        np.testing.assert_allclose(value, before[name] - grads[name] * 0.5 / norm, atol=1e-6)
