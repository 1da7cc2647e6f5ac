"""Quantised elementwise operations of two inputs."""

import numpy as np

from neurun_py.ir import Node, Rescale, ops
from neurun_py.semantics.elementwise import ARITHMETIC, function
from neurun_py.semantics.quantized import fixed_point
from neurun_py.semantics.quantized.rescaling import (
    centred,
    not_narrow,
    rescale_of,
    rescaled,
    scale,
    stored,
    without_rescale,
)
from neurun_py.semantics.registry import defines

COMPARISON_SHIFT = 8


@defines(ops.Add, ops.Sub, ops.Mul, ops.SquaredDifference, quantized=True, unless=without_rescale)
def arithmetic(node: Node, *inputs: np.ndarray) -> np.ndarray:
    op = node.op
    assert isinstance(op, ops.Arithmetic) and op.rescale
    terms = [centred(operand, x) << op.left_shift for operand, x in zip(node.inputs, inputs, strict=True)]
    if op.input_rescales:
        terms = [rescaled(term, rescale) for term, rescale in zip(terms, op.input_rescales, strict=True)]
    return stored(node.output, rescaled(fixed_point.wrapped(ARITHMETIC[type(op)](*terms)), op.rescale), op.clamp)


@defines(ops.Div, quantized=True, unless=without_rescale)
def divide(node: Node, lhs: np.ndarray, rhs: np.ndarray) -> np.ndarray:
    """The dividend, shifted as far left as it goes, times the divisor's reciprocal. A table saturates at a zero."""
    op = node.op
    assert isinstance(op, ops.Div) and op.rescale
    dividend, divisor = centred(node.inputs[0], lhs), centred(node.inputs[1], rhs)
    dividend = np.where(divisor < 0, -dividend, dividend)
    inverse, inverse_shift = fixed_point.reciprocal(np.maximum(np.abs(divisor), 1), 31)
    headroom = fixed_point.leading_zeros(np.where(dividend < 0, ~dividend, dividend)) - 1
    quotient = fixed_point.high_product(dividend << headroom, inverse)
    amount = np.maximum(inverse_shift + headroom - op.rescale.shifts[0], 0)
    steps = fixed_point.shift_right(fixed_point.high_product(quotient, op.rescale.multipliers[0]), amount)
    return stored(node.output, np.where(divisor == 0, dividend << 16, steps), op.clamp)


def prelu_rescales(node: Node) -> tuple[Rescale, Rescale]:
    """For an input that is not negative, and for the product of a negative one with its alpha."""
    x, alpha, output = (float(scale(operand)) for operand in (*node.inputs, node.output))
    return rescale_of(x / output), rescale_of(x * alpha / output)


@defines(ops.PRelu, quantized=True, unless=not_narrow)
def prelu(node: Node, x: np.ndarray, alpha: np.ndarray) -> np.ndarray:
    above, below = prelu_rescales(node)
    x, alpha = centred(node.inputs[0], x), centred(node.inputs[1], alpha)
    return stored(node.output, np.where(x < 0, rescaled(x * alpha, below), rescaled(x, above)))


@defines(ops.Comparison, quantized=True, unless=not_narrow)
def compare(node: Node, *inputs: np.ndarray) -> np.ndarray:
    """Real values, rounded to multiples of `2 ** -COMPARISON_SHIFT`."""
    sides = zip(node.inputs, inputs, strict=True)
    return function(node.op, *[rescaled(centred(o, x) << COMPARISON_SHIFT, rescale_of(scale(o))) for o, x in sides])
