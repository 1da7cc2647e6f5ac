"""The table from an operation to the function that writes it in TOSA."""

from collections.abc import Callable
from typing import Any, Literal, TypeVar

from neurun_py import semantics
from neurun_py.ir import Node, ops
from neurun_py.ir.tensor import FLOAT16
from neurun_py.tosa.operators import NoMapping, require

# `function(op, node, *input tensors)` returns a tensor, or one for each output.
Mapping = Callable[..., Any]
Function = TypeVar("Function", bound=Mapping)

_PLAIN: dict[type[ops.Op], Mapping] = {}
_QUANTIZED: dict[type[ops.Op], Mapping] = {}
# A Cast, and what the passes may put between two.
_ON_FLOAT16 = (ops.Cast, ops.Identity, ops.Permute, ops.Reshape, ops.Transpose)
_TABLES = {"plain": [_PLAIN], "quantized": [_QUANTIZED], "any": [_PLAIN, _QUANTIZED]}


def maps(
    *operations: type[ops.Op], operands: Literal["plain", "quantized", "any"] = "plain"
) -> Callable[[Function], Function]:
    """Register a mapping, which also serves subclasses that have none of their own."""

    def register(function: Function) -> Function:
        for table in _TABLES[operands]:
            table.update(dict.fromkeys(operations, function))
        return function

    return register


def is_quantized(node: Node) -> bool:
    rescales = getattr(node.op, "rescale", None) is not None
    return rescales or any(operand.quantization for operand in (*node.inputs, *node.outputs))


def mapping_of(node: Node) -> Mapping:
    if not isinstance(node.op, _ON_FLOAT16):
        is_half = any(operand.dtype == FLOAT16 for operand in (*node.inputs, *node.outputs))
        require(not is_half, "the TOSA mapping does not compute in float16")
    quantized = is_quantized(node)
    table = _QUANTIZED if quantized else _PLAIN
    for kind in type(node.op).__mro__:
        if kind in table:
            # What is exact to the bit is the definition, so there is no mapping without one.
            require(not (reason := quantized and semantics.refusal(node)), reason or "")
            return table[kind]
    raise NoMapping(f"{'quantised ' if quantized else ''}{node.op.name} has no mapping to TOSA")
