"""Pools of any rank."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from neurun_py.frontends.onnx.builder import Builder
from neurun_py.frontends.onnx.converters import windows
from neurun_py.frontends.onnx.converters.registry import FIRST, converts
from neurun_py.frontends.onnx.converters.unpooling import indices_of_maxima
from neurun_py.frontends.unsupported import Unsupported
from neurun_py.frontends.windows import Axis, geometry
from neurun_py.ir import Operand, ops
from neurun_py.ir.arithmetic import round_up
from neurun_py.ir.ops import require


@converts("MaxPool", quantized=FIRST)
def max_pool(node: Builder, x: Operand) -> list[Operand]:
    maxima = _pool(node, x, ops.MaxPool2D, lambda declared, whole: None)
    return [maxima, indices_of_maxima(node, x, _axes(node, x)[1], maxima.shape)] if node.wants(1) else [maxima]


@converts("AveragePool")
def average_pool(node: Builder, x: Operand) -> Operand:
    counts_padding = node.get("count_include_pad")
    return _pool(node, x, ops.AveragePool2D, lambda declared, whole: declared if counts_padding else None)


@converts("LpPool")
def lp_pool(node: Builder, x: Operand) -> Operand:
    means = _pool(node, _powers(node, x), ops.AveragePool2D, lambda declared, whole: whole)
    return node.emit(ops.Pow(), node.emit(ops.Mul(), means, math.prod(node["kernel_shape"])), 1 / node["p"])


def _image_axes(x: Operand) -> tuple[int, ...]:
    require(len(x.shape) >= 2, "it needs an input of rank 2 or above")
    return tuple(range(2, len(x.shape)))


@converts("GlobalAveragePool")
def global_average_pool(node: Builder, x: Operand) -> Operand:
    return node.emit(ops.Mean(axes=_image_axes(x), keep_dims=True), x)


@converts("GlobalMaxPool")
def global_max_pool(node: Builder, x: Operand) -> Operand:
    return node.emit(ops.ReduceMax(axes=_image_axes(x), keep_dims=True), x)


@converts("GlobalLpPool")
def global_lp_pool(node: Builder, x: Operand) -> Operand:
    total = node.emit(ops.ReduceSum(axes=_image_axes(x), keep_dims=True), _powers(node, x))
    return node.emit(ops.Pow(), total, 1 / node["p"])


def _powers(node: Builder, x: Operand) -> Operand:
    require(node["p"] > 0, "p is not positive")
    return node.emit(ops.Pow(), node.emit(ops.Abs(), x), node["p"])


def _axes(node: Builder, x: Operand) -> tuple[list[Axis], list[Axis]]:
    """With the padding that is declared, and with what is added to that for a last window."""
    declared = windows.sliding_axes(node, x.shape[2:], node["kernel_shape"])
    whole = [
        # ONNX Runtime rounds its count of steps toward 0, which is upward where the window exceeds the image.
        _rounded_up(axis, extent) if node.get("ceil_mode") or _room(axis, extent) < 0 else axis
        for axis, extent in zip(declared, x.shape[2:], strict=True)
    ]
    return declared, whole


def _pool(
    node: Builder,
    x: Operand,
    kind: type[ops.Pooling],
    counted: Callable[[ops.Padding, ops.Padding], ops.Padding | None],
) -> Operand:
    """`counted` picks the padding that an average counts: the declared, or the whole, with what `ceil_mode` adds."""
    declared, whole = _axes(node, x)
    sizes = [axis.places(extent) for axis, extent in zip(whole, x.shape[2:], strict=True)]
    if not all(size > 0 for size in sizes):
        problem = f"its window {list(node['kernel_shape'])} does not fit the padded image {list(x.shape[2:])}"
        require(all(size >= 0 for size in sizes), problem)
        empty = x.type.with_shape((*x.shape[:2], *sizes))
        return node.retyped(node.full(empty.shape, 0, x.dtype), empty)

    def pool(image: Operand, declared: Sequence[Axis], whole: Sequence[Axis]) -> Operand:
        sliding = geometry(whole)
        if padding := counted(geometry(declared)["padding"], sliding["padding"]):
            sliding["counted_padding"] = padding
        return node.emit(kind(window=(whole[0].size if len(whole) == 2 else 1, whole[-1].size), **sliding), image)

    if len(x.shape) <= 4:
        return windows.from_image(node, pool(windows.to_image(node, x), declared, whole), len(x.shape))
    is_dilated = any(axis.dilation > 1 for axis in declared)
    if node.get("count_include_pad") and node.get("ceil_mode") and is_dilated and whole != declared:
        raise Unsupported("ONNX and ONNX Runtime differ on whether a dilated 3-D average counts what ceil_mode adds")
    # A maximum or an average over a box is one over each of its sides in turn.
    # With the channels last, each of those fills its vectors.
    x = windows.channels_last(node, x)
    for axis, (side, whole_side) in enumerate(zip(declared, whole, strict=True), 1):
        pooled = pool(node.around(x, axis), [side, Axis()], [whole_side, Axis()])
        x = node.reshape(pooled, (*x.shape[:axis], pooled.shape[1], *x.shape[axis + 1 :]))
    return windows.channels_first(node, x)


def _room(axis: Axis, extent: int) -> int:
    """How far the window can move on the padded image."""
    return extent + axis.before + axis.after - axis.span


def _rounded_up(axis: Axis, extent: int) -> Axis:
    """Add padding for one more window where pixels are left over, unless it would start beyond the image."""
    room = _room(axis, extent)
    last = round_up(room, axis.stride)
    if last >= extent + axis.before:
        return axis
    return replace(axis, after=axis.after + last - room)
