"""The model's scores, and `gdsl train --task temporal` with `gdsl predict`."""

import csv
import dataclasses
import json
import shutil
import signal
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import load_file

import gdsl
from gdsl.cli import main
from gdsl.io.formats.events import Events, Pairs
from gdsl.temporal import protocol
from gdsl.temporal.histories import METHODS, History, Walking, mean_gap
from gdsl.temporal.model import CAW
from gdsl.temporal.task import TemporalTask, logits
from gdsl.training.task import Options, Task, called

NOW = 1_700_000_000_000_000_000  # a float64 cannot tell it from the next hundred nanoseconds
SMALL = "--task", "temporal", "--walks", 4, "--epochs", 2


def random_stream(rng, count=600, vertices=30):
    """Every test's events have one feature, so that all share their kernels. Times tie."""
    src, dst = rng.integers(vertices, size=(2, count), dtype=np.int32)
    times = NOW + np.sort(rng.integers(count // 3, size=count))
    return Events(Pairs(src, dst, times), rng.standard_normal((count, 1), np.float32))


def conversations(rng, count=1500):
    """Random pairs who each exchange three messages, among those of others."""
    ends = np.repeat(rng.integers(100, size=(count // 3, 2)), 3, 0)
    ends[1::3] = ends[1::3, ::-1]
    times = np.repeat(np.arange(count // 3) * 100, 3) + np.tile([0, 170, 340], count // 3)
    return Events(Pairs(*ends.T, times), rng.standard_normal((count, 1), np.float32))


def walking(method="exact"):
    return Walking(count=4, length=2, method=method, alpha=0.05, mean_gap=5.0)


def changed_from(events, first, rng):
    """With other vertices, features and times from the event `first` on, and fewer events."""
    other, kept = random_stream(rng, 100), events.take(slice(first))
    later = other.pairs._replace(
        time=other.pairs.time - other.pairs.time[0] + events.pairs.time[first]
    )
    pairs = Pairs(*map(np.concatenate, zip(kept.pairs, later)))
    return Events(pairs, np.concatenate([kept.features, other.features]))


@pytest.fixture
def model():
    gdsl.seed(0)
    return CAW(2, 1).eval()


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path):
    pytest.importorskip("pyarrow", reason="needs the tables extra")
    monkeypatch.setenv("GDSL_DEVICE", "cpu")
    monkeypatch.setattr("gdsl.training.run.Run._draw", lambda *_: None)
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        return SimpleNamespace(code=stop.value.code, out=out, err=err)

    return run


def write(name, events):
    with open(name, "w") as file:
        print("source,target,time,size", file=file)
        for a, b, t, (x,) in zip(*events.pairs, events.features):
            print(f"v{a},v{b},{t},{100 * x:.1f}", file=file)
    return name


def read(name):
    with open(name) as file:
        return list(csv.DictReader(file))


def test_the_model_is_the_one_that_a_loop_over_walks_describes(model, rng):
    events, queries = random_stream(rng), Pairs(*np.array([[3, 4, NOW + 90], [7, 99, NOW + 4]]).T)
    history = History(events, walking())
    store = gdsl.temporal.DynamicGraph(alpha=walking().alpha / events.ticks)
    store.insert(*events.pairs)
    weights = {name: p.value for name, p in model.named_parameters().items()}
    with gdsl.device("python"):
        expected = []
        for u, v, now in zip(*queries):
            walks = store.walks([u, v], [now, now], count=4, length=2, seed=0, keys=0)

            def identity(vertex, walks=walks):
                return sum(
                    model.position(np.log1p((w == vertex).sum(0), dtype="f4")) for w in walks.nodes
                )

            ends = []
            for side in zip(walks.nodes, walks.events):
                states = []
                for nodes, walked in zip(*side):
                    state = np.tanh(identity(nodes[0]))
                    for here, there, event in zip(nodes, nodes[1:], walked[walked >= 0]):
                        age = np.float32([(now - events.pairs.time[event]) / 5])
                        x = identity(there) + model.step(model.age(age))[0]
                        x += weights["direction"] * (1 if events.pairs.src[event] == here else -1)
                        x += model.event(events.features[event])
                        state = model.cell(np.maximum(x, 0), state)
                    states.append(state)
                ends += [np.mean(states, 0), np.max(states, 0)]
            expected.append(model.score(np.concatenate(ends))[0])
    np.testing.assert_allclose(logits(model, history, queries, 100), expected, atol=1e-5)


@pytest.mark.parametrize("method", METHODS)
def test_no_event_at_or_after_a_time_changes_a_score_at_it(model, rng, method):
    events = random_stream(rng)
    for now in NOW + np.array([20, 77, 150]):
        first, end = np.searchsorted(events.pairs.time, [now, now + 1])
        queries = events.pairs.take(slice(first - 6, end + 6))._replace(
            time=np.full(end - first + 12, now)
        )
        scores, same, other = (
            logits(model, History(stream, walking(method)), queries, 100)
            for stream in (events, *(changed_from(events, k, rng) for k in (first, first - 6)))
        )
        assert np.array_equal(scores, same) and not np.allclose(scores, other)


def test_an_exact_score_does_not_depend_on_its_batch(model, rng):
    events = random_stream(rng)
    history, queries = History(events, walking()), events.pairs.take(np.r_[300:320, 305])
    alone = [logits(model, history, queries.take([row]), 100)[0] for row in range(21)]
    np.testing.assert_allclose(logits(model, history, queries, 100), alone, atol=1e-6)
    assert np.ptp(alone) > 1e-3


def test_a_pooled_batch_sees_nothing_from_its_earliest_time_on(model, rng):
    events = random_stream(rng)
    first = np.searchsorted(events.pairs.time, NOW + 100)
    scores = [
        called(
            model,
            History(stream, walking("pooled")).walked(
                events.pairs.take(slice(first, first + 40)), 0
            ),
        )
        for stream in (events, changed_from(events, first, rng))
    ]
    assert np.array_equal(*scores)


@pytest.mark.parametrize("method", METHODS)
def test_epochs_and_scoring_leave_nothing_for_each_other_to_see(model, rng, method):
    events = random_stream(rng)
    split = protocol.split_by_time(events, (0.7, 0.15, 0.15), 0)
    task, blind = (
        TemporalTask(stream, split, walking(method), Options())
        for stream in (events, changed_from(events, split.val[0], rng))
    )

    def epoch(task):
        return np.concatenate([called(model, *task.examples(b).inputs) for b in task.batches(1)])

    before, trained_on = task.evaluate(model, "val")[0], epoch(task)
    task.evaluate(model, "test")
    assert np.array_equal(task.evaluate(model, "val")[0], before)
    assert np.array_equal(epoch(task), trained_on) and np.array_equal(epoch(blind), trained_on)


def test_other_batch_sizes_and_walk_counts_trace_nothing(model, rng, monkeypatch):
    events, optimizer = random_stream(rng), gdsl.nn.Adam(model.train().parameters())
    split = protocol.split_by_time(events, (0.7, 0.15, 0.15), 0)
    for size, count in (50, 4), (1, 4), (17, 1), (200, 9):
        how = dataclasses.replace(walking(), count=count)
        task = TemporalTask(events, split, how, Options(size))
        assert 0 < task.step(model, optimizer, task.batches(1)[0]) < 2
        monkeypatch.setattr("gdsl.frontend.api.tracing._traced", None)


def test_the_mean_gap_is_between_one_vertexs_events():
    pairs = Pairs(np.array([0, 2, 0]), np.array([1, 3, 2]), NOW + np.array([0, 4, 10]))
    assert mean_gap(Events(pairs, ticks=2)) == (10 + 6) / 2 / 2


@pytest.mark.parametrize("method", METHODS)
def test_uniformly_random_pairs_cannot_be_predicted(cli, rng, method):
    data = write("random.csv", random_stream(rng, 4000, 60))
    facts = json.loads(cli("train", "--data", data, *SMALL, "--walk-method", method, "--json").out)
    assert facts["test_ap"] == pytest.approx(0.5, abs=0.05)  # three standard errors


def test_it_learns_replies_and_predicts_from_the_saved_run(cli, rng):
    events = conversations(rng)
    done = cli("train", "--data", write("chat.csv", events), *SMALL, "--epochs", 4, "--out", "run")
    with open("run/result.json") as file:
        facts = json.load(file)
    assert facts["test_ap"] == facts["test_average_precision"] > 0.75
    assert facts["test_inductive_ap"] > 0.7 > facts["edgebank_test_ap"]
    assert f"{100 * facts['test_inductive_historical_auc']:.1f}" in done.out

    # Last messages, the same to others, and one to somebody with no events.
    src, dst, times = events.pairs.take(slice(1202, 1350, 3))
    asked = [
        (f"v{a}", f"v{b}", str(t)) for ends in (dst, dst[::-1]) for a, b, t in zip(src, ends, times)
    ]
    asked.append(("v1", "new", "7"))
    with open("rows.csv", "w") as file:
        csv.writer(file).writerows([("source", "target", "time"), *asked])
    assert "1 of the rows" in cli("predict", "run", "--pairs", "rows.csv", "--out", "all.csv").err
    rows = read("all.csv")
    assert [(row["source"], row["target"], row["time"]) for row in rows] == asked
    true, false = np.reshape([float(row["probability"]) for row in rows[:-1]], (2, -1))
    assert np.median(true) > 0.5 > np.median(false)

    past = write("past.csv", events.take(events.pairs.time < times[-1]))
    cli("predict", "run", "--data", past, "--pairs", "rows.csv", "--out", "past_only.csv")
    assert read("past_only.csv") == rows
    assert "--pairs" in cli("predict", "run", "--out", "none.csv").err


def test_a_stored_run_of_format_1_still_predicts(cli):
    """It was trained on conversations, and keeps only its weights."""
    Path("run").mkdir()
    shutil.copy(Path(__file__).with_name("run_format_1.safetensors"), "run/checkpoint.safetensors")
    Path("new.csv").write_text("source,target,time,size\na,b,0,5\nb,a,170,-20\nc,d,-9000,1\n")
    Path("rows.csv").write_text("source,target,time\na,b,340\na,c,340\n")
    assert cli("predict", "run", "--data", "new.csv", "--pairs", "rows.csv", "--out", "p").code == 0
    reply, stranger = (float(row["probability"]) for row in read("p"))
    assert reply > 0.6 > 0.4 > stranger


@pytest.mark.parametrize("method", METHODS)
def test_ctrl_c_inside_an_epoch_resumes_bit_for_bit(cli, rng, monkeypatch, method):
    data = write("events.csv", random_stream(rng))
    command = "train", "--data", data, *SMALL, "--walk-method", method, "--batch-size", 70, "--out"
    assert cli(*command, "whole").code == 0
    step, calls = Task.step, iter(range(100))

    def interrupted(*arguments):
        if next(calls) == 7:
            signal.raise_signal(signal.SIGINT)
        return step(*arguments)

    monkeypatch.setattr(Task, "step", interrupted)
    assert cli(*command, "cut").code == 130
    assert "--walks" in cli("train", "--resume", "cut", "--walks", 5).err
    assert cli("train", "--resume", "cut").code == 0
    whole, cut = (load_file(f"{run}/checkpoint.safetensors") for run in ("whole", "cut"))
    assert whole.keys() == cut.keys() and all(np.array_equal(whole[k], cut[k]) for k in whole)
    write("events.csv", random_stream(rng))
    assert "has changed" in cli("train", "--resume", "cut").err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ((*SMALL, "--walk-method", "fast"), "not exact or pooled"),
        ((*SMALL, "--alpha", "inf"), "--alpha"),
        ((*SMALL, "--model", "gcn"), "one model"),
        ((*SMALL, "--fanouts", "2,2"), "--fanouts"),
        ((*SMALL, "--memory-limit", "1GB"), "in one process"),
        ((*SMALL, "--undirected"), "--undirected does not apply"),
        (("--task", "link", "--walks", 4), "--walks is for --task temporal"),
        (("--time-column", "time"), "--time-column is for --task temporal"),
    ],
)
def test_options_that_do_not_fit_are_refused(cli, rng, options, message):
    done = cli("train", "--data", write("events.csv", random_stream(rng)), *options)
    assert done.code == 1 and message in done.err


def test_no_bipartite_overrides_the_header_and_stays_with_the_run(cli, rng):
    events = Path(write("events.csv", random_stream(rng, 100, vertices=10)))
    events.write_text(events.read_text().replace("source,target", "user_id,item_id"))
    trained = cli("train", *SMALL, "--data", events, "--no-bipartite", "--out", "run")
    scored = cli("predict", "run", "--pairs", events, "--out", "scores.csv")
    for result in trained, scored:
        assert not result.code and "events: 10 vertices" in result.err
