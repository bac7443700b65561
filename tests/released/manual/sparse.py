import numpy as np
import scipy.sparse

import gdsl
from gdsl import sparse

A = sparse.Matrix(scipy.sparse.csr_array([[0.0, 2.0], [3.0, 4.0]]))
X = np.array([[1.0], [10.0]])
assert sparse.spmm(A, X, reduce="max").tolist() == [[20], [40]]

shortest = sparse.Semiring(multiply=np.add, combine=np.minimum, initial=np.inf)
assert sparse.spmm(A, X, shortest).tolist() == [[12], [4]]

d_values = gdsl.grad(lambda values: sparse.spmm(A, X, values=values).sum())(A.values)
assert A.to_scipy(d_values).toarray().tolist() == [[0, 10], [1, 10]]
