"""Share every compiled call among MPI processes, which pass rows round a ring."""

from gdsl.distributed.block import Ring, ring

__all__ = ["Ring", "ring"]
