"""`jit`, and what all compiled functions have in common."""

from __future__ import annotations

import copy
import functools
import inspect
import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from gdsl.errors import CompileError, DataTypeError, ShapeError
from gdsl.frontend.api import debugging, tracing
from gdsl.frontend.arrays.context import active_trace, assumed_float, setting
from gdsl.frontend.interpreter.calls import Interpreter, Traceable
from gdsl.frontend.interpreter.run import running
from gdsl.frontend.language import literal
from gdsl.frontend.language.definitions import remember_file
from gdsl.frontend.program import adapters, compiled, trees
from gdsl.graph.untraced import torch_is_compiling
from gdsl.runtime import foreign
from gdsl.runtime.devices import ON_PYTHON, current_options


class Function(Traceable):
    """Inside a trace it is inlined. Elsewhere it is traced, compiled and run."""

    __name__: str

    def __init__(self, function: Callable[..., Any]) -> None:
        if not callable(function):
            raise DataTypeError(f"A function is needed here, not {function!r}.")
        functools.update_wrapper(self, function, updated=())
        self.__name__ = getattr(function, "__name__", type(function).__name__)
        self.function = function
        self.key: Hashable = (type(self), code_of(function))  # under which traces are kept
        remember_file(function)

    def __get__(self, owner: Any, kind: type | None = None) -> Any:
        if owner is None:
            return self
        bind: Any = functools.partial if torch_is_compiling() else types.MethodType
        return bind(self, owner)

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        if torch_is_compiling():
            return adapters.tensors.while_compiling(self, args, keywords)
        if active_trace.get():
            return running().call_with(self, *args, **keywords)
        if literal.running.get():
            return self.inside_literal_run(args, keywords)
        options = current_options((*args, *keywords.values()))
        if options.device == "python":
            return self.on_python(args, keywords)
        if debugging.is_on():
            return debugging.run(self, args, keywords, options)
        return tracing.find(self, self.key, args, keywords, options).run()

    def inside_literal_run(self, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
        return literal.substituted(self.function)(*args, **keywords)

    def on_python(self, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
        """Plain Python cannot take a gradient, so then NumPy evaluates the trace instead."""
        call = self.traced_if_possible(args, keywords)
        if call and not call.compiled.has_literal_run:
            return call.run()
        with setting(assumed_float, call.compiled.float if call else assumed_float.get()):
            given = call.tensors if call else trees.leaves([args, keywords])
            if any(map(foreign.is_tensor, given)):
                return adapters.tensors.on_python(self, args, keywords, call)
            if foreign.any_cuda_array(trees.leaves([args, keywords])):
                args, keywords = trees.mapped(foreign.off_the_gpu, (tuple(args), keywords))
            return self.literally(args, keywords, call)

    def literally(
        self, args: Sequence[Any], keywords: dict[str, Any], call: compiled.Call | None
    ) -> Any:
        return self.function(*args, **keywords)

    def traced_if_possible(
        self, args: Sequence[Any], keywords: dict[str, Any]
    ) -> compiled.Call | None:
        try:
            call = tracing.find(self, self.key, args, keywords, ON_PYTHON, quiet=True)
        except CompileError as error:
            if isinstance(error, ShapeError):
                raise
            return None  # it can still be run, and debugged
        call.compiled.check_arguments(call.binding)
        call.compiled.check_numbers(call.binding)
        return call

    def argument_names(self, args: Sequence[Any]) -> list[str]:
        inner = getattr(self.function, "forward", self.function)
        try:
            parameters = list(inspect.signature(inner).parameters.values())
        except (TypeError, ValueError):
            parameters = []
        names = [
            p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
        ]
        return [names[i] if i < len(names) else f"argument {i}" for i in range(len(args))]

    def __reduce__(self) -> Any:
        """By name, as for a plain function, unless it is not what that name holds."""
        found: Any = inspect.getmodule(self.function)
        for part in getattr(self, "__qualname__", "").split("."):
            found = getattr(found, part, None)
        if found is self:
            return self.__qualname__
        return type(self), (self.function,), {k: v for k, v in vars(self).items() if k != "key"}

    def __deepcopy__(self, memo: Any) -> Function:
        if isinstance(self.function, types.FunctionType):
            return self
        twin = copy.copy(self)
        twin.function = twin.__wrapped__ = copy.deepcopy(self.function, memo)  # type: ignore[attr-defined]
        return twin

    def __repr__(self) -> str:
        return f"<gdsl function {self.__name__}>"


def code_of(function: Any) -> Any:
    function = getattr(function, "__func__", function)
    if isinstance(function, Function):
        return function.key
    return getattr(function, "__code__", type(function))


class Jit(Function):
    def in_trace(self, run: Interpreter, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
        return run.call(run.attribute(self, "function"), args, keywords)


class Preparing(Jit):
    """A plain function that prepares arguments for a compiled one, until a compiler reads it."""

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        if torch_is_compiling():
            return adapters.tensors.while_compiling(self, args, keywords)
        return self.function(*args, **keywords)


def jit(function: Callable[..., Any]) -> Any:
    """Compile a function of whole arrays, such as a training step, into one program."""
    return Jit(function)
