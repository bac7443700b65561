"""From IR to something that runs on a device. The last outputs are new values of `states`."""

from __future__ import annotations

from collections.abc import Sequence

from gdsl.ir.core import Node
from gdsl.ir.effects import APPLY
from gdsl.ir.leaves import Port
from gdsl.native.headroom import headroom
from gdsl.passes.pipeline import optimise
from gdsl.runtime.functor_calls import functor_program
from gdsl.runtime.program import Evaluated, Runnable
from gdsl.streaming.divisible import Divisible


@headroom()
def built(outputs: Sequence[Node], states: Sequence[Port], device: str) -> Runnable:
    if outputs and outputs[0].op is APPLY:
        return functor_program(outputs, device)
    return from_optimised(outputs if device == "python" else optimise(outputs), states, device)


def from_optimised(outputs: Sequence[Node], states: Sequence[Port], device: str) -> Runnable:
    return Evaluated(outputs, states) if device == "python" else Divisible(outputs, states, device)
