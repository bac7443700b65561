"""Automatic choice of the device, for `fit` and the command line."""

from __future__ import annotations

import warnings

from gdsl.errors import DeviceError
from gdsl.runtime.devices import set_device


def best_device() -> str:
    """The device that is set, and else "cuda" if it works here, and else "cpu"."""
    if name := set_device():
        return name
    from gdsl.runtime.cuda import cupy_driver, drivers

    try:
        if drivers.has_nvidia_driver() and drivers.driver_for("cuda"):
            return "cuda"
    except cupy_driver.NoGpu:
        pass
    except DeviceError as error:
        advice = "To choose the CPU and not be told this, set GDSL_DEVICE=cpu."
        warnings.warn(
            f"The GPU cannot be used, so this runs on the CPU. {error} {advice}", stacklevel=2
        )
    return "cpu"
