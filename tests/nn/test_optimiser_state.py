import numpy as np
import pytest

import gdsl
from gdsl import nn


@gdsl.jit
def step(model, optimizer, x):
    optimizer.minimize(np.square(model(x)).mean())


@pytest.mark.parametrize(
    ("kind", "options"),
    [(nn.Adam, {"betas": (0.5, 0.9)}), (nn.SGD, {"momentum": 0.9, "nesterov": True})],
)
def test_a_restored_optimiser_takes_the_same_steps(kind, options):
    x, model, twin = np.eye(3, dtype="f4"), nn.Linear(3, 2), nn.Linear(3, 2)
    optimizer, other = kind(model.parameters(), lr=0.1, **options), kind(twin.parameters())
    step(model, optimizer, x)
    weights, state = model.state_dict(), optimizer.state_dict()
    step(model, optimizer, x)
    twin.load_state_dict(weights)
    other.load_state_dict(state)
    step(twin, other, x)
    assert np.array_equal(twin.weight, model.weight)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"state.0.mean": np.ones(5)}, r"`state.0.mean` is float64 \(5,\), not \(3, 2\)"),
        ({"state.9.step": 1}, "`state.9.step` is not in the optimiser"),
        ({"group.0.eps": -1.0}, "`eps` is -1"),
    ],
)
def test_a_state_that_does_not_fit_changes_nothing(change, message):
    optimizer = nn.Adam(nn.Linear(3, 2).parameters(), lr=0.1)
    with pytest.raises(gdsl.Error, match=message):
        optimizer.load_state_dict(optimizer.state_dict() | {"group.0.lr": 5.0} | change)
    assert optimizer.lr == 0.1
