"""`gdsl.sparse` against dense NumPy."""

import numpy as np
import pytest
import scipy.sparse

import gdsl
from gdsl import nn, sparse


@pytest.fixture
def A(rng):
    dense = rng.normal(size=(7, 5)) * (rng.random((7, 5)) < 0.5)
    dense[3] = 0
    return scipy.sparse.csr_array(dense)


@pytest.mark.parametrize("device", ["cpu", "python"])
@pytest.mark.parametrize("reduce", ["sum", "mean", "max", "min"])
def test_spmm(A, reduce, device, rng):
    X = rng.normal(size=(5, 41))
    rows = [row[row != 0, None] * X[row != 0] for row in A.toarray()]
    expected = [getattr(np, reduce)(terms, 0) if len(terms) else np.zeros(41) for terms in rows]
    with gdsl.device(device):
        for form in (A, A.tocoo(), scipy.sparse.csc_matrix(A), sparse.Matrix(A)):
            np.testing.assert_allclose(sparse.spmm(form, X, reduce), expected)
    gdsl.check_grad(lambda A, X, values: sparse.spmm(A, X, reduce, values=values), A, X, A.data)


def test_a_semiring_of_shortest_paths(A, rng):
    tropical = sparse.Semiring(np.add, np.minimum, np.inf)
    distance, lengths = rng.random(5), np.where(A.toarray() != 0, A.toarray(), np.inf)
    np.testing.assert_allclose(sparse.spmm(A, distance, tropical), (lengths + distance).min(1))
    gdsl.check_grad(lambda A, distance: sparse.spmm(A, distance, tropical), A, distance)


def test_sddmm_and_fusedmm(A, rng):
    X, Y, dense = rng.normal(size=(7, 9)), rng.normal(size=(5, 9)), A.toarray()
    matrix, scores = sparse.Matrix(A), dense * (X @ Y.T)
    np.testing.assert_allclose(matrix.to_scipy(sparse.sddmm(A, X, Y)).toarray(), scores)
    expected = np.where(dense != 0, 1 / (1 + np.exp(-scores)), 0) @ Y
    np.testing.assert_allclose(sparse.fusedmm(A, X, Y, nn.sigmoid), expected)
    assert len(gdsl.explain(sparse.fusedmm, A, X, Y, nn.sigmoid).kernels) == 1

    def fused(matrix, X, Y, values):
        return sparse.fusedmm(matrix, X, Y, np.tanh, values=values)

    gdsl.check_grad(fused, matrix, X, Y, matrix.values)


def test_unsorted_duplicate_and_zero_entries_with_wide_indices():
    A = scipy.sparse.csr_array((2, 2))
    A.indptr, A.indices, A.data = (
        np.array([0, 3, 4]),
        np.array([1, 0, 1, 0]),
        np.array([2.0, 3, -5, 0]),
    )
    X = np.array([-1.0, 10])
    assert sparse.spmm(A, X).tolist() == [-33, 0]
    assert sparse.spmm(A, X, "mean").tolist() == [-16.5, 0]
    assert sparse.spmm(A, X, "max").tolist() == [-3, 0]
    assert sparse.Matrix(A).values.tolist() == [3, -3, 0]
    assert (A.indices.tolist(), A.data.tolist()) == ([1, 0, 1, 0], [2, 3, -5, 0])
    assert A.data.flags.writeable


@pytest.mark.parametrize("product", [sparse.spmm, gdsl.jit(lambda A, X: sparse.spmm(A, X))])
def test_a_changed_matrix_is_never_stale(A, product, rng):
    X, before = rng.normal(size=(5, 3)), A.toarray()
    prepared = sparse.Matrix(A)
    for _ in range(2):
        np.testing.assert_allclose(product(A, X), A.toarray() @ X)
        A.data[0] += 1
        np.testing.assert_allclose(product(A, X), A.toarray() @ X)
        A.indices[0] = (A.indices[0] + 1) % 5
    np.testing.assert_allclose(product(prepared, X), before @ X)


def test_bad_arguments_are_named(A):
    X = np.ones((5, 2))
    with pytest.raises(gdsl.Error, match="`X` has 7 rows"):
        sparse.spmm(A, np.ones((7, 2)))
    with pytest.raises(gdsl.Error, match="`values` has 2 rows"):
        sparse.spmm(A, X, values=np.ones(2))
    with pytest.raises(gdsl.Error, match="`reduce` is 'median'"):
        sparse.spmm(A, X, "median")
    with pytest.raises(gdsl.Error, match=r"`A` is an array, not a scipy\.sparse"):
        sparse.spmm(A.toarray(), X)
    A.indices[0] = 9
    with pytest.raises(gdsl.Error, match="is 9, but there are only 5"):
        sparse.spmm(A, X)
