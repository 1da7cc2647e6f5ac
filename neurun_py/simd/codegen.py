"""From a kernel's Python to machine code. Imported only when the cache lacks a kernel.

numba types and lowers the loops. Its own optimiser and JIT are passed by, so that LLVM runs once for each kernel.
"""

import functools
import types as python_types
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils, compiler
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler_lock import global_compiler_lock
from numba.core.imputils import lower_builtin
from numba.core.registry import cpu_target

from neurun_py.simd import jit, numba_types
from neurun_py.simd.block import Form
from neurun_py.simd.pipeline import Pipeline, RememberingTypes
from neurun_py.simd.values import FLOAT, RAW_POINTER, WORD, Pointer
from neurun_py.simd.vector import BUILTINS

_TYPES = RememberingTypes(cpu_target.typing_context)


def _for_target(module: ir.Module) -> str:
    module.triple, module.data_layout = jit.TRIPLE, str(jit.target_machine().target_data)
    for function in module.functions:
        if not function.is_declaration:
            set.update(function.attributes, jit.ATTRIBUTES)  # llvmlite's own method knows only some
    return str(module)


class _Collector(JITCodeLibrary):
    """A numba library that only keeps the IR which it is given."""

    def __init__(self) -> None:
        super().__init__(cpu_target.target_context.codegen(), "kernel")
        self.texts: dict[str, None] = {}

    def add_ir_module(self, module: ir.Module) -> None:
        self.texts[_for_target(module)] = None

    def add_linking_library(self, library: Any) -> None:
        self.texts.update(library.texts if isinstance(library, _Collector) else {library.get_llvm_str(): None})

    def finalize(self) -> None:
        pass


@functools.cache
def _declare(function: Callable[..., Any]) -> None:
    if function.compiled_as == "unrolled":  # type: ignore[attr-defined]
        numba_types.declare_unrolled(function)
        return

    def lower(context: Any, builder: ir.IRBuilder, call: Any, arguments: Sequence[ir.Value]) -> ir.Value:
        lowered = _lower(function, tuple(call.args))
        context.active_code_library.add_linking_library(lowered.library)
        return _call(builder, lowered, arguments)

    numba_types.declare(function, lambda kinds: types.unliteral(_lower(function, tuple(kinds)).signature.return_type))
    lower_builtin(function, types.VarArg(types.Any))(lower)


@functools.cache
def _rebound(function: Any) -> Any:
    """With our meaning of the built-in names, and with all that it calls declared."""
    scope = {**function.__globals__, **BUILTINS}
    for name in function.__code__.co_names:
        if hasattr(scope.get(name), "compiled_as"):
            _declare(scope[name])
    return python_types.FunctionType(function.__code__, scope, function.__name__)


@functools.cache
def _lower(function: Any, kinds: tuple[Any, ...]) -> Any:
    flags = compiler.Flags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = flags.forceinline = True
    flags.nrt, flags.error_model = False, "numpy"
    contexts = _TYPES, cpu_target.target_context
    return compiler.compile_extra(*contexts, _rebound(function), kinds, None, flags, {}, _Collector(), Pipeline)


def _call(builder: ir.IRBuilder, lowered: Any, arguments: Sequence[ir.Value]) -> ir.Value:
    context, description = cpu_target.target_context, lowered.fndesc
    callee = context.declare_function(builder.module, description)
    return context.call_conv.call_function(builder, callee, description.restype, description.argtypes, arguments)[1]


def _entry_module(form: Form, symbol: str, lowered: Any) -> ir.Module:
    module = lowered.library.create_ir_module(symbol)
    passed = [WORD if kind == types.int64 else RAW_POINTER for kind in lowered.signature.args[1:]]
    step = ir.Function(module, ir.FunctionType(WORD, [RAW_POINTER, RAW_POINTER, *passed]), symbol)
    words, arena, *arguments = step.args
    words.attributes.dereferenceable, words.attributes.align = 8 * form.words, 8
    builder = ir.IRBuilder(step.append_basic_block())
    result = _call(builder, lowered, [cgutils.make_anonymous_struct(builder, [words, arena]), *arguments])
    returned = lowered.signature.return_type
    if returned != types.none and not isinstance(returned, types.Integer):
        raise TypeError(f"{form.detail.__name__}.run must return a status on every path, or on none")
    builder.ret(WORD(0) if returned == types.none else result)
    return module


def optimized_module(form: Form, symbol: str) -> binding.ModuleRef:
    with global_compiler_lock:
        run, pointer = form.detail.run, numba_types.TracedType("pointer", FLOAT)
        names = run.__code__.co_varnames[1 : run.__code__.co_argcount]
        kinds = [pointer if run.__annotations__.get(name) is Pointer else types.int64 for name in names]
        lowered = _lower.__wrapped__(run, (numba_types.TracedType("block", form), *kinds))
        module = binding.parse_assembly(_for_target(_entry_module(form, symbol, lowered)))
        for text in lowered.library.texts:
            module.link_in(binding.parse_assembly(text))
        for item in (*module.functions, *module.global_variables):
            if item.name != symbol and not item.is_declaration:
                item.linkage = "internal"
        module.verify()
        # Kernels are vectorised and unrolled by hand.
        tuning = binding.create_pipeline_tuning_options(speed_level=2)
        tuning.loop_vectorization = tuning.slp_vectorization = tuning.loop_unrolling = False
        tuning.loop_interleaving = False
        passes = binding.create_pass_builder(jit.target_machine(), tuning)
        passes.getModulePassManager().run(module, passes)
        return module


def machine_code(form: Form) -> bytes:
    return jit.flat_code(optimized_module(form, "kernel"))
