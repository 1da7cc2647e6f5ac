"""A fully connected layer, which is also what a 1x1 convolution over NHWC is."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from neurun_py.contract import CompiledStep, buffer
from neurun_py.ir import Node, ops
from neurun_py.ir.symbolic import is_open
from neurun_py.kernels.epilogue import build_epilogue, channel_epilogue_nodes
from neurun_py.kernels.matmul.bfloat import uses_pairs
from neurun_py.kernels.matmul.cross_sums import build_crossed, share_of_time
from neurun_py.kernels.matmul.packing import LEAST_NARROWED, Packer, needs_float_layer
from neurun_py.kernels.matmul.planning import Gemm, Layer, at_precision
from neurun_py.kernels.matmul.product import FittedPointwise, Pointwise, describe_tile
from neurun_py.kernels.matmul.rounding import is_rounded
from neurun_py.kernels.matmul.skipping import is_rectified
from neurun_py.kernels.rule import Context, Rule
from neurun_py.simd import Kernel

# Weights in 16 bits pay where reading them is the product's time: where they are many, and the rows are or may be few.
MOST_NARROWED_ROWS = 32


def pointwise_gemm(node: Node) -> Gemm:
    channels, depth = node.inputs[1].shape[0], node.inputs[1].shape[-1]
    return Gemm(node.output.type.size // channels, channels, depth)


def _layer(node: Node) -> Layer:
    (x, weights, bias), rows = node.inputs, pointwise_gemm(node).pixels
    is_large = isinstance(node.op, ops.FullyConnected) and weights.type.size >= LEAST_NARROWED
    may_narrow = is_large and (is_open(rows) or rows <= MOST_NARROWED_ROWS)
    return Layer(weights, bias, may_narrow=may_narrow, rectified=is_rectified(x))


def packed_weights(node: Node, context: Context) -> np.ndarray | None:
    """The constant float weights that the node's step reads, as [1, panels, depth, columns], unless it rounds them."""
    if needs_float_layer(node) or uses_pairs(node) or is_rounded(node):
        return None
    return _layer(node).panels(pointwise_gemm(node), Packer(context))


def build_pointwise(nodes: Sequence[Node], context: Context) -> CompiledStep:
    node, packer = nodes[0], Packer(context)
    x, gemm, layer = at_precision(node, pointwise_gemm(node), _layer(node), packer)
    epilogue, result = build_epilogue(nodes, -1, context.weights)
    product = layer.product(gemm, epilogue, packer, gemm.rows(gemm.pixels))
    parts, division = gemm.division(context)
    shared: dict[str, Any] = {"parts": parts, "division": division, "x": x, "y": buffer(result)}
    kernel: Kernel = Pointwise(product=product, **shared)
    is_large = isinstance(node.op, ops.FullyConnected) and node.inputs[1].type.size >= LEAST_NARROWED
    if is_large and is_open(gemm.pixels) and product.rows > 4:
        product = replace(product, fetches="part") if product.fetches == "weights" else product
        shorter = replace(product, rows=product.rows - 1)
        kernel = FittedPointwise(taller=product, shorter=shorter, rows=product.rows, block=product.block, **shared)
    return CompiledStep([*packer.kernels, kernel], method=f"product, {describe_tile(product)}")


def _build(nodes: Sequence[Node], context: Context) -> CompiledStep:
    return build_crossed(nodes, _layer(nodes[0]), context) or build_pointwise(nodes, context)


RULE = Rule(
    operations=(ops.FullyConnected,),
    refusal=needs_float_layer,
    cost=lambda node, options: pointwise_gemm(node).seconds * share_of_time(node, options),
    extend=channel_epilogue_nodes,
    build=_build,
    priority=2,
)
