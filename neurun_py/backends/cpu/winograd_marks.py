"""Marks the tiles of interleaved pixels that hold an outlier: see `kernels/outliers.py`."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

from neurun_py.kernels.outliers import is_dwarfed, sum_of_squares
from neurun_py.simd import (
    LANES,
    Pointer,
    Vector,
    convert,
    fma,
    fold_lanes,
    load,
    maximum,
    parameters,
    unrolled,
)
from neurun_py.simd.vector import fold_each, lane_bits


@parameters
class Marker:
    gains: Pointer
    marks: Pointer


def as_bits(flags: Sequence[Any]) -> Any:
    return sum(convert(flag, "int64") << number for number, flag in enumerate(flags))


def weighed(marker: Marker, energies: Sequence[Vector], blocks: Sequence[Any], channel: Any) -> list[Vector]:
    """The `energies` so far, with the blocks' vectors of channels from `channel` on."""
    gains = load(marker.gains + channel)
    return [fma(sum_of_squares(block), gains, energy) for energy, block in zip(energies, blocks, strict=True)]


@unrolled
def mark(marker: Marker, tile: Any, energies: Sequence[Vector], present: Any) -> None:
    """`present` has a bit for each block that is not all padding."""
    sums = [fold_each(energies[first : first + LANES], operator.add) for first in range(0, len(energies), LANES)]
    largest = fold_lanes(functools.reduce(maximum, sums), maximum)
    dwarfed = sum(lane_bits(is_dwarfed(each, largest)) << number * LANES for number, each in enumerate(sums))
    marker.marks[tile] = (dwarfed & present) != 0
