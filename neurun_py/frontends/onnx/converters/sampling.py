"""AffineGrid, and GridSample as one weighted Gather for each corner of a cell."""

import functools
import itertools
import math

import numpy as np

from neurun_py.frontends.onnx.builder import Builder
from neurun_py.frontends.onnx.converters.matrix import multiply, swapped
from neurun_py.frontends.onnx.converters.registry import converts
from neurun_py.ir import Operand, ops
from neurun_py.ir.ops import require
from neurun_py.ir.symbolic import equal
from neurun_py.ir.tensor import INT32

Tap = tuple[Operand, Operand]  # an index and a weight for each point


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
    require(fits and math.prod(image), f"its grid {grid.type} does not fit its input {x.type}")
    points = node.reshape(node.cast(grid, x.dtype), (batch, math.prod(grid.shape[1:-1]), len(image)))
    pixels = node.transpose(node.reshape(x, (batch, channels, math.prod(image))), (0, 2, 1))
    # A point lists its coordinates from the last axis to the first.
    taps = [
        _taps(node, node.pick(points, 2, len(image) - 1 - axis), extent, math.prod(image[axis + 1 :]))
        for axis, extent in enumerate(image)
    ]
    add, times = functools.partial(node.emit, ops.Add()), functools.partial(node.emit, ops.Mul())
    terms = []
    for corner in itertools.product(*taps):
        offsets, weights = zip(*corner, strict=True)
        values = node.emit(ops.Gather(axis=1, batch_dims=1), pixels, functools.reduce(add, offsets))
        weight = node.reshape(functools.reduce(times, weights), (*points.shape[:2], 1))
        # A pixel of weight 0 takes no part, even if it is not finite.
        terms.append(node.emit(ops.Where(), node.emit(ops.Equal(), weight, 0), 0, times(values, weight)))
    return node.reshape(node.transpose(functools.reduce(add, terms), (0, 2, 1)), (batch, channels, *grid.shape[1:-1]))


def _taps(node: Builder, coordinates: Operand, extent: int, stride: int) -> list[Tap]:
    """The pixels along one axis that each point reads. Coordinates run from -1 to 1."""
    aligned = node["align_corners"]
    span = extent - 1 if aligned else extent
    position = node.emit(ops.Mul(), node.emit(ops.Add(), coordinates, 1), span / 2)
    position = position if aligned else node.emit(ops.Sub(), position, 0.5)
    if node.choose("mode", {"nearest": True, "linear": False, "bilinear": False}):
        taps = [(node.emit(ops.Round(), position), node.full(position.shape, 1, position.dtype))]
    else:
        low = node.emit(ops.Floor(), position)
        share = node.emit(ops.Sub(), position, low)
        taps = [(low, node.emit(ops.Sub(), 1, share)), (node.emit(ops.Add(), low, 1), share)]
    padding = node.choose("padding_mode", {name: name for name in ("zeros", "border", "reflection")})
    results = []
    for index, weight in taps:
        if padding == "reflection" and span:
            index = node.emit(ops.FloorMod(), index, 2 * span)
            index = node.emit(ops.Minimum(), index, node.emit(ops.Sub(), span + extent - 1, index))
        inside = node.emit(ops.Clip(low=0, high=extent - 1), index)
        if padding == "zeros":
            weight = node.emit(ops.Where(), node.emit(ops.Equal(), inside, index), weight, 0)
        # Once more as integers, since a NaN converts to anything.
        inside = node.emit(ops.Clip(low=0, high=extent - 1), node.cast(inside, INT32))
        results.append((node.emit(ops.Mul(), inside, stride), weight))
    return results
