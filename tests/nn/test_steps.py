"""Training steps: what they change, and when they are traced again."""

import copy
import pickle

import numpy as np
import pytest

import gdsl
from gdsl import nn


class Net(nn.Module):
    def __init__(self):
        self.first, self.norm, self.second = nn.GCNConv(4, 8), nn.BatchNorm(8), nn.GCNConv(8, 3)

    def forward(self, graph, x):
        h = nn.relu(self.norm(self.first(graph, x)))
        return self.second(graph, nn.dropout(h, 0.1, self.training))


@gdsl.jit
def step(model, optimizer, graph, x, y):
    loss = nn.cross_entropy(model(graph, x), y)
    optimizer.minimize(loss)
    return loss


def loss_of(model, graph, x, y):
    return nn.cross_entropy(model(graph, x), y)


def trainee():
    model = Net()
    return model, nn.Adam(model.parameters(), lr=0.05)


@pytest.fixture
def data(graph, x):
    return graph, x, nn.GraphSum()(graph, x)[:, :3].argmax(1)


def same_state(first, second):
    return all(np.array_equal(first[name], second[name]) for name in first)


def test_a_model_learns(data):
    model, optimizer = trainee()
    losses = [step(model, optimizer, *data) for _ in range(100)]
    assert losses[-1] < losses[0] / 3
    assert model.norm.num_batches_tracked == 100


def test_minimize_is_the_long_form(data):
    short, long = pickle.loads(pickle.dumps(pair := trainee())), pair
    gdsl.seed(1)
    losses = [step(*short, *data) for _ in range(3)]
    gdsl.seed(1)
    for expected in losses:
        loss, grads = gdsl.value_and_grad(loss_of)(long[0], *data)
        long[1].update(grads)
        assert loss == pytest.approx(expected, rel=1e-4)
    np.testing.assert_allclose(short[0].second.lin.weight, long[0].second.lin.weight, atol=1e-5)


def test_minimize_outside_jit_says_what_to_write(data):
    model, optimizer = trainee()
    with pytest.raises(gdsl.Error, match=r"(?s)only inside.*gdsl.jit.*optimizer.update"):
        optimizer.minimize(loss_of(model, *data))


def test_minimize_with_another_models_optimiser_is_refused(data):
    with pytest.raises(gdsl.Error, match="does not depend on any"):
        step(Net(), trainee()[1], *data)


def test_an_optimiser_changes_only_its_own_parameters(data):
    model = Net()
    before = model.state_dict()
    nn.SGD(model.second.parameters(), lr=0.1).update(gdsl.grad(loss_of)(model, *data))
    changed = {n for n, p in model.named_parameters().items() if (p.value != before[n]).any()}
    assert changed == {"second.lin.weight", "second.bias"}


def test_a_new_rate_model_or_graph_is_not_traced_again(data, compile_log, rng):
    @gdsl.jit
    def own_step(model, optimizer, graph, x, y):
        return step(model, optimizer, graph, x, y)

    model, optimizer = trainee()
    own_step(model, optimizer, *data)
    assert "own_step" in compile_log()

    optimizer.lr, before = 0.0, model.first.state_dict()
    own_step(model, optimizer, *data)
    other, other_optimizer = trainee()
    start = other.first.state_dict()
    graph = gdsl.Graph(*rng.integers(0, 7, (2, 11)), 7)
    own_step(other, other_optimizer, graph, data[1][:7], data[2][:7])

    assert compile_log() == ""
    assert same_state(model.first.state_dict(), before)
    assert not same_state(other.first.state_dict(), start)


def test_eval_stops_dropout_and_running_statistics(graph, x):
    model = Net()
    forward = gdsl.jit(model)
    assert not np.array_equal(forward(graph, x), forward(graph, x))
    assert model.eval() is model and not model.norm.training
    before = model.state_dict()
    np.testing.assert_allclose(forward(graph, x), model(graph, x), atol=1e-6)
    assert same_state(model.state_dict(), before)
    model.train()
    forward(graph, x)
    assert model.norm.num_batches_tracked == 3


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_model_and_optimiser_carries_on_alone(duplicate, data):
    original = trainee()
    step(*original, *data)
    twin, before = duplicate(original), original[0].state_dict()
    gdsl.seed(1)
    step(*twin, *data)
    assert same_state(original[0].state_dict(), before)
    gdsl.seed(1)
    step(*original, *data)
    assert same_state(original[0].state_dict(), twin[0].state_dict())


@pytest.mark.parametrize("label", [3, -1, 2**32 + 1])
def test_a_step_that_fails_changes_nothing(label, data):
    """Not the weights, the statistics, the optimiser's moments or the next dropout mask."""
    graph, x, y = data
    hurt, spared = copy.deepcopy(pair := trainee()), pair
    gdsl.seed(1)
    with pytest.raises(gdsl.Error, match=rf"{label}.*3 classes") as caught:
        step(*hurt, graph, x, np.where(np.arange(len(y)) == 5, label, y))
    assert isinstance(caught.value, ValueError)
    step(*hurt, *data)
    gdsl.seed(1)
    step(*spared, *data)
    assert same_state(hurt[0].state_dict(), spared[0].state_dict())


def test_only_the_labels_that_the_loss_reads_are_checked(x):
    y, train = np.r_[np.arange(4), np.full(16, -1)], np.arange(4)
    loss = gdsl.jit(lambda x, y, train: nn.cross_entropy(x[train], y[train]))
    assert loss(x, y, train) == pytest.approx(nn.cross_entropy(x[:4], y[:4]))
    with pytest.raises(gdsl.Error, match="-1"):
        loss(x, y, train + 1)


@pytest.mark.parametrize("wrap", [lambda f: f, gdsl.jit], ids=["direct", "jit"])
@pytest.mark.parametrize(
    ("loss", "target", "options", "message"),
    [
        (nn.cross_entropy, np.full(20, 4), {}, "4 classes"),
        (nn.cross_entropy, np.zeros(20, "float32"), {}, "must hold integers"),
        (nn.cross_entropy, np.zeros(19, int), {}, "19"),
        (nn.cross_entropy, np.zeros(20, int), {"weight": [1.0, 2.0]}, "`weight`"),
        (nn.cross_entropy, np.zeros(20, int), {"reduction": "average"}, "`reduction`"),
        (nn.mse_loss, np.zeros((20, 1), "float32"), {}, "`target`"),
        (nn.binary_cross_entropy, np.zeros(20, "float32"), {}, "`target`"),
    ],
)
def test_bad_targets(wrap, loss, target, options, message, x):
    with pytest.raises(gdsl.Error, match=message):
        wrap(loss)(x, target, **options)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda p: nn.Adam([]), "at least one"),
        (lambda p: nn.Adam(p + p), "only once"),
        (lambda p: nn.Adam([np.zeros(3)]), "nn.Parameter"),
        (lambda p: nn.Adam(p, lr=-1), "`lr`"),
        (lambda p: nn.Adam(p, betas=(0.9, 1)), "`betas`"),
        (lambda p: nn.SGD([{"params": p, "rate": 1}]), "rate"),
        (lambda p: nn.SGD(p).update({"other": np.zeros(3, "float32")}), "other"),
        (lambda p: nn.SGD(p).update({"bias": np.zeros(5, "float32")}), r"\(5,\)"),
    ],
)
def test_bad_optimiser_arguments(make, message):
    model = nn.Linear(2, 3)
    with pytest.raises(gdsl.Error, match=message):
        make(model.parameters())


class GCNII(nn.Module):
    def __init__(self, depth):
        self.first, self.last = nn.Linear(4, 16), nn.Linear(16, 3)
        self.convs = [nn.GCN2Conv(16, 0.1, 0.5, layer + 1) for layer in range(depth)]

    def forward(self, graph, x):
        h = start = nn.relu(self.first(x))
        for conv in self.convs:
            h = nn.relu(conv(graph, nn.dropout(h, 0.6, self.training), start))
        return self.last(h)


def test_64_layers_compile_no_more_kernels_than_4(data):
    def distinct_kernels(depth):
        model = GCNII(depth)
        plan = gdsl.explain(step, model, nn.Adam(model.parameters()), *data)
        return {kernel.source for kernel in plan.kernels}

    assert len(distinct_kernels(64)) <= len(distinct_kernels(4))
