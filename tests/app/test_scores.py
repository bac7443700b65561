"""Scores that can be trusted: baselines, warnings, top lists, and nothing learned from the test."""

import collections
import json
import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from app.tables import read, write, write_purchases, write_shop
from safetensors.numpy import load_file

import gdsl
from gdsl import nn
from gdsl.training import holding_out, links
from gdsl.training.checkpoint import Checkpoint
from gdsl.training.task import Options

pytest.importorskip("pyarrow", reason="needs the tables extra")

BY_TIME = "--task", "link", "--time-column", "timestamp", "--top", 5
TYPES = "--src-type", "customer", "--dst-type", "product"
SMALL = "--hidden", 16, "--layers", 1


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("gdsl.training.run.Run._draw", lambda *_: None)


@pytest.fixture
def train(ok):
    return lambda *options: json.loads(ok("train", *options, "--json").out)


def learned(run="run"):
    return {name: a.tobytes() for name, a in load_file(f"{run}/weights.safetensors").items()}


@pytest.mark.parametrize("options", [(), ("--undirected",), ("--model", "lightgcn")])
def test_random_purchases_cannot_be_predicted_and_only_items_are_recommended(ok, train, options):
    rng = np.random.default_rng(0)
    bought = {(f"u{u}", f"i{i}") for u in range(200) for i in rng.choice(40, 5, replace=False)}
    write("edges.csv", "user item", sorted(bought))
    facts = train(
        "--edges", "edges.csv", "--task", "link", "--epochs", 60, "--out", "run", *options
    )
    assert facts["baseline"]["name"] == "best-sellers"
    for scores in (facts, facts["baseline"]):
        assert scores["test_auc"] == pytest.approx(0.5, abs=0.12)  # three standard errors
    ok("predict", "run", "--out", "top.csv", "--top", 99)
    listed = [(row["source"], row["target"]) for row in read("top.csv")]
    assert len(listed) == 200 * 35
    assert {*listed, *bought} == {(f"u{u}", f"i{i}") for u in range(200) for i in range(40)}


def by_definition(lists, earlier, test, top):
    recalls, gains = [], []
    for user in {user for user, _ in test - earlier}:
        new = {item for other, item in test - earlier if other == user}
        hits = [item in new for item in lists[user] if (user, item) not in earlier][:top]
        ideal = sum(1 / math.log2(place + 2) for place in range(min(top, len(new))))
        recalls.append(sum(hits) / len(new))
        gains.append(sum(hit / math.log2(place + 2) for place, hit in enumerate(hits)) / ideal)
    return pytest.approx((np.mean(recalls), np.mean(gains)), abs=1e-6)


@pytest.mark.parametrize(("model", "types"), [("lightgcn", ()), ("res-sage", TYPES)])
def test_recall_and_ndcg_are_those_of_the_lists_that_the_past_gives(ok, train, model, types):
    rows = write_shop(customers=120)
    past, future = rows[: len(rows) * 9 // 10], rows[len(rows) * 9 // 10 :]
    features = ("--features", "product=products.csv") if types else ()
    facts = train(
        "--edges",
        "purchases.csv",
        *types,
        *features,
        *BY_TIME,
        *SMALL,
        "--model",
        model,
        "--epochs",
        25,
        "--out",
        "run",
    )
    write_purchases("past.csv", past)
    ok("predict", "run", "--edges", "past.csv", *features, "--out", "top.csv")
    lists = collections.defaultdict(list)
    for row in read("top.csv"):
        source, target = (int(row[end].rpartition(":")[2]) for end in ("source", "target"))
        lists[source].append(target)
    earlier, test = ({(row[0], row[1]) for row in part} for part in (past, future))
    assert (facts["test_recall"], facts["test_ndcg"]) == by_definition(lists, earlier, test, 5)
    sales = collections.Counter(row[1] for row in past)
    best = collections.defaultdict(lambda: sorted(sorted(sales), key=sales.get, reverse=True))
    baseline = facts["baseline"]
    assert (baseline["test_recall"], baseline["test_ndcg"]) == by_definition(best, earlier, test, 5)
    assert facts["test_recall"] > 2 * baseline["test_recall"]
    assert {k for k in baseline if k[:5] == "test_"} == {k for k in facts if k[:5] == "test_"}


def test_the_test_period_shapes_neither_the_model_nor_its_choice(train):
    rows, found = write_shop(customers=120), []
    for future in (
        rows[-96:],
        [[c, 41 - p, t.replace(year=2030), 1, 9e4] for c, p, t, *_ in rows[-96:]],
    ):
        write_purchases("purchases.csv", rows[:-96] + future)
        facts = train(
            "--edges",
            "purchases.csv",
            *BY_TIME,
            *SMALL,
            "--model",
            "auto",
            "--epochs",
            2,
            "--out",
            "run",
            "--overwrite",
        )
        found.append((learned(), facts["candidates"], facts["test_loss"]))
    assert found[0][:2] == found[1][:2] and found[0][2] != found[1][2]


@pytest.mark.parametrize("model", ["gin", "pna", "edge-aware"])
def test_a_test_graph_does_not_shape_the_model(ok, train, model):
    """One of its features becomes 30,000, and it gains edges."""

    def trained(outlier):
        rows = [(3 * g + k, g, 3 + g % 2 + k) for g in range(20) for k in range(3)]
        write("x.csv", "id graph size", [(v, g, 30_000 if v == outlier else x) for v, g, x in rows])
        edges = [(v, v + 1, 5.5 + v % 4) for v in range(60) if v % 3 < 2]
        write(
            "edges.csv",
            "source target length",
            edges + [(outlier, outlier + 2, 9e4)] * 5 * (outlier >= 0),
        )
        write("y.csv", "graph kind", [(g, "ab"[g % 2]) for g in range(20)])
        train(
            "--edges",
            "edges.csv",
            "--features",
            "x.csv",
            "--labels",
            "y.csv",
            "--graph-column",
            "graph",
            "--model",
            model,
            *SMALL,
            "--epochs",
            2,
            "--out",
            "run",
            "--overwrite",
        )
        return learned()

    clean = trained(-1)
    ok("predict", "run", "--out", "p.csv")
    assert (
        trained(3 * next(int(r["graph"]) for r in read("p.csv") if r["split"] == "test")) == clean
    )


def test_a_test_vertex_does_not_shape_the_scaling(train, small):
    def trained(value):
        x = np.vstack([5 * small.x, np.full((1, 8), value, "f4")])
        splits = {"train": small.train, "val": small.val, "test": np.append(small.test, 400)}
        np.savez(
            "data.npz",
            edge_index=[small.graph.src, small.graph.dst],
            x=x,
            y=np.append(small.y, 0),
            **{f"{k}_mask": np.isin(range(401), v) for k, v in splits.items()},
        )
        train("--data", "data.npz", "--epochs", 3, "--out", "run", "--overwrite")
        return learned()

    assert trained(3) == trained(30_000)


@pytest.mark.parametrize("kind", ["undirected", "directed", "recommends", "by time"])
def test_no_negative_is_an_edge_or_in_two_splits(kind):
    rng = np.random.default_rng(0)
    src, dst = rng.integers(20, size=(2, 300))
    graph = gdsl.Graph(
        src, dst + 20 * (kind in ("recommends", "by time")), 40 if kind[0] in "rb" else 20
    )
    graph = graph.undirected() if kind == "undirected" else graph
    times = np.arange(300) // 7 if kind == "by time" else None
    data = gdsl.Dataset(graph, np.ones((graph.num_nodes, 2), "f4"), edge_time=times)
    data = holding_out.with_edge_split(data, (0.7, 0.15, 0.15))
    task = links.LinkTask(nn.GCNConv(2, 2), data, Options())

    def pairs(src, dst):
        found = set(zip(src.tolist(), dst.tolist()))
        return found | {(v, u) for u, v in found if kind == "undirected"}

    val, test = (pairs(*ends[:, ~is_edge]) for ends, is_edge in task.scored.values())
    then = slice(data.val.max() + 1 if kind == "by time" else None)
    assert val and test and not val & test
    assert not val & pairs(graph.src[then], graph.dst[then]) and not test & pairs(
        graph.src, graph.dst
    )
    if graph.num_nodes == 40:
        assert all(u < 20 <= v for u, v in val | test)
    if kind == "by time":  # the edges of one time stay together
        assert [part[0] % 7 for part in (data.val, data.test)] == [0, 0] and len(data.test) == 48


def test_a_negative_is_no_event_of_its_time(train):
    rng = np.random.default_rng(0)
    baskets = [rng.choice(8, 4, replace=False) for _ in range(20)]
    rows = [(f"u{u}", f"i{i}", day) for day in range(10) for u in range(20) for i in baskets[u]]
    write("events.csv", "user item time", rows)
    facts = train("--data", "events.csv", "--task", "temporal", "--walks", 4, "--epochs", 1)
    assert facts["live_edgebank_test_auc"] == 1
    assert facts["baseline"]["test_auc"] == facts["edgebank_test_auc"]
    assert {k for k in facts["baseline"] if k[:5] == "test_"} == {
        k for k in facts if k[:5] == "test_"
    }


def test_the_baselines_are_the_majority_and_the_mean_of_the_training_examples(small):
    def baseline(**change):
        return gdsl.fit(nn.GCNConv(8, 3), replace(small, **change), 1, progress=False).baseline

    commonest, found = np.bincount(small.y[small.train]).argmax(), baseline()
    assert found.name == "majority class"
    assert found.test["accuracy"] == np.mean(small.y[small.test] == commonest)
    y = np.float32(100 + small.x[:, :3])
    found = baseline(y=y, label_type="regression")
    errors = np.abs(y[small.val] - y[small.train].mean(0))
    assert found.name == "mean" and found.val["mae"] == pytest.approx(errors.mean(), 1e-4)
    y = np.stack([small.y >= 0, small.y == 1, small.y == 2], 1)
    found = baseline(y=y, label_type="multilabel")
    assert found.test["micro_f1"] == pytest.approx(
        2 * len(small.test) / (len(small.test) + y[small.test].sum())
    )


def write_ring(labels):
    write("edges.csv", "source target", [(v, (v + 1) % len(labels)) for v in range(len(labels))])
    write("x.csv", "id size", [(v, 0.5) for v in range(len(labels))])
    write("y.csv", "id label", enumerate(labels))
    return "train", "--edges", "edges.csv", "--features", "x.csv", "--labels", "y.csv"


def test_a_model_that_learned_nothing_says_so(ok):
    command = write_ring(["no"] * 80 + ["yes"] * 20)
    text, as_json = ok(*command).out, ok(*command, "--json")
    assert "baseline, majority class: test accuracy 80.0%" in text
    for said in (text, as_json.err, " ".join(json.loads(as_json.out)["warnings"])):
        assert "does not beat the baseline" in said and "predicts a single class" in said
    assert "does not beat" not in (good := ok("train", "--epochs", 30).out) and "single" not in good


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        (["no"] * 30, (), "nothing to learn"),
        ([2.5] * 30, ("--label-type", "regression"), "nothing to learn"),
        (["no", "yes"], (), "nothing to score"),
        (["no", "yes"] * 15, ("--split", "1,0,0"), "nothing to score"),
        (["no", "yes"] * 15, ("--split", "0.8,0,0.2", "--model", "auto"), "validation"),
        (["no", "yes"] * 15, ("--top", 3), "for --task link"),
        (["no", "yes"] * 15, ("--model", "lightgcn"), "for --task link"),
        (["no", "yes"] * 15, ("--model", "sgc", "--hidden", 8), "no --hidden"),
        (["no", "yes"] * 15, ("--model", "gat", "--hidden", 12), "8 heads"),
    ],
)
def test_what_cannot_be_learned_or_scored_is_refused(cli, labels, options, message):
    done = cli(*write_ring(labels), *options)
    assert done.code == 1 and message in done.err


def test_a_model_that_is_kept_may_train_on_everything(ok):
    ok(*write_ring(["no", "yes"] * 15), "--split", "1,0,0", "--epochs", 2, "--out", "run")
    assert json.loads(Path("run/result.json").read_text())["test_accuracy"] is None


def test_a_test_period_of_repeats_alone_is_nothing_to_score(cli):
    write(
        "e.csv", "user item time", [(f"u{u}", f"i{u % 5}", t) for t in range(20) for u in range(9)]
    )
    done = cli("train", "--edges", "e.csv", "--task", "link", "--time-column", "time")
    assert done.code == 1 and "nothing to score" in done.err


def test_scores_from_easier_negatives_do_not_outrank_a_resumed_runs_new_epochs(ok, train):
    command = "--task", "link", "--out", "run"
    first = train(*command, "--epochs", 2)
    saved = Checkpoint.load(path := Path("run/checkpoint.safetensors"))
    saved.snapshot.progress["history"][first["best_epoch"] - 1]["val"] = {
        "loss": 0.01,
        "auc": 0.999,
    }
    saved.save(path)
    later = train("--resume", "run", "--epochs", 30)
    assert later["best_epoch"] > 2 and later["val_auc"] > first["val_auc"]


def test_top_lists_of_an_undirected_graph_hold_neither_the_vertex_nor_its_neighbours(small):
    data, model = holding_out.with_edge_split(small), nn.Linear(8, 4)

    class OfFeatures(nn.Module):
        def __init__(self):
            self.inner = model

        def forward(self, graph, x):
            return self.inner(x)

    found = gdsl.fit(OfFeatures(), data, 1, top=30, progress=False).test
    rows, edges = model(data.x), np.stack([data.graph.src, data.graph.dst], 1)
    earlier = {*map(tuple, edges[np.append(data.train, data.val)]), *((v, v) for v in range(400))}
    lists, test = np.argsort(-rows @ rows.T), set(map(tuple, edges[data.test]))
    assert (found["recall"], found["ndcg"]) == by_definition(lists, earlier, test, 30)
