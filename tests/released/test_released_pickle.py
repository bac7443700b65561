"""A model and its optimiser that the release pickled go on training as they did then."""

import json
import pickle
from pathlib import Path

import numpy as np

import gdsl
from gdsl import nn

HERE = Path(__file__).parent
GRAPH = gdsl.Graph(np.arange(60) * 7 % 20, np.arange(60) ** 2 % 19, 20)
X, Y = np.sin(np.arange(120) ** 2).reshape(20, 6).astype(np.float32), np.arange(20) % 3


@gdsl.jit
def step(model, optimizer, graph, x, y):
    loss = nn.cross_entropy(model(graph, x), y)
    optimizer.minimize(loss)
    return loss


def five_steps(model, optimizer):
    losses = [float(step(model, optimizer, GRAPH, X, Y)) for _ in range(5)]
    figures = {"losses": np.array(losses), "logits": model.eval()(GRAPH, X)}
    for prefix, owner in (("model", model), ("optimizer", optimizer)):
        figures |= {f"{prefix}.{name}": array for name, array in owner.state_dict().items()}
    model.train()
    return figures


def test_training_goes_on():
    model, optimizer = pickle.loads((HERE / "training.pickle").read_bytes())
    assert optimizer.lr == 0.01
    found = five_steps(model, optimizer)
    for name, expected in json.loads((HERE / "training.json").read_text()).items():
        allowed = 1e-4 * np.abs(expected).max()
        np.testing.assert_allclose(found[name], expected, rtol=0, atol=allowed, err_msg=name)
