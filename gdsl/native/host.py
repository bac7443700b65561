"""The processor that kernels are compiled for, and how many threads run them."""

from __future__ import annotations

import contextlib
import functools
import importlib.metadata
import os
import platform
from pathlib import Path
from typing import NamedTuple

from gdsl.errors import DataError
from gdsl.native import interrupts

IS_X86 = platform.machine().lower() in ("x86_64", "amd64")
_ENVIRONMENT = getattr(os.environ, "_data", None)
_encoded = functools.cache(getattr(os.environ, "encodekey", str))


class Processor(NamedTuple):
    name: str
    features: str
    lanes: int  # float32 values in one vector register
    registers: int


@functools.cache
def processor() -> Processor:
    """This machine's processor, or the lesser one that `GDSL_CPU` names."""
    with interrupts.held_back():
        import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    features = llvm.get_host_cpu_features()
    registers = 16 if IS_X86 else 32
    match os.environ.get("GDSL_CPU") or "native":
        case "native" if features.get("avx512f"):
            return Processor(llvm.get_host_cpu_name(), features.flatten(), 16, 32)
        case "native":
            lanes = 8 if features.get("avx") else 4
            return Processor(llvm.get_host_cpu_name(), features.flatten(), lanes, registers)
        case "avx2" if features.get("avx2") and features.get("fma"):
            return Processor("x86-64", "+avx,+avx2,+fma", 8, 16)
        case "generic":
            return Processor("generic", "", 4, registers)
        case other:
            raise DataError(
                f"GDSL_CPU is {other!r}. Use 'native', 'generic' or, where the processor has it, "
                "'avx2'."
            )


@functools.cache
def cache_sizes() -> tuple[int, ...]:
    """Bytes of each level of data cache, or of a common processor's where the system hides them."""
    levels = {}
    for folder in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        with contextlib.suppress(OSError, ValueError):
            kind, level, size = (
                (folder / x).read_text().strip() for x in ("type", "level", "size")
            )
            if kind != "Instruction":
                levels[int(level)] = 1024 * int(size.removesuffix("K"))
    return tuple(size for _, size in sorted(levels.items())) or (1 << 15, 1 << 20, 1 << 24)


def description() -> str:
    cpu, caches = processor(), ", ".join(f"{size >> 10:,}" for size in cache_sizes())
    return (
        f"{cpu.name}: {cpu.registers} registers of {32 * cpu.lanes} bits, caches of {caches} KiB, "
        f"{thread_count()} thread{'s' * (thread_count() > 1)}"
    )


def setting(name: str) -> str | None:
    """An environment variable. Each call reads some, and `os.environ` is slow to say "not set"."""
    return os.environ.get(name) if _ENVIRONMENT is None or _encoded(name) in _ENVIRONMENT else None


def thread_count() -> int:
    """`GDSL_NUM_THREADS`, else the cores that this process may use."""
    given = setting("GDSL_NUM_THREADS")
    if not given:
        return _cores()
    if not given.isdecimal() or not 1 <= int(given) <= 1024:
        raise DataError(f"GDSL_NUM_THREADS is {given!r}. Use a whole number from 1 to 1024.")
    return int(given)


@functools.cache
def _cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def installed_version(package: str) -> str | None:
    return next((x.version for x in importlib.metadata.distributions(name=package)), None)
