"""Quantised elementwise operations, conversions and sums, each with the integer arithmetic of its definition."""

import itertools
import math

import numpy as np

from neurun_py import semantics
from neurun_py.ir import Node, Operand, Rounding, ops
from neurun_py.ir.tensor import FLOAT32, INT8, INT32
from neurun_py.semantics.quantized import rescaling
from neurun_py.semantics.quantized.binary import COMPARISON_SHIFT, prelu_rescales
from neurun_py.semantics.quantized.unary import table_of
from neurun_py.tosa import operators as tosa
from neurun_py.tosa.graph import Tensor
from neurun_py.tosa.mapping import stored
from neurun_py.tosa.mapping.binary import COMBINE, COMPARE
from neurun_py.tosa.mapping.rescale import centred, requantized, rescaled, to_integers
from neurun_py.tosa.mapping.steps import corrected
from neurun_py.tosa.mapping.table import maps

_BYTES = np.arange(-128, 128)
_LONGEST_PRODUCT = 4096


def _require_bytes(*tensors: Tensor) -> None:
    tosa.require(all(tensor.dtype == INT8 for tensor in tensors), "the TOSA mapping takes it in 8 bits only")


def _looked_up(table: np.ndarray, index: Tensor) -> Tensor:
    return tosa.take(tosa.constant(stored.signed(table).ravel()), index, 0)


@maps(ops.Lookup, operands="any")
@maps(ops.Unary, operands="quantized")
def tabulated(op: ops.Op, node: Node, x: Tensor) -> Tensor:
    _require_bytes(x)
    table = table_of(node)
    if table.itemsize > 1 or table.dtype.kind == "b":
        return _looked_up(table, tosa.add(tosa.cast(x, INT32), 128))
    table = stored.signed(table)
    low, high = int(table.min()), int(table.max())
    if np.array_equal(table, _BYTES.clip(low, high)):
        return tosa.clamp(x, low, high)
    return tosa.emit("TABLE", [x, tosa.constant(table)])


@maps(ops.Requantize, operands="quantized")
def requantize(op: ops.Requantize, node: Node, x: Tensor) -> Tensor:
    if x.dtype == INT8 and op.dtype.itemsize == 1:
        return tabulated(op, node, x)
    return requantized(centred(x, node.inputs[0]), op.rescale, node.output)


@maps(ops.Quantize, operands="quantized")
def quantize(op: ops.Quantize, node: Node, x: Tensor) -> Tensor:
    output = node.output
    per_tensor = output.quantization and output.quantization.axis is None
    tosa.require(per_tensor and output.dtype.itemsize == 1, "the TOSA mapping quantises to 8 bits, with one scale")
    with np.errstate(all="ignore"):
        inverse = 1 / rescaling.scale(output)
    tosa.require(np.isfinite(inverse), "its scale has no reciprocal in float32")
    steps = tosa.mul(x, inverse)
    steps = tosa.select(tosa.binary("EQUAL", steps, steps), steps, 0)  # TOSA's CAST is undefined for a NaN
    estimate = to_integers(steps, Rounding.FLOAT_EVEN, INT8, stored.zero_point(output))
    return corrected(estimate, x, lambda values: stored.signed(semantics.evaluate(node, [values])[0]))


@maps(ops.Dequantize, operands="quantized")
def dequantize(op: ops.Dequantize, node: Node, x: Tensor) -> Tensor:
    (source,) = node.inputs
    zero_points = rescaling.zero_point(source) + stored.offset(source)
    x = tosa.cast(x, FLOAT32) if x.dtype == INT8 else x
    x = tosa.sub(x, zero_points) if zero_points.any() else x
    return tosa.mul(tosa.cast(x, FLOAT32), rescaling.scale(source))


@maps(ops.Add, ops.Sub, ops.Mul, ops.SquaredDifference, operands="quantized")
def arithmetic(op: ops.Arithmetic, node: Node, *inputs: Tensor) -> Tensor:
    assert op.rescale
    aligned = [tosa.expand_rank(x, node.output.type.rank) for x in inputs]
    terms = [centred(x, operand, op.left_shift) for x, operand in zip(aligned, node.inputs, strict=True)]
    if op.input_rescales:
        terms = list(map(rescaled, terms, op.input_rescales))
    return stored.clamp(requantized(COMBINE[type(op)](*terms), op.rescale, node.output), op.clamp, node.output)


@maps(ops.Div, operands="quantized")
def tabulated_pair(op: ops.Div, node: Node, lhs: Tensor, rhs: Tensor) -> Tensor:
    """A table of the result for all 65,536 pairs."""
    _require_bytes(lhs, rhs)
    values = (_BYTES - stored.offset(node.inputs[0])).astype(node.inputs[0].dtype)
    square = Operand(0, "", node.output.type.with_shape((256, 256)))
    (table,) = semantics.evaluate(Node(op, node.inputs, (square,)), [values[:, None], values], for_table=True)
    row, column = (tosa.add(tosa.cast(x, INT32), 128) for x in (lhs, rhs))
    return _looked_up(table, tosa.add(tosa.mul(row, 256), column))


@maps(ops.Maximum, ops.Minimum, operands="quantized")
def extreme(op: ops.Binary, node: Node, lhs: Tensor, rhs: Tensor) -> Tensor:
    return tosa.cast(COMBINE[type(op)](tosa.cast(lhs, INT32), tosa.cast(rhs, INT32)), lhs.dtype)


@maps(ops.PRelu, operands="quantized")
def prelu(op: ops.PRelu, node: Node, *inputs: Tensor) -> Tensor:
    x, alpha = map(centred, inputs, node.inputs)
    above, below = prelu_rescales(node)
    sides = requantized(x, above, node.output), requantized(tosa.mul(x, alpha), below, node.output)
    return tosa.select(tosa.at_least(x, 0), *sides)


@maps(*COMPARE, operands="quantized")
def compare(op: ops.Comparison, node: Node, *inputs: Tensor) -> Tensor:
    lhs, rhs = (
        rescaled(centred(x, operand, COMPARISON_SHIFT), rescaling.rescale_of(rescaling.scale(operand)))
        for x, operand in zip(inputs, node.inputs, strict=True)
    )
    return COMPARE[type(op)](lhs, rhs)


@maps(ops.Summation, operands="quantized")
def summation(op: ops.Summation, node: Node, x: Tensor) -> Tensor:
    assert op.rescale
    total = tosa.reduce("REDUCE_SUM", centred(x, node.inputs[0]), op.axes)
    return tosa.reshape(requantized(total, op.rescale, node.output), node.output.shape)


@maps(ops.ReduceProd, operands="quantized")
def product(op: ops.ReduceProd, node: Node, x: Tensor) -> Tensor:
    """One rounding multiplication a factor. The multiplier has 16 bits, so it can join the factor first."""
    extents = [x.shape[axis] if axis in op.axes else 1 for axis in range(x.rank)]
    tosa.require(math.prod(extents) <= _LONGEST_PRODUCT, f"it multiplies more than {_LONGEST_PRODUCT} quantised values")
    scales = [float(rescaling.scale(operand)) for operand in (node.inputs[0], node.output)]
    share = rescaling.for_wide_totals(rescaling.rescale_of(scales[0] / scales[1] ** (1 / math.prod(extents))))
    multiplier, shift = share.multipliers[0] >> 16, 15 - share.shifts[0]
    tosa.require(0 < shift < 64, "its scale is outside the range of TOSA's MUL")
    values, one = centred(x, node.inputs[0]), tuple(n // extent for n, extent in zip(x.shape, extents, strict=True))
    result, *factors = (tosa.cut(values, starts, one) for starts in itertools.product(*map(range, extents)))
    for factor in factors:
        result = tosa.mul(result, tosa.mul(factor, multiplier), shift)
    result = requantized(tosa.mul(result, multiplier, shift), rescaling.rescale_of(1), node.output)
    return tosa.reshape(result, node.output.shape)
