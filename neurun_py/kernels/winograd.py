"""Winograd's F(2, 3) and F(4, 3) along one axis: the transforms of weights, inputs and outputs."""

from collections.abc import Sequence

import numpy as np

from neurun_py.simd import Vector, fma

# Where the polynomials are evaluated, beside infinity.
POINTS = {2: (0, 1, -1), 4: (0, 1, -1, 2, -2)}


def weight_line(size: int) -> np.ndarray:
    """[size + 2, 3]: from three taps to their factors."""
    points = POINTS[size]
    rows = [np.array([1, p, p * p]) / np.prod([p - q for q in points if q != p]) for p in points]
    return np.array([*rows, [0, 0, 1]])


def input_line(d: Sequence[Vector]) -> list[Vector]:
    if len(d) == 4:
        return [d[2] - d[0], d[2] + d[1], d[2] - d[1], d[3] - d[1]]
    even_1, odd_1 = fma(d[2], -4, d[4]), fma(d[1], -4, d[3])
    even_2, odd_2 = d[4] - d[2], d[3] - d[1]
    at_zero, at_infinity = fma(d[0] - d[2], 4, even_2), fma(odd_2, -4, d[5] - d[3])
    return [at_zero, even_1 + odd_1, even_1 - odd_1, fma(odd_2, 2, even_2), fma(odd_2, -2, even_2), at_infinity]


def output_line(m: Sequence[Vector]) -> list[Vector]:
    sum_1, difference_1 = m[1] + m[2], m[1] - m[2]
    if len(m) == 4:
        return [m[0] + sum_1, difference_1 + m[3]]
    sum_2, difference_2 = m[3] + m[4], m[3] - m[4]
    last = fma(difference_2, 8, difference_1) + m[5]
    return [m[0] + sum_1 + sum_2, fma(difference_2, 2, difference_1), fma(sum_2, 4, sum_1), last]
