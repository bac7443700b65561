"""No gradient passes `stop_gradient`, or a value that a step writes to its state."""

import copy

import numpy as np
import pytest

import gdsl
from gdsl import nn

EDGES = np.array([[0, 1, 2, 2, 3, 0], [1, 2, 0, 2, 1, 1]])
GRAPH = gdsl.Graph(*EDGES, 5)
X = np.random.default_rng(0).normal(size=(5, 3))


@pytest.fixture(params=["cpu", "python"])
def device(request):
    with gdsl.device(request.param):
        yield


def scalars(*values):
    return [nn.Parameter(np.array([float(value)])) for value in values]


def values(*states):
    return pytest.approx([state.value[0] for state in states])


def test_a_second_optimiser_does_not_differentiate_the_first_ones_update(device):
    a, b = scalars(1, 2)
    first, second = nn.SGD([a], lr=0.1), nn.SGD([b], lr=0.1)

    @gdsl.jit
    def step():
        first.minimize((a * b).sum())
        second.minimize((a * b).sum())

    step()
    assert values(a, b) == [0.8, 1.92]


@pytest.mark.parametrize("make", [lambda p: nn.SGD(p, 0.1, 0.9), lambda p: nn.Adam(p, 0.1)])
def test_updates_in_one_step_equal_separate_steps(make, device):
    def turn(optimizer, a, b):
        optimizer.minimize(np.sin(a * b).sum())

    def turns(a, b, optimizers):
        for optimizer in optimizers:
            turn(optimizer, a, b)

    a, b = scalars(1, 2)
    of_a = make([a])
    together = a, b, [of_a, make([b]), of_a, make([a, b])]
    apart = copy.deepcopy(together)
    gdsl.jit(turns)(*together)
    for optimizer in apart[2]:
        gdsl.jit(turn)(optimizer, *apart[:2])
    assert values(a, b) == [p.value[0] for p in apart[:2]]


def test_a_buffer_and_a_copied_parameter_are_leaves(device):
    (online, target), memory = scalars(3, 0), nn.Buffer(np.zeros(1))
    optimizer = nn.SGD([online, target], lr=0.1)

    @gdsl.jit
    def step():
        memory.value = online * online
        target.value = online.value
        optimizer.minimize((memory * online + 2 * target).sum())

    step()
    assert values(online, target) == [3 - 0.9, 3 - 0.2]


def test_equal_values_written_to_two_parameters_stay_apart(device):
    a, b = scalars(0, 0)
    optimizer = nn.SGD([a, b], lr=1.0)

    @gdsl.jit
    def step(x):
        a.value = b.value = x
        optimizer.minimize((a + 3 * b).sum())

    step(np.ones(1))
    assert values(a, b) == [0, -2]


@pytest.mark.parametrize(("choice", "expected"), [(1.0, 2 - 0.1), (-1.0, 2 - 0.1 * 4)])
def test_an_update_in_a_branch_that_is_not_taken_cuts_nothing(choice, expected):
    (a,) = scalars(2)
    optimizer = nn.SGD([a], lr=0.1)

    @gdsl.jit
    def step(choice):
        early = a * 1
        if choice.sum() > 0:
            optimizer.minimize(a.sum())
        else:
            optimizer.minimize((early * a).sum())

    step(np.array([choice]))
    assert values(a) == [expected]


def test_a_loss_from_before_any_update_is_refused():
    (a,) = scalars(2)
    optimizer = nn.SGD([a], lr=0.1)

    @gdsl.jit
    def step():
        optimizer.minimize(a.sum())
        loss = (a * a).sum()
        optimizer.minimize(loss)
        optimizer.minimize(loss)

    with pytest.raises(gdsl.Error, match="before the parameters were last updated"):
        step()


def test_a_loss_that_reaches_a_parameter_only_through_state_is_refused():
    (a,), memory = scalars(2), nn.Buffer(np.zeros(1))
    optimizer = nn.SGD([a], lr=0.1)

    @gdsl.jit
    def step():
        memory.value = 2 * a
        optimizer.minimize(memory.sum())

    with pytest.raises(gdsl.Error, match=r"(?s)does not depend.*written to a state"):
        step()


class Rewriting(nn.Module):
    """It limits its weight and keeps a running mean, and uses both before and after."""

    def __init__(self):
        self.weight, self.mean = nn.Parameter(np.array([0.5, 2, -3])), nn.Buffer(np.zeros(3))

    def forward(self, x):
        early = x * self.weight
        self.weight.data = np.clip(self.weight.data, -1, 1)
        self.mean.value = 0.5 * self.mean + 0.5 * early.mean(0)
        return np.sin(early + x * self.weight * self.mean)


def rewriting_in_torch(torch):
    x, weight = (torch.tensor(a, requires_grad=True) for a in (X, np.array([0.5, 2, -3])))
    early, limited = x * weight, weight + (weight.clamp(-1, 1) - weight).detach()
    return torch.sin(early + x * limited * 0.5 * early.mean(0).detach()), x, weight


def test_grad_adds_up_the_uses_of_a_parameter_that_is_rewritten(torch, device):
    out, *inputs = rewriting_in_torch(torch)
    of_x, of_model = gdsl.grad(lambda x, model: model(x).sum(), (0, 1))(X, Rewriting())
    for ours, theirs in zip((of_x, of_model["weight"]), torch.autograd.grad(out.sum(), inputs)):
        np.testing.assert_allclose(ours, theirs)


def test_state_is_a_barrier_through_wrap(torch, device):
    def derivatives(out, *inputs):
        first = torch.autograd.grad(out.sum(), inputs, create_graph=True)
        return out, first, torch.autograd.grad(first[0].square().sum(), inputs)

    wrapped, x = gdsl.torch.wrap(Rewriting()), torch.tensor(X, requires_grad=True)
    found = derivatives(wrapped(x), x, wrapped.weight)
    torch.testing.assert_close(found, derivatives(*rewriting_in_torch(torch)))
    assert wrapped.weight.tolist() == [0.5, 1, -1]


@gdsl.vertex
def by_function(v, x):
    return x[v] * sum(gdsl.stop_gradient(x[e.src]) for e in v.in_edges)


@gdsl.vertex
def by_method(v, x):
    return x[v] * sum(x[e.src].detach() for e in v.in_edges)


@gdsl.vertex
def of_a_list(v, x):
    return x[v] * sum(gdsl.stop_gradient([x[e.src] for e in v.in_edges]))


@gdsl.vertex
def of_an_array_over_edges(v, x):
    return x[v] * np.stack([x[e.src] for e in v.in_edges]).detach().sum(0)


@gdsl.edge
def source(e, x):
    return x[e.src].detach()


@gdsl.vertex
def of_edge_values(v, x, w):
    return x[v] * sum(w[e] for e in v.in_edges)


@gdsl.jit
def on_edges(graph, x):
    return of_edge_values(graph, x, source(graph, x))


FORMS = [by_function, by_method, of_a_list, of_an_array_over_edges, on_edges]


@pytest.mark.parametrize("f", FORMS, ids=lambda f: f.__name__)
def test_detaching_keeps_the_value_and_drops_the_gradient(f, device, torch):
    near = np.zeros_like(X)
    np.add.at(near, EDGES[1], X[EDGES[0]])
    np.testing.assert_allclose(f(GRAPH, X), X * near)
    np.testing.assert_allclose(gdsl.grad(lambda x: f(GRAPH, x).sum())(X), near)
    x = torch.tensor(X, requires_grad=True)
    np.testing.assert_allclose(torch.autograd.grad(f(GRAPH, x).sum(), x)[0], near)
    np.testing.assert_allclose(f(GRAPH, x.detach()), X * near)


def test_a_module_that_detaches_can_be_called_directly(device):
    class Model(nn.Module):
        def __init__(self):
            self.sum = nn.GraphSum(normalize=False)

        def forward(self, graph, x):
            return x * self.cut(self.sum(graph, x))

        def cut(self, x):
            return x.detach()

    np.testing.assert_allclose(Model()(GRAPH, X), by_function(GRAPH, X))
    with pytest.raises(gdsl.Error, match="stop_gradient"):
        nn.Sequential(lambda x: x.detach())(X)


def test_stop_gradient_outside_a_trace_and_on_containers(torch):
    (a,), x = scalars(2), torch.ones(2, requires_grad=True)
    assert gdsl.stop_gradient(X) is X and not gdsl.stop_gradient(x).requires_grad
    assert gdsl.stop_gradient({"a": (a, 1.5)}) == {"a": (2, 1.5)}
    with pytest.raises(ValueError, match="read-only"):
        a.detach()[0] = 1
    with pytest.raises(gdsl.Error, match="requires_grad_"):
        gdsl.stop_gradient(nn.Linear(1, 1))

    def loss(x):
        held = gdsl.stop_gradient({"pair": (x, 2 * x)})
        return (x * held["pair"][1]).sum()

    np.testing.assert_allclose(gdsl.grad(loss)(X), 2 * X)
    assert not gdsl.grad(lambda x: gdsl.grad(loss)(x).sum())(X).any()


def test_what_is_only_detached_gets_no_gradient_and_so_no_decay(torch):
    a, b, c = scalars(1, 2, 3)
    optimizer = nn.AdamW([a, b, c], lr=0.1, weight_decay=0.5)
    gdsl.jit(lambda: optimizer.minimize((a * b.detach() * c.data).sum()))()
    assert values(a, b, c) == [0.85, 2, 3]
    x, y = (torch.ones(2, requires_grad=True) for _ in range(2))
    gdsl.jit(lambda x, y: x * y.detach())(x, y).sum().backward()
    assert x.grad.tolist() == [1, 1] and y.grad is None


@pytest.mark.parametrize(
    "copied",
    [
        lambda model: model.state_dict()["weight"],
        lambda model: copy.deepcopy(model.weight),
        lambda model: copy.deepcopy(model.parameters())[0],
        lambda model: copy.deepcopy(model.named_parameters())["weight"],
    ],
)
def test_a_copy_of_a_parameter_has_no_gradient(copied, device):
    model = nn.Linear(1, 1, bias=False)
    model.weight.value = [[1.0]]
    optimizer = nn.SGD(model.parameters(), lr=0.5)
    step = gdsl.jit(lambda: optimizer.minimize((model.weight * copied(model)).sum()))
    step(), step()
    assert model.weight.value.item() == 0.25
