"""Corners of each format: what its specification allows, and damage that its library lets pass."""

import io
import pickle

import numpy as np
import pytest
import scipy.io
import scipy.sparse
from reading import fuzzing

import gdsl
from gdsl.io.pickles import read_pickle

BANNER = "%%MatrixMarket matrix "


def dense(data):
    values = np.ones(data.graph.num_edges) if data.edge_attr is None else data.edge_attr[:, 0]
    entries = values, (data.graph.src, data.graph.dst)
    return scipy.sparse.coo_matrix(entries, (data.graph.num_src, data.graph.num_dst)).toarray()


@pytest.mark.parametrize("store", [np.asarray, scipy.sparse.coo_matrix])
@pytest.mark.parametrize("dtype", ["f8", "i8", "u4"])
@pytest.mark.parametrize("symmetry", ["general", "symmetric", "skew-symmetric"])
def test_matrices_as_scipy_writes_them(file, rng, store, dtype, symmetry):
    matrix = rng.integers(3, size=(5, 3 if symmetry == "general" else 5)).astype(dtype)
    if symmetry != "general":
        matrix = matrix + matrix.T if symmetry == "symmetric" else matrix.astype("i8") - matrix.T
    scipy.io.mmwrite(stream := io.BytesIO(), store(matrix), symmetry=symmetry)
    np.testing.assert_array_equal(dense(gdsl.load_dataset(file(stream.getvalue(), "m"))), matrix)


@pytest.mark.parametrize(
    ("text", "matrix"),
    [
        ("coordinate real general\n1 2 1\n1 2 1.5D+02\n", [[0, 150]]),
        ("coordinate real symmetric\n2 2 1\n1 2 3\n", [[0, 3], [3, 0]]),
        ("array real general\n0 2\n", np.zeros((0, 2))),
    ],
)
def test_rare_matrices(file, text, matrix):
    np.testing.assert_array_equal(dense(gdsl.load_dataset(file(BANNER + text, "m.mtx"))), matrix)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("coordinate real symmetric\n2 2 2\n1 2 3\n2 1 3\n", "lists both 2 1 and 1 2"),
        ("coordinate real skew-symmetric\n2 2 1\n1 1 3\n", "on its diagonal"),
        ("array real symmetric\n2 2\n1\n2\n3\n4\n", "claims 3 values, but 4 follow"),
        ("array pattern general\n1 1\n", "pattern numbers"),
    ],
)
def test_matrices_that_break_the_specification(file, text, message):
    with pytest.raises(gdsl.Error, match=message):
        gdsl.load_dataset(file(BANNER + text, "m.mtx"))


def csr(**changes):
    parts = {"data": [1, 1], "indices": [1, 0], "indptr": [0, 1, 2], "shape": [2, 2]} | changes
    return {f"adj_{name}": values for name, values in parts.items()}


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        (csr(indices=[0.5, 1]), "indices are not a list of whole numbers"),
        (csr(indptr=[0, 2**30, 0]), "offsets are not all from 0 to 2"),
        (csr(indptr=[0, 1, 1]), "offsets do not rise from 0 to 2"),
        (csr() | {"train": [1, 1]}, "lists vertex 1 twice. If it is a mask"),
        (csr() | {"train_mask": [np.nan, 0]}, "holds more than 0 and 1"),
        (csr() | {"idx_test": [2]}, r"g\.npz, `idx_test\[0\]` is 2"),
        (csr() | {"node_names": [b"\xff", b"a"]}, "does not hold text"),
        ({"src": [0], "dst": [1], "num_nodes": [2, 3]}, "must be a whole number"),
    ],
)
def test_arrays_that_would_be_misread(tmp_path, arrays, message):
    with pytest.raises(gdsl.Error, match=message):
        gdsl.load_dataset(fuzzing.write_files(tmp_path, fuzzing.npz(**arrays)))


@pytest.mark.parametrize("dtype", [">i4", ">f8", "f2", "?"])
def test_any_order_and_dtype_of_npz_and_pickle(tmp_path, dtype):
    matrix = np.asfortranarray([[0, 1, 1], [0, 0, 0], [1, 0, 0]], dtype)
    files = fuzzing.npz(adj=matrix, x=matrix, node_names=["é".encode(), b"b", b"c"])
    data = gdsl.load_dataset(fuzzing.write_files(tmp_path, files))
    assert dense(data).tolist() == data.x.tolist() == matrix.tolist() and data.ids[0] == "é"
    for protocol in range(5):
        (tmp_path / "p").write_bytes(pickle.dumps(matrix, protocol))
        assert read_pickle(tmp_path / "p").tolist() == matrix.tolist()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\x80\x02]r\xff\xff\xff\x7f.", "numbers an object 2147483647"),
        (b"\x80\x02})" + b"\x85" * 1000 + b"K\x00s.", "more than a matrix"),
        (pickle.dumps(np.array([None]), 2), "only numbers are loaded"),
        (pickle.dumps(np.zeros((2**40, 0)), 2), "without elements"),
    ],
)
def test_pickles_that_would_exhaust_or_crash_the_process(file, content, message):
    with pytest.raises(gdsl.Error, match=message):
        read_pickle(file(content, "p"))


@pytest.mark.parametrize("end", [b"", b"damaged".ljust(512)])
def test_a_tar_file_that_breaks_off_between_its_members(file, end):
    content = fuzzing.tarred(fuzzing.DATA_SETS["tables"]())
    with pytest.raises(gdsl.Error, match="breaks off"):
        gdsl.load_dataset(file(content[:2048] + end, "g.tar"))
