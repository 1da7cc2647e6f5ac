"""Winograd's transforms along one axis for any count of outputs and of taps, as Toom and Cook derive them."""

import functools
from collections.abc import Sequence

import numpy as np

from neurun_py.simd import Vector, fma

# The polynomials are evaluated at each of these and its negative, at 0, and for an even count of positions at infinity.
_POINTS = (1.0, 2.0, 0.5)


@functools.cache
def _matrices(outputs: int, taps: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The transforms of the inputs, of the weights and of the products, each with a row for a position."""
    count = outputs + taps - 1
    points = np.array([sign * point for point in _POINTS[: (count - 1) // 2] for sign in (1, -1)] + [0.0])
    others = [np.delete(points, number) for number in range(len(points))]
    inputs, (weights, products) = np.zeros((count, count)), (np.zeros((count, size)) for size in (taps, outputs))
    for number, (point, rest) in enumerate(zip(points, others, strict=True)):
        inputs[number, : len(points)] = np.polynomial.polynomial.polyfromroots(rest)
        weights[number] = point ** np.arange(taps) / np.prod(point - rest)
        products[number] = point ** np.arange(outputs)
    if count > len(points):
        inputs[-1], weights[-1, -1], products[-1, -1] = np.polynomial.polynomial.polyfromroots(points), 1, 1
    return inputs, weights, products


def _combination(factors: Sequence[float], values: Sequence[Vector]) -> Vector:
    terms = sorted([pair for pair in zip(factors, values, strict=True) if pair[0]], key=lambda pair: pair[0] != 1)
    total = terms[0][1] if terms[0][0] == 1 else terms[0][1] * float(terms[0][0])
    for factor, value in terms[1:]:
        total = total + value if factor == 1 else total - value if factor == -1 else fma(value, float(factor), total)
    return total


def weight_matrix(outputs: int, taps: int) -> np.ndarray:
    """[positions, taps]. A single tap has nothing to save, so its positions are the outputs."""
    return _matrices(outputs, taps)[1] if taps > 1 else np.ones((outputs, 1))


def to_positions(values: Sequence[Vector], outputs: int) -> list[Vector]:
    if len(values) == outputs:
        return list(values)
    matrix = _matrices(outputs, len(values) - outputs + 1)[0]
    paired, results = (len(matrix) - 1) // 2 * 2, []
    for plus, minus in zip(matrix[:paired:2], matrix[1:paired:2], strict=True):
        common, opposite = _combination((plus + minus) / 2, values), _combination((plus - minus) / 2, values)
        results += [common + opposite, common - opposite]
    return [*results, *[_combination(row, values) for row in matrix[paired:]]]


def to_outputs(values: Sequence[Vector], outputs: int) -> list[Vector]:
    if len(values) == outputs:
        return list(values)
    matrix = _matrices(outputs, len(values) - outputs + 1)[2]
    paired = (len(matrix) - 1) // 2 * 2
    pairs = list(zip(values[:paired:2], values[1:paired:2], strict=True))
    sums, differences = [a + b for a, b in pairs], [a - b for a, b in pairs]
    factors = np.concatenate([matrix[:paired:2], matrix[paired:]]).T
    return [_combination(factors[n], [*(differences if n % 2 else sums), *values[paired:]]) for n in range(outputs)]
