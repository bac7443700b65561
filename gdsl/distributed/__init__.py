"""Distribute every compiled call over MPI processes, which exchange rows in a ring."""

from gdsl.distributed.block import ring

__all__ = ["ring"]
