"""Several types of vertex and of edge."""

import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse

import gdsl
from gdsl import cli
from gdsl.io import converted, summary
from gdsl.io.pairs import read_pairs

pytest.importorskip("pyarrow", reason="needs the tables extra")
BUYS, SOLD = ("customer", "purchases", "product"), ("product", "rev_purchases", "customer")
FILES = {
    "purchases.csv": "order_id,customer_id,product_id,timestamp,amount\n"
    "90,2,1,1970-01-02 00:00,2.5\n91,1,1,1970-01-01 00:01,\n92,1,2,1970-01-03 00:00,4\n",
    "customers.csv": "name,customer_id,age,since,churned\n"
    "Cy,3,20,1970-01-11,\nBo,2,,1970-01-21,no\nAl,1,40,,yes\n",
    "products.csv": "maker_id,product_id,kind\n2,1,toy\n1,2,book\n",
    "friends.csv": "customer_id,friend_id\n1,3\n",
}
SHOP = {
    "features": {"customer": "customers.csv", "product": "products.csv"},
    "labels": {"customer": "customers.csv"},
    "label_column": "churned",
}


@pytest.fixture(autouse=True)
def shop(file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in FILES.items():
        file(text, name)


def pairs(data, relation):
    graph = data.graphs[relation]
    ends = data.ids[relation[0]][graph.src], data.ids[relation[2]][graph.dst]
    return list(zip(*(end.tolist() for end in ends)))


def check_shop(data):
    assert list(data.graphs) == [BUYS, SOLD] and data.target_type == "customer"
    assert {k: v.tolist() for k, v in data.ids.items()} == {
        "customer": [1, 2, 3],
        "product": [1, 2],
    }
    assert pairs(data, BUYS) == [(2, 1), (1, 1), (1, 2)] == [p[::-1] for p in pairs(data, SOLD)]
    assert data.feature_names["customer"] == ("age", "age missing", "since", "since missing")
    assert data.x["customer"].tolist() == [[40, 0, 15, 1], [30, 1, 20, 0], [20, 0, 10, 0]]
    assert data.x["product"].tolist() == [[2, 0, 1], [1, 1, 0]]
    assert (data.y.tolist(), data.class_names) == ([1, 0, -1], ("no", "yes"))
    assert sorted([*data.train, *data.val, *data.test]) == [0, 1]
    for relation in (BUYS, SOLD):
        assert data.edge_time[relation].tolist() == [86_400, 60, 172_800]
        assert data.edge_attr[relation].tolist() == [[2.5, 0], [0, 1], [4, 0]]


def test_each_type_has_its_own_ids_and_table():
    data = gdsl.load_dataset("purchases.csv", **SHOP)
    check_shop(data)
    assert "customer (3), product (2)" in data.notes[0]
    check_shop(gdsl.load_dataset("purchases.csv", **SHOP | {"labels": None}))
    check_shop(gdsl.load_dataset(["purchases.csv"], **SHOP | {"labels": "customers.csv"}))


@pytest.mark.parametrize(
    ("text", "types"),
    [
        ("product_id,customer_id\n1,1\n", ["customer", "product"]),
        ("Gene ID,DiseaseKey\n1,1\n", ["gene", "disease"]),
        ("firm,city\nAcme,Ulm\n", ["firm", "city"]),
        (":START_ID(Shop),:END_ID(Van)\n1,1\n", ["shop", "van"]),
        ("regulator,gene\nmyc,ras\nras,p53\n", None),
        *((f"{names}\n1,2\n2,3\n", None) for names in ("payer_id,payee_id", "src,dst", "3,1")),
        *((f"{names}\n1,2\n", None) for names in ("user1,user2", "from_city,to_city", "u,v")),
    ],
)
def test_auto_makes_types_of_different_things(file, text, types):
    data = gdsl.load_dataset(file(text), auto=True, header=text[0] != "3")
    assert (list(data.ids) if data._is_typed else None) == types
    assert not gdsl.load_dataset(file(text), header=text[0] != "3")._is_typed


def test_one_table_for_both_ends_keeps_one_set_of_ids(file):
    edges, nodes = file("cat,dog\n1,2\n"), file("id,age\n1,5\n2,\n", "x.csv")
    assert gdsl.load_dataset(edges, features=nodes, auto=True).x.tolist() == [[5, 0], [5, 1]]


def test_several_relations(file):
    file("who;how;what\n3;view;2\n1;cart;2\n1;view;1\n", "log.csv")
    files = {"purchases": "purchases.csv", "knows": "friends.csv", "log": "log.csv"}
    options = {"src_type": {"log": "customer"}, "dst_type": {"log": "product"}}
    data = gdsl.load_dataset(files, **options, relation_column={"log": "how"})
    assert len(data.graphs) == 8 and data._target_relation == BUYS and data.x == {}
    assert pairs(data, ("customer", "view", "product")) == [(3, 2), (1, 1)]
    assert pairs(data, ("customer", "rev_knows", "customer")) == [(3, 1)]
    assert list(data.edge_time) == [BUYS, SOLD]
    data = gdsl.load_dataset(["purchases.csv", "friends.csv"], auto=True, undirected=True)
    friends = ("customer", "friends", "customer")
    assert list(data.graphs) == [BUYS, SOLD, friends]
    assert pairs(data, friends) == [(1, 3), (3, 1)]


def test_several_files_without_types_are_one_graph(file, edges_of):
    files = {"a": file("src,dst,w\n1,2,5\n", "a.csv"), "b": file("2 3\n3 1\n", "b.txt")}
    data = gdsl.load_dataset(files)
    assert edges_of(data) == [(1, 2), (2, 3), (3, 1)] and not data._is_typed
    assert (data.relation_names, data.edge_type.tolist()) == (("a", "b"), [0, 1, 1])
    assert data.edge_attr.tolist() == [[5], [0], [0]]


def test_times_and_a_given_split_of_one_graph(file):
    edges = file("src,dst,day,Split\n1,2,03/04/1970,test\n2,3,01/01/1970,train\n")
    options = {"time_column": "day", "undirected": True}
    data = gdsl.load_dataset(edges, **options, time_format="%d/%m/%Y")
    assert (data.edge_time // 86_400).tolist() == [92, 0, 92, 0] and data.edge_attr is None
    assert (data.level, data.train.tolist(), data.test.tolist()) == ("edge", [1], [0])
    with pytest.raises(gdsl.Error, match=r"line 2.*--time-format"):
        gdsl.load_dataset(edges, **options)


@pytest.mark.parametrize("day", ["2 Feb 1970", "February 2, 1970", "02-feb-1970 00:00", "1970/2/2"])
def test_dates_with_the_name_of_a_month(file, day):
    data = gdsl.load_dataset(file(f'src,dst,sent\n1,2,"{day}"\n'), auto=True)
    assert data.edge_time.tolist() == [32 * 86_400]


def test_the_types_that_are_named_choose_the_direction():
    data = gdsl.load_dataset("purchases.csv", src_type="product")
    assert pairs(data, ("product", "purchases", "customer")) == [(1, 2), (1, 1), (2, 1)]


def test_lists_of_items_in_a_split(file):
    file("0 0 1\n1 1\n2\n", "visits/train.txt")
    file("0 2\n1 0\n", "visits/test.txt")
    data = gdsl.load_dataset("visits", adjacency_list=True, src_type="user", dst_type="item")
    found = pairs(data, ("user", "visits", "item"))
    assert [found[k] for k in data.train] == [(0, 0), (0, 1), (1, 1)]
    assert [found[k] for k in data.test] == [(0, 2), (1, 0)]
    assert data.ids["user"].tolist() == [0, 1, 2]


def test_matrices_and_arrays_go_by_row_number(file):
    scipy.sparse.save_npz("wrote.npz", scipy.sparse.csr_matrix([[0, 1, 0], [1, 1, 0], [0, 0, 0]]))
    np.save("x.npy", np.arange(6).reshape(3, 2))
    np.save("y.npy", [1.0, 0, 1])
    np.save("train.npy", [2])
    split = ["train.npy", file("id\n0\n", "val.txt"), file("1", "test.txt")]
    tables = {"features": {"paper": "x.npy"}, "labels": {"paper": "y.npy"}}
    data = gdsl.load_dataset(
        "wrote.npz", src_type="paper", dst_type="author", split=split, **tables
    )
    assert pairs(data, data._target_relation) == [(0, 1), (1, 0), (1, 1)]
    assert data.graph.num_nodes == (3, 3)
    assert (data.x["paper"][2].tolist(), data.y.tolist()) == ([4, 5], [1, 0, 1])
    assert [part.tolist() for part in (data.train, data.val, data.test)] == [[2], [0], [1]]


def test_a_schema_reads_new_files_as_the_first(file):
    schema = json.loads(json.dumps(gdsl.load_dataset("purchases.csv", **SHOP).schema))
    edges = file("amount,product_id,timestamp,customer_id\n1,7,1970-01-01,7\n", "may.csv")
    features = {
        "customer": file("customer_id,since,age,churned\n7,1970-01-02,,no\n", "c.csv"),
        "product": file("product_id,kind,maker_id\n7,lamp,\n", "p.csv"),
    }
    data = gdsl.load_dataset(edges, features=features, schema=schema)
    assert pairs(data, BUYS) == [(7, 7)] and data.edge_attr[BUYS].tolist() == [[1, 0]]
    assert data.x["customer"].tolist() == [[30, 1, 1, 0]]
    assert data.x["product"].tolist() == [[1.5, 0, 0]] and data.edge_time[BUYS].tolist() == [0]
    with pytest.raises(gdsl.Error, match="--features product=FILE"):
        gdsl.load_dataset(edges, features={"customer": "c.csv"}, schema=schema)
    with pytest.raises(gdsl.Error, match="had the relations purchases"):
        gdsl.load_dataset([edges, "friends.csv"], features=features, schema=schema)


def test_a_schema_keeps_or_withholds_prefixes(file):
    apart, colliding = file("user,item\n1,2\n", "a.csv"), file("user,item\n1,1\n", "b.csv")
    schemas = [gdsl.load_dataset(path).schema for path in (apart, colliding)]
    assert gdsl.load_dataset(colliding, schema=schemas[0]).ids.tolist() == [1]
    assert gdsl.load_dataset(apart, schema=schemas[1]).ids.tolist() == ["item:2", "user:1"]


def test_pairs_are_of_the_first_relation(file):
    data = gdsl.load_dataset("purchases.csv", **SHOP)
    assert [end.tolist() for end in read_pairs(file("3,1\n1,2\n"), data)] == [[2, 0], [0, 1]]
    with pytest.raises(gdsl.Error, match="line 1: the id 3 is not a product"):
        read_pairs(file("1,3\n"), data)


def run(line, capsys):
    with pytest.raises(SystemExit) as stop:
        cli.main(shlex.split(line))
    printed = capsys.readouterr()
    return stop.value.code, printed.out + printed.err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--features client=customers.csv", "'client', which has no edges.*purchases.csv, line 1"),
        ("--features product=customers.csv", "customers.csv, line 1.*for the type product"),
        ("--features product=other.csv", "purchases.csv, line 2: the id 1 has no row in other"),
        ("--labels product=other.csv", "other.csv, line 2: the id 77 is not in the edges"),
        ("--labels other.csv --auto", "--labels customer=other.csv"),
        ("--labels product=other.csv --labels customer=other.csv", "those of one type"),
        ("--src-type buys=customer", "names the table 'buys'"),
        ("--edges other.csv --auto", "--src-type other=TYPE"),
        ("--edges rev_purchases=other.csv --src-type rev_purchases=product "
         "--dst-type rev_purchases=customer", "names the reverse"),
        ("--edges purchases=friends.csv", "--edges is given twice for purchases"),
        ("--features customers.csv --features products.csv", "--features TYPE=FILE"),
        ("--features product=a.csv --features product=b.csv", "twice for product"),
        ("--src-type a --src-type b", "--src-type has several values"),
        ("--header edges=yes --header edges=no", "several values for edges"),
        ("--fill zero --fill mean", "--fill is given twice"),
    ],
)  # fmt: skip
def test_bad_input(file, capsys, options, message):
    file("id,y\n77,1\n78,0\n", "other.csv")
    code, said = run(f"info --edges purchases.csv {options}", capsys)
    assert code == 1 and re.search(message, said), said


def test_a_typed_folder_is_converted_and_replaced(capsys):
    tables = "--features customer=customers.csv --features product=products.csv"
    line = f"convert --edges purchases.csv out {tables} --label-column churned --overwrite"
    assert [run(line, capsys)[0] for _ in range(2)] == [0, 0]
    check_shop(data := gdsl.load_dataset("out"))
    check_shop(gdsl.load_dataset("out", schema=data.schema, auto=True))
    facts = json.loads(run("info out --json", capsys)[1])
    assert (facts["types"]["product"]["num_nodes"], facts["num_edges"]) == (2, 3)
    Path("out/type_0/mine.txt").touch()
    assert "would lose mine.txt" in run(line, capsys)[1]
    shutil.copytree("out/type_1", "out/type_0", dirs_exist_ok=True)
    with pytest.raises(gdsl.Error, match="damaged"):
        gdsl.load_dataset("out")


def test_version_2_of_the_converted_format_still_opens():
    check_shop(gdsl.load_dataset(Path(__file__).parent / "converted_format_2"))


def test_times_and_targets_of_one_graph_are_converted():
    converted.write(gdsl.load_dataset("purchases.csv", time_column="timestamp"), "out")
    data = gdsl.load_dataset("out")
    assert data.edge_time.tolist() == [86_400, 60, 172_800]
    assert data.ids[data.is_target].tolist() == ["product:1", "product:2"]


def test_acm(real):
    folder = real("acm")
    data = gdsl.load_dataset(
        [folder / "pa.txt", folder / "ps.txt"],
        src_type="paper",
        dst_type={"pa": "author", "ps": "subject"},
        features={"paper": folder / "p_feat.npz"},
        labels={"paper": folder / "labels.npy"},
        split=[folder / f"{part}_20.npy" for part in ("train", "val", "test")],
    )
    facts = summary.facts(data)
    assert [each["num_nodes"] for each in facts["types"].values()] == [4019, 7167, 60]
    assert [each["num_edges"] for each in facts["relations"]] == [13407, 4019]
    assert (data.num_features, np.bincount(data.y[data.train]).tolist()) == (1902, [20] * 3)


def test_gowalla(real):
    data = gdsl.load_dataset(
        real("gowalla/test.txt"), adjacency_list=True, src_type="user", dst_type="item"
    )
    assert (data.graph.num_src, data.graph.num_edges) == (29858, 217242)


def test_minesweeper(real):
    data = gdsl.load_dataset(
        path := real("minesweeper/minesweeper.npz"), undirected=True, auto=True
    )
    assert (data.graph.num_edges, data.num_features, data.num_classes) == (2 * 39402, 7, 2)
    assert data.test.tolist() == np.flatnonzero(np.load(path)["test_masks"][0]).tolist()
