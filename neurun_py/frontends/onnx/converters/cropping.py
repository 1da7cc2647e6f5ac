"""Resize with `tf_crop_and_resize`, whose region may change from run to run."""

import math

from neurun_py.frontends.onnx.builder import Builder
from neurun_py.frontends.onnx.converters import interpolation
from neurun_py.frontends.onnx.converters.interpolation import Taps, clamped, is_within
from neurun_py.ir import Operand, ops
from neurun_py.ir.layout import inverse
from neurun_py.ir.ops import require
from neurun_py.ir.symbolic import equal
from neurun_py.ir.tensor import FLOAT32, INT32

# What is added to a position, and how that is rounded.
_NEAREST: dict[str, tuple[float, ops.Op]] = {
    "floor": (0, ops.Floor()),
    "ceil": (0, ops.Ceil()),
    "round_prefer_floor": (-0.5, ops.Ceil()),
    "round_prefer_ceil": (0.5, ops.Floor()),
}


def crop_and_resize(
    node: Builder, x: Operand, region: Operand | None, targets: dict[int, tuple[int, float]], mode: str
) -> Operand:
    """`targets` has the size and the scale of each axis that `region` speaks of."""
    require(region and region.shape == (2 * len(targets),), "its roi does not have a start and an end for each axis")
    assert region
    positions = {}
    for number, (axis, (size, _)) in enumerate(targets.items()):
        start, end = (node.cast(node.pick(region, 0, place), FLOAT32) for place in (number, len(targets) + number))
        is_whole = region.constant and (start.data, end.data) == (0, 1)
        if not ((is_whole or x.shape[axis] == 1) and equal(size, x.shape[axis])):
            positions[axis] = _positions(node, start, end, x.shape[axis], size)
    extents = x.shape
    # The axes that shrink most leave the least work for the others.
    for axis in sorted(positions, key=lambda axis: targets[axis][0] > extents[axis]):
        if mode == "nearest":
            x = _nearest(node, x, axis, positions[axis])
        else:
            x = _interpolated(node, x, axis, _taps(node, positions[axis], extents[axis], targets[axis][1], mode))
    for axis, along in positions.items():
        inside = node.along(is_within(node, along, extents[axis]), axis, len(extents))
        x = node.emit(ops.Where(), inside, x, node["extrapolation_value"])
    return x


def _positions(node: Builder, start: Operand, end: Operand, extent: int, size: int) -> Operand:
    """In float32 and in ONNX Runtime's order, since rounding decides whether the last one lies within the image."""
    if size == 1:
        middle = node.emit(ops.Mul(), node.emit(ops.Add(), start, end), 0.5)
        return node.reshape(node.emit(ops.Mul(), middle, extent - 1), (1,))
    steps = node.emit(ops.Mul(), node.positions((size,), 0, FLOAT32), node.emit(ops.Sub(), end, start))
    distances = node.emit(ops.Div(), node.emit(ops.Mul(), steps, extent - 1), size - 1)
    return node.emit(ops.Add(), node.emit(ops.Mul(), start, extent - 1), distances)


def _nearest(node: Builder, x: Operand, axis: int, positions: Operand) -> Operand:
    shift, rounding = node.choose("nearest_mode", _NEAREST)
    indices = node.cast(node.emit(rounding, node.emit(ops.Add(), positions, shift)), INT32)
    return node.emit(ops.Gather(axis=axis), x, clamped(node, indices, x.shape[axis]))


def _taps(node: Builder, positions: Operand, extent: int, scale: float, mode: str) -> Taps:
    kind = interpolation.LINEAR if mode == "linear" else interpolation.cubic(node["cubic_coeff_a"])
    scale = min(float(scale), 1) if node.get("antialias") else 1
    indices, weights = interpolation.taps_around(node, positions, kind, scale)
    if node["exclude_outside"]:
        weights = node.emit(ops.Where(), is_within(node, indices, extent), weights, 0)
    if node["exclude_outside"] or scale < 1:
        weights = node.emit(ops.Div(), weights, node.emit(ops.ReduceSum(axes=(0,)), weights))
    return Taps(clamped(node, indices, extent), weights)


def _interpolated(node: Builder, x: Operand, axis: int, taps: Taps) -> Operand:
    """With the axis first, all the others make one long row."""
    order = (axis, *[other for other in range(len(x.shape)) if other != axis])
    x = node.transpose(x, order)
    (extent, *others), (count, size) = x.shape, taps.indices.shape
    indices, weights = (node.reshape(node.cast(each, x.dtype), (count, 1, size, 1)) for each in taps)
    rows = interpolation.sample(node, node.reshape(x, (1, extent, 1, math.prod(others))), [Taps(indices, weights)])
    return node.transpose(node.reshape(rows, (size, *others)), inverse(order))
