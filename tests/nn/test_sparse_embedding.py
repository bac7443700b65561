"""`Embedding(sparse=True)` and `SparseAdam`, against PyTorch."""

import contextlib

import numpy as np
import pytest

import gdsl
from gdsl import nn

ROWS = 5000


def loss_of(table, first, second, sin=np.sin):
    # The rows of `second[:, 1]` are looked up, but get a gradient of zero.
    return sin(table(first) * table(second)[:, 0]).sum()


@gdsl.jit
def step(table, optimizer, first, second):
    optimizer.minimize(loss_of(table, first, second))


@pytest.mark.parametrize(
    ("name", "setting"),
    [
        ("SparseAdam", contextlib.nullcontext),
        ("SGD", contextlib.nullcontext),
        ("SparseAdam", lambda: gdsl.device("python")),
        ("SparseAdam", lambda: gdsl.device("cuda-emulated")),
        ("SparseAdam", lambda: gdsl.device("cpu", memory_limit="4MB")),
    ],
)
def test_steps_match_pytorch(name, setting, rng, torch):
    table = nn.Embedding(ROWS, 3, padding_idx=2, sparse=True)
    twin = torch.nn.Embedding.from_pretrained(
        torch.tensor(table.weight.value), freeze=False, padding_idx=2, sparse=True
    )
    ours, theirs = (
        getattr(library, name)(module.parameters(), lr=0.1)
        for library, module in ((nn, table), (torch.optim, twin))
    )
    for count, bound in ((8, 20), (5, 20), (9, 20), (4, ROWS)):
        ids = rng.integers(bound, size=count), rng.integers(bound, size=(count, 2))
        with setting():
            step(table, ours, *ids)
        theirs.zero_grad()
        loss_of(twin, *map(torch.tensor, ids), torch.sin).backward()
        theirs.step()
        np.testing.assert_allclose(table.weight.value, twin.weight.detach(), atol=1e-5)


@pytest.mark.parametrize("make", [nn.SparseAdam, nn.SGD])
def test_a_step_moves_no_more_bytes_for_a_larger_table(make):
    def work(rows):
        table = nn.Embedding(rows, 3, sparse=True)
        ids = np.arange(8), np.arange(16).reshape(8, 2)
        plan = gdsl.explain(step, table, make(table.parameters()), *ids)
        return plan.peak_bytes, sum(x.bytes for kernel in plan.kernels for x in kernel.writes)

    assert work(ROWS) == work(100 * ROWS)


def test_a_sampled_model_trains_only_the_vertices_that_it_reaches():
    graph = gdsl.Graph(np.arange(1, ROWS), np.arange(ROWS - 1))
    table, layer = nn.Embedding(ROWS, 3, sparse=True), nn.SAGEConv(3, 2)
    optimizers = nn.SparseAdam(table.parameters()), nn.Adam(layer.parameters())

    @gdsl.jit
    def sampled(sample):
        loss = np.sin(layer(sample.graph, table(sample.node_ids))[:2]).sum()
        for optimizer in optimizers:
            optimizer.minimize(loss)

    before, bias = table.weight.value.copy(), layer.lin_l.bias.value.copy()
    sampled(gdsl.sample_neighbors(graph, [10, 70], [1]))
    assert np.flatnonzero((table.weight.value != before).any(1)).tolist() == [10, 11, 70, 71]
    assert (layer.lin_l.bias.value != bias).all()


def test_one_id_and_given_gradients_step_their_rows():
    tables = [nn.Embedding(ROWS, 3, sparse=True) for _ in range(2)]
    tables[1].load_state_dict(tables[0].state_dict())
    first, second = (nn.SparseAdam(table.parameters()) for table in tables)
    for row in (np.array(7), np.array(9)):
        gdsl.jit(lambda row: first.minimize(np.sin(tables[0](row)).sum()))(row)
        second.update(gdsl.grad(lambda table, row: np.sin(table(row)).sum())(tables[1], row))
    np.testing.assert_allclose(tables[0].weight.value, tables[1].weight.value, atol=1e-6)
    assert np.flatnonzero(first.state_dict()["state.0.mean"].any(1)).tolist() == [7, 9]


def test_a_dense_gradient_or_a_bad_id_changes_nothing():
    ids = np.array([1, 2]), np.array([[3, 4], [5, ROWS]])
    for sparse, decay in ((False, 0), (True, 1)):
        table = nn.Embedding(ROWS + 1, 3, sparse=sparse)
        optimizer = nn.SparseAdam(table.parameters())

        def dense(table=table, optimizer=optimizer, decay=decay):
            optimizer.minimize(table(ids[0]).sum() + (table.weight.sum() if decay else 0))

        with pytest.raises(gdsl.Error, match="has a dense gradient"):
            gdsl.jit(dense)()
    table = nn.Embedding(ROWS, 3, sparse=True)
    before = table.weight.value.copy()
    with pytest.raises(gdsl.Error, match="holds 5000"):
        step(table, nn.SparseAdam(table.parameters()), *ids)
    assert np.array_equal(table.weight.value, before)
