"""Which device the current thread or task uses, and how it shares edges among CUDA threads."""

from __future__ import annotations

import contextlib
import contextvars
import os
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from gdsl.errors import DataError, DeviceError
from gdsl.runtime.foreign import is_cuda_array

DEVICES = ("cpu", "cuda", "cuda-emulated", "python")
BALANCES = ("auto", "thread", "warp", "block", "merge_path")


class Balance(NamedTuple):
    name: str = "auto"
    cut: int | None = None


_chosen: contextvars.ContextVar[tuple[str, Balance] | None] = contextvars.ContextVar(
    "device", default=None
)


def checked_device(name: str, setting: str = "The device") -> str:
    if name not in DEVICES:
        raise DataError(f"{setting} is {name!r}, but the devices are {', '.join(DEVICES)}.")
    return name


def _set_device() -> str | None:
    if chosen := _chosen.get():
        return chosen[0]
    name = os.environ.get("GDSL_DEVICE")
    return checked_device(name, "GDSL_DEVICE") if name else None


def current_device(arguments: Iterable[Any] = ()) -> str:
    """The device that is set, and else the one on which `arguments` live."""
    return _set_device() or ("cuda" if any(map(is_cuda_array, arguments)) else "cpu")


def current_balance() -> Balance:
    chosen = _chosen.get()
    return chosen[1] if chosen else Balance()


def best_device() -> str:
    """The device that is set, and else "cuda" if it works here, and else "cpu"."""
    if name := _set_device():
        return name
    from gdsl.runtime.cuda.drivers import driver_for, has_nvidia_driver

    with contextlib.suppress(DeviceError):
        if has_nvidia_driver() and driver_for("cuda"):
            return "cuda"
    return "cpu"


def device(
    name: str, balance: str = "auto", cut: int | None = None
) -> contextlib.AbstractContextManager[None]:
    """Run the block on "cpu", "cuda" or "cuda-emulated", or literally on "python".

    `balance` is how CUDA kernels share the edges among threads, and `cut` how many edges a worker
    takes before a vertex is split. The choice is local to the thread or task.
    """
    checked_device(name)
    if balance not in BALANCES:
        raise DataError(f"`balance` is {balance!r}, but the choices are {', '.join(BALANCES)}.")
    if cut is not None and (type(cut) is not int or cut < 1):
        raise DataError(f"`cut` is a number of edges, 1 or more, but it is {cut!r}.")
    if Balance(balance, cut) != Balance() and not name.startswith("cuda"):
        raise DataError(f"`balance` and `cut` are for the CUDA devices, not for {name!r}.")
    return _using(name, Balance(balance, cut))


@contextlib.contextmanager
def _using(name: str, balance: Balance) -> Iterator[None]:
    token = _chosen.set((name, balance))
    try:
        yield
    finally:
        _chosen.reset(token)
