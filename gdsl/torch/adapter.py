"""The `TensorAdapter` through which decorated functions read and return PyTorch's tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gdsl.torch.autograd import array_of
from gdsl.torch.compiling import programs_of
from gdsl.torch.spellings import spelling_of
from gdsl.torch.structure import entries_of
from gdsl.torch.tensors import needs_gradient, on_python, run

__all__ = [
    "array_of",
    "entries_of",
    "needs_gradient",
    "on_python",
    "programs_of",
    "run",
    "spelling_of",
    "while_compiling",
]


def while_compiling(function: Any, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
    from gdsl.torch import custom_op  # which takes a second, since it loads Dynamo

    return custom_op.call(function, args, keywords)
