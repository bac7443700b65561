"""`gdsl bench`."""

from __future__ import annotations

import json
import sys
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from gdsl.errors import DataError, Error, MissingExtraError, reporting_os_errors
from gdsl.native.files import write_atomically

_SUITES = (
    "products, density, epochs, attention, memory, scaling, threads, start, calls, kernels or "
    "edges. All of them take more than half an hour."
)


def bench(
    suites: Annotated[
        list[str] | None, typer.Argument(metavar="[SUITE]...", help=_SUITES, show_default="all")
    ] = None,
    out: Annotated[
        Path, typer.Option(metavar="FOLDER", help="For results.json and the charts.")
    ] = Path("gdsl-bench"),
    data: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME_OR_PATH",
            help="A real data set to train on too.",
            show_default="the named sets under GDSL_DATA",
        ),
    ] = None,
    without: Annotated[
        list[str] | None,
        typer.Option(metavar="SYSTEM", help="Leave out a peer, such as pyg or pyg:compile."),
    ] = None,
    case: Annotated[
        list[str] | None,
        typer.Option(metavar="WORDS", help="Only the cases with these words, such as 'step mesh'."),
    ] = None,
    scale: Annotated[
        float, typer.Option(min=0.0001, max=100, help="Shrink or grow the generated graphs.")
    ] = 1.0,
    seconds: Annotated[
        float, typer.Option(min=0, max=3600, help="Repeat each case for at least this long.")
    ] = 0.5,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not tables.")] = False,
) -> None:
    """Time gdsl beside SciPy, PyTorch and PyG on the CPU, each in a process of its own."""
    from gdsl.bench import charts, harness, report, runner
    from gdsl.bench.suites import SUITES, SYSTEMS
    from gdsl.io import datasets, downloads

    peers = sorted({part for x in SYSTEMS for part in (x, x.partition(":")[0])} - {"gdsl"})
    for kind, given, known in (("suite", suites, list(SUITES)), ("peer", without, peers)):
        for name in (name for name in given or () if name not in known):
            raise DataError(f"There is no {kind} {name!r}. Choose from {', '.join(known)}.")
    uses_data = not suites or {"epochs", "start"}.intersection(suites)
    local = [
        name for name in ("cora", *downloads.CHECKSUMS) if uses_data and datasets.local_folder(name)
    ]
    options = runner.Options(
        scale, seconds, list(dict.fromkeys(data or local)), without or (), case or ()
    )
    results = {
        "format": 1,
        "machine": harness.machine(),
        "options": options._asdict(),
        "suites": {},
    }
    measured: dict[str, list[harness.Row]] = {}
    with tempfile.TemporaryDirectory() as folder:
        systems = runner.Runner(Path(folder), options)
        if not systems.has("pyg") and "pyg" not in options.without:
            print("PyG is not installed, so it is left out: install gdsl[peers].", file=sys.stderr)
        for name in options.data:
            systems.problem(name)  # so that a bad one is refused first
        _write(out / "results.json", None)
        for name in dict.fromkeys(suites or SUITES):
            measured[name] = list(SUITES[name](systems))
            if case and not measured[name]:
                del measured[name]
                continue
            text = json.dumps(results | {"suites": measured}, indent=1)
            _write(out / "results.json", text.encode())
    if not measured:
        raise DataError(f"No case has the words {' or '.join(map(repr, case or ()))}.")
    print(text if as_json else report.markdown(harness.machine(), measured))
    try:
        for name, picture in charts.charts(measured):
            _write(out / f"{name}.png", picture)
    except MissingExtraError as error:
        print(error, file=sys.stderr)
    if faults := report.faults(measured):
        raise Error("\n".join(faults))


def _write(path: Path, content: bytes | None) -> None:
    """With no content, it only checks that it could."""
    with reporting_os_errors(f"write {path}"):
        path.parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            tempfile.TemporaryFile(dir=path.parent).close()
        else:
            write_atomically(path, content)
