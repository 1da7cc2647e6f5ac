"""Quantised sums, means, products, average pooling and L2 normalisation."""

import math

import numpy as np

from neurun_py.ir import Node, ops
from neurun_py.semantics.pooling import fold_windows, window_counts
from neurun_py.semantics.quantized import fixed_point
from neurun_py.semantics.quantized.rescaling import (
    centred,
    for_wide_totals,
    not_narrow,
    rescale_of,
    rescaled,
    saturated,
    scale,
    stored,
    without_rescale,
    zero_point,
)
from neurun_py.semantics.registry import defines


@defines(ops.Summation, quantized=True, unless=without_rescale)
def summation(node: Node, x: np.ndarray) -> np.ndarray:
    op = node.op
    assert isinstance(op, ops.Summation) and op.rescale
    totals = centred(node.inputs[0], x).sum(op.axes, keepdims=op.keep_dims)
    return stored(node.output, rescaled(fixed_point.wrapped(totals), op.rescale))


@defines(ops.ReduceProd, quantized=True, unless=not_narrow)
def reduce_product(node: Node, x: np.ndarray) -> np.ndarray:
    """Every factor brings its own share of the change of scale, so that the product stays within 32 bits."""
    assert isinstance(node.op, ops.ReduceProd)
    axes = node.op.axes
    count = math.prod(x.shape[axis] for axis in axes)
    factors = np.moveaxis(centred(node.inputs[0], x), axes, range(len(axes))).reshape(count, *node.output.shape)
    if not count:
        return stored(node.output, np.rint(np.ones(node.output.shape) / scale(node.output)))
    share = for_wide_totals(rescale_of(float(scale(node.inputs[0])) / float(scale(node.output)) ** (1 / count)))
    product = factors[0]
    for factor in factors[1:]:
        product = fixed_point.wrapped(rescaled(product * factor, share))
    return stored(node.output, fixed_point.wrapped(rescaled(product, share)))


@defines(ops.AveragePool2D, quantized=True, unless=not_narrow)
def average_pool(node: Node, x: np.ndarray) -> np.ndarray:
    """The mean of the stored values, with ties away from zero. Padding that counts holds the zero point."""
    op = node.op
    assert isinstance(op, ops.AveragePool2D)
    counts = window_counts(op, (x.shape[1], x.shape[2]))[:, :, None]
    totals = fold_windows(op, centred(node.inputs[0], x), np.add, 0) + counts * zero_point(node.inputs[0])
    return saturated(node.output, np.sign(totals) * ((np.abs(totals) + counts // 2) // counts), op.clamp)


@defines(ops.L2Normalization, quantized=True, unless=not_narrow)
def l2_normalization(node: Node, x: np.ndarray) -> np.ndarray:
    """The output's scale is always 1/128, about the middle of its type."""
    assert isinstance(node.op, ops.L2Normalization)
    values = centred(node.inputs[0], x)
    squares = np.minimum(np.square(values).sum(node.op.axis, keepdims=True), fixed_point.INT32_MAX)
    multiplier, shift = fixed_point.inverse_sqrt(squares)
    if x.dtype.kind == "u":
        return saturated(node.output, 128 + fixed_point.multiply(values << 7, multiplier, shift))
    return saturated(node.output, fixed_point.multiply(values, multiplier, shift + 7))
