"""Functions of small matrices, against NumPy's own."""

import numpy as np
import pytest
import scipy.special
from compiler import oracle

import gdsl

GRAPH = gdsl.Graph([], [], 6)
FORMS = {
    "det": lambda A: np.linalg.det(A) + np.linalg.det(A[:1, :1]),
    "inv": lambda A: np.linalg.inv(A * (1 - np.eye(4))),  # no pivot is where it starts
    "solve": lambda A: np.linalg.solve(A.reshape(4, 2, 2), A[0, :2]),
    "cayley": lambda A: np.linalg.solve(np.eye(4) + A - A.mT, np.eye(4) - A + A.T),
    "powers": lambda A: sum(np.linalg.matrix_power(A[:2, :2], n) for n in (-2, 0, 1, 5)),
    "chain": lambda A: np.linalg.multi_dot([A[0], A, A[:, :3]]),
    "kron": lambda A: np.kron(A[:2, :3], A[1]),
    "parts": lambda A: np.diff(np.hsplit(A, 2)[1], axis=0) + np.vsplit(A, 4)[1].take([0, 3]),
    "logits": lambda A: scipy.special.logit(np.exp(scipy.special.log_expit(A))),
}


@pytest.mark.parametrize("name", FORMS)
def test_values_and_gradients_agree_with_numpy(name, rng):
    layer, A = gdsl.vertex(lambda v, A: FORMS[name](A[v])), rng.normal(size=(6, 4, 4))

    def expected(A):
        return np.array(list(map(FORMS[name], A)))

    oracle.assert_close(oracle.evaluated(layer, GRAPH, A)[0], expected(A))
    gradient = oracle.evaluated(gdsl.grad(lambda A: np.arctan(layer(GRAPH, A)).sum()), A)[0]
    oracle.assert_matches_differences(
        lambda A: np.arctan(expected(A)).sum(), [A], {0: gradient}, rng
    )


def test_a_large_matrix_is_refused():
    with pytest.raises(gdsl.CompileError, match="up to 8 rows"):
        gdsl.vertex(lambda v, A: np.linalg.inv(A[v]))(GRAPH, np.ones((6, 9, 9)))
