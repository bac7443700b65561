"""One call in a captured graph, and generated Python functions that run such calls in PyTorch."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from gdsl.errors import SourceLine

if TYPE_CHECKING:
    from gdsl.torch.capture.lowering import Lowered


class LeftToPyTorch(Exception):
    """A whole graph or call runs as it is, for this reason."""


def failure(error: Exception) -> str:
    """A fault of ours must not stop a model that PyTorch can run, nor go unnoticed."""
    reason = f"gdsl failed on it ({type(error).__name__}: {str(error).partition(chr(10))[0]})"
    warnings.warn(f"A graph is left to PyTorch, since {reason}.", stacklevel=2)
    return reason


@dataclasses.dataclass(eq=False, repr=False)
class Operation:
    """One call as the user wrote it, so that PyTorch can run it. An input has no function."""

    function: Callable[..., Any] | None
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    example: Any  # fake tensors and symbolic sizes
    name: str = ""
    line: SourceLine | None = None
    module: str = ""
    tracks_gradients: bool = True
    lowered: Lowered | None = None
    base: Operation | None = None  # what it is a view of
    after: list[Operation] = dataclasses.field(default_factory=list)  # besides its inputs
    has_effect: bool = False
    is_mutable: bool = False  # its memory is changed in place at some point
    is_structure: bool = False  # it depends only on integer inputs and sizes
    escapes: bool = False  # the caller gets its memory

    @property
    def inputs(self) -> list[Operation]:
        found: list[Operation] = []
        mapped(found.append, (self.args, self.kwargs), Operation)
        return found

    @property
    def title(self) -> str:
        return name_of(self.function)

    def redirect(self, replacements: dict[Operation, Operation]) -> None:
        self.args, self.kwargs = mapped(
            lambda x: replacements.get(x, x), (self.args, self.kwargs), Operation
        )


def name_of(function: Any) -> str:
    return getattr(function, "__name__", type(function).__name__)


def mapped(function: Callable[[Any], Any], tree: Any, kind: Any) -> Any:
    """`tree`, with `function` applied to each leaf of one `kind`."""
    if isinstance(tree, kind):
        return function(tree)
    if isinstance(tree, tuple | list):
        parts = [mapped(function, x, kind) for x in tree]
        return parts if isinstance(tree, list) else tuple(parts)
    if isinstance(tree, dict):
        return {key: mapped(function, x, kind) for key, x in tree.items()}
    if isinstance(tree, slice):
        return slice(*mapped(function, (tree.start, tree.stop, tree.step), kind))
    return tree


def tensors_in(tree: Any) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []
    mapped(found.append, tree, torch.Tensor)
    return found


def ancestors(roots: Iterable[Operation], enter: Callable[[Operation], bool]) -> set[Operation]:
    """`roots`, and the inputs of each operation found that may be entered."""
    found = set(roots)
    stack = list(found)
    while stack:
        if enter(operation := stack.pop()):
            new = set(operation.inputs) - found
            found |= new
            stack += new
    return found


@dataclasses.dataclass(frozen=True)
class Method:
    __name__: str

    def __call__(self, owner: Any, *args: Any, **kwargs: Any) -> Any:
        return getattr(owner, self.__name__)(*args, **kwargs)


@dataclasses.dataclass(frozen=True)
class OnCopy:
    """An in-place function that changes and returns a copy of one argument instead."""

    function: Callable[..., Any]
    position: int

    @property
    def __name__(self) -> str:
        return name_of(self.function)

    def __call__(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        copy = args[self.position].clone()
        self.function(*args[: self.position], copy, *args[self.position + 1 :], **kwargs)
        return copy


def _untracked(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with torch.no_grad():
        return function(*args, **kwargs)


class Variable:
    def __init__(self, number: int) -> None:
        self.number = number


class Script:
    """Straight-line Python, which costs less for each call than walking a graph does."""

    def __init__(self) -> None:
        self._parameters: list[Variable] = []
        self._lines: list[tuple[Variable, Any, Any, Any]] = []

    def parameter(self) -> Variable:
        self._parameters.append(Variable(-1 - len(self._parameters)))
        return self._parameters[-1]

    def call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Variable:
        self._lines.append((Variable(len(self._lines)), function, args, kwargs))
        return self._lines[-1][0]

    def run(self, operation: Operation, variable_of: Callable[[Operation], Any]) -> Variable:
        assert operation.function is not None
        args, kwargs = mapped(variable_of, (operation.args, operation.kwargs), Operation)
        if operation.tracks_gradients:
            return self.call(operation.function, *args, **kwargs)
        return self.call(_untracked, operation.function, *args, **kwargs)

    def function(self, results: Sequence[Any]) -> Any:
        """Each value is freed after its last use. Equal functions have an equal `signature`."""
        constants: dict[str, Any] = {}
        used: set[str] = set()

        def text(x: Any) -> str:
            if isinstance(x, Variable):
                used.add(name := f"v{x.number}".replace("-", "_"))
                return name
            if isinstance(x, tuple | list):
                items = "".join(f"{text(item)}, " for item in x)
                return f"[{items}]" if isinstance(x, list) else f"({items})"
            if isinstance(x, dict):
                return "{" + ", ".join(f"{text(k)}: {text(item)}" for k, item in x.items()) + "}"
            if isinstance(x, slice):
                return f"slice{text((x.start, x.stop, x.step))}"
            constants[name := f"c{len(constants)}"] = x
            return name

        lines = [f"return {text(tuple(results))}"]
        for variable, function, args, kwargs in reversed(self._lines):
            later = used.copy()
            arguments = [*map(text, args), *(f"{key}={text(x)}" for key, x in kwargs.items())]
            line = f"{text(variable)} = {text(function)}({', '.join(arguments)})"
            lines.append("; del ".join([line, *sorted(used - later)]))
        header = f"def captured({', '.join(map(text, self._parameters))}):"
        source = "\n    ".join([header, *reversed(lines)])
        # As text, since 1 == 1.0 == True.
        signature = source, *(x if callable(x) else repr(x) for x in constants.values())
        exec(compile(source, "<gdsl: captured PyTorch code>", "exec"), constants)
        constants["captured"].signature = signature
        return constants["captured"]
