"""Resize, and moves between depth and space."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, get_args

from neurun_py.frontends.onnx.builder import Builder
from neurun_py.frontends.onnx.converters.cropping import crop_and_resize
from neurun_py.frontends.onnx.converters.registry import FIRST, converts
from neurun_py.frontends.onnx.converters.windows import from_image, to_image
from neurun_py.ir import Operand, TensorType, ops
from neurun_py.ir.ops import require
from neurun_py.ir.symbolic import formula, is_open, larger, smaller
from neurun_py.ir.symbolic.terms import float32, floor, truncated

_MODES = {"nearest": "nearest", "linear": "linear", "bilinear": "linear", "cubic": "cubic"}
_COORDINATES = {name: name for name in get_args(ops.Coordinates)}
_ROUNDINGS = {name: name for name in get_args(ops.NearestRounding)}
_POLICIES: dict[str, Callable[..., Any] | None] = {
    "stretch": None,
    "not_larger": formula(lambda *ratios: smaller(*ratios)),
    "not_smaller": formula(lambda *ratios: larger(*ratios)),
}

AxisSize = tuple[int, float]  # the size and the scale of one axis


@converts("Resize", "Upsample", quantized=FIRST)
def resize(node: Builder, x: Operand, *settings: Operand | None) -> Operand:
    modern = node.node.kind == "Resize" and node.node.opset >= 11
    scales, sizes = (*settings[1 if modern else 0 :], None, None)[:2]
    axes = node.axes(node.get("axes") or range(len(x.shape)), len(x.shape))
    wanted = dict(zip(axes, _targets(node, [x.shape[axis] for axis in axes], scales, sizes), strict=True))
    targets = [wanted.get(axis, (extent, 1.0)) for axis, extent in enumerate(x.shape)]
    mode = node.choose("mode", _MODES)
    if node.get("coordinate_transformation_mode") == "tf_crop_and_resize":
        return _cropped(node, node.retyped(x, TensorType(x.shape, x.dtype)), settings[0], wanted, mode)
    resizer = functools.partial(
        ops.Resize,
        mode=mode,
        coordinates=node.choose("coordinate_transformation_mode", _COORDINATES, "asymmetric"),
        cubic_coefficient=node.get("cubic_coeff_a", -0.75),
        exclude_outside=bool(node.get("exclude_outside")),
        antialias=bool(node.get("antialias")),
        arithmetic="onnx",
    )

    def resized(image: Operand, rows: AxisSize, columns: AxisSize) -> Operand:
        # Before opset 11 there was no choice: ONNX Runtime rounds up where it shrinks an axis.
        shrinks = not modern and min(rows[1], columns[1]) < 1
        rounding = node.choose("nearest_mode", _ROUNDINGS, "ceil" if shrinks else "floor")
        op = resizer(size=(rows[0], columns[0]), scales=(rows[1], columns[1]), nearest_rounding=rounding)
        return node.emit(op, image)

    shape = tuple(size for size, _ in targets)
    if not math.prod(shape):
        return node.full(shape, 0, x.dtype)
    # The kernels resize floats and quantised bytes, so plain narrow integers go through floats in every mode.
    narrow = x.dtype.kind in "iu" and x.dtype.itemsize < 4 and not x.quantization
    jointly = modern or min(scale for _, scale in targets) >= 1
    if x.dtype.kind == "f" or (mode == "nearest" and not narrow):
        return _resize_axes(node, x, targets, resized, jointly)
    real = _resize_axes(node, node.floating(node.retyped(x, TensorType(x.shape, x.dtype))), targets, resized, jointly)
    return node.saturated(node.emit(ops.Round(), real), x.dtype)


def _cropped(node: Builder, x: Operand, region: Operand | None, targets: dict[int, AxisSize], mode: str) -> Operand:
    require(x.type.size, "its input is empty")
    if x.dtype.kind == "f" or mode == "nearest":
        return crop_and_resize(node, x, region, targets, mode)
    real = crop_and_resize(node, node.floating(x), region, targets, mode)
    return node.saturated(node.emit(ops.Round(), real), x.dtype)


def _targets(node: Builder, extents: Sequence[int], scales: Operand | None, sizes: Operand | None) -> list[AxisSize]:
    if sizes and sizes.type.size:
        wanted = node.sizes(sizes)
        fits = len(wanted) == len(extents) and all(size >= 0 for size in wanted)
        require(fits, "it needs one size for each axis, and none negative")
        ratios = list(map(_ratio, wanted, extents))
        if pick := node.choose("keep_aspect_ratio_policy", _POLICIES, "stretch"):
            ratio = pick(*ratios)
            return [(_rounded_size(ratio, extent), ratio) for extent in extents]
        return list(zip(wanted, ratios, strict=True))
    factors = node.value(scales).reshape(-1).tolist() if scales else node["scales"]
    require(len(factors) == len(extents), "it needs either sizes or one scale for each axis")
    require(all(0 < factor < 1 << 31 for factor in factors), "its scales are not positive and finite")
    return [(_scaled_size(factor, extent), factor) for factor, extent in zip(factors, extents, strict=True)]


def _ratio(size: int, extent: int) -> float:
    if not extent:
        return 1.0
    times = size // extent
    return float(times) if not is_open(times) and times * extent == size else _float32_ratio(size, extent)


@formula
def _float32_ratio(size: int, extent: int) -> float:
    return float32(size / extent)


@formula
def _rounded_size(ratio: float, extent: int) -> int:
    return truncated(floor(ratio * extent + 0.5))


def _scaled_size(factor: float, extent: int) -> int:
    """The product is taken in float32. Where that is exact, an open extent keeps its form."""
    numerator, denominator = float(factor).as_integer_ratio()
    is_exact = numerator < 1 << 10 and extent * numerator < 1 << 24
    return extent * numerator // denominator if is_exact else _scaled(factor, extent)


@formula
def _scaled(factor: float, extent: int) -> int:
    return truncated(float32(float32(factor) * float32(extent)))


def _resize_axes(
    node: Builder,
    x: Operand,
    targets: Sequence[AxisSize],
    resized: Callable[[Operand, AxisSize, AxisSize], Operand],
    jointly: bool,
) -> Operand:
    changed = {axis for axis, target in enumerate(targets) if target != (x.shape[axis], 1)}
    rank = len(x.shape)
    if changed and jointly and rank in (3, 4) and min(changed) >= 2:
        return from_image(node, resized(to_image(node, x), *[(1, 1.0), *targets[2:]][-2:]), rank)
    if changed and jointly and rank == 4 and changed <= {1, 2}:
        return resized(x, targets[1], targets[2])
    for axis in sorted(changed):
        shape = (*x.shape[:axis], targets[axis][0], *x.shape[axis + 1 :])
        x = node.reshape(resized(node.around(x, axis), targets[axis], (1, 1.0)), shape)
    return x


@converts("DepthToSpace", "SpaceToDepth", quantized=FIRST)
def move_blocks(node: Builder, x: Operand) -> Operand:
    require(len(x.shape) == 4, "it needs a 4-D input")
    kind = ops.DepthToSpace if node.node.kind == "DepthToSpace" else ops.SpaceToDepth
    op = kind(block=node["blocksize"], channel_major=node.choose("mode", {"DCR": False, "CRD": True}, "DCR"))
    return from_image(node, node.emit(op, to_image(node, x)), 4)
