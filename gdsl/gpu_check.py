"""`python -m gdsl.gpu_check`: prove gdsl on this machine's GPU, and write one report.

It runs from a checkout in the environment that is there, and installs and downloads nothing.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import platform
import shutil
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

from gdsl.bench.harness import end
from gdsl.native.files import write_atomically
from gdsl.native.host import installed_version

FORMAT = 1
_CHECKOUT = Path(__file__).parents[1]
_PACKAGES = (
    "numba llvmlite numpy scipy numba-cuda cuda-bindings cuda-pathfinder cupy-cuda13x torch "
    "torch_geometric pytest pytest-xdist"
).split()
_LOG_TAIL = 6000  # characters of a failed stage's log that go into the report
_SANITIZERS = ("memcheck", "racecheck", "synccheck")

_TOOLCHAIN = """
from gdsl.codegen.cuda import toolchain
toolchain.compiler_identity()
for name in ("nvvm", "nvrtc", "nvJitLink"):
    print(name, toolchain.library_path(name))
"""
_SELF_TEST = """
import sys
from gdsl.runtime.cuda import drivers, self_test
driver = drivers.driver_for(sys.argv[1])
self_test.compare_with_cpu(driver)
print(driver.identity)
"""


class Stage(NamedTuple):
    """Its commands run side by side. `{result}` in one stands for a file that it writes."""

    name: str
    seconds: int
    commands: Sequence[Sequence[str]]
    environment: Mapping[str, str] = {}


def stages(rehearses: bool) -> list[Stage]:
    """Their limits add up to less than nine minutes."""
    python, device = sys.executable, "cuda-emulated" if rehearses else "cuda"
    pytest = [python, "-m", "pytest", "-q", "-m", "gpu", "--junitxml={result}.xml", "--tb=short"]
    pytest += ["-p", "no:cacheprovider"]
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    many = pytest + (["-n", str(min(cores or 1, 14))] if installed_version("pytest-xdist") else [])
    with_torch = ["tests/cuda/test_torch.py", "tests/cuda/test_torch_ids.py"]
    others = [f"--ignore={path}" for path in with_torch]
    tool = shutil.which("compute-sanitizer") or "/usr/local/cuda/bin/compute-sanitizer"
    # CuPy and cuBLAS ask CUDA questions that it answers with an error, which is no fault.
    options = "--error-exitcode", "1", "--report-api-errors", "no"
    checked = [[] if rehearses else [tool, "--tool", name, *options] for name in _SANITIZERS]
    sanitized = [*pytest, "tests/cuda/test_layers.py", "-k", "values_and_gradients"]
    benchmark = [python, "benchmarks/gpu.py", "--device", device, "--json", "{result}.json"]
    return [
        Stage("versions", 15, [[python, "-c", _TOOLCHAIN]]),
        Stage("self-test", 40, [[python, "-c", _SELF_TEST, device]]),
        Stage("kernels", 100, [[*many, "tests/cuda", *others]]),
        Stage("pytorch", 100, [[*many, *with_torch]]),
        Stage("streaming", 60, [[*many, "tests/scale", "tests/frontier", "tests/temporal"]]),
        Stage("benchmarks", 150, [benchmark]),
        Stage("sanitizer", 70, [[*x, *sanitized] for x in checked], {"GDSL_TEST_POOL": "0"}),
    ]


def run(stage: Stage, folder: Path, environment: Mapping[str, str], patience: float) -> Any:
    """What the report says of a stage."""
    started, log = time.monotonic(), folder / f"{stage.name}.log"
    results = [folder / f"{stage.name}-{i}" for i in range(len(stage.commands))]
    for file in folder.glob(f"{stage.name}-[0-9].*"):
        file.unlink()
    with log.open("wb") as output, contextlib.ExitStack() as running:
        try:
            processes = []
            for command, result in zip(stage.commands, results):
                process = subprocess.Popen(
                    [word.replace("{result}", str(result)) for word in command],
                    cwd=_CHECKOUT, env={**environment, **stage.environment}, stdout=output,
                    stderr=subprocess.STDOUT, stdin=subprocess.DEVNULL, start_new_session=True,
                )  # fmt: skip
                running.callback(end, process)
                processes.append(process)
            deadline = started + stage.seconds * patience
            status = max((abs(x.wait(deadline - time.monotonic())) for x in processes), default=0)
            problem = f"it ended with status {status}" if status else None
        except subprocess.TimeoutExpired:
            problem = f"it ran past its limit of {stage.seconds * patience:g} seconds"
        except OSError as error:
            problem = f"it could not start: {error}"
    found: dict[str, Any] = {"name": stage.name, "seconds": round(time.monotonic() - started, 1)}
    if tests := [x for result in results if (x := result.with_suffix(".xml")).exists()]:
        found["tests"] = _outcomes(tests)
        if not found["tests"]["passed"] and not found["tests"]["failed"]:
            problem = "every test was skipped"
    if (figures := results[0].with_suffix(".json")).exists():
        found["figures"] = json.loads(figures.read_bytes())
    text = log.read_text(encoding="utf-8", errors="replace")
    return found | {"problem": problem, "log": text[-(_LOG_TAIL if problem else 400) :]}


def _outcomes(files: Sequence[Path]) -> dict[str, Any]:
    passed, failed, skipped = 0, [], dict[str, int]()
    for case in (x for file in files for x in ElementTree.parse(file).iter("testcase")):
        if case.find("failure") is not None or case.find("error") is not None:
            failed.append(f"{case.get('classname')}::{case.get('name')}")
        elif (skip := case.find("skipped")) is not None:
            reason = skip.get("message", "")
            skipped[reason] = skipped.get(reason, 0) + 1
        else:
            passed += 1
    return {"passed": passed, "failed": failed, "skipped": skipped}


def main(arguments: Sequence[str] | None = None) -> int:
    names = [stage.name for stage in stages(False)]
    parser = argparse.ArgumentParser("python -m gdsl.gpu_check", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu-check"), help="for report and logs")
    parser.add_argument("--stages", nargs="+", choices=names, default=names)
    parser.add_argument("--patience", type=float, default=1, help="multiplies each time limit")
    parser.add_argument(
        "--rehearse", action="store_true", help="with no GPU, on the emulator and a fake of CuPy"
    )
    options = parser.parse_args(arguments)
    if not (_CHECKOUT / "tests" / "cuda").is_dir():
        parser.error("it runs gdsl's tests, so it needs a checkout and not an installed copy")
    folder = options.out.resolve()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"cannot write to --out: {error}")
    environment = {"GDSL_CACHE": str(_CHECKOUT / ".kernel_cache"), **os.environ}
    environment.pop("GDSL_DEVICE", None)
    paths = filter(None, [str(_CHECKOUT), os.environ.get("PYTHONPATH")])
    environment |= {"PYTHONPATH": os.pathsep.join(paths), "PYTHONUNBUFFERED": "1"}
    environment["GDSL_TEST_FAKE_GPU"] = "1" if options.rehearse else ""
    versions: dict[str, Any] = {"python": platform.python_version(), "system": platform.platform()}
    report: dict[str, Any] = {"format": FORMAT, "rehearsal": options.rehearse, "passed": False}
    versions |= {name: installed_version(name) for name in _PACKAGES}
    report |= {"versions": versions, "stages": []}
    chosen = [stage for stage in stages(options.rehearse) if stage.name in options.stages]
    for stage in chosen:
        report["stages"].append(found := run(stage, folder, environment, options.patience))
        verdict = f"FAILED: {found['problem']}" if found["problem"] else "passed"
        print(f"{stage.name:12}{found['seconds']:6.0f} s  {verdict}", flush=True)
        report["passed"] = sum(not x["problem"] for x in report["stages"]) == len(chosen)
        write_atomically(folder / "report.json", json.dumps(report, indent=1).encode())
    print(f"The report is {folder / 'report.json'}, and the logs lie beside it.")
    return int(not report["passed"])


if __name__ == "__main__":
    sys.exit(main())
