"""`ring()`, the context manager within which MPI ranks share each compiled call."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator

from gdsl.contexts import setting
from gdsl.distributed.mpi import MpiRanks
from gdsl.frontend.program.randomness import randomness
from gdsl.runtime.foreign import backward_on_this_thread
from gdsl.runtime.ranks import ALONE, current_ranks


class Ring:
    """What `ring()` gives: this process's place in the job, and the bytes that it has passed on."""

    def __init__(self) -> None:
        self._ranks = _job()

    @property
    def rank(self) -> int:
        """This process's number, from 0."""
        return self._ranks.rank

    @property
    def size(self) -> int:
        """How many processes there are."""
        return self._ranks.size

    @property
    def bytes_sent(self) -> int:
        """Of the rows that this rank has sent to others."""
        return self._ranks.bytes_sent

    @property
    def bytes_summed(self) -> int:
        """Of its parts of sums over all ranks."""
        return self._ranks.bytes_summed


_job = functools.cache(MpiRanks)


@contextlib.contextmanager
def ring() -> Iterator[Ring]:
    """In the block, the ranks of the MPI job share each compiled call, and all get its results.

    They start with rank 0's random state. An exception that every rank raises comes out of the
    block as usual. One that only some raise is printed, and ends the job.
    """
    ranks = _job()
    if ranks.size == 1 or current_ranks.get() is not ALONE:
        yield Ring()
        return
    ranks.require_usable_thread()
    randomness.restore(ranks.gathered(randomness.state())[0])
    try:
        with setting(current_ranks, ranks), ranks.own_hardware(), backward_on_this_thread():
            yield Ring()
            ranks.require_same([("the function", None)])  # meets any rank that makes more calls
    except BaseException as error:
        ranks.recover_or_end_job(error)
        raise
