"""`jit` on whole arrays, and gradients."""

import layers
import numpy as np
import pytest
import scipy.sparse

import gdsl
from gdsl import nn

GRAPH = gdsl.Graph([0, 1, 2, 0, 3], [1, 2, 1, 0, 1], 4)

WHOLE_ARRAYS = {
    "broadcast": lambda x, y, ids: x * y[0] + y[:, :1] - x.mean(0) + x.max(1, keepdims=True),
    "totals": lambda x, y, ids: x.sum() + x.max(0) + x.min() + x.var(0) + y.std() + len(x),
    "gather": lambda x, y, ids: x[ids] @ y[:3].T + x[ids, 0][:, None] + x[-1],
    "mask": lambda x, y, ids: x[y[:, 0] > 0].sum(0) + x[ids[ids > 1]].sum(),
    "pairs": lambda x, y, ids: x[np.arange(len(ids)), ids % 3],
    "slices": lambda x, y, ids: x[1:4] + y[::-2][:3] + x[: len(ids) - 1].sum(0),
    "joined": lambda x, y, ids: np.concatenate([np.concatenate([x, y], 1), np.ones((len(ids), 6))]),
    "stacked": lambda x, y, ids: np.stack([x, y], 1).reshape(len(x), -1).reshape(-1, 2, 3)[:, 1],
    "gram": lambda x, y, ids: x.T @ y + (x @ y.T).sum() + np.einsum("ni,nj->ij", x, y),
    "table_of_ids": lambda x, y, ids: x[np.stack([ids, ids[::-1]], 1)].sum(1),
    "branch": lambda x, y, ids: x if x.sum() > y.sum() else -y,
    "softmax": lambda x, y, ids: nn.log_softmax(x) * nn.softmax(y, 0) + x.argmax(1)[:, None],
}


@pytest.mark.parametrize("name", WHOLE_ARRAYS)
def test_whole_array_work_matches_numpy(name, rng):
    function = WHOLE_ARRAYS[name]
    for rows in (6, 9):
        args = (
            rng.normal(size=(rows, 3)),
            rng.normal(size=(rows, 3)),
            rng.integers(0, rows, rows - 2),
        )
        np.testing.assert_allclose(gdsl.jit(function)(*args), function(*args), atol=1e-12)
    x, y, ids = args
    if name == "mask":  # a mask may not come from what is being differentiated
        gdsl.check_grad(lambda _, x: function(x, y, ids), None, x)
    else:
        gdsl.check_grad(lambda _, *args: function(*args), None, *args)


def test_sizes_and_floats_select_no_trace(rng, monkeypatch, capsys):
    @gdsl.jit
    def step(graph, x, train, rate, epoch, twice):
        h = layers.graph_sum(
            graph.with_self_loops(), x, graph.with_self_loops().edge_values(x[graph.src, 0], 1)
        )
        return h[train].sum() / len(train) * rate * (2 if twice else 1) + epoch, graph.num_edges

    monkeypatch.setenv("GDSL_LOG", "compile")
    for n in (5, 8, 13):
        graph = gdsl.Graph(rng.integers(0, n, 2 * n), rng.integers(0, n, 2 * n), n)
        args = graph, rng.normal(size=(n, 2)), np.arange(n - 2), n / 10, n, True
        np.testing.assert_allclose(step(*args), step.function(*args))
    assert capsys.readouterr().err.count("tracing step") == 1


def test_edge_values_inside_jit(rng):
    w = rng.normal(size=(5, 2))

    def laid(graph, w):
        both = graph.undirected().with_self_loops()
        return both.edge_values(w, "mean"), both.edge_values(w, 7.0), both.reversed().src

    for ours, plain in zip(gdsl.jit(laid)(GRAPH, w), laid(GRAPH, w)):
        np.testing.assert_allclose(ours, plain)


def test_results_are_never_overwritten_or_shared():
    twice = gdsl.jit(lambda x: {"same": x, "sums": [x + 1, x + 1], "nothing": None})
    x = np.zeros(3, "f4")
    first = twice(x)
    twice(x + 5)
    first["same"] += 9
    first["sums"][0] += 9
    assert (x.tolist(), first["sums"][1].tolist(), first["nothing"]) == ([0] * 3, [1] * 3, None)


def test_plain_side_effects_happen_at_each_call():
    model, calls = nn.Dropout(0.5), []
    model.steps = 0

    @gdsl.jit
    def evaluate(x):
        model.eval()
        model.steps += 1
        calls.append(model.steps)
        return model(x) * calls[-1]

    for expected in (1, 2, 3):
        model.train()
        assert evaluate(np.ones(50, "f4")).tolist() == [expected] * 50
        assert not model.training
    assert calls == [1, 2, 3]


def test_the_star_of_a_matrix_is_not_taken_for_an_elementwise_product():
    with pytest.raises(gdsl.CompileError, match="Write `@`"):
        gdsl.jit(lambda a, b: a * b)(scipy.sparse.csr_matrix(np.eye(2)), np.ones((2, 2)))


def test_a_generator_of_random_numbers_is_refused(rng):
    with pytest.raises(gdsl.CompileError, match="a new result at each call"):
        gdsl.jit(lambda x: x + rng.normal(size=2))(np.ones(2))


def test_a_traced_value_cannot_be_kept_outside():
    losses = []
    with pytest.raises(gdsl.CompileError, match="Return the value instead"):
        gdsl.jit(lambda x: losses.append(x.sum()))(np.ones(2))
    assert losses == []


def test_state_is_held_back_when_a_kernel_finds_a_fault():
    counter, table = nn.Buffer(np.zeros(1, "f4")), np.arange(3, dtype="f4")

    @gdsl.jit
    def step(x):
        counter.value += 1
        return table[x.astype(int)]

    assert step(np.array([2.5], "f4")) == 2
    with pytest.raises(ValueError, match="holds 7"):
        step(np.array([7.5], "f4"))
    assert counter.value == 1


def test_gradient_options():
    def f(a, pair, k):
        return (a * pair[0] * pair[1]["b"]).sum() * k, a + 1

    a, b = np.array([1.0, 2.0]), np.array([3.0, 4.0])
    (value, aux), (da, dpair, dk) = gdsl.value_and_grad(f, (0, 1, 2), has_aux=True)(
        a, (b, {"b": b}), 2.0
    )
    assert (value, aux.tolist(), da.tolist(), dk) == (82, [2, 3], [18, 32], 41)
    assert dpair[0].tolist() == dpair[1]["b"].tolist() == [6, 16]
    assert gdsl.grad(lambda a, b: a.sum(), 1)(a, b).tolist() == [0, 0]


def test_gradients_nest_without_confusion():
    assert gdsl.grad(gdsl.grad(gdsl.grad(lambda x: x**4)))(2.0) == 48
    assert gdsl.grad(lambda x: x * gdsl.grad(lambda y: x + y)(x))(3.0) == 1


def test_a_gradient_inside_a_layer(rng):
    @gdsl.vertex
    def force(v, pos):
        return sum(gdsl.grad(lambda d: np.sin(d @ d))(pos[e.src] - pos[v]) for e in v.in_edges)

    pos = rng.normal(size=(4, 3))
    d = pos[GRAPH.src] - pos[GRAPH.dst]
    expected = np.zeros_like(pos)
    np.add.at(expected, GRAPH.dst, 2 * d * np.cos((d * d).sum(1, keepdims=True)))
    np.testing.assert_allclose(force(GRAPH, pos), expected)
    gdsl.check_grad(force, GRAPH, pos)


@pytest.mark.parametrize(
    ("f", "argnums", "words"),
    [
        (lambda graph, x: x, 1, "gives shape"),
        (lambda graph, x: x.sum(), 0, "`graph` is a graph, which has no gradient"),
        (lambda graph, x: x.sum(), 2, "there are 2 positional arguments"),
    ],
)
def test_gradients_that_do_not_exist(f, argnums, words):
    with pytest.raises(gdsl.Error, match=words):
        gdsl.grad(f, argnums)(GRAPH, np.ones(4))


def test_numpy_itself_is_never_asked_for_what_needs_a_gradient():
    matrix = np.eye(2)
    with pytest.raises(gdsl.CompileError, match="does not compile `cond`"):
        gdsl.jit(lambda: gdsl.grad(lambda m: np.linalg.cond(m))(matrix))()


def test_python_device_keeps_the_float_type_of_the_outer_call():
    scale = gdsl.vertex(lambda v: 1 / (v.in_degree + 2))
    use = gdsl.vertex(lambda v, x, s: x[v] * s[v])
    with gdsl.device("python"):
        result = gdsl.jit(lambda x: use(GRAPH, x, scale(GRAPH)))(np.ones(4))
    assert result.tolist() == [1 / 3, 1 / 5, 1 / 3, 1 / 2]


def with_rules(x_factor, scale_factor):
    @gdsl.vertex
    def layer(v, x, w, scale):
        return scale * sum(w[e] * x[e.src] ** 2 for e in v.in_edges)

    @layer.backward("x")
    def dx(v, grad, x, w, scale):
        return x_factor * 2 * x[v] * scale * sum(w[e] * grad[e.dst] for e in v.out_edges)

    @layer.backward("scale")
    def dscale(v, grad, x, w, scale):
        return scale_factor * grad[v] * sum(w[e] * x[e.src] ** 2 for e in v.in_edges)

    return layer


def test_hand_written_gradients_are_used_and_checked(rng):
    args = rng.normal(size=(4, 2)), rng.normal(size=5), rng.normal(size=2)
    gdsl.check_grad(with_rules(1, 1), GRAPH, *args)
    for factors, name in (((1.01, 1), "x"), ((1, -1), "scale")):
        wrong = with_rules(*factors)
        inlined = gdsl.edge(lambda e, x, w, scale: wrong(e.src, x, w, scale))  # noqa: B023
        for f in (wrong, inlined):
            with pytest.raises(gdsl.Error) as caught:
                gdsl.check_grad(f, GRAPH, *args)
            assert str(caught.value).count("is wrong") == 1 and f"`{name}`" in str(caught.value)


def test_second_derivatives_through_hand_written_gradients(rng):
    layer = with_rules(1, 1)
    first = gdsl.grad(lambda graph, *args: np.sin(layer(graph, *args)).sum(), (1, 2, 3))
    gdsl.check_grad(first, GRAPH, rng.normal(size=(4, 2)), rng.normal(size=5), rng.normal(size=2))


def test_a_rule_that_is_added_later_or_is_misshapen():
    layer = gdsl.vertex(lambda v, x: 2 * x[v])
    gradient, x = gdsl.grad(lambda x: layer(GRAPH, x).sum()), np.ones((4, 2))
    assert (gradient(x) == 2).all()
    layer.backward("x")(lambda v, grad, x: 5 * grad[v])
    assert (gradient(x) == 5).all()
    layer.backward("x")(lambda v, grad, x: np.zeros(3))
    with pytest.raises(gdsl.CompileError, match=r"gives \(3,\), but needs shape \(2,\)"):
        gradient(x)
    with pytest.raises(gdsl.CompileError, match="no argument 'y'"):
        layer.backward("y")


@pytest.mark.parametrize("shape", [(2, 0), (2, 0, 3)])
def test_rows_of_no_ids_pick_nothing(shape):
    x, ids = np.ones((5, 3), np.float32), np.zeros(shape, int)
    assert gdsl.jit(lambda x, ids: x[ids])(x, ids).shape == x[ids].shape
    assert not gdsl.grad(lambda x, ids: x[ids].sum())(x, ids).any()
