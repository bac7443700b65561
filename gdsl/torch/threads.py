"""Where kernels run when PyTorch calls them: on its CPU threads, or on its GPU.

PyTorch's OpenMP threads spin for a while after each op. Threads of our own would compete with them
for the cores, so a job runs as one more parallel region of the same team.
"""

from __future__ import annotations

import ctypes
import functools
import os
from pathlib import Path
from typing import Any

import torch

from gdsl.native import pool

# What each thread of the team runs. The words are those of `_run`.
_MEMBER = """
define void @member(ptr %words) {
  %all = load {ptr, ptr, i64, i64, i64, i64}, ptr %words
  %thread_number = extractvalue {ptr, ptr, i64, i64, i64, i64} %all, 0
  %entry = extractvalue {ptr, ptr, i64, i64, i64, i64} %all, 1
  %first = extractvalue {ptr, ptr, i64, i64, i64, i64} %all, 2
  %slots = extractvalue {ptr, ptr, i64, i64, i64, i64} %all, 3
  %table = extractvalue {ptr, ptr, i64, i64, i64, i64} %all, 4
  %threads = extractvalue {ptr, ptr, i64, i64, i64, i64} %all, 5
  %number = call i32 %thread_number()
  %worker = zext i32 %number to i64
  %is_needed = icmp ult i64 %worker, %threads
  br i1 %is_needed, label %work, label %done
work:
  call void %entry(i64 %first, i64 %worker, i64 %slots, i64 %table)
  br label %done
done:
  ret void
}
"""
_Words = ctypes.c_int64 * 6
_home = os.getpid()
_FORKED_WITHOUT_EXEC = 0x40  # among Linux's flags of a process


class _Team:
    def __init__(self) -> None:
        import llvmlite.binding as llvm

        from gdsl.native import library

        # A lookup in this library also searches those that it was linked with.
        runtime = ctypes.CDLL(torch._C.__file__)
        signature = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_void_p, *[ctypes.c_uint] * 2)
        self._parallel = signature(("GOMP_parallel", runtime))
        self._thread_number: Any = ctypes.cast(runtime.omp_get_thread_num, ctypes.c_void_p).value
        with library._lock:
            machine = library._machine()
            self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(_MEMBER), machine)
            self._engine.finalize_object()
            self._member = self._engine.get_function_address("member")

    def __call__(self, entry: int, first: int, slots: int, table: int, threads: int) -> None:
        # The whole team, since asking for fewer threads would end the others.
        words = _Words(self._thread_number, entry, first, slots, table, threads)
        self._parallel(self._member, words, 0, 0)


@functools.cache
def _team() -> _Team | None:
    try:
        return _Team() if torch.backends.openmp.is_available() else None
    except (AttributeError, OSError):  # an OpenMP without GNU's entry points, as on Windows
        return None


@functools.cache
def _is_forked(pid: int) -> bool:
    """GNU's OpenMP threads do not survive `fork`, and a child would wait for them for ever.

    The system is asked, since the child may be the first to import this. LLVM's, on macOS, restart.
    """
    try:
        flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
    except OSError:
        flags = 0
    return pid != _home or bool(flags & _FORKED_WITHOUT_EXEC)


def beside_torch(device: torch.device, function: Any, *args: Any) -> Any:
    """Call a function that runs programs on tensors that are on `device`."""
    if device.type == "cuda":
        with torch.cuda.device(device):  # a process's first call chooses its GPU
            return function(*args)
    has_team = torch.get_num_threads() > 1 and not _is_forked(os.getpid())
    token = pool.team.set(_team() if has_team else None)
    try:
        return function(*args)
    finally:
        pool.team.reset(token)
