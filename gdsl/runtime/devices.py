"""The device, memory limit and edge load balancing in use on the current thread or task."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from gdsl.contexts import setting
from gdsl.errors import DataError
from gdsl.native import host
from gdsl.native.sizes import checked_bytes
from gdsl.runtime.foreign import any_cuda_array, backward_on_this_thread
from gdsl.runtime.ranks import ALONE, Ranks, current_ranks

DEVICES = ("cpu", "cuda", "cuda-emulated", "python")
BALANCES = ("auto", "thread", "warp", "block", "merge_path")


class Balance(NamedTuple):
    name: str = "auto"
    cut: int | None = None


class RunOptions(NamedTuple):
    """How a call runs. A backward pass keeps those of its forward pass."""

    device: str = "cpu"
    balance: Balance = Balance()
    memory_limit: int | None = None
    ranks: Ranks = ALONE


_PLAIN = {name: RunOptions(name) for name in DEVICES}
ON_PYTHON = _PLAIN["python"]


_chosen: contextvars.ContextVar[RunOptions | None] = contextvars.ContextVar("device", default=None)


def checked_device(name: str, setting: str = "The device") -> str:
    if name not in DEVICES:
        raise DataError(f"{setting} is {name!r}, but the devices are {', '.join(DEVICES)}.")
    return name


def set_device() -> str | None:
    """The one that was asked for, if any."""
    if chosen := _chosen.get():
        return chosen.device
    name = host.setting("GDSL_DEVICE")
    return checked_device(name, "GDSL_DEVICE") if name else None


def current_device(arguments: Collection[Any] = ()) -> str:
    """The device that is set, and else the one on which `arguments` live."""
    return set_device() or ("cuda" if any_cuda_array(arguments) else "cpu")


def current_options(arguments: Collection[Any] = ()) -> RunOptions:
    """What is set for this thread or task. A call asks once, and passes the answer down."""
    options, ranks = _chosen.get() or _PLAIN[current_device(arguments)], current_ranks.get()
    return options if ranks is ALONE else options._replace(ranks=ranks)


def device(
    name: str,
    balance: str = "auto",
    cut: int | None = None,
    *,
    memory_limit: int | str | None = None,
) -> contextlib.AbstractContextManager[None]:
    """Run the block on "cpu", "cuda" or "cuda-emulated", or literally on "python".

    `balance` is how CUDA kernels share the edges among threads, and `cut` how many edges a worker
    takes before a vertex is split. A call that needs more than `memory_limit`, such as "512MB",
    is streamed in chunks. The choice is local to the thread or task.
    """
    checked_device(name)
    if balance not in BALANCES:
        raise DataError(f"`balance` is {balance!r}, but the choices are {', '.join(BALANCES)}.")
    if cut is not None and (type(cut) is not int or cut < 1):
        raise DataError(f"`cut` is a number of edges, 1 or more, but it is {cut!r}.")
    if Balance(balance, cut) != Balance() and not name.startswith("cuda"):
        raise DataError(f"`balance` and `cut` are for the CUDA devices, not for {name!r}.")
    if memory_limit is not None and name == "python":
        raise DataError("The 'python' device runs a function literally, so it has no memory limit.")
    limit = None if memory_limit is None else checked_bytes(memory_limit, "`memory_limit`")
    return _using(RunOptions(name, Balance(balance, cut), limit))


@contextlib.contextmanager
def _using(choice: RunOptions) -> Iterator[None]:
    is_plain = choice == RunOptions("cuda")  # which is what CUDA tensors get anyway
    same_thread = contextlib.nullcontext if is_plain else backward_on_this_thread
    with setting(_chosen, choice), same_thread():
        yield
