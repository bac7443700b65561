"""What is set on a parameter or an optimiser takes effect, or raises."""

import copy
import pickle
import warnings
from pathlib import Path

import numpy as np
import pytest

import gdsl
from gdsl import nn


class Pair(nn.Module):
    def __init__(self):
        self.a, self.b = nn.Parameter(np.zeros(1)), nn.Parameter(np.zeros(1))

    def forward(self):
        return (self.a + 2 * self.b).sum()

    def now(self):
        return [self.a.value[0], self.b.value[0]]


@gdsl.jit
def by_minimize(model, optimizer):
    optimizer.minimize(model())


def by_update(model, optimizer):
    optimizer.update(gdsl.grad(Pair.forward)(model))


@pytest.fixture(params=[by_minimize, by_update], ids=["minimize", "update"])
def step(request):
    return request.param


@pytest.fixture
def model():
    return Pair()


@pytest.fixture
def optimizer(model):
    return nn.SGD(model.parameters(), lr=1.0)


def test_freezing_and_thawing_after_a_step_was_compiled(step, model, optimizer):
    step(model, optimizer)
    model.a.requires_grad = False
    step(model, optimizer)
    assert model.now() == [-1, -4]
    step(model.requires_grad_(False), optimizer)
    assert model.now() == [-1, -4]
    model.a.requires_grad_()
    for twin in copy.deepcopy((model, optimizer)), pickle.loads(pickle.dumps((model, optimizer))):
        step(*twin)
        assert twin[0].now() == [-2, -4]


def test_a_frozen_parameter_keeps_its_moments_and_does_not_decay(step, model):
    optimizer = nn.AdamW(model.parameters(), lr=0.1, weight_decay=0.5)
    step(model, optimizer)
    grads, before = gdsl.grad(Pair.forward)(model), (model.now()[0], optimizer.state_dict())
    model.a.requires_grad = False
    step(model, optimizer)
    optimizer.update(grads)
    changed = {name for name, x in optimizer.state_dict().items() if (x != before[1][name]).any()}
    assert model.now()[0] == before[0] and {name[:7] for name in changed} == {"state.1"}


def test_grad_leaves_out_a_frozen_parameter_unless_it_is_the_argument(model):
    model.a.requires_grad = False
    assert gdsl.grad(Pair.forward)(model) == {"b": 2}
    assert gdsl.grad(lambda a: (3 * a).sum())(model.a) == 3


def test_freezing_for_a_part_of_a_step(model, optimizer):
    @gdsl.jit
    def step():
        model.requires_grad_(False)
        model.b.requires_grad = True
        first = model()
        model.a.requires_grad_(not model.a.requires_grad)
        optimizer.minimize(first + model())
        model.b.requires_grad = False

    for count in 1, 2:
        step()
        assert model.now() == [-count, -4 * count]
        assert model.a.requires_grad and not model.b.requires_grad


def test_data_assigns_and_leaves_the_old_array(step, model, optimizer):
    step(model, optimizer)
    backup, new = model.a.data, np.array([5.0])
    model.a.data = new
    model.b.data *= 2
    step(model, optimizer)
    assert (model.now(), backup, new) == ([4, -6], -1, 5)

    @gdsl.jit
    def shrink():
        model.a.data *= 0.5
        model.b.data = model.a.data + 1

    shrink()
    assert model.now() == [2, 3]
    with pytest.raises(gdsl.Error, match="shape"):
        model.a.data = np.zeros(2)


@pytest.mark.parametrize("wrap", [lambda f: f, gdsl.jit], ids=["direct", "jit"])
@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        ("a", "grad", None),
        ("a", "is_leaf", True),
        ("a", "dtype", "float32"),
        ("a", "device", "cuda"),
        ("a", "requires_grad", "no"),
        ("buffer", "requires_grad", True),
        ("optimizer", "weight_decay", 0.1),
        ("optimizer", "state", None),
    ],
)
def test_a_setting_that_would_be_ignored_raises(wrap, owner, name, value, model, optimizer):
    owners = {"a": model.a, "buffer": nn.Buffer(np.zeros(1)), "optimizer": optimizer}
    with pytest.raises(gdsl.Error, match=f"`{name}`|buffer"):
        wrap(lambda: setattr(owners[owner], name, value))()


def test_other_attributes_stay_settable(model, optimizer):
    model.a.name, optimizer.note = "gain", "warm"
    assert (copy.deepcopy(model).a.name, optimizer.note) == ("gain", "warm")
    assert not hasattr(model.a, "grad")
    with pytest.raises(gdsl.Error, match=r"gdsl\.grad"):
        model.a.grad  # noqa: B018
    with pytest.warns(UserWarning, match="freezes nothing"):
        model.requires_grad = False


def test_groups_can_be_edited_between_steps(step, model, optimizer):
    groups = optimizer.param_groups
    step(model, optimizer)
    groups[0]["params"].remove(model.a)
    step(model, optimizer)
    assert model.now() == [-1, -4]
    groups.append({"params": model.a, "lr": 10.0, "name": "late"})
    step(model, optimizer)
    assert model.now() == [-11, -6]
    groups.reverse()
    groups.pop()
    step(model, optimizer)
    assert model.now() == [-21, -6]
    optimizer.param_groups = [{"params": (p for p in [model.b])}]
    step(model, optimizer)
    optimizer.param_groups.append({"params": [model.a], "lr": 4.0})
    step(model, optimizer)
    assert model.now() == [-25, -10]


def test_moments_follow_their_parameter_as_in_pytorch(torch):
    start = np.arange(1.0, 4).reshape(3, 1)
    ours, theirs = list(map(nn.Parameter, start)), list(map(torch.tensor, start))
    optimizers = nn.Adam(ours[:2], lr=0.1), torch.optim.Adam(theirs[:2], lr=0.1)
    step = gdsl.jit(lambda: optimizers[0].minimize((ours[0] * ours[1] ** 2 * ours[2]).sum()))
    for edit in (
        lambda o, p: None,
        lambda o, p: o.param_groups[0]["params"].reverse(),
        lambda o, p: o.param_groups[0]["params"].pop(),
        lambda o, p: getattr(o, "add_param_group", o.param_groups.append)(  # only PyTorch has it
            {"params": [p[2], p[0]], "betas": (0.5, 0.9)}
        ),
    ):
        edit(optimizers[0], ours), edit(optimizers[1], theirs)
        step()
        for p in theirs:
            p.requires_grad_().grad = None
        (theirs[0] * theirs[1] ** 2 * theirs[2]).backward()
        optimizers[1].step()
        np.testing.assert_allclose([p.value[0] for p in ours], [p.item() for p in theirs])
    optimizers[0].param_groups[1]["name"] = "late"
    state = optimizers[0].state_dict()
    assert [state[f"state.{i}.step"] for i in range(3)] == [4, 1, 3]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda groups, a: groups.append({"params": [a]}), "only once"),
        (lambda groups, a: groups.append([a]), "dict with 'params'"),
        (lambda groups, a: groups[0]["params"].append(a.value), "nn.Parameter"),
        (lambda groups, a: groups[0].update(maximize=True), "no option 'maximize'"),
        (lambda groups, a: groups[0].update(betas=(0.5, 0.9)), "no option 'betas'"),
    ],
)
def test_an_edit_that_cannot_be_honoured_raises(step, edit, message, model, optimizer):
    step(model, optimizer)
    edit(optimizer.param_groups, model.a)
    with pytest.raises(gdsl.Error, match=message):
        step(model, optimizer)
    assert model.now() == [-1, -2]


@pytest.mark.parametrize("wrap", [lambda f: f, gdsl.jit], ids=["direct", "jit"])
def test_lr_warns_when_it_flattens_the_groups(wrap, model):
    def halve(optimizer):
        optimizer.lr *= 0.5

    optimizer = nn.SGD([{"params": model.a}, {"params": model.b}], lr=1.0)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        wrap(halve)(optimizer)
    optimizer.param_groups[1]["lr"] = 0.1
    with pytest.warns(UserWarning, match="different learning rates"):
        wrap(halve)(optimizer)
    assert [group["lr"] for group in optimizer.param_groups] == [0.25, 0.25]


def test_a_rate_may_be_an_array(model):
    optimizer = nn.SGD([{"params": model.a}, {"params": model.b}], lr=np.array(1.0))
    optimizer.lr = np.array(0.5)
    by_minimize(model, optimizer)
    assert model.now() == [-0.5, -1]


def test_settings_hold_through_wrap(torch, model):
    model.a.requires_grad = False
    wrapped = gdsl.torch.wrap(model)

    def trained():
        wrapped.zero_grad()
        wrapped().backward()
        return [name for name, p in wrapped.named_parameters() if p.grad is not None]

    assert trained() == ["b"]
    wrapped.requires_grad_(True)
    assert trained() == ["a", "b"]
    model.b.requires_grad = False
    assert trained() == ["a"]
    model.a.data = source = torch.ones(1)
    assert wrapped().item() == 1 and source.untyped_storage().resizable()
    wrapped.a.detach().add_(1)
    assert model.now() == [2, 0]


def test_a_forward_that_freezes_does_so_at_every_call_through_wrap(torch):
    class Freezing(Pair):
        def forward(self):
            self.a.requires_grad = False
            return super().forward()

    wrapped = gdsl.torch.wrap(Freezing())
    for _ in range(2):
        wrapped().backward()
    assert (wrapped.a.grad, wrapped.b.grad) == (None, 4)


def test_a_frozen_module_needs_no_wrapping(torch):
    layer, x = nn.Linear(2, 1), torch.ones(1, 2, requires_grad=True)
    layer.requires_grad_(False)(x).backward()
    np.testing.assert_allclose(x.grad, layer.weight.value.T)
    with pytest.raises(gdsl.Error, match="wrap"):
        layer.requires_grad_(True)(x)


def test_a_pickle_of_the_first_release_goes_on_training():
    """It holds a model and its Adam after two steps, and the weights after a third."""
    stored = Path(__file__).with_name("trainee_release_1.pickle").read_bytes()
    model, optimizer, x, expected = pickle.loads(stored)
    step = gdsl.jit(lambda x: optimizer.minimize(np.sin(model(x)).sum()))
    step(x)
    for name, array in model.state_dict().items():
        np.testing.assert_allclose(array, expected[name])
    extra = nn.Parameter(np.zeros(1))
    optimizer.param_groups.append({"params": extra})
    with pytest.raises(gdsl.Error, match="no default for 'lr'"):  # its groups' rates differ
        optimizer.state_dict()
    optimizer.param_groups[2]["lr"] = 0.1
    optimizer.state_dict()
    assert optimizer.param_groups[2]["eps"] == 1e-8
