"""The functions of `semantics.quantized.fixed_point` that kernels need at run time, on int64 scalars."""

import math
from typing import Any

import numpy as np

from neurun_py.semantics.quantized.fixed_point import INT32_MAX, constant
from neurun_py.simd import convert, maximum, minimum, where
from neurun_py.simd.integer import leading_zeros


def wrapped(x: Any) -> Any:
    return convert(convert(x, np.int32), np.int64)


def high_product(a: Any, b: Any) -> Any:
    return minimum((a * b + (1 << 30)) >> 31, INT32_MAX)


def shift_right(x: Any, amount: Any) -> Any:
    half = (1 << amount) >> 1
    return where(x < 0, -((half - x) >> amount), (x + half) >> amount)


def _shift_left(x: Any, amount: Any) -> Any:
    return minimum(maximum(x << amount, -INT32_MAX - 1), INT32_MAX)


def multiply(x: Any, multiplier: Any, shift: Any) -> Any:
    return shift_right(high_product(wrapped(x << maximum(shift, 0)), multiplier), maximum(-shift, 0))


def _zeros(x: Any) -> Any:
    return leading_zeros(x) - 32


def _one_over_one_plus(x: Any) -> Any:
    half = shift_right(x + INT32_MAX, 1)
    estimate = constant(48 / 17, 2) + high_product(half, constant(-32 / 17, 2))
    for _ in range(3):
        estimate += _shift_left(high_product(estimate, constant(1, 2) - high_product(half, estimate)), 2)
    return _shift_left(estimate, 1)


def reciprocal(x: Any, integer_bits: int) -> tuple[Any, Any]:
    return _one_over_one_plus((x << _zeros(x)) - (1 << 31)), integer_bits - _zeros(x)


def inverse_sqrt(x: Any) -> tuple[Any, Any]:
    pairs = (_zeros(maximum(x, 1)) - 1) // 2 - 1
    half = shift_right(where(pairs < 0, x >> 2, x << 2 * maximum(pairs, 0)) >> 1, 1)
    root = convert(constant(1, 3), np.int64)
    for _ in range(5):
        cube = _shift_left(high_product(high_product(root, root), root), 6)
        root = _shift_left(high_product(root, constant(1.5, 3)) - high_product(half, cube), 3)
    multiplier = wrapped(high_product(root, constant(math.sqrt(0.5))) << maximum(pairs - 11, 0))
    return where(x <= 1, INT32_MAX, multiplier), where(x <= 1, 0, minimum(pairs - 11, 0))


def log_of_at_least_one(x: Any) -> Any:
    root_half, fourth_root, quarter = constant(math.sqrt(0.5)), 2**0.25, constant(1 / 4, 6)
    zeros, lower = _zeros(x), _zeros(high_product(x, root_half)) - 1
    r = minimum(_shift_left(high_product(_shift_left(x, zeros - 1), root_half), 1), _shift_left(x, lower))
    exponent = maximum(_shift_left(12 - zeros, 25) + quarter, _shift_left(12 - lower, 25) - quarter)
    p, q = shift_right(r + constant(1 / fourth_root), 1), 2 * (r - constant(1 / fourth_root))
    square = high_product(q, q)
    above = high_product(q, r) + high_product(high_product(q, square), constant(11 / 240 * fourth_root))
    below = q + constant(2 / fourth_root - fourth_root) + high_product(square, constant(fourth_root / 20))
    inverse = _one_over_one_plus(high_product(p, below) + high_product(q, constant(fourth_root / 4)))
    return _shift_left(high_product(exponent, constant(math.log(2))) + high_product(shift_right(above, 6), inverse), 1)
