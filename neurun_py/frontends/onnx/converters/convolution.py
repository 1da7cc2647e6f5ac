"""Convolutions in one and two dimensions."""

from dataclasses import replace

from neurun_py.frontends.onnx.builder import Builder
from neurun_py.frontends.onnx.converters import windows
from neurun_py.frontends.onnx.converters.products import Integers, product
from neurun_py.frontends.onnx.converters.registry import converts
from neurun_py.ir import Operand, ops
from neurun_py.ir.ops import InvalidOperation, require


def _check_weights(node: Builder, x: Operand, weights: Operand) -> None:
    if len(weights.shape) != len(x.shape):
        raise InvalidOperation(f"its weights {weights.type} do not fit its input {x.type}")
    require(node.get("kernel_shape") in (None, (), weights.shape[2:]), "kernel_shape is not that of its weights")


@converts("Conv")
def conv(node: Builder, x: Operand, weights: Operand, bias: Operand | None = None) -> Operand:
    return convolve(node, x, weights, bias)


def convolve(
    node: Builder, x: Operand, weights: Operand, bias: Operand | None, integers: Integers | None = None
) -> Operand:
    image, groups = windows.to_image(node, x), node["group"]
    _check_weights(node, x, weights)
    geometry = windows.geometry(windows.sliding_axes(node, x.shape[2:], weights.shape[2:]))
    kernel = windows.to_image(node, weights)
    op: ops.Convolution = ops.Conv2D(groups=groups, **geometry)
    if groups == x.shape[1] > 1 and weights.shape[1] == 1:
        op, kernel = ops.DepthwiseConv2D(**geometry), node.transpose(kernel, (3, 1, 2, 0))
    return windows.from_image(node, product(node, op, image, kernel, bias, integers), len(x.shape))


@converts("ConvTranspose")
def conv_transpose(node: Builder, x: Operand, weights: Operand, bias: Operand | None = None) -> Operand:
    image, groups = windows.to_image(node, x), node["group"]
    _check_weights(node, x, weights)
    depth, height, width, share = (kernel := windows.to_image(node, weights)).shape
    require(groups > 0 and depth % groups == 0, "its groups do not divide its channels")
    kernel = node.transpose(node.reshape(kernel, (groups, depth // groups, height, width, share)), (0, 4, 2, 3, 1))
    kernel = node.reshape(kernel, (groups * share, height, width, depth // groups))
    op = ops.TransposeConv2D(groups=groups, **windows.geometry(_cropped_axes(node, x, weights)))
    return windows.from_image(node, product(node, op, image, kernel, bias, None), len(x.shape))


def _cropped_axes(node: Builder, x: Operand, weights: Operand) -> list[windows.Axis]:
    """A transposed convolution's padding crops its full result, and `output_padding` gives some of that back."""
    axes = windows.declared_axes(node, weights.shape[2:])
    extras = windows.axis_values(node, "output_padding", len(axes), 0)
    wanted = node.get("output_shape")
    for index, (axis, extent, extra) in enumerate(zip(axes, x.shape[2:], extras, strict=True)):
        if wanted or windows.pads_to_same(node):
            size = wanted[index - len(axes)] if wanted else extent * axis.stride
            surplus = (extent - 1) * axis.stride + axis.span + extra - size
            axis = windows.shared_out(axis, max(surplus, 0), node["auto_pad"] == "SAME_UPPER")
            extra -= min(surplus, 0) if wanted else 0
        axes[index] = replace(axis, after=axis.after - extra)
    return axes
