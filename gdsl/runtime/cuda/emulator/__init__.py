"""A NumPy interpreter of PTX, with one array lane for each thread. It checks as it runs.

`parser` reads the text, `instructions` turns each line into a function (with meanings from
`integers` and `floats`), `flow` orders the basic blocks, and `launch` runs them. `memory`, `races`
and `warps` hold the state that threads share, and the checks on it.
"""

from gdsl.runtime.cuda.emulator.driver import EmulatedDriver
from gdsl.runtime.cuda.emulator.faults import KernelFault

__all__ = ["EmulatedDriver", "KernelFault"]
