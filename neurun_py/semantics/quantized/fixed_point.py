"""Fixed-point arithmetic, as gemmlowp defines it for TFLite.

Values have 32 bits unless `bits` says otherwise, and are held in int64 arrays. In the format Qn, a value has a sign,
`n` integer bits, and the rest as its fraction.
"""

import math
from functools import partial

import numpy as np

Integers = np.ndarray | int

INT32_MAX = (1 << 31) - 1


def constant(value: float, integer_bits: int = 0, bits: int = 32) -> int:
    return round(value * (1 << (bits - 1 - integer_bits)))


def wrapped(x: Integers) -> np.ndarray:
    """What is left of `x` in 32 bits."""
    return np.asarray(x, np.int64).astype(np.int32).astype(np.int64)


def high_product(a: Integers, b: Integers, bits: int = 32) -> np.ndarray:
    """`a * b / 2 ** (bits - 1)` with ties upward: the rounding doubling high multiply. Qm times Qn is Q(m + n)."""
    return np.minimum((np.multiply(a, b, dtype=np.int64) + (1 << (bits - 2))) >> (bits - 1), (1 << (bits - 1)) - 1)


def shift_right(x: Integers, amount: Integers) -> np.ndarray:
    """`x / 2 ** amount` with ties away from zero."""
    amount = np.minimum(amount, 62, dtype=np.int64)
    return np.sign(x) * ((np.abs(x) + ((1 << amount) >> 1)) >> amount)


def shift_left(x: Integers, amount: Integers, bits: int = 32) -> np.ndarray:
    """`x * 2 ** amount`, saturated."""
    return np.clip(np.left_shift(x, amount, dtype=np.int64), -(1 << (bits - 1)), (1 << (bits - 1)) - 1)


def multiply(x: Integers, multiplier: Integers, shift: Integers) -> np.ndarray:
    """`x * multiplier * 2 ** (shift - 31)`, rounded twice. A left shift comes first, and wraps."""
    raised = wrapped(np.left_shift(x, np.maximum(shift, 0), dtype=np.int64))
    return shift_right(high_product(raised, multiplier), np.maximum(np.negative(shift), 0))


def leading_zeros(x: Integers) -> np.ndarray:
    """Of a 32-bit value that is not negative."""
    return 32 - np.frexp(np.asarray(x, np.float64))[1].astype(np.int64)


def _half_sum(a: Integers, b: Integers) -> np.ndarray:
    return shift_right(np.add(a, b), 1)


def exp_of_negative(x: np.ndarray, integer_bits: int = 5, bits: int = 32) -> np.ndarray:
    """To Q0: a Taylor series over the last quarter, times a factor for each higher bit."""
    times, one = partial(high_product, bits=bits), (1 << (bits - 1)) - 1
    quarter = constant(1 / 4, integer_bits, bits)
    fraction = (x & (quarter - 1)) - quarter
    t = shift_left(fraction, integer_bits, bits) + constant(1 / 8, 0, bits)
    t2 = times(t, t)
    higher = times(shift_right(times(t2, t2), 2) + times(t2, t), constant(1 / 3, 0, bits))
    centre = constant(math.exp(-1 / 8), 0, bits)
    result = np.minimum(centre + times(centre, t + shift_right(higher + t2, 1)), one)
    for bit in range(min(integer_bits, 5) + 2):
        factor = constant(math.exp(-(2**bit) / 4), 0, bits)
        result = np.where((fraction - x) & (quarter << bit), times(result, factor), result)
    return np.select([x == 0, x < -128 * quarter], [one, 0], result)


def _two_over_one_plus(x: np.ndarray, bits: int) -> np.ndarray:
    """Q0 to Q2, for `x` from 0 to 1, by three steps of Newton's method."""
    times, half = partial(high_product, bits=bits), _half_sum(x, (1 << (bits - 1)) - 1)
    estimate = constant(48 / 17, 2, bits) + times(half, constant(-32 / 17, 2, bits))
    for _ in range(3):
        estimate = estimate + shift_left(times(estimate, constant(1, 2, bits) - times(half, estimate)), 2, bits)
    return estimate


def one_over_one_plus(x: np.ndarray, bits: int = 32) -> np.ndarray:
    """Q0 to Q0."""
    return shift_left(_two_over_one_plus(x, bits), 1, bits)


def tanh(x: np.ndarray, integer_bits: int, bits: int) -> np.ndarray:
    """To Q0, as `2 / (1 + exp(-2 * x)) - 1`."""
    decay = exp_of_negative(-np.abs(x), integer_bits + 1, bits)
    return np.sign(x) * shift_left(_two_over_one_plus(decay, bits) - constant(1, 2, bits), 2, bits)


def reciprocal(x: np.ndarray, integer_bits: int) -> tuple[np.ndarray, np.ndarray]:
    """`1 / x` for a positive `x`, as a Q0 value and the right shift that it still needs."""
    zeros = leading_zeros(x)
    return one_over_one_plus((x << zeros) - (1 << 31)), integer_bits - zeros


def inverse_sqrt(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`1 / sqrt(x)` for an integer, as a multiplier and a shift, by five steps of Newton's method in Q3."""
    # Bring x between 2 ** 27 and 2 ** 29, two bits at a time.
    pairs = (leading_zeros(np.maximum(x, 1)) - 1) // 2 - 1
    scaled = np.where(pairs < 0, x >> 2, x << 2 * np.maximum(pairs, 0))
    half = shift_right(scaled >> 1, 1)
    estimate = np.full_like(half, constant(1, 3))
    for _ in range(5):
        cube = shift_left(high_product(high_product(estimate, estimate), estimate), 6)
        estimate = shift_left(high_product(constant(1.5, 3), estimate) - high_product(half, cube), 3)
    multiplier = wrapped(high_product(estimate, constant(math.sqrt(0.5))) << np.maximum(pairs - 11, 0))
    return np.where(x <= 1, INT32_MAX, multiplier), np.where(x <= 1, 0, np.minimum(pairs - 11, 0))


def log_of_at_least_one(x: np.ndarray) -> np.ndarray:
    """Q12 to Q5. `x` is `r` times a power of the root of two, and a rational function of `r` gives its logarithm."""
    root_half, fourth_root = constant(math.sqrt(0.5)), 2**0.25
    quarter = constant(1 / 4, 6)
    zeros, lower_zeros = leading_zeros(x), leading_zeros(high_product(x, root_half)) - 1
    r = np.minimum(shift_left(high_product(shift_left(x, zeros - 1), root_half), 1), shift_left(x, lower_zeros))
    exponent = np.maximum(shift_left(12 - zeros, 25) + quarter, shift_left(12 - lower_zeros, 25) - quarter)
    p, q = _half_sum(r, constant(1 / fourth_root)), 2 * (r - constant(1 / fourth_root))
    q2 = high_product(q, q)
    numerator = high_product(q, r) + high_product(high_product(q, q2), constant(11 / 240 * fourth_root))
    inner = constant(2 / fourth_root - fourth_root) + q + high_product(constant(fourth_root / 20), q2)
    inverse = one_over_one_plus(high_product(p, inner) + high_product(constant(fourth_root / 4), q))
    return shift_left(
        high_product(exponent, constant(math.log(2))) + high_product(shift_right(numerator, 6), inverse), 1
    )
