"""Convolutions and matrix products."""

import math

import numpy as np

from support.tflite_builder import SAME, VALID, Scale
from support.tflite_recipes.base import (
    FLOAT,
    SIGNED,
    activation,
    need,
    random_window,
    recipe,
    window_options,
)


def weighted(d, x, shape, axis, depth, four_bits=False):
    """Weights, a bias and the result of a layer that sums `depth` products."""
    channels = shape[axis]
    if not d.quantized:
        weights = (d.noise(shape) / math.sqrt(depth)).astype(d.dtype)
        return (d.input if d.chance(0.1) else d.constant)(weights), d.constant(d.noise(channels)), d.result()
    most = 7 if four_bits and d.dtype.kind == "i" and d.chance(0.15) else 127
    step = 1 / most / math.sqrt(depth)
    if d.dtype.kind == "u":
        scale = Scale(d.step(step), d.pick([d.between(110, 145), d.between(0, 255)]))
        weights = d.builder.constant(d.noise(shape), scale)
    else:
        scale = Scale(d.step(step * d.rng.uniform(0.2, 2, channels if d.chance(0.7) else 1)), 0, axis)
        values = d.rng.integers(-most, most + 1, shape, np.int8)
        weights = (d.builder.int4 if most == 7 else d.builder.constant)(values, scale)
    spread = 1 << (8 * d.dtype.itemsize + 4)
    totals = d.rng.integers(-spread, spread, channels, np.int64 if d.dtype.itemsize == 2 else np.int32)
    bias = d.builder.constant(totals, Scale(x.scale.scale * scale.scale))
    return weights, bias, d.result(d.scale(max(d.reach(x), 20 * x.scale.scale) * 1.3))


@recipe("CONV_2D", "DEPTHWISE_CONV_2D", weight=9)
def convolution(d, kind):
    x, window = d.source([4]), random_window(d)
    depth, dilation = x.shape[3], (d.between(1, 3), d.between(1, 3)) if d.chance(0.25) else (1, 1)
    options = window_options(d, x, window, dilation) | activation(d)
    if kind == "CONV_2D":
        groups = d.pick([n for n in (1, 2, 3, 4) if depth % n == 0]) if d.chance(0.25) else 1
        shape = (groups * d.pick([1, 2, 3, 7, 8, 16, 19]), *window, depth // groups)
        weights, bias, out = weighted(d, x, shape, 0, math.prod(shape[1:]), four_bits=True)
    else:
        options["depthMultiplier"] = multiplier = d.pick([1, 1, 1, 2, 3])
        shape = (1, *window, depth * multiplier)
        weights, bias, out = weighted(d, x, shape, 3, math.prod(window), four_bits=d.dtype.itemsize == 1)
    return d.op(kind, x, weights, bias, out=out, dilationHFactor=dilation[0], dilationWFactor=dilation[1], **options)


@recipe("TRANSPOSE_CONV", weight=2)
def transpose_convolution(d, kind):
    x, window, channels = d.source([4]), random_window(d), d.pick([1, 3, 8, 17])
    strides, padding = (d.between(1, 3), d.between(1, 3)), d.pick([SAME, VALID])
    size = [
        (n - 1) * stride + (1 if padding == SAME else taps) + d.between(0, stride - 1)
        for n, stride, taps in zip(x.shape[1:3], strides, window, strict=True)
    ]
    weights, bias, out = weighted(d, x, (channels, *window, x.shape[3]), 0, math.prod(window) * x.shape[3])
    inputs = ([x.shape[0], *size, channels], weights, x, *[bias] * d.chance(0.7))
    return d.op(kind, *inputs, out=out, padding=padding, strideH=strides[0], strideW=strides[1], **activation(d))


@recipe("FULLY_CONNECTED", weight=2.5)
def fully_connected(d, kind):
    x, keep = d.source([2, 3, 4]), d.chance(0.5)
    depth = x.shape[-1] if keep else math.prod(x.shape[d.between(1, len(x.shape) - 1) :])
    need(depth <= 1500)
    weights, bias, out = weighted(d, x, (d.pick([1, 5, 16, 35]), depth), 0, depth, four_bits=True)
    return d.op(kind, x, weights, bias if d.chance(0.8) else None, out=out, keepNumDims=keep, **activation(d))


@recipe("BATCH_MATMUL", dtypes=FLOAT + SIGNED, weight=1.5)
def batch_matmul(d, kind):
    x, swap_lhs, swap_rhs = d.source([2, 3, 4]), d.chance(0.3), d.chance(0.4)
    depth, batch = x.shape[-2 if swap_lhs else -1], [n if d.chance(0.7) else 1 for n in x.shape[d.between(0, 2) : -2]]
    other = d.operand((*batch, *(depth, d.between(1, 20))[:: -1 if swap_rhs else 1]))
    out = d.result(d.scale(d.reach(x) * d.reach(other) * math.sqrt(depth)))
    return d.op(kind, x, other, out=out, adjointLhs=swap_lhs, adjointRhs=swap_rhs)
