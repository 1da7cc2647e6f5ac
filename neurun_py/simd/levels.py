"""Floats rounded to small integers, by a scale that is found at run time."""

from collections.abc import Sequence

import numpy as np

from neurun_py.simd.kernel import unrolled
from neurun_py.simd.values import Vector
from neurun_py.simd.vector import absolute, convert, fma, fold_lanes, join, maximum, reinterpret, splat, where

MOST_LEVEL = 127.0
WHOLE = 1.5 * 2**23  # beside this, a float holds whole numbers only, and they are its lowest bits
_LEAST_SCALE = 1e-37


@unrolled
def greater_size(a: Vector, b: Vector) -> Vector:
    """Of the absolute values. They are compared by their bits, so that a NaN is the greatest."""
    return reinterpret(maximum(*(reinterpret(absolute(each), np.int32) for each in (a, b))), np.float32)


@unrolled
def whole_peak(peaks: Vector) -> Vector:
    """The greatest of some `greater_size`, in every lane."""
    return reinterpret(splat(fold_lanes(reinterpret(peaks, np.int32), maximum), peaks.lanes), np.float32)


@unrolled
def inverse_of(scale: Vector) -> Vector:
    """0 where it would overflow. A scale that is not finite makes its results NaN, whatever their levels are."""
    return where(scale > _LEAST_SCALE, 1.0 / scale, 0.0)


def rounded_bits(vector: Vector, inverse: Vector, offset: int = 0) -> Vector:
    """int32 whose lower 22 bits are those of the nearest integer to `vector * inverse + offset`."""
    return reinterpret(fma(vector, inverse, WHOLE + offset), np.int32)


def rounded_to_int16(vectors: Sequence[Vector], inverse: Vector, offset: int = 0) -> Vector:
    return convert(join([rounded_bits(vector, inverse, offset) for vector in vectors]), np.int16)
