"""Share every compiled call among MPI processes, which pass rows round a ring."""

from gdsl.distributed.block import ring

__all__ = ["ring"]
