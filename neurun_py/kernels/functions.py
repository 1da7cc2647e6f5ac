"""Each elementwise operation as a function of vectors: `function(op, *inputs)`."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from neurun_py.ir import ops
from neurun_py.simd import (
    Vector,
    absolute,
    ceil,
    convert,
    elementary,
    floor,
    fma,
    maximum,
    minimum,
    reinterpret,
    round_even,
    sqrt,
    trigonometry,
    where,
)
from neurun_py.simd.vector import float_remainder


class Function(NamedTuple):
    apply: Callable[..., Vector]
    instructions: int = 1  # for a vector, about; a division counts as several
    float32_only: bool = False


def clamped(x: Vector, bounds: ops.Clamp) -> Vector:
    """Clamp to static bounds, which may lie outside the type. A NaN stays."""
    low, high = bounds
    if x.dtype.kind == "f":
        with np.errstate(over="ignore"):
            least, most, low, high = -math.inf, math.inf, float(x.dtype.type(low)), float(x.dtype.type(high))
    else:
        least, most = np.iinfo(x.dtype).min, np.iinfo(x.dtype).max
        low, high = (int(min(max(bound, least), most)) for bound in bounds)
    x = maximum(x, low) if low > least else x
    return minimum(x, high) if high < most else x


def greater_of(a: Vector, b: Vector) -> Vector:
    """A NaN on either side stays."""
    return where(b != b, b, maximum(a, b))


def lesser_of(a: Vector, b: Vector) -> Vector:
    """A NaN on either side stays."""
    return where(b != b, b, minimum(a, b))


def quotient(a: Vector, b: Vector) -> Vector:
    """Integers truncate toward zero. Idle lanes hold anything, so no divisor may trap."""
    if a.dtype.kind == "f":
        return a / b
    negates = (b < 0) & (b == -1)  # the processor traps on the least integer over -1
    return where(b == 0, 0, where(negates, -a, a // where((b == 0) | negates, 1, b)))


def _remainder(a: Vector, b: Vector) -> Vector:
    return float_remainder(a, b) if a.dtype.kind == "f" else where(b == 0, 0, a - quotient(a, b) * b)


def _rounds_up(remainder: Vector, divisor: Vector) -> Vector:
    return (remainder != 0) & ((remainder < 0) != (divisor < 0))


def _floor_divide(op: ops.Op, a: Vector, b: Vector) -> Vector:
    if a.dtype.kind == "f":
        return convert(floor(convert(a, np.float64) / convert(b, np.float64)), a.dtype)
    return quotient(a, b) - convert(_rounds_up(_remainder(a, b), b), a.dtype)


def _floor_remainder(op: ops.Op, a: Vector, b: Vector) -> Vector:
    remainder = _remainder(a, b)
    return where(_rounds_up(remainder, b), remainder + b, remainder)


def _power(op: ops.Op, base: Vector, exponent: Vector) -> Vector:
    if base.dtype.kind == "f":
        return elementary.power(base, exponent)
    result, square = 1, base
    for bit in range(8 * base.dtype.itemsize):
        result, square = where((exponent >> bit) & 1 != 0, square * result, result), square * square
    # Under a negative exponent, all integers but 1 and -1 truncate to 0.
    return where((exponent < 0) & (base != 1) & (base != -1), 0, result)


def _shifts_within(count: Vector) -> Vector:
    return (count >= 0) & (count < 8 * count.dtype.itemsize)


def _sign_bits(x: Vector) -> Vector:
    return -convert(x < 0, x.dtype)


def _complex_part(z: Vector, number: int) -> Vector:
    """A complex64 arrives as its 64 bits."""
    return reinterpret(convert(z >> (32 * number), np.int32), np.float32)


def _magnitude(op: ops.Op, z: Vector) -> Vector:
    real, imaginary = (absolute(convert(_complex_part(z, number), np.float64)) for number in (0, 1))
    return where((real == math.inf) | (imaginary == math.inf), math.inf, sqrt(fma(real, real, imaginary * imaginary)))


def _elu(op: ops.Elu, x: Vector) -> Vector:
    scaled = x * (1 / op.width)
    below = elementary.expm1_of_negative(minimum(scaled, 0.0)) if op.width > 0 else elementary.exp(scaled) - 1.0
    return where(x > 0, x, below * op.alpha) * op.gain


def _gelu(op: ops.Gelu, x: Vector) -> Vector:
    if op.approximate:
        slope = 2 * math.sqrt(2 / math.pi)
        return x * elementary.sigmoid(x * fma(x * x, 0.044715 * slope, slope))
    return elementary.gelu(x)


FUNCTIONS: dict[type[ops.Op], Function] = {
    ops.Identity: Function(lambda op, x: x),
    ops.Add: Function(lambda op, a, b: clamped(a + b, op.clamp)),
    ops.Sub: Function(lambda op, a, b: clamped(a - b, op.clamp)),
    ops.Mul: Function(lambda op, a, b: clamped(a * b, op.clamp)),
    ops.Div: Function(lambda op, a, b: clamped(quotient(a, b), op.clamp), 8),
    ops.SquaredDifference: Function(lambda op, a, b: clamped((a - b) * (a - b), op.clamp), 2),
    ops.Maximum: Function(lambda op, a, b: greater_of(a, b), 3),
    ops.Minimum: Function(lambda op, a, b: lesser_of(a, b), 3),
    ops.Mod: Function(lambda op, a, b: _remainder(a, b), 400),
    ops.FloorMod: Function(_floor_remainder, 400),
    ops.FloorDiv: Function(_floor_divide, 30),
    ops.Pow: Function(_power, 120, float32_only=True),
    ops.PRelu: Function(lambda op, x, alpha: where(x < 0, x * alpha, x), 3),
    ops.BatchNorm: Function(lambda op, x, scale, offset: fma(x, scale, offset)),
    ops.Where: Function(lambda op, condition, chosen, otherwise: where(condition, chosen, otherwise), 3),
    ops.Equal: Function(lambda op, a, b: a == b, 3),
    ops.NotEqual: Function(lambda op, a, b: a != b, 3),
    ops.Less: Function(lambda op, a, b: a < b, 3),
    ops.LessEqual: Function(lambda op, a, b: a <= b, 3),
    ops.Greater: Function(lambda op, a, b: a > b, 3),
    ops.GreaterEqual: Function(lambda op, a, b: a >= b, 3),
    ops.LogicalAnd: Function(lambda op, a, b: a & b),
    ops.LogicalOr: Function(lambda op, a, b: a | b),
    ops.LogicalNot: Function(lambda op, x: ~x),
    ops.BitwiseAnd: Function(lambda op, a, b: a & b),
    ops.BitwiseOr: Function(lambda op, a, b: a | b),
    ops.BitwiseXor: Function(lambda op, a, b: a ^ b),
    ops.BitCast: Function(lambda op, x: reinterpret(x, op.dtype)),
    ops.BitwiseNot: Function(lambda op, x: ~x),
    ops.ShiftLeft: Function(lambda op, x, count: where(_shifts_within(count), x << count, 0), 4),
    ops.ShiftRight: Function(lambda op, x, count: where(_shifts_within(count), x >> count, _sign_bits(x)), 4),
    ops.Real: Function(lambda op, z: _complex_part(z, 0), 2),
    ops.Imag: Function(lambda op, z: _complex_part(z, 1), 2),
    ops.ComplexAbs: Function(_magnitude, 40),
    ops.IsNaN: Function(lambda op, x: x != x, 3),
    ops.Clip: Function(lambda op, x: clamped(x, (op.low, op.high)), 2),
    ops.LeakyRelu: Function(lambda op, x: where(x < 0, x * op.alpha, x), 3),
    ops.HardSigmoid: Function(lambda op, x: clamped(fma(x, op.alpha, op.beta), (0, 1)), 3),
    ops.HardSwish: Function(lambda op, x: x * clamped(fma(x, 1 / 6, 0.5), (0, 1)), 4),
    ops.Abs: Function(lambda op, x: absolute(x) if x.dtype.kind == "f" else where(x < 0, -x, x)),
    ops.Neg: Function(lambda op, x: -x),
    ops.Sign: Function(lambda op, x: where(x > 0, 1, where(x < 0, -1, x)), 4),
    ops.Square: Function(lambda op, x: x * x),
    ops.Round: Function(lambda op, x: round_even(x)),
    ops.Floor: Function(lambda op, x: floor(x)),
    ops.Ceil: Function(lambda op, x: ceil(x)),
    ops.Sqrt: Function(lambda op, x: sqrt(x), 12),
    ops.Rsqrt: Function(lambda op, x: 1.0 / sqrt(x), 20),
    ops.Reciprocal: Function(lambda op, x: 1.0 / x, 8),
    ops.Exp: Function(lambda op, x: elementary.exp(x), 20, float32_only=True),
    ops.Log: Function(lambda op, x: elementary.log(x), 32, float32_only=True),
    ops.Sigmoid: Function(lambda op, x: elementary.sigmoid(x), 16, float32_only=True),
    ops.Swish: Function(lambda op, x: x * elementary.sigmoid(x), 17, float32_only=True),
    ops.Tanh: Function(lambda op, x: elementary.tanh(x), 24, float32_only=True),
    ops.Softplus: Function(lambda op, x: elementary.softplus(x), 28, float32_only=True),
    ops.Erf: Function(lambda op, x: elementary.erf(x), 30, float32_only=True),
    ops.Elu: Function(_elu, 22, float32_only=True),
    ops.Gelu: Function(_gelu, 18, float32_only=True),
    ops.Sin: Function(lambda op, x: trigonometry.sin(x), 100, float32_only=True),
    ops.Cos: Function(lambda op, x: trigonometry.cos(x), 100, float32_only=True),
    ops.Tan: Function(lambda op, x: trigonometry.tan(x), 130, float32_only=True),
    ops.Asin: Function(lambda op, x: trigonometry.asin(x), 40, float32_only=True),
    ops.Acos: Function(lambda op, x: trigonometry.acos(x), 40, float32_only=True),
    ops.Atan: Function(lambda op, x: trigonometry.atan(x), 33, float32_only=True),
    ops.Atan2: Function(lambda op, y, x: trigonometry.atan2(y, x), 42, float32_only=True),
    ops.Sinh: Function(lambda op, x: trigonometry.sinh(x), 40, float32_only=True),
    ops.Cosh: Function(lambda op, x: trigonometry.cosh(x), 33, float32_only=True),
    ops.Asinh: Function(lambda op, x: trigonometry.asinh(x), 70, float32_only=True),
    ops.Acosh: Function(lambda op, x: trigonometry.acosh(x), 60, float32_only=True),
    ops.Atanh: Function(lambda op, x: trigonometry.atanh(x), 55, float32_only=True),
    ops.Expm1: Function(lambda op, x: elementary.expm1(x), 36, float32_only=True),
    ops.Log1p: Function(lambda op, x: elementary.log1p(x), 44, float32_only=True),
}

# A longer function is not worth repeating for every vector of a register tile.
_LONGEST_IN_A_TILE = 32


def entry_of(op: Any) -> Function | None:
    return next((FUNCTIONS[kind] for kind in type(op).__mro__ if kind in FUNCTIONS), None)


def function_of(op: Any) -> Callable[..., Vector] | None:
    """The function, if another kernel can afford to apply it to its results."""
    entry = entry_of(op)
    return entry.apply if entry and entry.instructions <= _LONGEST_IN_A_TILE else None
