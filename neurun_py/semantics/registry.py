"""The table from an operation to the numpy function that defines it."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from neurun_py.ir import Node, ops
from neurun_py.ir.layout import NCHW_TO_NHWC, NHWC_TO_NCHW, Layout
from neurun_py.semantics.domains import require_result

Definition = Callable[..., Any]
Objection = Callable[[Node], str | None]
Function = TypeVar("Function", bound=Definition)

_PLAIN: dict[type[ops.Op], Definition] = {}
_QUANTIZED: dict[type[ops.Op], Definition] = {}
_OBJECTIONS: dict[Definition, Objection] = {}


def defines(
    *operations: type[ops.Op], quantized: bool = False, unless: Objection | None = None
) -> Callable[[Function], Function]:
    """Register a definition, which also serves subclasses that have none of their own.

    A plain one is `function(op, *arrays)`. A quantised one is `function(node, *arrays)`, since it needs its
    operands' scales, and takes over where any operand is quantised. Images arrive and leave as NHWC.
    `unless` says why a node lies outside the definition, if it does.
    """

    def register(function: Function) -> Function:
        (_QUANTIZED if quantized else _PLAIN).update(dict.fromkeys(operations, function))
        if unless:
            _OBJECTIONS[function] = unless
        return function

    return register


def refusal(node: Node) -> str | None:
    """Why the node has no definition, if it has none."""
    if definition := _lookup(node):
        return _OBJECTIONS[definition](node) if definition in _OBJECTIONS else None
    return f"it has no {'quantised ' if _is_quantized(node) else ''}definition of {node.op.name}"


def evaluate(node: Node, inputs: Sequence[np.ndarray], for_table: bool = False) -> list[np.ndarray]:
    """Compute a node's outputs. They may be views of the inputs.

    A table holds every input, so with `for_table` one without a result gives some value. Whoever reads it checks first.
    """
    if not for_table:
        require_result(node, inputs)
    definition = _lookup(node)
    assert definition, refusal(node)
    planar = isinstance(node.op, ops.Spatial) and node.op.layout is Layout.NCHW
    if planar:
        inputs = [inputs[0].transpose(NCHW_TO_NHWC), *inputs[1:]]
    with np.errstate(all="ignore"):
        results = definition(node if _is_quantized(node) else node.op, *inputs)
        results = results if isinstance(results, list | tuple) else [results]
        arrays = [np.asarray(r).astype(out.dtype, copy=False) for r, out in zip(results, node.outputs, strict=True)]
    return [array.transpose(NHWC_TO_NCHW) for array in arrays] if planar else arrays


def plain_definition(op: ops.Op) -> Definition:
    return next(_PLAIN[kind] for kind in type(op).__mro__ if kind in _PLAIN)


def _is_quantized(node: Node) -> bool:
    operands = (*node.inputs, *node.outputs)
    return getattr(node.op, "rescale", None) is not None or any(operand.quantization for operand in operands)


def _lookup(node: Node) -> Definition | None:
    table = _QUANTIZED if _is_quantized(node) else _PLAIN
    return next((table[kind] for kind in type(node.op).__mro__ if kind in table), None)
