"""Share every compiled call among MPI processes, which pass rows round a ring."""

from gdsl.distributed.mpi import Ring, ring

__all__ = ["Ring", "ring"]
