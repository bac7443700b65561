"""PyG's neighbour loaders under `patch()`, without its compiled extensions."""

import collections

import numpy as np
import pytest
import scipy.stats

torch = pytest.importorskip("torch", reason="needs the `torch` extra")
pyg = pytest.importorskip("torch_geometric", reason="needs the `peers` extra")

from torch_geometric.data import Data, HeteroData  # noqa: E402
from torch_geometric.loader import LinkNeighborLoader, NeighborLoader  # noqa: E402
from torch_geometric.utils import k_hop_subgraph, subgraph  # noqa: E402

import gdsl  # noqa: E402
import gdsl.torch  # noqa: E402

pytestmark = pytest.mark.skipif(
    pyg.typing.WITH_PYG_LIB or pyg.typing.WITH_TORCH_SPARSE, reason="PyG has its own sampler"
)
BUYS, SOLD = ("user", "buys", "item"), ("item", "sold", "user")


@pytest.fixture(autouse=True)
def patched():
    torch.manual_seed(0)
    with gdsl.torch.patched():
        yield


def random_data(**more):
    edges = torch.randint(50, (2, 300))
    return Data(x=torch.randn(50, 4), edge_index=edges, edge_attr=torch.randn(300, 2), **more)


def shop():
    data, edges = HeteroData(), torch.stack([torch.randint(n, (200,)) for n in (30, 20)])
    data["user"].x, data["item"].x = torch.randn(30, 3), torch.randn(20, 5)
    data[BUYS].edge_index, data[SOLD].edge_index = edges, edges.flip(0)
    return data


def assert_real_edges(data, batch):
    for relation in getattr(data, "edge_types", [None]):
        part, whole = (batch[relation], data[relation]) if relation else (batch, data)
        ends = (batch[relation[0]], batch[relation[2]]) if relation else (batch, batch)
        named = torch.stack([end.n_id[ids] for end, ids in zip(ends, part.edge_index)])
        assert named.equal(whole.edge_index[:, part.e_id])


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("workers", [0, 2])
def test_a_script_trains_and_repeats_under_a_seed(workers):
    source = gdsl.community_dataset(600, classes=3, features=8)
    edges = torch.tensor(np.stack([source.graph.src, source.graph.dst]))
    data = Data(x=torch.tensor(source.x), edge_index=edges, y=torch.tensor(source.y))
    loader = NeighborLoader(data, [5, 5], batch_size=100, shuffle=True, num_workers=workers)
    model = pyg.nn.GraphSAGE(8, 16, 2, 3)
    optimizer = torch.optim.Adam(model.parameters(), 0.03)
    for batch in (batch for _ in range(3) for batch in loader):
        optimizer.zero_grad()
        out = model(batch.x, batch.edge_index)[: batch.batch_size]
        torch.nn.functional.cross_entropy(out, batch.y[: batch.batch_size]).backward()
        optimizer.step()
    assert (model(data.x, edges).argmax(1) == data.y).float().mean() > 0.8

    def epoch():
        return [batch.e_id.tolist() for batch in loader]

    loader = NeighborLoader(data, [2], batch_size=300, num_workers=workers)
    torch.manual_seed(1)
    first, second = epoch(), epoch()
    torch.manual_seed(1)
    assert epoch() == first != second


def test_all_neighbours_are_pygs_k_hop_subgraph_and_can_be_trimmed():
    data, seeds = random_data(), torch.tensor([9, 4])
    (batch,) = NeighborLoader(data, [-1, -1], seeds, batch_size=2)
    nodes, _, _, mask = k_hop_subgraph(seeds, 2, data.edge_index, directed=True)
    assert batch.n_id[:2].equal(seeds) and batch.n_id.sort().values.equal(nodes)
    assert batch.e_id.sort().values.equal(mask.nonzero()[:, 0])
    assert batch.edge_attr.equal(data.edge_attr[batch.e_id])
    model = pyg.nn.GraphSAGE(4, 4, 2)
    hops = {
        "num_sampled_nodes_per_hop": batch.num_sampled_nodes,
        "num_sampled_edges_per_hop": batch.num_sampled_edges,
    }
    trimmed = model(batch.x, batch.edge_index, **hops)[:2]
    torch.testing.assert_close(trimmed, model(data.x, data.edge_index)[seeds])
    assert "NeighborSampler: accelerated" in gdsl.torch.report()


def test_induced_and_bidirectional_samples():
    data = random_data()
    batch = next(iter(NeighborLoader(data, [3, 2], batch_size=2, subgraph_type="induced")))
    assert_real_edges(data, batch)
    assert batch.num_edges == subgraph(batch.n_id, data.edge_index)[0].shape[1]
    batch = next(iter(NeighborLoader(data, [3, 2], batch_size=2, subgraph_type="bidirectional")))
    assert batch.num_edges and pyg.utils.is_undirected(batch.edge_index)


def test_typed_fanouts():
    data = shop()
    batch = next(iter(NeighborLoader(data, {SOLD: [2, 0], BUYS: [0, 3]}, "user", batch_size=4)))
    assert_real_edges(data, batch)
    degree = data[SOLD].edge_index[1].bincount()[:4]
    assert batch[SOLD].edge_index[1].bincount(minlength=4).equal(degree.clamp(max=2))
    assert batch[BUYS].edge_index[1].bincount().max() == 3
    assert batch["item"].x.equal(data["item"].x[batch["item"].n_id])


@pytest.mark.parametrize("typed", [False, True])
@pytest.mark.parametrize("disjoint", [False, True])
def test_link_batches_hold_their_labelled_edges(typed, disjoint):
    data = shop() if typed else random_data()
    edges = (data[BUYS] if typed else data).edge_index
    options = {"batch_size": 16, "neg_sampling_ratio": 1.0, "disjoint": disjoint}
    given = (BUYS, edges) if typed else edges
    batch = next(iter(LinkNeighborLoader(data, [3, 2], given, **options)))
    assert_real_edges(data, batch)
    part, ends = (batch[BUYS], (batch["user"], batch["item"])) if typed else (batch, (batch, batch))
    named = torch.stack([end.n_id[ids] for end, ids in zip(ends, part.edge_label_index)])
    assert named[:, part.edge_label == 1].equal(edges[:, :16]) and named.shape[1] == 32


@pytest.mark.parametrize("on_edges", [False, True])
def test_a_seed_sees_what_is_no_later_than_itself(on_edges):
    data = random_data(time=torch.randint(10, (300 if on_edges else 50,)))
    when = torch.randint(10, (50,)) if on_edges else data.time
    options = {"time_attr": "time", "input_time": when if on_edges else None, "batch_size": 50}
    edge_time = data.time if on_edges else data.time[data.edge_index[0]]
    (batch,) = NeighborLoader(data, [-1, 2], **options)
    assert_real_edges(data, batch)
    src, dst = batch.edge_index
    assert batch.batch[src].equal(batch.batch[dst])
    assert (edge_time[batch.e_id] <= when[batch.batch[dst]]).all()
    visible = edge_time <= when[data.edge_index[1]]
    assert (dst < 50).sum() == visible.sum()
    (batch,) = NeighborLoader(data, [1], temporal_strategy="last", **options)
    latest = pyg.utils.scatter(edge_time[visible], data.edge_index[1, visible], 0, 50, "max")
    assert edge_time[batch.e_id].equal(latest[batch.edge_index[1]])


def test_typed_links_by_time():
    data = shop()
    data[BUYS].time = data[SOLD].time = time = torch.randperm(200)
    options = {"edge_label_time": time - 1, "time_attr": "time", "batch_size": 200}
    (batch,) = LinkNeighborLoader(data, [4, 4], (BUYS, data[BUYS].edge_index), **options)
    assert_real_edges(data, batch)
    for relation in (BUYS, SOLD):
        owners = batch[relation[2]].batch[batch[relation].edge_index[1]]
        assert len(owners) and (batch[relation].time < time[owners]).all()


@pytest.mark.parametrize("replace", [False, True])
def test_edges_are_drawn_by_weight(replace):
    edges = torch.tensor([[1, 2, 3, 4], [0, 0, 0, 0]])
    data = Data(edge_index=edges, weight=torch.tensor([1.0, 0, 3, 6]), num_nodes=5)
    options = {"weight_attr": "weight", "disjoint": True, "replace": replace, "batch_size": 3000}
    (batch,) = NeighborLoader(data, [1], torch.zeros(3000).long(), **options)
    counts = collections.Counter(batch.e_id.tolist())
    assert scipy.stats.chisquare([counts[e] for e in (0, 2, 3)], [300, 900, 1800]).pvalue > 1e-4


def test_bad_input_is_named_and_unpatching_restores_pyg():
    with pytest.raises(gdsl.Error, match=r"time_attr\[\d+\]` is missing"):
        NeighborLoader(random_data(time=torch.full((300,), torch.nan)), [1], time_attr="time")
    with pytest.raises(gdsl.Error, match="only 50 vertices"):
        next(iter(NeighborLoader(random_data(), [1], torch.tensor([50]))))
    loader = NeighborLoader(random_data(), [1])
    gdsl.torch.unpatch()
    with pytest.raises(ImportError, match="pyg-lib"):
        next(iter(loader))
