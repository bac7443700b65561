"""Detecting tensors and `torch.compile`, without importing PyTorch."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])


def is_tensor(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def torch_is_compiling() -> bool:
    """Whether `torch.compile` is reading this code, rather than Python running it."""
    return "torch._dynamo" in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling()


def untraced(function: F) -> F:
    """`torch.compile` breaks its graph here. It would otherwise turn our NumPy into tensors."""

    @functools.wraps(function)
    def guarded(*args: Any, **keywords: Any) -> Any:
        if torch_is_compiling():
            return sys.modules["torch"].compiler.disable(function)(*args, **keywords)
        return function(*args, **keywords)

    return cast(F, guarded)
