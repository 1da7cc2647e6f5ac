"""What convolutions and matrix products share: one way to add the operation, on floats or on integers."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from neurun_py.frontends.onnx.builder import Builder
from neurun_py.ir import Operand, Quantization, Rescale, TensorType, ops
from neurun_py.ir.tensor import INT32


@dataclass(frozen=True)
class Integers:
    """How a product of 8-bit integers reads its weights and writes its output. With no `rescale` that is int32."""

    weights: Quantization  # one pair in all, or one for each output channel
    rescale: Rescale | None = None
    dtype: np.dtype = INT32
    output: Quantization | None = None
    clamp: ops.Clamp = ops.NO_CLAMP


def product(
    node: Builder, op: Any, x: Operand, weights: Operand, bias: Operand | None, integers: Integers | None
) -> Operand:
    """`op` is a convolution, a FullyConnected or a BatchMatMul, and the weights have the order that it needs."""
    takes_bias = len(op.roles) == 3
    axis = getattr(op, "channel_axis", 0) if takes_bias else len(weights.shape) - 1
    biases = [bias or node.full((weights.shape[axis],), 0, INT32 if integers else x.dtype)] if takes_bias else []
    if integers is None:
        return node.emit_all(op, (x, weights, *biases))[0]
    quantization = replace(integers.weights, axis=axis if len(integers.weights.scales) > 1 else None)
    inputs = (x, node.retyped(weights, TensorType(weights.shape, weights.dtype, quantization)), *biases)
    op = replace(op, rescale=integers.rescale, **({"clamp": integers.clamp} if takes_bias else {}))
    (inferred,) = op.result_types([operand.type for operand in inputs])
    return node.emit_all(op, inputs, [TensorType(inferred.shape, integers.dtype, integers.output)])[0]
