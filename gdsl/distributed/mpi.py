"""The ranks of an MPI job, and the block in which they share each compiled call."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import os
import sys
import time
import traceback
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np

from gdsl.errors import DataError, Error, import_extra
from gdsl.frontend.context import setting
from gdsl.frontend.state import randomness
from gdsl.native.host import thread_count
from gdsl.runtime.streaming.ranks import ALONE, Ranks, current_ranks

_PATIENCE_SECONDS = 5  # that a rank which has raised waits for the others to do so too
_NAP_SECONDS = 1e-4


class Ring(Ranks):
    """This process's `rank` among `size`, and counts of the bytes that it has passed on.

    `bytes_sent` are rows sent to other ranks, and `bytes_summed` its parts of sums over all ranks.
    """

    def __init__(self) -> None:
        self._mpi = import_extra("mpi4py.MPI", "mpi", "Training on a ring")
        # Copies, so that the user's own messages, and those of a fault, meet none of ours.
        self._calls, self._faults = self._mpi.COMM_WORLD.Dup(), self._mpi.COMM_WORLD.Dup()
        self.rank, self.size = self._calls.rank, self._calls.size
        self.bytes_sent = self.bytes_summed = 0
        host = self._calls.Split_type(self._mpi.COMM_TYPE_SHARED)
        cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
        self._on_same_cores, self._rank_on_host = host.allgather(cores).count(cores), host.rank
        host.Free()
        # MPI waits by spinning, which would starve the rank that it waits for.
        crowded = self._on_same_cores > (len(cores) if cores else os.cpu_count() or 1)
        self._naps = any(self._calls.allgather(crowded))

    def exchange(
        self, shift: int, sent: Sequence[np.ndarray], received: Sequence[np.ndarray]
    ) -> Callable[[], None]:
        before, after = (self.rank - shift) % self.size, (self.rank + shift) % self.size
        requests = [self._calls.Irecv(_bytes(array), after) for array in received]
        requests += [self._calls.Isend(_bytes(array), before) for array in sent]
        self.bytes_sent += sum(array.nbytes for array in sent)
        return functools.partial(self._wait, requests)

    def summed(self, arrays: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        results = list(arrays)
        for dtype in dict.fromkeys(array.dtype for array in arrays):  # one message for each
            which = [i for i, array in enumerate(arrays) if array.dtype == dtype]
            packed = np.concatenate([arrays[i].ravel() for i in which])
            self._wait([self._calls.Iallreduce(self._mpi.IN_PLACE, packed)])
            self.bytes_summed += packed.nbytes
            parts = np.split(packed, np.cumsum([arrays[i].size for i in which])[:-1])
            for i, part in zip(which, parts):
                results[i] = part.reshape(arrays[i].shape)
        return results

    def gathered(self, value: Any) -> list[Any]:
        if self._naps:
            self._wait([self._calls.Ibarrier()])
        return self._calls.allgather(value)

    def require_same(self, facts: Sequence[tuple[str, Any]]) -> None:
        if len(set(self.gathered(zlib.crc32(repr(facts).encode())))) == 1:
            return
        first, *others = self.gathered(facts)
        rank, name = next(
            (rank, ours[0])
            for rank, theirs in enumerate(others, 1)
            for ours, other in zip(first, theirs)
            if ours != other
        )
        raise DataError(
            f"Ranks 0 and {rank} differ in {name}. Every rank must make the same compiled calls "
            "with the same arguments. Create the model inside `gdsl.distributed.ring()`, which "
            "gives every rank the same random state."
        )

    def _wait(self, requests: list[Any]) -> None:
        while self._naps and not self._mpi.Request.Testall(requests):
            time.sleep(_NAP_SECONDS)
        self._mpi.Request.Waitall(requests)

    def _all_have_raised(self) -> bool:
        meeting, deadline = self._faults.Ibarrier(), time.monotonic() + _PATIENCE_SECONDS
        while not (met := meeting.Test()) and time.monotonic() < deadline:
            time.sleep(100 * _NAP_SECONDS)
        return met

    def _end_job(self, error: BaseException) -> NoReturn:
        """The other ranks would wait for this one for ever."""
        cause = f"{error}\n" if isinstance(error, Error) else traceback.format_exc()
        sys.stdout.flush()
        print(f"gdsl: rank {self.rank} of {self.size} failed: {cause}", end="", file=sys.stderr)
        sys.stderr.flush()
        time.sleep(0.2)  # for the launcher to pass that on
        self._mpi.COMM_WORLD.Abort(1)
        os._exit(1)

    @contextlib.contextmanager
    def _own_hardware(self) -> Iterator[None]:
        """Ranks on one host share out its cores and its GPUs."""
        from gdsl.runtime.cuda.drivers import has_nvidia_driver

        with contextlib.ExitStack() as stack:
            if "GDSL_NUM_THREADS" not in os.environ:
                os.environ["GDSL_NUM_THREADS"] = str(max(1, thread_count() // self._on_same_cores))
                stack.callback(os.environ.pop, "GDSL_NUM_THREADS", None)
            if has_nvidia_driver() and importlib.util.find_spec("cupy"):
                cuda = importlib.import_module("cupy").cuda
                with contextlib.suppress(RuntimeError):  # no GPU, which the driver will explain
                    count = cuda.runtime.getDeviceCount()
                    stack.enter_context(cuda.Device(self._rank_on_host % count))
            yield


def _bytes(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1).view(np.uint8)


_the_ring = functools.cache(Ring)


@contextlib.contextmanager
def ring() -> Iterator[Ring]:
    """In the block, the ranks of the MPI job share each compiled call, and all get its results.

    They start with rank 0's random state. An exception that every rank raises comes out of the
    block as usual. One that only some raise is printed, and ends the job.
    """
    ranks = _the_ring()
    if ranks.size == 1 or current_ranks.get() is not ALONE:
        yield ranks
        return
    randomness.restore(ranks.gathered(randomness.state())[0])
    try:
        with setting(current_ranks, ranks), ranks._own_hardware():
            yield ranks
            ranks.require_same([("the function", None)])  # meets any rank that makes more calls
    except BaseException as error:
        if not ranks._all_have_raised():
            ranks._end_job(error)
        raise
