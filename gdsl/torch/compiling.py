"""`compile`: a PyTorch model or function, captured by Dynamo and run on fused kernels."""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from gdsl.errors import DataTypeError
from gdsl.torch import reporting
from gdsl.torch.autograd import unsupported_mode
from gdsl.torch.matrices import SparseProducts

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
# PyG skips these while it is being compiled.
MESSAGE_HOOKS = [
    f"_{step}_forward{when}_hooks"
    for step in ("propagate", "message", "aggregate", "message_and_aggregate", "edge_update")
    for when in ("_pre", "")
]


@functools.cache
def _settings() -> list[Callable[[], Callable[[], None]]]:
    """Each changes PyTorch's settings for this thread, and gives a function that restores them."""
    from torch._dynamo import config
    from torch.fx.experimental import _config as shapes

    ours = config._make_closure_patcher(**_DYNAMO_SETTINGS)
    return [ours, shapes._make_closure_patcher(use_duck_shape=False)]


_while_tracing = contextlib.ExitStack()


def _start_tracing(_: Any) -> None:
    """`opt_einsum` reads every size of its operands, so each new graph would be captured again."""
    if reporting.is_capturing():
        from gdsl.torch.capture import scatter_extension

        scatter_extension.make_traceable()
        _while_tracing.enter_context(torch.backends.opt_einsum.flags(enabled=False))


def _watch_dynamo() -> None:
    handler = torch._dynamo.callback_handler
    if _start_tracing not in handler.start_callbacks:  # `torch.compiler.reset` removes it
        handler.register_start_callback(_start_tracing)
        handler.register_end_callback(lambda _: _while_tracing.close())


class Capturing:
    """Calls `function` through Dynamo, whose settings are ours only meanwhile."""

    def __init__(self, function: Callable[..., Any]) -> None:
        from gdsl.torch.capture.backend import backend  # which takes a second to load

        self._compiled = torch.compile(function, backend=backend, dynamic=True)

    def __call__(self, call: reporting.Call, args: Any, keywords: dict[str, Any]) -> Any:
        _watch_dynamo()
        undo = [change() for change in _settings()]
        try:
            with call:
                return self._compiled(*args, **keywords)
        finally:
            for restore in undo:
                restore()


def is_sparse(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.layout is not torch.strided


class Survey:
    """What Dynamo would miss in some modules. They are searched again when any gets a hook."""

    def __init__(self) -> None:
        self._seen: Any = None
        self._hooks: list[Any] = []
        self.has_sparse = False

    def obstacle(self, modules: Sequence[torch.nn.Module]) -> str | None:
        """Why this call cannot be captured."""
        if mode := unsupported_mode():
            return f"it runs under {mode}"
        if torch.fx._symbolic_trace.is_fx_symbolic_tracing():
            return "it runs under `torch.fx`"
        if (seen := (RemovableHandle.next_id, *map(id, modules))) != self._seen:
            members = [vars(x) for module in modules for x in module.modules()]
            self._hooks = [x[name] for x in members for name in MESSAGE_HOOKS if name in x]
            held = [
                y
                for x in members
                for part in (x, x["_parameters"], x["_buffers"])
                for y in part.values()
            ]
            self._seen, self.has_sparse = seen, any(map(is_sparse, held))
            if any(map(torch.nn.parameter.is_lazy, held)):
                return "a weight has no size yet"
        return "it has a hook on its message passing" if any(self._hooks) else None


def _modules_in(values: Iterable[Any]) -> list[torch.nn.Module]:
    return [x for x in values if isinstance(x, torch.nn.Module)]


class Compiled:
    """What `compile` makes of a function, a method, or a module's call."""

    def __init__(self, function: Callable[..., Any], owner: Any) -> None:
        self.function, self._owner = function, owner
        self._capturing, self._survey = Capturing(function), Survey()
        self._near: list[torch.nn.Module] | None = None

    @property
    def gdsl_compiled(self) -> Compiled:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of a model that holds its own compiled method must call the copy's method."""
        return compile, (self.function,)

    def modules(self, args: Sequence[Any], keywords: dict[str, Any]) -> list[torch.nn.Module]:
        """Those that the call is likely to use."""
        if self._near is None:
            near = [self._owner]
            if isinstance(self._owner, types.FunctionType):
                variables = inspect.getclosurevars(self._owner)
                near = [*variables.nonlocals.values(), *variables.globals.values()]
            self._near = _modules_in(near)
        return self._near + _modules_in((*args, *keywords.values()))

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        if torch.compiler.is_compiling():
            return self.function(*args, **keywords)
        modules = self.modules(args, keywords)
        if reason := self._survey.obstacle(modules):
            reporting.log.add(self._owner, f"left to PyTorch: {reason}")
            return self.function(*args, **keywords)
        has_sparse = self._survey.has_sparse or any(map(is_sparse, (*args, *keywords.values())))
        call = reporting.Call(self._owner, modules[0] if modules else None)
        with SparseProducts() if has_sparse else contextlib.nullcontext():
            return self._capturing(call, args, keywords)


def _twin(model: torch.nn.Module) -> torch.nn.Module:
    """An object of a subclass with the very same attributes, so that the two never differ."""

    def initialise(self: Any, *args: Any, **keywords: Any) -> None:
        """`type(twin)(...)` makes another model, which must not call this one."""
        vars(object)["__class__"].__set__(self, type(model))
        self.__init__(*args, **keywords)

    members = {
        "__init__": initialise,
        # A parametrization replaces a module's class, and gives the new class a property.
        "__class__": property(lambda self: type(model)),
        "__getattr__": lambda self, name: getattr(model, name),
        "__setattr__": lambda self, name, value: setattr(model, name, value),
        "__copy__": lambda self: compile(copy.copy(model)),
        "_replicate_for_data_parallel": lambda self: model._replicate_for_data_parallel(),
        "__call__": lambda self, *args, **keywords: self.gdsl_compiled(*args, **keywords),
        "__reduce_ex__": lambda self, protocol: (compile, (model,)),
        "__deepcopy__": lambda self, memo: compile(copy.deepcopy(model, memo)),
        "__module__": type(model).__module__,
        "forward": _compiled_method(model.forward),
        "gdsl_compiled": Compiled(model.__call__, model),
    }
    twin: torch.nn.Module = object.__new__(type(type(model).__name__, (type(model),), members))
    object.__setattr__(twin, "__dict__", vars(model))
    return twin


def _compiled_method(method: Callable[..., Any]) -> Compiled:
    """Also of any other callable object that is neither a function nor a module."""
    owner = getattr(method, "__self__", None)
    compiled = Compiled(method, owner if isinstance(owner, torch.nn.Module) else method)
    functools.update_wrapper(compiled, method, updated=())
    return compiled


def compile(model: Any) -> Any:
    """A module or function that gives the same results, from fused kernels where it can.

    A compiled module shares everything with `model`: parameters, buffers, hooks and mode.
    """
    if not callable(model) or isinstance(model, type):
        raise DataTypeError(f"`compile` takes a `torch.nn.Module` or a function, not {model!r}.")
    if hasattr(model, "gdsl_compiled") or isinstance(model, torch.jit.ScriptModule):
        return model
    if isinstance(model, torch.nn.Module):
        return _twin(model)
    if not isinstance(model, types.FunctionType):
        return _compiled_method(model)
    compiled = Compiled(model, model)

    @functools.wraps(model, updated=())
    def function(*args: Any, **keywords: Any) -> Any:
        return compiled(*args, **keywords)

    function.gdsl_compiled = compiled  # type: ignore[attr-defined]
    return function


def programs_of(compiled: Compiled, args: Sequence[Any], keywords: dict[str, Any]) -> list[Any]:
    """Each program that a call would run, with its binding. PyTorch computes the values between."""
    from gdsl.torch.capture.programs import inspected

    buffers = [x for module in compiled.modules(args, keywords) for x in module.buffers()]
    before = [(x, x.clone()) for x in buffers if not torch.nn.parameter.is_lazy(x)]
    gpus = {x.device for x in (*args, *buffers) if isinstance(x, torch.Tensor) and x.is_cuda}
    calls: list[Any] = []
    token = inspected.set(calls)
    try:
        with torch.random.fork_rng(list(gpus)):
            compiled(*args, **keywords)
    finally:
        inspected.reset(token)
        for buffer, old in before:
            if not is_sparse(buffer):
                buffer.data.copy_(old)
    return calls
