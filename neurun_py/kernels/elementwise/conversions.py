"""Changes of type and of scale, as functions of vectors."""

from typing import Any

import numpy as np

from neurun_py.ir import ops
from neurun_py.ir.quantization import Rounding
from neurun_py.ir.tensor import FLOAT16, FLOAT32, FLOAT64, INT32, INT64
from neurun_py.simd import (
    TARGET,
    Vector,
    absolute,
    convert,
    copysign,
    maximum,
    minimum,
    reinterpret,
    round_even,
    truncate,
    where,
)

_CONVERTS_HALVES = TARGET.has("f16c") or TARGET.is_arm
_EXTRA_BITS = 13  # of a float32's mantissa over a float16's
_BIAS_GAP = 127 - 15


def widened(x: Vector) -> Vector:
    """Arithmetic on float16 is done in float32."""
    if x.dtype != FLOAT16:
        return x
    if _CONVERTS_HALVES:
        return convert(x, FLOAT32)
    bits = convert(reinterpret(x, np.uint16), INT32)
    size = (bits & 0x7FFF) << _EXTRA_BITS
    finite = reinterpret(reinterpret(size, FLOAT32) * 2.0**_BIAS_GAP, INT32)
    return reinterpret(where(bits & 0x7C00 == 0x7C00, size | 0x7F800000, finite) | ((bits >> 15) << 31), FLOAT32)


def _halved(x: Vector) -> Vector:
    if _CONVERTS_HALVES:
        return convert(x, FLOAT16)
    size = minimum(absolute(x), 65536.0)
    bits = reinterpret(size, INT32)
    normal = (bits - (_BIAS_GAP << 23) + 0xFFF + ((bits >> _EXTRA_BITS) & 1)) >> _EXTRA_BITS
    subnormal = reinterpret(size + 0.5, INT32) & 0x7FF  # the sum's last place is a float16's least step
    half = where(x != x, 0x7E00, where(size < 2.0**-14, subnormal, normal))
    return reinterpret(convert(half | ((reinterpret(x, INT32) >> 16) & 0x8000), np.uint16), FLOAT16)


def cast(x: Vector, dtype: np.dtype) -> Vector:
    """As numpy's `astype` on x86: a float that does not fit gives the least int32 or int64, which then wraps."""
    if x.dtype == dtype:
        return x
    x = widened(x)
    if dtype == FLOAT16:
        return _halved(_rounded_to_odd(x) if x.dtype == FLOAT64 else convert(x, FLOAT32))
    if x.dtype.kind != "f" or dtype.kind not in "iu":
        return convert(x, dtype)
    whole = INT32 if np.can_cast(dtype, INT32) else INT64
    least = np.iinfo(whole).min
    result = convert(where(absolute(x) < -float(least), convert(x, whole), least), dtype)
    return where((x >= 2.0**63) & (x < 2.0**64), convert(x, dtype), result) if dtype == np.uint64 else result


def saturating_cast(op: ops.Cast, x: Vector) -> Vector:
    bounds = np.iinfo(op.dtype)
    # One above the largest integer is a power of two, which a float holds exactly.
    return where(x < float(bounds.max + 1), cast(maximum(x, float(bounds.min)), op.dtype), op.dtype.type(bounds.max))


def _rounded_to_odd(x: Vector) -> Vector:
    """A float64 as the float32 that rounds to the same float16."""
    bits, dropped = reinterpret(x, INT64), (1 << 29) - 1
    return convert(reinterpret(where(bits & dropped != 0, (bits & ~dropped) | (dropped + 1), bits), FLOAT64), FLOAT32)


def round_away(x: Vector) -> Vector:
    just_below_half = float(np.nextafter(x.dtype.type(0.5), x.dtype.type(0)))
    return truncate(x + copysign(just_below_half, x))


def quantize(op: ops.Quantize, x: Vector, scale: Vector, zero_point: Vector) -> Vector:
    steps = (round_even if op.rounding is Rounding.FLOAT_EVEN else round_away)(x / convert(scale, x.dtype))
    # The zero point's type holds every value of the result exactly.
    level = convert(where(steps == steps, steps, 0.0), zero_point.dtype) + zero_point
    bounds = np.iinfo(op.dtype)
    level = minimum(maximum(level, bounds.min), bounds.max)
    return convert(convert(level, INT32 if np.can_cast(op.dtype, INT32) else INT64), op.dtype)


def dequantize(op: ops.Dequantize, x: Vector, scale: Vector, zero_point: Vector) -> Vector:
    return convert(convert(x, zero_point.dtype) - zero_point, FLOAT32) * scale


def fake_quantize(op: Any, x: Vector, low: Vector, high: Vector, step: Vector, inverse_step: Vector) -> Vector:
    return round_away((minimum(maximum(x, low), high) - low) * inverse_step) * step + low
