import bz2
import csv
import gzip
import io
import lzma

import numpy as np
import pytest

import gdsl
from gdsl.io.csv_writer import write_csv

pa = pytest.importorskip("pyarrow", reason="needs the tables extra")

CLEAN = "source,target,weight\n1,2,0.5\n2,30,-1.25\n30,1,1200.5\n"
ROWS = CLEAN.partition("\n")[2]
GERMAN = CLEAN.replace(",", ";").replace(".", ",")
SAVED = {
    "clean": CLEAN,
    "no header": ROWS,
    "no last newline": CLEAN.strip(),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "spaces": ROWS.replace(",", " "),
    "aligned": "  1   2\t0.5 \n  2  30  -1.25\n 30   1 1200.5\n",
    "comma and space": CLEAN.replace(",", ", "),
    "decimal commas": GERMAN,
    "decimal commas, no header": GERMAN.partition("\n")[2],
    "decimal commas and spaces": GERMAN.partition("\n")[2].replace(";", " "),
    "decimal commas, quoted": '1,2,"0,5"\n2,30,"-1,25"\n30,1,"1200,5"\n',
    "thousands": GERMAN.replace("1200", "1.200"),
    "thousands, quoted": CLEAN.replace("1200.5", '"1,200.5"'),
    "minus sign": CLEAN.replace("-", "−"),
    "bom": "\ufeff" + CLEAN,
    "bom, no header": "\ufeff" + ROWS,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16, no mark": CLEAN.encode("utf-16-be"),
    "quotes": '"source","target","weight"\n"1","2","0.5"\n"2", "30","-1.25"\n30,1,1200.5\n',
    "comments": '# made, by, "hand\n% too\n' + CLEAN.replace("\n2,", "\n# 7,8,9\n2,") + "#end",
    "header in a comment": "#target,source,weight\n2,1,0.5\n30,2,-1.25\n1,30,1200.5\n",
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n,,\n  \n"),
    "title": "My network\n\n" + CLEAN,
    "title with commas": "My network,,\nExported:,2024,\n,,\n" + CLEAN,
    "title above unknown names": "Trades, 2024\nbuyer,seller,price\n" + ROWS,
    "sep line": "sep=;\n" + GERMAN,
    "upper case": CLEAN.upper(),
    "other order": "Weight,To Node,From Node\n0.5,2,1\n-1.25,30,2\n1200.5,1,30\n",
    "numbered names": "edge_id,node1,node2\n0.5,1,2\n-1.25,2,30\n1200.5,30,1\n",
    "row numbers": ",source,target,weight\n0,1,2,0.5\n1,2,30,-1.25\n2,30,1,1200.5\n",
    "separator at the end": CLEAN.replace("\n", ",\n"),
    "separator at the end of rows": "source,target,weight\n" + ROWS.replace("\n", ",\n"),
    "ids as floats": "1.0,2,0.5\n2.0,3e+01,-1.25\n3.000000000000000000e+01,1,1200.5\n",
    "a column of dates": "src,dst,day,w\n1,2,2024-01-01,.5\n2,30,2024-01-02,-1.25\n30,1,,1200.5",
    "an empty column": "src,dst,Label,w\n1,2,,.5\n2,30,,-1.25\n30,1,,1200.5",
    "gzip": gzip.compress(CLEAN.encode()),
    "bzip2": bz2.compress(CLEAN.encode()),
    "xz": lzma.compress(CLEAN.encode()),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_file_as_people_save_it(file, edges_of, form):
    data = gdsl.load_dataset(file(SAVED[form]))
    assert edges_of(data) == [(1, 2), (2, 30), (30, 1)]
    assert data.edge_attr.tolist() == [[0.5], [-1.25], [1200.5]]
    assert (data.graph.num_nodes, data.edge_attr.dtype) == (3, np.float32)


@pytest.mark.parametrize(
    "ids",
    [
        ["007", "7", "07"],
        ["1e3", "1000", "1E3"],
        ["NA", "EU", "null"],
        ["0x1F", "31", "x"],
        ["-0", "0", "a"],
        ["1", "2", "é"],
        [2**53, 2**53 + 1, 2**63 - 1],
        [str(2**64), str(2**64 + 1), "1"],
        [-(2**63), -1, 2**63 - 1],
        [-3, 0, 2],
        [10**9, 10**9 + 5, 10**9 + 1],
        ["New York", "San José", "Zürich"],
        ["a,b", 'say "hi"', "#tag"],
        ["=1+1", "+49 30", "@me"],
        ["'=1+1", "=1+1", "'quoted'"],
        ["-x", "-1", "%d"],
    ],
    ids=str,
)
def test_ids_are_written_and_read_exactly(tmp_path, edges_of, ids):
    write_csv(tmp_path / "e.csv", {"source": ids, "target": ids[1:] + ids[:1]})
    assert edges_of(gdsl.load_dataset(tmp_path / "e.csv")) == list(zip(ids, ids[1:] + ids[:1]))


def test_a_written_cell_is_never_a_formula(tmp_path):
    texts = ["=1+1", "+1", "-1+2", "@A1", "\t=1", "-3", "plain"]
    numbers = np.array([-1.5, 0.1, np.nan, 1e-30, 3, 4, 5], "f4")
    write_csv(tmp_path / "p.csv", {"=id": texts, "p": numbers})
    cells, written = zip(*csv.reader(io.StringIO((tmp_path / "p.csv").read_text())))
    assert cells == ("'=id", "'=1+1", "'+1", "'-1+2", "'@A1", "'\t=1", "-3", "plain")
    assert written[1:5] == ("-1.5", "0.1", "", "1e-30")


@pytest.mark.parametrize(
    ("text", "count"),
    [
        ("ann,bob\nbob,cy\n", 2),
        ("n1,n2\nn3,n4\n", 2),
        ("user1,user2\nuser3,user4\n", 2),
        ("user1,user2\nann,bob\n", 1),
        ("ann,bob,3\ncy,di,4\n", 2),
        ("x,y,heavy\ncy,di,4\n", 1),
        ("from,to\nann,bob\n", 1),
        ("a,b\n1,2\n", 1),
        ("x,1\n1,2\n2,x\n", 3),
        ("New York,Los Angeles\nLos Angeles,San Jose\n", 2),
        ("Friends, by year\nfrom,to\nann,bob\n", 1),
        ("ann,bob\nbob,cy\nfrom,to\n", 3),
        ("source,a\na,sink\n", 2),
        ('"","from","to"\n"1","a","b"\n"2","b","c"\n', 2),
        ("u,v\na,b\n", 1),
        ("0 1", 1),
        ("a b", 1),
    ],
)
def test_the_first_row_is_told_from_a_header(file, text, count):
    assert gdsl.load_dataset(file(text)).graph.num_edges == count


@pytest.mark.parametrize(
    ("text", "message", "option", "first"),
    [
        ("ann,bob\ncy,di\n", "line 1.*--header", {"header": False}, ("ann", "bob")),
        ("ann,bob\ncy,di\n", "line 1.*--header", {"header": "yes"}, ("cy", "di")),
        ("start,end\nstart,a\n", "line 1.*--header", {"header": False}, ("start", "end")),
        ("x,1\n2,3\n3,4\n", "line 1.*--header", {"header": True}, (2, 3)),
        ("1;2;1,234\n", "line 1.*--decimal", {"decimal": ","}, (1, 2)),
        ("1;2;1.234\n", "line 1.*--decimal", {"decimal": "point"}, (1, 2)),
        ("#a,b\nb,c\nc,b\n", "line 1.*--comment", {"comment": "none"}, ("#a", "b")),
        ("1,2\n#2,3\n3,4\n", "line 2.*--comment", {"comment": "#"}, (1, 2)),
        ("a b 0,5\nb c 1,5\n", "--separator", {"separator": "space"}, ("a", "b")),
        ("1:2\n2:3\n", "--separator", {"separator": ":"}, (1, 2)),
        ("Edges\n1,2\n2,3\n", "line 1.*--skip-rows 1", {"skip_rows": 1}, (1, 2)),
        ("1,2\n2,NA\n", "line 2.*--text-ids", {"text_ids": True}, ("1", "2")),
        ("aa,rr,bb\ncc,rr,dd\n", "--relation-column", {"relation_column": 2}, ("aa", "bb")),
        ("id,p,q\n9,1,2\n", "--src-column", {"src_column": "Q", "dst_column": "p"}, (2, 1)),
    ],
)
def test_what_is_ambiguous_names_the_option_that_settles_it(
    file, edges_of, text, message, option, first
):
    with pytest.raises(gdsl.Error, match=message):
        gdsl.load_dataset(file(text))
    assert edges_of(gdsl.load_dataset(file(text), **option))[0] == first


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("# c\nsrc,dst\n1,2\n\n3\n4,5\n", "line 5 has 1 cell"),
        ("src,dst\n1,2\n3,4,5\n", "line 3 has 3 cells"),
        ("src,dst\n1,2,3\n3,4,5\n", "line [12] has"),
        ("1\n2,3\n4,5\n", "line 1 has 1 cell"),
        ("1,2,3\n2,3\n4,5\n", "line 1 has 3 cells"),
        ("ann\nbob,cy\ncy,bob\n", "line 1 has 1 cell"),
        ("New York,Boston\nBoston,New York\nSan Jose\n", "line 3 has 1 cell"),
        ("1,2\n,,\n3,\n", "line 3: column 2 is empty"),
        ("1,2,0.5\n2,3,1e99\n", "line 2.*not a finite"),
        ("1,2\n2,3 # late\n3,4\n", "line 2.*whole numbers"),
        ("1,2\n2,1.5\n", "line 2.*whole numbers"),
        ("1,2\n2,3\nTotal,5\n", "line 3.*'Total'"),
        ("src,dst\n1,2\nsrc,dst\n2,3\n", "line 3"),
        ("src,dst\na,b\nsrc,dst\nb,c\n", "line 3.*as in the header"),
        ("1,2\n2,1.23457E+15\n", "line 2.*rounded"),
        ('src,dst\na,b\nb,"c\nc,d\n', "line 3: a quote is not closed"),
        ('src,dst\na,"b\nc,"d\n', "line 2"),
        ("src,weight\n1,2\n", "not an edge list"),
        ("0,1,0,0,1\n" * 5, "like a matrix"),
        ("0 1 {'weight': 4}\n", "line 1 holds a Python dict"),
        ("src,dst\n", "no edges"),
        ("", "no rows"),
        ("1,2\n3,\x004\n", "is not text"),
        ("1,2\n" * 99 + "3,\x004\n", "line 100 holds a NUL"),
        (bytes(range(256)), "is not text"),
        (gzip.compress(b"1,2\n" * 99)[:-9], "damaged"),
    ],
)
def test_a_fault_is_named_with_its_line(file, text, message):
    with pytest.raises(gdsl.Error, match=rf"edges\.csv.*{message}"):
        gdsl.load_dataset(file(text))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_unicode_needs_no_guess(file, edges_of, encoding):
    data = gdsl.load_dataset(file("from,to\nJosé,Zoë\n".encode(encoding)))
    assert edges_of(data) == [("José", "Zoë")] and "Warning" not in str(data.notes)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("names", ["José,Zoë", "Søren,Ñandú", "à,5€"])
@pytest.mark.parametrize("above", [0, 60_000])
def test_a_guessed_encoding_is_named_in_a_warning(file, edges_of, encoding, names, above):
    path = file(("from,to\n" + "a,b\n" * above + names).encode(encoding))
    data = gdsl.load_dataset(path)
    assert edges_of(data)[-1] == tuple(names.split(","))
    assert f"Warning: {path}: guessed the encoding {encoding}" in data.notes[-1]


def test_another_code_page_or_a_damaged_byte_is_never_read_in_silence(file, edges_of):
    russian = "from,to\nАнна,Иван".encode("cp1251")
    for content in (russian, "from,to\nJosé,Zoë\n".encode() + b"a\xff,b\n"):
        assert "--encoding" in gdsl.load_dataset(file(content)).notes[-1]
        with pytest.raises(gdsl.Error, match="is not utf-8"):
            gdsl.load_dataset(file(content), encoding="utf-8")
    assert edges_of(gdsl.load_dataset(file(russian), encoding="cp1251")) == [("Анна", "Иван")]


def test_ids_that_look_alike_are_pointed_out(file):
    data = gdsl.load_dataset(file("from,to\nann,bob\nBob,ann\n"))
    assert data.graph.num_nodes == 3 and "'Bob' and 'bob' are two vertices" in data.notes[0]


@pytest.mark.parametrize("spell", [int, lambda v: 7 * v + 1, lambda v: v * 10**12, "v{}".format])
def test_a_file_of_many_blocks(file, rng, edges_of, spell):
    edges = [(spell(a), spell(b)) for a, b in rng.integers(20_000, size=(120_000, 2)).tolist()]
    text = "".join(f"{a},{b}\n" for a, b in edges)
    data = gdsl.load_dataset(file(text))
    assert edges_of(data) == edges and data.ids.tolist() == sorted({v for e in edges for v in e})
    with pytest.raises(gdsl.Error, match="line 120001 has 1 cell"):
        gdsl.load_dataset(file(text + "5\n"))


def test_a_late_leading_zero_makes_every_id_text(file):
    data = gdsl.load_dataset(file("7,1000000\n" * 150_000 + "007,7\n"))
    assert data.ids.tolist() == ["007", "1000000", "7"]


def test_undirected_carries_the_weights(file, edges_of):
    data = gdsl.load_dataset(file("1,2,5\n2,3,6\n3,2,7\n"), undirected=True)
    assert edges_of(data) == [(1, 2), (2, 3), (3, 2), (2, 1)]
    assert data.edge_attr.ravel().tolist() == [5, 6, 7, 5]


def test_konect(file, edges_of):
    data = gdsl.load_dataset(file("% sym positive\n% 2 3 3\n1 2 5\n2\t3 6 \n", "out.x"))
    assert edges_of(data) == [(1, 2), (2, 3), (2, 1), (3, 2)]
    assert (data.format, data.edge_feature_names) == ("KONECT", ("weight",))
    assert edges_of(gdsl.load_dataset(file("% bip unweighted\n1 1\n"))) == [("left:1", "right:1")]


def test_a_count_in_a_header_is_only_compared(file):
    data = gdsl.load_dataset(file("# Nodes: 99999999999 Edges: 99999999999999\n1\t2\n"))
    assert data.graph.num_nodes == 2 and "has 1 edges, but says" in data.notes[-1]


@pytest.mark.parametrize(
    "text",
    [
        "a\tlikes\tb\nb\tknows\tc\n",
        "a\tb\tlikes\nb\tc\tknows\n",
        "tail,head,relation\nb,a,likes\nc,b,knows\n",
    ],
)
def test_triples(file, edges_of, text):
    data = gdsl.load_dataset(file(text))
    assert edges_of(data) == [("a", "b"), ("b", "c")] and data.edge_attr is None
    assert [data.relation_names[k] for k in data.edge_type] == ["likes", "knows"]


def test_parquet(tmp_path, edges_of):
    from pyarrow.parquet import write_table

    big = 2**53 + 1
    write_table(pa.table({"w": [0.5, 2], "dst": [big, 1], "src": [1, 3]}), tmp_path / "e.parquet")
    rows = {"id": ["3", "1", str(big)], "v": [[1, 2], [3, 4], [5, 6]], "ok": [True, False, True]}
    write_table(pa.table(rows), tmp_path / "x.parquet")
    data = gdsl.load_dataset(tmp_path / "e.parquet", features=tmp_path / "x.parquet")
    assert edges_of(data) == [(1, big), (3, 1)] and data.edge_attr.tolist() == [[0.5], [2]]
    assert data.x.tolist() == [[3, 4, 0], [1, 2, 1], [5, 6, 1]]
    write_table(pa.table({"src": [1, None], "dst": [1, 2]}), tmp_path / "e.parquet")
    with pytest.raises(gdsl.Error, match="row 2: column 'src' is empty"):
        gdsl.load_dataset(tmp_path / "e.parquet")


def test_a_parquet_file_with_any_byte_of_its_footer_damaged(file):
    from pyarrow.parquet import write_table

    write_table(pa.table({"src": [1], "dst": [2]}), stream := io.BytesIO(), store_schema=False)
    sound, refused = stream.getvalue(), 0
    for at in range(len(sound) - 8 - int.from_bytes(sound[-8:-4], "little"), len(sound)):
        try:
            gdsl.load_dataset(file(sound[:at] + bytes([sound[at] ^ 2]) + sound[at + 1 :]))
        except gdsl.Error:
            refused += 1
    assert refused > 50


def test_pairs_are_read_against_a_data_set(file):
    from gdsl.io.pairs import read_pairs

    data = gdsl.load_dataset(file("from,to\nann,bob\nbob,7\n"))
    src, dst = read_pairs(file("bob,ann\n7,7\n", "pairs.csv"), data)
    assert (data.ids[src].tolist(), data.ids[dst].tolist()) == (["bob", "7"], ["ann", "7"])
    with pytest.raises(gdsl.Error, match=r"pairs\.csv, line 2: the id 'cy' is not a vertex"):
        read_pairs(file("bob,ann\nann,cy\n", "pairs.csv"), data)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sep": ";"}, "no option `sep`.*`separator`"),
        ({"header": "perhaps"}, "--header is 'perhaps'"),
        ({"header": {"nodes": True}}, "names the table 'nodes'"),
        ({"encoding": "hex"}, "--encoding is 'hex'"),
        ({"split": "0.5,0.6,0.1"}, "three shares"),
        ({"ignore": "wieght"}, "No table has the column 'wieght'"),
        ({"src_column": "nope"}, "no column 'nope'"),
        ({"features": np.eye(3)}, "must be a path"),
        ({"labels": "absent.csv"}, "There is no file absent.csv"),
        ({"schema": {"version": 3}}, "newer gdsl"),
    ],
)
def test_a_wrong_option(file, options, message):
    with pytest.raises(gdsl.Error, match=message):
        gdsl.load_dataset(file(CLEAN), **options)
