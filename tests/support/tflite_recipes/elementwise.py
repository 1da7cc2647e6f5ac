"""Elementwise operators and conversions."""

import numpy as np

from support.tflite_builder import Scale
from support.tflite_recipes.base import (
    BYTES,
    FLOAT,
    QUANTIZED,
    SIGNED,
    activation,
    centred_scale,
    need,
    recipe,
    unit_scale,
)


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
