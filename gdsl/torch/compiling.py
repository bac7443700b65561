"""`compile`: a PyTorch model or function, captured by Dynamo and run on fused kernels."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch

from gdsl.errors import DataTypeError
from gdsl.torch import reporting

_DYNAMO_SETTINGS = {
    # Masks and `int(batch.max())` then stay in the graph.
    "capture_dynamic_output_shape_ops": True,
    "capture_scalar_outputs": True,
    "specialize_float": True,
    "skip_nnmodule_hook_guards": False,
    # Layers of all widths and options share one code object.
    "recompile_limit": 64,
    "accumulated_recompile_limit": 1024,
    # What Dynamo cannot trace runs in PyTorch, which has its own errors for bad input.
    "suppress_errors": True,
}


@functools.cache
def _settings() -> list[Callable[[], Callable[[], None]]]:
    """Each changes PyTorch's settings for this thread, and gives a function that restores them."""
    from torch._dynamo import config
    from torch.fx.experimental import _config as shapes

    ours = config._make_closure_patcher(**_DYNAMO_SETTINGS)
    return [ours, shapes._make_closure_patcher(use_duck_shape=False)]


class Capturing:
    """Calls `function` through Dynamo, whose settings are ours only meanwhile."""

    def __init__(self, function: Callable[..., Any]) -> None:
        from gdsl.torch.capture.backend import backend  # which takes a second to load

        self._compiled = torch.compile(function, backend=backend, dynamic=True)

    def __call__(self, call: reporting.Call, args: Any, keywords: dict[str, Any]) -> Any:
        undo = [change() for change in _settings()]
        try:
            with call:
                return self._compiled(*args, **keywords)
        finally:
            for restore in undo:
                restore()


def is_lazy(module: torch.nn.Module) -> bool:
    return any(map(torch.nn.parameter.is_lazy, [*module.parameters(), *module.buffers()]))


def _compiled(function: Any, model: Any) -> Callable[..., Any]:
    capturing = Capturing(function)
    owner = function if model is None else model
    may_be_lazy = model is not None

    def captured(*args: Any, **keywords: Any) -> Any:
        nonlocal may_be_lazy
        if torch.compiler.is_compiling():
            return function(*args, **keywords)
        if may_be_lazy:
            may_be_lazy = False
            if is_lazy(model):
                reporting.log.add(owner, "left to PyTorch: a weight has no size yet")
                return function(*args, **keywords)
        return capturing(reporting.Call(owner), args, keywords)

    captured.gdsl_model = model  # type: ignore[attr-defined]
    return captured


def _twin(model: torch.nn.Module) -> torch.nn.Module:
    """An object of a subclass with the very same attributes, so that the two never differ."""
    members = {
        "__call__": staticmethod(_compiled(model.__call__, model)),
        "forward": staticmethod(_compiled(model.forward, model)),
        "__reduce_ex__": lambda self, protocol: (compile, (model,)),
        "__deepcopy__": lambda self, memo: compile(copy.deepcopy(model, memo)),
        "__module__": type(model).__module__,
        "gdsl_model": staticmethod(model),
    }
    twin: torch.nn.Module = object.__new__(type(type(model).__name__, (type(model),), members))
    object.__setattr__(twin, "__dict__", vars(model))
    return twin


def compile(model: Any) -> Any:
    """A module or function that gives the same results, from fused kernels where it can.

    A compiled module shares everything with `model`: parameters, buffers, hooks and mode.
    """
    if not callable(model) or isinstance(model, type):
        raise DataTypeError(f"`compile` takes a `torch.nn.Module` or a function, not {model!r}.")
    if hasattr(model, "gdsl_model"):
        return model
    if isinstance(model, torch.nn.Module):
        return _twin(model)
    owner = getattr(model, "__self__", None)
    captured = _compiled(model, owner if isinstance(owner, torch.nn.Module) else None)
    return functools.update_wrapper(captured, model, updated=())
