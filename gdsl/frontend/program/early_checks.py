"""Checks that read only integer arguments. They run before any of the program's kernels."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from gdsl.ir import rows
from gdsl.ir.checks import Check
from gdsl.ir.core import at_line
from gdsl.passes.pipeline import optimise
from gdsl.runtime.binding import Binding, Formulas, Memo
from gdsl.runtime.foreign import ForeignArray, off_the_gpu
from gdsl.runtime.program import Program


class EarlyChecks:
    """NumPy runs them, or small kernels do if the arguments are on the GPU."""

    def __init__(self, checks: Sequence[Check]) -> None:
        self._checks = [(x, f := Formulas([x.fault]), Memo[list[np.ndarray]](f)) for x in checks]
        self._all = Formulas([check.fault for check in checks])
        self._on_gpu: dict[tuple[int, ...], _ByKernels] = {}

    def __call__(self, binding: Binding) -> None:
        by_kernels = binding.options.device == "cuda" and self._all.reads_the_gpu(binding)
        faults = self._faults_on_gpu(binding) if by_kernels else None
        for check, formulas, memo in self._checks:
            fault = faults[check] if faults and check in faults else memo.get(binding, formulas)[0]
            check.raise_for(fault, binding.sizes)

    def _faults_on_gpu(self, binding: Binding) -> dict[Check, np.ndarray]:
        chosen = tuple(i for i, x in enumerate(self._checks) if x[1].reads_the_gpu(binding))
        if chosen not in self._on_gpu:
            self._on_gpu[chosen] = _ByKernels([self._checks[i][0] for i in chosen])
        return self._on_gpu[chosen].faults(binding)


class _ByKernels:
    """One program for all the checks, so that the host waits once, for a number from each."""

    def __init__(self, checks: Sequence[Check]) -> None:
        with at_line(None):
            faults = rows.concat([rows.reshape(x.fault, (1,)) for x in checks], 0)
            self._program = Program(optimise([faults]), (), "cuda", once=True)
        self._checks, self._formulas = checks, Formulas([faults])
        self._memo = Memo[np.ndarray](self._formulas)

    def faults(self, binding: Binding) -> dict[Check, np.ndarray]:
        # To see that the caller's array has not changed would cost as much as to check it again.
        may_change = any(type(binding.arrays[x]) is ForeignArray for x in self._formulas.ports)
        found = self._run(binding) if may_change else self._memo.get(binding, self._run)
        return dict(zip(self._checks, found))

    def _run(self, binding: Binding) -> np.ndarray:
        return off_the_gpu(self._program.run(binding)[0])
