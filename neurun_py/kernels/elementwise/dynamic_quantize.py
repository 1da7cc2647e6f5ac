"""DynamicQuantize: one pass finds both extremes, and a second quantises with the scale that follows from them."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from neurun_py.contract import CompiledStep, buffer
from neurun_py.ir import Node, Rounding, ops
from neurun_py.ir.tensor import FLOAT32, INT32, UINT8
from neurun_py.kernels.elementwise.conversions import quantize
from neurun_py.kernels.quantized.rescaling import to_even
from neurun_py.kernels.rule import Context, Rule, memory_seconds
from neurun_py.simd import (
    LANES,
    Kernel,
    Pointer,
    Vector,
    absolute,
    ceil_div,
    convert,
    fold_lanes,
    iota,
    load,
    maximum,
    parameters,
    reinterpret,
    routine,
    scratch,
    share,
    splat,
    store,
    store_partial,
    take,
    unrolled,
    when,
    where,
    zeros,
)
from neurun_py.simd.integer import BYTES, narrow
from neurun_py.simd.vector import any_lane

_TO_BYTES = ops.Quantize(dtype=UINT8, rounding=Rounding.FLOAT_EVEN)
_WHOLE = np.float32(3 << 22)  # beside this, a float holds whole numbers only
# No quotient is above 256, and three roundings of 2 ** -24 each part it from the product: less than 2 ** -14 in all.
_CLEAR_OF_A_TIE = np.float32(0.5 - 2**-13)

# The bits of the highest and the lowest values. As int32 the positive floats are in order above all others, and as
# uint32 the negative ones are by their size. A NaN is beyond infinity in one of the two, so it needs no test.
Extremes = tuple[Vector, Vector]


@unrolled
def _zeros() -> Extremes:
    return zeros(LANES, INT32), reinterpret(zeros(LANES, INT32) - (1 << 30) - (1 << 30), np.uint32)


def _widened(extremes: Extremes, bits: Vector) -> Extremes:
    return maximum(extremes[0], bits), maximum(extremes[1], reinterpret(bits, np.uint32))


@unrolled
def _with_vectors(extremes: Extremes, x: Pointer, count: int) -> Extremes:
    for number in range(count):
        extremes = _widened(extremes, reinterpret(load(x + number * LANES), INT32))
    return extremes


@unrolled
def _with_some(extremes: Extremes, x: Pointer, count: Any) -> Extremes:
    return _widened(extremes, where(iota(LANES) < convert(count, INT32), reinterpret(load(x), INT32), 0))


@unrolled
def _with_block(extremes: Extremes, x: Pointer) -> Extremes:
    return _with_vectors(extremes, x, BYTES // LANES)


@unrolled
def _with_piece(extremes: Extremes, found: Pointer, piece: Any) -> Extremes:
    return _with_vectors(extremes, found + 2 * LANES * piece, 2)


@unrolled
def _keep(extremes: Extremes, found: Pointer, piece: Any) -> None:
    for number, bits in enumerate(extremes):
        store(found + (2 * piece + number) * LANES, reinterpret(bits, FLOAT32))


@routine
def extremes_of(x: Pointer, count: int) -> Extremes:
    """Of so many values and of 0."""
    index, extremes = 0, _zeros()
    while index + BYTES <= count:
        extremes = _with_block(extremes, x + index)
        index += BYTES
    while index < count:
        extremes = _with_some(extremes, x + index, count - index)
        index += LANES
    return extremes


def high_and_low(extremes: Extremes) -> list[Vector]:
    return [reinterpret(splat(fold_lanes(bits, maximum)), FLOAT32) for bits in extremes]


@parameters
class FindExtremes(Kernel):
    x: Pointer
    size: int
    found: Pointer  # two vectors for each piece
    pieces: int

    def run(self, worker: int, workers: int) -> None:
        first_piece, last_piece = share(self.pieces, worker, workers)
        for piece in range(first_piece, last_piece):
            first, last = share(ceil_div(self.size, BYTES), piece, self.pieces)
            count = min(last * BYTES, self.size) - first * BYTES
            _keep(extremes_of(self.x + first * BYTES, count), self.found, piece)


def find_extremes(x: Pointer, size: int, parts: int) -> FindExtremes:
    return FindExtremes(x=x, size=size, found=scratch(2 * LANES * parts, FLOAT32), pieces=parts, parts=parts)


@routine
def found_extremes(found: Pointer, pieces: int) -> Extremes:
    extremes = _zeros()
    for piece in range(pieces):
        extremes = _with_piece(extremes, found, piece)
    return extremes


@parameters
class QuantizeByExtremes(Kernel):
    x: Pointer
    size: int
    found: Pointer
    pieces: int
    y: Pointer
    scale: Pointer
    zero_point: Pointer

    def run(self, worker: int, workers: int) -> None:
        scale, inverse, zero_point = _levels(found_extremes(self.found, self.pieces))
        if worker == 0:
            _write_levels(self, scale, zero_point)
        first, last = share(ceil_div(self.size, BYTES), worker, workers)
        index, stop = first * BYTES, min(last * BYTES, self.size)
        while index + BYTES <= stop:
            _quantize_block(self.x + index, self.y + index, scale, inverse, zero_point)
            index += BYTES
        while index < stop:
            store_partial(self.y + index, _quantized(self.x + index, scale, zero_point, LANES), stop - index)
            index += LANES


@unrolled
def _levels(extremes: Extremes) -> tuple[Vector, Vector, Any]:
    high, low = high_and_low(extremes)
    scale = where(high != low, (high - low) / 255.0, 1.0)
    return scale, 1.0 / scale, convert(quantize(_TO_BYTES, -low, scale, convert(0, FLOAT32))[0], np.int64)


@unrolled
def _write_levels(kernel: QuantizeByExtremes, scale: Vector, zero_point: Any) -> None:
    kernel.scale[0], kernel.zero_point[0] = scale[0], convert(zero_point, UINT8)


@unrolled
def _quantized(x: Pointer, scale: Vector, zero_point: Any, count: int) -> Vector:
    steps = [load(x + start) / scale for start in range(0, count, LANES)]
    return take(narrow([to_even(where(each == each, each, 0.0)) for each in steps], zero_point)[0], 0, count)


@unrolled
def _quantize_block(x: Pointer, y: Pointer, scale: Vector, inverse: Vector, zero_point: Any) -> None:
    """A product with the inverse rounds as the quotient does, unless it is near a tie or is not finite."""
    steps = [load(x + start) * inverse for start in range(0, BYTES, LANES)]
    shifted = [each + _WHOLE for each in steps]
    store(y, narrow([reinterpret(each, INT32) - int(_WHOLE.view(INT32)) for each in shifted], zero_point)[0])
    # Compared by their bits, so that a NaN is the largest.
    errors = [reinterpret(absolute(each - (whole - _WHOLE)), INT32) for each, whole in zip(steps, shifted, strict=True)]
    with when(any_lane(functools.reduce(maximum, errors) > int(_CLEAR_OF_A_TIE.view(INT32)))):
        store(y, _quantized(x, scale, zero_point, BYTES))


def _seconds(node: Node) -> float:
    return 3 * memory_seconds(node)


def _build(nodes: Sequence[Node], context: Context) -> CompiledStep:
    (node,) = nodes
    x, size, parts = context.weights.address(node.inputs[0]), node.inputs[0].type.size, context.parts(_seconds(node))
    y, scale, zero_point = map(buffer, node.outputs)
    finding = find_extremes(x, size, parts)
    quantizing = QuantizeByExtremes(
        x=x, size=size, found=finding.found, pieces=parts, y=y, scale=scale, zero_point=zero_point, parts=parts
    )
    return CompiledStep([finding, quantizing])


RULES = (
    Rule(
        operations=(ops.DynamicQuantize,),
        build=_build,
        refusal=lambda node: None,
        cost=lambda node, options: _seconds(node),
        takes_empty=True,
    ),
)
