"""Matrix products. Constant weights make a FullyConnected, whose kernels pack them at load."""

import math

from neurun_py.frontends.onnx.builder import Builder
from neurun_py.frontends.onnx.converters.narrow import narrow_product
from neurun_py.frontends.onnx.converters.products import Integers, product
from neurun_py.frontends.onnx.converters.registry import converts
from neurun_py.ir import Operand, ops
from neurun_py.ir.ops import require


@converts("MatMul")
def matmul(node: Builder, a: Operand, b: Operand) -> Operand:
    return narrow_product(node, a, b, 0) or multiply(node, a, b)


def multiply(node: Builder, a: Operand, b: Operand, integers: Integers | None = None) -> Operand:
    """numpy's matmul."""
    require(a.shape and b.shape, "it does not take scalars")
    rows, columns = a.shape[-2:-1], b.shape[-1:] if len(b.shape) > 1 else ()
    shape = (*ops.broadcast(a.shape[:-2], b.shape[:-2]), *rows, *columns)
    lhs = a if rows else node.reshape(a, (1, *a.shape))
    rhs = b if columns else node.reshape(b, (*b.shape, 1))
    if b.constant and math.prod(b.shape[:-2]) == 1:
        weights = node.transpose(node.reshape(rhs, rhs.shape[-2:]), (1, 0))
        return node.reshape(product(node, ops.FullyConnected(), lhs, weights, None, integers), shape)
    return node.reshape(product(node, ops.BatchMatMul(), lhs, rhs, None, integers), shape)


def swapped(node: Builder, x: Operand, wanted: bool) -> Operand:
    """`x` with its last two axes swapped, if that is wanted."""
    rank = len(x.shape)
    return node.transpose(x, (*range(rank - 2), rank - 1, rank - 2)) if wanted and rank > 1 else x


def _scaled(node: Builder, x: Operand, factor: float) -> Operand:
    if factor == 1:
        return x
    return node.cast(node.emit(ops.Mul(), node.floating(x), factor), x.dtype)


@converts("Gemm")
def gemm(node: Builder, a: Operand, b: Operand, c: Operand | None = None) -> Operand:
    require(len(b.shape) == 2, "its second input is not 2-D")
    a, alpha = swapped(node, a, node["transA"]), node["alpha"]
    c = _scaled(node, c, node["beta"]) if c and node["beta"] else None
    if narrow := narrow_product(node, a, b, 1 if node["transB"] else 0):
        result = _scaled(node, narrow, alpha)
    elif b.constant and b.dtype.kind == "f":
        weights, bias = _scaled(node, swapped(node, b, not node["transB"]), alpha), None
        channels = weights.shape[0]
        if c and c.constant and c.shape in ((channels,), (1, channels), (1,), ()):
            bias, c = node.expand(node.reshape(c, (c.type.size,)), (channels,)), None
        result = product(node, ops.FullyConnected(), a, weights, bias, None)
    else:
        result = _scaled(node, multiply(node, a, swapped(node, b, node["transB"])), alpha)
    if c is None:
        return result
    require(ops.broadcast(result.shape, c.shape) == result.shape, "its third input does not broadcast to its output")
    return node.emit(ops.Add(), result, c)


@converts("com.microsoft.FusedMatMul")
def fused_matmul(node: Builder, a: Operand, b: Operand) -> Operand:
    def turned(x: Operand, batch: str, last: str) -> Operand:
        if node.get(batch):
            rank = len(x.shape)
            require(len(a.shape) == len(b.shape) >= 3, "it transposes a batch, but its ranks differ or are below 3")
            x = node.transpose(x, (*range(1, rank - 1), 0, rank - 1))
        return swapped(node, x, node.get(last))

    result = multiply(node, turned(a, "transBatchA", "transA"), turned(b, "transBatchB", "transB"))
    return _scaled(node, result, node.get("alpha", 1))
