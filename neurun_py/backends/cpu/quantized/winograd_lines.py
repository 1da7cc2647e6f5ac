"""Winograd's F(2, 3) and F(4, 3) along one axis, in whole numbers.

The transforms leave out their divisions, so a patch gives a multiple of each total, modulo 2^32. The odd part of that
factor has an inverse. The even part costs the total as many of its 32 bits.
"""

from collections.abc import Sequence

from neurun_py.simd import Vector

# By the outputs of a patch along one axis: the factor is 2^2 or 24^2.
_ODD_FACTORS, LOST_BITS = {2: 1, 4: 9}, {2: 2, 4: 6}


def input_line(d: Sequence[Vector]) -> list[Vector]:
    """Twice over, it leaves bytes within 16 bits."""
    if len(d) == 4:
        return [d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]]
    even_1, odd_1, even_2, odd_2 = (d[2] << 2) - d[4], (d[1] << 2) - d[3], d[4] - d[2], d[3] - d[1]
    at_zero, at_infinity, twice = (d[0] - d[2] << 2) + even_2, d[5] - d[3] - (odd_2 << 2), odd_2 + odd_2
    return [at_zero, even_1 + odd_1, even_1 - odd_1, even_2 + twice, even_2 - twice, at_infinity]


def weight_line(size: int, a: Vector, b: Vector, c: Vector) -> list[Vector]:
    """Twice over, it leaves 9 bits within 16."""
    if size == 2:
        return [a + a, a + c + b, a + c - b, c + c]
    return [a, a + c + b, a + c - b, a + (c << 2) + (b + b), a + (c << 2) - (b + b), c]


def output_line(m: Sequence[Vector]) -> list[Vector]:
    if len(m) == 4:
        return [m[0] + m[1] + m[2], m[1] - m[2] - m[3]]
    sum_1, difference_1, sum_2, difference_2 = m[1] + m[2] << 2, m[1] - m[2] << 2, m[3] + m[4], m[3] - m[4]
    last = (m[5] * 3 + difference_2 << 3) + difference_1
    return [m[0] * 6 + sum_1 + sum_2, difference_2 + difference_2 + difference_1, (sum_2 << 2) + sum_1, last]


def total_of(size: int, multiple: Vector) -> Vector:
    return multiple * pow(_ODD_FACTORS[size], -1, 1 << 32 - LOST_BITS[size]) >> LOST_BITS[size]
