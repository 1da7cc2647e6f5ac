"""From 32-bit totals to stored values: each rounding as vector arithmetic, and the constants that it reads."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np

from neurun_py.ir import Operand, Rescale, Rounding, ops
from neurun_py.ir.symbolic import is_open, larger
from neurun_py.ir.symbolic.terms import item_at, power_of_two, truncated
from neurun_py.kernels.quantized.encoding import Encoder, encoder_of
from neurun_py.simd import (
    LANES,
    Pointer,
    Vector,
    aligned,
    computed_table,
    convert,
    copysign,
    join,
    keep_order,
    load,
    maximum,
    minimum,
    parameters,
    reinterpret,
    splat,
    static,
    take,
    where,
)
from neurun_py.simd.integer import (
    HIGH_ORDER,
    ROUNDS_DOWN,
    STRAIGHT,
    bits_of,
    floor_of_sum,
    fma_down,
    high_halves,
    narrow,
    wide_parts,
    wide_products,
    with_sign,
)

# Gives a form's constant of that number, as a vector of that type.
Constants = Callable[[int, Any], Vector]

_FAR = 1 << 20  # any result beyond this saturates
_MOST_SPLIT_SHIFT = 13  # up to this, a total of 2 ** 23 saturates
_MOST_ADDING_SHIFT = 22  # up to this, a zero point fits into an addend of 64 bits


@dataclass(frozen=True)
class RescaleMethod:
    """`lay_out(rescale, channels)` gives `fields` arrays, each row of which fills one vector for `apply`.

    With `adds`, that takes a third argument: a number that `apply` then adds at no cost.
    """

    fields: int
    lay_out: Callable[..., list[np.ndarray]]
    apply: Callable[[Vector, Constants], Vector]
    order: tuple[int, ...] = STRAIGHT  # of the lanes that `apply` gives
    adds: bool = False


def _of_channels(values: Sequence[float], channels: np.ndarray) -> np.ndarray:
    return np.array(values)[channels % len(values)]


def _halves(values: np.ndarray) -> list[np.ndarray]:
    return np.split(values, 2, axis=-1)


def _lay_out_floor(rescale: Rescale, channels: np.ndarray, added: int = 0) -> list[np.ndarray]:
    multipliers, right = _of_channels(rescale.multipliers, channels), -_of_channels(rescale.shifts, channels)
    right = np.maximum(right, 1)  # changes only a multiplier of zero
    addends = (1 << 30 + right) + (1 << 30 if rescale.rounding == Rounding.DOUBLE else 0) + (added << 31 + right)
    lanes = np.arange(channels.shape[-1])
    order = np.minimum(lanes // 4 * 4 + np.array(HIGH_ORDER)[lanes % 4], lanes[-1])
    return [*wide_parts(multipliers), *wide_parts(addends), (right - 1)[..., order].astype(np.int32)]


def _floor(total: Vector, constant: Constants) -> Vector:
    """`(total * multiplier + addend) >> (32 + shift)`: one rounding, or two where only ties upward matter."""
    first, second = wide_products(total, constant(0, np.int32), constant(1, np.int32))
    return high_halves(first + constant(2, np.int64), second + constant(3, np.int64)) >> constant(4, np.int32)


def _lay_out_split(rescale: Rescale, channels: np.ndarray, added: int = 0) -> list[np.ndarray]:
    multipliers, right = _of_channels(rescale.multipliers, channels), -_of_channels(rescale.shifts, channels)
    right = right.clip(1, _MOST_SPLIT_SHIFT)  # changes only a multiplier of zero
    high, low = (np.ldexp(part.astype(np.float64), -31 - right) for part in (multipliers & ~127, multipliers & 127))
    nudge = np.ldexp(float(rescale.rounding == Rounding.DOUBLE), -1 - right)
    return [field.astype(np.float32) for field in (high, low, nudge, np.full(channels.shape, added + 0.5))]


def _split(total: Vector, constant: Constants, signed: bool = False) -> Vector:
    """`floor(total * scale + nudge + 1/2)` in float32, with the scale in two parts. The nudge is the first rounding.

    It is exact. The larger product is a multiple of `2 ** -(24 + shift)`. For totals up to `2 ** 23`, the smaller with
    the nudge stays below `2 ** -shift`, so it is rounded down by less than that unit. Larger totals saturate.
    """
    x, (high, low, nudge, half) = convert(total, np.float32), (constant(n, np.float32) for n in range(4))
    return floor_of_sum(fma_down(x, high, fma_down(x, low, copysign(nudge, x) if signed else nudge)), half)


def lay_out_double(rescale: Rescale, channels: np.ndarray) -> list[np.ndarray]:
    multipliers, shifts = _of_channels(rescale.multipliers, channels), _of_channels(rescale.shifts, channels)
    left, right = np.maximum(shifts, 0), np.maximum(-shifts, 0)
    amounts = [values.astype(np.int32) for values in (left, (1 << right) >> 1, right)]
    return [*wide_parts(multipliers), *amounts]


def round_twice(total: Vector, constant: Constants) -> Vector:
    first, second = wide_products(total << constant(2, np.int32), constant(0, np.int32), constant(1, np.int32))
    high = bits_of(first + (1 << 30), second + (1 << 30), 31)
    magnitude = reinterpret(where(high < 0, -high, high), np.uint32)
    return with_sign(reinterpret((magnitude + constant(3, np.uint32)) >> constant(4, np.uint32), np.int32), high)


def _by_halves(total: Vector, function: Callable[[Vector, int], Vector]) -> Vector:
    half = total.lanes // 2
    return join([convert(function(take(total, number * half, half), number), np.int32) for number in (0, 1)])


def _near(value: Vector) -> Vector:
    return maximum(minimum(value, _FAR), -_FAR)


def _lay_out_single(rescale: Rescale, channels: np.ndarray) -> list[np.ndarray]:
    multipliers, shifts = _of_channels(rescale.multipliers, channels), _of_channels(rescale.shifts, channels)
    return [*_halves(multipliers), *_halves(31 - shifts)]


def _single(total: Vector, constant: Constants) -> Vector:
    def rescale(half: Vector, number: int) -> Vector:
        amount = constant(2 + number, np.int64)
        return _near((convert(half, np.int64) * constant(number, np.int64) + ((1 << amount) >> 1)) >> amount)

    return _by_halves(total, rescale)


def _lay_out_float(rescale: Rescale, channels: np.ndarray) -> list[np.ndarray]:
    return [_of_channels(rescale.scales, channels).astype(np.float32)]


def to_even(value: Vector) -> Vector:
    """float32 to int32 with ties to even: beside 1.5 * 2 ** 23, a float holds whole numbers only."""
    whole = np.float32(3 << 22)
    return reinterpret(_near(value) + whole, np.int32) - int(whole.view(np.int32))


def away_from_zero(value: Vector) -> Vector:
    """A float that truncates to the nearest whole number, ties away from zero."""
    almost_half = np.nextafter(value.dtype.type(0.5), value.dtype.type(0))
    return _near(value) + copysign(almost_half, value)


def _float_even(total: Vector, constant: Constants) -> Vector:
    return to_even(convert(total, np.float32) * constant(0, np.float32))


def _float_away(total: Vector, constant: Constants) -> Vector:
    return convert(away_from_zero(convert(total, np.float32) * constant(0, np.float32)), np.int32)


def _lay_out_float64(rescale: Rescale, channels: np.ndarray) -> list[np.ndarray]:
    return _halves(_of_channels(rescale.scales, channels).astype(np.float64))


def _float64_away(total: Vector, constant: Constants) -> Vector:
    return _by_halves(total, lambda half, n: away_from_zero(convert(half, np.float64) * constant(n, np.float64)))


_FLOOR = RescaleMethod(5, _lay_out_floor, _floor, HIGH_ORDER, adds=True)
_SPLIT, _SIGNED_SPLIT = (
    RescaleMethod(4, _lay_out_split, partial(_split, signed=each), adds=True) for each in (False, True)
)
_FORMS = {
    Rounding.DOUBLE: RescaleMethod(5, lay_out_double, round_twice),
    Rounding.SINGLE: RescaleMethod(4, _lay_out_single, _single),
    Rounding.FLOAT_EVEN: RescaleMethod(1, _lay_out_float, _float_even),
    Rounding.FLOAT_AWAY: RescaleMethod(1, _lay_out_float, _float_away),
    Rounding.FLOAT64_AWAY: RescaleMethod(2, _lay_out_float64, _float64_away),
}


def rescale_refusal(rescale: Rescale | None) -> str | None:
    if rescale is None:
        return None
    least = -31 if rescale.rounding in (Rounding.DOUBLE, Rounding.SINGLE) else -1100
    if not least <= min(rescale.shifts) <= max(rescale.shifts) <= 31:
        return "it takes no scale that 32 bits cannot be shifted by"
    return None


def _form_of(rescale: Rescale, negatives_clamp: bool) -> RescaleMethod:
    """The double rounding's second tie goes upward for a total of 0 or more, and neither way lifts a negative one
    above 0. So under a clamp at the zero point, both roundings are one addend.
    """
    rounds_upward = rescale.rounding == Rounding.SINGLE or (rescale.rounding == Rounding.DOUBLE and negatives_clamp)
    if is_open(rescale) or not (rounds_upward or rescale.rounding == Rounding.DOUBLE):
        return _FORMS[rescale.rounding]
    pairs = [pair for pair in zip(rescale.multipliers, rescale.shifts, strict=True) if pair[0]]
    if ROUNDS_DOWN and all(factor >= 1 << 30 and -_MOST_SPLIT_SHIFT <= shift < 0 for factor, shift in pairs):
        return _SPLIT if rounds_upward else _SIGNED_SPLIT
    if rounds_upward and all(shift < 0 < factor for factor, shift in pairs):
        return _FLOOR
    return _FORMS[rescale.rounding]


@parameters
class Finish:
    """The output stage, which requantises 32-bit totals. Without a `form` it stores them as they are."""

    form: RescaleMethod | None = static()
    constants: Pointer  # int64
    encoder: Encoder
    # The type of the results, where the form has added their zero point and no clamp is narrower than that type.
    saturates_to: Literal["int8", "uint8"] | None = static(default=None)

    @property
    def itemsize(self) -> int:
        return 1 if self.form else 4

    def across(self, number: Any) -> Constants:
        """The constants of one of the vectors of channels that were laid out."""
        first = self.constants + number * (self.form.fields * LANES // 2 if self.form else 0)
        return lambda field, dtype: reinterpret(load(first + field * LANES // 2, LANES // 2), dtype)

    def within(self, channel: Any) -> Constants:
        """The constants of one channel, from those that were laid out by `each_channel`."""
        first = self.constants + channel * (self.form.fields if self.form else 0)
        return lambda field, dtype: reinterpret(splat(first[field], LANES // 2), dtype)

    def rescale(self, totals: Sequence[Vector], constants: Constants) -> list[Vector]:
        """Totals that share their constants. Others wait, so that few registers hold constants at a time."""
        keep_order()
        return [self.form.apply(total, constants) for total in totals] if self.form else list(totals)

    def encode(self, rows: Sequence[Sequence[Vector]]) -> list[Vector]:
        """The bytes to store for each row of rescaled totals."""
        if not self.form:
            return [reinterpret(join(row), np.uint8) for row in rows]
        flat, order = [steps for row in rows for steps in row], self.form.order
        is_signed = self.saturates_to == "int8"
        encoded = narrow(flat, 0, order, is_signed) if self.saturates_to else self.encoder.encode(flat, order)
        pieces = (take(four, number * LANES, LANES) for four in encoded for number in range(4))
        return [join([next(pieces) for _ in row]) for row in rows]


def each_channel(count: int) -> np.ndarray:
    return np.arange(count).repeat(2).reshape(count, 2)


def finish_of(
    rescale: Rescale | None, output: Operand, clamp: ops.Clamp, channels: np.ndarray, zero: int | None = None
) -> Finish:
    """`channels` has a row for each vector of totals, with the channel of each lane. `zero` overrides the output's."""
    encoder = encoder_of(output, clamp, zero)
    if rescale is None:
        return Finish(form=None, constants=aligned(np.zeros(0, np.int64)), encoder=encoder)
    form = _form_of(rescale, encoder.low >= encoder.zero)
    is_plain = (
        form.adds and not is_open(encoder) and (encoder.low, encoder.high) == (0, 255) and 0 <= encoder.zero < 256
    )
    if is_plain and min(rescale.shifts) >= -_MOST_ADDING_SHIFT:
        constants = _constants(form, rescale, channels, encoder.zero - encoder.flip)
        return Finish(form=form, constants=constants, encoder=encoder, saturates_to="int8" if encoder.flip else "uint8")
    return Finish(form=form, constants=_constants(form, rescale, channels), encoder=encoder)


def _constants(form: RescaleMethod, rescale: Rescale, channels: np.ndarray, *added: int) -> Pointer:
    if is_open(rescale):  # that of a mean: one scale for all channels
        shape = len(channels), form.fields, channels.shape[1] // 2
        if rescale.rounding == Rounding.FLOAT64_AWAY:
            return computed_table(lambda *given: given[-1], shape, np.float64, *rescale.exact_scales).view(np.int64)
        assert rescale.rounding == Rounding.DOUBLE
        return computed_table(_double_word, shape, np.int64, *rescale.multipliers, *rescale.shifts)
    fields = form.lay_out(rescale, channels, *added)
    return aligned(np.stack([np.ascontiguousarray(field).view(np.int64) for field in fields], axis=-2))


def _double_word(vector: Any, field: Any, word: Any, multiplier: int, shift: int) -> Any:
    """As `lay_out_double`. A word holds one multiplier, or two amounts of 32 bits."""
    left, right = larger(shift, 0), larger(-shift, 0)
    amounts = left, truncated(power_of_two(right - 1)), right
    return item_at(field, [multiplier, multiplier, *[amount * ((1 << 32) + 1) for amount in amounts]])
