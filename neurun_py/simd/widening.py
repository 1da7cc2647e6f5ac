"""Weights that are narrower in memory than in registers: 16-bit floats, and products of small integers."""

import functools
from typing import Any

import numpy as np

from neurun_py.executable.arrays import aligned_empty
from neurun_py.ir.pieces import pieces
from neurun_py.simd.integer import PAIRS, QUADS, byte_pair_products, dot
from neurun_py.simd.target import TARGET
from neurun_py.simd.values import Vector
from neurun_py.simd.vector import as_factor, as_summed, convert, reinterpret, splat

# numpy has no bfloat16, so its bits are held as this.
BFLOAT16 = np.dtype(np.uint16)
# Without an instruction for it, LLVM would call a library to widen a float16.
_WIDENS_FLOAT16 = TARGET.has("f16c") or TARGET.is_arm
_GLANCE = 256  # values


def narrowest(values: np.ndarray) -> np.ndarray:
    """Float32 values in 16 bits, if one of those formats holds them all exactly. Anything else stays as it is."""
    # Both formats end in 13 zeros, which settles it at once for nearly all other weights.
    if values.dtype != np.float32 or not values.size or (values.view(np.uint32).flat[:_GLANCE] & 0x1FFF).any():
        return values
    if values.ndim == 2 and values.strides[0] < values.strides[1]:
        return narrowest(values.T).T
    for dtype, narrowed in [(BFLOAT16, _as_bfloat16), (np.dtype(np.float16), _as_float16)][: 1 + _WIDENS_FLOAT16]:
        result = aligned_empty(values.shape, dtype, functools.partial(np.empty, dtype=np.uint8))
        if all(narrowed(values[rows], result.view(np.uint16)[rows]) for rows in pieces(values)):
            return result
    return values


def _as_bfloat16(values: np.ndarray, target: np.ndarray) -> bool:
    bits = values.view(np.uint32)
    np.right_shift(bits, 16, out=target, casting="unsafe")
    return not np.bitwise_or.reduce(bits, axis=None) & 0xFFFF


def _as_float16(values: np.ndarray, target: np.ndarray) -> bool:
    """Scaled to a float16's exponent bias, a float32 has its bits. numpy's own cast takes five times as long."""
    with np.errstate(all="ignore"):
        scaled = values * np.float32(2.0**-112)
        is_exact = (scaled * np.float32(2.0**112) == values).all() and max(values.max(), -values.min()) < 65536
    bits = scaled.view(np.uint32)
    np.bitwise_or(bits >> 13, bits >> 16 & 0x8000, out=target, casting="unsafe")
    return bool(is_exact) and not np.bitwise_or.reduce(bits, axis=None) & 0x1FFF


def is_finite(stored: np.ndarray) -> bool:
    """Of what `widened` takes."""
    if stored.dtype.kind == "i":
        return True
    exponent = 0x7F80 if stored.dtype == BFLOAT16 else np.array(np.inf, stored.dtype).view(f"u{stored.itemsize}").item()
    # Signed, the largest is the positive number with the highest exponent. Unsigned, it is the negative one.
    largest = (int(stored.view(f"{kind}{stored.itemsize}").max(initial=0)) for kind in "iu")
    return all(bits & exponent != exponent for bits in largest)


def widened(stored: Any) -> Any:
    """What `narrowest` has stored, or 8-bit integers, as float32."""
    if stored.dtype == BFLOAT16:
        return reinterpret(convert(stored, np.uint32) << 16, np.float32)
    return convert(stored, np.float32)


# Whether the instruction for `level_products` takes its levels signed. They must then lie within -128 to 127.
SIGNED_LEVELS = bool(QUADS and QUADS.activation == np.int8)
# Without an instruction for four bytes, sums are kept in 16 bits. Those hold 8 steps of levels below 16.
WIDEST_LEVELS = 8 if QUADS else 4
MOST_STEPS = 8


class LevelProducts:
    """A sum, in each 32-bit lane, of the products of four levels of that lane and four signed bytes, step by step."""

    def __init__(self, start: Vector) -> None:
        self._total = start
        self._pairs: list[Vector] = []

    def add(self, levels: Vector, word: Any) -> None:
        factors = as_factor(word, levels.lanes)
        if QUADS:
            self._total = dot(QUADS, self._total, levels, factors)
        else:
            pairs = byte_pair_products(levels, factors)
            self._pairs = [as_summed(self._pairs[0] + pairs) if self._pairs else pairs]

    def total(self) -> Vector:
        if not self._pairs:
            return self._total
        return dot(PAIRS, self._total, self._pairs[0], splat(np.int16(1), self._pairs[0].lanes))
