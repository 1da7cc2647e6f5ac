"""A sparse product drops the terms whose weights are 0, but 0 times an infinity or a NaN is NaN."""

from collections.abc import Sequence
from typing import Any

from neurun_py.kernels.outliers import Finish
from neurun_py.simd import (
    LANES,
    Pointer,
    Subkernel,
    Vector,
    any_lane,
    call,
    convert,
    iota,
    load,
    local,
    maximum,
    minimum,
    parameters,
    routine,
    store,
    unrolled,
    zeros,
)

_CHAINS = 3  # independent sums, to hide the latency of an addition; most tiles are a multiple as wide


@parameters
class AddDropped(Subkernel):
    """It follows a `StripeProduct`, whose fields it has, and writes NaN where that has dropped such a term."""

    terms: int
    every_offset: Pointer  # of all terms in the panel, in units of `spacing`
    spacing: int
    offsets: Pointer
    starts: Pointer
    members: Pointer
    rows: int
    passes: int
    stripes: int
    finish: Finish
    nan: Pointer

    def run(self, panel: Pointer, image: int, first_stripe: int, stop_stripe: int, pixel: int, count: int) -> None:
        for first in range(0, count, _CHAINS * LANES):
            starts, totals = _start(panel, first, count)
            for term in range(self.terms):
                totals = _add(totals, starts, self.every_offset[term] * self.spacing)
            if _has_non_finite(totals, min(count, LANES)):
                for place in range(first, min(first + _CHAINS * LANES, count), LANES):
                    _spoil(self, panel + place, image, first_stripe, stop_stripe, pixel + place, count - place)


@routine
def _spoil(kernel: AddDropped, pixels: Pointer, image: int, first: int, stop: int, pixel: int, count: int) -> None:
    """For a vector of pixels, of which `count` at most exist."""
    present, lanes = zeros(), local(LANES)
    for term in range(kernel.terms):
        present += _non_finite(pixels + kernel.every_offset[term] * kernel.spacing)
    for member in range(first * kernel.rows, stop * kernel.rows):
        dropped, channel = present, kernel.members[member]
        for turn in range(kernel.passes):
            starts = kernel.starts + (turn * kernel.stripes + member // kernel.rows)
            for step in range(starts[0], starts[1]):
                offset = kernel.offsets[step * kernel.rows + member % kernel.rows]
                dropped -= _non_finite(pixels + offset * kernel.spacing)
        store(lanes, dropped)
        for lane in range(min(count, LANES)):
            if lanes[lane] != 0:
                call(kernel.finish, kernel.nan, image, pixel + lane, channel, channel + 1)


@unrolled
def _start(panel: Pointer, first: Any, pixels: Any) -> tuple[list[Pointer], list[Vector]]:
    starts = [panel + maximum(minimum(first + number * LANES, pixels - LANES), 0) for number in range(_CHAINS)]
    return starts, [zeros()] * _CHAINS


@unrolled
def _add(totals: Sequence[Vector], starts: Sequence[Pointer], offset: Any) -> list[Vector]:
    return [total + load(start + offset) for total, start in zip(totals, starts, strict=True)]


@unrolled
def _has_non_finite(totals: Sequence[Vector], lanes: Any) -> Any:
    return any_lane((sum(totals[1:], totals[0]) * 0.0 != 0) & (iota() < convert(lanes, "int32")))


@unrolled
def _non_finite(pixels: Pointer) -> Vector:
    return convert(load(pixels) * 0.0 != 0, "float32")
