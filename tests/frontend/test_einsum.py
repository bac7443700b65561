"""`np.einsum` in any order, and with the zeros of a table skipped, gives what NumPy's does."""

import math
import re

import graphs
import numpy as np
import pytest
from compiler import oracle

import gdsl
from gdsl import nn

SIZES = dict(zip("nijkuw", (7, 3, 4, 5, 6, 2)))


def sparse(rng, *shape, share=0.15):
    table = rng.normal(size=shape) * (rng.random(shape) < share)
    table.flat[0] = 1.5
    return table


def multiplications(function, *args, space="[VE]"):
    """For each row, by the types in the IR."""
    count = 0
    for line in gdsl.explain(function, *args).ir.splitlines():
        if found := re.search(rf": {space}\[([\d,]*)\] = (multiply|mul|linear)\b", line):
            count += math.prod(map(int, re.findall(r"\d+", found[1])))
    return count


@pytest.mark.parametrize("seed", range(150))
def test_random_subscripts(seed):
    """Some operands are sparse tables, and some have a diagonal or an axis that broadcasts."""
    rng = np.random.default_rng(seed)
    terms = [
        "".join(rng.choice(list(SIZES), rng.integers(0, 4), replace=rng.random() < 0.1))
        for _ in range(rng.integers(1, 8 if seed % 10 == 0 else 5))
    ]
    letters = sorted(set("".join(terms)))
    result = "".join(rng.permutation(letters)[: rng.integers(0, 4)])
    subscripts, arrays, tables = f"{','.join(terms)}->{result}", [], {}
    for at, term in enumerate(terms):
        shape = [1 if term.count(c) == 1 and rng.random() < 0.04 else SIZES[c] for c in term]
        arrays.append(rng.normal(size=shape))
        if len(term) > 1 and rng.random() < 0.6:
            arrays[at] = tables[at] = gdsl.constant(sparse(rng, *shape, share=0.06))
    whole = gdsl.jit(lambda *arrays: np.einsum(subscripts, *arrays))
    expected = np.einsum(subscripts, *arrays)
    np.testing.assert_allclose(
        oracle.evaluated(whole, *arrays)[0], expected, atol=1e-9, strict=True
    )

    @gdsl.vertex
    def by_row(v, *arrays):
        return np.einsum(subscripts, *[x if at in tables else x[v] for at, x in enumerate(arrays)])

    stacked = [x if at in tables else np.stack([x, x]) for at, x in enumerate(arrays)]
    (actual,) = oracle.evaluated(by_row, gdsl.Graph([0], [1]), *stacked)
    np.testing.assert_allclose(actual, np.stack([expected, expected]), atol=1e-9, strict=True)


def test_the_order_in_which_operands_are_written_does_not_set_the_cost(rng):
    A, B, x = (
        rng.normal(size=(12, 30, 30)),
        rng.normal(size=(12, 30, 30)),
        rng.normal(size=(12, 30)),
    )
    layer = gdsl.vertex(lambda v, A, B, x: np.einsum("ij,jk,k->i", A[v], B[v], x[v]))
    args = graphs.plain(rng), A, B, x
    assert multiplications(layer, *args) == 2 * 30 * 30
    oracle.assert_close(layer(*args), np.einsum("nij,njk,nk->ni", A, B, x))


def test_the_number_of_rows_stays_free_wherever_they_are_written(rng, monkeypatch, capsys):
    table, W = sparse(rng, 3, 4, 5), rng.normal(size=(6, 2))
    product = gdsl.jit(lambda x, y: np.einsum("uw,ijk,nui,nj->nwk", W, table, x, y))
    for count in (9, 1, 20):
        x, y = rng.normal(size=(count, 6, 3)), rng.normal(size=(count, 4))
        oracle.assert_close(product(x, y), np.einsum("uw,ijk,nui,nj->nwk", W, table, x, y))
        assert not capsys.readouterr().err
        monkeypatch.setenv("GDSL_LOG", "compile")


class Coupling(nn.Module):
    def __init__(self, table):
        self.table = table

    @gdsl.vertex
    def forward(self, v, x, y):
        return sum(np.einsum("ijk,iu,ju->ku", self.table, x[e.src], y[e]) for e in v.in_edges)


def coupled(graph, table, x, y):
    total = np.zeros((graph.num_nodes, table.shape[2], x.shape[2]))
    np.add.at(total, graph.dst, np.einsum("ijk,eiu,eju->eku", table, x[graph.src], y))
    return total


@pytest.fixture
def problem(rng):
    graph = graphs.plain(rng)
    return graph, rng.normal(size=(12, 3, 8)), rng.normal(size=(graph.num_edges, 4, 8))


@pytest.mark.parametrize("held_as", [np.array, gdsl.constant, nn.Buffer])
def test_a_table_costs_what_a_loop_over_its_non_zeros_does(held_as, problem, rng):
    table = sparse(rng, 3, 4, 5)
    layer = Coupling(held_as(table.copy()))
    assert 0 < multiplications(layer, *problem) <= 2 * 8 * np.count_nonzero(table)
    assert len(gdsl.explain(layer, *problem).kernels) <= 2
    oracle.assert_close(layer(*problem), coupled(problem[0], table, *problem[1:]))


def test_gradients_through_a_table_match_finite_differences(problem, rng):
    layer = Coupling(sparse(rng, 3, 4, 5))

    def loss(*args):
        return np.sin(layer(*args)).sum()

    gradients = dict(zip((1, 2), gdsl.grad(loss, (1, 2))(*problem)))
    oracle.assert_matches_differences(loss, problem, gradients, rng)


@pytest.mark.parametrize("held_as", [np.array, nn.Buffer])
def test_a_table_that_changes_is_never_stale(held_as, problem, rng):
    layer = Coupling(held_as(np.zeros((3, 4, 5))))
    function, table = gdsl.jit(layer), sparse(rng, 3, 4, 5)
    for changed in (table, 2 * table, table[::-1], table + 1):
        getattr(layer.table, "value", layer.table)[...] = changed
        (actual,) = oracle.evaluated(function, *problem)
        oracle.assert_close(actual, coupled(problem[0], changed, *problem[1:]))


def test_a_table_that_is_differentiated_has_a_gradient_at_its_zeros(rng):
    table = gdsl.constant(sparse(rng, 3, 4, 5))
    x, y = rng.normal(size=(9, 3, 8)), rng.normal(size=(9, 4, 8))
    expected = np.einsum("niu,nju,k->ijk", x, y, np.ones(5))

    def loss(table, x, y):
        return np.einsum("ijk,niu,nju->nku", table, x, y).sum()

    trained = Coupling(nn.Parameter(table.copy()))
    with gdsl.device("python"):
        oracle.assert_close(gdsl.grad(loss)(table, x, y), expected)
        oracle.assert_close(gdsl.jit(lambda x, y: gdsl.grad(loss)(table, x, y))(x, y), expected)
        grads = gdsl.grad(lambda module, x, y: loss(module.table, x, y))(trained, x, y)
    oracle.assert_close(grads["table"], expected)


def test_a_table_with_many_non_zeros_stays_one_product(problem, rng):
    layer = Coupling(sparse(rng, 3, 4, 900))
    assert len(gdsl.explain(layer, *problem).ir.splitlines()) < 40


@pytest.mark.parametrize("subscripts", ["ij->ik", "ij->ii"])
def test_a_result_that_numpy_refuses_is_refused(subscripts):
    with pytest.raises(gdsl.Error, match="Each letter of the result"):
        gdsl.jit(lambda x: np.einsum(subscripts, x))(np.ones((2, 2)))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_table_that_is_computed_from_a_global_or_spelled_out(dtype, rng):
    table, x = sparse(rng, 4, 4, 5), rng.normal(size=(9, 3, 16)).astype(dtype)

    def computed(x):
        return np.einsum("ijk,niu,nju->nku", 0.5 * table[:3, 1:], x, x)

    def spelled(x):
        return np.einsum("ijk,niu,nju->nku", np.eye(3)[:, :, None] * np.eye(3) / 2, x, x)

    for function in (computed, spelled):
        compiled = gdsl.jit(function)
        for table[2, 3, 4] in (0, 1):
            oracle.assert_close(compiled(x), function(x).astype(dtype))
        assert 0 < multiplications(compiled, x, space=r"[\w.]+") < 3 * 3 * 3 * 16
