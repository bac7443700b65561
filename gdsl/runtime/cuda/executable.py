"""Running a kernel plan on a CUDA driver. Only the results come back to the host."""

from __future__ import annotations

import functools
import itertools
import time
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from gdsl.ir.core import Node
from gdsl.ir.leaves import Port
from gdsl.passes.chains import edge_chains, joined
from gdsl.passes.kernels import Plan, buffer_of
from gdsl.passes.updates import with_joint_updates
from gdsl.runtime import residency
from gdsl.runtime.binding import Binding
from gdsl.runtime.cuda import arrays
from gdsl.runtime.cuda.arrays import DeviceArray
from gdsl.runtime.cuda.driver import Commands, Driver, OutOfMemory
from gdsl.runtime.cuda.recording import Chain, Recording, Shapes
from gdsl.runtime.cuda.replay import Call, Loaded, Replay
from gdsl.runtime.cuda.steps import CudaKernel
from gdsl.runtime.devices import Balance
from gdsl.runtime.launch_plan import LaunchPlan
from gdsl.runtime.tuned import Winners, chosen

_MOST_REMEMBERED = 1024
_MOST_KEPT_BYTES = 1 << 26  # of an arena. A larger one goes back to the pool after each call


class _Kept:
    """The device memory that an executable holds between calls, until the device is full."""

    def __init__(self) -> None:
        self.replays: dict[Hashable, tuple[Replay, list[Any]]] = {}
        self.arena: DeviceArray | None = None
        self.arena_bytes = 0


class CudaExecutable:
    """A plan's last outputs are new values of `states`, which stay on the device.

    `driver` is called only to run, so that a plan can be built and explained with no GPU. `winners`
    gives what was tuned for its device.
    """

    def __init__(
        self,
        plan: Plan,
        states: Sequence[Port],
        driver: Callable[[], Driver],
        winners: Callable[[], Winners] = dict,
    ) -> None:
        self.plan = plan = with_joint_updates(plan)
        chains = edge_chains(plan)
        self._chains = [Chain(list(map(CudaKernel, x.kernels)), x.tiles) for x in chains]
        self.steps = [step for chain in self._chains for step in chain.steps]
        self._driver, self._winners = driver, winners
        self._launches = launches = LaunchPlan(joined(chains, plan), states, copied=False)
        self._results = [(node, buffer_of(node)) for node in launches.results]
        self._states = [port for port, _ in launches.commits]
        self._new_states = [buffer for _, buffer in launches.commits]
        self._passes = [step for step in self.steps if step.kernel.index]
        self._groupers = list({(x.kernel.index, x.kernel.space): x for x in self._passes}.values())
        self._loaded: dict[Hashable, Loaded] = {}

    def run(self, binding: Binding, left: int = 0) -> list[Any]:
        """The first `left` results are left on the device."""
        driver = self._driver()
        try:
            with Call(driver, binding) as call:
                replay = self._replay(driver, binding)
                outputs = self._outputs(call, left)
                arena = call.workspace if left else functools.partial(self._workspace, call)
                driver.run(replay.prepare(call, outputs, arena))
                results = self._returned(call, outputs, left)
                states = map(binding.arrays.__getitem__, self._states)
                residency.lend(states, map(outputs.__getitem__, self._new_states), is_newer=True)
                for node in self._launches.changed:
                    array = binding.arrays[port := node.attrs["port"]]
                    if isinstance(array, np.ndarray) and array.size:
                        array[...] = call.given[port].read(array.shape, array.dtype)
                return results
        except OutOfMemory as error:
            given = sum(x.size * x.dtype.itemsize for x in binding.arrays.values())
            needed = self.peak_bytes(binding)
            message = f"{error} The whole call needs {needed:,} bytes, besides {given:,} for its "
            raise OutOfMemory(message + "arguments.", needed + given) from None

    def time_steps(self, binding: Binding) -> list[float]:
        """Seconds for each step. No state is written."""
        binding = self._launches.harmless(binding)
        driver = self._driver()
        shapes = self._shapes(binding, self._tuned(binding), driver.gpu)
        recording = Recording(shapes, self._chains, self._launches)
        with Call(driver, binding) as call:
            replay = Replay(Loaded(driver, recording), shapes)
            outputs = self._outputs(call, len(self._results))
            commands = replay.prepare(call, outputs, call.workspace)
            driver.synchronize()
            seconds, first = dict.fromkeys(self.steps, 0.0), 0
            for step, last in recording.turns:
                began = time.perf_counter()
                driver.run(Commands(commands.items[first:last], commands.words))
                driver.synchronize()
                seconds[step], first = seconds[step] + time.perf_counter() - began, last
        return list(seconds.values())

    def peak_bytes(self, binding: Binding) -> int:
        recording = Recording(self._shapes(binding, ()), self._chains, self._launches)
        outputs = sum(node.array_bytes(binding.sizes) for node in self.plan.outputs)
        return outputs + recording.layout(binding.sizes).size

    def _shapes(
        self, binding: Binding, balances: Sequence[str | None], gpu: int | None = None
    ) -> Shapes:
        pairs = zip(self._passes, balances or itertools.repeat(None))
        return Shapes(binding.sizes, {step: step.planned(binding, how, gpu) for step, how in pairs})

    def _replay(self, driver: Driver, binding: Binding) -> Replay:
        """One is kept for as long as the groupings live that it was made for."""
        groupings, tuned = [x.grouping(binding) for x in self._groupers], self._tuned(binding)
        key = binding.options.balance, tuned, *binding.sizes.items(), *map(id, groupings)
        kept = arrays.kept_with(self, driver, _Kept)
        if known := kept.replays.get(key):
            return known[0]
        shapes = self._shapes(binding, tuned, driver.gpu)
        if (code := self._loaded.get(outline := (driver, shapes.outline()))) is None:
            code = Loaded(driver, Recording(shapes, self._chains, self._launches))
            _remember(self._loaded, outline, code)
        forget = functools.partial(_forget, weakref.ref(kept), key)
        replay, watchers = Replay(code, shapes), [weakref.ref(x, forget) for x in groupings]
        _remember(kept.replays, key, (replay, watchers))
        return replay

    def _tuned(self, binding: Binding) -> tuple[str | None, ...]:
        """The mapping of each pass, or nothing if none was tuned."""
        known = self._winners() if self._passes else None
        # A memory limit is planned for the default mapping.
        if not known or binding.options.balance != Balance() or binding.options.memory_limit:
            return ()
        return tuple(
            chosen(known, s, binding).get("balance") if s.kernel.kind == "advance" else None
            for s in self._passes
        )

    def _workspace(self, call: Call, size: int) -> DeviceArray:
        if call.library or size > _MOST_KEPT_BYTES or call.binding.options.memory_limit:
            return call.workspace(size)
        kept = arrays.kept_with(self, call.driver, _Kept)
        if kept.arena is None or kept.arena_bytes < size:
            kept.arena = None  # first, so that the two are never there at once
            kept.arena, kept.arena_bytes = call.workspace(size), size
        return kept.arena

    def _outputs(self, call: Call, left: int) -> dict[Node, DeviceArray]:
        """Results are in the library of the arguments, if they are on this GPU."""
        driver, binding, outputs = call.driver, call.binding, {}
        for position, (node, buffer) in enumerate(self._results):
            if call.library and position >= left:
                outputs[buffer] = call.empty(node.array_shape(binding.sizes), node.dtype)
            else:
                outputs[buffer] = arrays.empty(driver, node.array_bytes(binding.sizes))
        spares = residency.take_spares(map(binding.arrays.__getitem__, self._states), driver)
        for buffer, spare in zip(self._new_states, spares):
            outputs[buffer] = spare or arrays.empty(driver, buffer.array_bytes(binding.sizes))
        return outputs

    def _returned(self, call: Call, outputs: dict[Node, DeviceArray], left: int) -> list[Any]:
        results: list[Any] = []
        copies: list[tuple[np.ndarray, int]] = []
        for position, (node, buffer) in enumerate(self._results):
            memory, shape = outputs[buffer], node.array_shape(call.binding.sizes)
            if position < left:
                results.append(residency.Placed(memory, shape, node.dtype))
            elif call.library:
                results.append(memory.owner)
            else:
                results.append(np.empty(shape, node.dtype))
                copies.append((results[-1], memory.address))
        if copies:
            call.driver.copy_all_out(copies)
        return results


def _remember(known: dict[Hashable, Any], key: Hashable, value: Any) -> None:
    if len(known) >= _MOST_REMEMBERED:
        known.clear()
    known[key] = value


def _forget(owner: weakref.ref[_Kept], key: Hashable, _: Any) -> None:
    if kept := owner():
        kept.replays.pop(key, None)
