import hashlib
import pickle

import numpy as np
import pytest
import scipy.sparse

import gdsl
from gdsl.io import datasets, downloads


def test_rows_reach_their_vertices(tmp_path, write_planetoid):
    data = gdsl.load_dataset(write_planetoid(tmp_path))
    rows = [[0.5, 0.5, 0], [0, 1, 0], [0.25, 0, 0.75], [0, 0, 0], [1, 0, 0], [0, 0, 0], [0, 0, 1]]
    assert data.x.format == "csr" and data.x.dtype == np.float32
    assert data.x.toarray().tolist() == rows
    assert data.y.tolist() == [0, 1, 0, 1, 0, -1, 1]
    assert [ids.tolist() for ids in (data.train, data.val, data.test)] == [[0, 1], [2, 3], [4, 6]]
    assert (data.name, data.num_features, data.num_classes, data.edge_attr) == ("tiny", 3, 2, None)


def test_each_pair_is_listed_once_in_each_direction(tmp_path, write_planetoid):
    graph = gdsl.load_dataset(write_planetoid(tmp_path)).graph
    pairs = [(0, 1), (0, 2), (2, 4), (5, 6)]
    assert sorted(zip(graph.src, graph.dst)) == sorted(pairs + [pair[::-1] for pair in pairs])
    assert graph.num_nodes == 7


@pytest.mark.parametrize(
    ("name", "counts"),
    [
        ("cora", (2708, 2 * 5278, 1433, 7, 140, 0)),
        ("citeseer", (3327, 2 * 4552, 3703, 6, 120, 15)),
        ("pubmed", (19717, 2 * 44324, 500, 3, 60, 0)),
    ],
)
def test_published_sets(published, name, counts):
    data = published(name)
    graph, labelled = data.graph, data.y >= 0
    sizes = graph.num_nodes, graph.num_edges, data.num_features, data.num_classes
    assert (*sizes, len(data.train), (~labelled).sum()) == counts
    assert (len(data.val), len(data.test)) == (500, 1000)
    assert set(np.bincount(data.y[data.train])) == {20}
    np.testing.assert_allclose(np.asarray(data.x.sum(1)).ravel(), labelled, atol=1e-5)
    # Papers cite their own field, unless the test rows went to the wrong vertices.
    tested = np.isin(graph.dst, data.test)
    assert (data.y[graph.src] == data.y[graph.dst])[tested].mean() > 0.7
    for part, digest in downloads.CHECKSUMS[name].items():
        content = (datasets.local_folder(name) / f"ind.{name}.{part}").read_bytes()
        assert hashlib.sha256(content).hexdigest() == digest


@pytest.mark.parametrize("inner", [".", "planetoid", "cora", "Cora/raw"])
def test_a_name_is_found_under_gdsl_data(tmp_path, monkeypatch, write_planetoid, inner):
    write_planetoid(tmp_path / inner, "cora")
    monkeypatch.setenv("GDSL_DATA", str(tmp_path))
    assert gdsl.load_dataset("Cora").graph.num_nodes == 7


def test_a_folder_with_several_sets_needs_a_name(tmp_path, write_planetoid):
    write_planetoid(tmp_path, "one"), write_planetoid(tmp_path, "two")
    with pytest.raises(gdsl.Error, match="holds one, two"):
        gdsl.load_dataset(tmp_path)
    for last in ("two", "ind.two", "ind.two.test.index"):
        assert gdsl.load_dataset(tmp_path / last).name == "two"


def test_what_is_not_a_data_set(tmp_path):
    (tmp_path / "notes.txt").write_text("hello")
    for given, message in [
        ("corra", "named sets are cora, citeseer, pubmed"),
        (tmp_path, "is not an edge list"),
        (tmp_path / "notes.txt", "is not an edge list"),
        (None, "name or path, not None"),
    ]:
        with pytest.raises(gdsl.Error, match=message):
            gdsl.load_dataset(given)


@pytest.mark.parametrize(
    "index", [b"6\r\n4\r\n", b"\xef\xbb\xbf6\n4", b"\n 6 \n\n4\t\n\n", "6\n4\n".encode("utf-16")]
)
def test_test_ids_as_editors_save_them(tmp_path, write_planetoid, index):
    assert gdsl.load_dataset(write_planetoid(tmp_path, index=index)).y[[6, 4]].tolist() == [1, 0]


def _with_column(column):
    matrix = scipy.sparse.csr_matrix(np.eye(2, 3, dtype="f4"))
    matrix.indices[0] = column
    return matrix


@pytest.mark.parametrize(
    ("replaced", "message"),
    [
        ({"allx": b""}, r"ind\.tiny\.allx is damaged"),
        ({"ally": pickle.dumps(np.eye(4))[:-20]}, r"ind\.tiny\.ally is damaged"),
        ({"graph": b"<!DOCTYPE html>"}, r"ind\.tiny\.graph is damaged"),
        ({"tx": _with_column(99)}, r"ind\.tiny\.tx is damaged"),
        ({"tx": [1, 2]}, "does not hold a matrix of features"),
        ({"tx": np.full((2, 3), np.nan)}, "NaN or infinite"),
        ({"tx": np.ones((2, 4))}, r"tx has 4 columns, but ind\.tiny\.allx has 3"),
        ({"ty": np.eye(2)[[0, 1, 1]]}, r"ty has 3 rows, but ind\.tiny\.tx has 2"),
        ({"ty": np.array([[0, 1], [1, 1]])}, "Row 1 of .* is not a one-hot label"),
        ({"y": np.eye(2)[[1, 1]]}, "is not the first rows"),
        ({"graph": {0: [1], 1: [7]}}, "names vertex 7"),
        ({"graph": {0: [1], 1: [0]}}, "has 4 rows, but the graph has 2 vertices"),
        ({"graph": [0, 1]}, "does not hold a list of neighbours"),
        ({"index": b"6\n"}, r"test\.index has 1 rows, but ind\.tiny\.tx has 2"),
        ({"index": b"6\n4.5\n"}, r"line 2: '4\.5' is not a vertex id"),
        ({"index": b"6\n6\n"}, "line 2: vertex 6 is already on line 1"),
        ({"index": b"6\n1\n"}, "line 2: 1 is not among the test vertices, 4 to 6"),
    ],
)
def test_damage_is_named(tmp_path, write_planetoid, replaced, message):
    with pytest.raises(gdsl.Error, match=message):
        gdsl.load_dataset(write_planetoid(tmp_path, **replaced))


def test_a_missing_file_is_named(tmp_path, write_planetoid):
    (write_planetoid(tmp_path) / "ind.tiny.ty").unlink()
    with pytest.raises(gdsl.Error, match=r"lacks ind\.tiny\.ty"):
        gdsl.load_dataset(tmp_path)


def test_a_pickle_runs_no_code(tmp_path, write_planetoid):
    marker = tmp_path / "marker"

    class MakesAFile:
        def __reduce__(self):
            return open, (str(marker), "w")

    with pytest.raises(gdsl.Error, match=r"asks for `_?io\.open`"):
        gdsl.load_dataset(write_planetoid(tmp_path, graph=MakesAFile()))
    assert not marker.exists()


def test_a_download_is_cached(server, capsys):
    assert gdsl.load_dataset("cora").y.tolist() == [0, 1, 0, 1, 0, -1, 1]
    assert len(server.asked) == 7
    assert capsys.readouterr().out == ""
    gdsl.load_dataset("cora")
    assert len(server.asked) == 7


def test_a_damaged_cached_file_is_fetched_again(server):
    gdsl.load_dataset("cora")
    (server.cache / "ind.cora.test.index").write_text("4\n6\n")
    assert gdsl.load_dataset("cora").y[6] == 1
    assert server.asked[7:] == ["/ind.cora.test.index"]


def test_a_wrong_download_is_not_kept(server):
    (server.folder / "ind.cora.graph").write_bytes(b"something else")
    with pytest.raises(gdsl.Error, match=r"ind\.cora\.graph: its checksum is wrong"):
        gdsl.load_dataset("cora")
    assert not (server.cache / "ind.cora.graph").exists()


def test_a_file_that_the_server_lacks(server):
    (server.folder / "ind.cora.tx").unlink()
    with pytest.raises(gdsl.Error, match=r"ind\.cora\.tx: 404"):
        gdsl.load_dataset("cora")


def test_without_a_network_the_error_says_what_to_do(tmp_path, monkeypatch):
    monkeypatch.setenv("GDSL_CACHE", str(tmp_path))
    monkeypatch.setenv("GDSL_DATA", str(tmp_path / "absent"))
    with pytest.raises(gdsl.Error, match="set GDSL_DATA"):
        gdsl.load_dataset("pubmed")
