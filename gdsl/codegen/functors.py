"""A functor's kernel in the loop-nest form. It has no reductions, and its work has an order."""

from __future__ import annotations

from gdsl.codegen.loops import LoopNest
from gdsl.passes.functors import FunctorKernel
from gdsl.passes.kernels import Kernel


class FunctorNest(LoopNest):
    def __init__(self, kernel: FunctorKernel) -> None:
        super().__init__(Kernel(kernel.space, kernel.index))
        self.kernel, self.frontier = kernel, kernel.frontier
        self.setup = [node for node in kernel.work if node.space is None]
        self.work_of_row = [node for node in kernel.work if node.space]
        self.edges, self.epilogue = (
            (self.work_of_row, []) if kernel.index else ([], self.work_of_row)
        )
