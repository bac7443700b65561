"""Real MPI processes on this host give what one process gives, and end cleanly when one fails."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import gdsl
from gdsl.codegen.cuda import toolchain
from gdsl.distributed import mpi
from gdsl.distributed.launch import mpiexec_command
from gdsl.errors import MissingExtraError
from gdsl.training.run import Run
from scale import ranks
from scale.chunking import FULL

try:
    mpiexec_command(1, [])
except MissingExtraError as error:
    pytest.skip(str(error), allow_module_level=True)

GDSL = [sys.executable, "-m", "gdsl"]
PATHS = os.pathsep.join(map(str, Path(__file__).parents[1:3]))
ENVIRONMENT = os.environ | {"GDSL_NUM_THREADS": "1", "GDSL_DEVICE": "cpu", "PYTHONPATH": PATHS}


@contextlib.contextmanager
def started(command):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "stdin": subprocess.DEVNULL}
    with subprocess.Popen(list(map(str, command)), text=True, env=ENVIRONMENT, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def finished(command, fails=False, timeout=900):
    with started(command) as process:
        out, errors = process.communicate(timeout=timeout)
    assert bool(process.returncode) == fails, out + errors
    return out, errors


def on_ranks(count, *check, **options):
    return finished(mpiexec_command(count, ["-m", "scale.ranks", *check]), **options)


def test_layers_ids_and_indices_mean_the_same_on_a_ring_with_or_without_a_limit():
    on_ranks(3, "awkward", "and", "each_layer", "cpu", *([] if FULL else ["gat"]))


@pytest.mark.parametrize(
    ("forced", "answer", "is_aware"),
    [("", 1, True), ("", 0, False), ("", None, False), ("1", None, True), ("0", 1, False)],
)
def test_mpi_gets_device_memory_only_if_it_or_the_user_says_so(
    forced, answer, is_aware, monkeypatch
):
    symbols = {} if answer is None else {"MPIX_Query_cuda_support": lambda: answer}
    monkeypatch.setattr(mpi, "ctypes", SimpleNamespace(CDLL=lambda _: SimpleNamespace(**symbols)))
    monkeypatch.setenv("GDSL_CUDA_AWARE_MPI", forced)
    assert mpi._is_cuda_aware(mpi) is is_aware
    monkeypatch.setenv("GDSL_CUDA_AWARE_MPI", "yes")
    with pytest.raises(gdsl.Error, match="Use 1 or 0"):
        mpi._is_cuda_aware(mpi)


def test_ranks_run_on_emulated_gpus():
    if not toolchain.is_installed():
        pytest.skip("the `cuda-compiler` extra is not installed")
    on_ranks(2, "on_gpus")


@pytest.mark.parametrize("count", [1, 2, 3] if FULL else [2])
def test_cora_trains_with_the_losses_of_one_process(count):
    if not os.environ.get("GDSL_DATA"):
        pytest.skip("GDSL_DATA is not set")
    models = ["gcn", "gat", "gated-gcn"] if FULL else ["gcn"]
    found = json.loads(on_ranks(count, "losses", "cora", *models)[0])
    for name in models:
        np.testing.assert_allclose(found[name], ranks.training_losses(name, "cora"), atol=1e-4)


def test_a_rank_reads_only_its_share_and_sends_what_the_formula_says(tmp_path):
    on_ranks(3, "own_share", str(tmp_path), "and", "traffic")


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        ("raises", "ZeroDivisionError: planted in one rank"),
        ("leaves", "Ranks 0 and 1 differ in the function"),
        ("weights", "Ranks 0 and 1 differ in `W`"),
        ("graph", "Ranks 0 and 1 differ in the graph"),
    ],
)
def test_a_fault_in_one_rank_ends_the_job_with_its_cause(kind, cause):
    assert cause in "".join(on_ranks(2, "misuse", kind, fails=True, timeout=120))


def losses_in(folder):
    return [epoch["loss"] for epoch in Run(folder).checkpoint().snapshot.progress["history"]]


def test_a_checkpoint_resumes_on_any_number_of_ranks(tmp_path):
    whole, shared = tmp_path / "whole", tmp_path / "shared"
    finished([*GDSL, "train", "--epochs", 9, "--out", whole])
    out, errors = finished(
        [*GDSL, "train", "--epochs", 3, "--out", shared, "--workers", 2, "--json"]
    )
    assert json.loads(out) and errors.count("examples.") == 1  # only one rank speaks
    resume = ["-m", "gdsl", "train", "--resume", str(shared), "--epochs"]
    finished(mpiexec_command(3, [*resume, "6", "--distributed"]))
    finished([sys.executable, *resume, 9, "--memory-limit", "1MB"])
    assert len(losses_in(shared)) == 9
    np.testing.assert_allclose(losses_in(shared), losses_in(whole), atol=1e-4)


def test_an_error_on_every_rank_is_said_once():
    _, errors = finished([*GDSL, "train", "--workers", 2, "--memory-limit", "10"], fails=True)
    assert errors.count("The minimum for this call is") == 1 and "Traceback" not in errors


def children_of(pid):
    files = Path(f"/proc/{pid}/task").glob("*/children")
    return [int(child) for file in files for child in file.read_text().split()]


@pytest.mark.parametrize("stop", ["interrupted", "killed"])
def test_the_checkpoint_of_a_job_that_is_stopped_opens(stop, tmp_path):
    options = ["--workers", 2, "--epochs", 10**6, "--patience", 10**6, "--checkpoint-every", 0]
    with started([*GDSL, "train", "--out", tmp_path, *options]) as job:
        while job.poll() is None and not (Run(tmp_path).has_checkpoint and losses_in(tmp_path)):
            time.sleep(0.2)
        if stop == "interrupted":
            job.send_signal(signal.SIGINT)
        elif workers := [pid for proxy in children_of(job.pid) for pid in children_of(proxy)]:
            os.kill(workers[-1], signal.SIGKILL)
        else:
            pytest.skip("the ranks' process ids cannot be found")
        said = "".join(job.communicate(timeout=30))
    assert ("Stopped and saved" if stop == "interrupted" else "(signal 9)") in said, said
    assert losses_in(tmp_path)
