"""Resize, DepthToSpace and SpaceToDepth."""

import math
from collections.abc import Callable

import numpy as np

from neurun_py.ir import ops
from neurun_py.semantics.registry import defines

_HALF = np.float32(0.5)
_NEGLIGIBLE = 2.0**-56  # below half a unit in the last place, of float64 too

# How near to halfway a position counts as a tie. ONNX Runtime forgives the rounding of the scale.
_TIE_WIDTHS = {"tflite": 0.0, "onnx": 1e-6}
_NEAREST: dict[str, Callable[[np.ndarray, float], np.ndarray]] = {
    "floor": lambda position, _: np.floor(position),
    "ceil": lambda position, _: np.ceil(position),
    "round_prefer_floor": lambda position, tie: np.ceil(position - 0.5 - tie),
    "round_prefer_ceil": lambda position, tie: np.floor(position + 0.5 + tie),
}


def resize_taps(op: ops.Resize, axis: int, extent: int) -> tuple[np.ndarray, np.ndarray]:
    """Along the height (`axis` 0) or the width (1), output `i` is `sum(weights[i] * input[indices[i]])`.

    Indices are int64 and lie within `extent`; weights are float32. Nearest has one tap, linear two and cubic four,
    or more with `antialias`. No weight is 0, so a pixel that is not finite reaches only the outputs that it counts in.
    """
    positions = _positions(op, axis, extent).astype(np.float64)[:, None]
    # A scale that the size belies can put a position anywhere; far outside, all give the edge.
    positions = np.where(np.isnan(positions), 0, np.minimum(np.maximum(positions, -extent), 2 * extent))
    if op.mode == "nearest":
        indices = _NEAREST[op.nearest_rounding](positions, _TIE_WIDTHS[op.arithmetic])
        weights = np.ones_like(positions)
    else:
        stretch = min(float(_scale(op, axis, extent)), 1.0) if op.antialias else 1.0
        reach = math.ceil((1 if op.mode == "linear" else 2) / max(stretch, 0.5 / extent))
        indices = np.floor(positions) + np.arange(1 - reach, 1 + reach)
        weights = _filter(op, np.abs(indices - positions) * stretch)
        if op.exclude_outside:
            weights *= (indices >= 0) & (indices < extent)
        if op.exclude_outside or op.antialias:
            weights /= weights.sum(axis=1, keepdims=True)
        indices, weights = _without_zeros(indices, weights)
    return np.minimum(np.maximum(indices, 0), extent - 1).astype(np.int64), weights.astype(np.float32)


def _without_zeros(indices: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A tap of weight 0 becomes a copy of the heaviest tap, with a weight that is lost in that one's rounding."""
    is_idle, heaviest = weights == 0, weights.argmax(axis=1, keepdims=True)
    index, weight = (np.take_along_axis(table, heaviest, axis=1) for table in (indices, weights))
    return np.where(is_idle, index, indices), np.where(is_idle, weight * _NEGLIGIBLE, weights)


def _scale(op: ops.Resize, axis: int, extent: int) -> np.float32:
    return np.float32(op.scales[axis] if op.scales else op.size[axis] / extent)


def _positions(op: ops.Resize, axis: int, extent: int) -> np.ndarray:
    """Where each output lies in the input. Every step is in float32, since the last bit can pick another pixel."""
    size, scale = op.size[axis], _scale(op, axis, extent)
    steps = np.arange(size, dtype=np.float32)
    tflite = op.arithmetic == "tflite"

    def to_input(position: np.ndarray) -> np.ndarray:
        return position * np.float32(extent / size) if tflite else position / scale

    if size == 1 and op.coordinates in ("align_corners", "pytorch_half_pixel"):
        return steps
    match op.coordinates:
        case "asymmetric":
            return to_input(steps)
        case "align_corners":
            span, gaps = np.float32(extent - 1), np.float32(size - 1)
            return steps * (span / gaps) if tflite else steps * span / gaps
        case "tf_half_pixel_for_nn":
            return to_input(steps + _HALF)
        case "half_pixel_symmetric":
            offset = np.float32(extent / 2) * (1 - size / (scale * extent))
            return offset + to_input(steps + _HALF) - _HALF
        case _:
            return to_input(steps + _HALF) - _HALF


def _filter(op: ops.Resize, distance: np.ndarray) -> np.ndarray:
    if op.mode == "linear":
        return np.maximum(1 - distance, 0)
    a = op.cubic_coefficient
    near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    far = a * (((distance - 5) * distance + 8) * distance - 4)
    return np.select([distance < 1, (distance > 1) & (distance < 2)], [near, far])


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
