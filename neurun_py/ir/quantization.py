"""How an operation brings a total to its output's scale."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum


class Rounding(StrEnum):
    DOUBLE = "double"  # a rounding doubling high multiply, then a right shift with ties away from zero
    SINGLE = "single"  # one 64-bit multiply and one shift, ties upward
    FLOAT_EVEN = "float_even"  # the total as float32 times a float32 scale, ties to even
    FLOAT_AWAY = "float_away"  # the same, ties away from zero
    FLOAT64_AWAY = "float64_away"  # the total times a float64 scale, ties away from zero


@dataclass(frozen=True)
class Rescale:
    """Multiplication by `multiplier * 2 ** (shift - 31)`: one pair in all, or one for each output channel.

    A float32 scale has 24 bits, so the pair holds it exactly for the float32 roundings too.
    """

    multipliers: tuple[int, ...]
    shifts: tuple[int, ...]
    rounding: Rounding = Rounding.DOUBLE
    exact_scales: tuple[float, ...] = ()  # for FLOAT64_AWAY, whose scales the pairs only come near

    @classmethod
    def from_scales(cls, scales: Iterable[float], rounding: Rounding = Rounding.DOUBLE) -> "Rescale":
        exact = tuple(map(float, scales))
        pairs = [_fixed_point(scale) for scale in exact]
        if rounding in (Rounding.DOUBLE, Rounding.SINGLE):
            pairs = [(0, 0) if shift < -31 else (multiplier, shift) for multiplier, shift in pairs]
        multipliers, shifts = tuple(pair[0] for pair in pairs), tuple(pair[1] for pair in pairs)
        return cls(multipliers, shifts, rounding, exact if rounding is Rounding.FLOAT64_AWAY else ())

    @property
    def scales(self) -> tuple[float, ...]:
        pairs = zip(self.multipliers, self.shifts, strict=True)
        return self.exact_scales or tuple(math.ldexp(multiplier, shift - 31) for multiplier, shift in pairs)


def _fixed_point(scale: float) -> tuple[int, int]:
    fraction, shift = math.frexp(scale)
    multiplier = int(math.copysign(math.floor(abs(fraction) * (1 << 31) + 0.5), fraction))
    return (multiplier // 2, shift + 1) if multiplier == 1 << 31 else (multiplier, shift)
