import gzip
import io
import json
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse

import gdsl
from gdsl.graph.generators import skewed_graph
from gdsl.io import converted, summary
from gdsl.io.dataset import Dataset

FORMAT_1 = Path(__file__).parent / "converted_format_1"
BANNER = "%%MatrixMarket matrix coordinate real "
TU = {
    "T/T_A.txt": "3, 4\n1, 2\n2, 1\n",
    "T/T_graph_indicator.txt": "1\n1\n2\n2\n3\n",
    "T/T_graph_labels.txt": "-1\n1\n1\n",
    "T/T_node_labels.txt": "5\n0\n0\n5\n5\n",
    "T/T_node_attributes.txt": " 0.5\n 1\n 2\n 3\n 4\n",
    "T/T_edge_attributes.txt": "7\n8\n9\n",
}
OGB = {
    "raw/edge.csv": "0,1\n2,0\n",
    "raw/num-node-list.csv": "2\n3\n",
    "raw/num-edge-list.csv": "1\n1\n",
    "raw/edge-feat.csv": "5\n6\n",
    "raw/graph-label.csv": "1,,0\n,,\n",
    "split/s/train.csv": "0\n",
}


@pytest.fixture
def tables():
    pytest.importorskip("pyarrow", reason="needs the tables extra")


@pytest.fixture(params=["folder", "zip", "tar"])
def pack(request, file, tmp_path, tables):
    def write(files):
        for name, text in files.items():
            file(text, f"set/{name}")
        if request.param == "folder":
            return tmp_path / "set"
        form = "zip" if request.param == "zip" else "gztar"
        return shutil.make_archive(tmp_path / "packed", form, tmp_path / "set")

    return write


def weighted(data):
    return sorted(zip(data.graph.src, data.graph.dst, data.edge_attr[:, 0]))


def test_c24_a_symmetric_matrix(file):
    data = gdsl.load_dataset(file(BANNER + "symmetric\n4 4 2\n1 1 2.5\n3 1 -6\n", "m.mtx"))
    assert data.graph.num_nodes == 4 and weighted(data) == [(0, 0, 2.5), (0, 2, -6), (2, 0, -6)]


@pytest.mark.parametrize("change", [str, str.upper, lambda text: text.replace("\n", " \r\n\r\n")])
def test_c25_the_row_is_the_source(file, change):
    data = gdsl.load_dataset(file(change(BANNER + "general\n3 3 1\n1 3 4.5\n"), "m.mtx"))
    assert weighted(data) == [(0, 2, 4.5)] and data.ids.tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("general\n3 3 99999999999999\n1 3 4.5\n", "line 2 claims 99,999,999,999,999 entries"),
        ("general\n2000000000 2000000000 1\n1 3 4.5\n", "past the limit"),
        ("general\n3 3 2\n1 3 4.5\n", "truncated"),
        ("general\n3 3 1\n1 3 4.5\n1 2 1\n", "line 4"),
        ("general\n% note\n3 3 1\n1 4 4.5\n", "line 4"),
        ("general\n3 3 1\n0 1 4.5\n", "line 3"),
        ("general\n3 3 1\n1 3 4,5\n", "line 3: '1 3 4,5'"),
        ("general\n3 3 1\n1 3\n", "line 3"),
        ("general\n3 3 1\n1 3 1e99\n", "not finite"),
        ("general\n33 1\n1 3 1\n", "line 2 does not give"),
        ("symmetric\n3 2 1\n3 1 1\n", "not square"),
    ],
)
def test_a_bad_matrix(file, text, message):
    with pytest.raises(gdsl.Error, match=message):
        gdsl.load_dataset(file(BANNER + text, "m.mtx"))


def test_npz(tmp_path):
    matrix = scipy.sparse.csr_matrix([[0, 2.0, 0], [0, 0, 0], [3, 0, 0]])
    for form in ("csr", "csc", "coo"):
        scipy.sparse.save_npz(tmp_path / "a.npz", matrix.asformat(form))
        assert weighted(gdsl.load_dataset(tmp_path / "a.npz")) == [(0, 1, 2), (2, 0, 3)]
    parts = {f"adj_{key}": getattr(matrix, key) for key in ("data", "indices", "indptr", "shape")}
    np.savez(tmp_path / "b.npz", **parts, labels=[2, -1, 0], extra=np.array([{}], object))
    data = gdsl.load_dataset(tmp_path / "b.npz")
    assert data.y.tolist() == [2, -1, 0] and "left out extra" in data.notes[0]
    mask = [True, False, True, False]
    np.savez(tmp_path / "c.npz", edge_index=[[0], [2]], x=np.eye(4), y=[0.5] * 4, train_mask=mask)
    data = gdsl.load_dataset(tmp_path / "c.npz")
    assert (data.graph.num_nodes, data.label_type, data.train.tolist()) == (4, "regression", [0, 2])


def test_a_bad_npz(tmp_path):
    marker, path = tmp_path / "marker", tmp_path / "a.npz"

    class MakesAFile:
        def __reduce__(self):
            return open, (str(marker), "w")

    sparse = {"adj_data": [1], "adj_indices": [9], "adj_indptr": [0, 1], "adj_shape": [1, 1]}
    for arrays, message in [
        ({"edge_index": np.array([MakesAFile()])}, "is pickled"),
        ({"edge_index": [[0], [5]], "x": np.eye(2)}, "only 2 vertices"),
        ({"edge_index": [[0], [1]], "x": [[1], [np.nan]]}, "Row 1 of the features"),
        ({"src": [0], "dst": [2 * 10**7]}, "past the limit"),
        ({"x": np.eye(2)}, "no graph"),
        (sparse, "not part of a CSR"),
    ]:
        np.savez(path, **arrays)
        with pytest.raises(gdsl.Error, match=message):
            gdsl.load_dataset(path)
    assert not marker.exists()
    with zipfile.ZipFile(path, "w") as archive, archive.open("edge_index.npy", "w") as member:
        header = {"descr": "<i8", "fortran_order": False, "shape": (2, 10**14)}
        np.lib.format.write_array_header_1_0(member, header)
    with pytest.raises(gdsl.Error, match="claims the shape"):
        gdsl.load_dataset(path)


def test_tu(pack):
    data = gdsl.load_dataset(pack(TU))
    assert weighted(data) == [(0, 1, 8), (1, 0, 9), (2, 3, 7)] and data.graph.src[2] == 2
    assert data.x[:2].tolist() == [[0.5, 0, 1], [1, 1, 0]]
    assert (data.level, data.y.tolist(), data.class_names) == ("graph", [0, 1, 1], ("-1", "1"))
    assert (data.node_offsets.tolist(), data.edge_offsets.tolist()) == ([0, 2, 4, 5], [0, 2, 3, 3])


def test_ogb(pack):
    data = gdsl.load_dataset(pack(OGB))
    assert weighted(data) == [(0, 1, 5), (1, 0, 5), (2, 4, 6), (4, 2, 6)]
    np.testing.assert_array_equal(data.y, [[1, np.nan, 0], [np.nan] * 3])
    assert (data.label_type, data.edge_offsets.tolist()) == ("multilabel", [0, 2, 4])


def test_linqs(pack, edges_of):
    data = gdsl.load_dataset(pack({"c.cites": "35\tx9\n", "c.content": "x9,1,0,b,\n35,0,1,a,"}))
    assert edges_of(data) == [("x9", "35")]
    assert (data.x.tolist(), data.y.tolist()) == ([[0, 1], [1, 0]], [0, 1])


def test_split_triples(pack, edges_of):
    data = gdsl.load_dataset(pack({"train.txt": "a\tr\tb\nb\ts\tc\n", "test.txt": "c\ts\td\n"}))
    assert edges_of(data) == [("a", "b"), ("b", "c"), ("c", "d")]
    assert (data.level, data.test.tolist(), data.edge_type.tolist()) == ("edge", [2], [0, 1, 1])


def test_a_folder_of_tables(pack):
    files = {"edges.csv": "1,2", "features.csv": "2,5\n1,6", "labels.csv": "2,a", "README": "hi"}
    data = gdsl.load_dataset(pack(files))
    assert (data.x.tolist(), data.y.tolist()) == ([[6], [5]], [-1, 0])


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (TU | {"T/T_A.txt": "1, 2\n1, 6\n"}, "A.txt, line 2.*from 1 to 5"),
        (TU | {"T/T_A.txt": "1, 2\n1, 2\n1, 3\n"}, "line 3 joins a vertex of graph 1"),
        (TU | {"T/T_node_labels.txt": "1\n"}, "has 1 rows, but there are 5 vertices"),
        (TU | {"T/T_graph_indicator.txt": "1\n1\n1\n9999999999\n"}, "past the limit"),
        (OGB | {"raw/num-node-list.csv": "2\n9999999999999\n"}, "at most 2,147,483,645"),
        (OGB | {"raw/edge.csv": "0,2\n2,0\n"}, "edge.csv, line 1.*from 0 to 1"),
        ({"c.cites": "1\t2\n"}, "lacks NAME.content"),
        ({"a.csv": "1,2", "b.csv": "1,2"}, "holds a.csv, b.csv"),
    ],
)
def test_a_bad_folder(file, tmp_path, tables, files, message):
    for name, text in files.items():
        file(text, name)
    with pytest.raises(gdsl.Error, match=message):
        gdsl.load_dataset(tmp_path)


@pytest.mark.parametrize("form", ["gzip", "zip", "tar", "gzip in zip"])
def test_an_archive_expands_only_to_the_limit(file, tables, form):
    text, packed = b"1,2\n" * 50_000, io.BytesIO()
    if form == "tar":
        with tarfile.open(fileobj=packed, mode="w:gz") as archive:
            archive.add(file(text), "edges.csv")
    elif form == "gzip":
        packed.write(gzip.compress(text))
    else:
        with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("edges.csv", text if form == "zip" else gzip.compress(text))
    path = file(packed.getvalue(), "packed")
    with pytest.raises(gdsl.Error, match=r"expands past the limit of 100,000 bytes.*--max-bytes"):
        gdsl.load_dataset(path, max_bytes=100_000)
    assert gdsl.load_dataset(path, max_bytes=300_000).graph.num_edges == 50_000


def test_networkx(edges_of):
    nx = pytest.importorskip("networkx")
    club = nx.karate_club_graph()
    data = gdsl.load_dataset(club, label_column="club")
    matrix = scipy.sparse.coo_array((data.edge_attr[:, 0], (data.graph.src, data.graph.dst)))
    assert (matrix.toarray() == nx.to_numpy_array(club)).all()
    assert [data.class_names[k] for k in data.y] == [club.nodes[v]["club"] for v in data.ids]
    graph = nx.MultiDiGraph([("b", "a"), ("b", "a")])
    graph.add_node("b", x=[1, 2], y=1), graph.add_node("c", x=[5, 6])
    with pytest.raises(gdsl.Error, match="'a' lacks the 2 numbers"):
        gdsl.load_dataset(graph)
    data = gdsl.load_dataset(graph, fill="zero")
    assert edges_of(data) == [("b", "a")] * 2 and data.y.tolist() == [1, -1, -1]
    assert data.x.tolist() == [[1, 2], [0, 0], [5, 6]]


def test_pyg():
    Data = pytest.importorskip("torch_geometric.data", reason="needs the peers extra").Data
    import torch

    ends, x = torch.tensor([[0], [1]]), torch.eye(3, requires_grad=True)
    mask = torch.tensor([False, True, True])
    data = gdsl.load_dataset(Data(x, ends, y=torch.tensor([2, 0, 1]), train_mask=mask))
    assert (data.graph.num_nodes, data.y.tolist(), data.train.tolist()) == (3, [2, 0, 1], [1, 2])
    data = gdsl.load_dataset([Data(x, ends, y=torch.tensor([y])) for y in (0.5, 2.0)])
    assert (data.level, data.y.tolist(), data.graph.dst.tolist()) == ("graph", [[0.5], [2]], [1, 4])
    adj_t = torch.tensor([[0.0, 0], [1, 0]]).to_sparse()
    graph = gdsl.load_dataset(Data(x[:2], adj_t=adj_t)).graph
    assert (graph.src.tolist(), graph.dst.tolist()) == ([0], [1])


def test_only_tables_need_pyarrow(file, tmp_path):
    np.savez(tmp_path / "a.npz", src=[0], dst=[1])
    (
        file(BANNER + "general\n2 2 1\n1 2 1\n", "m.mtx"),
        file("1,2"),
        file('{"1":[1],"2":[]}', "x.json"),
    )
    script = f"""
import sys; sys.modules["pyarrow"] = None
import gdsl
for path in ("a.npz", {str(FORMAT_1)!r}): gdsl.load_dataset(path)
print(gdsl.load_dataset("m.mtx", features="x.json").num_features)
gdsl.load_dataset("edges.csv")
"""
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.stdout == "2\n" and "gdsl[tables]" in done.stderr


def test_converted_format_1():
    data = gdsl.load_dataset(FORMAT_1)
    assert weighted(data) == [(0, 1, 2), (2, 0, 0.5)] and data.ids.tolist() == ["007", "=1+1", "é"]
    assert data.x.tolist() == [[1], [2], [3]] and isinstance(data.x, np.memmap)
    assert (data.y.tolist(), data.class_names) == ([1, -1, 0], ("a", "b"))


def test_converting_keeps_everything(pack, tmp_path):
    first = gdsl.load_dataset(pack(TU))
    first.x = scipy.sparse.csr_matrix(first.x)
    converted.write(first, tmp_path / "out")
    again = gdsl.load_dataset(tmp_path / "out")
    assert weighted(again) == weighted(first) and (again.x != first.x).nnz == 0
    for name in vars(first).keys() - {"graph", "x", "format"}:
        np.testing.assert_equal(getattr(again, name), getattr(first, name))


def test_converted_edges_are_grouped_both_ways(tmp_path):
    graph = skewed_graph(50, 400)
    converted.write(Dataset(graph), tmp_path / "out")
    listed = converted.manifest(tmp_path / "out")["arrays"]

    def stored(name):
        entry = listed[name]
        return np.fromfile(tmp_path / "out" / f"{name}.npy", entry["dtype"], offset=entry["offset"])

    for side, own, other in (("in", "dst", "src"), ("out", "src", "dst")):
        keys = getattr(graph, own)
        order = np.argsort(keys, kind="stable")
        assert stored(f"{side}_edge").tolist() == order.tolist()
        assert stored(f"{side}_{other}").tolist() == getattr(graph, other)[order].tolist()
        assert (
            stored(f"{side}_offsets").tolist() == np.searchsorted(keys[order], range(51)).tolist()
        )


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda out: (out / "x.npy").unlink(), "damaged"),
        (lambda out: (out / "x.npy").write_bytes(b"short"), r"x\.npy is damaged"),
        (lambda out: np.save(out / "src.npy", np.array([0, 7], "i4")), "only 3 vertices"),
        (lambda out: np.save(out / "train.npy", np.array([0, 7])), "train holds a number"),
        (lambda out: (out / "ids.json").write_text("[]"), "ids has 0 rows"),
        (lambda out: (out / "gdsl.json").write_text("[]"), "damaged"),
        (lambda out: changed(out, version=3), "version 3, which needs a newer gdsl"),
        (lambda out: changed(out, num_nodes=2 * 10**9), "damaged"),
    ],
)
def test_a_damaged_converted_folder(tmp_path, damage, message):
    damage(shutil.copytree(FORMAT_1, tmp_path / "out"))
    with pytest.raises(gdsl.Error, match=message):
        gdsl.load_dataset(tmp_path / "out")


def changed(folder, **facts):
    path = folder / "gdsl.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | facts))


KEYS = "num_nodes", "num_edges", "undirected_pairs", "num_features", "num_classes"
PUBLISHED = {
    "collegemsg/CollegeMsg.txt": ((1899, 59835), {"duplicate_edges": 59835 - 20296}),
    "bitcoin/soc-sign-bitcoinalpha.csv.gz": ((3783, 24186), {"negative": 1536}),
    "bitcoin/soc-sign-bitcoinotc.csv.gz": ((5881, 35592), {"negative": 3563}),
    "tu/MUTAG.zip": ((3371, 7442, 3721, 7, 2), {"num_graphs": 188, "num_edge_features": 4}),
    "tu/PROTEINS.zip": ((43471, 162088, 81044, 4, 2), {"num_graphs": 1113, "isolated_nodes": 5}),
    "matrix-market/karate.mtx": ((34, 156, 78), {}),
    "matrix-market/Erdos971.mtx": ((472, 2628, 1314), {}),
    "matrix-market/GD98_a.mtx": ((38, 50), {}),
    "matrix-market/Ragusa16.mtx": ((24, 81), {}),
    "matrix-market/west0067.mtx": ((67, 294), {}),
    "matrix-market/lp_afiro.mtx": (((27, 51), 102), {}),
    "matrix-market/LFAT5.mtx": ((14, 46, 16), {"self_loops": 14}),
    "matrix-market/rza.mtx": ((3, 6, 3), {"negative": 3}),
    "matrix-market/full.mtx": ((3, 9), {}),
    "matrix-market/full_symmetric.mtx": ((4, 16), {}),
    "snap/as20graph.txt": ((6474, 26467, 12572), {"self_loops": 1323}),
    "snap/Wiki-Vote.txt": ((7115, 103689), {}),
    "snap/out.moreno_taro_taro": ((22, 78), {"symmetric": True}),
    "cora-linqs/cora.zip": ((2708, 5429, 5278, 1433, 7), {}),
    "twitch-ptbr": ((1912, 31299, 31299, 3169), {"classes": {"False": 1251, "True": 661}}),
    "npz/cora_ml.npz": ((2995, 8416), {"num_features": 2879, "num_classes": 7}),
    "umls/umls.tar.gz": (
        (135, 6529),
        {"num_relations": 46, "split": {"train": 5216, "val": 652, "test": 661}},
    ),
    "ogbg-molbace": (
        (51577, 2 * 55768, 55768, 9),
        {
            "num_graphs": 1513,
            "num_edge_features": 3,
            "classes": {"0": 822, "1": 691},
            "split": {"train": 1210, "val": 151, "test": 152},
        },
    ),
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_counts(real, tables, name):
    data = gdsl.load_dataset(real(name))
    facts = summary.facts(data)
    facts["negative"] = 0 if data.edge_attr is None else (data.edge_attr[:, 0] < 0).sum()
    wanted = dict(zip(KEYS, PUBLISHED[name][0])) | PUBLISHED[name][1]
    assert {key: facts[key] for key in wanted} == wanted
    if name.startswith(("cora", "npz")):  # papers cite their own field, if the join is right
        assert (data.y[data.graph.src] == data.y[data.graph.dst]).mean() > 0.75
