"""The MPI communicator: messages, the sharing of cores and GPUs, and aborting when a rank fails."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib
import os
import sys
import time
import traceback
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np

from gdsl.errors import DataError, DeviceError, Error, import_extra
from gdsl.native.host import setting, thread_count
from gdsl.runtime.ranks import Ranks

_PATIENCE_SECONDS = 5  # that a rank which has raised waits for the others to do so too
_NAP_SECONDS = 1e-4
_MOST_ITEMS = 1 << 30  # in one message, since before MPI 4 a count has 32 bits
# Where launchers say which of its host's ranks a process is.
_LOCAL_RANKS = (
    "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "MV2_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID",
)  # fmt: skip


class MpiRanks(Ranks):
    def __init__(self) -> None:
        # A CUDA-aware MPI binds itself to the GPU that is current when it starts.
        told = next((int(x) for name in _LOCAL_RANKS if (x := os.getenv(name, "")).isdigit()), None)
        with contextlib.nullcontext() if told is None else _own_gpu(told):
            self._mpi = import_extra("mpi4py.MPI", "mpi", "Training on a ring")
        # Copies, so that the user's own messages, and those of a fault, meet none of ours.
        self._calls, self._faults = self._mpi.COMM_WORLD.Dup(), self._mpi.COMM_WORLD.Dup()
        self.rank, self.size = self._calls.rank, self._calls.size
        self.bytes_sent = self.bytes_summed = 0
        host = self._calls.Split_type(self._mpi.COMM_TYPE_SHARED)
        cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
        self._on_same_cores = host.allgather(cores).count(cores)
        self._rank_on_host = host.rank if told is None else told
        host.Free()
        # MPI waits by spinning, which would starve the rank that it waits for.
        crowded = self._on_same_cores > (len(cores) if cores else os.cpu_count() or 1)
        self._naps = any(self._calls.allgather(crowded))
        self.takes_device_memory = _is_cuda_aware(self._mpi)
        # A request holds its buffer, which MPI may use even after an error has dropped the call.
        self._unfinished: dict[int, list[Any]] = {}

    def require_usable_thread(self) -> None:
        mpi = self._mpi
        if mpi.Query_thread() < mpi.THREAD_SERIALIZED and not mpi.Is_thread_main():
            raise DeviceError(
                "This MPI serves only the thread that started it. Use the ring there."
            )

    def exchange(
        self, shift: int, sent: Sequence[Any], received: Sequence[Any]
    ) -> Callable[[], None]:
        before, after = (self.rank - shift) % self.size, (self.rank + shift) % self.size
        requests = [self._calls.Irecv(message, after) for message in _messages(received)]
        requests += [self._calls.Isend(message, before) for message in _messages(sent)]
        self._unfinished[id(requests)] = requests
        self.bytes_sent += sum(array.nbytes for array in sent)
        return functools.partial(self._wait, requests)

    def summed(self, arrays: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        results = list(arrays)
        for dtype in dict.fromkeys(array.dtype for array in arrays):  # one message for each
            which = [i for i, array in enumerate(arrays) if array.dtype == dtype]
            packed = np.concatenate([arrays[i].ravel() for i in which])
            self._wait([self._calls.Iallreduce(self._mpi.IN_PLACE, x) for x in _pieces(packed)])
            self.bytes_summed += packed.nbytes
            parts = np.split(packed, np.cumsum([arrays[i].size for i in which])[:-1])
            for i, part in zip(which, parts):
                results[i] = part.reshape(arrays[i].shape)
        return results

    def gathered(self, value: Any, is_large: bool = False) -> list[Any]:
        if self._naps:
            self._wait([self._calls.Ibarrier()])
        if is_large:
            pkl5 = importlib.import_module("mpi4py.util.pkl5")
            return pkl5.Intracomm(self._calls).allgather(value)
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
        self._unfinished[id(requests)] = requests
        while self._naps and not self._mpi.Request.Testall(requests):
            time.sleep(_NAP_SECONDS)
        self._mpi.Request.Waitall(requests)
        del self._unfinished[id(requests)]

    def recover_or_end_job(self, error: BaseException) -> None:
        if not self._all_have_raised():
            self._end_job(error)
        self._calls = self._faults.Dup()  # where no message of the failed call can meet a later one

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
    def own_hardware(self) -> Iterator[None]:
        """Ranks on one host share out its cores and its GPUs."""
        with _own_gpu(self._rank_on_host), contextlib.ExitStack() as stack:
            if "GDSL_NUM_THREADS" not in os.environ:
                os.environ["GDSL_NUM_THREADS"] = str(max(1, thread_count() // self._on_same_cores))
                stack.callback(os.environ.pop, "GDSL_NUM_THREADS", None)
            yield


@contextlib.contextmanager
def _own_gpu(rank_on_host: int) -> Iterator[None]:
    from gdsl.runtime.cuda import drivers

    with contextlib.ExitStack() as stack:
        if drivers.has_nvidia_driver():
            with contextlib.suppress(ImportError, RuntimeError):  # the driver will explain these
                cuda = importlib.import_module("cupy").cuda
                stack.enter_context(cuda.Device(rank_on_host % cuda.runtime.getDeviceCount()))
        yield


def _is_cuda_aware(mpi: Any) -> bool:
    """Open MPI and MPICH say so once they have started. A library that cannot be asked is not."""
    forced = setting("GDSL_CUDA_AWARE_MPI")
    if forced not in (None, "", "0", "1"):
        raise DataError(f"GDSL_CUDA_AWARE_MPI is {forced!r}. Use 1 or 0, or leave it unset.")
    if forced:
        return forced == "1"
    try:  # the search for a symbol takes in the libraries that mpi4py's module is linked to
        return ctypes.CDLL(mpi.__file__).MPIX_Query_cuda_support() == 1
    except (OSError, AttributeError):
        return False


def _pieces(array: Any) -> list[Any]:
    """Flat views of a contiguous array, on the host or a GPU."""
    flat = array.reshape(-1)
    return [flat[start : start + _MOST_ITEMS] for start in range(0, len(flat), _MOST_ITEMS)]


def _messages(arrays: Sequence[Any]) -> list[Any]:
    return [piece for array in arrays for piece in _pieces(array.reshape(-1).view(np.uint8))]
