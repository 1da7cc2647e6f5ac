"""ReduceProd on 8 and 16 bits and L2Normalization on 8, in the scalar steps of their definitions."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from neurun_py.contract import CompiledStep, Options
from neurun_py.ir import Node, ops
from neurun_py.ir.symbolic import formula, smaller
from neurun_py.ir.symbolic.terms import exponent_of, floor, power_of_two, select, truncated
from neurun_py.kernels.nest import Nest, dense_strides, merged_axes, nest_of, offsets_at
from neurun_py.kernels.quantized import fixed_point
from neurun_py.kernels.quantized.encoding import (
    ByteInput,
    Encoder,
    defined_on_bytes,
    defined_on_narrow,
    encoder_of,
    source_of,
    unsigned_of,
)
from neurun_py.kernels.rule import CYCLE, STEP_SECONDS, Context, Rule
from neurun_py.semantics.quantized.fixed_point import INT32_MAX
from neurun_py.semantics.quantized.rescaling import LARGEST_FACTOR, scale
from neurun_py.simd import Kernel, Pointer, convert, minimum, parameters, share, unrolled

_SECONDS_FOR_A_VALUE = 11 * CYCLE


@parameters
class MultiplyLines(Kernel):
    x: ByteInput
    y: Pointer
    encoder: Encoder
    lines: Nest
    line: Nest
    multiplier: int  # each factor's share of the change of scale
    shift: int

    def run(self, worker: int, workers: int) -> None:
        first, last = share(self.lines.count, worker, workers)
        for number in range(first, last):
            (start,) = offsets_at(self.lines, number)
            product = _centred(self.x, start)
            for index in range(1, self.line.count):
                product = _rescaled(self, product * _centred(self.x, start + offsets_at(self.line, index)[0]))
            self.y[number] = _encoded(self.encoder, _rescaled(self, product))


@unrolled
def _centred(x: ByteInput, place: Any) -> Any:
    return x.value(place) - x.zero


@unrolled
def _rescaled(kernel: MultiplyLines, product: Any) -> Any:
    return fixed_point.wrapped((product * kernel.multiplier + ((1 << kernel.shift) >> 1)) >> kernel.shift)


@unrolled
def _encoded(encoder: Encoder, steps: Any) -> Any:
    return encoder.clamp(steps + encoder.zero)


@parameters
class NormalizeLines(Kernel):
    x: ByteInput
    y: Pointer
    encoder: Encoder
    lines: Nest
    extent: int
    stride: int
    early_shift: int  # of the factor 128, what comes before the multiplication

    def run(self, worker: int, workers: int) -> None:
        first, last = share(self.lines.count, worker, workers)
        for number in range(first, last):
            (start,), squares = offsets_at(self.lines, number), 0
            for place in range(start, start + self.extent * self.stride, self.stride):
                squares += _centred(self.x, place) * _centred(self.x, place)
            inverse = _inverse_root(squares)
            for place in range(start, start + self.extent * self.stride, self.stride):
                self.y[place] = _encoded(self.encoder, _normalized(self, _centred(self.x, place), inverse))


@unrolled
def _inverse_root(squares: Any) -> tuple[Any, Any]:
    return fixed_point.inverse_sqrt(minimum(convert(squares, np.int64), INT32_MAX))


@unrolled
def _normalized(kernel: NormalizeLines, value: Any, inverse: tuple[Any, Any]) -> Any:
    return fixed_point.multiply(value << kernel.early_shift, inverse[0], inverse[1] + 7 - kernel.early_shift)


def _nest(node: Node, axes: Sequence[int], along: bool) -> Nest:
    """The loop nest over these axes of the input, or over all the others."""
    shape = node.inputs[0].shape
    extents = tuple(extent if (axis in axes) == along else 1 for axis, extent in enumerate(shape))
    return nest_of(merged_axes(extents, [dense_strides(shape)]), 1)


def _cost(node: Node, options: Options) -> float:
    return STEP_SECONDS + node.inputs[0].type.size * _SECONDS_FOR_A_VALUE


def _root(value: float, degree: int) -> float:
    """`value ** (1 / degree)` to 13 digits, of which a multiplier keeps 5."""
    small = abs(math.log(value)) / 256 / degree
    growth = 0.0  # exp(small) - 1
    for power in range(14, 0, -1):
        growth = (growth + 1) * small / power
    for _ in range(8):
        growth = growth * (growth + 2)
    return growth + 1 if value > 1 else 1 / (growth + 1)


@formula
def _share_of_scale(x_scale: float, y_scale: float, count: int) -> tuple[int, int]:
    """The multiplier and the right shift that `for_wide_totals(rescale_of(factor))` stands for."""
    factor = smaller(x_scale / _root(y_scale, count), LARGEST_FACTOR / 2)
    exponent = exponent_of(factor) + 1
    multiplier = truncated(floor(factor * power_of_two(31 - exponent) + 0.5))
    carries = multiplier == 1 << 31
    multiplier, exponent = select(carries, 1 << 30, multiplier), exponent + carries
    multiplier = select(exponent < -31, 0, smaller((multiplier + (1 << 15)) // (1 << 16), 0x7FFF))
    shift = 31 - select(exponent < -31, 0, exponent)
    # Where it can, the shift takes the multiplier's 16 low bits of zeros, since the product needs the room.
    return select(shift > 16, multiplier, multiplier * (1 << 16)), select(shift > 16, shift - 16, shift)


def _build_product(nodes: Sequence[Node], context: Context) -> CompiledStep:
    (node,) = nodes
    op, (x,), y = node.op, node.inputs, node.output
    assert isinstance(op, ops.ReduceProd)
    line = _nest(node, op.axes, along=True)
    multiplier, shift = _share_of_scale(float(scale(x)), float(scale(y)), line.count)
    kernel = MultiplyLines(
        x=source_of(x, context.weights),
        y=unsigned_of(y, context.weights),
        encoder=encoder_of(y),
        lines=_nest(node, op.axes, along=False),
        line=line,
        multiplier=multiplier,
        shift=shift,
        parts=context.parts(_cost(node, context.options), y.type.size),
    )
    return CompiledStep([kernel])


def _build_normalization(nodes: Sequence[Node], context: Context) -> CompiledStep:
    (node,) = nodes
    op, (x,), y = node.op, node.inputs, node.output
    assert isinstance(op, ops.L2Normalization)
    lines = _nest(node, [op.axis], along=False)
    kernel = NormalizeLines(
        x=source_of(x, context.weights),
        y=unsigned_of(y, context.weights),
        encoder=encoder_of(y, zero=128),
        lines=lines,
        extent=x.shape[op.axis],
        stride=math.prod(x.shape[op.axis + 1 :]),
        early_shift=7 if x.dtype.kind == "u" else 0,
        parts=context.parts(_cost(node, context.options), lines.count),
    )
    return CompiledStep([kernel])


def _refusal(node: Node) -> str | None:
    is_mixed = node.inputs[0].dtype != node.output.dtype
    defined = defined_on_narrow if isinstance(node.op, ops.ReduceProd) else defined_on_bytes
    return defined(node) or ("it needs an output of its input's type" if is_mixed else None)


RULES = (
    Rule(operations=(ops.ReduceProd,), build=_build_product, refusal=_refusal, cost=_cost),
    Rule(operations=(ops.L2Normalization,), build=_build_normalization, refusal=_refusal, cost=_cost),
)
