"""Resize: TOSA's RESIZE where its rational positions are ours, and gathers of the same taps elsewhere."""

import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np

from neurun_py.ir import Node, ops
from neurun_py.ir.tensor import FLOAT32, INT8, INT32, UINT8
from neurun_py.semantics.quantized.resampling import FRACTION_BITS, bilinear_taps
from neurun_py.semantics.resampling import resize_taps
from neurun_py.tosa import operators as tosa
from neurun_py.tosa.graph import Tensor
from neurun_py.tosa.mapping import stored
from neurun_py.tosa.mapping.movement import take_positions
from neurun_py.tosa.mapping.rescale import ONE, scale_by
from neurun_py.tosa.mapping.table import maps
from neurun_py.tosa.sampling import Sampling, fixed_point_sampling

_LARGEST_SCALE = 256  # of level 8K
# TOSA rounds to the nearest pixel, ties upward. These shifts, in half pixels and in parts of one, give the others.
_NEAREST_SHIFTS = {"round_prefer_ceil": (0, 0), "round_prefer_floor": (0, -1), "floor": (-1, 0), "ceil": (1, -1)}


def _is_allowed(sampling: Sampling, extent: int, size: int) -> bool:
    return sampling.is_valid(extent, size) and sampling.unit <= _LARGEST_SCALE * sampling.step


def _resized(x: Tensor, size: ops.Pair, samplings: Sequence[Sampling], mode: str, dtype: np.dtype) -> Tensor:
    scales = [value for sampling in samplings for value in sampling[:2]]
    offsets = [sampling.offset for sampling in samplings]
    borders = [sampling.border(x.shape[1 + axis], size[axis]) for axis, sampling in enumerate(samplings)]
    inputs = [x, *map(tosa.shape_value, (scales, offsets, borders))]
    return tosa.emit("RESIZE", inputs, (x.shape[0], *size, x.shape[3]), dtype, mode=mode)


def _sampling(op: ops.Resize, axis: int, extent: int) -> Sampling | None:
    size = op.size[axis]
    unit, step = 2 * size, 2 * extent
    if op.coordinates == "align_corners" and min(size, extent) > 1:
        unit, step = unit - 2, step - 2
    offsets = {"asymmetric": 0, "align_corners": 0, "tf_half_pixel_for_nn": extent}
    offset = offsets.get(op.coordinates, extent - size)
    if op.mode == "nearest":
        halves, parts = _NEAREST_SHIFTS[op.nearest_rounding]
        offset += halves * unit // 2 + parts
    common = math.gcd(unit, step, offset)
    sampling = Sampling(unit // common, step // common, offset // common)
    return sampling if _is_allowed(sampling, extent, size) and sampling.agrees_with(op, axis, extent) else None


def _gathered(op: ops.Resize, x: Tensor, axis: int) -> Tensor:
    indices, weights = resize_taps(op, axis, x.shape[1 + axis])
    taps = [take_positions(x, column, 1 + axis) for column in indices.T]
    if op.mode == "nearest":
        return taps[0]
    shape = (-1, *[1] * (2 - axis))
    return functools.reduce(tosa.add, [tosa.mul(tap, w.reshape(shape)) for tap, w in zip(taps, weights.T, strict=True)])


@maps(ops.Resize)
def resize(op: ops.Resize, node: Node, x: Tensor) -> Tensor:
    tosa.require(op.mode == "nearest" or x.dtype == FLOAT32, "plain integers have no interpolation in the TOSA mapping")
    rows, columns = (_sampling(op, axis, x.shape[1 + axis]) for axis in (0, 1))
    if rows and columns and x.dtype in (INT8, FLOAT32):
        return _resized(x, op.size, (rows, columns), "NEAREST" if op.mode == "nearest" else "BILINEAR", x.dtype)
    return _gathered(op, _gathered(op, x, 1), 0)


def _corners(op: ops.Resize, x: Tensor, dtype: np.dtype) -> Tensor:
    """The four terms of a quantised interpolation, in the order of the definition, which shows in float32."""
    (rows, row_weights), (columns, column_weights) = (bilinear_taps(op, a, x.shape[1 + a], dtype) for a in (0, 1))
    terms = []
    for right, down in itertools.product((0, 1), repeat=2):
        corner = take_positions(take_positions(x, rows[:, down], 1), columns[:, right], 2)
        terms.append(tosa.mul(tosa.mul(corner, row_weights[:, down, None, None]), column_weights[:, right, None]))
    return functools.reduce(tosa.add, terms)


@maps(ops.Resize, operands="quantized")
def quantized_resize(op: ops.Resize, node: Node, x: Tensor) -> Tensor:
    if op.mode == "nearest":
        return resize(op, node, x)
    (source,) = node.inputs
    if source.dtype == UINT8:
        total = _corners(op, tosa.cast(stored.widened(x, source), FLOAT32), UINT8)
        return tosa.cast(tosa.add(tosa.unary("FLOOR", tosa.add(total, 0.5)), stored.offset(source)), INT8)
    samplings = [fixed_point_sampling(op, axis, x.shape[1 + axis]) for axis in (0, 1)]
    if all(map(_is_allowed, samplings, x.shape[1:3], op.size)):
        total = _resized(x, op.size, samplings, "BILINEAR", INT32)
    else:
        total = _corners(op, tosa.cast(x, INT32), INT8)
    # A multiplier just above 1 sends ties away from zero.
    return scale_by(total, [ONE + 1], [30 + 2 * FRACTION_BITS], INT8)
