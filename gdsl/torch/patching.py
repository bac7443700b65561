"""`patch`, `unpatch` and `report`: putting our versions of PyG's layers in place, and back."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from gdsl.errors import DataTypeError, MissingExtraError
from gdsl.torch import reporting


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
    """From now on, every `MessagePassing` layer and PyG's `spmm` run on fused kernels."""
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

    from gdsl.torch import convs, loaders, proximity, replacements

    undo: list[Callable[[], None]] = [functools.partial(delattr, MessagePassing, "__call__")]
    met: weakref.WeakSet[type] = weakref.WeakSet()

    def is_on() -> bool:
        return bool(_state.undo)

    def replace_forward(kind: Any) -> None:
        met.add(kind)
        if getattr(kind.forward, "is_gdsls", False):
            return
        own = [vars(kind)["forward"]] if "forward" in vars(kind) else []
        undo.append(functools.partial(setattr if own else delattr, kind, "forward", *own))
        kind.forward = replacements.of_forward(kind, is_on)

    def call(layer: Any, *args: Any, **keywords: Any) -> Any:
        """A class is patched when it first runs, since it may be defined at any time."""
        if not torch.compiler.is_compiling() and type(layer) not in met:
            with _state.lock:
                if _state.undo is undo and isinstance(type(layer).forward, types.FunctionType):
                    replace_forward(type(layer))
        return super(MessagePassing, layer).__call__(*args, **keywords)

    MessagePassing.__call__ = call
    for base in convs.FORWARDS:
        replace_forward(base)
    spmm = _spmm.spmm
    ours = replacements.of_spmm(spmm, is_on)
    _rebind_spmm(spmm, ours)
    undo.append(functools.partial(_rebind_spmm, ours, spmm))
    undo += [*loaders.install(replacements.note), *proximity.install()]
    return undo


def _rebind_spmm(old: Any, new: Any) -> None:
    """In every module that has imported it."""
    for module in list(sys.modules.values()):
        if isinstance(module, types.ModuleType) and vars(module).get("spmm") is old:
            vars(module)["spmm"] = new
