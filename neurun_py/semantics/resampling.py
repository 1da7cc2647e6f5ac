"""Resize, DepthToSpace and SpaceToDepth."""

from collections.abc import Callable
from typing import Any

import numpy as np

from neurun_py.ir import ops
from neurun_py.ir.symbolic import formula, from_function, larger, smaller
from neurun_py.ir.symbolic.terms import ceil, float32, floor, quotient, row_sum, select, truncated
from neurun_py.semantics.registry import defines

_NEGLIGIBLE = 2.0**-56  # below half a unit in the last place, of float64 too

# How near to halfway a position counts as a tie. ONNX Runtime forgives the rounding of the scale.
_TIE_WIDTHS = {"tflite": 0.0, "onnx": 1e-6}
_NEAREST: dict[str, Callable[[Any, float], Any]] = {
    "floor": lambda position, _: floor(position),
    "ceil": lambda position, _: ceil(position),
    "round_prefer_floor": lambda position, tie: ceil(position - 0.5 - tie),
    "round_prefer_ceil": lambda position, tie: floor(position + 0.5 + tie),
}


def resize_taps(op: ops.Resize, axis: int, extent: int) -> tuple[np.ndarray, np.ndarray]:
    """Along the height (`axis` 0) or the width (1), output `i` is `sum(weights[i] * input[indices[i]])`.

    No weight is 0, so a pixel that is not finite reaches only the outputs that it counts in: an idle tap repeats the
    nearest pixel, with a weight that is lost in rounding.

    The functions below are the formulas of these tables. In any table of them, the taps are the second axis.
    """
    shape = op.size[axis], tap_count(op, axis, extent)
    indices = from_function(tap_index, shape, np.int64, op, axis, extent)
    return indices, from_function(tap_weight, shape, np.float32, op, axis, extent)


def tap_count(op: ops.Resize, axis: int, extent: int) -> int:
    """Nearest has one tap, linear two and cubic four, or more with `antialias`."""
    return 1 if op.mode == "nearest" else 2 * _reach(op, axis, extent)


def tap_index(output: Any, tap: Any, op: ops.Resize, axis: int, extent: int) -> Any:
    position = _position(output, op, axis, extent)
    if op.mode == "nearest":
        return _within(_NEAREST[op.nearest_rounding](position, _TIE_WIDTHS[op.arithmetic]), extent)
    pixel, weight = _tap(position, tap, op, axis, extent)
    return _within(select(weight == 0, ceil(position - 0.5), pixel), extent)


def least_tap_index(output: Any, tap: Any, op: ops.Resize, axis: int, extent: int) -> Any:
    """An index that this tap does not fall below, from this output on."""
    if has_two_taps(op):
        return tap_index(output, tap, op, axis, extent)
    position = _position(output, op, axis, extent)
    return _within(smaller(ceil(position - 0.5), _tap(position, tap, op, axis, extent)[0]), extent)


def has_two_taps(op: ops.Resize) -> bool:
    """Or only one, whatever the sizes."""
    return op.mode == "nearest" or (op.mode == "linear" and not op.antialias)


def tap_weight(output: Any, tap: Any, op: ops.Resize, axis: int, extent: int) -> Any:
    if op.mode == "nearest":
        return 1.0
    _, weight = _tap(_position(output, op, axis, extent), tap, op, axis, extent)
    weight = weight / row_sum(weight) if op.exclude_outside or op.antialias else weight
    return select(weight == 0, _NEGLIGIBLE, weight)


def _tap(position: Any, tap: Any, op: ops.Resize, axis: int, extent: int) -> tuple[Any, Any]:
    """Its pixel, as a float that may lie outside, and the filter's weight for that."""
    pixel = floor(position) + (tap + (1 - _reach(op, axis, extent)))
    weight = _filter(op, abs(pixel - position) * (smaller(scale_of(op, axis, extent), 1.0) if op.antialias else 1.0))
    return pixel, weight * ((pixel >= 0) & (pixel < extent)) if op.exclude_outside else weight


def _within(pixel: Any, extent: int) -> Any:
    return smaller(larger(truncated(pixel), 0), extent - 1)


def scale_of(op: ops.Resize, axis: int, extent: int) -> float:
    return _float32_quotient(op.scales[axis], 1) if op.scales else _float32_quotient(op.size[axis], extent)


@formula
def _float32_quotient(a: float, b: int) -> float:
    return float32(a / b)


def _reach(op: ops.Resize, axis: int, extent: int) -> int:
    """The taps on either side of a position."""
    reach = 1 if op.mode == "linear" else 2
    return _stretched(reach, scale_of(op, axis, extent), extent) if op.antialias else reach


@formula
def _stretched(reach: int, scale: float, extent: int) -> int:
    return truncated(ceil(reach / larger(smaller(scale, 1.0), 0.5 / extent)))


def _position(output: Any, op: ops.Resize, axis: int, extent: int) -> Any:
    """Where an output lies in the input. Every step is in float32, since the last bit can pick another pixel."""
    size, scale, tflite = op.size[axis], scale_of(op, axis, extent), op.arithmetic == "tflite"
    step = float32(output)

    def to_input(position: Any) -> Any:
        return float32(position * float32(extent / size) if tflite else quotient(position, scale))

    match op.coordinates:
        case "asymmetric":
            position = to_input(step)
        case "align_corners":
            span, gaps = float32(extent - 1), float32(larger(size - 1, 1))
            position = float32(step * float32(span / gaps) if tflite else float32(step * span) / gaps)
        case "tf_half_pixel_for_nn":
            position = to_input(float32(step + 0.5))
        case "half_pixel_symmetric":
            covered = float32(quotient(float32(size), float32(scale * float32(extent))))
            offset = float32(float32(extent / 2) * float32(1 - covered))
            position = float32(float32(offset + to_input(float32(step + 0.5))) - 0.5)
        case _:
            position = float32(to_input(float32(step + 0.5)) - 0.5)
    if op.coordinates == "pytorch_half_pixel":
        position = select(size == 1, step, position)
    if not op.scales:
        return position
    # A scale that the size belies can put a position anywhere, or make it NaN. Far outside, all give the edge.
    return smaller(larger(-extent, position), 2 * extent)


def _filter(op: ops.Resize, distance: Any) -> Any:
    if op.mode == "linear":
        return larger(1 - distance, 0)
    a = op.cubic_coefficient
    near = ((a + 2) * distance - (a + 3)) * (distance * distance) + 1
    far = a * (((distance - 5) * distance + 8) * distance - 4)
    return select(distance < 1, near, select((distance > 1) & (distance < 2), far, 0))


@defines(ops.Resize)
def resize(op: ops.Resize, x: np.ndarray) -> np.ndarray:
    for axis in (1, 0):
        indices, weights = resize_taps(op, axis, x.shape[1 + axis])
        if op.mode == "nearest":
            x = x.take(indices[:, 0], axis=1 + axis)
        else:
            weights = weights.reshape(*weights.shape, *[1] * (2 - axis))
            x = (x.take(indices, axis=1 + axis) * weights).sum(axis=2 + axis)
    return x


@defines(ops.DepthToSpace)
def depth_to_space(op: ops.DepthToSpace, x: np.ndarray) -> np.ndarray:
    batch, height, width, depth = x.shape
    block, channels = op.block, depth // op.block**2
    if op.channel_major:
        blocks = x.reshape(batch, height, width, channels, block, block).transpose(0, 1, 4, 2, 5, 3)
    else:
        blocks = x.reshape(batch, height, width, block, block, channels).transpose(0, 1, 3, 2, 4, 5)
    return blocks.reshape(batch, height * block, width * block, channels)


@defines(ops.SpaceToDepth)
def space_to_depth(op: ops.SpaceToDepth, x: np.ndarray) -> np.ndarray:
    batch, height, width, channels = x.shape
    block = op.block
    blocks = x.reshape(batch, height // block, block, width // block, block, channels)
    blocks = blocks.transpose((0, 1, 3, 5, 2, 4) if op.channel_major else (0, 1, 3, 2, 4, 5))
    return blocks.reshape(batch, height // block, width // block, channels * block**2)
