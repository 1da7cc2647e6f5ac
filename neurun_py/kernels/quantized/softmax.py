"""Softmax and its logarithm on 8 bits. All that depends only on a value's distance below its peak is in tables.

A long line along the last axis makes a table of its own results, and then only looks up vectors of bytes.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from neurun_py import semantics
from neurun_py.contract import CompiledStep, Options, buffer
from neurun_py.ir import Node, ops
from neurun_py.ir.symbolic import typical
from neurun_py.kernels.lanes import lane_sum
from neurun_py.kernels.quantized import fixed_point
from neurun_py.kernels.quantized.encoding import ByteInput, needs_bytes, source_of, table_of
from neurun_py.kernels.rule import CYCLE, STEP_SECONDS, Context, Rule
from neurun_py.semantics.quantized.fixed_point import INT32_MAX, shift_right
from neurun_py.semantics.quantized.rescaling import rescale_of, rescaled
from neurun_py.semantics.quantized.softmax import DISTANCE_BITS, SUM_BITS, distance_rescale, exponentials, reach
from neurun_py.simd import (
    LANES,
    TARGET,
    Kernel,
    Pointer,
    Vector,
    convert,
    fold_lanes,
    iota,
    load,
    local,
    maximum,
    minimum,
    parameters,
    reinterpret,
    share,
    splat,
    store,
    store_partial,
    unrolled,
    where,
    zeros,
)
from neurun_py.simd.integer import BYTES, PAIRS, bits_of, byte_pair_products, dot, look_up, wide_products

_SECONDS_FOR_A_LINE, _SECONDS_FOR_A_VALUE = 41.25 * CYCLE, 4.125 * CYCLE
_SECONDS_FOR_A_VECTOR = 32 * CYCLE
LEAST_LONG = 48  # values of a line, which repay its table
_LOOKS_UP = TARGET.has("ssse3") or TARGET.is_arm
_TERM_BYTES = 3
_LEAST_SEEN = 1 << 21  # a weight below this is less than half a step, even beside the peak alone


@parameters
class Shares:
    weights: Pointer  # int32

    def of_line(self, total: Any, dtype: np.dtype) -> tuple[Any, Any]:
        inverse, shift = fixed_point.reciprocal(total, SUM_BITS)
        return inverse, shift + 31 - 8 * dtype.itemsize

    def of_value(self, line: tuple[Any, Any], distance: Any, limits: np.iinfo) -> Any:
        inverse, shift = line
        share = fixed_point.shift_right(
            fixed_point.high_product(inverse, convert(self.weights[distance], np.int64)), shift
        )
        return minimum(share + limits.min, limits.max)

    def of_vector(self, line: tuple[Any, Any], first: Any, limits: np.iinfo) -> Vector:
        """Nothing is negative, so the second rounding needs only the upper half of the product."""
        inverse, shift = splat(convert(line[0], np.int32)), convert(minimum(line[1] - 1, 31), np.int32)
        one, other = wide_products(load(self.weights + first), inverse, inverse)
        high = bits_of(one + (1 << 30), other + (1 << 30), 31)
        return minimum((((high >> shift) + 1) >> 1) + limits.min, limits.max)


@parameters
class Logarithms:
    exponents: Pointer  # Q5
    reach: int
    multiplier: int  # from an exponent back to a distance
    shift: int

    def of_line(self, total: Any, dtype: np.dtype) -> tuple[Any, Any]:
        """The logarithm of the sum, and the distance from which on a result would not fit."""
        logarithm = fixed_point.log_of_at_least_one(total)
        overflow = -fixed_point.multiply(logarithm - (1 << 31), self.multiplier, self.shift)
        return logarithm, minimum(overflow, self.reach + 1)

    def of_value(self, line: tuple[Any, Any], distance: Any, limits: np.iinfo) -> Any:
        return self._of_exponent(line, distance, self.exponents[distance], limits)

    def of_vector(self, line: tuple[Any, Any], first: Any, limits: np.iinfo) -> Vector:
        return self._of_exponent(line, convert(iota(), np.int64) + first, load(self.exponents + first), limits)

    def _of_exponent(self, line: tuple[Any, Any], distance: Any, exponent: Any, limits: np.iinfo) -> Any:
        steps = fixed_point.shift_right(exponent - line[0], 31 - DISTANCE_BITS - 4)
        return where(distance < line[1], minimum(maximum(steps + limits.max, limits.min), limits.max), limits.min)


@parameters
class QuantizedSoftmax(Kernel):
    x: ByteInput
    y: Pointer
    terms: Pointer  # of the sum
    results: Shares | Logarithms
    lines: int
    extent: int
    inner: int

    def run(self, worker: int, workers: int) -> None:
        first, last = share(self.lines, worker, workers)
        for number in range(first, last):
            start = number // self.inner * self.inner * self.extent + number % self.inner
            peak = total = 0
            for index in range(self.extent):
                peak = max(peak, _value(self, start + index * self.inner))
            for index in range(self.extent):
                total += self.terms[peak - _value(self, start + index * self.inner)]
            line = _of_line(self, total)
            for index in range(self.extent):
                _write(self, line, peak, start + index * self.inner)


@unrolled
def _value(kernel: QuantizedSoftmax, place: Any) -> Any:
    return kernel.x.value(place)


@unrolled
def _of_line(kernel: QuantizedSoftmax, total: Any) -> tuple[Any, Any]:
    return kernel.results.of_line(minimum(maximum(convert(total, np.int64), 1), INT32_MAX), kernel.y.dtype)


@unrolled
def _write(kernel: QuantizedSoftmax, line: tuple[Any, Any], peak: Any, place: Any) -> None:
    kernel.y[place] = kernel.results.of_value(line, peak - _value(kernel, place), np.iinfo(kernel.y.dtype))


@parameters
class LongSoftmax(QuantizedSoftmax):
    planes: Pointer  # [_TERM_BYTES, 256]: the bytes of the terms
    live: int  # from this distance on, every result is the least

    def run(self, worker: int, workers: int) -> None:
        first, last = share(self.lines, worker, workers)
        table, extent = _least_results(self), self.extent
        for number in range(first, last):
            start, peaks, sums = number * extent, zeros(BYTES, np.uint8), _no_sums()
            for index in range(0, extent, BYTES):
                peaks = _greater(self, peaks, start + index, extent - index)
            peak = _peak(peaks)
            for index in range(0, extent, BYTES):
                sums = _add_terms(self, sums, peak, start + index, extent - index)
            line = _of_line(self, _total(sums))
            for distance in range(0, self.live, LANES):
                _tabulate(self, line, table, distance)
            for index in range(0, extent, BYTES):
                _write_vector(self, table, peak, start + index, extent - index)


@unrolled
def _least_results(kernel: LongSoftmax) -> Pointer:
    table = local(256, kernel.y.dtype)
    store(table, splat(kernel.y.dtype.type(np.iinfo(kernel.y.dtype).min), 256))
    return table


@unrolled
def _no_sums() -> list[Vector]:
    return [zeros(LANES, np.int32)] * _TERM_BYTES


def _values(kernel: LongSoftmax, place: Any) -> Vector:
    return load(kernel.x.data + place, BYTES) ^ kernel.x.flip


def _first_bytes(vector: Vector, count: Any) -> Vector:
    return where(convert(iota(BYTES), np.int8) < minimum(count, BYTES), vector, 0)


@unrolled
def _greater(kernel: LongSoftmax, peaks: Vector, place: Any, count: Any) -> Vector:
    return maximum(peaks, _first_bytes(_values(kernel, place), count))


@unrolled
def _peak(peaks: Vector) -> Vector:
    return splat(fold_lanes(peaks, maximum), BYTES)


@unrolled
def _add_terms(kernel: LongSoftmax, sums: Sequence[Vector], peak: Vector, place: Any, count: Any) -> list[Vector]:
    distances = peak - _values(kernel, place)
    parts = [_first_bytes(look_up(kernel.planes + 256 * byte, distances), count) for byte in range(_TERM_BYTES)]
    pairs = [byte_pair_products(part, splat(np.int8(1), BYTES)) for part in parts]
    return [dot(PAIRS, total, each, splat(np.int16(1), 2 * LANES)) for total, each in zip(sums, pairs, strict=True)]


@unrolled
def _total(sums: Sequence[Vector]) -> Any:
    wide = [convert(reinterpret(each, np.uint32), np.int64) << 8 * byte for byte, each in enumerate(sums)]
    return lane_sum(sum(wide[1:], wide[0]))


@unrolled
def _tabulate(kernel: LongSoftmax, line: tuple[Any, Any], table: Pointer, distance: Any) -> None:
    store(table + distance, convert(kernel.results.of_vector(line, distance, np.iinfo(table.dtype)), table.dtype))


@unrolled
def _write_vector(kernel: LongSoftmax, table: Pointer, peak: Vector, place: Any, count: Any) -> None:
    results = look_up(reinterpret(table, np.uint8), peak - _values(kernel, place))
    store_partial(reinterpret(kernel.y, np.uint8) + place, results, count)


def _is_long(node: Node) -> bool:
    assert isinstance(node.op, ops.AlongAxis)
    extent, *inner = node.output.shape[node.op.axis :]
    return _LOOKS_UP and math.prod(inner) == 1 and typical(extent) >= LEAST_LONG


def _logarithms(node: Node) -> Logarithms:
    forward = distance_rescale(node)
    back = rescale_of(1 / max(forward.scales[0], 1))
    exponents = table_of(rescaled(-np.arange(256), forward))
    return Logarithms(exponents=exponents, reach=reach(forward), multiplier=back.multipliers[0], shift=back.shifts[0])


def _cost(node: Node, options: Options) -> float:
    assert isinstance(node.op, ops.AlongAxis)
    each = _SECONDS_FOR_A_VECTOR / BYTES if _is_long(node) else _SECONDS_FOR_A_VALUE
    each += _SECONDS_FOR_A_LINE / node.output.shape[node.op.axis]
    return STEP_SECONDS + node.output.type.size * each


def _build(nodes: Sequence[Node], context: Context) -> CompiledStep:
    (node,) = nodes
    op, (x,), weights = node.op, node.inputs, exponentials(node)
    assert isinstance(op, ops.AlongAxis)
    lines = x.type.size // x.shape[op.axis]
    terms, is_plain = shift_right(weights, SUM_BITS), isinstance(op, ops.Softmax)
    kind: Callable[..., QuantizedSoftmax] = QuantizedSoftmax
    if _is_long(node):
        planes = table_of([terms >> 8 * byte for byte in range(_TERM_BYTES)], np.uint8)
        live = int(np.flatnonzero(weights >= _LEAST_SEEN).max(initial=0)) + 1 if is_plain else 256
        kind = functools.partial(LongSoftmax, planes=planes, live=live)
    kernel = kind(
        x=source_of(x, context.weights),
        y=buffer(node.output),
        terms=table_of(terms),
        results=Shares(weights=table_of(weights, np.int32)) if is_plain else _logarithms(node),
        lines=lines,
        extent=x.shape[op.axis],
        inner=math.prod(x.shape[op.axis + 1 :]),
        parts=context.parts(_cost(node, context.options), lines),
    )
    return CompiledStep([kernel])


RULE = Rule(
    operations=(ops.Softmax, ops.LogSoftmax),
    build=_build,
    refusal=lambda node: needs_bytes(node, node.inputs) or semantics.refusal(node),
    cost=_cost,
)
