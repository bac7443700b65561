"""One vertex function over several relations, and `HGTConv` against PyG's."""

import numpy as np
import pytest
from compiler import oracle

import gdsl
from gdsl import nn

WROTE, CITES = ("author", "wrote", "paper"), ("paper", "cites", "paper")
ABOUT = "paper", "on", "topic"
COUNTS = {"author": 7, "paper": 12, "topic": 4}


def typed_graphs(rng, relations=(WROTE, CITES, ABOUT), edges=14):
    graphs = {}
    for relation in relations:
        counts = COUNTS[relation[0]], COUNTS[relation[2]]
        ends = rng.integers(0, counts[0], edges), rng.integers(0, counts[1] - 1, edges)
        graphs[relation] = gdsl.Graph(*ends, counts[0] if relation[0] == relation[2] else counts)
    return graphs


@gdsl.vertex
def attend(v, x, scores):
    edges = [(r, e) for r in scores for e in v.in_edges_of(r)]
    alpha = gdsl.softmax(scores[r][e] for r, e in edges)
    return sum(a * x[r[0]][e.src] for a, (r, e) in zip(alpha, edges))


@gdsl.vertex
def two_hops(v, x, scores):
    cited = [e for e in v.in_edges_of(CITES) if e.src != v]
    authors = sum(x["author"][k.src] for e in cited for k in e.src.in_edges_of(WROTE))
    if not v.in_edges_of(WROTE):
        return authors
    best = max(v.in_edges_of(WROTE), key=lambda e: scores[WROTE][e])
    return authors + len(v.in_edges_of(WROTE)) * x["author"][best.src]


@gdsl.vertex
def pairs_across(v, x, scores):
    edges = [(r, e) for r in scores for e in v.in_edges_of(r)]
    return sum(
        np.sin(scores[r][a] - 2 * scores[s][b]) for r, a in edges for s, b in edges if a != b
    )


def arguments(rng):
    graphs = typed_graphs(rng, (WROTE, CITES))
    x = {name: rng.normal(size=(count, 3)) for name, count in COUNTS.items()}
    return graphs, x, {relation: rng.normal(size=14) for relation in graphs}


@pytest.mark.parametrize("layer", [attend, two_hops, pairs_across])
def test_a_function_of_several_relations_matches_the_literal_run(layer, rng):
    args = arguments(rng)
    oracle.assert_close(layer(*args), oracle.literally(layer, *args))
    gdsl.check_grad(layer, *args)


@pytest.mark.parametrize("offsets", [(0, 2000), (-2000, -3000), (-np.inf, 0), (-np.inf, -np.inf)])
def test_a_softmax_holds_when_relations_score_far_apart(offsets, rng):
    graphs, x, scores = arguments(rng)
    scores = {r: score + offset for (r, score), offset in zip(scores.items(), offsets)}
    oracle.assert_close(attend(graphs, x, scores), oracle.literally(attend, graphs, x, scores))
    gradients = gdsl.grad(lambda *args: np.sin(attend(*args)).sum(), (1, 2))(graphs, x, scores)
    assert all(np.isfinite(part).all() for parts in gradients for part in parts.values())


@pytest.mark.parametrize("device", ["cpu", "python"])
def test_graphs_that_do_not_share_their_targets_are_refused(device, rng):
    graphs, x, scores = arguments(rng)
    with gdsl.device(device):
        attend(graphs, x, scores)
        for given, message in [
            (typed_graphs(rng), "lead to 'paper', 'topic'"),
            (graphs | {CITES: gdsl.Graph([0], [1])}, "has 12 targets, but .* has 2"),
            ({WROTE: graphs[WROTE]}, "no relation .*cites"),
            (graphs[CITES], "needs a function that is called on a dict"),
        ]:
            with pytest.raises(gdsl.Error, match=message):
                attend(given, x, scores)
        with pytest.raises(gdsl.Error, match="Name the relation"):
            gdsl.vertex(lambda v: v.in_degree)(graphs)


@pytest.mark.parametrize("given", [(WROTE, CITES, ABOUT), (WROTE, CITES)])
def test_hgt_matches_pyg(given, rng):
    torch = pytest.importorskip("torch")
    pyg = pytest.importorskip("torch_geometric.nn")
    widths, metadata = {"author": 5, "paper": 8, "topic": 3}, (list(COUNTS), [WROTE, CITES, ABOUT])
    ours = nn.HGTConv(widths, 8, metadata, heads=2).astype(np.float64)
    theirs = pyg.HGTConv(widths, 8, metadata, heads=2).double()
    partners = {}
    for name, parameter in theirs.named_parameters():
        parameter.data = torch.tensor(rng.normal(size=parameter.shape) / 2)
        mine = name.replace("lins.", "").replace("_rel.weight", "_rel")
        partners[mine] = parameter, np.transpose if "_lin." in name else np.asarray
    ours.load_state_dict({name: laid(p.detach().numpy()) for name, (p, laid) in partners.items()})
    graphs = typed_graphs(rng, given)
    x = {name: rng.normal(size=(COUNTS[name], width)) for name, width in widths.items()}

    def loss(layer):
        out = layer(graphs, x)
        return sum(np.sin(rows).sum() for rows in out.values()), out

    (_, out), gradients = gdsl.value_and_grad(loss, has_aux=True)(ours)
    expected = theirs(
        {name: torch.tensor(rows) for name, rows in x.items()},
        {r: torch.tensor(np.stack([graph.src, graph.dst])) for r, graph in graphs.items()},
    )
    sum(rows.sin().sum() for rows in expected.values()).backward()
    assert list(out) == list(expected)
    literal = oracle.literally(ours, graphs, x)
    for name, rows in expected.items():
        oracle.assert_close(out[name], rows.detach().numpy())
        oracle.assert_close(literal[name], rows.detach().numpy())
    for name, (parameter, laid) in partners.items():
        wanted = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        np.testing.assert_allclose(gradients[name], laid(wanted.numpy()), atol=1e-9, err_msg=name)


def test_hgts_gradient_when_the_loss_reads_one_row(rng):
    graphs = typed_graphs(rng, (WROTE, CITES), edges=5000)
    x = {name: rng.normal(size=(COUNTS[name], 4)) for name in ("author", "paper")}
    layer = nn.HGTConv(4, 4, (x, graphs), heads=2).astype(np.float64)
    gradient = gdsl.grad(lambda layer, rows: np.sin(layer(graphs, x)["paper"][rows]).sum())
    with gdsl.device("python"):
        expected = gradient(layer, np.array([3]))
    for name, found in gradient(layer, np.array([3])).items():
        np.testing.assert_allclose(found, expected[name], atol=1e-9, err_msg=name)


def test_hgt_names_what_is_wrong_with_its_arguments(rng):
    layer, graphs = nn.HGTConv(3, 4, (COUNTS, [WROTE, CITES])), typed_graphs(rng, (WROTE, CITES))
    x = {name: np.zeros((count, 3), np.float32) for name, count in COUNTS.items()}
    for args, message in [
        ((x, graphs), "graphs come first"),
        ((typed_graphs(rng), x), "'on', 'topic'.* not in `metadata`"),
        ((graphs, {"paper": x["paper"]}), "no rows for 'author'"),
        ((graphs, x | {"paper": x["paper"][:, :2]}), "takes 3 features"),
        ((graphs, x | {"author": x["paper"]}), "has 12 rows"),
    ]:
        with pytest.raises(gdsl.Error, match=message):
            layer(*args)
    with pytest.raises(gdsl.Error, match="multiple of 3 heads"):
        nn.HGTConv(3, 4, (COUNTS, [WROTE]), heads=3)
