"""The CUDA runtime: one driver interface, over a GPU or over an interpreter of PTX."""

from gdsl.runtime.cuda.cupy_driver import CupyDriver
from gdsl.runtime.cuda.driver import Driver, Kernel
from gdsl.runtime.cuda.emulator import EmulatedDriver, KernelFault

__all__ = ["CupyDriver", "Driver", "EmulatedDriver", "Kernel", "KernelFault"]
