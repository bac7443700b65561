"""Small valid files of every format, and seeded damage to them."""

import collections
import gzip
import io
import json
import pickle
import re
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import scipy.sparse

TESTS = Path(__file__).parents[1]
SRC, DST = np.array([0, 1, 2, 3, 3]), np.array([1, 2, 0, 0, 3])
X, Y = np.arange(8, dtype="f4").reshape(4, 2), np.array([0, 1, 1, 0])

# fmt: off
WORDS = [
    b"", b"0", b"-1", b"1", b"2", b"7", b"007", b"1.5", b"1,5", b"1e5", b"1e999", b"-0", b"+3",
    b"nan", b"inf", b"NA", b"2147483647", b"4294967297", b"1099511627776", b"9223372036854775808",
    b"9" * 40, b"9" * 5000, b"null", b"true", b"[]", b"{}", b"[[1]]", b'"a"', b'"', b'""', b"'",
    b",", b";", b"\t", b" ", b"|", b"\n", b"\r", b"\r\n", b"#", b"%", b"\\", b"\0", b"\xff", b"=",
    "é".encode(), "٣".encode(), "²".encode(), "\u2028".encode(), b"\xef\xbb\xbf", b"\x0b", b"\x1c",
    b"\\ud800", b"id", b"source", b"label", b"split", b"x" * 300,
]
JSON_VALUES = [None, True, -1, 0, 2**40, 10**30, 1.5, "", "a", [], [1], [[1]], ["a"], {}, {"a": 1}]
DTYPES = ["?", "i1", "u1", "u8", ">i4", "f2", "f8", "c8", "U3", "S3", "M8[s]", "m8[s]", "V4"]
# fmt: on


def pick(rng, items):
    items = list(items)
    return items[rng.integers(len(items))]


def damaged_bytes(rng, content):
    at, end = sorted(rng.integers(len(content) + 1, size=2))
    tokens = list(re.finditer(rb"[\w.+-]+", content))
    lines = content.splitlines(keepends=True) or [b""]
    line = rng.integers(len(lines))
    match rng.integers(10):
        case 0:
            return content[:at]
        case 1:
            return content[:at] + content[min(end, at + 8) :]
        case 2 | 3 if at < len(content):
            byte = pick(rng, [content[at] ^ 1 << rng.integers(8), rng.integers(256), 0, 127, 255])
            return content[:at] + bytes([byte]) + content[at + 1 :]
        case 4:
            return b"".join(lines[:line] + [lines[line]] * pick(rng, [0, 2]) + lines[line + 1 :])
        case 5 | 6 | 7 if tokens:
            token = pick(rng, tokens)
            word = pick(rng, WORDS) if rng.integers(3) else pick(rng, tokens)[0]
            return content[: token.start()] + word + content[token.end() :]
    return content[:at] + pick(rng, WORDS) + content[at:]


def damaged_json(rng, value):
    if not isinstance(value, dict | list) or not value or not rng.integers(6):
        return pick(rng, JSON_VALUES)
    value, key = value.copy(), pick(rng, value if isinstance(value, dict) else range(len(value)))
    value[key] = damaged_json(rng, value[key])
    if not rng.integers(8):
        del value[key]
    return value


def damaged_array(rng, array):
    match rng.integers(4):
        case 0 if array.dtype.kind in "fiub":
            dtype = np.dtype(pick(rng, DTYPES))
            return np.zeros(array.shape, dtype) if dtype.kind in "MmV" else array.astype(dtype)
        case 1 | 2 if array.size and array.dtype.kind in "fiub":
            value = pick(rng, [-1, -2, 3, 5, 2**31 - 1, 2**40, 0.5, np.nan, np.inf])
            kept = array.dtype.kind == "i" and isinstance(value, int) and value < 2**31
            array = array.astype(array.dtype if kept else type(value))
            array.flat[rng.integers(array.size)] = value
            return array
    flat = array.ravel()
    shapes = [flat, flat[:0], flat[1:], flat[:1].squeeze(), array[None], array[..., None], array.T]
    return pick(rng, [*shapes, np.zeros((*array.shape[:1], 0)), np.tile(array, 2)])


def damaged(rng, name, content):
    """At the level of bytes, or of what they encode."""
    if rng.integers(3):
        if name.endswith(".npz"):
            with zipfile.ZipFile(io.BytesIO(content)) as archive:
                members = {each: archive.read(each) for each in archive.namelist()}
            return zipped(damaged_files(rng, members))
        if name.endswith(".npy"):
            return npy(damaged_array(rng, np.load(io.BytesIO(content))))
        if name.endswith(".json"):
            return json.dumps(damaged_json(rng, json.loads(content))).encode()
    for _ in range(pick(rng, [1, 1, 2, 4])):
        content = damaged_bytes(rng, content)
    return content


def damaged_files(rng, files):
    name = pick(rng, [*files, *(["gdsl.json"] * len(files) if "gdsl.json" in files else [])])
    if len(files) > 1 and not rng.integers(30):
        return {other: content for other, content in files.items() if other != name}
    return files | {name: damaged(rng, name, files[name])}


def written(write):
    write(stream := io.BytesIO())
    return stream.getvalue()


def npy(array):
    return written(lambda stream: np.save(stream, array))


def zipped(files, method=zipfile.ZIP_STORED):
    def write(stream):
        with zipfile.ZipFile(stream, "w") as archive:
            for name, content in files.items():
                archive.writestr(zipfile.ZipInfo(name), content, method)

    return written(write)


def tarred(files):
    def write(stream):
        with tarfile.open(fileobj=stream, mode="w") as archive:
            for name, content in files.items():
                (member := tarfile.TarInfo(name)).size = len(content)
                archive.addfile(member, io.BytesIO(content))

    return written(write)[: 1024 * len(files) + 512]


def npz(**arrays):
    return {"g.npz": zipped({f"{name}.npy": npy(np.array(a)) for name, a in arrays.items()})}


def parquet():
    import pyarrow as pa
    import pyarrow.parquet as pq

    table = pa.table({"src": SRC, "dst": DST, "w": [[0.5, 1]] * 5, "type": list("ababa")})
    return written(lambda stream: pq.write_table(table, stream, compression="none"))


def _parts(name, matrix):
    names = ("row", "col") if matrix.format == "coo" else ("indices", "indptr")
    return {name + part: getattr(matrix, part) for part in ("data", "shape", *names)}


def _planetoid(protocol):
    labels, lists = np.eye(2, dtype="i4")[Y], {0: [1, 2], 1: [0], 2: [0, 5], 3: [], 4: [], 5: [2]}
    parts = {"y": labels[:2], "ally": labels, "ty": labels[:2]}
    parts |= {"allx": scipy.sparse.csr_matrix(X), "tx": scipy.sparse.csr_matrix(X[:2])}
    parts["graph"] = collections.defaultdict(list, lists)
    files = {f"ind.t.{part}": pickle.dumps(value, protocol) for part, value in parts.items()}
    return files | {"ind.t.test.index": b"5\n4\n"}


def _market(kind, body):
    return {"g.mtx": f"%%MatrixMarket matrix {kind}\n% note\n{body}".encode()}


def _stored(path):
    files = sorted(path.rglob("*.*")) if path.is_dir() else [path]
    root = path if path.is_dir() else path.parent
    return {file.relative_to(root).as_posix(): file.read_bytes() for file in files}


_EDGES = {"edges.csv": b"source,target,weight\n1,2,0.5\n2,3,1.5\n3,1,2\n4,1,-1\n"}
_TABLES = _EDGES | {
    "features.csv": b'id;age;team\n1;30,5;red\n2;41;"blue"\n3;27;red\n4;8;blue\n',
    "labels.csv": b"id,label,split\n1,cat,train\n2,dog,train\n3,cat,val\n4,dog,test\n",
}
_GEXF = (
    b'<gexf xmlns="http://www.gexf.net/1.2draft"><graph><attributes class="node">'
    b'<attribute id="0" title="y" type="double"/></attributes><nodes><node id="1"><attvalues>'
    b'<attvalue for="0" value="0.5"/></attvalues></node><node id="2"/></nodes>'
    b'<edges><edge source="1" target="2" weight="3"/></edges></graph></gexf>'
)
_ADJACENCY = scipy.sparse.coo_matrix((SRC + 1.0, (SRC, DST)))

# Each is a folder's files. Those of `_stored` are the fixtures of the stored formats.
DATA_SETS = {
    "csv": lambda: _EDGES,
    "snap": lambda: {"g.txt": b"# Nodes: 4 Edges: 4\n# From\tTo\n1\t2\n2\t3\n3\t1\n4\t1\n"},
    "konect": lambda: {"out.g": b"% bip positive\n% 3 2 2\n1 1 2 99\n1 2 1 100\n2 2 4 101\n"},
    "triples": lambda: {f"{x}.txt": b"al\tlikes\tbo\nbo\tknows\tcy\n" for x in ("train", "test")},
    "tables": lambda: _TABLES,
    "targets": lambda: _EDGES | {"labels.csv": b"id,label\n1,0.5\n2,1.25\n3,\n4,-2\n"},
    "tags": lambda: _EDGES | {"labels.csv": b"id,label\n1,a;b\n2,a\n3,b;c\n4,c\n"},
    "json": lambda: _EDGES | {"features.json": b'{"1": [2, 4], "2": [], "3": [0], "4": [1, 2, 3]}'},
    "parquet": lambda: {"edges.parquet": parquet()},
    "gzip": lambda: {"edges.csv.gz": gzip.compress(_EDGES["edges.csv"], mtime=0)},
    "zip": lambda: {"g.zip": zipped(_TABLES, zipfile.ZIP_DEFLATED)},
    "tar": lambda: {"g.tar": tarred(_TABLES)},
    "mtx": lambda: _market("coordinate real general", "3 4 3\n1 2 0.5\n3 4 -1e2\n2 2 7\n"),
    "mtx symmetric": lambda: _market("coordinate pattern symmetric", "3 3 3\n2 1\n3 2\n3 3\n"),
    "mtx skew": lambda: _market("coordinate integer skew-symmetric", "3 3 2\n2 1 4\n3 1 -2\n"),
    "mtx array": lambda: _market("array real general", "2 2\n1\n0\n2.5\n3\n"),
    "mtx triangle": lambda: _market("array integer symmetric", "3 3\n1\n0\n2\n3\n7\n0\n"),
    "npz": lambda: npz(
        edge_index=[SRC, DST], x=X, y=Y, edge_attr=SRC, train_mask=Y > 0, idx_test=[0], num_nodes=4
    ),
    "npz csr": lambda: npz(
        **_parts("adj_", _ADJACENCY.tocsr()),
        **_parts("attr_", scipy.sparse.csr_matrix(X)),
        **_parts("labels_", scipy.sparse.csr_matrix(np.eye(2)[Y])),
        node_names=list("abcd"),
        class_names=["no", "yes"],
    ),
    "npz coo": lambda: npz(**_parts("", _ADJACENCY), format=b"coo"),
    "npz dense": lambda: npz(adj=_ADJACENCY.toarray(), y=X[:, 0] / 3),
    "planetoid": lambda: _planetoid(2),
    "planetoid 4": lambda: _planetoid(4),
    "tu": lambda: {
        "T_A.txt": b"1, 2\n2, 1\n3, 4\n4, 3\n",
        "T_graph_indicator.txt": b"1\n1\n2\n2\n",
        "T_graph_labels.txt": b"1\n-1\n",
        "T_node_labels.txt": b"0\n1\n1\n2\n",
        "T_node_attributes.txt": b"0.5, 1\n1, 2\n1, 3\n2, 4\n",
        "T_edge_labels.txt": b"0\n0\n1\n1\n",
    },
    "ogb": lambda: {
        "raw/edge.csv": b"0,1\n0,1\n1,2\n",
        "raw/num-node-list.csv": b"2\n3\n",
        "raw/num-edge-list.csv": b"1\n2\n",
        "raw/node-feat.csv": b"1,0\n2,0\n3,1\n4,1\n5,0\n",
        "raw/edge-feat.csv": b"1\n2\n3\n",
        "raw/graph-label.csv": b"0,1\n1,\n",
        "split/s/train.csv": b"0\n",
        "split/s/test.csv": b"1\n",
    },
    "linqs": lambda: {
        "g.cites": b"1\t2\n2\t3\n",
        "g.content": b"1\t0\t1\tcat\n2\t1\t1\tdog\n3\t1\t0\tcat\n",
    },
    "converted": lambda: _stored(TESTS / "reading" / "converted_format_1"),
    "converted types": lambda: _stored(TESTS / "reading" / "converted_format_2"),
    "types": lambda: {
        "edges.csv": b"order_id,user_id,item_id,date,type,paid\n"
        b"7,1,1,2024-01-31,a,\n8,2,1,2024-02-01,b,3\n",
        "features.csv": b'user_id,since,v\n1,2020-01-01,"1,2,3"\n2,,"4,5,6"\n',
        "labels.csv": b"user_id,label\n1,x\n2,y\n",
    },
    "gexf": lambda: {"g.gexf": _GEXF},
    **{
        name: lambda name=name: _stored(TESTS / "reading" / "ordinary" / name)
        for name in "tiny.graphml tiny.gml tiny.net tiny.adjlist".split()
        + "gephi geom long_features neo4j_rels.tsv several_splits.npz".split()
    },
}


def write_files(folder, files):
    """Gives what a user would name: the folder, or its only file."""
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder if len(files) > 1 else folder / name


def matrix_market(content):
    """The entries by the letter of the specification, or None for a file that breaks it."""
    try:
        banner, *lines = content.decode("ascii").lower().split("\n")
        _, _, form, field, symmetry = banner.split()
        sizes, *rows = (x.split() for x in lines if x.strip() and not x.startswith("%"))
        height, width, *count = map(int, sizes)
        sign = {"general": 0, "symmetric": 1, "skew-symmetric": -1}[symmetry]
        if form == "array":
            if height * width > 100:
                return None
            first = [{0: 0, 1: j, -1: j + 1}[sign] for j in range(width)]
            places = [(i + 1, j + 1) for j in range(width) for i in range(first[j], height)]
            rows = [[*place, *row] for place, row in zip(places, rows, strict=True)]
        elif [len(rows)] != count:
            return None
        rows = [[*row, 1] for row in rows] if field == "pattern" else rows
        entries = [(int(i) - 1, int(j) - 1, float(value)) for i, j, value in rows]
    except (ValueError, KeyError):
        return None
    entries += [(j, i, sign * value) for i, j, value in entries if sign and i != j]
    return sorted(entry for entry in entries if entry[2] or form != "array")
