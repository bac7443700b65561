"""What lies beyond the limits of docs/limits.md is refused before it is allocated."""

import numpy as np
import pytest

import gdsl
from gdsl.graph import validation
from gdsl.native.sizes import checked_bytes
from gdsl.runtime.buffers import allocate


@pytest.mark.parametrize(
    "text, count",
    [("512MB", 512e6), ("1.5 GiB", 3 * 2**29), ("1,000,000", 1e6), ("4.1MB", 4_100_000), (7, 7)],
)
def test_a_size_is_read_exactly(text, count):
    assert checked_bytes(text, "It") == count


@pytest.mark.parametrize(
    "text", ["1,5GB", "1,500GB", "1,2,3", "0", "-1", "1e9", "inf", "GB", "1." + "0" * 5000, True]
)
def test_a_doubtful_size_is_refused(text):
    with pytest.raises(gdsl.Error, match="Give a size"):
        checked_bytes(text, "It")


@pytest.mark.parametrize("vertex", [2**31 - 3, 2**40, 2**70, 10**400, 1e300], ids=range(5))
def test_an_id_beyond_the_last(vertex):
    with pytest.raises(gdsl.Error, match="ids end at 2147483645"):
        gdsl.Graph([0], [vertex])


def test_more_edges_than_ids():
    with pytest.raises(gdsl.Error, match="must be from 0 to 2147483645"):
        gdsl.Graph(*np.broadcast_to(0, (2, 2**31)))


def test_a_raw_id_that_implies_more_vertices_than_fit(monkeypatch):
    monkeypatch.setattr(validation, "machine_memory", lambda: 2**34)
    assert gdsl.Graph([0], [10**8]).num_nodes == 10**8 + 1
    with pytest.raises(gdsl.Error, match="largest id is 2,000,000,000"):
        gdsl.Graph([0], [2 * 10**9])


@pytest.mark.parametrize("shape", [(2**30, 2**25), (2**31, 2**31)])
def test_a_result_that_no_memory_holds(shape):
    with pytest.raises(gdsl.Error, match="Out of memory"):
        allocate(shape, np.dtype(np.float32))


def test_a_matrix_that_claims_too_many_rows(file):
    text = f"%%MatrixMarket matrix coordinate pattern general\n{10**12} 1 1\n1 1\n"
    with pytest.raises(gdsl.Error, match="a graph has at most 2,147,483,645 vertices"):
        gdsl.load_dataset(file(text, "m.mtx"), max_bytes=2**60)


def test_sparse_labels_that_would_not_fit_as_a_dense_array(tmp_path):
    labels = {"y_data": [1], "y_row": [0], "y_col": [0], "y_shape": [10**6, 10**6]}
    np.savez(tmp_path / "g.npz", src=[0], dst=[1], **labels)
    with pytest.raises(gdsl.Error, match="past the limit"):
        gdsl.load_dataset(tmp_path / "g.npz")


def test_a_table_that_is_too_wide(file):
    pytest.importorskip("pyarrow")
    with pytest.raises(gdsl.Error, match="has 100,001 columns"):
        gdsl.load_dataset(file("1," * 100_000 + "1"))


def test_lists_of_labels_that_are_all_different(file):
    pytest.importorskip("pyarrow")
    edges = file("".join(f"{k},0\n" for k in range(17_000)))
    labels = file("id,label\n" + "".join(f"{k},a;n{k}\n" for k in range(17_000)), "labels.csv")
    with pytest.raises(gdsl.Error, match="17,001 different values"):
        gdsl.load_dataset(edges, labels=labels)
