"""Convolutions and matrix products."""

import math
import struct
from dataclasses import replace

import numpy as np

from neurun_py.frontends.tflite import scaling
from neurun_py.frontends.tflite.importer import Site
from neurun_py.frontends.tflite.operators.blocks import block_product, block_weights
from neurun_py.frontends.tflite.operators.hybrid import apart, hybrid_product, is_hybrid, levels_of
from neurun_py.frontends.tflite.operators.table import as_signed, converts
from neurun_py.frontends.tflite.operators.windows import (
    is_same_padded,
    padding,
    require_image,
    stride_of,
    without_places,
)
from neurun_py.frontends.unsupported import Unsupported
from neurun_py.ir import Operand, Shape, ops
from neurun_py.ir.ops import require
from neurun_py.ir.symbolic import equal
from neurun_py.ir.tensor import INT32, INT64


def _weights(site: Site, position: int, x: Operand) -> Operand:
    weights = site.input(position)
    if x.dtype.kind == "f" and weights.dtype.kind == "f" and weights.dtype != x.dtype:
        return site.add(ops.Cast(dtype=x.dtype), weights, implied=True)
    return as_signed(site, weights) if x.dtype.kind == "f" else weights


def bias_of(site: Site, position: int, x: Operand, channels: int) -> Operand:
    if not site.has_input(position):
        require(channels <= 1 << 28, "it has too many channels")
        dtype = x.dtype if x.dtype.kind == "f" else INT32 if x.dtype.itemsize == 1 else INT64
        return site.constant(np.zeros(channels, dtype))
    bias = site.input(position)
    _ = site.input_tensor(position).quantization  # unused, but an impossible one marks a damaged file
    if x.dtype.kind == bias.dtype.kind == "f" and bias.dtype != x.dtype:
        bias = site.add(ops.Cast(dtype=x.dtype), bias, implied=True)
    return site.reshape(bias, (bias.type.size,))


@converts("CONV_2D", "DEPTHWISE_CONV_2D")
def convolution(site: Site) -> Operand:
    x = site.input()
    weights = _weights(site, 1, x)
    require_image(x)
    require(weights.type.rank == 4 and weights.type.size, "its weights are not 4-D, or are empty")
    stride, dilation = stride_of(site), (site.option("dilationHFactor", 1), site.option("dilationWFactor", 1))
    op: ops.Convolution
    op = ops.Conv2D(groups=x.shape[3] // weights.shape[3]) if site.operator.kind == "CONV_2D" else ops.DepthwiseConv2D()
    if empty := without_places(site, x, weights.shape[op.channel_axis], weights.shape[1:3], stride, dilation):
        return empty
    op = replace(
        op,
        stride=stride,
        dilation=dilation,
        padding=padding(is_same_padded(site), x.shape[1:3], weights.shape[1:3], stride, dilation),
        clamp=scaling.fused_clamp(site),
        rescale=scaling.convolution_rescale(site, x, weights),
    )
    # LiteRT takes a zero point for the input unless the convolution is the plainest kind.
    has_one_scale = weights.quantization and len(set(weights.quantization.scales)) == 1
    is_plain = has_one_scale and isinstance(op, ops.Conv2D) and op.groups == 1
    bias = bias_of(site, 2, x, weights.shape[op.channel_axis])
    return _product(site, op, x, weights, bias, "symmetric" if is_plain else "asymmetric")


def _product(site: Site, op: ops.Op, x: Operand, weights: Operand, bias: Operand, levels: ops.Levels) -> Operand:
    if not is_hybrid(x, weights, getattr(op, "channel_axis", 0)) or site.output_tensor().type.dtype != x.dtype:
        return site.result(op, x, weights, bias)
    op.result_types([x.type, weights.type, bias.type])  # a fault is named in the file's own terms
    return hybrid_product(site, op, x, *apart(site, weights), bias, levels)


@converts("TRANSPOSE_CONV")
def transpose_convolution(site: Site) -> Operand:
    x = site.input(2)
    size = site.sizes(0, 4)[1:3]
    return _transposed(site, x, _weights(site, 1, x), 3, is_same_padded(site), stride_of(site), size)


@converts("custom Convolution2DTransposeBias")
def mediapipe_transpose_convolution(site: Site) -> Operand:
    """Its options are a C struct: the padding (1 is SAME, 2 is VALID), and the strides across and down."""
    require(len(site.operator.custom_options) >= 12, "its options are cut short")
    mode, across, down = struct.unpack_from("<3i", site.operator.custom_options)
    require(mode in (1, 2), f"its padding {mode} is neither SAME nor VALID")
    x = site.input()
    weights, stated, declared = _weights(site, 1, x), site.input_tensor(0).shape, site.output_tensor().shape
    if x.type.rank == len(declared) == len(stated) == 4 and all(map(equal, x.shape[1:3], stated[1:3])):
        size = declared[1:3]
    else:
        axes = zip(x.shape[1:3], weights.shape[1:3], (down, across), strict=False)
        size = tuple(n * step if mode == 1 else (n - 1) * step + window for n, window, step in axes)
    return _transposed(site, x, weights, 2, mode == 1, (down, across), size)


def _transposed(
    site: Site, x: Operand, weights: Operand, bias: int, same: bool, stride: ops.Pair, size: Shape
) -> Operand:
    """It starts where the convolution from `size` to the input would, and is cut or extended to `size`."""
    require_image(x)
    require(weights.type.rank == 4, "its weights are not 4-D")
    top, _, left, _ = padding(same, size, weights.shape[1:3], stride)
    height, width = ((x.shape[1 + axis] - 1) * stride[axis] + weights.shape[1 + axis] for axis in (0, 1))
    op = ops.TransposeConv2D(
        stride=stride,
        padding=(top, height - top - size[0], left, width - left - size[1]),
        clamp=scaling.fused_clamp(site),
        rescale=scaling.convolution_rescale(site, x, weights),
    )
    return _product(site, op, x, weights, bias_of(site, bias, x, weights.shape[0]), "asymmetric")


@converts("FULLY_CONNECTED")
def fully_connected(site: Site) -> Operand:
    if site.option("weightsFormat"):
        raise Unsupported("FULLY_CONNECTED with shuffled weights")
    x = site.input()
    blocks, weights = block_weights(site), _weights(site, 1, x)
    require(weights.type.rank == 2 and weights.shape[1], "its weights are not a matrix")
    channels, depth = weights.shape
    if not site.option("keepNumDims"):
        require(x.type.size % depth == 0, f"its input {x.type} does not divide into rows of {depth}")
        x = site.reshape(x, (x.type.size // depth, depth))
    if blocks:
        return block_product(site, x, blocks, bias_of(site, 2, x, channels))
    op = ops.FullyConnected(clamp=scaling.fused_clamp(site), rescale=scaling.fully_connected_rescale(site, x, weights))
    return _product(site, op, x, weights, bias_of(site, 2, x, channels), levels_of(site))


@converts("BATCH_MATMUL")
def batch_matmul(site: Site) -> Operand:
    lhs = site.input()
    rhs = _weights(site, 1, lhs)
    op = ops.BatchMatMul(
        transpose_lhs=bool(site.option("adjointLhs")),
        transpose_rhs=bool(site.option("adjointRhs")),
        rescale=scaling.matmul_rescale(lhs, rhs, site.output_tensor().type),
    )
    fits = min(lhs.type.rank, rhs.type.rank) >= 2 and site.output_tensor().type.dtype == lhs.dtype
    if not fits or not is_hybrid(lhs, rhs, rhs.type.rank - 1 - op.transpose_rhs):
        return site.result(op, lhs, rhs)
    (result,), emitter = op.result_types([lhs.type, rhs.type]), site.emitter
    stored, scales = apart(site, rhs)
    if op.transpose_lhs:
        lhs = emitter.transpose(lhs, (*range(lhs.type.rank - 2), lhs.type.rank - 1, lhs.type.rank - 2))
    if math.prod(rhs.shape[:-2]) != 1:
        return hybrid_product(site, replace(op, transpose_lhs=False), lhs, stored, scales, None, levels_of(site))
    matrix = emitter.transpose(site.reshape(stored, rhs.shape[-2:]), (0, 1) if op.transpose_rhs else (1, 0))
    y = hybrid_product(site, ops.FullyConnected(), lhs, matrix, scales, None, levels_of(site))
    return site.reshape(y, result.shape)
