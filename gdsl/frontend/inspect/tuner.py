"""`tune`: find, check and remember the fastest schedule for each pass over edges."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from gdsl.errors import DataError
from gdsl.frontend.inspect.explanation import planned
from gdsl.native import host
from gdsl.runtime import tuning
from gdsl.runtime.devices import Balance, current_options
from gdsl.runtime.functor_calls import FunctorProgram
from gdsl.runtime.search import Search, TunedKernel


class Tuning:
    """What was tried and kept. `path` is the file that holds the winners."""

    def __init__(self, name: str, device: str, kernels: list[TunedKernel]) -> None:
        self.name, self.device, self.kernels = name, device, kernels
        self.path = tuning.path(device)

    def __repr__(self) -> str:
        where = host.description() if self.device == "cpu" else self.device
        if not self.kernels:
            return f"{self.name} has no pass over edges to tune."
        width = max(len(kernel.name) for kernel in self.kernels)
        lines = [
            f"{self.name} on {where}",
            f"{'kernel':{width}}  tried  default ms  best ms  schedule",
        ]
        for name, settings, default, best, tried in self.kernels:
            schedule = ", ".join(f"{key}={value}" for key, value in settings.items()) or "default"
            lines.append(
                f"{name:{width}}  {tried:5}  {default * 1e3:10.3f}  {best * 1e3:7.3f}  {schedule}"
            )
        return "\n".join(lines)


def tune(f: Callable[..., Any], *args: Any, **keywords: Any) -> Tuning:
    """Time other schedules for the kernels of `f(*args)`, and store those that are faster.

    Later calls use them on graphs of this shape, in any process. Parameters stay as they are.
    """
    if current_options().balance != Balance():
        raise DataError(
            "`tune` chooses the edge mapping, so it cannot run with `balance` or `cut`."
        )
    name, device, calls = planned(f, args, keywords, None)
    if len(calls) != 1:
        raise DataError(f"`tune` takes one program, but `{name}` runs as {len(calls)}.")
    call, executable = calls[0], calls[0].program.executable
    if call.session or isinstance(call.program, FunctorProgram):
        raise DataError(f"`{name}` is streamed in chunks or has effects, and is not tuned.")
    search = Search(executable, call.binding, device)
    return Tuning(name, device, search.run())
