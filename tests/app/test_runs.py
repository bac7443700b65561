"""The run folder: what it holds, resuming, and never losing it."""

import csv
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from gdsl.training.checkpoint import Checkpoint
from gdsl.training.run import Run
from gdsl.training.task import Task

FULL = os.environ.get("GDSL_TEST_FULL") == "1"
SAMPLED = "--fanouts", "3,3", "--batch-size", 64  # five steps in an epoch


def outcome(folder):
    """All that a run learned and measured, to the bit."""
    files = "checkpoint.safetensors", "weights.safetensors"
    arrays = {(f, k): a.tobytes() for f in files for k, a in load_file(folder / f).items()}
    return arrays, (folder / "metrics.csv").read_text()


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def signal_in_step(monkeypatch):
    def arrange(step, *numbers):
        original, calls = Task.step, iter(range(1, 10**9))

        def signalled(self, *arguments):
            for number in numbers if next(calls) == step else ():
                signal.raise_signal(number)
            return original(self, *arguments)

        monkeypatch.setattr(Task, "step", signalled)

    return arrange


def test_a_run_holds_its_settings_metrics_and_plot(cli, tmp_path):
    pytest.importorskip("matplotlib", reason="needs the plot extra")
    run = cli("train", "--epochs", 6, "--lr", 0.05, "--out", tmp_path / "a" / "run", "--json")
    files, facts = contents(tmp_path / "a" / "run"), json.loads(run.out)
    assert json.loads(files["result.json"]) == facts and files["metrics.png"][1:4] == b"PNG"
    settings = json.loads(files["settings.json"])
    assert (settings["model"], settings["lr"], settings["weight_decay"]) == ("gcn", 0.05, 5e-4)
    rows = list(csv.DictReader(files["metrics.csv"].decode().splitlines()))
    assert [row["epoch"] for row in rows] == list("123456")
    assert float(rows[facts["best_epoch"] - 1]["val_accuracy"]) == facts["val_accuracy"]


def test_without_matplotlib_it_says_so_and_goes_on(cli, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    run = cli("train", "--epochs", 2, "--out", tmp_path)
    assert run.code == 0 and "gdsl[plot]" in run.err and "result.json" in contents(tmp_path)


@pytest.mark.parametrize(
    ("options", "step", "number"),
    [
        (SAMPLED, 8, signal.SIGINT),  # inside an epoch
        (SAMPLED, 10, signal.SIGTERM),  # at its end
        (("--task", "link"), 2, signal.SIGINT),
        (("--lr", 0.5, "--patience", 2), 3, signal.SIGINT),
    ],
)
def test_ctrl_c_saves_and_the_run_resumes_bit_for_bit(
    cli, tmp_path, signal_in_step, options, step, number
):
    command, handler = ("train", "--epochs", 12, *options, "--out"), signal.getsignal(number)
    assert cli(*command, tmp_path / "whole").code == 0
    signal_in_step(step, number)
    stopped = cli(*command, tmp_path / "cut")
    assert stopped.code == 128 + number and "--resume" in stopped.err
    assert signal.getsignal(number) is handler
    assert Run(tmp_path / "cut").checkpoint().snapshot.optimizer["state.0.step"] == step
    assert cli("train", "--resume", tmp_path / "cut").code == 0
    assert outcome(tmp_path / "cut") == outcome(tmp_path / "whole")


def test_a_second_ctrl_c_stops_at_once(cli, tmp_path, signal_in_step):
    signal_in_step(3, signal.SIGINT, signal.SIGINT)
    assert cli("train", "--out", tmp_path, "--checkpoint-every", 0).code != 0
    assert len(Run(tmp_path).checkpoint().snapshot.progress["history"]) == 2


def test_a_finished_run_can_be_extended_or_left_as_it_is(cli, tmp_path):
    cli("train", "--epochs", 7, "--out", tmp_path / "whole")
    cli("train", "--epochs", 3, "--out", tmp_path / "part")
    for options in (("--epochs", 7), ()):
        assert cli("train", "--out", tmp_path / "part", "--resume", *options).code == 0
        assert outcome(tmp_path / "part") == outcome(tmp_path / "whole")


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_a_killed_run_resumes_to_the_same_weights(cli, tmp_path):
    def arguments(name):
        options = "--epochs", 30, *SAMPLED, "--checkpoint-every", 0, "--out", tmp_path / name
        return ["train", *map(str, options)]

    def started(name):
        command = [sys.executable, "-m", "gdsl", *arguments(name)]
        return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

    assert cli(*arguments("whole")).code == 0
    rng = np.random.default_rng(0)
    for trial in range(20 if FULL else 2):
        # Killed soon after a random epoch. Saving after every step, it is often caught writing.
        folder, lines = tmp_path / str(trial), rng.integers(28)
        with started(folder.name) as process:
            while process.poll() is None and _lines(folder / "metrics.csv") < lines:
                time.sleep(0.005)
            time.sleep(rng.uniform(0, 0.02))
            process.kill()
        assert process.returncode in (-signal.SIGKILL, 0)
        assert cli(*arguments(folder.name), "--resume").code == 0
        assert outcome(folder) == outcome(tmp_path / "whole")
        assert contents(folder).keys() == contents(tmp_path / "whole").keys()


def _lines(path):
    return path.read_text().count("\n") if path.exists() else 0


def test_a_run_killed_before_its_first_checkpoint_starts_afresh(cli, tmp_path):
    (tmp_path / ".checkpoint.safetensors.abc.tmp").write_bytes(b"half")
    assert "holds no run" in cli("train", "--resume", tmp_path).err
    assert cli("train", "--epochs", 2, "--out", tmp_path, "--resume").code == 0
    assert not list(tmp_path.glob(".*"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "--overwrite to replace it"),
        (["--resume", "--lr", 0.5], "began with --lr 0.01, and cannot resume with 0.5"),
        (["--resume", "--epochs", 1], "has done 2 epochs"),
        (["--overwrite", "--data", "absent.csv"], "absent.csv"),
        (["--overwrite", "--select", "mae"], "'mae'"),
    ],
)
def test_a_refused_command_leaves_the_run_as_it_was(cli, tmp_path, options, message):
    cli("train", "--epochs", 2, "--out", tmp_path)
    before = contents(tmp_path)
    run = cli("train", "--out", tmp_path, *options)
    assert run.code == 1 and message in run.err and contents(tmp_path) == before


def test_overwriting_replaces_only_the_runs_own_files(cli, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for epochs, options in ((3, ()), (2, ("--overwrite",))):
        assert cli("train", "--epochs", epochs, "--out", tmp_path, *options).code == 0
        assert _lines(tmp_path / "metrics.csv") == 1 + epochs
    assert (tmp_path / "notes.txt").read_text() == "mine"
    assert "is a file" in cli("train", "--out", tmp_path / "notes.txt").err


@pytest.mark.skipif(sys.platform == "win32", reason="folders are not locked there")
def test_two_processes_cannot_train_into_one_run(cli, tmp_path):
    with Run(tmp_path).held():
        assert "Another process" in cli("train", "--out", tmp_path).err


def test_a_damaged_or_later_checkpoint_is_refused(cli, tmp_path):
    cli("train", "--epochs", 2, "--out", tmp_path)
    path = tmp_path / "checkpoint.safetensors"
    good, arrays = path.read_bytes(), load_file(path)
    for bad, message in (
        (good[:-1] + b"?", "is damaged"),
        (good[:999], "Cannot read"),
        ((tmp_path / "weights.safetensors").read_bytes(), "not a checkpoint file"),
    ):
        path.write_bytes(bad)
        assert message in cli("train", "--resume", tmp_path).err
    save_file(arrays, path, {"gdsl_format": "checkpoint", "gdsl_version": "3"})
    assert "needs a newer gdsl" in cli("train", "--resume", tmp_path).err


def test_format_1_is_still_read():
    saved = Checkpoint.load(Path(__file__).with_name("checkpoint_format_1.safetensors"))
    assert (saved.settings.model, saved.meaning.class_names) == ("sgc", ["no", "yes"])
    assert saved.encoding.ids.tolist() == list("abcdef")
    assert saved.snapshot.weights["layer.lin.weight"].shape == (1, 2)
    assert saved.snapshot.optimizer["state.0.step"] == len(saved.snapshot.progress["history"]) == 2
