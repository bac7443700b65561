"""Kernel source in, the address of its machine code out.

A kernel is the last function of a module of Numba source. Its parameters are `task`, `worker`, and
then pointers and integers. Its entry point is `int64(task, worker, slots, table)`, and finds
parameter i in `table[slots[i]]`, so that one launcher can call any kernel. It returns 0, unless the
kernel is declared `-> Int`. With a warm cache, Numba is not even imported.
"""

from __future__ import annotations

import functools
import importlib.metadata
import os
import sys
import threading
import time
from pathlib import Path
from typing import Any

from gdsl.native import cache, interrupts
from gdsl.native.headroom import headroom
from gdsl.native.host import processor

_lock = threading.RLock()
_addresses: dict[str, int] = {}

# A child must not inherit LLVM in the middle of another thread's compile.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


def log_compile(message: str) -> None:
    if "compile" in os.environ.get("GDSL_LOG", "").split(","):
        print(f"gdsl: {message}", file=sys.stderr)


def load(source: str, name: str) -> int:
    """The entry point of `source`, which is compiled unless a cache has it."""
    if source in _addresses:
        return _addresses[source]
    # Numba cannot be imported again once its import was cut short, and LLVM's cleanup, which runs
    # in `__del__`, would swallow the interrupt.
    with interrupts.held_back(), _lock:
        import llvmlite.binding as llvm

        if source not in _addresses:
            (symbol, code), engine = object_code(source, name), _engine()
            engine.add_object_file(llvm.ObjectFileRef.from_data(code))
            engine.finalize_object()
            _addresses[source] = engine.get_function_address(symbol)
        return _addresses[source]


def object_code(source: str, name: str) -> tuple[str, bytes]:
    """With the symbol of its entry point."""
    key = cache.key(source, _toolchain())
    return f"gdsl_{key}", cache.fetch(key, "o", lambda: _compile(source, f"gdsl_{key}", name))


def is_compiled(source: str) -> bool:
    return source in _addresses or cache.path_of(cache.key(source, _toolchain()), "o").exists()


def assembly(source: str, name: str) -> str:
    with interrupts.held_back(), _lock:
        from gdsl.native.compiler import optimised_module

        machine = _machine()
        return str(machine.emit_assembly(optimised_module(source, name, machine)))


@headroom()
def _compile(source: str, symbol: str, name: str) -> bytes:
    from gdsl.native.compiler import optimised_module

    started = time.perf_counter()
    machine = _machine()
    code = bytes(machine.emit_object(optimised_module(source, symbol, machine)))
    log_compile(f"compiled kernel {name} in {time.perf_counter() - started:.2f} s (not cached)")
    return code


def _machine() -> Any:
    import llvmlite.binding as llvm

    cpu = processor()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(
        cpu=cpu.name,
        features=cpu.features,
        opt=2,
        reloc="static" if target.name.startswith("x86") else "default",
        codemodel="jitdefault",
        jit=True,
    )


@functools.cache
def _engine() -> Any:
    import llvmlite.binding as llvm

    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine())


@functools.cache
def _toolchain() -> str:
    """All that decides a kernel's machine code, apart from its source."""
    own = [path.read_text("utf-8") for path in sorted(Path(__file__).parent.glob("*.py"))]
    versions = [importlib.metadata.version(package) for package in ("numba", "llvmlite")]
    return cache.key(*own, *versions, sys.platform, repr(processor()))
