"""Several types of vertices and edges, through `fit`, the command, checkpoints and predictions."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from app.tables import read, write, write_purchases, write_shop
from safetensors.numpy import load_file

import gdsl
from gdsl import nn
from gdsl.training.metrics import auc

pytest.importorskip("pyarrow", reason="needs the tables extra")

FEATURES = "--features", "customer=customers.csv", "--features", "product=products.csv"
CHURN = (
    "--edges",
    "purchases.csv",
    *FEATURES,
    "--labels",
    "customer=customers.csv",
    "--label-column",
    "churned",
)
BUYS, BOUGHT = ("user", "buys", "item"), ("item", "rev_buys", "user")


@pytest.fixture(autouse=True)
def purchases(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("gdsl.training.run.Run._draw", lambda *_: None)
    return write_shop()


def tastes(**fields):
    """A user's class is the category of most of their items. Users' own features are noise."""
    rng = np.random.default_rng(0)
    y, user = rng.integers(3, size=150), np.arange(150).repeat(5)
    item = 3 * rng.integers(15, size=len(user)) + y[user]
    x = {"user": rng.random((150, 3), "f4"), "item": np.eye(3, dtype="f4")[np.arange(45) % 3]}
    splits = dict(zip(("train", "val", "test"), np.split(np.arange(150), [70, 100])))
    fields = {"x": x, "y": y, "target_type": "user"} | splits | fields
    return gdsl.Dataset.typed({BUYS: gdsl.Graph(user, item, (150, 45))}, **fields)


class Net(nn.Module):
    def __init__(self, gives=None, outputs=3):
        gdsl.seed(0)
        self.conv = nn.HeteroConv({r: nn.SAGEConv(3, outputs) for r in (BUYS, BOUGHT)})
        self.gives = gives

    def forward(self, graphs, x):
        out = self.conv(graphs, x)
        return out if self.gives is None else out[self.gives]


@pytest.mark.parametrize(("gives", "fanouts"), [(None, None), ("user", None), (None, [2])])
def test_fit_calls_the_model_with_dicts(gives, fanouts):
    data, model = tastes(), Net(gives)
    result = gdsl.fit(model, data, 40, lr=0.05, fanouts=fanouts, progress=False)
    logits = model.conv(data.graphs, data.x)["user"][data.test]
    assert result.test["loss"] == pytest.approx(nn.cross_entropy(logits, data.y[data.test]), 1e-4)
    assert result.test_accuracy > 0.9 > 0.5 > result.baseline.test["accuracy"]


@pytest.mark.parametrize("task", ["node", "link"])
def test_a_sample_of_every_neighbour_gives_the_whole_graphs_losses(task):
    losses = [
        [e.loss for e in gdsl.fit(Net(), tastes(), 3, task=task, progress=False, **how).history]
        for how in ({"batch_size": 50}, {"batch_size": 50, "fanouts": [-1]})
    ]
    np.testing.assert_allclose(*losses, rtol=1e-4)


def test_a_model_with_a_third_parameter_gets_each_relations_edge_features():
    class OfEdges(nn.Module):
        def __init__(self):
            self.conv = nn.TransformerConv(3, 3, edge_dim=3)

        def forward(self, graphs, x, edge_attr):
            return self.conv(graphs[BOUGHT], (x["item"], x["user"]), edge_attr[BOUGHT])

    plain = tastes()
    blank = {name: np.zeros_like(x) for name, x in plain.x.items()}
    data = tastes(x=blank, edge_attr={BUYS: plain.x["item"][plain.graph.dst]})
    assert gdsl.fit(OfEdges(), data, 40, lr=0.05, progress=False).test_accuracy > 0.9


def test_fit_recommends_on_typed_data():
    result = gdsl.fit(Net(outputs=8), tastes(), 60, task="link", top=12, lr=0.05, progress=False)
    assert (
        result.metric == "recall" and result.test["recall"] > 0.6 > result.baseline.test["recall"]
    )


@pytest.mark.parametrize(
    ("model", "change", "task", "message"),
    [
        (Net, {"target_type": None}, "node", "must name the labelled one"),
        (lambda: Net("item"), {}, "node", "not one for each"),
        (lambda: Net("user"), {}, "link", "a dict with 'user' and 'item'"),
        (Net, {"x": {"user": np.ones((7, 3))}}, "node", r"data.x\['user'\]"),
        (Net, {"edge_attr": {BUYS: np.ones(3)}}, "node", "not a row for each"),
    ],
)
def test_typed_data_that_does_not_fit_is_refused(model, change, task, message):
    with pytest.raises(gdsl.Error, match=message):
        gdsl.fit(model(), tastes(**change), 1, task=task, progress=False)


def test_auto_finds_churn_in_the_edges_and_is_its_winner_run_alone(ok):
    command = "train", *CHURN, "--epochs", 40, "--hidden", 16, "--layers", 1, "--lr", 0.02
    done = ok(*command, "--model", "auto", "--out", "run")
    facts = json.loads(Path("run/result.json").read_text())
    losses = {tried["model"]: tried["val_loss"] for tried in facts["candidates"]}
    assert list(losses) == ["mlp", "diffusion", "res-sage", "edge-aware"]
    assert facts["model"] == min(losses, key=losses.get) and all(m in done.out for m in losses)
    assert (
        facts["test_auc"] > 0.9 and facts["baseline"]["test_auc"] == 0.5 and not facts["warnings"]
    )

    ok("predict", "run", "--out", "p.csv", "--embeddings", "e.csv")
    rows, truth = read("p.csv"), {r["customer_id"]: r["churned"] for r in read("customers.csv")}
    assert [row["id"] for row in rows] == list(truth) == [row["id"] for row in read("e.csv")]
    tested = np.array(
        [(float(r["p_yes"]), truth[r["id"]] == "yes") for r in rows if r["split"] == "test"]
    )
    assert auc(*tested.T) == pytest.approx(facts["test_auc"], abs=1e-3)

    ok(*command, "--model", facts["model"], "--select", "loss", "--out", "alone")
    ok(*command, "--model", "auto", "--out", "run", "--resume")
    assert same_weights("run", "alone")


def same_weights(*runs):
    first, second = (load_file(f"{run}/weights.safetensors") for run in runs)
    return first.keys() == second.keys() and all(np.array_equal(first[k], second[k]) for k in first)


@pytest.mark.parametrize("task", ["node", "link"])
def test_a_typed_run_resumes_bit_for_bit_and_notices_changed_times(ok, cli, purchases, task):
    command = (
        "train",
        *CHURN,
        "--task",
        task,
        "--model",
        "edge-aware",
        "--hidden",
        16,
        "--layers",
        1,
    )
    ok(*command, "--epochs", 4, "--out", "whole")
    ok(*command, "--epochs", 2, "--out", "part")
    ok("train", "--resume", "part", "--epochs", 4)
    assert same_weights("whole", "part")
    assert "--hidden" in cli("train", "--resume", "part", "--hidden", 8).err
    path = Path("purchases.csv")
    path.write_text(path.read_text().replace("2024-01-01 00:00", "2023-01-01 00:00"))
    assert "has changed" in cli("train", "--resume", "part").err


def test_new_tables_are_encoded_as_the_old_ones_were(ok, purchases):
    """The same shop a year later under other ids, beside a customer who would shift every mean."""
    ok(
        "train",
        *CHURN,
        "--model",
        "edge-aware",
        "--hidden",
        16,
        "--layers",
        1,
        "--epochs",
        9,
        "--out",
        "run",
    )
    later = [[c + 500, p, t.replace(year=2028), *rest] for c, p, t, *rest in purchases]
    write_purchases("new.csv", [*later, [1, 99, later[5][2], 1, 90000.5]])
    people = [(r["age"], int(r["customer_id"]) + 500) for r in read("customers.csv")]
    write("people.csv", "age customer_id", [*people, (9000, 1)])
    write(
        "things.csv",
        "product_id category",
        [*(r.values() for r in read("products.csv")), (99, "a")],
    )
    ok("predict", "run", "--out", "old.csv")
    ok(
        "predict",
        "run",
        "--edges",
        "new.csv",
        "--features",
        "customer=people.csv",
        "--features",
        "product=things.csv",
        "--out",
        "p.csv",
    )
    old, new = ([float(row["p_yes"]) for row in read(name)] for name in ("old.csv", "p.csv"))
    np.testing.assert_allclose(new[1:], old, atol=1e-4)
    assert np.ptp(old) > 0.01


def test_a_published_model_and_ones_own_take_typed_data(ok):
    Path("mine.py").write_text(
        "from gdsl import nn\n"
        "class Net(nn.Module):\n"
        "    def __init__(self, features, outputs, hidden=2):\n"
        "        self.first = {t: nn.Linear(width, hidden) for t, width in features.items()}\n"
        "        self.last = nn.Linear(hidden, outputs)\n"
        "    def forward(self, graphs, x):\n"
        "        return {t: self.last(self.first[t](x[t])) for t in x}\n"
    )
    for model in ("gcn", "mine.py:Net"):
        for task, rows, embedded in (("node", 240, 240), ("link", 240 * 3, 280)):
            ok(
                "train",
                *CHURN,
                "--task",
                task,
                "--model",
                model,
                "--hidden",
                8,
                "--epochs",
                2,
                "--out",
                "run",
                "--overwrite",
            )
            ok(
                "predict",
                "run",
                "--out",
                "p.csv",
                "--embeddings",
                "e.csv",
                *["--top", 3] * (task == "link"),
            )
            assert (len(read("p.csv")), len(read("e.csv"))) == (rows, embedded)
        rows = {(r.pop("type"), r.pop("id")): np.float32(list(r.values())) for r in read("e.csv")}
        write("pairs.csv", "customer_id product_id", [(7, 7), (200, 1)])
        ok("predict", "run", "--pairs", "pairs.csv", "--out", "p.csv")
        for row in read("p.csv"):
            product = rows["customer", row["source"]] @ rows["product", row["target"]]
            assert float(row["score"]) == pytest.approx(product, rel=1e-4, abs=1e-5)


@pytest.mark.parametrize(
    ("fixture", "column", "expected"),
    [
        ("link_run_format_1", "score", [0.24750, -0.15302, 0.34633]),
        ("typed_run_format_2", "p_yes", [0.44856, 0.41839, 0.35719]),
    ],
)
def test_a_stored_run_predicts_and_resumes_as_it_was_trained(ok, fixture, column, expected):
    """The run of format 1 took customer 1 and product 1 for one vertex, and still does."""
    rows = [(c, (c * k) % 7 + 1, 10 * c + k, 2.5 * k) for c in range(1, 13) for k in (1, 2, 3)]
    write("orders.csv", "customer_id product_id time amount", rows)
    write(
        "people.csv",
        "customer_id age left",
        [(c, 20 + c, "yes" if c % 2 else "no") for c in range(1, 13)],
    )
    write("pairs.csv", "customer_id product_id", [(1, 2), (12, 7), (3, 3)])
    Path("run").mkdir()
    shutil.copy(Path(__file__).with_name(f"{fixture}.safetensors"), "run/checkpoint.safetensors")
    ok("predict", "run", "--out", "p.csv", *["--pairs", "pairs.csv"] * (column == "score"))
    assert [float(row[column]) for row in read("p.csv")[:3]] == pytest.approx(expected, rel=1e-3)
    assert json.loads(ok("train", "--resume", "run", "--epochs", 5, "--json").out)["epochs"] == 5
