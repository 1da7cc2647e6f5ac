"""Elementary functions of float32 vectors, within a few ulp and right on NaN and infinity.

Each reduces its argument to a short interval and evaluates a polynomial, which is fitted when the kernel is compiled.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from neurun_py.simd.values import Vector
from neurun_py.simd.vector import (
    absolute,
    convert,
    copysign,
    fma,
    maximum,
    minimum,
    reinterpret,
    round_even,
    where,
)

Real = Callable[[float], float]

_LN2 = math.log(2)
_LN2_HIGH = round(_LN2 * 512) / 512  # so few bits that its product with any exponent is exact
_MANTISSA_BITS, _EXPONENT_BIAS = 23, 127
_ROUNDER = 1.5 * 2**_MANTISSA_BITS  # adding it leaves the nearest integer in the low bits
_ERF_SATURATES, _GELU_SATURATES, _GELU_SQUARINGS = 4.0, 3.0, 5


def fit(function: Real, low: float, high: float, degree: int, weight: Real = lambda x: 1.0) -> list[float]:
    """The coefficients, lowest first, of a polynomial that is close to the minimax one."""
    nodes = (low + high) / 2 + (high - low) / 2 * np.polynomial.chebyshev.chebpts1(64)
    fitted = np.polynomial.Polynomial.fit(nodes, [function(x) for x in nodes], degree, w=[weight(x) for x in nodes])
    return fitted.convert().coef.real.tolist()


def polynomial(x: Vector, coefficients: Sequence[float]) -> Vector:
    total = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        total = fma(x, total, coefficient)
    return total


def _expm1_ratio(r: Vector) -> Vector:
    """`(exp(r) - 1) / r` within half of ln 2 from zero."""
    return polynomial(r, [1.0, *fit(lambda r: (math.expm1(r) - r) / r**2, -_LN2 / 2, _LN2 / 2, 4, lambda r: r * r)])


def _split_exponent(x: Vector) -> tuple[Vector, Vector]:
    """`x = n * ln 2 + r`: bits that end in `n` plus the exponent bias, and `r`."""
    shifted = fma(x, 1 / _LN2, _ROUNDER + _EXPONENT_BIAS)
    n = shifted - (_ROUNDER + _EXPONENT_BIAS)
    return reinterpret(shifted, np.int32), fma(n, _LN2_HIGH - _LN2, fma(n, -_LN2_HIGH, x))


def _power_of_two(biased: Vector) -> Vector:
    return reinterpret(biased << _MANTISSA_BITS, np.float32)


def _scaled_exp(r: Vector, n: Vector) -> Vector:
    """`exp(r) * 2 ** n`. Two factors reach infinity and the subnormal numbers."""
    half = n >> 1
    return (
        fma(r, _expm1_ratio(r), 1.0) * _power_of_two(half + _EXPONENT_BIAS) * _power_of_two(n - half + _EXPONENT_BIAS)
    )


def exp(x: Vector) -> Vector:
    bits, r = _split_exponent(minimum(maximum(x, -105.0), 89.0))
    return _scaled_exp(r, bits - int(np.float32(_ROUNDER + _EXPONENT_BIAS).view(np.int32)))


def exp_of_negative(x: Vector) -> Vector:
    """A shorter `exp` for `x <= 0`, which gives 0 for most subnormal results."""
    bits, r = _split_exponent(maximum(x, -88.0))
    return fma(r, _expm1_ratio(r), 1.0) * _power_of_two(bits)


def rough_exp(x: Vector, factor: float) -> Vector:
    """`factor * exp(x)` within 1e-4 of it, for a result that is a normal number."""
    shifted = fma(x, 1 / _LN2, _ROUNDER)
    coefficients = fit(lambda r: factor * 2**r, -0.5, 0.5, 3, lambda r: 2**-r)
    mantissa = polynomial(fma(x, 1 / _LN2, _ROUNDER - shifted), coefficients)
    return reinterpret(reinterpret(mantissa, np.int32) + (reinterpret(shifted, np.int32) << _MANTISSA_BITS), np.float32)


def expm1_of_negative(x: Vector) -> Vector:
    """`exp(x) - 1` for `x <= 0`."""
    bits, r = _split_exponent(maximum(x, -88.0))
    scale = _power_of_two(bits)
    return fma(r * _expm1_ratio(r), scale, scale - 1.0)


def sigmoid(x: Vector) -> Vector:
    """`exp(r)` is `(g + r) / (g - r)` with `g = r * coth(r / 2)`. That is nearly flat, and the division is shared."""

    def bend(square: float) -> float:
        return (math.sqrt(square) / math.tanh(math.sqrt(square) / 2) - 2) / square

    bits, r = _split_exponent(-minimum(maximum(x, -89.0), 88.0))
    g = polynomial(r * r, [2.0, *fit(bend, 0, (_LN2 / 2) ** 2, 1, lambda square: square)])
    return (g - r) / fma(_power_of_two(bits), g + r, g - r)


def tanh(x: Vector) -> Vector:
    decay = expm1_of_negative(absolute(x) * -2.0)
    return copysign(decay / (decay + 2.0), x)


def softplus(x: Vector) -> Vector:
    decay = exp_of_negative(-absolute(x))
    return fma(decay, polynomial(decay, fit(lambda u: math.log1p(u) / u, 0, 1, 8)), maximum(x, 0.0))


def erf(x: Vector) -> Vector:
    def effect_on_erf(x: float) -> float:
        return x * math.erfc(x) / math.erf(x) + 1e-5

    slope, size = fit(lambda x: math.log(math.erfc(x)) / x, 0, _ERF_SATURATES, 8, effect_on_erf), absolute(x)
    return copysign(expm1_of_negative(size * polynomial(minimum(size, _ERF_SATURATES), slope)), x)


def gelu(x: Vector) -> Vector:
    """`max(x, 0) - h * erfc(h * sqrt(2))` with `h = |x| / 2`, within 1e-6 rather than a few ulp.

    A high root of `erfc` is nearly a polynomial, and squaring it costs less than an `exp`.
    """

    def tail(h: float) -> float:
        return math.erfc(h * math.sqrt(2))

    root = fit(lambda h: tail(h) ** 2**-_GELU_SQUARINGS, 0, _GELU_SATURATES, 5, lambda h: h * tail(h) ** 0.97 + 1e-6)
    half = x * 0.5
    size = minimum(absolute(half), _GELU_SATURATES)
    share = polynomial(size, root)
    for _ in range(_GELU_SQUARINGS):
        share = share * share
    return fma(-size, share, half + absolute(half))


def _split_mantissa(x: Vector) -> tuple[Vector, Vector]:
    """A positive `x` as `m * 2 ** n`, with `m` between the roots of a half and of two: `m` and `n`."""
    subnormal = x < 2.0 ** (1 - _EXPONENT_BIAS)
    bits = reinterpret(where(subnormal, x * 2.0**_MANTISSA_BITS, x), np.int32)
    n = (bits - int(np.float32(math.sqrt(0.5)).view(np.int32))) >> _MANTISSA_BITS
    return reinterpret(bits - (n << _MANTISSA_BITS), np.float32), where(subnormal, n - _MANTISSA_BITS, n)


def _with_log_limits(x: Vector, logarithm: Vector) -> Vector:
    limit = where(x == 0, -math.inf, where(x < 0, math.nan, x))
    return where((x > 0) & (x < math.inf), logarithm, convert(limit, logarithm.dtype))


def log(x: Vector) -> Vector:
    m, n = _split_mantissa(x)
    f, n = m - 1.0, convert(n, np.float32)
    bend = polynomial(f, fit(lambda f: (math.log1p(f) - f) / f**2, math.sqrt(0.5) - 1, math.sqrt(2) - 1, 8))
    return _with_log_limits(x, fma(n, _LN2_HIGH, fma(n, _LN2 - _LN2_HIGH, fma(f * f, bend, f))))


def log1p(x: Vector) -> Vector:
    rounded = x + 1.0
    lost = (x - (rounded - 1.0)) / rounded
    return log(rounded) + where(lost == lost, lost, 0.0)


def expm1(x: Vector) -> Vector:
    return where(x > 0.25, exp(x) - 1.0, expm1_of_negative(minimum(x, 0.25)))


def _wide_log2(x: Vector) -> Vector:
    m, n = (convert(part, np.float64) for part in _split_mantissa(x))
    s = (m - 1.0) / (m + 1.0)
    return _with_log_limits(x, fma(s, polynomial(s * s, [2 / _LN2 / odd for odd in range(1, 14, 2)]), n))


def power(base: Vector, exponent: Vector) -> Vector:
    """C's `powf`. The logarithm is taken in float64, since the exponent magnifies its error."""
    size = absolute(base)
    wide = minimum(maximum(_wide_log2(size) * convert(exponent, np.float64), -152.0), 129.0)
    n = round_even(where(wide == wide, wide, 0.0))
    result = _scaled_exp(convert((wide - n) * _LN2, np.float32), convert(n, np.int32))
    result = where((exponent == 0) | (base == 1) | ((size == 1) & (exponent == exponent)), 1.0, result)
    whole, half = round_even(exponent) == exponent, exponent * 0.5
    result = where(whole & (round_even(half) != half), copysign(result, base), result)
    return where((base < 0) & (base > -math.inf) & ~whole, math.nan, result)
