"""NumPy's work on an array with an axis over edges means what it means in NumPy."""

import numpy as np
import pytest
import scipy.special
from compiler import oracle

import gdsl
from gdsl import nn

GRAPH = gdsl.Graph([0, 1, 2, 3, 3, 1, 2, 0, 0], [1, 2, 1, 0, 3, 1, 3, 2, 1], 4)
MLP = nn.Sequential(nn.Linear(4, 3), nn.LayerNorm(3), nn.SiLU(), nn.Linear(3, 2)).astype(np.float64)


def scaled_in_place(H, s, h, W):
    s /= abs(s).sum()
    return s @ H


def under_a_branch(H, s, h, W):
    if h[0] > 0:
        return h
    weights = np.exp(s - s.max())
    return np.dot(weights / weights.sum(), H)


# H is (edges, 4), s is (edges,), h is (4,) and W is (4, 6).
FORMS = {
    "in place": scaled_in_place,
    "branch": under_a_branch,
    "attention": lambda H, s, h, W: scipy.special.softmax(H @ h) @ (H @ W),
    "nn": lambda H, s, h, W: (nn.softmax(nn.elu(H), axis=0) * nn.sigmoid(nn.gelu(H))).sum(0),
    "softmax of all": lambda H, s, h, W: (scipy.special.softmax(H) * H).sum(axis=0),
    "softmax of rows": lambda H, s, h, W: s @ scipy.special.softmax(H, axis=1),
    "logsumexp": lambda H, s, h, W: scipy.special.logsumexp(H, 0) + scipy.special.logsumexp(H),
    "transposed": lambda H, s, h, W: (W.T @ H.T).max(axis=-1) + (H.T @ s) @ W,
    "covariance": lambda H, s, h, W: (H - H.mean(0)).T @ (H - H.mean(0)) / len(H),
    "new axes": lambda H, s, h, W: (s[:, None, None] * H[..., None] * W[None]).min(0),
    "column": lambda H, s, h, W: (H[:, 1] * H[:, -2:].sum(1)).sum() / H.shape[0] + H.size,
    "heads": lambda H, s, h, W: np.einsum("nh,nhd->hd", H[:, :2], (H @ W).reshape(-1, 2, 3)),
    "counted": lambda H, s, h, W: H.reshape(len(H), 2, 2).transpose(2, 0, 1).sum((0, 1)),
    "spread": lambda H, s, h, W: H.std(0) + H.var() + H.var(1).mean() + np.std(s),
    "kept axes": lambda H, s, h, W: (H / np.linalg.norm(H, axis=1, keepdims=True)).sum(0),
    "norms": lambda H, s, h, W: np.linalg.norm(H, axis=0, ord=1) / np.linalg.norm(H),
    "masks": lambda H, s, h, W: np.where(s[:, None] > 0, H, h).sum(0) * (H > 0).any(0),
    "truth": lambda H, s, h, W: (s > 0).mean() + (H > -1).all(0) + (s > 0).sum(),
    "joined": lambda H, s, h, W: np.tanh(np.concatenate([H - h, s[:, None]], axis=1)).mean(0),
    "longer": lambda H, s, h, W: np.concatenate([H, 2 * H]).var(0),
    "looped": lambda H, s, h, W: sum(a * row for a, row in zip(np.clip(s, 0, None), H)),
    "indexed": lambda H, s, h, W: sum(s[i] * row for i, row in enumerate(H)),
    "lists": lambda H, s, h, W: np.dot(gdsl.softmax(s), list(H)) + gdsl.softmax(-s) @ H,
    "own row": lambda H, s, h, W: nn.softmax([h @ h] + list(s)) @ np.array([h] + list(H)),
    "average": lambda H, s, h, W: np.average(np.vstack(list(H)), 0, weights=list(np.exp(s))),
    "modules": lambda H, s, h, W: s @ MLP(H),
    "in a loop": lambda H, s, h, W: sum(row * a / np.exp(s).sum() for a, row in zip(s, H) if a < 2),
    "products": lambda H, s, h, W: np.prod(H, axis=0) + s.prod() + np.prod(H[:, :2], 1).sum(),
    "range": lambda H, s, h, W: np.ptp(H, axis=0) + np.ptp(list(s)),
    "columns": lambda H, s, h, W: sum(c.max() for c in np.stack(list(H), axis=1)),
}
REFUSED = {
    "first": (lambda H, s, h, W: H[0], "by their position"),
    "argmax": (lambda H, s, h, W: s.argmax(), "`argmax` needs a fixed number"),
    "running": (lambda H, s, h, W: np.cumsum(s).sum(), "`cumsum` needs a fixed number"),
    "dict": (lambda H, s, h, W: sum({a: a for a in s}.values()), r"loop over `zip\("),
    "returned": (lambda H, s, h, W: H, "one for each edge"),
    "flat": (lambda H, s, h, W: H.reshape(-1, 2).sum(0), "keep the edges first"),
    "pairs": (lambda H, s, h, W: (H @ H.T).sum(), r"\(edges, 4\).*\(4, edges\)"),
    "wrong axis": (lambda H, s, h, W: (s * H).sum(0), r"\[:, None\]"),
    "fixed axis": (lambda H, s, h, W: (s * h).sum(), r"\(edges,\).*\(4,\)"),
    "option": (lambda H, s, h, W: H.var(0, ddof=1), "`ddof=`"),
}


def layer_of(form):
    @gdsl.vertex
    def layer(v, x, w, W):
        H = np.stack([x[e.src] for e in v.in_edges])
        return form(H, np.array([w[e] for e in v.in_edges]), x[v], W)

    return layer


def arguments(rng, graph=GRAPH):
    return graph, *(rng.normal(size=shape) for shape in ((4, 4), graph.num_edges, (4, 6)))


@pytest.mark.parametrize("name", FORMS)
def test_it_agrees_with_numpy(name, rng):
    layer, args = layer_of(FORMS[name]), arguments(rng)
    oracle.assert_close(oracle.evaluated(layer, *args)[0], oracle.literally(layer, *args))


@pytest.mark.parametrize("name", REFUSED)
def test_what_needs_an_order_or_pairs_of_edges_is_refused(name, rng):
    form, words = REFUSED[name]
    with pytest.raises(gdsl.Error, match=words):
        layer_of(form)(*arguments(rng))


def test_a_view_of_an_array_that_changes_in_place_is_refused(rng):
    def form(H, s, h, W):
        views = {"column": (H[:, 0],)}
        H *= 2
        return views["column"][0].sum()

    with pytest.raises(gdsl.CompileError, match="in place"):
        layer_of(form)(*arguments(rng))


def test_attention_on_arrays_is_one_pass_and_gives_zeros_with_no_edges(rng):
    layer, args = layer_of(FORMS["attention"]), arguments(rng, gdsl.Graph([0, 1], [1, 1], 4))
    assert [k.kind for k in gdsl.explain(layer, *args).kernels].count("advance") == 1
    assert (abs(layer(*args)).sum(1) > 0).tolist() == [False, True, False, False]
