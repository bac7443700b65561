"""Each layer beside PyG's, with the same weights: outputs, and gradients of every float array."""

import numpy as np
import pytest
import scipy.sparse
from nn.cases import CASES, EDGES, SOURCES, build, graph_for, inputs_for

import gdsl

REASON = "PyG is the reference: install the `peers` extra"
torch = pytest.importorskip("torch", reason=REASON)
pyg = pytest.importorskip("torch_geometric.nn", reason=REASON)


def build_pyg(case):
    return build(case, pyg, torch.nn, torch.tensor)


def their_name(name):
    name = name.replace("layers.", "")
    return f"aggr_module.{name}" if name.startswith("avg_deg") else name


def in_our_layout(name, tensor, shape):
    array = tensor.detach().numpy()
    is_dense = name.endswith((".weight", "weight_ih", "weight_hh"))
    return (array.T if is_dense else array).reshape(shape)


def twins(case):
    torch.manual_seed(0)
    ours, theirs = build(case).astype(np.float64), build_pyg(case).double()
    with torch.no_grad():
        for parameter in theirs.parameters():
            parameter += torch.rand_like(parameter) * 0.2  # no bias stays zero
    state = theirs.state_dict()
    ours.load_state_dict(
        {
            name: in_our_layout(name, state[their_name(name)], array.shape)
            for name, array in ours.state_dict().items()
        }
    )
    return ours, theirs


def as_torch(value):
    if isinstance(value, tuple):
        return tuple(map(as_torch, value))
    if not isinstance(value, np.ndarray):
        return value
    return torch.tensor(value, requires_grad=value.dtype.kind == "f")


def call_pyg(case, layer, graph, inputs, **keywords):
    inputs, first = list(inputs), 2 if case.layer == "GCN2Conv" else 1
    if case.inputs == "sources":
        keywords["size"] = graph.num_nodes
    edge_index = torch.tensor(np.stack([graph.src, graph.dst]))
    return layer(*inputs[:first], edge_index, *inputs[first:], **keywords)


def leaves(values):
    return [leaf for value in values for leaf in (value if isinstance(value, tuple) else [value])]


def close(ours, theirs, what=""):
    np.testing.assert_allclose(ours, theirs, rtol=1e-6, atol=1e-8, err_msg=what, equal_nan=False)


def loss_and_output(layer, arrays, graph, inputs, probe):
    fresh = iter(arrays)

    def placed(value):
        if isinstance(value, tuple):
            return tuple(placed(part) for part in value)
        return next(fresh) if isinstance(value, str) else value

    out = layer(graph, *[placed(value) for value in inputs])
    return (out * probe).sum(), out


def is_float_array(value):
    return isinstance(value, np.ndarray) and value.dtype.kind == "f"


def with_gaps(value):
    if isinstance(value, tuple):
        return tuple(map(with_gaps, value))
    return "gap" if is_float_array(value) else value


@pytest.mark.parametrize("name", CASES)
def test_output_and_gradients(name, rng):
    case = CASES[name]
    (ours, theirs), graph, inputs = twins(case), graph_for(case, rng), inputs_for(case, rng)
    tensors = [as_torch(value) for value in inputs]
    expected = call_pyg(case, theirs, graph, tensors)
    probe = rng.normal(size=expected.shape)
    (expected * torch.tensor(probe)).sum().backward()

    arrays = tuple(filter(is_float_array, leaves(inputs)))
    (_, out), (by_name, by_place) = gdsl.value_and_grad(loss_and_output, (0, 1), has_aux=True)(
        ours, arrays, graph, with_gaps(tuple(inputs)), probe
    )

    close(out, expected.detach().numpy())
    wanted = {key: 0 * p if p.grad is None else p.grad for key, p in theirs.named_parameters()}
    # PyG holds a skip connection's weights even when `root_weight=False`.
    assert all(not wanted[key].any() for key in wanted.keys() - map(their_name, by_name))
    for key, grad in by_name.items():
        close(grad, in_our_layout(key, wanted[their_name(key)], grad.shape), key)
    floats = [t for t in leaves(tensors) if getattr(t, "requires_grad", False)]
    for place, (grad, tensor) in enumerate(zip(by_place, floats, strict=True)):
        close(grad, tensor.grad.numpy(), f"input {place}")


@pytest.mark.parametrize("name", CASES)
def test_the_literal_run(name, rng):
    case = CASES[name]
    (ours, theirs), graph, inputs = twins(case), graph_for(case, rng), inputs_for(case, rng)
    with gdsl.device("python"):
        out = ours(graph, *inputs)
    close(out, call_pyg(case, theirs, graph, map(as_torch, inputs)).detach().numpy())


@pytest.mark.parametrize("name", ["gcn", "sgc", "sage", "gat", "transformer", "resgated"])
def test_sparse_float32_features(name, rng):
    case = CASES[name]
    (ours, theirs), graph = twins(case), graph_for(case, rng)
    x = rng.normal(size=(SOURCES, 4)) * (rng.random((SOURCES, 4)) < 0.5)
    out = ours.astype(np.float32)(graph, scipy.sparse.csr_array(x.astype(np.float32)))
    assert out.dtype == np.float32
    expected = call_pyg(case, theirs, graph, [as_torch(x)]).detach().numpy()
    np.testing.assert_allclose(out, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", ["gat", "gatv2", "transformer"])
def test_attention_weights(name, rng):
    case = CASES[name]._replace(loops=False)
    (ours, theirs), graph, (x,) = twins(case), graph_for(case, rng), inputs_for(case, rng)
    out, (ends, alpha) = ours(graph, x, return_attention_weights=True)
    expected, (edge_index, weights) = call_pyg(
        case, theirs, graph, [as_torch(x)], return_attention_weights=True
    )
    np.testing.assert_array_equal(ends, edge_index.numpy())
    close(alpha, weights.detach().numpy())
    close(out, expected.detach().numpy())


def test_improved_gcn_without_weights_is_as_with_weights_of_one(rng):
    case = CASES["gcn weighted"]
    (ours, theirs), graph, (x, _) = twins(case), graph_for(case, rng), inputs_for(case, rng)
    expected = call_pyg(case, theirs, graph, as_torch((x, np.ones(EDGES))))
    close(ours(graph, x), expected.detach().numpy())


@pytest.mark.parametrize(
    "name",
    "gcn,sgc,gcn2 unshared,cheb,sage sum,gat edges,gatv2,transformer edges,resgated,ggnn,"
    "rgcn,gmm,pna".split(","),
)
def test_initial_weights_have_pygs_spread(name):
    case = CASES[name]
    case = case._replace(args=tuple(40 if str(a) in "345" else a for a in case.args))
    gdsl.seed(0)
    torch.manual_seed(0)
    draws = [(build(case), build_pyg(case)) for _ in range(5)]
    for key in draws[0][0].state_dict():
        ours = np.stack([layer.state_dict()[key] for layer, _ in draws])
        theirs = np.stack([layer.state_dict()[their_name(key)].numpy() for _, layer in draws])
        np.testing.assert_allclose(abs(ours).max(), abs(theirs).max(), rtol=0.06, err_msg=key)
