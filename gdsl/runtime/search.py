"""The autotuner's search for each kernel's fastest schedule, one setting at a time.

Candidates are timed inside the whole plan, so the caches are in the same state as in real use.
"""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from gdsl.codegen.cpu.tiles import tileable_width
from gdsl.codegen.cpu.values import ROW_REGISTERS, fits_registers
from gdsl.ir.relations import GATHER
from gdsl.native import host
from gdsl.passes.kernels import Plan
from gdsl.passes.memory import row_bytes
from gdsl.runtime import tuning
from gdsl.runtime.binding import Binding
from gdsl.runtime.devices import BALANCES
from gdsl.runtime.foreign import off_the_gpu
from gdsl.runtime.launch_plan import Step
from gdsl.runtime.program import Executable, executable_for
from gdsl.runtime.tuned import Settings, shape_of
from gdsl.runtime.tuning import Choices

_RUNS = 3
_LEAST_GAIN = 1.04  # less than this is noise
_TOLERANCE = 1e-3  # of a result's norm

Place = tuple[str, str]  # a kernel's key, and the shape of its graph


class TunedKernel(NamedTuple):
    """`settings` holds what differs from the default schedule. Like kernels are timed together."""

    name: str
    settings: Settings
    default_seconds: float
    seconds: float
    candidates: int


class Search:
    def __init__(self, executable: Executable, binding: Binding, device: str) -> None:
        self._executable, self._binding, self._device = executable, binding, device
        self._places: dict[Step, Place] = {
            step: (step.tuning_key, shape_of(step.grouping(binding)))
            for step in executable.steps
            if step.kernel.kind == "advance"
        }
        self._steps = {place: step for step, place in self._places.items()}
        written = [node for step in self._places for node in step.kernel.writes]
        checked = Plan(executable.plan.kernels, written)
        self._checker = executable_for(checked, (), device) if written else None

    def run(self) -> list[TunedKernel]:
        if not self._steps:
            return []
        candidates = _cpu_candidates if self._device == "cpu" else _cuda_candidates
        options = {place: candidates(step, self._binding) for place, step in self._steps.items()}
        default: Choices = {place: {} for place in options}
        best, expected = dict(default), self._results(default)
        for name in dict.fromkeys(itertools.chain(*options.values())):
            base = dict(best)
            fastest = {p: s / _LEAST_GAIN for p, s in self._times(best)[0].items()}
            for i in range(max(len(own.get(name, ())) for own in options.values())):
                values = {p: own[name][i] for p, own in options.items() if own.get(name, ())[i:]}
                trial = {**base, **{p: {**base[p], name: value} for p, value in values.items()}}
                if not self._agrees(trial, expected):
                    warnings.warn(f"A choice of `{name}` changes the result.", stacklevel=3)
                    continue
                (seconds,) = self._times(trial)
                for place in (place for place in values if seconds[place] < fastest[place]):
                    best[place], fastest[place] = trial[place], seconds[place]
        # A winner may have been lucky, so it meets the default once more.
        before, after = self._times(default, best)
        best = {p: best[p] if after[p] * _LEAST_GAIN < before[p] else {} for p in best}
        best = best if self._agrees(best, expected) else dict(default)
        tuning.store(self._device, best)
        return [
            TunedKernel(
                step.sources[0].name,
                best[place],
                before[place],
                (after if best[place] else before)[place],
                sum(map(len, options[place].values())),
            )
            for place, step in self._steps.items()
        ]

    def _times(self, *rivals: Choices) -> list[dict[Place, float]]:
        """The rivals take turns. The first run of each also compiles."""
        runs: list[list[list[float]]] = [[] for _ in rivals]
        for _ in range(1 + _RUNS):
            for choices, own in zip(rivals, runs):
                with tuning.trying(choices):
                    own.append(self._executable.time_steps(self._binding))
        times = [dict.fromkeys(self._steps, 0.0) for _ in rivals]
        for own, totals in zip(runs, times):
            for step, seconds in zip(self._executable.steps, np.min(own, axis=0).tolist()):
                if step in self._places:
                    totals[self._places[step]] += seconds
        return times

    def _results(self, choices: Choices) -> list[np.ndarray]:
        assert self._checker is not None
        with tuning.trying(choices):
            results = self._checker.run(self._binding)
        return [np.asarray(off_the_gpu(x)) for x in results]

    def _agrees(self, choices: Choices, expected: list[np.ndarray]) -> bool:
        pairs = iter(zip(self._results(choices), expected))
        return all(
            _close(list(itertools.islice(pairs, len(step.kernel.writes)))) for step in self._places
        )


def _close(pairs: list[tuple[np.ndarray, np.ndarray]]) -> bool:
    """One kernel's results. They share a scale, since a total may cancel to mere rounding."""
    errors, norms = [0.0], [0.0]
    for actual, wanted in pairs:
        differs = (actual != wanted) & ((actual == actual) | (wanted == wanted))
        if wanted.dtype.kind != "f":  # such as winners, which rounding can change
            if differs.sum() > _TOLERANCE * wanted.size:
                return False
            continue
        with np.errstate(all="ignore"):
            errors.append(float(np.linalg.norm((actual - wanted)[differs].astype(np.float64))))
            norms.append(float(np.linalg.norm(wanted[np.isfinite(wanted)].astype(np.float64))))
    return bool(np.max(errors) <= _TOLERANCE * max(norms))


def _cpu_candidates(step: Step, binding: Binding) -> Mapping[str, list[Any]]:
    cpu, nest, grouping = host.processor(), step.nest, step.grouping(binding)
    far = [x for x in nest.edges if x.op is GATHER and nest.is_neighbour(x.args[1])]
    gathered = sum(map(row_bytes, far))
    rows = max((binding.sizes[x.args[0].space] for x in far if x.args[0].space), default=0)
    blocks = [size // 2 // gathered for size in host.cache_sizes()[1:]] if gathered else []
    tiles = [cpu.lanes << n for n in range(1, ROW_REGISTERS.bit_length())]
    edges, in_memory = int(grouping.start[-1]), not all(map(fits_registers, nest.edges))
    return {
        "register_block": [4, 6, cpu.registers // 2 + 4] * in_memory,
        "feature_tile": [tile for tile in tiles if tile < tileable_width(nest)],
        "source_block": [block for block in blocks if 0 < block < rows],
        "prefetch": [-1, 4, 8, 16, 32, 64],
        "by_degree": [True],
        "grain": [max(edges // tasks, 256) for tasks in (32, 2048)],
    }


def _cuda_candidates(step: Step, binding: Binding) -> Mapping[str, list[Any]]:
    return {"balance": [name for name in BALANCES if name != "auto"]}
