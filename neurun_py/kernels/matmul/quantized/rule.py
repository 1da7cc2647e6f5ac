"""FullyConnected and BatchMatMul on 8-bit operands."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from neurun_py.contract import CompiledStep
from neurun_py.ir import Node, Shape, ops
from neurun_py.ir.symbolic import smaller
from neurun_py.kernels.matmul.quantized.dense import dense_kernels, dense_seconds
from neurun_py.kernels.matmul.quantized.product import QuantizedProduct, product_refusal, with_epilogue
from neurun_py.kernels.quantized.encoding import bytes_of
from neurun_py.kernels.quantized.epilogue import byte_epilogue_nodes
from neurun_py.kernels.rule import Context, Rule
from neurun_py.kernels.transpose import transpose_kernel
from neurun_py.simd import Kernel, Pointer, computed_table, scratch


def _is_transposed(node: Node) -> bool:
    """Whether the weights are [depth, channels]."""
    return isinstance(node.op, ops.BatchMatMul) and not node.op.transpose_rhs


def matrix_product(node: Node) -> QuantizedProduct:
    """The node as a 1x1 convolution over one image, with a pixel for each row."""
    op, (x, weights, *bias) = node.op, node.inputs
    assert isinstance(op, ops.FullyConnected | ops.BatchMatMul)
    is_transposed = _is_transposed(node)
    channels, depth = weights.shape[-2:][:: -1 if is_transposed else 1]
    rows = node.output.type.size // channels
    return QuantizedProduct(
        x=x,
        weights=weights,
        bias=bias[0] if bias else None,
        y=node.output,
        rescale=op.rescale,
        clamp=getattr(op, "clamp", ops.NO_CLAMP),
        arrange=lambda data: (data.swapaxes(-1, -2) if is_transposed else data).reshape(channels, 1, 1, depth),
        recipe=("matrix", is_transposed),
        channel_step=1 if is_transposed else depth,
        depth=depth,
        channels=channels,
        image=(rows, 1),
        size=(rows, 1),
        has_cold_weights=weights.constant is not None,
    )


def _refusal(node: Node) -> str | None:
    weights = node.inputs[1]
    channel_axis = weights.type.rank - (1 if _is_transposed(node) else 2)
    refusal = product_refusal(node)
    if not refusal and weights.quantization and weights.quantization.axis not in (None, channel_axis):
        return "it needs weights that are quantised per tensor or per output channel"
    return refusal


def _matrix_numbers(own: Shape, result: Shape) -> Pointer:
    """Which of a side's matrices each matrix of the result takes."""

    def number(*arguments: Any) -> Any:
        *indices, extents = arguments
        total = 0
        for index, extent in zip(indices[len(indices) - len(extents) :], extents, strict=True):
            total = total * extent + smaller(index, extent - 1)
        return total

    return computed_table(number, result, np.int64, own)


def matrix_count(node: Node) -> int:
    """Of the right-hand side."""
    return math.prod(node.inputs[1].shape[:-2])


def by_matrices(product: QuantizedProduct, node: Node) -> QuantizedProduct:
    """With an image for each matrix of the result, where the right-hand side has several."""
    if matrix_count(node) > 1:
        image = (node.output.shape[-2], 1)
        return replace(product, batch=math.prod(node.output.shape[:-2]), image=image, size=image)
    return product


def matrix_pairs(node: Node) -> list[Any] | None:
    """For each side, the matrix that each image of `by_matrices` takes."""
    if matrix_count(node) > 1:
        return [_matrix_numbers(side.shape[:-2], node.output.shape[:-2]) for side in node.inputs]
    return None


def _build(nodes: Sequence[Node], context: Context) -> CompiledStep:
    node = nodes[0]
    product = by_matrices(with_epilogue(matrix_product(node), nodes[1:], context), node)
    kernels: list[Kernel] = []
    if getattr(node.op, "transpose_lhs", False):
        *outer, depth, rows = product.x.shape
        x, source = scratch(product.x.type.size, np.uint8), bytes_of(product.x, context.weights)
        kernels.append(transpose_kernel(source, x, (math.prod(outer), depth, rows), (0, 2, 1), context))
        product = replace(product, source=x)
    return CompiledStep([*kernels, *dense_kernels(product, context, matrix_pairs(node))])


RULE = Rule(
    operations=(ops.FullyConnected, ops.BatchMatMul),
    build=_build,
    refusal=_refusal,
    cost=lambda node, options: dense_seconds(matrix_product(node)),
    extend=byte_epilogue_nodes,
    priority=2,
)
