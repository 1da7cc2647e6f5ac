"""A sparse product drops the terms whose weights are 0, but 0 times an infinity or a NaN is NaN."""

import math
from collections.abc import Sequence
from typing import Any

from neurun_py.simd import (
    LANES,
    Pointer,
    Subkernel,
    Vector,
    any_lane,
    convert,
    iota,
    load,
    maximum,
    minimum,
    parameters,
    store,
    unrolled,
    where,
    zeros,
)

_CHAINS = 4  # independent sums, to hide the latency of an addition


@parameters
class Terms:
    offsets: Pointer  # of all terms in the panel, in units of `spacing`
    spacing: int
    count: int


@parameters
class FindNonFinite(Subkernel):
    terms: Terms

    def run(self, panel: Pointer, pixels: int, found: Pointer) -> None:
        """Set `found` to 1 if the sum of some pixel's terms is not finite, and else to 0."""
        terms = self.terms
        found[0] = 0
        for first in range(0, pixels, _CHAINS * LANES):
            starts, totals = _start(panel, first, pixels)
            for term in range(terms.count):
                totals = _add(totals, starts, terms.offsets[term] * terms.spacing)
            if _has_non_finite(totals, min(pixels, LANES)):
                found[0] = 1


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


@parameters
class SumDropped(Subkernel):
    """The fields are those of the `StripeProduct`."""

    terms: Terms
    offsets: Pointer
    starts: Pointer
    rows: int
    passes: int
    stripes: int

    def run(self, pixels: Pointer, stripe: int, sums: Pointer, pitch: int) -> None:
        """For a vector of pixels and each row of a stripe: NaN if the row drops a term that is not finite, else 0."""
        terms, present = self.terms, zeros()
        for term in range(terms.count):
            present += _non_finite(pixels + terms.offsets[term] * terms.spacing)
        for row in range(self.rows):
            dropped = present
            for turn in range(self.passes if _any(present) else 0):
                starts = self.starts + (turn * self.stripes + stripe)
                for step in range(starts[0], starts[1]):
                    dropped -= _non_finite(pixels + self.offsets[step * self.rows + row] * terms.spacing)
            _store_sum(sums + row * pitch, dropped)


@unrolled
def _non_finite(pixels: Pointer) -> Vector:
    return convert(load(pixels) * 0.0 != 0, "float32")


@unrolled
def _any(counts: Vector) -> Any:
    return any_lane(counts != 0)


@unrolled
def _store_sum(target: Pointer, dropped: Vector) -> None:
    store(target, where(dropped != 0, math.nan, dropped))
