"""Nearest and bilinear resizing of 8-bit and 16-bit images in either layout.

An input row is first spread to the output's width, once for each of its horizontal taps. The blend then runs along
memory whatever a pixel holds, and output rows between the same two input rows reuse the spread ones.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from neurun_py.contract import CompiledStep, Options
from neurun_py.ir import Node, ops
from neurun_py.ir.symbolic import typical
from neurun_py.kernels.quantized.encoding import Encoder, defined_on_narrow, encoder_of, flip_of, unsigned_of
from neurun_py.kernels.quantized.images import planes_of
from neurun_py.kernels.quantized.rescaling import away_from_zero
from neurun_py.kernels.rule import INSTRUCTIONS_PER_SECOND, STEP_SECONDS, Context, Rule
from neurun_py.semantics.quantized.resampling import FRACTION_BITS, bilinear_fraction, bilinear_index
from neurun_py.semantics.resampling import tap_index
from neurun_py.simd import (
    LANES,
    Kernel,
    Pointer,
    Vector,
    aligned,
    ceil_div,
    computed_table,
    convert,
    load,
    parameters,
    reinterpret,
    routine,
    scratch,
    share,
    static,
    store,
    store_partial,
    unrolled,
)
from neurun_py.simd.integer import BYTES

_PIXEL_LANES = 16


@parameters
class QuantizedResize(Kernel):
    taps: int = static()  # along each axis
    lanes: int = static()
    x: Pointer
    y: Pointer
    encoder: Encoder
    rows: Pointer  # for each output row, the offset of each tap's input row
    columns: Pointer  # for each tap, the offset of each output pixel's input within a row
    row_fractions: Pointer  # the second tap's weight: float32 for uint8, and else int32
    fractions: Pointer  # the same for each element of an output row
    lines: Pointer  # for each worker, two slots of a line for each tap
    line_size: int
    planes: int
    plane_size: int
    height: int  # of the output
    width: int
    inner: int

    def run(self, worker: int, workers: int) -> None:
        upper = self.lines + worker * 2 * self.taps * self.line_size
        lower = upper + self.taps * self.line_size
        in_upper = in_lower = -1
        length = self.width * self.inner
        first, last = share(self.planes * self.height, worker, workers)
        for position in range(first, last):
            plane, row = position // self.height * self.plane_size, position % self.height
            above, below = plane + self.rows[row * self.taps], plane + self.rows[row * self.taps + self.taps - 1]
            if above != in_upper and above == in_lower:
                upper, lower, in_upper, in_lower = lower, upper, in_lower, in_upper
            if above != in_upper:
                _spread(self, self.x + above, upper)
                in_upper = above
            if below != above and below != in_lower:
                _spread(self, self.x + below, lower)
                in_lower = below
            y, second = self.y + position * length, upper if below == above else lower
            for index in range(0, length, self.lanes):
                value = _blended(self, upper + index, second + index, row, index)
                store_partial(y + index, value, (last - position) * length - index)


@routine
def _spread(kernel: QuantizedResize, source: Pointer, slot: Pointer) -> None:
    for tap in range(kernel.taps):
        line, columns = slot + tap * kernel.line_size, kernel.columns + tap * kernel.width
        if kernel.inner == 1:
            for pixel in range(kernel.width):
                line[pixel] = source[columns[pixel]]
        else:
            for pixel in range(kernel.width):
                for index in range(0, kernel.inner, _PIXEL_LANES):
                    store(line + pixel * kernel.inner + index, load(source + columns[pixel] + index, _PIXEL_LANES))


@unrolled
def _blended(kernel: QuantizedResize, upper: Pointer, lower: Pointer, row: Any, index: Any) -> Vector:
    if kernel.taps == 1:
        return load(upper, kernel.lanes)
    down, in_floats = kernel.row_fractions[row], kernel.fractions.dtype.kind == "f"

    signed = f"i{upper.dtype.itemsize}"
    method = _in_floats if in_floats else _in_integers if signed == "i1" else _in_wide_integers

    def blend(start: int) -> Vector:
        lines = [slot + (tap * kernel.line_size + start) for tap in (0, 1) for slot in (upper, lower)]
        corners = [convert(load(reinterpret(line, np.uint8 if in_floats else signed)), np.int32) for line in lines]
        return method(corners, down, load(kernel.fractions + index + start))

    return kernel.encoder.encode_as([blend(start) for start in range(0, kernel.lanes, LANES)], kernel.y.dtype)


def _in_floats(corners: Sequence[Vector], down: Any, right: Vector) -> Vector:
    """The order of the terms, and of the factors in each, shows in the result."""
    weights = [(vertical, horizontal) for horizontal in (1 - right, right) for vertical in (1 - down, down)]
    terms = [convert(corner, np.float32) * v * h for corner, (v, h) in zip(corners, weights, strict=True)]
    return convert(terms[0] + terms[1] + terms[2] + terms[3] + 0.5, np.int32)


def _between(first: Vector, second: Vector, fraction: Any) -> Vector:
    return first * (1 << FRACTION_BITS) + (second - first) * fraction


def _in_wide_integers(corners: Sequence[Vector], down: Any, right: Vector) -> Vector:
    """The total has 36 bits, which float64 holds exactly."""
    sides = _between(corners[0], corners[1], down), _between(corners[2], corners[3], down), right
    total = _between(*[convert(side, np.float64) for side in sides])
    return convert(away_from_zero(total * 2.0 ** (-2 * FRACTION_BITS)), np.int32)


def _in_integers(corners: Sequence[Vector], down: Any, right: Vector) -> Vector:
    total = _between(_between(corners[0], corners[1], down), _between(corners[2], corners[3], down), right)
    return (total + (total >> 31) + (1 << 2 * FRACTION_BITS - 1)) >> 2 * FRACTION_BITS


def _seconds(node: Node, inner: int) -> float:
    op = node.op
    assert isinstance(op, ops.Resize)
    taps, size = 1 if op.mode == "nearest" else 2, node.output.type.size
    spread = taps * size / inner * min(taps, typical(op.nhwc(node.inputs[0].shape)[1]) / typical(op.size[0]))
    pixel = 4 if inner == 1 else 8 + 4 * typical(inner) / _PIXEL_LANES
    return STEP_SECONDS + (spread * pixel + size / LANES * (2 if taps == 1 else 36)) / INSTRUCTIONS_PER_SECOND


def _cost(node: Node, options: Options) -> float:
    assert isinstance(node.op, ops.Resize)
    return _seconds(node, node.op.nhwc(node.output.shape)[3])


def planar_resize_seconds(node: Node, options: Options) -> float:
    return _seconds(node, 1)


def _row_offset(output: Any, tap: Any, op: ops.Resize, axis: int, extent: int, dtype: np.dtype, pitch: int) -> Any:
    if op.mode == "nearest":
        return tap_index(output, tap, op, axis, extent) * pitch
    return bilinear_index(output, tap, op, axis, extent, dtype) * pitch


def _column_offset(tap: Any, output: Any, *arguments: Any) -> Any:
    return _row_offset(output, tap, *arguments)


def _fraction(output: Any, element: Any, *arguments: Any) -> Any:
    return bilinear_fraction(output, *arguments)


def _fractions(op: ops.Resize, axis: int, extent: int, dtype: np.dtype, inner: int, spare: int) -> Pointer:
    """The second tap's weight for each of an output's `inner` elements, and at least `spare` more."""
    if op.mode == "nearest":
        return aligned(np.zeros(0, np.float32))
    shape = op.size[axis] + ceil_div(spare, inner), inner
    return computed_table(_fraction, shape, np.float32 if dtype.kind == "u" else np.int32, op, axis, extent, dtype)


def _build(nodes: Sequence[Node], context: Context) -> CompiledStep:
    (node,) = nodes
    op, (x,), y = node.op, node.inputs, node.output
    assert isinstance(op, ops.Resize)
    planes, height, width, inner = planes_of(op, x.shape)
    taps = 1 if op.mode == "nearest" else 2
    line_size = op.size[1] * inner // 64 * 64 + 2 * 64
    parts = context.parts(_seconds(node, inner), planes * op.size[0])
    kernel = QuantizedResize(
        taps=taps,
        lanes=BYTES // x.dtype.itemsize,
        x=unsigned_of(x, context.weights),
        y=unsigned_of(y, context.weights),
        encoder=encoder_of(y, zero=flip_of(y)),
        rows=computed_table(_row_offset, (op.size[0], taps), np.int64, op, 0, height, x.dtype, width * inner),
        columns=computed_table(_column_offset, (taps, op.size[1]), np.int64, op, 1, width, x.dtype, inner),
        row_fractions=_fractions(op, 0, height, x.dtype, 1, spare=0),
        fractions=_fractions(op, 1, width, x.dtype, inner, spare=BYTES),
        lines=scratch(parts * 2 * taps * line_size, f"u{x.dtype.itemsize}"),
        line_size=line_size,
        planes=planes,
        plane_size=height * width * inner,
        height=op.size[0],
        width=op.size[1],
        inner=inner,
        parts=parts,
    )
    return CompiledStep([kernel])


RULE = Rule(operations=(ops.Resize,), build=_build, refusal=defined_on_narrow, cost=_cost)
