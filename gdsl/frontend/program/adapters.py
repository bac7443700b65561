"""The interface from compiled functions to PyTorch. `gdsl.torch` registers it on import."""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from gdsl.frontend.program.compiled import Call


class TensorAdapter(Protocol):
    def needs_gradient(self, tensor: Any) -> bool: ...

    def array_of(self, tensor: Any, name: str) -> Any:
        """The same memory, as kernels take it."""

    def entries_of(self, matrix: Any, name: str) -> Any:
        """A sparse tensor as a `gdsl.sparse.Matrix`."""

    def run(self, call: Call) -> Any:
        """The results as tensors, which are part of autograd's graph."""

    def on_python(
        self, function: Any, args: Sequence[Any], keywords: dict[str, Any], call: Call | None
    ) -> Any:
        """The literal run."""

    def spelling_of(self, function: Any) -> tuple[Any, ...]:
        """For one of PyTorch's: a function in the language and its first arguments, or nothing."""

    def programs_of(self, compiled: Any, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
        """Each program that a call of a compiled model would run, with its binding."""

    def while_compiling(self, function: Any, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
        """A call that `torch.compile` is reading."""


tensors: TensorAdapter


def register(adapter: TensorAdapter) -> None:
    global tensors
    tensors = adapter


def __getattr__(name: str) -> Any:
    """Users pass tensors without importing the package. `torch.compile` can follow this."""
    if name != "tensors":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    importlib.import_module("gdsl.torch")
    return globals()[name]
