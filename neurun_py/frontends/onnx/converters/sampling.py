"""AffineGrid and GridSample."""

import math

import numpy as np

from neurun_py.frontends.onnx.builder import Builder
from neurun_py.frontends.onnx.converters.interpolation import LINEAR, Taps, clamped, cubic, sample, taps_around
from neurun_py.frontends.onnx.converters.matrix import multiply, swapped
from neurun_py.frontends.onnx.converters.registry import converts
from neurun_py.frontends.onnx.converters.windows import channels_first, channels_last
from neurun_py.ir import Operand, ops
from neurun_py.ir.ops import require
from neurun_py.ir.symbolic import equal

_FILTERS = {"nearest": None, "linear": LINEAR, "bilinear": LINEAR, **dict.fromkeys(("cubic", "bicubic"), cubic(-0.75))}


@converts("AffineGrid")
def affine_grid(node: Builder, theta: Operand, size: Operand) -> Operand:
    """ONNX's own definition squeezes a batch of 1 away, and divides by zero at an aligned side of 1."""
    extents, aligned = node.required_ints(size), node["align_corners"]
    require(len(extents) in (4, 5) and min(extents) >= 0, "its size is not that of a batch of images or volumes")
    batch, _, *image = extents
    require(theta.shape == (batch, len(image), len(image) + 1), f"{theta.type} does not fit its size {extents}")

    def points() -> np.ndarray:
        lines = [np.linspace(-1, 1, n) if aligned else (2 * np.arange(n) + 1) / n - 1 for n in image]
        coordinates = np.meshgrid(*lines, indexing="ij")[::-1]
        return np.stack([*coordinates, np.ones(image)], -1).reshape(-1, len(image) + 1)

    base = node.computed(f"grid {image} {aligned}", points, (math.prod(image), len(image) + 1), theta.dtype)
    return node.reshape(multiply(node, base, swapped(node, theta, True)), (batch, *image, len(image)))


@converts("GridSample")
def grid_sample(node: Builder, x: Operand, grid: Operand) -> Operand:
    batch, channels, *image = x.shape
    fits = len(grid.shape) == len(x.shape) and equal(grid.shape[0], batch) and equal(grid.shape[-1], len(image))
    require(fits and image and math.prod(image), f"its grid {grid.type} does not fit its input {x.type}")
    pixels = node.reshape(channels_last(node, node.floating(x)), (batch, *image, 1, channels))
    points = node.reshape(node.cast(grid, pixels.dtype), (batch, math.prod(grid.shape[1:-1]), 1, len(image)))
    points = node.transpose(points, (3, 0, 1, 2))
    # A point lists its coordinates from the last axis to the first.
    taps = [_taps(node, node.pick(points, 0, len(image) - 1 - axis), extent) for axis, extent in enumerate(image)]
    values = node.reshape(sample(node, pixels, taps), (*grid.shape[:-1], channels))
    return node.cast(channels_first(node, values), x.dtype)


def _taps(node: Builder, coordinates: Operand, extent: int) -> Taps:
    """The pixels along one axis that each point reads. Coordinates run from -1 to 1."""
    aligned = node["align_corners"]
    span = extent - 1 if aligned else extent
    positions = node.emit(ops.Mul(), node.emit(ops.Mul(), node.emit(ops.Add(), coordinates, 1), 0.5), span)
    positions = positions if aligned else node.emit(ops.Sub(), positions, 0.5)
    if kind := node.choose("mode", _FILTERS):
        indices, weights = taps_around(node, positions, kind)
    else:
        indices = node.reshape(node.emit(ops.Round(), positions), (1, *positions.shape))
        weights = node.full(indices.shape, 1, indices.dtype)
    padding = node.choose("padding_mode", {name: name for name in ("zeros", "border", "reflection")})
    if padding == "reflection" and span:
        indices = node.emit(ops.FloorMod(), indices, 2 * span)
        indices = node.emit(ops.Minimum(), indices, node.emit(ops.Sub(), span + extent - 1, indices))
    return Taps(indices if padding == "zeros" else clamped(node, indices, extent), weights)
