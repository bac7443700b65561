"""From a user's own tables to a table of predictions."""

import json
import shutil

import numpy as np
import pytest
from app.tables import read, write

import gdsl
from gdsl.io.synthetic import community_dataset
from gdsl.training.classifiers import TwoLayers

pytest.importorskip("pyarrow", reason="needs the tables extra")

DATA = community_dataset(300, classes=3, features=8)
IDS = ["=1+1", *(f"user {i}" for i in range(1, 300))]
CLASSES = ["cat", "dog", "eel"]
FILES = "--edges", "edges.csv", "--features", "features.csv", "--undirected"
LINKED = {(IDS[u], IDS[v]) for u, v in zip(DATA.graph.src, DATA.graph.dst)}


def by_id(name):
    return {row.pop("id").removeprefix("'"): row for row in read(name)}


def numbers(table, ids, columns):
    return np.array([[float(table[v][column]) for column in columns] for v in ids])


@pytest.fixture(autouse=True)
def tables(tmp_path, monkeypatch):
    """Each in an order of its own, with a tenth unlabelled, and one feature in the thousands."""
    monkeypatch.chdir(tmp_path)
    x, order = DATA.x * [1000, *[1] * 7], np.random.default_rng(0).permutation(300)
    write("edges.csv", ["from", "to"], sorted((u, v) for u, v in LINKED if u < v))
    write("features.csv", ["id", *"abcdefgh"], ([IDS[v], *x[v]] for v in order))
    write("labels.csv", ["id", "pet"], ([IDS[v], CLASSES[DATA.y[v]]] for v in range(269, -1, -1)))


@pytest.fixture
def train(ok):
    def run(*options, epochs=40):
        return json.loads(ok("train", *options, "--epochs", epochs, "--out", "run", "--json").out)

    return run


def test_predictions_have_the_users_ids_and_class_names(ok, train, monkeypatch):
    facts = train(*FILES, "--labels", "labels.csv")
    monkeypatch.chdir("run")  # the run finds its files from anywhere
    ok("predict", ".", "--out", "../p.csv", "--embeddings", "../e.csv")
    table = by_id("../p.csv")
    assert "'=1+1" in [row["id"] for row in read("../p.csv")] and table.keys() == set(IDS)
    p = numbers(table, IDS, [f"p_{name}" for name in CLASSES])
    assert np.allclose(p.sum(1), 1, atol=1e-5)
    assert [table[v]["prediction"] for v in IDS] == [CLASSES[k] for k in p.argmax(1)]
    right, split = p.argmax(1) == DATA.y, np.array([table[v]["split"] for v in IDS])
    assert right[split == "test"].mean() == facts["test_accuracy"] > 0.8
    assert (split[270:] == "").all() and right[270:].mean() > 0.8

    last = TwoLayers(gdsl.nn.GCNConv, 8, 3, hidden=16).load("weights.safetensors").second
    hidden = numbers(by_id("../e.csv"), IDS, [f"e{i}" for i in range(16)]).astype("f4")
    np.testing.assert_allclose(gdsl.nn.softmax(last(DATA.graph, hidden)), p, atol=1e-4)


def test_a_new_graph_is_encoded_as_the_old_one_was(ok, train):
    """It is the old one under other ids and columns, beside vertices that would shift the means."""
    train(*FILES, "--labels", "labels.csv", "--fanouts", "4,4", epochs=10)
    rows = [[f"n{r['id']}", *(r[c] for c in "hgfedcba")] for r in read("features.csv")]
    write("f2.csv", ["id", *"hgfedcba"], [*rows, ["far", *[9e4] * 8], ["away", *[-1] * 8]])
    edges = [[f"n{r['to']}", f"n{r['from']}"] for r in read("edges.csv")]
    write("e2.csv", ["from", "to"], [["far", "away"], *edges])
    ok("predict", "run", "--out", "old.csv")
    ok("predict", "run", "--edges", "e2.csv", "--features", "f2.csv", "--out", "new.csv")
    old, new, columns = by_id("old.csv"), by_id("new.csv"), [f"p_{name}" for name in CLASSES]
    expected = numbers(old, IDS, columns)
    np.testing.assert_allclose(numbers(new, [f"n{v}" for v in IDS], columns), expected, atol=1e-4)
    assert len(new) == 302 and "split" not in new["far"]


def test_regression_predicts_in_the_users_units(ok, train):
    price = 1000.5 + 100 * DATA.y + np.arange(300) / 100
    write("prices.csv", ["id", "price"], zip(IDS, price))
    facts = train(*FILES, "--labels", "prices.csv", epochs=80)
    ok("predict", "run", "--out", "p.csv")
    table = by_id("p.csv")
    errors = np.abs(numbers(table, IDS, ["prediction"])[:, 0] - price)
    on_test = errors[[table[v]["split"] == "test" for v in IDS]].mean()
    assert on_test == pytest.approx(facts["test_mae"], rel=1e-3) and on_test < 45


def test_several_labels_get_a_column_each(ok, train):
    y = np.stack([DATA.y == 0, DATA.y < 2, DATA.y == 2], 1).astype(int)
    write("tags.csv", ["id", *"pqr"], ([v, *row] for v, row in zip(IDS, y)))
    train(*FILES, "--labels", "tags.csv", "--label-type", "multilabel", epochs=80)
    ok("predict", "run", "--out", "p.csv")
    chosen, p = (numbers(by_id("p.csv"), IDS, [k + c for c in "pqr"]) for k in ("", "p_"))
    assert (chosen == (p > 0.5)).all() and (chosen == y).mean() > 0.85


def test_links_are_ranked_and_scored_from_an_edge_list_alone(ok, cli, train):
    train("--edges", "edges.csv", "--undirected", "--task", "link", "--split", "0.8,0.1,0.1")
    ok("predict", "run", "--out", "top.csv", "--top", 3, "--embeddings", "e.csv")
    table = by_id("e.csv")
    ids, z = list(table), numbers(table, table, [f"e{i}" for i in range(64)])
    top = [row for row in read("top.csv") if row["source"] == "user 7"]
    scores = {v: s for v, s in zip(ids, z @ z[ids.index("user 7")]) if ("user 7", v) not in LINKED}
    del scores["user 7"]
    assert [row["target"] for row in top] == sorted(scores, key=scores.get)[:-4:-1]

    write("pairs.csv", ["source", "target"], [[row["target"], "user 7"] for row in top[::-1]])
    ok("predict", "run", "--pairs", "pairs.csv", "--out", "p.csv")
    found, expected = ([float(r["probability"]) for r in rows] for rows in (read("p.csv"), top))
    assert found == pytest.approx(expected[::-1], abs=1e-5)
    write("pairs.csv", ["source", "target"], [["user 7", "nobody"]])
    assert "nobody" in cli("predict", "run", "--pairs", "pairs.csv", "--out", "p.csv").err


def test_a_model_without_features_finds_vertices_by_id(ok, train):
    train("--edges", "edges.csv", "--labels", "labels.csv", "--undirected")
    edges = [list(row.values()) for row in read("edges.csv")]
    write("e2.csv", ["from", "to"], [["a", "b"], *edges[::-1]])
    ok("predict", "run", "--out", "old.csv")
    assert "2 ids are new" in ok("predict", "run", "--edges", "e2.csv", "--out", "new.csv").err
    old, new = (numbers(by_id(name), IDS, ["p_cat"]) for name in ("old.csv", "new.csv"))
    assert np.allclose(old, new, atol=1e-5) and old.std() > 0.1


def test_graphs_get_a_row_each(ok, cli, train, tmp_path):
    """Triangles and paths, with no features."""
    (folder := tmp_path / "T").mkdir()
    edges = [(3 * g + k + 1, 3 * g + (k + 1) % 3 + 1) for g in range(40) for k in range(2 + g % 2)]
    (folder / "T_A.txt").write_text("".join(f"{u}, {v}\n{v}, {u}\n" for u, v in edges))
    np.savetxt(folder / "T_graph_indicator.txt", np.arange(120) // 3 + 1, "%d")
    np.savetxt(folder / "T_graph_labels.txt", np.arange(40) % 2 * 2 - 1, "%d")
    assert train("--data", "T", "--model", "gcn", epochs=20)["task"] == "graph"
    ok("predict", "run", "--out", "p.csv")
    assert [row["prediction"] for row in read("p.csv")] == ["-1", "1"] * 20
    assert "many graphs" in cli("predict", "run", "--edges", "edges.csv", "--out", "p.csv").err


def test_a_run_loads_no_code_that_its_user_has_not_named(ok, cli, train, tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(
        "from gdsl import nn\nprint('loaded')\nNet = lambda i, o: nn.GCNConv(i, o)\n"
    )
    train("--model", "mine.py:Net", epochs=2)
    assert "loaded" in ok("predict", "run", "--out", "p.csv").out
    monkeypatch.setenv("GDSL_CACHE", str(tmp_path / "of another user"))
    for command in (("predict", "run", "--out", "p.csv"), ("train", "--resume", "run")):
        refused = cli(*command)
        assert refused.code == 1 and "--model FILE.py:Net" in refused.err and not refused.out
    shutil.move("mine.py", "moved.py")
    ok("predict", "run", "--out", "p.csv", "--model", "moved.py:Net")


def test_resuming_notices_changed_data_but_not_moved_data(ok, cli, train):
    train(*FILES, "--labels", "labels.csv", epochs=2)
    shutil.move("labels.csv", "moved.csv")
    ok("train", "--resume", "run", "--labels", "moved.csv", "--epochs", 3)
    write("moved.csv", ["id", "pet"], ([v, CLASSES[i % 3]] for i, v in enumerate(IDS[:270])))
    assert "has changed" in cli("train", "--resume", "run").err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["predict", "absent", "--out", "p.csv"], "holds no run"),
        (["predict", "run", "--out", "labels.csv"], "would replace labels.csv"),
        (["predict", "run", "--out", "run/metrics.csv"], "would replace"),
        (["predict", "run", "--out", "p.csv", "--embeddings", "p.csv"], "would replace p.csv"),
        (["predict", "run", "--out", "no/p.csv"], "none that exists"),
        (["predict", "run", "--out", "p.csv", "--top", 3], "are for links"),
        (["predict", "run", "--out", "p.csv", "--edges", "edges.csv"], "needs them too"),
        (["predict", "run", "--out", "p.csv", "--model", "gat"], "model is gcn, not gat"),
        (["train", "--edges", "edges.csv"], "has no labels"),
        (["train", "--labels", "labels.csv"], "--labels needs a graph"),
        (["train", "--edges", "edges.csv", "--data", "cora"], "not both"),
    ],
)
def test_mistakes_are_named(cli, train, arguments, message):
    train(*FILES, "--labels", "labels.csv", epochs=1)
    run = cli(*arguments)
    assert run.code == 1 and message in run.err
