"""Networks on the edges, a chunk of edges at a time, against the CPU."""

import numpy as np
import pytest
from compiler.oracle import assert_close, flat

import gdsl
from gdsl import nn
from gdsl.runtime.cuda import recording


def network():
    @gdsl.edge
    def scores(e, x, w, A, B):
        hidden = np.tanh(np.sqrt(w[e]) * x[e.src] * x[e.dst] @ A) if w[e] > 0 else np.zeros(20)
        return nn.dropout(np.tanh(hidden @ B), 0.3).sum()

    return scores


@pytest.mark.parametrize("chunk_bytes", [1, 1 << 28])
def test_chunks_give_the_whole_result_and_its_gradients(cuda, chunk_bytes, rng, monkeypatch):
    monkeypatch.setattr(recording, "CHUNK_BYTES", chunk_bytes)
    graph = gdsl.Graph(*rng.integers(0, 9, (2, 37)))
    x, w = rng.normal(size=(graph.num_nodes, 16)), rng.normal(0.5, size=37)
    args = graph, x, w, rng.normal(size=(16, 20)) / 4, rng.normal(size=(20, 14)) / 4
    scores = network()
    step, found = gdsl.value_and_grad(lambda *args: np.sin(scores(*args)).mean(), (1, 3, 4)), []
    for device in ("cpu", cuda):
        gdsl.seed(1)
        with gdsl.device(device):
            found.append(flat(step(*args)))
    for expected, ours in zip(*found, strict=True):
        assert np.isfinite(expected).all()
        assert_close(ours, expected)


def test_memory_does_not_grow_with_the_edges(compiler, rng, monkeypatch):
    monkeypatch.setattr(recording, "CHUNK_BYTES", 1 << 16)
    edges, x = 20_000, np.ones((50, 16), "f4")
    weights = np.ones((16, 20), "f4"), np.ones((20, 14), "f4")
    args = gdsl.Graph(*rng.integers(0, 50, (2, edges))), x, np.ones(edges, "f4"), *weights
    assert gdsl.explain(network(), *args, device="cuda").peak_bytes < 4 * edges + (1 << 17)
