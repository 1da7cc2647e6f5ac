"""How to add a valid, random use of each TFLite operator to a `random_tflite.Draft`, called `d` here."""

import functools
import math
from dataclasses import dataclass

import numpy as np

from support.tflite_builder import SAME, VALID, Scale

FLOAT = ("float32",)
BYTES = ("int8", "uint8")
SIGNED = ("int8", "int16")
QUANTIZED = ("int8", "uint8", "int16")
ALL = FLOAT + QUANTIZED


class Unfit(Exception):
    """The recipe does not suit the tensors at hand."""


@dataclass(frozen=True)
class Recipe:
    apply: object
    dtypes: tuple
    weight: float  # how often random graphs draw it


RECIPES = {}


def recipe(*kinds, dtypes=ALL, weight=1.0):
    def register(function):
        for kind in kinds:
            RECIPES[kind] = Recipe(functools.partial(function, kind=kind), dtypes, weight)
        return function

    return register


def need(condition):
    if not condition:
        raise Unfit


def activation(d):
    return {"fusedActivationFunction": d.pick([0, 0, 1, 2, 3])}


def unit_scale(d, span=1, top=False):
    """The fixed parameters of a result from 0 to `span`, or with `top` from `-span` to 0."""
    if not d.quantized:
        return None
    limits = np.iinfo(d.dtype)
    return Scale(2.0**-15) if limits.bits == 16 else Scale(span / 256, limits.max if top else limits.min)


def centred_scale(d):
    return d.quantized and Scale(2.0 ** (1 - 8 * d.dtype.itemsize), 128 if d.dtype.kind == "u" else 0)


def relabelled(d, x):
    """The result of an operator that works on stored values. Now and then the file gives those another meaning."""
    return d.result(d.scale(d.reach(x)) if d.chance(0.2) else x.scale)


# Products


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


def window_options(d, x, window, dilation=(1, 1)):
    fits = all((window[axis] - 1) * dilation[axis] < x.shape[1 + axis] for axis in (0, 1))
    stride = d.pick([(1, 1), (1, 1), (2, 2), (d.between(1, 3), d.between(1, 3))])
    return {"padding": VALID if fits and d.chance(0.4) else SAME, "strideH": stride[0], "strideW": stride[1]}


def random_window(d):
    return d.pick([(1, 1), (3, 3), (3, 3), (5, 5), (2, 2), (d.between(1, 4), d.between(1, 4))])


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


# Images


@recipe("L2_POOL_2D", dtypes=FLOAT, weight=0.7)
@recipe("MAX_POOL_2D", "AVERAGE_POOL_2D", weight=2.5)
def pool(d, kind):
    x = d.source([4])
    window = x.shape[1:3] if d.chance(0.15) else random_window(d)
    options = window_options(d, x, window) | activation(d)
    return d.op(kind, x, out=relabelled(d, x), filterHeight=window[0], filterWidth=window[1], **options)


@recipe("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR", weight=1.5)
def resize(d, kind):
    x, aligned, centred = d.source([4]), d.chance(0.4), d.chance(0.5)
    need(kind != "RESIZE_BILINEAR" or not (aligned and centred))
    size = [2 * n for n in x.shape[1:3]] if d.chance(0.3) else [d.between(1, 20), d.between(1, 20)]
    return d.op(kind, x, size, out=relabelled(d, x), alignCorners=aligned, halfPixelCenters=centred)


@recipe("DEPTH_TO_SPACE", "SPACE_TO_DEPTH", dtypes=FLOAT + BYTES)
def depth_and_space(d, kind):
    x = d.source([4])
    extents = x.shape[1:3] if kind == "SPACE_TO_DEPTH" else x.shape[3:]
    block = d.pick([n for n in (2, 3, 4) if all(e % n ** (3 - len(extents)) == 0 for e in extents)])
    return d.op(kind, x, blockSize=block, exact=True)


@recipe("SPACE_TO_BATCH_ND", weight=0.4)
def space_to_batch_and_back(d, kind):
    x = d.source([3, 4])
    block = [d.between(1, 3) for _ in x.shape[2:]]
    before = [d.between(0, 2) for _ in block]
    pads = [[low, -(n + low) % step] for low, n, step in zip(before, x.shape[1:], block, strict=False)]
    batched = d.op(kind, x, block, pads, exact=True)
    crops = [[d.between(0, low), d.between(0, high)] for low, high in pads]
    return [batched, d.op("BATCH_TO_SPACE_ND", batched, block, crops, exact=True)]


# Elementwise


def partner(d, x, scale=None):
    """A second operand: a branch of the graph, `x` itself, or noise of any rank that broadcasts."""
    alike = [y for y in d.pool if y.shape == x.shape and (scale is None or y.scale == scale)]
    if alike and d.chance(0.5):
        return d.pick(alike)
    shape = [n if d.chance(0.7) else 1 for n in x.shape[d.between(0, len(x.shape)) :]]
    if shape and d.chance(0.2):
        shape = [d.between(1, 3) if n == 1 else m for n, m in zip(x.shape[-len(shape) :], shape, strict=True)]
    return d.operand(tuple(shape), scale)


def either_order(d, x, y):
    return (x, y) if d.chance(0.7) else (y, x)


@recipe("SQUARED_DIFFERENCE", dtypes=("float32", "int8"))
@recipe("ADD", "SUB", "MUL", weight=4)
def arithmetic(d, kind):
    x = d.source()
    lhs, rhs = either_order(d, x, partner(d, x))
    first, second = d.reach(lhs), d.reach(rhs)
    scale = d.scale({"MUL": first * second, "SQUARED_DIFFERENCE": (first + second) ** 2}.get(kind, first + second))
    if scale and kind != "MUL":  # LiteRT aborts on a multiplier of 1 or more
        common = 2 * max(lhs.scale.scale, rhs.scale.scale)
        need((common * common if kind == "SQUARED_DIFFERENCE" else common) < scale.scale * 2**13)
    options = {} if kind == "SQUARED_DIFFERENCE" else activation(d)
    if kind in ("ADD", "SUB"):
        options["potScaleInt16"] = False
    return d.op(kind, lhs, rhs, out=d.result(scale), **options)


@recipe("DIV", dtypes=FLOAT + BYTES)
def divide(d, kind):
    x = d.source([1, 2, 3, 4])
    values, scale = d.noise(x.shape[d.between(0, len(x.shape) - 1) :]), d.scale(2)
    if not scale:
        return d.op(kind, x, d.input(np.copysign(np.abs(values) + 0.5, values)), **activation(d))
    # Where a quotient is below one step, LiteRT shifts by more than 31 bits and gives nonsense.
    divisor = d.input(np.where(values == scale.zero_point, values ^ 1, values), scale)
    values, scale = d.noise(x.shape), d.scale(2)
    x = d.input(np.where(np.abs(values.astype(int) - scale.zero_point) < 32, values ^ d.dtype.type(96), values), scale)
    out = d.result(d.scale(d.reach(x) / d.reach(divisor) * 8))
    steps = np.abs(d.real(x) / d.real(divisor) / out.scale.scale)
    need(steps.min() >= 2 and steps.max() < 2**12)
    return d.op(kind, x, divisor, out=out, **activation(d))


@recipe("MAXIMUM", "MINIMUM")
def extreme(d, kind):
    x = d.source()
    return d.op(kind, *either_order(d, x, partner(d, x, x.scale)), exact=True)


@recipe("PRELU", dtypes=FLOAT + BYTES, weight=2)
def prelu(d, kind):
    x = d.source([2, 3, 4])
    alpha = d.operand(d.pick([x.shape[-1:], (1,) * (len(x.shape) - 2) + x.shape[-1:], x.shape[1:], (1,)]))
    return d.op(kind, x, alpha, out=d.result(d.scale(d.reach(x) * 1.5)))


@recipe("POW", "FLOOR_DIV", "FLOOR_MOD", dtypes=FLOAT, weight=0.3)
def of_a_positive(d, kind):
    x = d.source([1, 2, 3, 4], exact=True)
    positive = d.input(np.abs(d.noise(x.shape[-1:])) + 0.5)
    return d.op(kind, *((positive, x) if kind == "POW" else (x, positive)))


@recipe("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL", dtypes=FLOAT + BYTES, weight=0.2)
def compare_and_select(d, kind):
    x = d.source([1, 2, 3, 4], exact=True)
    other = partner(d, x)
    need(other in d.exact)
    condition = d.op(kind, x, other, out=d.result(dtype="bool"))
    if d.chance(0.3):
        condition = d.op("LOGICAL_NOT", condition)
    if d.chance(0.3):
        condition = d.op(d.pick(["LOGICAL_AND", "LOGICAL_OR"]), condition, d.input(d.rng.random(x.shape[-1]) < 0.5))
    return [condition, d.op("SELECT_V2", condition, x, d.operand(x.shape[-1:], x.scale), out=d.result(x.scale))]


@recipe("NEG", "SQUARE", "SIN", "COS", dtypes=FLOAT, weight=0.3)
@recipe("ELU", dtypes=("float32", "int8"), weight=0.5)
@recipe("ABS", dtypes=FLOAT + SIGNED, weight=0.5)
@recipe("RELU_N1_TO_1", "RELU_0_TO_1", dtypes=FLOAT + BYTES, weight=0.5)
@recipe("HARD_SWISH", dtypes=FLOAT + BYTES, weight=1.5)
@recipe("RELU", "RELU6", weight=1.5)
@recipe("GELU", "LEAKY_RELU")
def unary(d, kind):
    x = d.source()
    scale = x.scale if d.chance(0.3) else d.scale(d.reach(x))
    need(not scale or x.scale.scale < 64 * scale.scale)
    options = {"GELU": {"approximate": d.chance(0.5)}, "LEAKY_RELU": {"alpha": d.pick([0.1, 0.25, 1.5, -0.3])}}
    return d.op(kind, x, out=d.result(scale), **options.get(kind, {}))


@recipe("LOGISTIC", "TANH", weight=1.5)
def squashing(d, kind):
    x = d.source()
    need(d.dtype.itemsize != 2 or x.scale.scale < 1)
    return d.op(kind, x, out=d.result(unit_scale(d) if kind == "LOGISTIC" else centred_scale(d)))


@recipe("EXP", dtypes=FLOAT + SIGNED, weight=0.5)
def exponential(d, kind):
    x = d.source()
    need(not x.scale or x.scale.scale * 2 ** (8 * d.dtype.itemsize) < 10)
    return d.op(kind, x, out=d.result(d.scale(5)))


@recipe("SQRT", "RSQRT", "LOG", dtypes=FLOAT + SIGNED, weight=0.4)
def of_a_magnitude(d, kind):
    x = d.source()
    positive = d.op("ABS", x, out=d.result(d.scale(d.reach(x))))
    if not d.quantized:
        positive = d.op("ADD", positive, np.float32(0.5))
    return d.op(kind, positive, out=d.result(d.scale(3)))


@recipe("FLOOR", "CEIL", "ROUND", "SIGN", dtypes=FLOAT, weight=0.2)
def discontinuous(d, kind):
    return d.op(kind, d.source(exact=True), exact=True)


@recipe("FAKE_QUANT", dtypes=FLOAT, weight=0.4)
def fake_quant(d, kind):
    low, high = d.rng.uniform(-2, 0.2), d.rng.uniform(0.5, 2)
    return d.op(kind, d.source(exact=True), min=low, max=high, numBits=d.pick([4, 8, 16]))


@recipe("ADD_N", dtypes=FLOAT, weight=0.5)
def add_n(d, kind):
    x = d.source()
    return d.op(kind, x, *[d.pick([y for y in d.pool if y.shape == x.shape]) for _ in range(d.between(1, 3))])


@recipe("CAST", dtypes=FLOAT, weight=0.7)
def integer_detour(d, kind):
    x, dtype = d.source([1, 2, 3, 4], exact=True), d.pick(["int32", "int64"])
    whole = d.op(kind, d.op("MUL", x, np.float32(16), exact=True), out=d.result(dtype=dtype))
    operator = d.pick(["ADD", "SUB", "MUL", "MAXIMUM", "FLOOR_MOD", *["FLOOR_DIV", "DIV"] * (dtype == "int32")])
    whole = d.op(operator, whole, d.rng.choice([-3, -1, 2, 5], x.shape[-1]).astype(dtype))
    return [whole, d.op(kind, whole, out=d.result(), exact=True)]


@recipe("QUANTIZE", dtypes=QUANTIZED, weight=2)
def requantize(d, kind):
    x = d.source()
    if d.chance(0.4):  # the other type of byte, or 16 bits
        other = d.pick({"int8": ["uint8", "int16"], "uint8": ["int8"], "int16": ["int8"]}[d.dtype.name])
        step = x.scale.scale * d.pick([1, 1, 1.37]) * 256.0 ** (d.dtype.itemsize - np.dtype(other).itemsize)
        x = d.op(kind, x, out=d.result(Scale(np.float32(step), 128 if other == "uint8" else 0), other))
    return d.op(kind, x, out=d.result(d.scale(d.reach(x))))


@recipe("DEQUANTIZE", dtypes=QUANTIZED)
def float_detour(d, kind):
    x = d.source()
    real = d.op(kind, x, out=d.result(dtype="float32"))
    if d.chance(0.5):
        real = d.op("DIV", real, np.float32(d.pick([2, 3, 0.7])))
    return d.op("QUANTIZE", real, out=d.result(d.scale(d.reach(real))))


# Along axes


def random_axis(d, x, extra=0):
    rank = len(x.shape) + extra
    return d.between(-rank, rank - 1)


@recipe("REDUCE_PROD", dtypes=FLOAT + SIGNED, weight=0.3)
@recipe("SUM", "REDUCE_MAX", "REDUCE_MIN", weight=0.8)
@recipe("MEAN", weight=2.5)
def reduction(d, kind):
    x = d.source()
    axes = [1, 2] if len(x.shape) == 4 and d.chance(0.4) else [random_axis(d, x) for _ in range(d.between(1, 3))]
    count = math.prod(x.shape[axis] for axis in {axis % len(x.shape) for axis in axes})
    need(kind != "REDUCE_PROD" or count <= 4)
    reach = {"MEAN": d.reach(x) / 2, "SUM": d.reach(x) * math.sqrt(count), "REDUCE_PROD": d.reach(x) ** min(count, 4)}
    scale = d.scale(reach[kind]) if kind in reach and (kind != "MEAN" or d.chance(0.7)) else x.scale
    if scale and kind == "REDUCE_PROD":
        need(x.scale.scale / scale.scale ** (1 / count) < 100)
    return d.op(kind, x, axes, out=d.result(scale), keepDims=d.chance(0.6))


@recipe("ARG_MAX", "ARG_MIN", dtypes=FLOAT + BYTES, weight=0.6)
def arg_extreme(d, kind):
    x, (dtype, code) = d.source(exact=True), d.pick([("int32", 2), ("int64", 4)])
    return d.op(kind, x, [random_axis(d, x)], out=d.result(dtype=dtype), outputType=code)


@recipe("TOPK_V2", weight=0.3)
def top_k(d, kind):
    x = d.source(exact=True)
    return d.op(kind, x, np.int32(d.between(1, x.shape[-1])), out=[d.result(x.scale), d.result(dtype="int32")])


@recipe("CUMSUM", dtypes=FLOAT, weight=0.3)
def cumulative_sum(d, kind):
    x = d.source()
    return d.op(kind, x, np.int32(random_axis(d, x)), exclusive=d.chance(0.5), reverse=d.chance(0.5))


@recipe("LOG_SOFTMAX", dtypes=FLOAT + BYTES, weight=0.5)
@recipe("SOFTMAX", weight=2)
def softmax(d, kind):
    x = d.source([1, 2, 3, 4])
    need(x.shape[-1] < 256 and (not x.scale or 1e-6 < x.scale.scale < 4))  # LiteRT aborts outside these
    if kind == "LOG_SOFTMAX":
        return d.op(kind, x, out=d.result(unit_scale(d, 16, top=True)))
    return d.op(kind, x, out=d.result(unit_scale(d)), beta=d.pick([1.0, 1.0, 0.5, 2.3]))


@recipe("L2_NORMALIZATION", dtypes=FLOAT + BYTES, weight=0.5)
def l2_normalization(d, kind):
    return d.op(kind, d.source([1, 2, 3, 4], exact=True), out=d.result(centred_scale(d)), fusedActivationFunction=0)


@recipe("LOCAL_RESPONSE_NORMALIZATION", dtypes=FLOAT, weight=0.4)
def local_response_normalization(d, kind):
    return d.op(kind, d.source([4]), radius=d.between(0, 4), bias=1.5, alpha=0.2, beta=d.pick([0.5, 0.75]))


# Moving values


@recipe("CONCATENATION", weight=3)
def concatenation(d, kind):
    x = d.source()
    axis, parts = random_axis(d, x), [x]
    rescales = d.dtype.kind == "u" and d.chance(0.5)
    for _ in range(d.between(1, 2)):
        shape = list(x.shape)
        shape[axis] = d.between(1, 5)
        alike = [y for y in d.pool if y.shape == x.shape and (rescales or y.scale == x.scale)]
        parts.append(d.pick(alike) if d.chance(0.5) else d.operand(tuple(shape), None if rescales else x.scale))
    out = d.result(d.scale(d.reach(x)) if rescales else x.scale)
    return d.op(kind, *parts[:: d.pick([1, -1])], out=out, axis=axis, exact=True)


@recipe("SPLIT", "SPLIT_V", weight=0.8)
def split(d, kind):
    x = d.source([1, 2, 3, 4])
    axis = random_axis(d, x)
    extent = x.shape[axis]
    count = d.pick([n for n in (2, 3) if extent % n == 0]) if kind == "SPLIT" else 2
    need(extent > 1)
    first = d.between(1, extent - 1)
    inputs = (np.int32(axis), x) if kind == "SPLIT" else (x, [first, d.pick([-1, extent - first])], np.int32(axis))
    return d.op(kind, *inputs, out=[d.result(x.scale) for _ in range(count)], numSplits=count, exact=True)


@recipe("PACK", weight=0.6)
def pack(d, kind):
    x = d.source([1, 2, 3, 4])
    return d.op(kind, x, d.operand(x.shape, x.scale), x, axis=random_axis(d, x, 1), valuesCount=3, exact=True)


@recipe("UNPACK", weight=0.6)
def unpack(d, kind):
    x = d.source([2, 3, 4, 5])
    axis = random_axis(d, x)
    need(x.shape[axis] <= 4)
    return d.op(
        kind, x, out=[d.result(x.scale) for _ in range(x.shape[axis])], axis=axis, num=x.shape[axis], exact=True
    )


@recipe("SLICE")
def plain_slice(d, kind):
    x = d.source()
    starts = [d.between(0, n // 2) * d.chance(0.5) for n in x.shape]
    sizes = [d.pick([-1, d.between(1, n - start)]) for n, start in zip(x.shape, starts, strict=True)]
    return d.op(kind, x, starts, sizes, out=relabelled(d, x), exact=True)


@recipe("STRIDED_SLICE", weight=1.5)
def strided_slice(d, kind):
    x = d.source([1, 2, 3, 4])
    rank = len(x.shape)
    steps = [d.pick([1, 1, 1, 2, 3, -1, -2]) for _ in x.shape]
    bounds = [
        sorted(d.rng.integers(-1, n + 2, 2).tolist())[:: 1 if s > 0 else -1]
        for n, s in zip(x.shape, steps, strict=True)
    ]
    masks = {"beginMask": d.between(0, 15) % (1 << rank), "endMask": d.between(0, 15) % (1 << rank)}
    special, entry = d.pick([None, None, "shrinkAxisMask", "newAxisMask", "ellipsisMask"]), d.between(0, rank - 1)
    if special:
        masks[special], steps[entry] = 1 << entry, 1
        bounds[entry] = [d.between(-x.shape[entry], x.shape[entry] - 1), 0]
    if special == "ellipsisMask" and entry:
        del bounds[0], steps[0]
        masks = {name: mask >> 1 for name, mask in masks.items()}
    return d.op(kind, x, *np.array(bounds, np.int32).T.copy(), steps, exact=True, **masks)


@recipe("REVERSE_V2", weight=0.3)
def reverse(d, kind):
    x = d.source()
    return d.op(kind, x, [d.between(0, len(x.shape) - 1)], exact=True)


@recipe("PADV2", "MIRROR_PAD", weight=0.7)
@recipe("PAD", weight=2.5)
def pad(d, kind):
    x, mode = d.source([1, 2, 3, 4]), d.between(0, 1)
    spatial = len(x.shape) == 4 and d.chance(0.6)
    most = [0 if spatial and axis in (0, 3) else min(n - 1 + mode, 2) for axis, n in enumerate(x.shape)]
    pads = [[d.between(0, n), d.between(0, n)] for n in most]
    if kind == "MIRROR_PAD":
        return d.op(kind, x, pads, mode=mode, exact=True)
    return d.op(kind, x, pads, *[d.constant(d.noise(1), x.scale) for _ in range(kind == "PADV2")], exact=True)


@recipe("RESHAPE", weight=2)
def reshape(d, kind):
    x = d.source()
    shape = d.rng.permutation(x.shape).tolist()
    shape = d.pick([shape, [*shape[2:], -1], [1, -1, *shape[3:]], [*shape[:2], 1, -1][-4:]])
    return d.op(kind, x, shape, out=relabelled(d, x), exact=True)


@recipe("SQUEEZE", "EXPAND_DIMS", weight=0.4)
def unit_axes(d, kind):
    x = d.source([1, 2, 3, 4])
    if kind == "EXPAND_DIMS":
        return d.op(kind, x, np.int32(random_axis(d, x, 1)), exact=True)
    axis = d.pick([axis for axis, n in enumerate(x.shape) if n == 1])
    return d.op(kind, x, squeezeDims=d.pick([[], [axis], [axis - len(x.shape)]]), exact=True)


@recipe("TRANSPOSE", weight=2.5)
def transpose(d, kind):
    x = d.source([2, 3, 4, 5])
    layouts = [[0, 3, 1, 2], [0, 2, 3, 1]] * (len(x.shape) == 4)
    permutation = d.pick([*layouts, d.rng.permutation(len(x.shape)).tolist()])
    return d.op(kind, x, permutation, out=relabelled(d, x), exact=True)


@recipe("TILE", "BROADCAST_TO", dtypes=FLOAT + BYTES, weight=0.4)
def repeat(d, kind):
    x = d.source([1, 2, 3, 4])
    if kind == "TILE":
        return d.op(kind, x, [d.pick([1, 1, 2, 3]) for _ in x.shape], exact=True)
    return d.op(kind, x, [2] * d.between(0, 1) + [3 if n == 1 else n for n in x.shape], exact=True)


@recipe("GATHER")
def gather(d, kind):
    x = d.source([1, 2, 3, 4])
    axis = d.between(0, len(x.shape) - 1)
    batch = d.between(0, min(axis, 1))
    shape = (*x.shape[:batch], *d.pick([(), (3,), (3,), (2, 2)]))
    indices = np.asarray(d.rng.integers(0, x.shape[axis], shape, d.pick([np.int32, np.int64])))
    return d.op(kind, x, (d.input if d.chance(0.5) else d.constant)(indices), axis=axis, batchDims=batch, exact=True)


@recipe("GATHER_ND", weight=0.5)
def gather_nd(d, kind):
    x = d.source([2, 3, 4])
    extents = x.shape[: d.between(1, len(x.shape))]
    return d.op(kind, x, d.input(d.rng.integers(0, extents, (2, 3, len(extents)), np.int32)), exact=True)


@recipe("SCATTER_ND", "DYNAMIC_UPDATE_SLICE", dtypes=FLOAT, weight=0.2)
def update(d, kind):
    x = d.source([2, 3, 4])
    if kind == "SCATTER_ND":
        indices = d.input(d.rng.integers(0, 4, (x.shape[0], 1), np.int32))
        return d.op(kind, indices, x, [4, *x.shape[1:]], out=d.result())
    patch = d.operand(tuple(d.pick([n, d.between(1, n)]) for n in x.shape))
    return d.op(kind, x, patch, [d.between(-1, n) for n in x.shape], exact=True)
