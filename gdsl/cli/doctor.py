"""`gdsl doctor`."""

from __future__ import annotations

import json
import os
import platform
import tempfile
from collections.abc import Callable
from typing import Annotated, Any

import typer

import gdsl
from gdsl.errors import DeviceError, Error
from gdsl.native import host
from gdsl.native.host import installed_version

_CORE = ("numba", "llvmlite", "numpy", "scipy")
_EXTRAS = {
    "tables": ("pyarrow",),
    "plot": ("matplotlib",),
    "torch": ("torch",),
    "studio": ("nicegui",),
    "mpi": ("mpi4py",),
    "cuda-compiler": ("numba-cuda",),
    "cuda": ("numba-cuda", "cupy-cuda13x"),
}
Facts = dict[str, Any]


def doctor(
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Report versions, vector width, threads, GPU and cache, and run one kernel."""
    report: dict[str, Facts] = {}
    for name, examine in _SECTIONS.items():
        try:
            report[name] = examine()
        except (Error, ImportError, OSError) as error:  # a broken installation is what it is for
            report[name] = {"problem": str(error)}
    if as_json:
        print(json.dumps(report))
    else:
        for name, facts in report.items():
            print(name)
            for key, value in facts.items():
                print(f"  {key.replace('_', ' '):16}{_as_text(key, value)}")
    if any("problem" in facts for facts in report.values()):
        raise typer.Exit(1)


def _as_text(key: str, value: Any) -> str:
    if value is None:
        return "not installed"
    if isinstance(value, bool):
        return "yes" if value else "no"
    return f"{value / 1e6:,.1f} MB" if key.endswith("bytes") else str(value)


def _versions() -> Facts:
    system = {"python": platform.python_version(), "system": platform.platform()}
    return {
        "gdsl": installed_version("gdsl"),
        **system,
        **{name: installed_version(name) for name in _CORE},
    }


def _extras() -> Facts:
    return {
        extra: ", ".join(f"{x} {installed_version(x)}" for x in needs)
        if all(map(installed_version, needs))
        else None
        for extra, needs in _EXTRAS.items()
    }


def _processor() -> Facts:
    cpu = host.processor()
    return {"name": cpu.name, "vector_bits": 32 * cpu.lanes, "threads": host.thread_count()}


def _gpu() -> Facts:
    from gdsl.runtime.cuda.drivers import driver_for, has_nvidia_driver

    if not has_nvidia_driver():
        return {"usable": False, "reason": "No NVIDIA driver is installed."}
    try:
        return {"usable": True, "name": driver_for("cuda").identity}
    except DeviceError as error:
        return {"usable": False, "reason": str(error)}


def _cache() -> Facts:
    from gdsl.native import cache

    try:
        cache.folder().mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=cache.folder()):
            writable = True
    except OSError:
        writable = False
    sizes = {part: [status.st_size for _, status in cache.files(part)] for part in cache.PARTS}
    kernels = sizes.pop("kernels")
    return {
        "folder": str(cache.folder()),
        "writable": writable,
        "kernels": len(kernels),
        "kernel_bytes": sum(kernels),
        "limit_bytes": cache.limit(),
        "other_bytes": sum(map(sum, sizes.values())),
    }


def _settings() -> Facts:
    given = sorted(x for x in os.environ if x.startswith("GDSL_"))
    return {"environment": " ".join(f"{x}={os.environ[x]!r}" for x in given) or "none"}


def _kernel() -> Facts:
    import numpy as np
    import scipy.sparse

    matrix = scipy.sparse.csr_array(np.tri(5, dtype=np.float32))
    x = np.arange(15, dtype=np.float32).reshape(5, 3)
    with gdsl.device("cpu"):
        if not np.array_equal(gdsl.sparse.spmm(matrix, x), matrix @ x):
            raise DeviceError("A compiled kernel disagrees with SciPy.")
    return {"kernel_runs": True}


_SECTIONS: dict[str, Callable[[], Facts]] = {
    "versions": _versions,
    "extras": _extras,
    "processor": _processor,
    "gpu": _gpu,
    "check": _kernel,
    "cache": _cache,
    "settings": _settings,
}
