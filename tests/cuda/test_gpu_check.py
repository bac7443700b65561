"""The GPU check's own verdicts. `python -m gdsl.gpu_check --rehearse` runs its real stages."""

import json
import subprocess
import sys

import pytest

from gdsl import gpu_check
from gdsl.gpu_check import Stage


def python(code):
    return [[sys.executable, "-c", code]]


def test_a_stage_that_fails_does_not_stop_the_rest(tmp_path, monkeypatch):
    def testing(body):
        file = tmp_path / f"test_{len(body)}.py"
        file.write_text(f"import pytest\ndef test_it(): {body}")
        return [[sys.executable, "-m", "pytest", str(file), "--junitxml={result}.xml"]]

    stages = [
        Stage("crash", 60, python("print('last words'); import os; os.abort()")),
        Stage("hang", 1, python("import time; time.sleep(600)")),
        Stage("absent", 60, [[str(tmp_path / "no-such-tool")]]),
        Stage("skipped", 60, testing("pytest.skip('no GPU')")),
        Stage("wrong", 60, testing("assert 1 == 2")),
        Stage("right", 60, testing("pass")),
    ]
    monkeypatch.setattr(gpu_check, "stages", lambda rehearses: stages)
    assert gpu_check.main(["--out", str(tmp_path / "out")]) == 1
    report = json.loads((tmp_path / "out" / "report.json").read_text())
    crash, hang, absent, skipped, wrong, right = report["stages"]
    assert not report["passed"] and report["versions"]["numpy"]
    assert "status" in crash["problem"] and "last words" in crash["log"]
    assert "limit of 1 seconds" in hang["problem"] and "could not start" in absent["problem"]
    assert skipped["problem"] == "every test was skipped"
    assert skipped["tests"]["skipped"] == {"no GPU": 1}
    assert wrong["problem"] and wrong["tests"]["failed"][0].endswith("::test_it")
    assert right["problem"] is None and right["tests"]["passed"] == 1
    assert gpu_check.main(["--out", str(tmp_path / "out"), "--stages", "right"]) == 0


def test_the_limits_add_up_to_under_nine_minutes():
    assert sum(stage.seconds for stage in gpu_check.stages(False)) < 9 * 60


@pytest.mark.usefixtures("compiler")
def test_it_needs_neither_platformdirs_nor_pooch(tmp_path, monkeypatch):
    for name in ("platformdirs", "pooch"):
        (tmp_path / f"{name}.py").write_text("raise ImportError")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.delenv("GDSL_CACHE")
    options = "--rehearse", "--patience", "10", "--stages", "versions", "self-test"
    command = [sys.executable, "-m", "gdsl.gpu_check", *options, "--out", tmp_path]
    subprocess.run(command, check=True, cwd=gpu_check._CHECKOUT)
    assert "an emulator" in (tmp_path / "self-test.log").read_text()
