"""Numba source to an optimised LLVM module.

Numba reads, types and lowers the function. Its own optimiser and linker are left out: they run
LLVM three times over, and bind the code to this process and this processor.
"""

from __future__ import annotations

import inspect
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir
from numba.core import bytecode, funcdesc, interpreter, postproc, types
from numba.core.compiler import Flags
from numba.core.compiler_lock import global_compiler_lock
from numba.core.targetconfig import ConfigStack
from numba.core.typed_passes import type_inference_stage

from gdsl.native import simd
from gdsl.native.intrinsic import Lowering, contexts

_WORD = ir.IntType(64)


class _ModuleCollector:
    """Stands in for a Numba code library, and keeps the module that lowering fills."""

    def __init__(self, library: Any) -> None:
        self._library = library
        self.module: Any = None

    def add_ir_module(self, module: Any) -> None:
        self.module = module

    def __getattr__(self, name: str) -> Any:
        return getattr(self._library, name)


def optimised_module(source: str, symbol: str, machine: Any) -> Any:
    """The module that defines `symbol`, the entry point of the last function of `source`."""
    namespace = {**simd.NAMES, "__name__": "gdsl_kernel"}
    exec(compile(source, "<gdsl kernel>", "exec", dont_inherit=True), namespace)
    function = list(namespace.values())[-1]
    parameters = tuple(p.annotation for p in inspect.signature(function).parameters.values())
    result = function.__annotations__.get("return") or types.none
    with global_compiler_lock:
        module, body, context = _lower(function, parameters, result)
        _add_entry(module, body, context, parameters, result, symbol)
    parsed = llvm.parse_assembly(str(module))
    parsed.triple, parsed.data_layout = machine.triple, str(machine.target_data)
    parsed.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_vectorization = options.slp_vectorization = False  # the vectors are explicit
    options.loop_unrolling = options.loop_interleaving = False
    builder = llvm.create_pass_builder(machine, options)
    # In LLVM 22 this pass aborts the process on a shuffle of two selects with one condition each.
    llvm.set_option("gdsl", "--disable-vector-combine=true")
    try:
        builder.getModulePassManager().run(parsed, builder)
    finally:
        llvm.set_option("gdsl", "--disable-vector-combine=false")
    return parsed


def _lower(function: Any, parameters: tuple[Any, ...], result: Any) -> tuple[Any, Any, Any]:
    typing, context = contexts()
    identity = bytecode.FunctionIdentity.from_function(function)
    with ConfigStack().enter(Flags()):
        numba_ir = interpreter.Interpreter(identity).interpret(bytecode.ByteCode(identity))
        postproc.PostProcessor(numba_ir).run()
        typed = type_inference_stage(typing, context, numba_ir, parameters, result)
        description = funcdesc.PythonFunctionDescriptor.from_specialized_function(
            numba_ir, typed.typemap, result, typed.calltypes,
            mangler=context.mangler, inline=False, noalias=False, abi_tags=[],
        )  # fmt: skip
        collector = _ModuleCollector(context.codegen().create_library("kernel"))
        with context.push_code_library(collector):
            Lowering(context, collector, description, numba_ir, metadata={}).lower()
    module = collector.module
    return module, module.get_global(description.mangled_name), context


def _add_entry(
    module: Any, body: Any, context: Any, parameters: tuple[Any, ...], result: Any, symbol: str
) -> None:
    body.linkage = "internal"
    body.attributes.add("alwaysinline")
    for variable in module.global_values:
        if isinstance(variable, ir.GlobalVariable):
            variable.linkage = "internal"
    words = _WORD.as_pointer()
    entry = ir.Function(module, ir.FunctionType(_WORD, [_WORD, _WORD, words, words]), symbol)
    entry.attributes.add("nounwind")
    builder = ir.IRBuilder(entry.append_basic_block())
    task, worker, slots, table = entry.args
    arguments = [task, worker]
    for position, parameter in enumerate(parameters[2:]):
        slot = builder.load(builder.gep(slots, [_WORD(position)]))
        word = builder.load(builder.gep(table, [slot]))
        if isinstance(parameter, types.CPointer):
            word = builder.inttoptr(word, context.get_value_type(parameter))
        arguments.append(word)
    _, returned = context.call_conv.call_function(builder, body, result, parameters, arguments)
    builder.ret(_WORD(0) if result is types.none else returned)
