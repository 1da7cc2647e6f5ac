"""Max, average and L2 pooling."""

import math

from neurun_py.ir import Node, ops
from neurun_py.ir.tensor import FLOAT32
from neurun_py.tosa import operators as tosa
from neurun_py.tosa.graph import Tensor
from neurun_py.tosa.mapping import stored
from neurun_py.tosa.mapping.table import maps
from neurun_py.tosa.mapping.unary import square_root
from neurun_py.tosa.mapping.windows import fitted, padded


def _pooled(operator: str, op: ops.Pooling, x: Tensor, padding: tuple[int, ...], *zero_points: Tensor) -> Tensor:
    tosa.require(op.dilation == (1, 1), "TOSA's pooling has no dilation")
    x, padding, size = fitted(x, op.window, op.stride, op.dilation, padding)
    tosa.require(_inside_window(op, padding), "TOSA's pooling takes no padding as wide as its window")
    total = "FP32" if x.dtype == FLOAT32 else "INT32"
    shape = (x.shape[0], *size, x.shape[3])
    return tosa.emit(
        operator, [x, *zero_points], shape, kernel=op.window, stride=op.stride, pad=padding, acc_type=total
    )


def _inside_window(op: ops.Pooling, padding: tuple[int, ...]) -> bool:
    return all(side < op.window[index // 2] for index, side in enumerate(padding))


def _averaged(op: ops.Pooling, x: Tensor, origin: int = 0, filling: int = 0) -> Tensor:
    """Integer ties round away from `origin`. TOSA never counts its own padding, so what counts is padded first."""
    counted = getattr(op, "counted_padding", ops.NO_PADDING)
    rest = tuple(whole - part for whole, part in zip(op.padding, counted, strict=True))
    return _pooled("AVG_POOL2D", op, padded(x, counted, filling), rest, *[tosa.constant([origin], x.dtype)] * 2)


@maps(ops.MaxPool2D, operands="any")
def max_pool(op: ops.MaxPool2D, node: Node, x: Tensor) -> Tensor:
    padding = op.padding
    if not _inside_window(op, padding):
        x, padding = padded(x, padding, -math.inf if x.dtype == FLOAT32 else -128), ops.NO_PADDING
    return stored.clamp(_pooled("MAX_POOL2D", op, x, padding), op.clamp, node.output)


@maps(ops.AveragePool2D)
def average_pool(op: ops.AveragePool2D, node: Node, x: Tensor) -> Tensor:
    stored.require_computable(node)
    return tosa.clamp(_averaged(op, x), *op.clamp)


@maps(ops.AveragePool2D, operands="quantized")
def quantized_average_pool(op: ops.AveragePool2D, node: Node, x: Tensor) -> Tensor:
    mean = _averaged(op, x, stored.offset(node.output), stored.zero_point(node.inputs[0]))
    return stored.clamp(mean, op.clamp, node.output)


@maps(ops.L2Pool2D)
def l2_pool(op: ops.L2Pool2D, node: Node, x: Tensor) -> Tensor:
    stored.require_computable(node)
    return tosa.clamp(square_root(_averaged(op, tosa.mul(x, x))), *op.clamp)
