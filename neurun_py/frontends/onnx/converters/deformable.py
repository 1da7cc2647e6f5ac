"""DeformConv: the samples under each window side by side, and then an ordinary convolution of those."""

import math

import numpy as np

from neurun_py.frontends.onnx.builder import Builder
from neurun_py.frontends.onnx.converters import windows
from neurun_py.frontends.onnx.converters.convolution import check_weights
from neurun_py.frontends.onnx.converters.interpolation import LINEAR, sample, taps_around
from neurun_py.frontends.onnx.converters.products import product
from neurun_py.frontends.onnx.converters.registry import converts
from neurun_py.ir import Operand, ops
from neurun_py.ir.ops import InvalidOperation, require
from neurun_py.ir.symbolic import equal


@converts("DeformConv")
def deform_conv(
    node: Builder, x: Operand, weights: Operand, offsets: Operand, bias: Operand | None, mask: Operand | None
) -> Operand:
    check_weights(node, x, weights)
    (batch, channels, *image), window, groups = x.shape, weights.shape[2:], node["offset_group"]
    require(image and groups > 0 and channels % groups == 0, "it has no image, or offset_group does not divide it")
    axes, taps = windows.declared_axes(node, window), math.prod(window)
    size = [axis.places(extent) for axis, extent in zip(axes, image, strict=True)]
    require(all(extent > 0 for extent in size), "its window does not fit the padded image")
    points = (batch, *size, taps, groups)

    def for_each_point(values: Operand, count: int, name: str) -> Operand:
        """As [count, *points]."""
        expected = (batch, groups * taps * count, *size)
        if len(values.shape) != len(expected) or not all(map(equal, values.shape, expected)):
            raise InvalidOperation(f"its {name} is {values.type}, but must have the shape {list(expected)}")
        values = node.reshape(windows.channels_last(node, values), (batch * math.prod(size), groups, taps, count))
        return node.reshape(node.transpose(values, (3, 0, 2, 1)), (count, *points))

    shifts, along_axes = for_each_point(offsets, len(image), "offset"), []
    for number, (axis, within) in enumerate(zip(axes, np.indices(window), strict=True)):
        corners = node.emit(ops.Mul(), node.positions(points, 1 + number, x.dtype), axis.stride)
        steps = node.emit(ops.Sub(), node.constant(within.reshape(taps, 1) * axis.dilation, x.dtype), axis.before)
        regular = node.expand(node.emit(ops.Add(), corners, steps), (1, *points[1:]))
        along_axes.append(taps_around(node, node.emit(ops.Add(), regular, node.pick(shifts, 0, number)), LINEAR))
    pixels = node.reshape(windows.channels_last(node, x), (batch, *image, groups, channels // groups))
    samples = sample(node, pixels, along_axes, mask and node.pick(for_each_point(mask, 1, "mask"), 0, 0))
    # Without groups, a window's samples are the channels of one pixel.
    across = 1 if node["group"] == 1 else taps
    rows = node.reshape(samples, (batch, math.prod(size[:-1]), size[-1] * across, taps * channels // across))
    kernel = node.reshape(
        windows.channels_last(node, weights), (weights.shape[0], 1, across, weights.shape[1] * taps // across)
    )
    result = product(node, ops.Conv2D(groups=node["group"], stride=(1, across)), rows, kernel, bias, None)
    return windows.channels_first(node, node.reshape(result, (batch, *size, weights.shape[0])))
