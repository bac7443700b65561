import json
import re
import subprocess
import sys
import textwrap

import pytest

from gdsl.training.recipes import NEWER, RECIPES

MODELS = """
import numpy as np
from gdsl import nn

print("loading")

class Net(nn.Module):
    def __init__(self, features, classes):
        self.layer = nn.GCNConv(features, classes)

    def forward(self, graph, x):
        return self.layer(graph, x)

class Roots(Net):
    def forward(self, graph, x):
        return np.sqrt(self.layer(graph, x))

class NoSizes(nn.Module):
    def __init__(self):
        pass

class Plain:
    def __init__(self, features, classes):
        pass

class Typo(nn.Module):
    def __init__(self, features, classes):
        self.layer = nn.GCNConv(features, clases)
"""


@pytest.fixture
def models(tmp_path):
    (tmp_path / "models.py").write_text(MODELS)
    return tmp_path / "models.py"


def test_the_default_run_says_that_it_is_synthetic(cli):
    run = cli("train")
    assert run.code == 0 and "synthetic" in run.err and "synthetic" in run.out
    assert float(re.search(r"test accuracy ([\d.]+)%", run.out)[1]) > 90


def test_json_is_all_that_reaches_stdout():
    command = [sys.executable, "-m", "gdsl", "train", "--epochs", "30", "--json"]
    run = subprocess.run(command, capture_output=True, text=True, check=True)
    facts = json.loads(run.stdout)
    assert 0.8 < facts["test_accuracy"] <= 1 and facts["epoch_ms"] > 0 and facts["compile_s"] > 0
    assert (facts["device"], facts["epochs"], facts["synthetic"]) == ("cpu", 30, True)
    assert "30/30" in run.stderr


def test_the_seed_and_the_settings_decide_the_result(cli):
    def loss(*options):
        return json.loads(cli("train", "--epochs", 3, "--json", *options).out)["val_loss"]

    others = ["--seed", 1], ["--lr", 0.1], ["--weight-decay", 1]
    assert loss() == loss("--seed", 0)
    assert len({loss(), *(loss(*options) for options in others)}) == 4
    assert json.loads(cli("train", "--lr", 0, "--patience", 2, "--json").out)["epochs"] == 3


def test_a_folder_trains_alike_on_two_devices(cli, tmp_path, write_planetoid):
    options = (
        "train",
        "--data",
        write_planetoid(tmp_path),
        "--model",
        "sgc",
        "--epochs",
        2,
        "--json",
    )
    cpu, python = (json.loads(cli(*options, "--device", d).out) for d in ("cpu", "python"))
    assert (cpu["data"], cpu["synthetic"], python["device"]) == ("tiny", False, "python")
    assert python["val_loss"] == pytest.approx(cpu["val_loss"], rel=1e-4)


def test_a_model_of_ones_own(cli, models):
    run = cli("train", "--model", f"{models}:Net", "--epochs", 60, "--json")
    assert json.loads(run.out)["test_accuracy"] > 0.8 and "loading" in run.err


def test_a_profile_splits_graph_from_dense_work(cli):
    profile = json.loads(cli("train", "--epochs", 2, "--profile", "--json").out)["profile"]
    graph, dense = profile["graph_seconds"], profile["dense_seconds"]
    assert graph > 0 and dense > 0
    assert sum(kernel["seconds"] for kernel in profile["kernels"]) == pytest.approx(graph + dense)
    text = cli("train", "--epochs", 2, "--profile").out
    assert all(kernel["name"] in text for kernel in profile["kernels"])


def test_debug_finds_the_line_of_a_nan(cli, models):
    plain = cli("train", "--model", f"{models}:Roots")
    assert plain.code == 1 and "--debug" in plain.err
    debugged = cli("train", "--model", f"{models}:Roots", "--debug")
    assert debugged.code == 1 and "np.sqrt(self.layer(graph, x))" in debugged.err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--model", "gcm"], "no model 'gcm'. Use one of gcn, sgc"),
        (["--data", "corra"], "folder 'corra'"),
        (["--device", "tpu"], "'tpu'"),
        (["--balance", "sideways"], "'sideways'"),
        (["--device", "python", "--profile"], "no kernels"),
        (["--model", "{}"], "Write FILE.py:CLASS"),
        (["--model", "absent.py:Net"], "no file 'absent.py'"),
        (["--model", "{}:Nett"], "defines no `Nett`. Did you mean `Net`?"),
        (["--model", "{}:NoSizes"], "`NoSizes(features, classes)`"),
        (["--model", "{}:Plain"], "must derive from `gdsl.nn.Module`"),
        (["--model", "{}:Typo"], "self.layer = nn.GCNConv(features, clases)"),
    ],
)
def test_errors_are_messages(cli, models, options, message):
    run = cli("train", "--json", *(option.format(models) for option in options))
    assert (run.code, run.out) == (1, "") and message in run.err


def test_a_bad_number_is_a_usage_error(cli):
    assert cli("train", "--epochs", 0).code == 2


def test_help_lists_every_model_without_importing_the_compiler():
    script = """
        import sys
        from gdsl.cli import main
        try:
            main(["train", "--help"])
        finally:
            assert not {"numpy", "numba", "scipy"} & set(sys.modules)
    """
    command = [sys.executable, "-c", textwrap.dedent(script)]
    text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert {*RECIPES, *NEWER} <= set(re.findall(r"[\w-]+", text))


@pytest.mark.parametrize("command", ["", "train", "bench", "cache", "cache clear"])
def test_help_shows_no_type_beside_a_flag(command, ok):
    printed = ok(*command.split(), "--help").out
    assert "--help" in printed and "bool" not in printed
