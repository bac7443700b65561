import json

import numpy as np
import pytest

import gdsl
from gdsl.io.dataset import Dataset
from gdsl.io.splits import stratified_split

pytest.importorskip("pyarrow", reason="needs the tables extra")
nan = np.nan


@pytest.fixture
def load(file):
    """The path 1, 2, 3, 10, with tables given as text."""

    def read(features=None, labels=None, edges="1,2\n2,3\n3,10\n", **options):
        for name, text in (("features", features), ("labels", labels)):
            options[name] = text and file(text, f"{name}.{'json' if text[0] == '{' else 'csv'}")
        return gdsl.load_dataset(file(edges), **options)

    return read


@pytest.mark.parametrize(
    "text",
    [
        "id,a,b\n10,4,0.5\n2,2,1.5\n1,1,2.5\n3,3,3.5\n",
        "10,4,0.5\n2,2,1.5\n1,1,2.5\n3,3,3.5\n",
        "Sheet 1\n\nA;B;Node ID\r\n4;0,5;10\r\n2;1,5;2\r\n1;2,5;1\r\n3;3,5;3\r\n;;\r\n",
        ",0,1\n10,4,0.5\n2,2,1.5\n1,1,2.5\n3,3,3.5\n",
        "id,0,1\n10,4,0.5\n2,2,1.5\n1,1,2.5\n3,3,3.5\n",
        ",paper,a,b\n0,10,4,0.5\n1,2,2,1.5\n2,1,1,2.5\n3,3,3,3.5\n",
        ",Values,\nid,a,b\n10,4,0.5\n2,2,1.5\n1,1,2.5\n3,3,3.5\n",
        '{"10": [4, 0.5], "2": [2, 1.5], "1": [1, 2.5], "3": [3, 3.5]}',
    ],
)
def test_features_are_joined_by_id(load, text):
    data = load(text)
    assert data.ids.tolist() == [1, 2, 3, 10] and data.x.dtype == np.float32
    assert data.x.tolist() == [[1, 2.5], [2, 1.5], [3, 3.5], [4, 0.5]]


def test_a_row_without_edges_is_an_isolated_vertex(load, edges_of):
    data = load("5,50\n1,10\n2,20\n3,30\n10,100\n", "5,a\n1,b\n")
    assert data.x.ravel().tolist() == [10, 20, 30, 50, 100]
    assert edges_of(data) == [(1, 2), (2, 3), (3, 10)] and data.y.tolist() == [1, -1, -1, 0, -1]


def test_categories_and_truths(load):
    text = "id,colour,member,zip\n1,red,Yes,7\n2,blue,no,10\n3,red,NO,7\n10,green,yes,7\n"
    data = load(text, categorical="zip")
    names = "colour=blue colour=green colour=red member zip=7 zip=10"
    assert data.feature_names == tuple(names.split())
    assert data.x[:2].tolist() == [[0, 0, 1, 1, 1, 0], [1, 0, 0, 0, 0, 1]]


def test_gaps_are_filled_only_when_asked(load):
    text = "id,a\n1,1\n2,\n3,NA\n10,5\n"
    assert load(text, fill="mean").x.ravel().tolist() == [1, 3, 3, 5]
    assert load("id,a\n1,1\n10,5\n", fill="zero").x.ravel().tolist() == [1, 0, 0, 5]


def test_a_label_is_never_a_feature(load, file):
    sheet = "id,a,Kind\n1,1,0\n2,2,1\n3,3,0\n10,4,1\n"
    same = {"edges": "1,2\n2,3\n3,10\n", "label_column": "kind"}
    for data in (load(sheet, **same), load(sheet, sheet, **same)):
        assert data.feature_names == ("a",) and data.y.tolist() == [0, 1, 0, 1]


@pytest.mark.parametrize(
    ("cells", "options", "kind", "names", "y"),
    [
        ("b a b _", {}, "classes", "a b", [1, 0, 1, -1]),
        ("b NA none b", {}, "classes", "b none", [0, -1, 1, 0]),
        ("EU NA EU AS", {"unlabelled": ""}, "classes", "AS EU NA", [1, 2, 1, 0]),
        ("b ? x unknown", {"unlabelled": ["unknown", "?"]}, "classes", "b x", [0, -1, 1, -1]),
        ("Cat cat cat dog", {"letter_case": "fold"}, "classes", "cat dog", [0, 0, 0, 1]),
        ("A a a A", {"letter_case": "keep"}, "classes", "A a", [0, 1, 1, 0]),
        ("True false TRUE True", {}, "classes", "false True", [1, 0, 1, 1]),
        ("1 -1 1 -1", {}, "classes", "-1 1", [1, 0, 1, 0]),
        ("10 2 10.0 _", {}, "classes", "2 10", [1, 0, 1, -1]),
        ("01 02 01 1", {}, "classes", "01 1 02", [0, 2, 0, 1]),
        ("0 1 -1 1", {"unlabelled": -1}, "classes", "0 1", [0, 1, -1, 1]),
        ("1.5 2 _ -3", {}, "regression", "label", [[1.5], [2], [nan], [-3]]),
        ("1 2 1 2", {"label_type": "regression"}, "regression", "label", [[1], [2], [1], [2]]),
        ("1.5 2 1.5 2", {"label_type": "classes"}, "classes", "1.5 2", [0, 1, 0, 1]),
        ("a;b b _ a", {}, "multilabel", "a b", [[1, 1], [0, 1], [nan, nan], [1, 0]]),
        ("1|2 2 1 1", {}, "multilabel", "1 2", [[1, 1], [0, 1], [1, 0], [1, 0]]),
    ],
)
def test_labels(load, cells, options, kind, names, y):
    rows = [f"{v},{cell.strip('_')}\n" for v, cell in zip((1, 2, 3, 10), cells.split())]
    data = load(None, "id,label\n" + "".join(rows[::-1]), **options)
    assert (data.label_type, data.class_names) == (kind, tuple(names.split()))
    np.testing.assert_array_equal(data.y, y)
    assert sorted([*data.train, *data.val, *data.test]) == np.flatnonzero(data.labelled).tolist()


def test_several_label_columns_and_a_given_split(load):
    data = load(None, "id,p,q,Split\n2,1,0,test\n1,1,1,Train\n3,0,,valid\n")
    np.testing.assert_array_equal(data.y, [[1, 1], [1, 0], [0, nan], [nan, nan]])
    assert (data.label_type, data.class_names) == ("multilabel", ("p", "q"))
    assert [part.tolist() for part in (data.train, data.val, data.test)] == [[0], [2], [1]]


def test_the_label_among_unknown_names_is_the_first_of_yes_and_no(load):
    data = load(None, "id,days,left,paid\n1,40,no,True\n2,7,yes,True\n3,9,,False\n")
    assert data.y.tolist() == [0, 1, -1, -1]
    assert any("Warning" in note and "'left'" in note for note in data.notes)


def test_a_header_that_could_be_a_row(load):
    with pytest.raises(gdsl.Error, match="--header"):
        load("gene,2019,2020,2021\nann,1,5,2\nbob,4,4,4\n", edges="from,to\nann,bob\n")
    with pytest.raises(gdsl.Error, match="--header"):
        load(None, "name,label\nann,x\n", "from,to\nann,name\n")


def test_the_ids_need_not_come_first(load):
    assert load(None, "label,paper\n2,1\n1,2\n").class_names == ("1", "2")
    assert load("id,a\n7,1\n", edges="src,dst\n").x.tolist() == [[1]]


@pytest.mark.parametrize("header", ["", "who,what\n"])
def test_known_ids_tell_a_row_from_a_header(load, header):
    data = load(None, header + "ann,x\ncy,y\nbob,x\n", "from,to\nann,bob\nbob,cy\n")
    assert data.y.tolist() == [0, 0, 1]


@pytest.mark.parametrize(
    ("features", "labels", "message"),
    [
        ("id,a\n1,1\n2,1\n10,1\n", None, r"edges\.csv, line 2: the id 3 has no row in .*features"),
        ("id,a\n01,1\n2,1\n3,1\n10,1\n", None, "line 1: the id 1 has no row.*There is '01'"),
        ("id,a\n1,1\n2,1\n\n1,1\n", None, r"features\.csv, line 5: the id 1 is a dup.* line 2"),
        ("id,a\n1,1\n2,\n3,1\n10,1\n", None, "line 3: column 'a' is empty.*--fill"),
        ("id,a\n1,1\n2,1O\n3,1\n10,1\n", None, "line 3: column 'a' is '1O'"),
        ("id,a\n1,1 kg\n2,2 kg\n3,1 kg\n10,1 kg\n", None, "line 2.*not a plain number"),
        ("id;a\n1;1,5\n2;2.5\n3;1,25\n10;1\n", None, "line 3: column 'a' is '2.5'"),
        ("id,a,b\n1,1,1\n2,1\n3,1,1\n10,1,1\n", None, r"features\.csv, line 3 has 2 cells"),
        ("id,a,a\n1,1,1\n", None, "two columns named 'a'"),
        ('{"1": [1],\n"2": [],\n"1": [2, 3]}', None, "line 3: the id 1 is a duplicate"),
        ('{"1": [1],\n"2": null}', None, "line 2: the features of '2'"),
        ('{"1": [1, 5], "2": [2, 7]}', None, "--lists ids or --lists values"),
        ('{"1": [1, 99999999999], "2": []}', None, "past the limit"),
        ('{"1": [1, "n/a"], "2": []}', None, "'n/a' among numbers"),
        (None, "id,label\n1,a\n99,b\n", r"labels\.csv, line 3: the id 99 is not in the edges"),
        (None, "id,parent_id,y\n1,2,a\n2,3,b\n33,1,a\n", "line 4: the id 33"),
        (None, "id,label\n1,a\n1,b\n", "line 3: the id 1 is a duplicate"),
        (None, "id,label\n1,cat\n2,Cat\n", "--letter-case fold"),
        (None, "id,label\n1,cat\n2,cat.\n", "--letter-case fold"),
        (None, "id,label\n1,EU\n2,NA\n", "line 3.*--unlabelled"),
        (None, "id,label\n1,0\n2,-1\n3,1\n", "--unlabelled=-1"),
        (None, "id,label\n1,120\n2,87\n3,4000\n", "--label-type classes or --label-type regr"),
        (None, 'id,label\n1,"1,2"\n2,3\n', "line 2.*--label-type multilabel"),
        (None, "id,label\n1,1.5\n2,2.5\n3,oops\n", "line 4.*'oops'"),
        (None, "id,p,q\n1,a,3\n", "--label-column"),
        (None, "id,label\n1,\n2,\n", "holds no label"),
        (None, "id,label,split\n1,a,tset\n", "line 2.*not train, val or test"),
    ],
)
def test_a_fault_is_named(load, features, labels, message):
    with pytest.raises(gdsl.Error, match=message):
        load(features, labels)


def test_json_lists_of_feature_ids(load):
    data = load('{"10": [2, 0, 2], "1": [], "2": [1], "3": [0, 3]}')
    assert data.x.toarray().tolist() == [[0, 0, 0, 0], [0, 1, 0, 0], [1, 0, 0, 1], [1, 0, 1, 0]]
    new = '{"1": [1, 9], "2": []}'
    with pytest.raises(gdsl.Error, match="include 9, which is new"):
        load(new, edges="1,2", schema=data.schema)
    assert load(new, edges="1,2", schema=data.schema, fill="zero").x.shape == (2, 4)


def test_a_schema_encodes_a_new_graph_as_the_first(load):
    features = "id,age,colour\n1,10,red\n2,,blue\n3,30,green\n10,20,red\n"
    first = load(features, "1,a\n2,b\n3,c\n", fill="mean")
    options = {"edges": "7,8\n", "schema": json.loads(json.dumps(first.schema))}
    new = load("Colour,extra,id,age\nred,1,8,\ngreen,2,7,5\n", "8,c\n", **options)
    assert new.feature_names == first.feature_names and new.class_names == ("a", "b", "c")
    assert new.x.tolist() == [[5, 0, 1, 0], [20, 0, 0, 1]] and new.y.tolist() == [-1, 2]
    with pytest.raises(gdsl.Error, match="lacks the feature 'age'"):
        load("id,colour\n7,red\n8,red\n", **options)
    with pytest.raises(gdsl.Error, match=r"line 1.*not a class of the first"):
        load(None, "7,z\n", **options)
    options["schema"] = load(features.replace(",,", ",1,")).schema
    with pytest.raises(gdsl.Error, match=r"line 3.*'pink'.*never had"):
        load("id,age,colour\n7,1,red\n8,1,pink\n", **options)


@pytest.mark.parametrize(
    ("edges", "features"),
    [
        ("src,dst\n4,2\n1,3\n", "id,mol,a\n1,p,10\n2,q,30\n3,p,20\n4,q,40\n"),
        ("mol,src,dst\nq,2,1\np,1,2\n", "mol,id,a\np,1,10\nq,1,30\np,2,20\nq,2,40\n"),
    ],
)
def test_many_graphs_from_tables(load, edges, features):
    data = load(features, "mol,label\nq,toxic\np,safe\n", edges, graph_column="mol")
    assert (data.level, data.graph_names.tolist(), data.y.tolist()) == ("graph", ["p", "q"], [0, 1])
    assert data.x.ravel().tolist() == [10, 20, 30, 40]
    assert (data.graph.src.tolist(), data.graph.dst.tolist()) == ([0, 3], [1, 2])
    assert (data.node_offsets.tolist(), data.edge_offsets.tolist()) == ([0, 2, 4], [0, 1, 2])


def test_an_edge_between_two_graphs(load):
    with pytest.raises(gdsl.Error, match="line 3 joins a vertex of graph p to one of graph q"):
        load("id,mol,a\n1,p,1\n2,p,1\n3,p,1\n10,q,1\n", graph_column="mol")


def test_the_split_is_seeded_and_ignores_the_order_of_rows(load, rng):
    rows = [f"v{v},{'ab'[v % 10 == 0]}\n" for v in range(200)]
    edges = "".join(f"v{v},v{v + 1}\n" for v in range(200))
    first, again = (load(None, "".join(r), edges) for r in (rows, rng.permutation(rows)))
    counts = [np.bincount(first.y[p]).tolist() for p in (first.train, first.val, first.test)]
    assert counts == [[126, 14], [27, 3], [27, 3]]
    assert first.test.tolist() == again.test.tolist()
    assert first.test.tolist() != load(None, "".join(rows), edges, split_seed=1).test.tolist()
    assert len(load(None, "".join(rows), edges, split=(0.5, 0, 0.5)).test) == 100


@pytest.mark.parametrize("seed", range(20))
def test_a_split_keeps_each_class_in_proportion(seed):
    rng = np.random.default_rng(seed)
    y = rng.zipf(1.5, rng.integers(1, 400)) % 30 - 1
    parts = stratified_split(Dataset(gdsl.Graph([], [], len(y)), y=y), seed=seed)
    assert sorted(np.concatenate(parts)) == np.flatnonzero(y >= 0).tolist()
    total, *counts = (np.bincount(y[p], minlength=30) for p in (y >= 0, *parts))
    assert (counts[0][total > 0] > 0).all() and (np.min(counts, 0)[total > 2] > 0).all()
    assert np.abs(counts - np.outer([0.7, 0.15, 0.15], total)).max() < 2
