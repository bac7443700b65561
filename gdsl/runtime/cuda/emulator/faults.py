"""How the emulator reports a kernel that is wrong, or that it cannot run."""

from __future__ import annotations

from gdsl.errors import DeviceError


class KernelFault(DeviceError):
    """A kernel did something undefined, or used an instruction that is not emulated."""


class Fault(Exception):
    """Raised by a check. Whoever knows the PTX line turns it into a `KernelFault`."""

    def at(self, kernel: str, line: int, text: str) -> KernelFault:
        return KernelFault(f"{self}\n  Kernel `{kernel}`, PTX line {line}\n    {text}")
