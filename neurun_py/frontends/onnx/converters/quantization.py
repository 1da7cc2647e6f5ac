"""QuantizeLinear and DequantizeLinear.

One constant scale makes the IR's Quantize or Dequantize, with the scale on the integer operand. Any other kind (for
each channel, for blocks, or known only at run time) is spelled out in float arithmetic, which folds for weights.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from neurun_py.errors import printable
from neurun_py.frontends.onnx.builder import Builder
from neurun_py.frontends.onnx.converters.narrow import note_levels
from neurun_py.frontends.onnx.converters.registry import FIRST, converts
from neurun_py.frontends.onnx.tensors import ELEMENTS, dtype_of
from neurun_py.ir import Operand, Quantization, Rounding, TensorType, ops
from neurun_py.ir.ops import InvalidOperation, require
from neurun_py.ir.tensor import FLOAT32, UINT8
from neurun_py.ir.verifier import type_problem


def quantization_of(
    node: Builder, name: str, dtype: np.dtype, scale: Operand | None, zero: Operand | None, channels: int = 1
) -> Quantization:
    """The checked parameters of the tensor `name`: one pair, or one for each of its `channels`."""
    scales: list[Any] = node.value(scale).reshape(-1).tolist() if scale else [1.0]
    zeros = node.required_ints(zero) if zero else [0]
    count = 1 if len(scales) == len(zeros) == 1 else channels
    scales, zeros = (values * count if len(values) == 1 else values for values in (scales, zeros))
    quantization = Quantization(tuple(scales), tuple(zeros), None if count == 1 else 0)
    problem = type_problem(TensorType((count,), dtype, quantization))
    if zero and zero.dtype != dtype:
        problem = f"its zero point is {zero.dtype}, but it is {dtype}"
    if name in node.node.outputs and 0 in scales:
        problem = "nothing can be quantised with its scale 0.0"
    if problem:
        raise InvalidOperation(f'tensor "{printable(name)}": {problem}')
    return quantization


def with_quantization(node: Builder, x: Operand, scale: Operand | None, zero: Operand | None) -> Operand:
    return node.retyped(x, TensorType(x.shape, x.dtype, quantization_of(node, x.name, x.dtype, scale, zero)))


def _is_one_constant(*parameters: Operand | None) -> bool:
    return all(x.constant and x.type.size == 1 and not _is_infinite(x) for x in parameters if x)


def _is_infinite(scale: Operand) -> bool:
    """A quantiser writes such a scale where it has met an infinity, as in a logarithm of 0 that is masked later."""
    return bool(scale.constant and np.isinf(scale.data).any())


def _spread(
    node: Builder, name: str, x: Operand, dtype: np.dtype, scale: Operand, zero: Operand | None
) -> Sequence[Operand | None]:
    """The scale and the zero point as floats that broadcast to `x`."""
    block, rank = node.get("block_size"), len(x.shape)
    axis = 0 if scale.type.size == 1 and not block else node.axis(node.get("axis", 1), rank)
    if not block and all(parameter.constant for parameter in (scale, zero) if parameter) and not _is_infinite(scale):
        quantization_of(node, name, dtype, scale, zero, x.shape[axis] if rank else 1)

    def spread(values: Operand) -> Operand:
        if values.type.size == 1:
            return node.reshape(values, ())
        if block:
            blocks = node.emit(ops.FloorDiv(), node.positions((x.shape[axis],), 0), block)
            values = node.emit(ops.Gather(axis=axis), values, blocks)
            require(values.shape == x.shape, "its blocks do not cover its input")
            return values
        require(values.shape == (x.shape[axis],), "it does not have one scale for each index along its axis")
        return node.along(values, axis, rank)

    return [values and spread(node.cast(values, FLOAT32)) for values in (scale, zero)]


@converts("QuantizeLinear", "com.microsoft.QuantizeLinear")
def quantize_linear(node: Builder, x: Operand, scale: Operand, zero: Operand | None = None) -> Operand:
    node.choose("precision", dict.fromkeys((0, ELEMENTS[FLOAT32])), 0)
    return quantize(node, x, scale, zero, dtype_of(node["output_dtype"]) if node.get("output_dtype") else UINT8)


def quantize(node: Builder, x: Operand, scale: Operand, zero: Operand | None, dtype: np.dtype) -> Operand:
    """`dtype` counts where there is no zero point to give one."""
    x, name, dtype = node.cast(x, FLOAT32), node.node.outputs[0], zero.dtype if zero else dtype
    if _is_one_constant(scale, zero) and not x.constant:
        result = TensorType(x.shape, dtype, quantization_of(node, name, dtype, scale, zero))
        return node.emit_all(ops.Quantize(dtype=dtype, rounding=Rounding.FLOAT_EVEN), [x], [result])[0]
    steps, offsets = _spread(node, name, x, dtype, scale, zero)
    assert steps
    levels = node.emit(ops.Round(), node.emit(ops.Div(), x, steps))
    if _is_infinite(scale):  # ONNX Runtime gives a NaN the lowest level
        levels = node.emit(ops.Where(), node.emit(ops.IsNaN(), levels), -np.inf, levels)
    return node.saturated(node.emit(ops.Add(), levels, offsets) if offsets else levels, dtype)


@converts("DequantizeLinear", "com.microsoft.DequantizeLinear", quantized=FIRST)
def dequantize(node: Builder, x: Operand, scale: Operand, zero: Operand | None = None) -> Operand:
    if _is_one_constant(scale, zero) and not x.constant:
        return node.emit(ops.Dequantize(), with_quantization(node, x, scale, zero))
    steps, offsets = _spread(node, x.name, x, x.dtype, scale, zero)
    assert steps
    levels = node.cast(node.retyped(x, TensorType(x.shape, x.dtype)), FLOAT32)
    result = node.emit(ops.Mul(), node.emit(ops.Sub(), levels, offsets) if offsets else levels, steps)
    if result.constant and not _is_infinite(scale):
        note_levels(node, result, x, scale, zero)
    return result


@converts("DynamicQuantizeLinear")
def dynamic_quantize(node: Builder, x: Operand) -> Sequence[Operand]:
    return node.emit_all(ops.DynamicQuantize(), [x])
