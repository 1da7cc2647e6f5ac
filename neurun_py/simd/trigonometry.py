"""Circular and hyperbolic functions of float32 vectors, and their inverses, as accurate as those of `elementary`."""

import math

import numpy as np

from neurun_py.simd.elementary import exp, expm1_of_negative, fit, log1p, polynomial
from neurun_py.simd.values import Vector
from neurun_py.simd.vector import absolute, convert, copysign, fma, round_even, splat, sqrt, where

# 1 / (2 pi) in pieces of 28 bits, each of which float64 multiplies by any float32 exactly.
_TURN_DIGITS = (0x28BE60D, 0xB939105, 0x4A7F09D, 0x5F47D4D, 0x377036D, 0x8A5664F, 0x10E4107)


def _turns(x: Vector) -> Vector:
    """`x / (2 pi)` less the nearest whole number, in float64, however large `x` is."""
    wide, total = convert(x, np.float64), 0.0
    for place, digits in enumerate(_TURN_DIGITS, 1):
        part = wide * math.ldexp(digits, -28 * place)
        total = total + (part - round_even(part))
        total = total - round_even(total)
    return total


def _sine_of_turns(turns: Vector) -> Vector:
    """The sine of an angle in turns, within a quarter turn from zero."""
    t = convert(turns, np.float32)
    return t * polynomial(t * t, fit(lambda u: math.sin(math.tau * math.sqrt(u)) / math.sqrt(u), 0, 1 / 16, 5))


def sin(x: Vector) -> Vector:
    turns = _turns(x)
    return _sine_of_turns(where(absolute(turns) > 0.25, copysign(0.5, turns) - turns, turns))


def cos(x: Vector) -> Vector:
    return _sine_of_turns(0.25 - absolute(_turns(x)))


def tan(x: Vector) -> Vector:
    return sin(x) / cos(x)


def _half_exp(size: Vector) -> Vector:
    """`exp(size) / 2`, which is finite a little further than `exp` is."""
    root = exp(size * 0.5)
    return root * 0.5 * root


def sinh(x: Vector) -> Vector:
    return copysign(_half_exp(absolute(x)) * expm1_of_negative(absolute(x) * -2.0), x)


def cosh(x: Vector) -> Vector:
    half = _half_exp(absolute(x))
    return half + 0.25 / half


def _log_of_sum(size: Vector, excess: Vector) -> Vector:
    """`log1p(excess)`, where that tends to `log(2 * size)` and `excess` would overflow."""
    large = size > 1e9
    return log1p(where(large, size, excess)) + where(large, splat(math.log(2), size.lanes), 0.0)


def asinh(x: Vector) -> Vector:
    return copysign(_log_of_sum(absolute(x), absolute(x) + x * x / (sqrt(fma(x, x, 1.0)) + 1.0)), x)


def acosh(x: Vector) -> Vector:
    return where(x < 1, math.nan, _log_of_sum(x, x - 1.0 + sqrt((x - 1.0) * (x + 1.0))))


def atanh(x: Vector) -> Vector:
    return copysign(log1p(absolute(x) * 2.0 / (1.0 - absolute(x))) * 0.5, x)


def _angle(rise: Vector, run: Vector) -> Vector:
    """`atan(rise / run)`, where neither is negative."""
    steep = rise > run
    t = where(steep, run, rise) / where(steep, rise, run)
    slope = fit(lambda u: (math.atan(math.sqrt(u)) / math.sqrt(u) - 1) / u, 0, 1, 8)
    angle = fma(t * t * polynomial(t * t, slope), t, t)
    return where(steep, math.pi / 2 - angle, angle)


def atan(x: Vector) -> Vector:
    return copysign(_angle(absolute(x), 1.0), x)


def atan2(y: Vector, x: Vector) -> Vector:
    rise, run = absolute(y), absolute(x)
    is_level = rise == run  # two zeros, or two infinities, have no quotient
    angle = _angle(where(is_level & (rise > 0), 1.0, rise), where(is_level, 1.0, run))
    return copysign(where(copysign(1.0, x) < 0, math.pi - angle, angle), y)


def asin(x: Vector) -> Vector:
    return copysign(_angle(absolute(x), sqrt((1.0 - x) * (1.0 + x))), x)


def acos(x: Vector) -> Vector:
    angle = _angle(sqrt((1.0 - x) * (1.0 + x)), absolute(x))
    return where(x < 0, math.pi - angle, angle)
