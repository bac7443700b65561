import numpy as np
import pytest
import scipy.sparse

import gdsl
from gdsl import nn

compiled_dropout = gdsl.jit(nn.dropout)
EITHER = pytest.mark.parametrize("dropout", [nn.dropout, compiled_dropout], ids=["direct", "jit"])


def ones(*shape):
    return np.ones(shape, np.float32)


@EITHER
def test_elements_are_dropped_independently_and_the_rest_scaled(dropout):
    first, second = (dropout(ones(2000, 50), 0.2) for _ in range(2))
    assert set(np.unique(first)) == {0, 1.25}
    dropped = first == 0
    assert dropped.mean() == pytest.approx(0.2, abs=0.006)
    assert abs(dropped.mean(0) - 0.2).max() < 0.045
    for a, b in [
        (dropped[1:], dropped[:-1]),
        (dropped.T[1:], dropped.T[:-1]),
        (dropped, second == 0),
    ]:
        assert (a & b).mean() == pytest.approx(0.04, abs=0.004)


@EITHER
def test_the_ends_of_the_range(dropout, x):
    np.testing.assert_array_equal(dropout(x, 0.0), x)
    np.testing.assert_array_equal(dropout(x, 0.5, False), x)
    np.testing.assert_array_equal(dropout(x, 1.0), 0 * x)
    with pytest.raises(gdsl.Error, match=r"1\.5"):
        dropout(x, 1.5)


@pytest.mark.parametrize("shape", [(40,), (40, 7), (40, 3, 5)])
def test_a_direct_call_draws_the_compiled_mask(shape):
    direct = nn.dropout(ones(*shape))
    gdsl.seed(0)
    np.testing.assert_array_equal(compiled_dropout(ones(*shape)), direct)


@pytest.mark.parametrize("wrap", [lambda f: f, gdsl.jit], ids=["direct", "jit"])
def test_sparse_features_get_the_dense_mask(wrap, rng):
    x = np.float32(rng.normal(size=(30, 20)) * (rng.random((30, 20)) < 0.2))
    model = wrap(nn.Sequential(nn.Dropout(0.5), nn.Linear(20, 3)))
    outputs = []
    for given in (x, scipy.sparse.csr_array(x), scipy.sparse.coo_matrix(x)):
        gdsl.seed(1)
        outputs.append(model(given))
    np.testing.assert_allclose(outputs[1:], [outputs[0]] * 2, atol=1e-6)


def test_backward_uses_the_forward_mask():
    def total(x):
        out = nn.dropout(x)
        return out.sum(), out

    (_, out), grad = gdsl.value_and_grad(total, has_aux=True)(ones(40, 7))
    np.testing.assert_array_equal(grad, out)


def test_in_an_edge_loop_each_edge_has_its_own_mask():
    @gdsl.vertex
    def layer(v, x):
        return sum(nn.dropout(x[e.src], 0.5) for e in v.in_edges)

    def total(x, graph):
        out = layer(graph, x)
        return out.sum(), out

    star = gdsl.Graph(np.zeros(400, int), np.arange(400))
    (_, out), grad = gdsl.value_and_grad(total, has_aux=True)(ones(400, 8), star)
    assert abs(out.mean(0) - 1).max() < 0.25 and len(np.unique(out, axis=0)) > 100
    np.testing.assert_array_equal(grad[0], out.sum(0))


@pytest.mark.parametrize("kind", [nn.GATConv, nn.GATv2Conv, nn.TransformerConv])
def test_attention_dropout_keeps_the_mean_and_its_gradient_matches(kind, graph, x, rng):
    layer, x = kind(4, 3, heads=2, dropout=0.3).astype(np.float64), x.astype(np.float64)
    exact, draws = layer.eval()(graph, x), np.array([layer.train()(graph, x) for _ in range(400)])
    assert draws.std(0).mean() > 0.05
    assert (abs(draws.mean(0) - exact) <= 5 * draws.std(0) / 20 + 1e-9).all()

    def seeded(x):
        gdsl.seed(1)
        return gdsl.value_and_grad(lambda x: np.sin(layer(graph, x)).sum())(x)

    shift = rng.normal(size=x.shape) * 1e-7
    difference = (seeded(x + shift)[0] - seeded(x - shift)[0]) / 2
    assert (seeded(x)[1] * shift).sum() == pytest.approx(difference, rel=1e-4)


@pytest.mark.parametrize("normalize", [True, False])
def test_appnp_drops_whole_edges(normalize):
    loops = gdsl.Graph(np.arange(1000), np.arange(1000))
    layer = nn.APPNP(1, 0.0, dropout=0.2, normalize=normalize)
    out = layer(loops, ones(1000, 2))
    assert {tuple(row) for row in out} == {(0, 0), (1.25, 1.25)}
    assert (out == 0).mean() == pytest.approx(0.2, abs=0.06)
    np.testing.assert_array_equal(layer.eval()(loops, ones(1000, 2)), 1)
