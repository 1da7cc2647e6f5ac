"""Convolutions and matrix products, in float32 and 8 bits."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from neurun_py.ir import Node, Operand, ops
from neurun_py.ir.tensor import FLOAT32, INT32
from neurun_py.tosa import operators as tosa
from neurun_py.tosa import schema
from neurun_py.tosa.graph import Tensor
from neurun_py.tosa.mapping import stored
from neurun_py.tosa.mapping.rescale import requantized
from neurun_py.tosa.mapping.table import maps
from neurun_py.tosa.mapping.windows import fitted, require_level

ZeroPoints = list[Tensor]  # of the input and of the weights


def _total_type(x: Tensor) -> np.dtype:
    return FLOAT32 if x.dtype == FLOAT32 else INT32


def _slide(operator: str, op: ops.Convolution, window: tuple[int, ...], x: Tensor, *rest: Tensor) -> Tensor:
    x, padding, size = fitted(x, window, op.stride, op.dilation, op.padding)
    dtype, shape = _total_type(x), (x.shape[0], *size, rest[1].size)
    attributes = {"pad": padding, "stride": op.stride, "dilation": op.dilation}
    return tosa.emit(operator, [x, *rest], shape, dtype, **attributes, acc_type=schema.DTYPE_NAMES[dtype])


def _conv2d(op: ops.Convolution, x: Tensor, weights: Tensor, bias: Tensor, zero_points: ZeroPoints) -> Tensor:
    return _slide("CONV2D", op, weights.shape[1:3], x, weights, bias, *zero_points)


def _depthwise(op: ops.Convolution, x: Tensor, weights: Tensor, bias: Tensor, zero_points: ZeroPoints) -> Tensor:
    window, depth = weights.shape[1:3], x.shape[3]
    weights = tosa.reshape(weights, (*window, depth, weights.shape[3] // depth))
    return _slide("DEPTHWISE_CONV2D", op, window, x, weights, bias, *zero_points)


def _dilated(weights: Tensor, dilation: ops.Pair, zero: Tensor) -> Tensor:
    """The same taps, with zeros between them."""
    if dilation == (1, 1):
        return weights
    channels, height, width, depth = weights.shape
    shape = (channels, (height - 1) * dilation[0] + 1, (width - 1) * dilation[1] + 1, depth)
    require_level(*shape[1:3])
    tosa.checked(Tensor(shape, weights.dtype))
    if weights.data is None or zero.data is None:
        raise tosa.NoMapping("TOSA's TRANSPOSE_CONV2D has no dilation, and its weights are not constant")
    spread = np.full(shape, zero.data[0])
    spread[:, :: dilation[0], :: dilation[1]] = weights.data
    return tosa.constant(spread)


def _transposed(op: ops.Convolution, x: Tensor, weights: Tensor, bias: Tensor, zero_points: ZeroPoints) -> Tensor:
    size = op.output_size((x.shape[1], x.shape[2]), (weights.shape[1], weights.shape[2]))
    weights = _dilated(weights, op.dilation, zero_points[1])
    # TOSA crops less than a window from each side. A slice takes the rest.
    added = [max(-side, 1 - weights.shape[1 + index // 2]) for index, side in enumerate(op.padding)]
    rest = [side + more for side, more in zip(op.padding, added, strict=True)]
    require_level(*weights.shape[1:3], *op.stride, *added)
    dtype, batch, channels = _total_type(x), x.shape[0], weights.shape[0]
    whole = tosa.emit(
        "TRANSPOSE_CONV2D",
        [x, weights, bias, *zero_points],
        (batch, size[0] + sum(rest[:2]), size[1] + sum(rest[2:]), channels),
        dtype,
        out_pad=tuple(added),
        stride=op.stride,
        acc_type=schema.DTYPE_NAMES[dtype],
    )
    return tosa.cut(whole, (0, rest[0], rest[2], 0), (batch, *size, channels))


_CONVOLUTIONS: dict[type[ops.Op], Callable[..., Tensor]] = {
    ops.Conv2D: _conv2d,
    ops.DepthwiseConv2D: _depthwise,
    ops.TransposeConv2D: _transposed,
}


def _real(weights: Operand) -> Tensor:
    """A hybrid model's weights as floats."""
    quantization = weights.quantization
    assert quantization
    tosa.require(weights.constant, "its input is float, and its quantised weights are not constant")
    along = [-1 if axis == quantization.axis else 1 for axis in range(weights.type.rank)]
    steps = weights.data.astype(FLOAT32) - np.reshape(quantization.zero_points, along).astype(FLOAT32)
    return tosa.constant(steps * np.reshape(quantization.scales, along).astype(FLOAT32))


def _factors(node: Node, x: Tensor, weights: Tensor) -> tuple[Tensor, ZeroPoints]:
    if x.dtype == FLOAT32:
        return weights if weights.dtype == FLOAT32 else _real(node.inputs[1]), [tosa.constant([0], FLOAT32)] * 2
    tosa.require(weights.dtype == x.dtype, f"TOSA does not multiply {x.dtype} by {weights.dtype}")
    return weights, [stored.zero_point_tensor(operand) for operand in node.inputs[:2]]


def _finished(total: Tensor, op: Any, output: Operand, shape: tuple[int, ...]) -> Tensor:
    result = requantized(total, op.rescale, output) if op.rescale else total
    return stored.clamp(tosa.reshape(result, shape), getattr(op, "clamp", ops.NO_CLAMP), output)


@maps(*_CONVOLUTIONS, operands="any")
def convolution(op: ops.Convolution, node: Node, x: Tensor, weights: Tensor, bias: Tensor) -> Tensor:
    weights, zero_points = _factors(node, x, weights)
    groups = getattr(op, "groups", 1)

    def share(tensor: Tensor, axis: int, group: int) -> Tensor:
        size = tensor.shape[axis] // groups
        return tosa.cut_axis(tensor, axis, group * size, size)

    write = _CONVOLUTIONS[type(op)]
    parts = [write(op, share(x, 3, g), share(weights, 0, g), share(bias, 0, g), zero_points) for g in range(groups)]
    total = tosa.concat(parts, 3)
    return _finished(total, op, node.output, total.shape)


@maps(ops.FullyConnected, operands="any")
def fully_connected(op: ops.FullyConnected, node: Node, x: Tensor, weights: Tensor, bias: Tensor) -> Tensor:
    """A convolution of images that have one pixel."""
    weights, zero_points = _factors(node, x, weights)
    channels, depth = weights.shape
    pixels = tosa.reshape(x, (x.size // depth, 1, 1, depth))
    total = _conv2d(ops.Conv2D(), pixels, tosa.reshape(weights, (channels, 1, 1, depth)), bias, zero_points)
    return _finished(total, op, node.output, node.output.shape)


@maps(ops.BatchMatMul, operands="any")
def batch_matmul(op: ops.BatchMatMul, node: Node, lhs: Tensor, rhs: Tensor) -> Tensor:
    rhs, zero_points = _factors(node, lhs, rhs)
    batch, columns = node.output.shape[:-2], node.output.shape[-1]

    def matrices(x: Tensor, transposed: bool) -> Tensor:
        return tosa.transpose(x, (*range(x.rank - 2), x.rank - 1, x.rank - 2)) if transposed else x

    lhs, rhs = matrices(lhs, op.transpose_lhs), matrices(rhs, op.transpose_rhs)
    depth = lhs.shape[-1]
    if rhs.size == depth * columns:
        count = 1  # one matrix serves the whole batch, whose rows then join
    else:
        count = math.prod(batch)
        lhs, rhs = (tosa.broadcast_to(x, (*batch, *x.shape[-2:])) for x in (lhs, rhs))
    rows = lhs.size // (count * depth)
    factors = [tosa.reshape(lhs, (count, rows, depth)), tosa.reshape(rhs, (count, depth, columns))]
    total = tosa.emit("MATMUL", [*factors, *zero_points], (count, rows, columns), _total_type(lhs))
    return _finished(total, op, node.output, node.output.shape)
