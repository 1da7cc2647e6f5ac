"""Reading an image between its pixels, at positions that come from data: taps along each axis, then one gather."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from neurun_py.frontends.emitter import Emitter
from neurun_py.ir import Operand, ops
from neurun_py.ir.tensor import INT32, INT64


class Taps(NamedTuple):
    """The pixels that each point reads along one axis. The first axis of both is that of the taps."""

    indices: Operand  # whole floats
    weights: Operand


class Filter(NamedTuple):
    reach: int  # in pixels, to either side
    weigh: Callable[[Emitter, Operand], Operand]  # by a distance within the reach


LINEAR = Filter(1, lambda node, distance: node.emit(ops.Sub(), 1, distance))


def cubic(coefficient: float) -> Filter:
    """Keys's filter."""

    def weigh(node: Emitter, distance: Operand) -> Operand:
        near, far = (
            _polynomial(node, distance, factors)
            for factors in ((coefficient + 2, -coefficient - 3, 0, 1), [coefficient * n for n in (1, -5, 8, -4)])
        )
        return node.emit(ops.Where(), node.emit(ops.Less(), distance, 1), near, far)

    return Filter(2, weigh)


def _polynomial(node: Emitter, x: Operand, factors: Sequence[float]) -> Operand:
    total = node.constant(factors[0], x.dtype)
    for factor in factors[1:]:
        total = node.emit(ops.Add(), node.emit(ops.Mul(), total, x), factor)
    return total


def taps_around(node: Emitter, positions: Operand, kind: Filter, scale: float = 1) -> Taps:
    """A `scale` below 1 widens the filter, whose weights then no longer sum to 1."""
    reach = math.ceil(kind.reach / scale)
    steps = node.along(node.constant(np.arange(1 - reach, 1 + reach), positions.dtype), 0, len(positions.shape) + 1)
    indices = node.emit(ops.Add(), node.emit(ops.Floor(), positions), steps)
    distances = node.emit(ops.Abs(), node.emit(ops.Sub(), positions, indices))
    if scale < 1:
        distances = node.emit(ops.Minimum(), node.emit(ops.Mul(), distances, scale), kind.reach)
    return Taps(indices, kind.weigh(node, distances))


def clamped(node: Emitter, indices: Operand, extent: int) -> Operand:
    return node.emit(ops.Minimum(), node.emit(ops.Maximum(), indices, 0), extent - 1)


def is_within(node: Emitter, positions: Operand, extent: int) -> Operand:
    return node.emit(ops.Equal(), clamped(node, positions, extent), positions)


def sample(node: Emitter, pixels: Operand, axes: Sequence[Taps], gains: Operand | None = None) -> Operand:
    """`pixels` is [batch, ..., groups, channels], and points are [batch, ..., groups]. Outside the image lie zeros."""
    _, *image, groups, channels = pixels.shape
    rows, points = math.prod(pixels.shape[:-1]), axes[0].indices.shape[1:]
    dtype = INT32 if len(image) * rows < 1 << 31 else INT64
    first_rows = node.emit(ops.Mul(), node.positions(points, 0, dtype), math.prod(image) * groups)
    places, weights = node.emit(ops.Add(), first_rows, node.positions(points, len(points) - 1, dtype)), gains
    for axis, (taps, extent) in enumerate(zip(axes, image, strict=True)):
        shape = (*[1] * axis, taps.indices.shape[0], *[1] * (len(image) - 1 - axis), *points)
        offsets = node.emit(ops.Mul(), node.cast(taps.indices, dtype), math.prod(image[axis + 1 :]) * groups)
        # A tap outside, or of weight 0, makes the whole sum negative. Its pixel then takes no part, finite or not.
        has_weight = node.emit(ops.NotEqual(), taps.weights, 0)
        counts = node.emit(ops.LogicalAnd(), is_within(node, taps.indices, extent), has_weight)
        offsets = node.emit(ops.Where(), counts, offsets, -rows)
        places, own = node.emit(ops.Add(), places, node.reshape(offsets, shape)), node.reshape(taps.weights, shape)
        weights = node.emit(ops.Mul(), weights, own) if weights else own
    assert weights
    shape = (math.prod(places.shape[: len(image)]), *points)
    table = node.reshape(pixels, (rows, channels))
    return node.emit(ops.WeightedGather(), table, node.reshape(places, shape), node.reshape(weights, shape))
