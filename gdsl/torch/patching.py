"""`patch`, `unpatch` and `report`: putting our versions of PyG's layers in place, and back."""

from __future__ import annotations

import collections
import contextlib
import functools
import sys
import threading
import types
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from gdsl.errors import DataTypeError, DeviceError, Error, MissingExtraError
from gdsl.runtime.devices import set_device
from gdsl.torch import reporting
from gdsl.torch.matrices import matmul

class _State:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.undo: list[Callable[[], None]] = []
        self.by_patch = False
        self.blocks = 0  # of `patched`, in any thread

    def update(self) -> None:
        if not self.by_patch and not self.blocks:
            while self.undo:
                self.undo.pop()()
        elif not self.undo:
            self.undo = _install()
            reporting.log.clear()


_state = _State()


def _require_pyg() -> None:
    try:
        import torch_geometric  # noqa: F401
    except ImportError as error:
        raise MissingExtraError(
            f"There is no PyG to patch ({error}). Install it with `pip install torch_geometric`."
        ) from error


def patch() -> None:
    """From now on, PyG's common layers and its `spmm` run on fused kernels, in every thread."""
    _require_pyg()
    with _state.lock:
        _state.by_patch = True
        _state.update()


def unpatch() -> None:
    """Put PyG back as it was, even inside a `patched` block."""
    with _state.lock:
        _state.by_patch, _state.blocks = False, 0
        _state.update()


def patched(function: Any = None) -> Any:
    """Patch for a `with` block, or for each call of a decorated function. Blocks may nest."""
    if function is not None and not callable(function):
        raise DataTypeError(f"`patched` takes a function or nothing, not {function!r}.")
    return _block() if function is None else _block()(function)


@contextlib.contextmanager
def _block() -> Iterator[None]:
    _require_pyg()
    with _state.lock:
        _state.blocks += 1
        _state.update()
    try:
        yield
    finally:
        with _state.lock:
            _state.blocks = max(_state.blocks - 1, 0)
            _state.update()


def _install() -> list[Callable[[], None]]:
    from torch_geometric.nn import MessagePassing
    from torch_geometric.utils import _spmm

    from gdsl.torch import convs, eligibility, forms

    @torch.compiler.assume_constant_result
    def note(subject: Any, outcome: str) -> None:
        reporting.log.add(subject, outcome)

    def attempt(subject: Any, ours: Callable[..., Any], args: Any, keywords: Any) -> Any:
        """Our result, or None. Bad input is left to PyG too, which has its own errors for it."""
        try:
            result = ours(*args, **keywords)
        except DeviceError as error:
            if set_device():
                raise
            warnings.warn(f"gdsl cannot run here, so PyG's own code does. {error}", stacklevel=2)
            note(subject, "left to PyG: " + str(error).partition("\n")[0])
            return None
        except (eligibility.LeftToPyG, Error) as reason:
            note(subject, "left to PyG: " + reason.args[0].partition("\n")[0])
            return None
        note(subject, reporting.ACCELERATED)
        return result if isinstance(result, torch.Tensor) else result()

    # Where `torch.compile` has given up on the caller, it would still try each function of ours.
    attempt_untraced = torch.compiler.disable(attempt)

    def forward(base: type, layer: Any, *args: Any, **keywords: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            eligibility.require_worthwhile(base, layer, *args, **keywords)
        eligibility.require_unchanged(layer, base)
        return convs.FORWARDS[base](layer, *args, **keywords)

    def product(src: Any, other: Any, reduce: str = "sum") -> Any:
        is_matrix = type(other) in convs.DENSE and other.ndim == 2
        eligibility.require(is_matrix, "the features are not a plain dense matrix")
        eligibility.require_plain_mode(other)
        return matmul(src, other, reduce)

    def in_place_of(theirs: Any, ours: Callable[..., Any], is_method: bool) -> Any:
        is_read, joins_graphs = torch.compiler.is_dynamo_compiling, forms.JOINS_GRAPHS
        is_exporting, state = torch.compiler.is_exporting, _state

        def either(*args: Any, **keywords: Any) -> Any:
            subject, result = args[0] if is_method else theirs, None
            if is_exporting():
                note(subject, "left to PyG: it is being exported")
            elif is_read() and joins_graphs:
                result = attempt(subject, ours, args, keywords)
            elif state.undo:
                result = attempt_untraced(subject, ours, args, keywords)
            return theirs(*args, **keywords) if result is None else result

        # TorchScript compiles the wrapped source, and looks its names up in these globals.
        copy = types.FunctionType(either.__code__, theirs.__globals__, closure=either.__closure__)
        return functools.wraps(theirs)(copy)

    supported = tuple(convs.FORWARDS)

    def call(layer: Any, *args: Any, **keywords: Any) -> Any:
        """Only to list the layers whose `forward` is not ours."""
        result = super(MessagePassing, layer).__call__(*args, **keywords)
        if not torch.compiler.is_compiling() and not _state.log.saw_ours(layer):
            is_known = isinstance(layer, supported)
            reason = "it has its own `forward`" if is_known else "gdsl has no version of this layer"
            _state.log.add(layer, f"left to PyG: {reason}", ours=False)
        return result

    undo: list[Callable[[], None]] = [functools.partial(delattr, MessagePassing, "__call__")]
    MessagePassing.__call__ = call
    for base in supported:
        theirs = vars(base)["forward"]
        base.forward = in_place_of(theirs, functools.partial(forward, base), True)  # type: ignore[attr-defined]
        undo.append(functools.partial(setattr, base, "forward", theirs))
    spmm = _spmm.spmm
    ours = in_place_of(spmm, product, False)
    _rebind_spmm(spmm, ours)
    return [*undo, functools.partial(_rebind_spmm, ours, spmm)]


def _rebind_spmm(old: Any, new: Any) -> None:
    """In every module that has imported it."""
    for module in list(sys.modules.values()):
        if isinstance(module, types.ModuleType) and vars(module).get("spmm") is old:
            vars(module)["spmm"] = new
