"""The passes of numba's that kernels need. They hold no array, string, closure or counted reference.

A model compiles the same few functions for many forms, so what does not depend on the form is done once.
"""

import functools
from typing import Any, NamedTuple

from numba import types
from numba.core import compiler, ir, ir_utils, typed_passes, untyped_passes
from numba.core.compiler_machinery import FunctionPass, PassManager, register_pass


class _Test(NamedTuple):
    """An `if argument.field` at the end of a block."""

    label: int
    argument: int
    field: str


_tests: dict[Any, list[_Test]] = {}  # by function
_untyped: dict[tuple[Any, ...], Any] = {}  # numba's IR, by function and the outcome of each test


def _manager(*passes: Any) -> PassManager:
    manager = PassManager("kernel")
    for each in passes:
        manager.add_pass(each)
    manager.finalize()
    return manager


def _find_test(func_ir: Any, label: int) -> _Test:
    definition, branch = functools.partial(ir_utils.get_definition, func_ir), func_ir.blocks[label].terminator
    ir_utils.require(isinstance(branch, ir.Branch))
    truth = definition(branch.cond)  # a call of `bool`
    ir_utils.require(isinstance(truth, ir.Expr) and truth.op == "call")
    field = definition(truth.args[0])
    ir_utils.require(isinstance(field, ir.Expr) and field.op == "getattr")
    ir_utils.require(isinstance(owner := definition(field.value), ir.Arg))
    return _Test(label, owner.index, field.attr)


def _outcome(state: Any, test: _Test) -> bool | None:
    """None unless the field is static."""
    kind = state.typingctx.resolve_getattr(state.args[test.argument], test.field)
    return bool(kind.literal_value) if isinstance(kind, types.Literal) else None


def _prune(func_ir: Any, outcomes: dict[int, bool]) -> None:
    blocks = func_ir.blocks
    for label, outcome in outcomes.items():
        branch = blocks[label].terminator
        blocks[label].body[-1] = ir.Jump(branch.truebr if outcome else branch.falsebr, branch.loc)
    if outcomes:
        for label in ir_utils.compute_cfg_from_blocks(blocks).dead_nodes():
            del blocks[label]
        func_ir._definitions = ir_utils.build_definitions(blocks)


@register_pass(mutates_CFG=True, analysis_only=False)
class _Untyped(FunctionPass):
    """From bytecode to SSA form, without the side of each `if argument.field` that a static field rules out."""

    _name = "neurun_untyped"

    def __init__(self) -> None:
        super().__init__()

    def run_pass(self, state: Any) -> bool:
        function, translate = state.func_id.func, _manager(untyped_passes.TranslateByteCode)
        if is_new := function not in _tests:
            translate.run(state)
            found = (ir_utils.guard(_find_test, state.func_ir, label) for label in state.func_ir.blocks)
            _tests[function] = list(filter(None, found))
        outcomes = {test.label: known for test in _tests[function] if (known := _outcome(state, test)) is not None}
        if (key := (function, *outcomes.items())) not in _untyped:
            if not is_new:
                translate.run(state)
            _prune(state.func_ir, outcomes)
            later = untyped_passes.IRProcessing, untyped_passes.GenericRewrites, untyped_passes.ReconstructSSA
            _manager(*later).run(state)
            _untyped[key] = state.func_ir
        state.func_ir = _untyped[key].copy()
        return True


class Pipeline(compiler.CompilerBase):
    def define_pipelines(self) -> list[PassManager]:
        typed = typed_passes.NopythonTypeInference, typed_passes.PreLowerStripPhis, typed_passes.NativeLowering
        return [_manager(_Untyped, untyped_passes.FixupArgs, *typed, typed_passes.NoPythonBackend)]


class RememberingTypes:
    """numba's typing context, which would try all of its templates again for each `+` in each kernel."""

    def __init__(self, context: Any) -> None:
        self._context = context
        self._signatures: dict[tuple[Any, ...], Any] = {}

    def resolve_function_type(self, function: Any, arguments: Any, keywords: Any) -> Any:
        key = function, tuple(arguments), tuple(dict(keywords).items())
        if (signature := self._signatures.get(key)) is None:
            signature = self._signatures[key] = self._context.resolve_function_type(function, arguments, keywords)
        return signature

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)
