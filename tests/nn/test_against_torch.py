"""Activations, losses, dense modules and optimisers beside PyTorch's."""

import numpy as np
import pytest

import gdsl
from gdsl import nn


def close(ours, theirs):
    theirs = theirs.detach().numpy()
    np.testing.assert_allclose(ours, theirs, rtol=1e-7, atol=1e-10, equal_nan=False)


def compare(torch, ours, theirs, x, *rest):
    """Called directly and compiled, with the gradient for `x`."""
    tensor = torch.tensor(x, requires_grad=True)
    expected = theirs(tensor, *map(torch.tensor, rest))
    expected.sin().sum().backward()

    def loss(x, *rest):
        out = ours(x, *rest)
        return np.sin(out).sum(), out

    (_, out), grad = gdsl.value_and_grad(loss, has_aux=True)(x, *rest)
    close(ours(x, *rest), expected)
    close(out, expected)
    close(grad, tensor.grad)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, ()) for name in "relu gelu silu sigmoid tanh softplus".split()),
        ("leaky_relu", (0.3,)),
        ("elu", (0.7,)),
        ("softmax", (-1,)),
        ("softmax", (0,)),
        ("log_softmax", (-1,)),
    ],
)
def test_activations(name, options, torch, rng):
    x = rng.normal(size=(6, 5))
    x[0, :3] = -800, 0, 800
    ours, theirs = getattr(nn, name), getattr(torch.nn.functional, name)
    compare(torch, lambda x: ours(x, *options), lambda x: theirs(x, *options), x)


@pytest.mark.parametrize(
    ("module", "function"),
    [
        (nn.ReLU(), nn.relu),
        (nn.LeakyReLU(0.3), lambda x: nn.leaky_relu(x, 0.3)),
        (nn.ELU(alpha=2.0), lambda x: nn.elu(x, 2.0)),
        (nn.GELU(), nn.gelu),
        (nn.SiLU(), nn.silu),
        (nn.Sigmoid(), nn.sigmoid),
        (nn.Tanh(), nn.tanh),
        (nn.Softplus(), nn.softplus),
        (nn.Softmax(axis=0), lambda x: nn.softmax(x, 0)),
    ],
)
def test_an_activation_module_is_its_function(module, function, x):
    np.testing.assert_array_equal(module(x), function(x))


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(
    "name", ["cross_entropy", "binary_cross_entropy", "binary_cross_entropy_with_logits"]
)
@pytest.mark.parametrize("weighted", [False, True])
def test_cross_entropies(name, reduction, weighted, torch, rng):
    x = rng.random((7, 3)) if name == "binary_cross_entropy" else rng.normal(size=(7, 3)) * 30
    target = rng.integers(0, 3, 7) if name == "cross_entropy" else rng.random((7, 3))
    names = ["weight", "pos_weight"][: weighted * (1 + name.endswith("logits"))]

    def loss_of(library):
        function = getattr(library, name)
        return lambda x, y, *w: function(x, y, reduction=reduction, **dict(zip(names, w)))

    weights = [rng.uniform(0.5, 2, 3) for _ in names]
    compare(torch, loss_of(nn), loss_of(torch.nn.functional), x, target, *weights)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_mse(reduction, torch, rng):
    def loss_of(library):
        return lambda x, y: library.mse_loss(x, y, reduction=reduction)

    compare(torch, loss_of(nn), loss_of(torch.nn.functional), *rng.normal(size=(2, 7, 3)))


def test_certain_probabilities_have_finite_losses_and_gradients():
    p, target = np.float32([0, 1, 0, 1]), np.float32([0, 1, 1, 0])
    losses = nn.binary_cross_entropy(p, target, reduction="none")
    np.testing.assert_array_equal(losses, [0, 0, 100, 100])
    assert np.isfinite(gdsl.grad(nn.binary_cross_entropy)(p, target)).all()


def randomised(torch, ours, theirs):
    theirs, arrays = theirs.double(), {}
    for name, parameter in theirs.named_parameters():
        torch.nn.init.normal_(parameter)
        array = parameter.detach().numpy()
        arrays[name] = array if isinstance(ours, nn.Embedding) else array.T
    ours.astype(np.float64).load_state_dict(ours.state_dict() | arrays)
    return ours, theirs


def compare_modules(torch, ours, theirs, *inputs):
    theirs.zero_grad()
    expected = theirs(*map(torch.tensor, inputs))
    expected.sin().sum().backward()

    def loss(module, *inputs):
        out = module(*inputs)
        return np.sin(out).sum(), out

    (_, out), grads = gdsl.value_and_grad(loss, has_aux=True)(ours, *inputs)
    close(out, expected)
    assert grads.keys() == dict(theirs.named_parameters()).keys()
    for name, parameter in theirs.named_parameters():
        close(grads[name] if isinstance(ours, nn.Embedding) else grads[name].T, parameter.grad)


@pytest.mark.parametrize(
    ("name", "args", "widths"),
    [
        ("Linear", (4, 3), [4]),
        ("LayerNorm", (4, 1e-3), [4]),
        ("GRUCell", (4, 3), [4, 3]),
        ("GRUCell", (4, 3, False), [4]),
    ],
)
def test_dense_modules(name, args, widths, torch, rng):
    ours, theirs = randomised(torch, getattr(nn, name)(*args), getattr(torch.nn, name)(*args))
    inputs = [rng.normal(size=(7, width)) for width in widths]
    compare_modules(torch, ours, theirs, *inputs)
    compare(torch, ours, theirs, *inputs)


@pytest.mark.parametrize(("padding", "shape"), [(None, (9,)), (-2, (9,)), (None, (9, 2))])
def test_embedding(padding, shape, torch, rng):
    ours, theirs = nn.Embedding(4, 3, padding), torch.nn.Embedding(4, 3, padding)
    np.testing.assert_array_equal(ours.weight == 0, theirs.weight == 0)
    ids = rng.integers(0, 4, shape)
    compare_modules(torch, *randomised(torch, ours, theirs), ids)
    close(ours(ids), theirs(torch.tensor(ids)))


@pytest.mark.parametrize(
    "options", [{}, {"momentum": None, "affine": False}, {"track_running_stats": False}]
)
def test_batch_norm(options, torch, rng):
    pair = nn.BatchNorm(4, **options), torch.nn.BatchNorm1d(4, **options)
    ours, theirs = randomised(torch, *pair)
    for rows, call in [(7, ours), (9, gdsl.jit(ours)), (5, gdsl.jit(ours))]:
        x = rng.normal(3, 2, (rows, 4))
        close(call(x), theirs(torch.tensor(x)))
    if ours.parameters():
        compare_modules(torch, ours, theirs, x)
    assert ours.state_dict().keys() == theirs.state_dict().keys()
    for name, array in ours.state_dict().items():
        close(array, theirs.state_dict()[name])
    compare(torch, ours.eval(), theirs.eval(), x)
    compare(torch, ours.train(), theirs.train(), x)


@pytest.mark.parametrize("batched", [False, True])
def test_layer_norm_over_graphs(batched, torch, rng):
    pyg = pytest.importorskip("torch_geometric.nn", reason="PyG is the reference: install `peers`")
    ours, theirs = randomised(torch, nn.LayerNorm(4, mode="graph"), pyg.LayerNorm(4))
    batch = gdsl.batch([gdsl.Graph([], [], n) for n in (3, 0, 4)]) if batched else None
    ids = torch.tensor(batch.graph_ids) if batched else None
    compare(torch, lambda x: ours(x, batch), lambda x: theirs(x, ids), rng.normal(size=(7, 4)))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {}),
        ("SGD", {"momentum": 0.9, "weight_decay": 0.1}),
        ("SGD", {"momentum": 0.5, "nesterov": True}),
        ("Adam", {}),
        ("Adam", {"betas": (0.0, 0.9), "eps": 1e-3, "weight_decay": 0.1}),
        ("AdamW", {}),
    ],
)
@pytest.mark.parametrize("form", ["minimize", "update", "update in jit"])
def test_optimisers(name, options, form, torch, rng):
    """Two groups, a change of learning rate, and in the long form, clipping."""
    ours, theirs = randomised(torch, nn.Linear(4, 3), torch.nn.Linear(4, 3))
    optimizer, reference = (
        getattr(library, name)(
            [{"params": [model.weight]}, {"params": [model.bias], "lr": 0.3}], lr=0.05, **options
        )
        for library, model in [(nn, ours), (torch.optim, theirs)]
    )

    def loss(model, x):
        return (model(x) ** 2).mean()

    def long_form(x):
        optimizer.update(nn.clip_by_norm(gdsl.grad(loss)(ours, x), 4.0))

    steps = {
        "minimize": gdsl.jit(lambda x: optimizer.minimize(loss(ours, x))),
        "update": long_form,
        "update in jit": gdsl.jit(long_form),
    }
    for scale in (3, 0.1, 3, 1, 0.1):
        x = rng.normal(size=(7, 4)) * scale
        steps[form](x)
        reference.zero_grad()
        loss(theirs, torch.tensor(x)).backward()
        if form != "minimize":
            torch.nn.utils.clip_grad_norm_(theirs.parameters(), 4.0)
        reference.step()
        optimizer.param_groups[0]["lr"] *= 0.7
        reference.param_groups[0]["lr"] *= 0.7
    close(ours.weight.value.T, theirs.weight)
    close(ours.bias.value, theirs.bias)
