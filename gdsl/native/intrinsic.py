"""Numba typing and target contexts that know integers, loops, pointers and our intrinsics.

Numba's stock contexts load and search its whole NumPy support, which costs more than a kernel.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from numba.core import cpu, lowering, types, typing
from numba.core.imputils import builtin_registry
from numba.extending import models, register_model, typeof_impl

from gdsl.native import vectors
from gdsl.native.vectors import Row


class Intrinsic(types.Dummy):
    """A function that kernels call. It is its own Numba type.

    `result(*argument_types)` gives the result's type. `emit(builder, result_type, *arguments)`
    builds its value; it gets rows as `Parts`, and returns a row as a list of registers.
    """

    def __init__(self, name: str, result: Callable[..., Any], emit: Callable[..., Any]) -> None:
        super().__init__(name)
        self.result, self.emit = result, emit

    def lower(self, call: Any, builder: Any, values: Sequence[Any], loc: Any = None) -> Any:
        arguments = [
            vectors.unpack(builder, kind, value) if isinstance(kind, Row) else value
            for kind, value in zip(call.args, values)
        ]
        value = self.emit(builder, call.return_type, *arguments)
        if isinstance(call.return_type, Row):
            return vectors.pack(builder, value)
        return contexts()[1].get_dummy_value() if call.return_type == types.none else value


register_model(Intrinsic)(models.OpaqueModel)
typeof_impl.register(Intrinsic)(lambda value, context: value)

# What Python's operators mean on rows.
OPERATORS: dict[Any, Intrinsic] = {}


def _intrinsic_for(function: Any, arguments: Sequence[Any]) -> Intrinsic | None:
    if isinstance(function, Intrinsic):
        return function
    if arguments and isinstance(arguments[0], Row):
        return OPERATORS.get(getattr(function, "typing_key", function))
    return None


class _Typing(typing.BaseContext):
    def resolve_function_type(self, function: Any, arguments: Any, keywords: Any) -> Any:
        if intrinsic := _intrinsic_for(function, arguments):
            return typing.signature(intrinsic.result(*arguments), *arguments)
        return super().resolve_function_type(function, arguments, keywords)


class _Target(cpu.CPUContext):
    def load_additional_registries(self) -> None:
        from numba.cpython import builtins, iterators, numbers, rangeobj, tupleobj  # noqa: F401

        self.install_registry(builtin_registry)

    def get_function(self, function: Any, call: Any, *more: Any, **keywords: Any) -> Any:
        if intrinsic := _intrinsic_for(function, call.args):
            return functools.partial(intrinsic.lower, call)
        return super().get_function(function, call, *more, **keywords)

    def get_constant_generic(self, builder: Any, kind: Any, value: Any) -> Any:
        if isinstance(kind, Intrinsic):
            return self.get_dummy_value()
        return super().get_constant_generic(builder, kind, value)


class Lowering(lowering.Lower):
    def lower_binop(self, result: Any, expression: Any, operator: Any) -> Any:
        call = self.fndesc.calltypes[expression]
        if intrinsic := _intrinsic_for(operator, call.args):
            operands = [self.loadvar(side.name) for side in (expression.lhs, expression.rhs)]
            return intrinsic.lower(call, self.builder, operands)
        return super().lower_binop(result, expression, operator)


@functools.cache
def contexts() -> tuple[Any, Any]:
    typing_context = _Typing()
    target = _Target(typing_context, "cpu")
    typing_context.refresh()
    target.refresh()
    errors = cpu.callconv.create_error_model("numpy", target)
    return typing_context, target.subtarget(enable_nrt=False, error_model=errors)
