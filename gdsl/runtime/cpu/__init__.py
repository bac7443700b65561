"""Running a kernel plan on the CPU's threads."""

from gdsl.runtime.cpu.executable import CpuExecutable

__all__ = ["CpuExecutable"]
