import gzip
import os
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pytest

import gdsl
from gdsl.io.formats.events import EventFile

pytest.importorskip("pyarrow", reason="needs the tables extra")

JODIE = """user_id,item_id,timestamp,state_label,comma_separated_list_of_features
0,0,0.0,0,-0.5,2.0,7
1,0,36.0,1,0.25,3.0,8
0,1,77.0,0,0.75,4.0,9
"""


@pytest.fixture
def file(tmp_path):
    def write(text, name="events.csv", **options):
        content = text.encode()
        (tmp_path / name).write_bytes(gzip.compress(content) if name.endswith("gz") else content)
        return EventFile(tmp_path / name, **options)

    return write


def rows(pairs):
    return list(zip(*(column.tolist() for column in pairs)))


def nanoseconds(*date):
    return int(datetime(*date, tzinfo=UTC).timestamp()) * 10**9


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("# Messages\n# SRC DST UNIXTS\n9  7\t20\n7 5 10\n5 9 30\n", "snap.txt.gz"),
        ("9,7,20\n7,5,10\n5,9,30", "bare.csv"),
        ("ts;to;from\r\n20;bo;cy\r\n10;al;bo\r\n30;cy;al\r\n", "named.csv"),
        (",source,target,time\n0,9,7,20.0\n1,7,5,10.0\n2,5,9,30.0\n", "pandas.csv"),
        (",a,b,time\n8,9,7,20\n2,7,5,10\n5,5,9,30\n", "filtered.csv"),
        (",u,i,ts,label,idx\n0,9,7,20.0,0,1\n1,7,5,10.0,1,2\n2,5,9,30.0,0,3\n", "ml_uci.csv"),
    ],
)
def test_rows_are_sorted_and_vertices_numbered_as_they_appear(file, text, name):
    events = file(text, name).events()
    assert rows(events.pairs) == [(0, 1, 10), (2, 0, 20), (1, 2, 30)] and events.features is None


def test_the_time_is_found_among_other_numbers_and_features_follow_their_rows(file):
    events = file("1,2,-4,1400000000.5\n2,3,10,1300000000.25\n").events()
    assert events.pairs.time.tolist() == [1300000000.25, 1400000000.5]
    assert events.features.tolist() == [[10], [-4]]
    assert file("1,2,9,5\n2,3,4,3\n", time_column=3).events().features.tolist() == [[3], [5]]


@pytest.mark.parametrize(
    "text",
    [JODIE, JODIE.replace("_id", ""), JODIE.replace("comma_separated_list_of_", "")],
    ids=["files", "readme", "short"],
)
def test_jodie_has_users_apart_from_items_and_no_label_among_its_features(file, text):
    events = file(text).events()
    assert rows(events.pairs) == [(0, 1, 0), (2, 1, 36), (0, 3, 77)]
    assert events.features.tolist() == [[-0.5, 2, 7], [0.25, 3, 8], [0.75, 4, 9]]


def test_the_header_says_whether_vertices_are_of_two_kinds_unless_an_option_does(file):
    assert file("1 1 5\n2 1 6\n", bipartite=True).events().num_vertices == 3
    assert file("userId,movieId,timestamp\n1,1,5\n2,1,6\n").events().num_vertices == 3
    assert file(JODIE, bipartite=False).events().num_vertices == 2
    events = file(JODIE.replace("user_id,item_id", "source,destination")).events()
    assert (events.num_vertices, events.num_features) == (2, 3)


@pytest.mark.parametrize(
    ("later", "earlier"),
    [
        ("1700000000000000002", "1700000000000000001"),
        ("1700000000.000000002", "1700000000.000000001"),
        ("2023-11-14T22:13:20.000000002Z", "2023-11-14 23:13:20.000000001+01:00"),
    ],
)
def test_nanoseconds_keep_their_order(file, later, earlier):
    events = file(f"source,target,time\n1,2,{later}\n2,3,{earlier}\n").events()
    assert events.pairs.time.tolist() == [1700000000000000001, 1700000000000000002]


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("1 2 2024-03-07 09:05\n2 1 2024-03-14 00:00\n", {}),
        ("src,dst,date,time\n1,2,2024/3/7,9:05\n2,1,2024/3/14,0:00\n", {}),
        ("src,dst,time\n1,2,07.03.2024 09:05\n2,1,14.03.2024\n", {}),
        ("src,dst,time\n1,2,3/7/2024 9:05\n2,1,3/14/2024\n", {}),
        ("u,v,t\n1,2,7 Mar 24 9h05\n2,1,14 Mar 24 0h00\n", {"time_format": "%d %b %y %Hh%M"}),
    ],
)
def test_dates(file, text, options):
    events = file(text, **options).events()
    assert events.pairs.time.tolist() == [nanoseconds(2024, 3, 7, 9, 5), nanoseconds(2024, 3, 14)]
    assert events.ticks == 10**9 and events.features is None


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("1,2,5\n\n2,3,nan", "line 4: column 'time' is 'nan', which is not a time"),
        ("1,2,5\n2,,6", "line 3: column 'target' is empty"),
        ("1,2,2024-01-05\n2,3,2024-02-30", "line 3: .* not a date"),
        ("1,2,01/02/2024\n2,3,03/04/2024", "line 2: .* any order.*--time-format"),
        ("1,2,2024-01-05 10:00Z\n2,3,2024-01-05 11:00", "line 3: .* time zone"),
        ("1,2,0.5\n2,3,1700000000000000001", "line 3: .* exact only if"),
        ("", "holds no rows"),
    ],
)
def test_a_fault_names_its_line(file, rows, message):
    with pytest.raises(gdsl.Error, match=message):
        file(f"source,target,time\n{rows}\n").events()


@pytest.mark.parametrize(
    "text",
    [
        "1,2,9,5\n2,3,4,3\n",
        "source,target,weight\n1,2,3\n",
        "1,2,4,\n2,3,1,\n",
        "20 1 2\n40 2 3\n40 3 1\n",
    ],
)
def test_a_doubtful_time_column_is_not_guessed(file, text):
    with pytest.raises(gdsl.Error, match="--time-column"):
        file(text)


def test_queries_share_the_events_numbers_and_clock(file):
    queries = file("source,target,time\nbo,al,2.5\nnew,bo,1\n", "queries.csv")
    events, (asked,) = file("source,target,time\nal,bo,3\nbo,cy,2\n").events_and(queries)
    assert rows(events.pairs) == [(0, 1, 2), (2, 0, 3)] and rows(asked) == [(0, 2, 2.5), (3, 0, 1)]
    with pytest.raises(gdsl.Error, match="the other times are numbers"):
        file("1,2,3\n").events_and(file("src,dst,time\n1,2,2024-01-01\n", "dated.csv"))


def test_the_bitcoin_ratings_match_numpy():
    path = Path(os.environ.get("GDSL_DATA", "."), "bitcoin", "soc-sign-bitcoinalpha.csv.gz")
    if not path.exists():
        pytest.skip("GDSL_DATA does not hold the Bitcoin Alpha ratings")
    events, table = EventFile(path).events(), np.loadtxt(path, np.int64, delimiter=",")
    table = table[np.argsort(table[:, 3], kind="stable")]
    assert (events.pairs.time == table[:, 3]).all() and (events.features == table[:, 2:3]).all()
    named = {*zip(events.pairs.src, table[:, 0]), *zip(events.pairs.dst, table[:, 1])}
    assert len(named) == events.num_vertices == 3783
