"""Convolutions and transposed ones, in one to three dimensions."""

import math
from dataclasses import replace

from neurun_py.frontends.onnx.builder import Builder
from neurun_py.frontends.onnx.converters import windows
from neurun_py.frontends.onnx.converters.products import Integers, product
from neurun_py.frontends.onnx.converters.registry import converts
from neurun_py.frontends.windows import Axis, convolve_volume, geometry, transpose_convolve_volume
from neurun_py.ir import Operand, ops
from neurun_py.ir.ops import InvalidOperation, require
from neurun_py.ir.symbolic import equal, larger, smaller


def check_weights(node: Builder, x: Operand, weights: Operand) -> None:
    if len(weights.shape) != len(x.shape) or len(x.shape) < 3:
        raise InvalidOperation(f"its weights {weights.type} do not fit its input {x.type}")
    require(node.get("kernel_shape") in (None, (), weights.shape[2:]), "kernel_shape is not that of its weights")


@converts("Conv")
def conv(node: Builder, x: Operand, weights: Operand, bias: Operand | None = None) -> Operand:
    if len(x.shape) != 5:
        return convolve(node, x, weights, bias)
    check_weights(node, x, weights)
    axes = windows.sliding_axes(node, x.shape[2:], weights.shape[2:])
    volume, kernel = windows.channels_last(node, x), windows.channels_last(node, weights)
    bias = bias or node.full(kernel.shape[:1], 0, x.dtype)
    return windows.channels_first(node, convolve_volume(node, volume, kernel, bias, axes, node["group"]))


def convolve(
    node: Builder, x: Operand, weights: Operand, bias: Operand | None, integers: Integers | None = None
) -> Operand:
    image, groups = windows.to_image(node, x), node["group"]
    check_weights(node, x, weights)
    sliding = geometry(windows.sliding_axes(node, x.shape[2:], weights.shape[2:]))
    kernel = windows.to_image(node, weights)
    op: ops.Convolution = ops.Conv2D(groups=groups, **sliding)
    if groups > 1 and equal(groups, x.shape[1]) and weights.shape[1] == 1:
        op, kernel = ops.DepthwiseConv2D(**sliding), node.transpose(kernel, (3, 1, 2, 0))
    return windows.from_image(node, product(node, op, image, kernel, bias, integers), len(x.shape))


@converts("ConvTranspose")
def conv_transpose(node: Builder, x: Operand, weights: Operand, bias: Operand | None = None) -> Operand:
    check_weights(node, x, weights)
    (depth, share, *window), groups = weights.shape, node["group"]
    require(groups > 0 and depth % groups == 0, "its groups do not divide its channels")
    kernel = node.transpose(node.reshape(weights, (groups, depth // groups, share, math.prod(window))), (0, 2, 3, 1))
    axes = _cropped_axes(node, x, weights)
    if len(x.shape) == 5:
        kernel = node.reshape(kernel, (groups * share, *window, depth // groups))
        volume, bias = windows.channels_last(node, x), bias or node.full(kernel.shape[:1], 0, x.dtype)
        return windows.channels_first(node, transpose_convolve_volume(node, volume, kernel, bias, axes, groups))
    image, op = windows.to_image(node, x), ops.TransposeConv2D(groups=groups, **geometry(axes))
    kernel = node.reshape(kernel, (groups * share, *(1, *window)[-2:], depth // groups))
    return windows.from_image(node, product(node, op, image, kernel, bias, None), len(x.shape))


def _cropped_axes(node: Builder, x: Operand, weights: Operand) -> list[Axis]:
    """A transposed convolution's padding crops its full result, and `output_padding` gives some of that back."""
    axes = windows.declared_axes(node, weights.shape[2:])
    extras = windows.axis_values(node, "output_padding", len(axes), 0)
    wanted = node.get("output_shape")
    for index, (axis, extent, extra) in enumerate(zip(axes, x.shape[2:], extras, strict=True)):
        if wanted or windows.pads_to_same(node):
            size = wanted[index - len(axes)] if wanted else extent * axis.stride
            surplus = (extent - 1) * axis.stride + axis.span + extra - size
            axis = windows.shared_out(axis, larger(surplus, 0), node["auto_pad"] == "SAME_UPPER")
            extra -= smaller(surplus, 0) if wanted else 0
        axes[index] = replace(axis, after=axis.after - extra)
    return axes
