"""Files in the forms that people have them: a sample of each kind, and then its relatives."""

import datetime
import io
import zipfile
from pathlib import Path

import numpy as np
import pytest
import scipy.io
import scipy.sparse

import gdsl

pytest.importorskip("pyarrow", reason="needs the tables extra")
nx = pytest.importorskip("networkx", reason="needs the tables extra")
HERE = Path(__file__).parent / "ordinary"
PATH = "source,target\n0,1\n1,2\n"


def load(name, **options):
    return gdsl.load_dataset(HERE / name, **options)


def dense(x):
    return (x.toarray() if scipy.sparse.issparse(x) else x).tolist()


def test_classes_from_0():
    data = load("classes_from_0")
    assert (data.label_type, data.y.tolist()) == ("classes", [0, 1, 2] * 4)


@pytest.mark.parametrize("labels", [[1, 2, 3], [0, 1, 2, 3], [5, 7, 9] * 2, list(range(30)) * 2])
def test_two_signs_of_classes_are_enough(file, labels):
    edges = file("".join(f"{v},{v + 1}\n" for v in range(len(labels))))
    rows = file("id,label\n" + "".join(f"{v},{y}\n" for v, y in enumerate(labels)), "y.csv")
    assert gdsl.load_dataset(edges, labels=rows).num_classes == len(set(labels))


def test_orders(edges_of):
    data = load("orders.csv")
    assert edges_of(data) == [("c1", "p1"), ("c2", "p1"), ("c1", "p2"), ("c3", "p2")]
    assert data.edge_feature_names == ("quantity",)
    assert data.ids[data.is_target].tolist() == ["p1", "p2"]


@pytest.mark.parametrize(
    "text",
    [
        "InvoiceNo,CustomerID,ProductID\n1,a,x\n1,b,y\n",
        "transaction_id,payer_id,payee_id,amount\n1,a,x,3\n2,b,y,4\n",
        "txn,payer,payee\n1,a,x\n2,b,y\n",
        "rating_id,user_id,movie_id,rating\n1,a,x,5\n2,b,y,4\n",
        "order_id,order_date,customer,product\n1,2024-01-01,a,x\n2,2024-01-01,b,y\n",
        "order_id,quantity,customer_id,product_id\n1,4,a,x\n2,4,b,y\n",
        "order_id,customer_id,store_id,product_id\n1,a,7,x\n2,b,7,y\n",
        "order_id,customer_id,customer_name,product_id\n1,a,Ann,x\n2,b,Bo,y\n",
        "date,customer_id,product_id\n2024-01-01,a,x\n2024-01-01,b,y\n",
        "returned,quantity,product_id,customer_id,order_id\n0,1,x,a,1.0\n0,1,y,b,2.0\n",
        "campaign_id,user_id,product_id\n7,a,x\n7,b,y\n",
        "id,patient_id,drug_id\n1,a,x\n2,b,y\n",
        "ticket_id,customer_id,product_id\n1,a,x\n2,b,y\n",
        "order_id,product_id,quantity\na,x,1\nb,y,1\n",
        "employee_id,manager_id,team_id\na,x,1\nb,y,1\n",
    ],
)
def test_the_id_of_a_row_is_no_end(file, edges_of, text):
    assert edges_of(gdsl.load_dataset(file(text))) == [("a", "x"), ("b", "y")]


@pytest.mark.parametrize("header", ["order_id,who,what", "ticket_id,agent_id,team_id"])
def test_what_may_be_the_id_of_a_row_is_asked_about(file, header):
    with pytest.raises(gdsl.Error, match="--src-column"):
        gdsl.load_dataset(file(f"{header}\n1,a,x\n2,a,y\n"))


def test_shared_ids():
    data = load("shared_ids.csv")
    assert data.ids.tolist() == ["customer:1", "customer:2", "customer:3", "product:1", "product:2"]
    assert (data.graph.src.tolist(), data.graph.dst.tolist()) == ([0, 0, 1, 2], [3, 4, 3, 4])
    assert not data._is_typed and data.is_target.tolist() == [False] * 3 + [True] * 2


@pytest.mark.parametrize(
    ("header", "count"),
    [
        *((pair, 4) for pair in ("user,item", "userId,movieId", "User-ID,ISBN", "itemid,userid")),
        *((pair, 2) for pair in ("payer_id,payee_id", "user_id,friend_id", "src,dst", "cat,dog")),
    ],
)
def test_only_a_known_pair_gets_prefixes(file, header, count):
    assert gdsl.load_dataset(file(f"{header}\n1,2\n2,1\n")).graph.num_nodes == count
    assert gdsl.load_dataset(file(f"{header}\n1,3\n2,4\n")).ids.tolist() == [1, 2, 3, 4]


def test_tables_join_prefixed_ids_by_their_column(file):
    from gdsl.io.pairs import read_pairs

    data = load("shared_ids.csv", labels=file("product_id,label\n2,a\n1,b\n"))
    assert data.y.tolist() == [-1, -1, -1, 1, 0]
    sizes = load("shared_ids.csv", features=file("product_id,size\n2,7\n1,8\n")).x
    assert sizes.ravel().tolist() == [0, 0, 0, 8, 7]
    for text in ("3,1\n", "source,target\ncustomer:3,product:1\n", "product,customer\n1,3\n"):
        assert [end.tolist() for end in read_pairs(file(text), data)] == [[2], [3]]
    with pytest.raises(gdsl.Error, match=r"line 2.*--labels customer=FILE"):
        load("shared_ids.csv", labels=file("id,label\n2,a\n1,b\n"))


@pytest.mark.parametrize(("schema", "ends"), [({}, ["c", "p"]), ({"version": 1}, ["p", "c"])])
def test_pairs_run_the_way_that_the_edges_did(file, schema, ends):
    from gdsl.io.pairs import read_pairs

    data = gdsl.load_dataset(path := file("product,customer\np,c\n"), schema=schema)
    assert data.ids[np.ravel(read_pairs(path, data))].tolist() == ends
    assert data.ids[[*data.graph.src, *data.graph.dst]].tolist() == ends


def test_gephi_edges(file, edges_of):
    data = load("gephi/edges.csv")
    assert edges_of(data) == [(0, 1), (1, 2), (2, 3), (1, 0), (2, 1), (3, 2)]
    assert (data.edge_feature_names, data.edge_type) == (("Weight",), None)
    assert data.edge_attr.ravel().tolist() == [1, 2, 1] * 2
    mixed = "Source,Target,Type,Id,Label,timeset,Weight\na,b,Directed,e0,,,1\nb,c,undirected,e1,,,2"
    data = gdsl.load_dataset(file(mixed))
    assert edges_of(data) == [("a", "b"), ("b", "c"), ("c", "b")]
    assert data.edge_attr.tolist() == [[1], [2], [2]]


def test_gephi_nodes():
    nodes = HERE / "gephi/nodes.csv"
    with pytest.raises(gdsl.Error, match=r"'Label' holds names.*--label-column"):
        load("gephi/edges.csv", features=nodes, labels=nodes)
    data = load("gephi", label_column="club")
    assert data.y.tolist() == [1, 1, 0, 0] and data.x is None


def test_ratings_bundle(edges_of):
    for name in ("ratings_bundle.zip", "ratings_bundle.zip/m/ratings.csv"):
        pairs = [(f"user:{u}", f"movie:{m}") for u, m in ((1, 1), (1, 2), (2, 3), (2, 1))]
        assert edges_of(load(name)) == pairs


def test_a_file_called_links_must_look_like_edges(file):
    folder = file("bookId,isbn\n1,501\n2,502\n", "b/links.csv").parent
    file("bookId,title\n1,Rain\n2,Fog\n", "b/books.csv")
    with pytest.raises(gdsl.Error, match="Name the file of edges"):
        gdsl.load_dataset(folder)
    for name in ("ratings", "tags"):
        file("userId,bookId\n1,1\n", f"b/{name}.csv")
    with pytest.raises(gdsl.Error, match=r"Name the file of edges, as in .*ratings\.csv"):
        gdsl.load_dataset(folder)
    file(PATH, "b/links.csv")
    assert gdsl.load_dataset(folder).graph.num_edges == 2


def test_several_splits(tmp_path):
    arrays = dict(np.load(HERE / "several_splits.npz"))
    masks = {part: arrays.pop(f"{part}_masks") for part in ("train", "val", "test")}
    np.savez(tmp_path / "rows.npz", **arrays, **{f"{k}_mask": v for k, v in masks.items()})
    np.savez(tmp_path / "columns.npz", **arrays, **{f"{k}_masks": v.T for k, v in masks.items()})
    ids = {f"{k}_indices": np.nonzero(v)[1].reshape(2, -1) for k, v in masks.items()}
    np.savez(tmp_path / "ids.npz", **arrays, **ids)
    for data in map(gdsl.load_dataset, (HERE / "several_splits.npz", *tmp_path.iterdir())):
        assert [p.tolist() for p in (data.train, data.val, data.test)] == [[0, 1, 2, 3], [4], [5]]


def test_geom():
    data = load("geom")
    assert (data.graph.num_nodes, data.graph.num_edges, data.y.tolist()) == (4, 3, [0, 1, 0, 1])
    assert data.x.tolist() == [[1, 0, 0, 1], [0, 1, 0, 0], [0, 0, 1, 1], [1, 1, 0, 0]]


def test_long_features():
    assert dense(load("long_features").x) == [[1, 0, 1], [0, 1, 0], [0, 0, 1]]


@pytest.mark.parametrize(
    "text",
    [
        'id,embedding\n0,"[1.0, 0]"\n1,"[0, 1]"\n2,"[0, 0]"\n',
        "id,features\n0,1 0\n1,0 1\n2,0 0\n",
        "id,v\n0,1;0\n1,0;1\n2,0;0\n",
        "node_id\tfeature(feature_amount:1)\n0\t0,0,0\n1\t1,1,1\n",
        "node_id,feature_id\n0,0\n1,1\n",
        "value;attribute;id\n1;a;0\n0;b;0\n1;b;1\n",
    ],
)
def test_features_without_a_column_each(file, text):
    edges, features = file(PATH), file(text, "x.txt")
    data = gdsl.load_dataset(edges, features=features, fill="zero")
    assert dense(data.x) == [[1, 0], [0, 1], [0, 0]]
    again = gdsl.load_dataset(edges, features=features, fill="zero", schema=data.schema)
    assert dense(again.x) == dense(data.x)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,feature_id,value\n0,1,1\n1,1,1\n0,1,2\n", "line 4.*already gives"),
        ("id,feature_id,value\n0,1,1\n0,2,\n", "line 3.*number is needed"),
        ("id\tf\n0\t1,0,1\n1\t1,0,1,1\n2\t0,0,1\n", "line 3.*have 3 numbers"),
    ],
)
def test_a_fault_in_such_features(file, text, message):
    with pytest.raises(gdsl.Error, match=message):
        gdsl.load_dataset(file(PATH), features=file(text, "x.txt"))


def test_neo4j(file, edges_of):
    data = load("neo4j_rels.tsv")
    assert edges_of(data) == [("shop:1", "van:1"), ("shop:1", "van:2"), ("shop:2", "van:1")]
    assert (data.edge_feature_names, data.edge_attr.tolist()) == (("km",), [[5], [9], [4]])
    edges = file(":START_ID,since:int,:END_ID,:TYPE\na,1,b,KNOWS\nb,2,a,LIKES\n")
    nodes = file("age:float,key:ID,x:IGNORE,:LABEL\n3,b,?,Cat\n4,a,1,Dog\n", "n.csv")
    data = gdsl.load_dataset(edges, features=nodes, labels=nodes)
    assert (data.relation_names, data.feature_names) == (("KNOWS", "LIKES"), ("age",))
    assert (data.x.tolist(), data.y.tolist()) == ([[4], [3]], [1, 0])


@pytest.mark.parametrize("suffix", ["graphml", "gml", "net", "mat"])
def test_tiny_graphs(suffix):
    graph = load(f"tiny.{suffix}").graph
    assert graph.num_nodes == 3
    assert sorted(zip(graph.src, graph.dst)) == [(0, 1), (1, 0), (1, 2), (2, 1)]


def test_adjacency_lists(file, edges_of):
    graph = load("tiny.adjlist").graph
    assert (graph.num_nodes, graph.num_edges) == (4, 8)
    data = gdsl.load_dataset(file("# lists\n1 2 3\n\n2 3\n9\n", "g.txt"), adjacency_list=True)
    assert edges_of(data) == [(1, 2), (1, 3), (2, 3)] and data.ids.tolist() == [1, 2, 3, 9]
    with pytest.raises(gdsl.Error, match=r"line 1.*--separator"):
        gdsl.load_dataset(file("1: 2 3\n2: 3\n", "g.adjlist"))


def test_xyz():
    with pytest.raises(gdsl.Error, match=r"tiny\.xyz is an XYZ file.*examples/"):
        load("tiny.xyz")


@pytest.mark.parametrize("kind", [nx.Graph, nx.DiGraph, nx.MultiDiGraph])
@pytest.mark.parametrize("form", ["graphml", "gexf", "gml", "pajek"])
def test_what_networkx_writes(tmp_path, edges_of, form, kind):
    graph = kind()
    graph.add_nodes_from(
        (name, {"age": 1.5 * k, "club": "ab"[k % 2]}) for k, name in enumerate("wxyzé")
    )
    graph.add_weighted_edges_from(
        [("w", "x", 2.0), ("x", "y", 0.5), ("w", "x", 3.0), ("z", "z", 1.0)]
    )
    if form == "pajek":  # which holds only text
        graph.nodes["w"].clear()
        for _, row in graph.nodes(data=True):
            row.pop("age", None)
    getattr(nx, f"write_{form}")(graph, tmp_path / "graph.txt")
    data = gdsl.load_dataset(tmp_path / "graph.txt")
    found = [(*edge, weight) for edge, (weight,) in zip(edges_of(data), data.edge_attr.tolist())]
    assert sorted(found) == sorted(graph.to_directed().edges(data="weight"))
    assert data.ids.tolist() == list("wxyzé") and data.y is None
    if form != "pajek":
        data = gdsl.load_dataset(tmp_path / "graph.txt", label_column="club")
        assert (data.x.ravel().tolist(), data.y.tolist()) == ([0, 1.5, 3, 4.5, 6], [0, 1, 0, 1, 0])


def test_pajek_with_arcs_and_edges(file, edges_of):
    data = gdsl.load_dataset(file("% a note\r\n*Vertices 4\r\n*Arcs\r\n1 2 5\r\n*Edges\r\n2 3\r\n"))
    assert edges_of(data) == [(1, 2), (2, 3), (3, 2)] and data.graph.num_nodes == 4
    assert data.edge_attr.ravel().tolist() == [5, 1, 1]


BOMB = '<?xml version="1.0"?>\n<!DOCTYPE g [<!ENTITY a "aa"><!ENTITY b "&a;&a;">]>\n<{0}>&b;</{0}>'


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("g.graphml", BOMB.format("graphml"), "line 2 declares the XML entity"),
        ("g.gexf", BOMB.format("gexf").encode("utf-16"), "line 2 declares the XML entity"),
        ("g.graphml", "<graphml>\n<graph/>\n<graph/></graphml>", "line 3 starts a second graph"),
        ("g.graphml", "<graphml>\n<graph>\n</graphml>", "as GraphML: mismatched tag: line 3"),
        ("g.gml", "graph [ node [ id 0 ] edge [ source 0 target 1 ] ]", "undefined target 1"),
        ("g.net", "*Vertices 2\n*Arcs\n1 3\n", "names no vertex"),
        ("g.net", "*Vertices 2\n1 a\n2 a\n*Arcs\n1 2\n", "different names"),
        ("g.net", "*Vertices 3\n*Arcslist\n1 2 3\n", r"\*Arcslist"),
        ("g.net", "*Vertices 99999999\n", "limit|at most"),
        ("g.mat", b"MATLAB 7.3 MAT-file" + bytes(200), "-v7"),
        ("g.mat", (HERE / "tiny.mat").read_bytes()[:200], "as MATLAB"),
    ],
)
def test_a_graph_file_that_is_refused(file, name, text, message):
    with pytest.raises(gdsl.Error, match=f"{name}.*({message})"):
        gdsl.load_dataset(file(text, name))


def test_matlab_variables(tmp_path):
    matrix = scipy.sparse.csc_matrix([[0, 2.0, 0], [0, 0, 3], [0, 0, 0]])
    x, y = np.eye(3, 4), np.array([[1], [2], [1]])
    for k, variables in enumerate(
        [
            {"Network": matrix, "Attributes": scipy.sparse.csc_matrix(x), "Label": y},
            {"Problem": {"name": "p", "roads": matrix.toarray()}, "fea": x, "gnd": y.T * 1.0},
        ]
    ):
        scipy.io.savemat(tmp_path / f"{k}.mat", variables, do_compression=True)
        data = gdsl.load_dataset(tmp_path / f"{k}.mat")
        assert (data.graph.src.tolist(), data.graph.dst.tolist()) == ([0, 1], [1, 2])
        assert (data.edge_attr.tolist(), dense(data.x)) == ([[2], [3]], x.tolist())
        assert [data.class_names[c] for c in data.y] == ["1", "2", "1"]


def workbook(path, **sheets):
    book = pytest.importorskip("openpyxl", reason="needs the test extra").Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def test_workbooks(tmp_path, edges_of):
    day = datetime.datetime(1970, 1, 2)
    edges = [["Trades"], [], ["from", "to", "w", "when"], [1, 2, 1.234, day], [2, 3, 2, day]]
    nodes = [["id", "size"], [3, 0.5], [2, 1], [1, True]]
    book = workbook(tmp_path / "book.xlsx", Edges=edges, Nodes=nodes)
    data = gdsl.load_dataset(book, time_column="when")
    assert edges_of(data) == [(1, 2), (2, 3)] and data.x.ravel().tolist() == [1, 1, 0.5]
    assert data.edge_attr.ravel().tolist() == pytest.approx([1.234, 2])
    assert data.edge_time.tolist() == [86_400] * 2
    book = workbook(tmp_path / "bad.xlsx", A=[[], ["from", "to"], [1, 2], [3]], B=nodes)
    with pytest.raises(gdsl.Error, match=r"bad\.xlsx/A, line 4: column 'to' is empty"):
        gdsl.load_dataset(book / "a")


def test_a_workbook_keeps_to_the_limits(tmp_path, file):
    book = workbook(tmp_path / "book.xlsx", Edges=[[k, k + 1] for k in range(2000)])
    with pytest.raises(gdsl.Error, match="--max-bytes"):
        gdsl.load_dataset(book, max_bytes=50_000)
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as archive:
        archive.writestr("[Content_Types].xml", "<Types/>")
    with pytest.raises(gdsl.Error, match="as a workbook"):
        gdsl.load_dataset(file(stream.getvalue(), "empty.xlsx"))


def test_free_text_and_dates_are_left_out_with_a_note(file):
    rows = [
        f"{v},Ann {v},{v},2024-01-0{v + 1},{note}"
        for v, note in enumerate(["", "12", "rang us about a late order"])
    ]
    data = gdsl.load_dataset(
        file(PATH), features=file("\n".join(["id,name,age,since,notes", *rows]), "x.csv")
    )
    assert data.feature_names == ("age",)
    assert sum("left out" in note for note in data.notes) == 3


def test_a_gap_among_the_edges_stops_nothing(file):
    data = gdsl.load_dataset(file("src,dst,w\n1,2,0.5\n2,3,\n"))
    assert data.edge_feature_names == ("w", "w missing")
    assert data.edge_attr.tolist() == [[0.5, 0], [0, 1]]


def test_all_the_faults_of_a_table_are_in_one_message(file):
    table = file("id,age,kg,town,label\n0,,1,Bonn,a\n1,3,2 kg,bonn,A\n2,4,3,Ulm,b\n", "x.csv")
    with pytest.raises(gdsl.Error, match="4 faults") as raised:
        gdsl.load_dataset(file(PATH), features=table, labels=table)
    for part in ("line 2: column 'age'", "--fill", "line 3: column 'kg'", "'town'", "'label'"):
        assert part in str(raised.value)
    options = {"fill": "mean", "ignore": "kg", "letter_case": "fold"}
    assert gdsl.load_dataset(file(PATH), features=table, labels=table, **options).num_features == 3
    with pytest.raises(gdsl.Error, match=r"(?s)2 faults.*line 2.*'dst'.*line 3.*'w'"):
        gdsl.load_dataset(file("src,dst,w\n1,,1\n2,3,1O\n3,1,2\n"))


@pytest.mark.parametrize(
    ("name", "edges", "first", "features"),
    [
        ("orders.csv", 4, ("901", "c1"), []),
        ("shared_ids.csv", 4, (1, 1), []),
        ("gephi/edges.csv", 3, (0, 1), ["Id", "Weight"]),
        ("ratings_bundle.zip", 3, (1, 501), ["tmdbId"]),
    ],
)
def test_a_schema_of_version_1_reads_as_it_did(edges_of, name, edges, first, features):
    specs = [{"name": column, "kind": "number", "fill": None} for column in features]
    data = load(name, schema={"version": 1, "edge_features": specs})
    assert (data.graph.num_edges, edges_of(data)[0]) == (edges, first)
    assert (list(data.edge_feature_names), data.schema["version"]) == (features, 1)
